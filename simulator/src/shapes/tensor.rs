//! Tensor parallel: a group shares each layer, and all-reduces its result before it goes on.

use super::FORWARD;
use crate::step::{Mode, Step};
use crate::transfer::Purpose;
use laggard_telemetry::sample::Op;

/// The all-reduces of a step. Half are in the forward pass.
const EXCHANGES: usize = 4;

pub fn play(step: &mut Step, mode: Mode, width: usize) {
    let groups = step.groups_within(width, Purpose::Tensor);
    let exchanges = step.model.exchange_share;
    let work = step.compute_share(exchanges + step.spec.transfer_share);
    let (count, work) = match mode {
        Mode::Training => (EXCHANGES, work),
        Mode::Evaluation => (EXCHANGES / 2, FORWARD * work),
    };
    for _ in 0..count {
        step.compute(step.all(), work / count as f64);
        step.collectives(&groups, Op::AllReduce, exchanges / EXCHANGES as f64);
    }
    if mode == Mode::Training {
        step.reduce_and_gather(width);
    }
}
