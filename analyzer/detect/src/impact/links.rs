//! What a host's bytes and the job's waits say of the time that a link costs.

use crate::measure::gpu_time::own_share;
use crate::measure::pace::Pace;
use crate::measure::ports::TrainingPorts;
use crate::measure::symptoms::Load;
use crate::measure::transfers::TransferTimes;
use crate::model::Snapshot;
use crate::stats;

/// The share of a link's rate that collectives are taken to get while they transfer. A judgement,
/// between large messages, which get nearly all of it, and small ones, which get half or less.
const EFFICIENCY: f32 = 0.75;
/// The least that they are taken to get. A margin.
const LEAST_EFFICIENCY: f32 = 0.6;
/// The later stages of a pipeline send their gradients while the earlier ones finish their backward
/// passes. Those are twice the work of forward ones, so that slack is up to two thirds of the bubble.
pub const BACKWARD_SHARE: f32 = 2.0 / 3.0;
/// Less unexplained waiting than this is not taken for a bubble. A small margin, since a bubble that
/// goes unseen gets a harmless link named.
const LEAST_BUBBLE: f32 = 0.05;
/// GPUs that wait only once in a step have stages only if the pipeline is deep. Its bubble is then
/// at least this large: a third for four stages and eight micro-batches, less a margin.
const LEAST_UNBROKEN_BUBBLE: f32 = 0.2;
/// Waits must be this share of the step to be put down to a link that has always been narrow.
/// A margin for their error, and for waits that have other causes.
pub const LEAST_EXPOSED: f32 = 0.1;

/// A path that is this full is busy for two thirds of the step, which is all of a backward pass.
const SATURATED: f32 = BACKWARD_SHARE * EFFICIENCY;
/// In a shorter step, samples at 10 Hz each blend work and waiting: this is three of them.
const SHORTEST_RESOLVED_STEP_S: f32 = 0.3;
/// Waits are averaged over two minutes, which hold a whole step of the longest that is measured.
const LATELY_BUCKETS: i64 = 12;
/// GPUs that wait for this share of their calls' time hide none of it. A margin for the error in the
/// activity of a waiting GPU.
const SAME_WAITS: f32 = 0.85;

/// The share of the step for which sound links are busy.
fn transfer_share(snapshot: &Snapshot, ports: &TrainingPorts) -> Option<f32> {
    Some(ports.usual_load(snapshot)? / EFFICIENCY)
}

/// The share of the step that faster GPUs could save before the job ran at the pace of its links:
/// as is likely, and at the least.
pub fn above_transfers(snapshot: &Snapshot, ports: &TrainingPorts) -> [f32; 2] {
    let load = ports.usual_load(snapshot).unwrap_or(0.0);
    [EFFICIENCY, LEAST_EFFICIENCY].map(|efficiency| (1.0 - load / efficiency).max(0.0))
}

/// Without timings, the share of a step that may be a pipeline's bubble: the waiting that is
/// explained by neither sound links nor the share that is `lost` to a fault.
pub fn bubble(snapshot: &Snapshot, pace: &Pace, ports: &TrainingPorts, lost: f32) -> f32 {
    let waits_once = snapshot.memory.rhythm.and_then(|rhythm| rhythm.waits_once()) == Some(true);
    let unexplained = pace.waiting.or(pace.exposed).unwrap_or(0.0)
        - transfer_share(snapshot, ports).unwrap_or(0.0)
        - lost;
    let least = if waits_once { LEAST_UNBROKEN_BUBBLE } else { LEAST_BUBBLE };
    if unexplained < least { 0.0 } else { unexplained }
}

/// The share of the step that slow links cost, by the times of one rank's transfers. Sound links
/// would save their extra time, but no more than its GPU now waits for them.
pub fn lost_in_transfers(snapshot: &Snapshot, pace: &Pace, times: TransferTimes) -> f32 {
    let TransferTimes { member, own, tail, rest } = times;
    let (in_calls, role) = (1.0 - own, pace.role(member));
    // Compute runs behind calls where the GPUs wait for less time than their calls last. Peers that
    // have more own time show that too.
    let resolves_waits = pace.points.last().is_some_and(|it| it.step >= SHORTEST_RESOLVED_STEP_S);
    let gpus = snapshot.job.members[member].gpus.iter().filter(|_| resolves_waits);
    let lately = snapshot.last(LATELY_BUCKETS);
    let by_activity = stats::median(gpus.filter_map(|gpu| own_share::waiting(gpu, &lately)));
    let by_activity = Some(by_activity).filter(|&waiting| waiting < SAME_WAITS * in_calls);
    let waiting = (1.0 - role.own).min(by_activity.unwrap_or(in_calls));

    // The GPUs wait for the tail, then for other ranks, and only then for the rest of the transfers.
    let for_others = (in_calls - tail.now - rest.now).max(0.0);
    let for_rest = (waiting - tail.now - for_others).max(0.0);
    let in_tail = tail.extra * (waiting / tail.now).min(1.0);
    (in_tail + rest.extra.min(for_rest) - role.slack).max(0.0)
}

/// The most of a step that slow links can cost: the extra time of a rank's transfers.
pub fn at_most(times: TransferTimes) -> f32 {
    /// A margin for the error in that.
    const MARGIN: f32 = 1.05;
    (MARGIN * times.extra()).min(1.0 - times.own)
}

/// Without timings, the share of the step that a narrow path costs, where the job was never seen
/// without it. `exposed` is as in a [`Pace`].
pub fn lost_to(load: Load, exposed: f32) -> Option<f32> {
    // The transfers take at least their bytes' time. What the job does not wait for runs behind work.
    let is_overlapped = exposed < load.narrow;
    if is_overlapped && exposed < LEAST_EXPOSED {
        return Some(0.0);
    }
    // A sound path would shorten the waits in proportion. Where the job runs at the pace of this
    // one, they would shorten by all of the time that it saves.
    let (transfers, saved) = (load.narrow / EFFICIENCY, 1.0 - load.sound / load.narrow);
    let waited = if load.narrow >= SATURATED { transfers } else { transfers.min(exposed) };
    stats::known((waited * saved).min(exposed).max(0.0))
}

/// Whether a path could carry the load. One that could not is not the one that the traffic takes.
pub fn is_possible(load: &Load) -> bool {
    load.narrow * EFFICIENCY <= 1.0
}
