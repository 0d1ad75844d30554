//! Holds a suspect until it has been well for long enough, so that a verdict does not flap.

use crate::decision::{Decision, Decisions, Rule};
use crate::impact::Basis;
use crate::impact::late_ranks::PricedRank;
use crate::memory::{Suspicion, UsualLateness};
use crate::model::Snapshot;
use crate::result::{MAX_LISTED, Suspect, rounded};
use crate::stats;
use std::collections::BTreeMap;

/// The present suspects, and for a window more those that were cleared. A host that is named now
/// has no `evidence` yet: `words` gives it that.
pub fn hold(
    snapshot: &Snapshot,
    decisions: &Decisions,
    job_stopped: bool,
) -> BTreeMap<String, Suspicion> {
    let (config, now_s) = (snapshot.config, snapshot.now_s);
    let mut suspicions = snapshot.memory.suspicions.clone();
    let longest_hold_s = config.window_s / 2.0;
    for named in decisions.hosts.iter().filter(|host| host.rule.is_none()) {
        let mut suspect = suspect(snapshot, named);
        let known = suspicions.remove(&suspect.host);
        if let Some(known) = known.as_ref().filter(|known| !known.cleared) {
            suspect.flagged_after_s = known.suspect.flagged_after_s;
            suspect.onset_after_s = known.suspect.onset_after_s;
        }
        let relapses = known.as_ref().map_or(0, |known| known.relapses + u32::from(known.cleared));
        let from_s = named.candidate.priced_from_s();
        let is_same_fault = |known: &Suspicion| from_s - known.last_slow_s < longest_hold_s;
        let mut lost = known.filter(is_same_fault).map(|known| known.lost).unwrap_or_default();
        let cost = named.candidate.cost.and_then(stats::known);
        let cost = cost.map(|cost| lost.record(from_s.min(now_s), now_s, cost));
        suspect.job_slowdown = cost.and_then(rounded);
        let before = named.candidate.before.clone();
        let suspicion =
            Suspicion { suspect, last_slow_s: now_s, cleared: false, relapses, before, lost };
        suspicions.insert(suspicion.suspect.host.clone(), suspicion);
    }
    let release = job_stopped || decisions.incident.is_some();
    for (host, suspicion) in &mut suspicions {
        let hold_s = (config.recovery_s * f64::from(suspicion.relapses).exp2()).min(longest_hold_s);
        let seen = snapshot
            .job
            .member(host)
            .is_some_and(|member| snapshot.live.binary_search(&member).is_ok());
        let well_s = now_s - suspicion.last_slow_s;
        suspicion.cleared |= well_s >= hold_s || !seen || (release && well_s > 0.0);
    }
    suspicions.retain(|_, suspicion| now_s - suspicion.last_slow_s < config.window_s);
    suspicions
}

/// The suspects that are held, the costliest first.
pub fn suspects(suspicions: &BTreeMap<String, Suspicion>) -> Vec<Suspect> {
    let held = suspicions.values().filter(|suspicion| !suspicion.cleared);
    let mut suspects: Vec<Suspect> = held.map(|suspicion| suspicion.suspect.clone()).collect();
    suspects
        .sort_by(|a, b| b.job_slowdown.unwrap_or(0.0).total_cmp(&a.job_slowdown.unwrap_or(0.0)));
    suspects
}

fn suspect(snapshot: &Snapshot, Decision { candidate, diagnosis, .. }: &Decision) -> Suspect {
    let host = &snapshot.job.members[candidate.member].host;
    let flagged_after_s = tenths(snapshot.age_s()).max(0.0);
    Suspect {
        host: host.name.clone(),
        instance_id: Some(host.instance_id.clone()).filter(|id| !id.is_empty()),
        ranks: candidate.ranks.clone(),
        gpus: candidate.gpus.clone(),
        cause: diagnosis.cause,
        physical_evidence: !diagnosis.explaining.is_empty(),
        job_slowdown: None,
        delay_s: candidate.delay_s.and_then(rounded),
        flagged_after_s,
        onset_after_s: tenths((candidate.onset_s - snapshot.job.first_data_s).max(0.0))
            .min(flagged_after_s),
        evidence: Vec::new(),
        proposed_report: None,
    }
}

fn tenths(seconds: f64) -> f64 {
    const PER_SECOND: f64 = 10.0;
    (seconds * PER_SECOND).round() / PER_SECOND
}

/// The host on which each rank was last a suspect, with the present `suspects` added.
pub fn slow_ranks(snapshot: &Snapshot, suspects: &[Suspect]) -> BTreeMap<u32, String> {
    let mut ranks = snapshot.memory.slow_ranks.clone();
    for suspect in suspects {
        for &rank in &suspect.ranks {
            // Where it is named again on another host, something there shows a fault of its own.
            if ranks.len() < MAX_LISTED || ranks.contains_key(&rank) {
                ranks.insert(rank, suspect.host.clone());
            }
        }
    }
    ranks
}

/// How late the ranks are that the job's own code or data makes so. Each is measured in its first
/// steps, so that it can still be named if its host then slows it further.
pub fn late_by_design(snapshot: &Snapshot, decisions: &Decisions) -> BTreeMap<u32, UsualLateness> {
    /// As many steps as have places.
    const FIRST_STEPS: usize = 32;
    let mut ranks = snapshot.memory.late_by_design.clone();
    for host in decisions.hosts.iter().filter(|host| host.rule.is_some_and(Rule::blames_the_job)) {
        let Basis::LateRank(PricedRank { lateness, number, .. }) = &host.candidate.basis else {
            continue;
        };
        let is_open = if ranks.contains_key(number) {
            lateness.episode.seen <= FIRST_STEPS
        } else {
            ranks.len() < MAX_LISTED
        };
        let is_from_the_start = lateness.part.is_none() && lateness.excess_before.is_none();
        if is_open && is_from_the_start && lateness.excess.is_finite() {
            let delay = lateness.difference.and_then(|it| stats::known(it.delay));
            ranks.insert(*number, UsualLateness { excess: lateness.excess, delay });
        }
    }
    ranks
}
