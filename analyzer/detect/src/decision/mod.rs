//! Names each candidate, or notes the rule that says why not.

pub mod cause;
mod counters;
mod rule;
mod stages;
mod timings;
pub mod verdict;

pub use rule::Rule;

use crate::impact::{Basis, Candidate};
use crate::measure::gpu_time::Activity;
use crate::measure::symptoms::{Symptom, backs_slow_compute};
use crate::model::Snapshot;
use crate::result::Cause;
use cause::Diagnosis;
use std::collections::BTreeMap;

/// What is decided of one host.
pub struct Decision<'a> {
    pub candidate: Candidate,
    /// Why it is not named. `None` names it.
    pub rule: Option<Rule>,
    pub diagnosis: Diagnosis<'a>,
}

impl Decision<'_> {
    /// Whether the host is known to be slow, named or not.
    pub fn is_slow(&self) -> bool {
        self.rule.is_none_or(Rule::grants_slowness)
    }
}

/// Hosts that are slow together.
pub struct Incident {
    pub hosts: usize,
    /// The topology label that most of them share.
    pub label: Option<String>,
    pub network: bool,
    pub cost: Option<f32>,
    /// Whether any of them is known to be slow.
    pub is_proven: bool,
}

pub struct Decisions<'a> {
    /// In order of member, one for each host that is a candidate.
    pub hosts: Vec<Decision<'a>>,
    pub incident: Option<Incident>,
    /// Whether a host outside the incident costs enough to be named, proven or not.
    pub has_costly_host: bool,
}

/// `activity` is what the GPUs' counters show, where timings do not compare the ranks.
pub fn decide<'a>(
    snapshot: &Snapshot,
    candidates: Vec<Candidate>,
    symptoms: &'a [Symptom],
    activity: Option<&Activity>,
    job_stopped: bool,
) -> Decisions<'a> {
    let stages = stages::FaultyStages::new(snapshot, &candidates, symptoms);
    let weigh = |candidate: Candidate| {
        let rule = match &candidate.basis {
            Basis::LateRank(rank) => {
                let is_backed = backs_slow_compute(symptoms, candidate.member, &candidate.gpus);
                timings::against_late_rank(snapshot, &candidate, rank, is_backed, &stages)
            }
            Basis::ShortWaits(waits) => timings::against_short_waits(snapshot, waits),
            Basis::SlowLinks(links) => timings::against_slow_links(&candidate, links, symptoms),
            Basis::BusyGpu(gpu) => activity.and_then(|activity| {
                counters::against_busy_gpu(snapshot, &candidate, gpu, symptoms, activity)
            }),
            Basis::Symptom(symptom) => counters::against_symptom(snapshot, &candidate, symptom),
        };
        (candidate, rule)
    };
    let diagnose = |(candidate, rule)| Decision {
        diagnosis: cause::diagnose(snapshot, &candidate, symptoms),
        candidate,
        rule,
    };
    let mut hosts: Vec<Decision> =
        by_host(candidates.into_iter().map(weigh).collect()).into_iter().map(diagnose).collect();

    let mut costly = Vec::new();
    for host in hosts.iter_mut().filter(|host| !host.rule.is_some_and(Rule::acquits)) {
        let Candidate { member, cost, .. } = host.candidate;
        if job_stopped {
            host.rule.get_or_insert(Rule::JobStopped);
        } else if cost.is_some_and(|cost| cost < snapshot.least_slowdown(member)) {
            host.rule.get_or_insert(Rule::CostsTooLittle);
        } else {
            costly.push(host);
        }
    }
    let costly_hosts = costly.len();
    let incident = incident(snapshot, costly);
    let has_costly_host = costly_hosts > incident.as_ref().map_or(0, |incident| incident.hosts);
    Decisions { hosts, incident, has_costly_host }
}

/// Joins the candidates of each host. The costliest with no rule against it speaks for the host.
fn by_host(mut found: Vec<(Candidate, Option<Rule>)>) -> Vec<(Candidate, Option<Rule>)> {
    /// An unknown cost ranks just above the least that names a host by default.
    const UNKNOWN_COST: f32 = 0.05;
    found.sort_by(|(a, a_rule), (b, b_rule)| {
        let cost = |candidate: &Candidate| candidate.cost.unwrap_or(UNKNOWN_COST);
        let doubt = |rule: &Option<Rule>| rule.map(|rule| (rule.acquits(), !rule.blames_the_job()));
        (a.member, doubt(a_rule)).cmp(&(b.member, doubt(b_rule))).then(cost(b).total_cmp(&cost(a)))
    });
    found.dedup_by(|(other, rule), (host, host_rule)| {
        let same = other.member == host.member;
        // On one host, to list a rank is to accuse it.
        let is_unproven = *rule == Some(Rule::TooLittleEvidence) && host_rule.is_none();
        if same && !is_unproven && !rule.is_some_and(Rule::acquits) {
            host.ranks.append(&mut other.ranks);
            host.gpus.append(&mut other.gpus);
            host.before.ranks.append(&mut other.before.ranks);
            host.before.own_s.append(&mut other.before.own_s);
            host.before.gpus.append(&mut other.before.gpus);
            host.before.step = host.before.step.or(other.before.step);
        }
        same
    });
    for list in found.iter_mut().flat_map(|(host, _)| [&mut host.ranks, &mut host.gpus]) {
        list.sort_unstable();
        list.dedup();
    }
    found
}

/// Finds which of the `costly` hosts are slow together, and keeps those from being named.
fn incident(snapshot: &Snapshot, mut costly: Vec<&mut Decision>) -> Option<Incident> {
    let (config, hosts) = (snapshot.config, snapshot.live.len());
    let most = (config.widespread_hosts as f64).max(config.widespread_share * hosts as f64);
    let many = costly.len() as f64 > most || (costly.len() == hosts && hosts > 1);
    let label = shared_label(snapshot, costly.iter().map(|host| host.candidate.member));
    costly.retain(|host| {
        many || label.as_ref().is_some_and(|(_, members)| members.contains(&host.candidate.member))
    });
    for host in &mut costly {
        host.rule.get_or_insert(Rule::SharedIncident);
    }
    (!costly.is_empty()).then(|| Incident {
        hosts: costly.len(),
        label: label
            .filter(|(_, members)| 2 * members.len() > costly.len())
            .map(|(label, _)| label),
        network: costly.iter().all(|host| host.diagnosis.cause == Cause::Network),
        cost: costly.iter().filter_map(|host| host.candidate.cost).reduce(f32::max),
        is_proven: costly.iter().any(|host| host.is_slow()),
    })
}

/// The topology label under which most hosts, and at least two, are slow, while others are not.
fn shared_label(
    snapshot: &Snapshot,
    slow: impl Iterator<Item = usize>,
) -> Option<(String, Vec<usize>)> {
    let mut under: BTreeMap<_, Vec<usize>> = BTreeMap::new();
    for member in slow {
        let labels = &snapshot.job.members[member].host.topology;
        labels.iter().for_each(|label| under.entry(label).or_default().push(member));
    }
    let shared = under.into_iter().filter(|((key, value), members)| {
        let all = || {
            snapshot
                .members()
                .filter(|(_, member)| member.host.topology.get(*key) == Some(*value))
                .count()
        };
        members.len() >= 2 && 2 * members.len() > all() && all() < snapshot.live.len()
    });
    shared
        .max_by_key(|(_, members)| members.len())
        .map(|((key, value), members)| (format!("{key} {value}"), members))
}
