//! FSDP and hybrid sharding, with the prefetching of PyTorch's `fully_shard`.
//!
//! The next layer's all-gather is launched before this layer computes, and this layer's
//! reduce-scatter after it has. Both share the shard group's stream. Under hybrid sharding, the
//! step's last pass also all-reduces each scattered gradient between the replicas.

use super::{BACKWARD, FORWARD};
use crate::Sharding;
use crate::step::{Mode, OPTIMISER, Step};
use crate::transfer::{Communicator, Link, Purpose};
use laggard_telemetry::sample::Op;

/// The share of the optimiser's time that a rank takes to find the norm of its own gradients.
const NORM: f64 = 0.1;
/// Where shards span hosts, the share of the network's time that goes between the replicas.
const BETWEEN_REPLICAS: f64 = 0.25;

struct Pass {
    shards: Vec<Communicator>,
    replicas: Vec<Communicator>,
    /// The shares of a step that one pass through all layers spends in each of these.
    compute: f64,
    gather: f64,
    scatter: f64,
    all_reduce: f64,
}

/// Plays the passes of a model that is sharded over `width` ranks. They take `share` of the step.
pub fn play(step: &mut Step, mode: Mode, sharding: Sharding, width: usize, share: f64) {
    let mut pass = Pass::new(step, sharding, width, share);
    for number in 1..=step.passes {
        pass.forward(step);
        if mode == Mode::Training {
            pass.backward(step, number == step.passes);
        }
    }
    for group in pass.shards.iter().chain(&pass.replicas) {
        step.wait(group.members, group.free_s);
    }
    if sharding.clips_gradients && mode == Mode::Training {
        step.all().for_each(|rank| step.run_kernels(rank, NORM * OPTIMISER));
        step.collectives(&pass.shards, Op::AllReduce, 0.0);
    }
}

impl Pass {
    fn new(step: &Step, sharding: Sharding, width: usize, share: f64) -> Pass {
        let replicas = step.groups_across(width);
        // Without replicas, the shard group is the one that reduces the gradients.
        let purpose = if replicas.is_empty() { Purpose::Gradients } else { Purpose::Shards };
        let shards = step.groups_within(width, purpose);
        let network = step.spec.transfer_share;
        let (within, between) = match step.link_among(shards[0].members) {
            _ if replicas.is_empty() => (network, 0.0),
            Link::NvLink => (step.model.exchange_share, network),
            Link::Network => (network * (1.0 - BETWEEN_REPLICAS), network * BETWEEN_REPLICAS),
        };
        let each_pass = share / sharding.accumulation.max(1) as f64;
        // Parameters are gathered twice in a pass, and gradients are scattered once.
        let gather = each_pass * within / (2.0 + step.model.gradient_size);
        Pass {
            shards,
            replicas,
            compute: each_pass * step.compute_share(network),
            gather,
            scatter: gather * step.model.gradient_size,
            all_reduce: share * between,
        }
    }

    /// Launches the gathering of a layer in each shard group, and says when it ends in each.
    fn gather(&mut self, step: &mut Step, size: Option<&f64>) -> Vec<f64> {
        let Some(size) = size else { return Vec::new() };
        let share = self.gather * size;
        self.shards.iter_mut().map(|group| step.launch(group, Op::AllGather, share)).collect()
    }

    /// Waits until a layer is `gathered_s`, prefetches the one of size `next`, and computes.
    fn layer(&mut self, step: &mut Step, gathered_s: &mut Vec<f64>, next: Option<&f64>, work: f64) {
        for (group, &end_s) in self.shards.iter().zip(&*gathered_s) {
            step.wait(group.members, end_s);
        }
        *gathered_s = self.gather(step, next);
        step.compute(step.all(), work * self.compute / step.model.parts.len() as f64);
    }

    fn forward(&mut self, step: &mut Step) {
        let layers = &step.model.parts;
        let mut gathered_s = self.gather(step, layers.first());
        for layer in 0..layers.len() {
            self.layer(step, &mut gathered_s, layers.get(layer + 1), FORWARD);
        }
    }

    fn backward(&mut self, step: &mut Step, is_last: bool) {
        let layers = &step.model.parts;
        let mut gathered_s = self.gather(step, layers.last());
        for (layer, size) in layers.iter().enumerate().rev() {
            self.layer(step, &mut gathered_s, layers[..layer].last(), BACKWARD);
            for group in &mut self.shards {
                step.launch(group, Op::ReduceScatter, self.scatter * size);
            }
            let (shards, width) = (&self.shards, self.shards[0].members.count);
            for group in self.replicas.iter_mut().filter(|_| is_last) {
                let scattered_s = |rank: usize| shards[rank / width].free_s;
                step.launch_after(group, (Op::AllReduce, self.all_reduce * size), scattered_s);
            }
        }
    }
}
