//! The passes of a step, for each family of shapes.

mod data;
mod expert;
mod pipeline;
mod ring;
mod rollouts;
mod sharded;
mod tensor;
#[cfg(test)]
mod tests;

use crate::Shape;
use crate::step::{Mode, Step};
pub use rollouts::POLICY;

/// The shares of compute in the forward and the backward pass.
const FORWARD: f64 = 1.0 / 3.0;
const BACKWARD: f64 = 2.0 / 3.0;

/// The passes that are made of a batch.
fn directions(mode: Mode) -> &'static [f64] {
    match mode {
        Mode::Training => &[FORWARD, BACKWARD],
        Mode::Evaluation => &[FORWARD],
    }
}

/// Plays one batch, up to where the optimiser would start.
pub fn play(step: &mut Step, mode: Mode) {
    let (ranks, per_host) = (step.spec.ranks(), step.spec.gpus_per_host);
    match step.spec.shape {
        Shape::Data => data::blocking(step, mode),
        Shape::Overlap | Shape::Ddp { .. } => data::overlapped(step, mode),
        Shape::Fsdp(sharding) => sharded::play(step, mode, sharding, ranks, 1.0),
        Shape::Hybrid { shard_hosts, sharding } => {
            sharded::play(step, mode, sharding, shard_hosts * per_host, 1.0)
        }
        Shape::Tensor { width } => tensor::play(step, mode, width),
        Shape::Pipeline { stages } => pipeline::one_forward_one_backward(step, mode, stages),
        Shape::Interleaved { stages, chunks, microbatches } => {
            pipeline::interleaved(step, mode, stages, chunks, microbatches)
        }
        Shape::RingAttention { width, layers } => ring::play(step, mode, width, layers),
        Shape::Expert { width } => expert::play(step, mode, width, expert::Calls::Collective),
        Shape::AllToAll { width } => expert::play(step, mode, width, expert::Calls::ForEachPeer),
        Shape::Rollouts { tail } => rollouts::play(step, mode, tail),
    }
}
