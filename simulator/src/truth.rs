//! What a fault truly costs.

use crate::model::Model;
use crate::{LookAlike, Spec};

/// How many steps are played, spread evenly over the time in question.
const STEPS: u32 = 120;

/// How much longer the mean step from `from_s` to `to_s` is for the faults of `host` alone.
///
/// The same steps are played with and without them, on the same random numbers.
pub fn true_slowdown(spec: &Spec, host: usize, from_s: f64, to_s: f64) -> f64 {
    // A checkpoint may be rarer than the steps that are played, so its mean is added instead.
    let stall_s = |like| match like {
        LookAlike::Checkpoints { every, stall_s } => Some(stall_s / every.max(1) as f64),
        _ => None,
    };
    let restart_s = spec.elastic_restart().map_or(f64::INFINITY, |(at_s, _)| at_s);
    let time_s = |n: u32| from_s + (to_s - from_s) * (f64::from(n) + 0.5) / f64::from(STEPS);
    let steps = |restarted: bool| {
        let all = (0..STEPS).map(|number| (number, time_s(number)));
        all.filter(move |(_, time_s)| (*time_s >= restart_s) == restarted)
    };
    let mean_step_s = |faults| {
        let mut spec = Spec { faults, ..spec.clone() };
        let stall_s_each_step = spec.look_alike(stall_s).unwrap_or(0.0);
        spec.look_alikes.retain(|&like| stall_s(like).is_none());
        let model = Model::new(spec);
        let total_s = model.time_s(steps(false)) + model.after_restart().time_s(steps(true));
        total_s / f64::from(STEPS) + stall_s_each_step
    };
    let own_faults = spec.faults.iter().copied().filter(|fault| fault.host == host).collect();
    mean_step_s(own_faults) / mean_step_s(Vec::new()) - 1.0
}
