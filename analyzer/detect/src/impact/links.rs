//! What a host's bytes and the job's waits say of the time that a link costs.

use crate::measure::pace::Pace;
use crate::measure::ports::TrainingPorts;
use crate::measure::symptoms::Load;
use crate::model::Snapshot;

/// The share of a link's rate that collectives are taken to get while they transfer. A judgement,
/// between large messages, which get nearly all of it, and small ones, which get half or less.
const EFFICIENCY: f32 = 0.75;
/// A backward pass is twice the work of a forward one, so it makes two thirds of a pipeline's bubble.
const BACKWARD_SHARE: f32 = 2.0 / 3.0;
/// Less unexplained waiting than this is not taken for a bubble. A margin: any job has some, in
/// exchanges within its hosts and in the error of `EFFICIENCY`.
const LEAST_BUBBLE: f32 = 0.12;
/// Under overlap, the waits that are left must be this share of the step to be put down to a link.
/// A margin for their error, and for waits that have other causes.
const LEAST_EXPOSED: f32 = 0.1;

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

/// The share of a step by which a host's transfers may grow at no cost: the later stages of a
/// pipeline send their gradients while the earlier ones still work.
///
/// Only timings tell the stages apart. Without them this is the most that any stage may have.
pub fn slack(
    snapshot: &Snapshot,
    pace: &Pace,
    ports: &TrainingPorts,
    member: usize,
    lost: f32,
) -> f32 {
    let most = || BACKWARD_SHARE * bubble(snapshot, pace, ports, lost);
    pace.slack.get(member).copied().unwrap_or_else(most)
}

/// The share of the step that a narrow path costs, where the job was never seen without it.
pub fn lost_to(
    snapshot: &Snapshot,
    pace: &Pace,
    ports: &TrainingPorts,
    member: usize,
    load: Load,
) -> Option<f32> {
    let exposed = pace.exposed?;
    // A path that carries more than it can is not the one that the traffic takes.
    if load.narrow * EFFICIENCY > 1.0 {
        return None;
    }
    // The transfers take at least their bytes' time. What the job does not wait for runs behind work.
    let is_overlapped = exposed < load.narrow;
    if is_overlapped && exposed < LEAST_EXPOSED {
        return Some(0.0);
    }
    let transfers = (load.narrow / EFFICIENCY).min(if is_overlapped { 1.0 } else { exposed });
    let stretch = transfers * (1.0 - load.sound / load.narrow);
    crate::stats::known(
        (stretch - slack(snapshot, pace, ports, member, stretch)).min(exposed).max(0.0),
    )
}
