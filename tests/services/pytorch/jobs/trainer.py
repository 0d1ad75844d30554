"""Hugging Face's Trainer, on a tiny GPT-2 that is made here."""

import torch
import workload
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from workload import BATCH, Samples

LAYERS = 2


class Tokens(Samples):
    def __getitem__(self, index):
        tokens = (10 * super().__getitem__(index)[0][:8].abs()).long()
        return {"input_ids": tokens, "labels": tokens}


class Logging(TrainerCallback):
    log = workload.Log()

    def on_step_end(self, args, state, control, **_):
        self.log.end_step(0)
        control.should_training_stop |= self.log.is_stopped


config = GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=LAYERS, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
for block in model.transformer.h:
    block.mlp.register_forward_hook(lambda _, __, output: workload.Kernel.apply(output, workload.COMPUTE_S / LAYERS))
arguments = TrainingArguments(
    output_dir=workload.OUT,
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=workload.STEPS,
    per_device_train_batch_size=BATCH,
    logging_steps=workload.LOG_EVERY,
    eval_strategy="steps",
    eval_steps=workload.EVALUATE_EVERY,
    save_steps=workload.SAVE_EVERY,
    disable_tqdm=True,
    report_to=[],
)
held_out = Tokens(2 * BATCH * workload.RANKS)
Trainer(model, arguments, train_dataset=Tokens(1 << 15), eval_dataset=held_out, callbacks=[Logging()]).train()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
