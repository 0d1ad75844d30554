//! The verdict on a whole job, once its suspects are known.

use super::{Decisions, Incident};
use crate::impact::Shape;
use crate::measure::hang::Silence;
use crate::measure::pace::{Growth, Pace};
use crate::memory::{Baseline, Suspicion};
use crate::model::Snapshot;
use crate::result::{Suspect, Verdict};
use std::collections::BTreeMap;

/// Why a job has its verdict.
pub enum Reason<'a> {
    Hung(&'a Silence),
    /// The costliest of the suspects.
    Straggler(&'a Suspect, Option<(f32, usize)>),
    Together(&'a Incident),
    Slowed(Growth),
    Shape(Shape),
    Healthy,
    NoData,
    NotCommunicating(&'a Silence),
    NotCompared,
}

/// What has been measured of the job as a whole.
pub struct WholeJob {
    /// Whether its hosts could be compared.
    pub compared: bool,
    pub pace: Pace,
    pub baseline: Option<Baseline>,
    pub shape: Shape,
    pub silence: Option<Silence>,
}

/// The reason for the verdict, and how much it slows the job. `suspects` are the costliest first.
pub fn reason<'a>(
    snapshot: &Snapshot,
    job: &'a WholeJob,
    decisions: &'a Decisions,
    suspicions: &BTreeMap<String, Suspicion>,
    suspects: &'a [Suspect],
) -> (Reason<'a>, Option<f32>) {
    let (config, hosts) = (snapshot.config, snapshot.live.len());
    let loss = |verdicts: &[Verdict]| {
        config.min_job_loss as f32
            * if verdicts.contains(&snapshot.memory.verdict) { 0.8 } else { 1.0 }
    };
    // A host that is about to be named, or has just recovered, explains a slower job too.
    let explained = decisions.has_costly_host
        || suspicions.values().any(|s| snapshot.now_s - s.last_slow_s < 2.0 * config.recovery_s);
    let slowed = job
        .pace
        .slowed(job.baseline, loss(&[Verdict::Widespread, Verdict::Network]))
        .filter(|_| !explained);
    let Shape { stalls, rotating, heavy_role } = job.shape;
    let expected = snapshot.job.members.iter().filter(|member| !member.has_left()).count();
    if let Some(silence) = &job.silence {
        let is_hung = silence.waiting > 0;
        (if is_hung { Reason::Hung(silence) } else { Reason::NotCommunicating(silence) }, None)
    } else if let Some(worst) = suspects.first() {
        let mut candidates = decisions.hosts.iter().map(|host| &host.candidate);
        let own = candidates.find(|candidate| snapshot.name(candidate.member) == worst.host);
        let excess = own.and_then(|candidate| candidate.basis.excess());
        (Reason::Straggler(worst, excess), worst.job_slowdown.map(|cost| cost as f32))
    } else if let Some(incident) = decisions.incident.as_ref().filter(|incident| incident.is_proven)
    {
        (Reason::Together(incident), incident.cost)
    } else if 2 * hosts < expected || hosts == 0 {
        (Reason::NoData, None)
    } else if let Some((slowdown, growth)) = slowed {
        (Reason::Slowed(if job.compared { growth } else { Growth::Unknown }), Some(slowdown))
    } else if !job.compared {
        (Reason::NotCompared, None)
    } else if stalls + rotating + heavy_role >= loss(&[Verdict::Workload])
        && !decisions.has_costly_host
    {
        let share = (stalls + rotating + heavy_role).min(0.95);
        (Reason::Shape(job.shape), Some(share / (1.0 - share)))
    } else {
        (Reason::Healthy, None)
    }
}
