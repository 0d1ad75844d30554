//! What lies before the window: the job's step before a host's fault.

use crate::measure::pace::Pace;
use crate::model::Snapshot;
use crate::stats::Estimate;

#[derive(Clone, Copy)]
pub struct StepBefore {
    pub step: Estimate,
    pub is_remembered: bool,
}

/// `was_well` says whether the host was sound during the point that ends at a given time.
///
/// A suspect keeps the step that it was named on. Any other host keeps its step once the window
/// has begun to lose the time before the onset, lest the last few points of that decide.
pub fn step_before(
    snapshot: &Snapshot,
    pace: &Pace,
    (member, onset_s): (usize, f64),
    was_well: impl Fn(f64) -> bool,
) -> Option<StepBefore> {
    let remembered = snapshot
        .step_before(member, pace.in_seconds)
        .filter(|_| !snapshot.memory.is_other_pace(pace.kind));
    let remembered =
        remembered.map(|step| StepBefore { step: pace.remembered(step), is_remembered: true });
    let is_leaving = snapshot.age_s() > snapshot.config.window_s
        && pace.is_shortly_before(snapshot.start_s(0), onset_s.max(snapshot.start_s(0)));
    let seen =
        || Some(StepBefore { step: pace.step_before(onset_s, was_well)?, is_remembered: false });
    remembered.filter(|_| is_leaving || snapshot.suspected(member).is_some()).or_else(seen)
}
