//! Sentences about single hosts: the evidence against one, or why it is not named.

use super::{count, counters, percent, timings};
use crate::decision::{Decision, Decisions, Rule};
use crate::impact::{Basis, Candidate};
use crate::measure::symptoms::Symptom;
use crate::memory::Suspicion;
use crate::model::Snapshot;
use crate::result::{Finding, MAX_LISTED, NotNamed, Suspect};
use std::collections::BTreeMap;

/// The most symptoms that are listed as explaining a suspect's slowness, and the most others.
const MAX_EXPLAINING: usize = 6;
const MAX_BESIDES: usize = 2;

/// What was measured, the main point first.
pub fn measured(candidate: &Candidate) -> Vec<String> {
    match &candidate.basis {
        Basis::LateRank(rank) => timings::late_rank(candidate, rank),
        Basis::ShortWaits(waits) => timings::short_waits(waits),
        Basis::SlowLinks(links) => timings::slow_links(links),
        Basis::BusyGpu(gpu) => counters::busy_gpu(gpu),
        Basis::Symptom(symptom) => counters::pricing(symptom),
    }
}

/// The end of a sentence that begins "It is not named, because".
fn because(rule: Rule) -> &'static str {
    match rule {
        Rule::TooLittleEvidence => "chance could still explain that",
        Rule::UnderMinExcess => "that is not surely as much as detect.min_excess",
        Rule::WithinFleetSpread => {
            "healthy GPUs that differ as much as this job's do would explain that"
        }
        Rule::Periodic => "it is late at a fixed interval, as only the job's own code makes it",
        Rule::FirstRankLogs => {
            "rank 0 often logs or saves between steps, and has done so from the start"
        }
        Rule::JobPauses => "that is the job's own doing",
        Rule::FollowsRank => "the same rank was slow on another host, so its work is the cause",
        Rule::BesideSlowStage => {
            "another fault in its pipeline can make a healthy stage look that way"
        }
        Rule::MayBeHidden => {
            "that may fit in time for which it would wait anyway, such as a pipeline's bubble"
        }
        Rule::PausesByChance => {
            "all of the job's GPUs pause now and then, and chance could explain its share"
        }
        Rule::NoSlowdown => "the job did not slow when that began",
        Rule::SymptomShared => {
            "another host has the same symptom, and the job's loss may be all that host's"
        }
        Rule::CostsTooLittle => "that costs the job less than detect.min_job_slowdown",
        Rule::SharedIncident => "so many hosts are slow together that they have a cause in common",
        Rule::JobStopped => "the job's collectives have stopped",
    }
}

fn evidence(Decision { candidate, diagnosis, .. }: &Decision) -> Vec<String> {
    let sentences = |symptoms: &[&Symptom], most| -> Vec<String> {
        symptoms.iter().take(most).map(|symptom| counters::symptom(symptom)).collect()
    };
    let (measured, explaining) =
        (measured(candidate), sentences(&diagnosis.explaining, MAX_EXPLAINING));
    let besides = sentences(&diagnosis.besides, MAX_BESIDES);
    match candidate.basis {
        Basis::Symptom(_) => [explaining, measured, besides].concat(),
        _ => [measured, explaining, besides].concat(),
    }
}

/// Gives each host that is named now its evidence. One that is only held keeps what it had.
pub fn add_evidence(
    snapshot: &Snapshot,
    decisions: &Decisions,
    suspicions: &mut BTreeMap<String, Suspicion>,
) {
    for named in decisions.hosts.iter().filter(|host| host.rule.is_none()) {
        if let Some(suspicion) = suspicions.get_mut(snapshot.name(named.candidate.member)) {
            suspicion.suspect.evidence = evidence(named);
        }
    }
}

fn is_suspect(suspects: &[Suspect], host: &str) -> bool {
    suspects.iter().any(|suspect| suspect.host == host)
}

/// The hosts that came under suspicion and are no `suspects`.
pub fn not_named(
    snapshot: &Snapshot,
    decisions: &Decisions,
    suspects: &[Suspect],
) -> Vec<NotNamed> {
    let explain = |decision: &Decision| {
        let host = snapshot.name(decision.candidate.member);
        let rule = decision.rule.filter(|_| !is_suspect(suspects, host))?;
        let found = evidence(decision).first().map_or(String::new(), |first| format!("{first} "));
        let text = format!("{found}It is not named, because {}.", because(rule));
        Some(NotNamed { host: host.into(), rule: rule.name().into(), text })
    };
    decisions.hosts.iter().filter_map(explain).take(MAX_LISTED).collect()
}

/// What is wrong with hosts that are no `suspects`.
pub fn findings(
    snapshot: &Snapshot,
    decisions: &Decisions,
    symptoms: &[Symptom],
    suspects: &[Suspect],
) -> Vec<Finding> {
    let of_decision = |decision: &Decision| {
        let Decision { candidate, diagnosis, .. } = decision;
        candidate.basis.excess().filter(|_| decision.is_slow())?;
        let cost = candidate
            .cost
            .map_or(String::new(), |cost| format!(" That costs the job {}.", percent(cost)));
        let text = format!("{}{cost}", measured(candidate).first()?);
        Some(Finding { host: snapshot.name(candidate.member).into(), cause: diagnosis.cause, text })
    };
    let of_symptom = |symptom: &Symptom| Finding {
        host: snapshot.name(symptom.member).into(),
        cause: symptom.kind.cause,
        text: counters::symptom(symptom),
    };
    let all = decisions.hosts.iter().filter_map(of_decision).chain(symptoms.iter().map(of_symptom));
    all.filter(|finding| !is_suspect(suspects, &finding.host)).take(MAX_LISTED).collect()
}

/// The hosts that slow links leave under suspicion, where no one of them can be named.
pub fn behind_slow_links(snapshot: &Snapshot, members: &[usize]) -> impl Iterator<Item = NotNamed> {
    let text = format!(
        "It is in groups whose transfers are slow. It is not named, because any of {} could be behind that.",
        count(members.len(), "host")
    );
    members.iter().map(move |&member| NotNamed {
        host: snapshot.name(member).into(),
        rule: "link_not_placed".into(),
        text: text.clone(),
    })
}
