//! What a host's bytes and the job's waits say of the time that a link costs.

use crate::measure::gpu_time::own_share;
use crate::measure::pace::Pace;
use crate::measure::ports::TrainingPorts;
use crate::measure::symptoms::Load;
use crate::model::Snapshot;
use crate::stats;

/// The share of a link's rate that collectives are taken to get while they transfer. A judgement,
/// between large messages, which get nearly all of it, and small ones, which get half or less.
const EFFICIENCY: f32 = 0.75;
/// The later stages of a pipeline send their gradients while the earlier ones finish their backward
/// passes. Those are twice the work of forward ones, so that slack is up to two thirds of the bubble.
pub const BACKWARD_SHARE: f32 = 2.0 / 3.0;
/// Less unexplained waiting than this is not taken for a bubble. A margin: any job has some, in
/// exchanges within its hosts and in the error of `EFFICIENCY`.
const LEAST_BUBBLE: f32 = 0.1;
/// Waits must be this share of the step to be put down to a link that has always been narrow.
/// A margin for their error, and for waits that have other causes.
pub const LEAST_EXPOSED: f32 = 0.1;

/// A path that is this full is busy for two thirds of the step, which is all of a backward pass.
const SATURATED: f32 = BACKWARD_SHARE * EFFICIENCY;
/// In a shorter step, samples at 10 Hz each blend work and waiting: this is three of them.
const SHORTEST_RESOLVED_STEP_S: f32 = 0.3;

/// The share of the step for which sound links are busy.
pub fn transfer_share(snapshot: &Snapshot, ports: &TrainingPorts) -> Option<f32> {
    Some(ports.usual_load(snapshot)? / EFFICIENCY)
}

/// Without timings, the share of a step that may be a pipeline's bubble: the waiting that is
/// explained by neither sound links nor the share that is `lost` to a fault.
pub fn bubble(snapshot: &Snapshot, pace: &Pace, ports: &TrainingPorts, lost: f32) -> f32 {
    let has_no_stages = snapshot.memory.rhythm.and_then(|rhythm| rhythm.waits_once()) == Some(true);
    let unexplained =
        pace.exposed.unwrap_or(0.0) - transfer_share(snapshot, ports).unwrap_or(0.0) - lost;
    if has_no_stages || unexplained < LEAST_BUBBLE { 0.0 } else { unexplained }
}

/// The share of the step in which the busiest GPUs wait. Timings count every call, also one that
/// runs behind compute, so the GPUs' activity has the last word where it is known.
pub fn exposed(snapshot: &Snapshot, pace: &Pace) -> Option<f32> {
    let resolves_waits =
        || pace.recent().is_some_and(|level| level.step >= SHORTEST_RESOLVED_STEP_S);
    let by_activity =
        (pace.in_seconds && resolves_waits()).then(|| own_share::least_waiting(snapshot));
    Some(pace.exposed?.min(by_activity.flatten().unwrap_or(1.0)))
}

/// The share of the step that a narrow path costs, where the job was never seen without it.
/// `exposed` and `slack` are as in a [`Pace`].
pub fn lost_to(load: Load, exposed: f32, slack: f32) -> Option<f32> {
    // A path that carries more than it can is not the one that the traffic takes.
    if load.narrow * EFFICIENCY > 1.0 {
        return None;
    }
    // The transfers take at least their bytes' time. What the job does not wait for runs behind work.
    let is_overlapped = exposed + slack < load.narrow;
    if is_overlapped && exposed < LEAST_EXPOSED {
        return Some(0.0);
    }
    // A sound path would shorten the waits in proportion. Where the job runs at the pace of this
    // one, they would shorten by all of the time that it saves.
    let (transfers, saved) = (load.narrow / EFFICIENCY, 1.0 - load.sound / load.narrow);
    let waited = if load.narrow >= SATURATED { transfers } else { transfers.min(exposed + slack) };
    stats::known((waited * saved - slack).min(exposed).max(0.0))
}
