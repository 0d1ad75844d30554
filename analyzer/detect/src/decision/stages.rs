//! Keeps a pipeline's sound stages from being named with its faulty one.
//!
//! A stage computes behind its sends for as long as the next stage leaves them waiting. So a fault
//! anywhere in the pipeline changes every stage's own time, by tens of percent.

use crate::impact::{Basis, Candidate};
use crate::measure::symptoms::Symptom;
use crate::model::Snapshot;
use crate::result::Cause;
use foldhash::HashMap;
use std::cmp::Ordering;

/// For each pipeline's communicator, its worst fault.
pub struct FaultyStages(HashMap<u64, Fault>);

#[derive(Clone, Copy)]
struct Fault {
    /// How much longer the stage computes. A symptom outweighs any such measurement.
    slower: f32,
    /// `None` where several hosts have one as bad, such as a symptom each.
    member: Option<usize>,
}

impl Fault {
    fn worse(self, other: Fault) -> Fault {
        match self.slower.total_cmp(&other.slower) {
            Ordering::Less => other,
            Ordering::Equal if self.member != other.member => Fault { member: None, ..self },
            _ => self,
        }
    }
}

impl FaultyStages {
    pub fn new(snapshot: &Snapshot, candidates: &[Candidate], symptoms: &[Symptom]) -> Self {
        let late = candidates.iter().filter_map(|candidate| match &candidate.basis {
            Basis::LateRank(rank) if rank.is_faulty() => {
                Some((candidate.member, rank.lateness.slower.mean))
            }
            _ => None,
        });
        // A symptom that has always been there has changed nothing.
        let is_news = |symptom: &&Symptom| {
            !symptom.is_mild
                && (symptom.history.onset() > 0 || snapshot.suspected(symptom.member).is_some())
        };
        let shown = symptoms.iter().filter(is_news).map(|it| (it.member, f32::INFINITY));
        // One that comes and goes has changed the stages' times for as long as it is in the window.
        let suspicions = snapshot.memory.suspicions.iter();
        let away = suspicions
            .filter(|(_, it)| it.suspect.physical_evidence || it.suspect.cause == Cause::Network)
            .filter_map(|(host, _)| snapshot.job.member(host))
            .map(|member| (member, f32::INFINITY));
        let mut worst: HashMap<u64, Fault> = HashMap::default();
        for (member, slower) in late.chain(shown).chain(away) {
            let fault = Fault { slower, member: Some(member) };
            for group in pipelines(snapshot, member) {
                worst.entry(group).and_modify(|known| *known = known.worse(fault)).or_insert(fault);
            }
        }
        FaultyStages(worst)
    }

    /// Whether another host in one of this host's pipelines has a fault at least as bad.
    pub fn is_outdone(&self, snapshot: &Snapshot, member: usize) -> bool {
        pipelines(snapshot, member)
            .filter_map(|group| self.0.get(&group))
            .any(|worst| worst.member != Some(member))
    }
}

fn pipelines<'a>(snapshot: &Snapshot<'a>, member: usize) -> impl Iterator<Item = u64> + use<'a> {
    let ranks = snapshot.job.members[member].ranks.iter();
    ranks.flat_map(|rank| &rank.neighbours).map(|link| link.group)
}
