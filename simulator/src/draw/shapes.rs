//! Draws a job's shape, and fits its hosts and steps to it.
//!
//! Playing a job takes time in proportion to its calls. So short steps get few layers or buckets,
//! as they do in real jobs, and a job whose ranks make many calls gets few hosts.

use crate::noise::Noise;
use crate::{Shape, Sharding, Spec};

/// The most calls that a rank makes in a second, unless its shape cannot do with fewer.
const RANK_CALLS_PER_S: f64 = 100.0;
/// A job whose ranks each make more calls a second than this has at most `BUSY_JOB_HOSTS`, or the
/// fewest that its shape needs.
const BUSY_CALLS_PER_S: f64 = 25.0;
const BUSY_JOB_HOSTS: usize = 8;
const MOST_BUCKETS: f64 = 1000.0;
const WIDEST_ALL_TO_ALL: usize = 256;

/// A drawn shape, and what it asks of its job.
struct Drawn {
    shape: Shape,
    /// The hosts are a multiple of this.
    host_unit: usize,
    /// About how many calls a rank makes in a step.
    calls: usize,
}

/// FSDP is listed twice, as the commonest way to train large models.
const FAMILIES: [fn(&mut Noise, &mut Spec) -> Drawn; 14] = [
    |_, _| Drawn { shape: Shape::Data, host_unit: 1, calls: 2 },
    |_, _| Drawn { shape: Shape::Overlap, host_unit: 1, calls: 6 },
    tensor,
    pipeline,
    expert,
    ddp,
    fsdp,
    fsdp,
    hybrid,
    interleaved,
    no_replica,
    ring_attention,
    all_to_all,
    rollouts,
];

pub fn give_shape(noise: &mut Noise, spec: &mut Spec) {
    let Drawn { shape, host_unit, calls } = noise.pick(&FAMILIES)(noise, spec);
    spec.shape = shape;
    spec.step_s = spec.step_s.max(calls as f64 / RANK_CALLS_PER_S);
    let mut hosts = spec.hosts.len();
    if calls as f64 / spec.step_s > BUSY_CALLS_PER_S {
        // Twice the unit, so that a job that had replicas keeps one.
        hosts = hosts.min(BUSY_JOB_HOSTS.max(2 * host_unit));
    }
    spec.hosts.truncate(hosts / host_unit * host_unit);
}

/// One of the `choices` that are at most `most`, or else the first.
fn up_to(noise: &mut Noise, choices: &[usize], most: usize) -> usize {
    noise.pick(&choices[..choices.partition_point(|&choice| choice <= most).max(1)])
}

/// The calls that a rank has time for in a step.
fn most_calls(spec: &Spec) -> usize {
    (RANK_CALLS_PER_S * spec.step_s) as usize
}

/// Jobs that split a model are large, and their steps take at least a second or so.
fn lengthen_step(noise: &mut Noise, spec: &mut Spec) {
    spec.step_s = spec.step_s.max(noise.between(1.0, 3.0));
}

fn hosts_for(spec: &Spec, ranks: usize) -> usize {
    ranks.div_ceil(spec.gpus_per_host)
}

fn tensor(_: &mut Noise, spec: &mut Spec) -> Drawn {
    let width = spec.gpus_per_host.max(2);
    Drawn { shape: Shape::Tensor { width }, host_unit: hosts_for(spec, width), calls: 7 }
}

fn pipeline(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    lengthen_step(noise, spec);
    let stages = up_to(noise, &[2, 4, 8], spec.hosts.len() / 2);
    Drawn { shape: Shape::Pipeline { stages }, host_unit: stages, calls: 6 * (2 * stages).min(8) }
}

fn expert(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    let width = (spec.gpus_per_host * noise.pick(&[1, 2])).max(2);
    Drawn { shape: Shape::Expert { width }, host_unit: hosts_for(spec, width), calls: 6 }
}

