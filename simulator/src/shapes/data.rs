//! Data parallel: every rank holds the whole model, and all reduce their gradients.

use super::{BACKWARD, FORWARD};
use crate::Shape;
use crate::step::{Mode, Step};
use crate::transfer::{Communicator, Purpose};
use laggard_telemetry::sample::Op;

/// The gradients are reduced once the backward pass is done.
pub fn blocking(step: &mut Step, mode: Mode) {
    let (all, transfers) = (step.all(), step.spec.transfer_share);
    let work = step.compute_share(transfers);
    if mode == Mode::Evaluation {
        return step.compute(all, FORWARD * work);
    }
    step.compute(all, work);
    let group = Communicator::new(Purpose::Gradients, all);
    for bucket in &step.model.parts {
        step.collective(&group, Op::AllReduce, transfers * bucket);
    }
}

/// Each bucket is reduced as soon as the step's last backward pass has filled it.
pub fn overlapped(step: &mut Step, mode: Mode) {
    let (all, transfers, buckets) = (step.all(), step.spec.transfer_share, &step.model.parts);
    // `Overlap` stretches its passes over the transfers that they hide: all but the last.
    let is_stretched = step.spec.shape == Shape::Overlap;
    let exposed = if is_stretched { transfers / buckets.len() as f64 } else { transfers };
    let pass = step.compute_share(exposed) / step.spec.shape.accumulation() as f64;
    if mode == Mode::Evaluation {
        return step.compute(all, FORWARD * pass * step.passes as f64);
    }
    step.compute(all, pass * ((step.passes - 1) as f64 + FORWARD));
    let mut group = Communicator::new(Purpose::Gradients, all);
    for bucket in buckets {
        step.compute(all, BACKWARD * pass * bucket);
        step.launch(&mut group, Op::AllReduce, transfers * bucket);
    }
    step.wait(all, group.free_s);
}
