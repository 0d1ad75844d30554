//! Reinforcement learning with generation and training on the same GPUs.

use super::sharded;
use crate::Sharding;
use crate::step::{Mode, Step};
use crate::transfer::{Communicator, Purpose};
use laggard_telemetry::sample::Op;

/// The model that is trained.
pub const POLICY: Sharding = Sharding { layers: 12, accumulation: 1, clips_gradients: true };
/// The shares of a step in a rank's median generation, in sharing out the rollouts, and in training.
const GENERATION: f64 = 0.5;
const SHARING: f64 = 0.002;
const TRAINING: f64 = 0.45;
/// A rollout is cut off at this many times the median.
const LONGEST: f64 = 4.0;

pub fn play(step: &mut Step, mode: Mode, tail: f64) {
    for rank in 0..step.spec.ranks() {
        let length = step.noise.log_normal(tail).min(LONGEST);
        step.run_kernels(rank, GENERATION * length);
    }
    step.collective(&Communicator::new(Purpose::World, step.all()), Op::AllGather, SHARING);
    sharded::play(step, mode, POLICY, step.spec.ranks(), TRAINING);
}
