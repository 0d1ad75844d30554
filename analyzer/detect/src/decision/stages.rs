//! Keeps a pipeline's sound stages from being named with its faulty one.
//!
//! A stage computes behind its sends for as long as the next stage leaves them waiting. So a fault
//! anywhere in the pipeline changes every stage's own time, by tens of percent.

use crate::impact::{Basis, Candidate};
use crate::measure::symptoms::Symptom;
use crate::model::Snapshot;
use crate::result::Cause;
use foldhash::HashMap;

/// For each pipeline's communicator, its worst fault.
pub struct FaultyStages(HashMap<u64, Fault>);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Fault {
    /// How much longer the stage computes. A symptom outweighs any such measurement.
    slower: f32,
    member: usize,
}

impl FaultyStages {
    pub fn new(snapshot: &Snapshot, candidates: &[Candidate], symptoms: &[Symptom]) -> Self {
        let late = candidates.iter().filter_map(|candidate| match &candidate.basis {
            Basis::LateRank(rank) if rank.is_faulty() => {
                Some(Fault { slower: rank.lateness.slower.mean, member: candidate.member })
            }
            _ => None,
        });
        // A symptom that has always been there has changed nothing.
        let is_news = |symptom: &&Symptom| {
            !symptom.is_mild
                && (symptom.history.onset() > 0 || snapshot.suspected(symptom.member).is_some())
        };
        let shown = symptoms
            .iter()
            .filter(is_news)
            .map(|it| Fault { slower: f32::INFINITY, member: it.member });
        // One that comes and goes has changed the stages' times for as long as it is in the window.
        let suspicions = snapshot.memory.suspicions.iter();
        let away = suspicions
            .filter(|(_, it)| it.suspect.physical_evidence || it.suspect.cause == Cause::Network)
            .filter_map(|(host, _)| snapshot.job.member(host))
            .map(|member| Fault { slower: f32::INFINITY, member });
        let mut worst: HashMap<u64, Fault> = HashMap::default();
        for fault in late.chain(shown).chain(away) {
            for group in pipelines(snapshot, fault.member) {
                let known = worst.entry(group).or_insert(fault);
                *known = if fault > *known { fault } else { *known };
            }
        }
        FaultyStages(worst)
    }

    /// Whether the worst fault in one of a host's pipelines is another host's.
    pub fn is_outdone(&self, snapshot: &Snapshot, member: usize) -> bool {
        pipelines(snapshot, member)
            .filter_map(|group| self.0.get(&group))
            .any(|worst| worst.member != member)
    }
}

fn pipelines<'a>(snapshot: &Snapshot<'a>, member: usize) -> impl Iterator<Item = u64> + use<'a> {
    let ranks = snapshot.job.members[member].ranks.iter();
    ranks.flat_map(|rank| &rank.neighbours).map(|link| link.group)
}
