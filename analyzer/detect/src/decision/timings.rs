//! The rules for candidates that rest on the times of calls.

use super::Rule;
use super::stages::FaultyStages;
use crate::impact::Candidate;
use crate::impact::late_ranks::PricedRank;
use crate::measure::durations::ShortWaits;
use crate::measure::ranks::Standing;
use crate::measure::symptoms::{self, Symptom};
use crate::measure::transfers::SlowLinks;
use crate::model::Snapshot;

/// `is_backed` says whether a counter shows that its GPU computes more slowly.
pub fn against_late_rank(
    snapshot: &Snapshot,
    candidate: &Candidate,
    rank: &PricedRank,
    is_backed: bool,
    stages: &FaultyStages,
) -> Option<Rule> {
    // A host's suspicion vouches for none of its other ranks.
    let is_suspect = snapshot
        .suspected(candidate.member)
        .is_some_and(|before| before.ranks.is_empty() || before.ranks.contains_key(&rank.number));
    let was_elsewhere = |job_rank: &u32| {
        snapshot
            .memory
            .slow_ranks
            .get(job_rank)
            .is_some_and(|host| host != snapshot.name(candidate.member))
    };
    match rank.standing {
        Standing::Periodic => Some(Rule::Periodic),
        Standing::UnderMinExcess => Some(Rule::UnderMinExcess),
        Standing::WithinFleetSpread => Some(Rule::WithinFleetSpread),
        Standing::Slow if !rank.is_proven && !is_suspect => Some(Rule::TooLittleEvidence),
        Standing::Slow if is_backed => None,
        Standing::Slow if rank.pauses() => Some(Rule::JobPauses),
        // The wait for its batches is measured, and such a suspect is never reported.
        Standing::Slow if rank.phase.is_some() && !rank.needs_onset => None,
        Standing::Slow if !rank.between_steps && stages.is_outdone(snapshot, candidate.member) => {
            Some(Rule::BesideSlowStage)
        }
        Standing::Slow if rank.has_onset => None,
        Standing::Slow if rank.needs_onset => Some(Rule::NoSlowdown),
        Standing::Slow if rank.is_first_rank_habit => Some(Rule::FirstRankLogs),
        Standing::Slow => candidate.ranks.iter().any(was_elsewhere).then_some(Rule::FollowsRank),
    }
}

pub fn against_short_waits(snapshot: &Snapshot, waits: &ShortWaits) -> Option<Rule> {
    (!waits.is_proven && snapshot.suspected(waits.member).is_none())
        .then_some(Rule::TooLittleEvidence)
}

/// Two hosts under one busy switch can slow the same links as one of them would alone.
pub fn against_slow_links(
    candidate: &Candidate,
    links: &SlowLinks,
    symptoms: &[Symptom],
) -> Option<Rule> {
    let mut others = links.involved.iter().filter(|&&host| host != candidate.member);
    let shows_link_fault =
        |&host: &usize| symptoms::of_host(symptoms, host).iter().any(|it| !it.kind.slows_work());
    others.any(shows_link_fault).then_some(Rule::SymptomShared)
}
