//! The verdict on a whole job, once its suspects are known.

use super::{Decision, Decisions, Incident, Rule};
use crate::impact::Shape;
use crate::impact::slow_links::PricedLinks;
use crate::measure::hang::Silence;
use crate::measure::pace::{Growth, Pace};
use crate::memory::{Baseline, Hang, Suspicion};
use crate::model::Snapshot;
use crate::result::{Suspect, Verdict};
use std::collections::BTreeMap;

/// A verdict on the whole job stands down to this share of the loss that it took to give it.
const KEPT_SHARE: f32 = 0.8;
/// A host that has just recovered explains a slower job for this many times `recovery_s`.
const EXPLAINS_FOR: f64 = 2.0;
/// No part of a job's shape is taken to be more than this share of its step.
const MAX_SHARE: f32 = 0.95;

/// Why a job has its verdict.
pub enum Reason<'a> {
    Hung(&'a Hang),
    /// The costliest of the suspects, with its decision if it is not merely held.
    Straggler(&'a Suspect, Option<&'a Decision<'a>>),
    Together(&'a Incident),
    /// Links are slow, and any of these hosts could be behind them.
    SlowLinks(&'a [usize]),
    Slowed(Growth),
    /// A rank is late by the job's own doing.
    ByDesign(&'a Decision<'a>),
    Shape(Shape),
    Healthy,
    /// Ranks wait in a call, for no longer yet than a checkpoint may take.
    Waiting(&'a Hang),
    NotCommunicating(&'a Hang),
    NoData,
    NotCompared,
    /// Nothing was found, but on these hosts a straggler would not have shown.
    NotSeen(&'a [usize]),
    /// The same for ranks that send nothing.
    RanksNotSeen,
    /// A host looks slow enough to be named, and chance could still explain that.
    NotProven(&'a Decision<'a>),
}

/// What has been measured of the job as a whole.
pub struct WholeJob {
    /// Whether any of its hosts could be compared.
    pub compared: bool,
    /// The hosts that lack data, and the live ones that could not be compared well enough.
    pub lacks_hosts: bool,
    pub unseen_hosts: Vec<usize>,
    /// How many more members its widest group has than send timings.
    pub unseen_ranks: usize,
    pub pace: Pace,
    pub baseline: Option<Baseline>,
    pub shape: Shape,
    pub slow_links: Option<PricedLinks>,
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
    let expected = snapshot.job.members.iter().filter(|member| !member.has_left()).count();
    if let Some(Silence { hang, is_final: true }) = &job.silence {
        return (
            if hang.calls.is_empty() { Reason::NotCommunicating(hang) } else { Reason::Hung(hang) },
            None,
        );
    }
    if let Some(worst) = suspects.first() {
        let own =
            decisions.hosts.iter().find(|host| snapshot.name(host.candidate.member) == worst.host);
        return (Reason::Straggler(worst, own), worst.job_slowdown.map(|cost| cost as f32));
    }
    if let Some(incident) = decisions.incident.as_ref().filter(|incident| incident.is_proven) {
        return (Reason::Together(incident), incident.cost);
    }
    if 2 * hosts < expected || hosts == 0 {
        return (Reason::NoData, None);
    }
    let pauses = |host: &Decision| {
        host.rule == Some(Rule::JobPauses) && host.candidate.cost >= Some(least_loss(snapshot, &[]))
    };
    // A host that is about to be named, has just recovered or pauses explains a slower job too.
    let is_explained = decisions.has_costly_host
        || decisions.hosts.iter().any(pauses)
        || suspicions
            .values()
            .any(|s| snapshot.now_s - s.last_slow_s < EXPLAINS_FOR * config.recovery_s);
    let loss = slowdown(snapshot, job).filter(|_| !is_explained);
    let loss =
        loss.or_else(|| workload(snapshot, job, decisions).filter(|_| !decisions.has_costly_host));
    loss.map_or_else(
        || (nothing_found(snapshot, job, decisions), None),
        |(reason, cost)| (reason, Some(cost)),
    )
}

/// The least cost that gives one of `verdicts`.
fn least_loss(snapshot: &Snapshot, verdicts: &[Verdict]) -> f32 {
    let is_standing = verdicts.contains(&snapshot.memory.verdict);
    snapshot.config.min_job_loss as f32 * if is_standing { KEPT_SHARE } else { 1.0 }
}

/// Whether the job is slower than it was, or than its links should let it be.
fn slowdown<'a>(snapshot: &Snapshot, job: &'a WholeJob) -> Option<(Reason<'a>, f32)> {
    let least = least_loss(snapshot, &[Verdict::Widespread, Verdict::Network]);
    let slowed = job.pace.slowed(job.baseline, least);
    let links = job.slow_links.as_ref().filter(|links| links.cost >= least);
    let reason = match (links, slowed.map(|(_, growth)| growth)) {
        (Some(links), None | Some(Growth::Transfers)) => Reason::SlowLinks(&links.links.hosts),
        // Waiting for a rank that is not seen looks like a slow transfer.
        (_, Some(Growth::Transfers)) if job.lacks_hosts || job.unseen_ranks > 0 => {
            Reason::Slowed(Growth::Unknown)
        }
        (_, Some(_)) if !job.compared => Reason::Slowed(Growth::Unknown),
        (_, growth) => Reason::Slowed(growth?),
    };
    Some((reason, slowed.map(|(cost, _)| cost).or(links.map(|links| links.cost))?))
}

/// Whether the job's own shape, or a rank that is late by its design, costs enough to tell of.
fn workload<'a>(
    snapshot: &Snapshot,
    job: &WholeJob,
    decisions: &'a Decisions,
) -> Option<(Reason<'a>, f32)> {
    let share = |host: &Decision| host.candidate.cost.map_or(0.0, |cost| cost / (1.0 + cost));
    let by_design =
        decisions.hosts.iter().filter(|host| host.rule.is_some_and(Rule::blames_the_job));
    let by_design = by_design.max_by(|a, b| share(a).total_cmp(&share(b)));
    let total = (job.shape.total() + by_design.map_or(0.0, share)).min(MAX_SHARE);
    let reason = by_design
        .filter(|host| share(host) > job.shape.total())
        .map_or(Reason::Shape(job.shape), Reason::ByDesign);
    (job.compared && total >= least_loss(snapshot, &[Verdict::Workload]))
        .then_some((reason, total / (1.0 - total)))
}

/// `healthy` is a claim that a straggler would have been seen.
fn nothing_found<'a>(
    snapshot: &Snapshot,
    job: &'a WholeJob,
    decisions: &'a Decisions,
) -> Reason<'a> {
    let least = least_loss(snapshot, &[]);
    let is_unproven = |host: &&Decision| {
        host.rule == Some(Rule::TooLittleEvidence) && host.candidate.cost >= Some(least)
    };
    if let Some(silence) = &job.silence {
        Reason::Waiting(&silence.hang)
    } else if !job.compared {
        Reason::NotCompared
    } else if job.lacks_hosts {
        Reason::NoData
    } else if let Some(host) = decisions.hosts.iter().find(is_unproven) {
        Reason::NotProven(host)
    } else if !job.unseen_hosts.is_empty() {
        Reason::NotSeen(&job.unseen_hosts)
    } else if job.unseen_ranks > 0 {
        Reason::RanksNotSeen
    } else {
        Reason::Healthy
    }
}