fn ddp(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    spec.transfer_share = noise.between(0.05, 0.45);
    // One job in five is as full of buckets as its step has time for.
    let most = (most_calls(spec) as f64).clamp(2.0, MOST_BUCKETS);
    let buckets = if noise.happens(0.2) { most } else { noise.log_between(2.0, most) } as usize;
    let (equal_buckets, accumulation) = (noise.happens(0.5), noise.pick(&[1, 1, 2, 4, 8]));
    Drawn {
        shape: Shape::Ddp { buckets, equal_buckets, accumulation },
        host_unit: 1,
        calls: buckets,
    }
}

/// From transfers that are a tenth of the compute, to transfers that are one and a half times it.
fn sharding(noise: &mut Noise, spec: &mut Spec, calls_per_layer: usize) -> (Sharding, usize) {
    spec.transfer_share = noise.between(0.1, 0.6);
    // Half of the limit, since every sharded job makes many calls.
    let most_layers = most_calls(spec) / 2 / calls_per_layer;
    let layers = up_to(noise, &[4, 6, 8, 12, 16, 24, 32], most_layers);
    let accumulation = up_to(noise, &[1, 1, 1, 2, 4], most_layers / layers);
    let sharding = Sharding { layers, accumulation, clips_gradients: noise.happens(0.5) };
    (sharding, calls_per_layer * layers * accumulation)
}

fn fsdp(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    let (sharding, calls) = sharding(noise, spec, 3);
    Drawn { shape: Shape::Fsdp(sharding), host_unit: 1, calls }
}

fn hybrid(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    let (sharding, calls) = sharding(noise, spec, 4);
    let choices: &[usize] = if spec.gpus_per_host > 1 { &[1, 1, 2, 4] } else { &[2, 4] };
    let shard_hosts = up_to(noise, choices, spec.hosts.len() / 2);
    Drawn { shape: Shape::Hybrid { shard_hosts, sharding }, host_unit: shard_hosts, calls }
}

fn interleaved_stages(noise: &mut Noise, spec: &mut Spec, stages: usize, chunks: usize) -> Drawn {
    lengthen_step(noise, spec);
    // A micro-batch passes each chunk twice, with a receive, an all-reduce and a send.
    let calls_per_round = 6 * chunks * stages;
    let rounds = up_to(noise, &[1, 2, 4], most_calls(spec) / 2 / calls_per_round);
    let shape = Shape::Interleaved { stages, chunks, microbatches: rounds * stages };
    Drawn { shape, host_unit: stages, calls: rounds * calls_per_round }
}

fn interleaved(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    let (stages, chunks) = (up_to(noise, &[2, 4, 8], spec.hosts.len() / 2), noise.pick(&[2, 2, 4]));
    interleaved_stages(noise, spec, stages, chunks)
}

fn no_replica(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    let (stages, chunks) = (up_to(noise, &[4, 8, 16], spec.hosts.len()), noise.pick(&[1, 2]));
    spec.hosts.truncate(stages);
    interleaved_stages(noise, spec, stages, chunks)
}

fn ring_attention(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    lengthen_step(noise, spec);
    let width = up_to(noise, &[2, 4, 8, 16], spec.ranks());
    let calls_per_layer = 4 * (width - 1);
    let layers = up_to(noise, &[2, 4, 8], most_calls(spec) / 2 / calls_per_layer);
    let (host_unit, calls) = (hosts_for(spec, width), layers * calls_per_layer);
    Drawn { shape: Shape::RingAttention { width, layers }, host_unit, calls }
}

fn all_to_all(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    lengthen_step(noise, spec);
    let width = up_to(noise, &[4, 8, 8, 16, 16, 32, 64, WIDEST_ALL_TO_ALL], spec.ranks());
    // Four exchanges, each with two calls for each peer.
    let calls = 8 * (width - 1);
    spec.step_s = spec.step_s.max(2.0 * calls as f64 / RANK_CALLS_PER_S);
    Drawn { shape: Shape::AllToAll { width }, host_unit: hosts_for(spec, width), calls }
}

fn rollouts(noise: &mut Noise, spec: &mut Spec) -> Drawn {
    spec.step_s = spec.step_s.max(noise.log_between(5.0, 30.0));
    let shape = Shape::Rollouts { tail: noise.between(0.2, 0.6) };
    Drawn { shape, host_unit: 1, calls: 3 * crate::shapes::POLICY.layers }
}
