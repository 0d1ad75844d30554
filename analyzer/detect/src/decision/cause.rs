//! Why a candidate is slow, as far as its host's counters show.

use crate::impact::{Basis, Candidate};
use crate::measure::idle::sat_idle;
use crate::measure::symptoms::{self, Symptom};
use crate::model::Snapshot;
use crate::result::Cause;

/// A candidate's cause, with its host's symptoms.
#[derive(Clone, Debug)]
pub struct Diagnosis<'a> {
    pub cause: Cause,
    /// The symptoms that explain the slowness. Any of them is physical evidence.
    pub explaining: Vec<&'a Symptom>,
    /// The host's other symptoms.
    pub besides: Vec<&'a Symptom>,
}

pub fn diagnose<'a>(
    snapshot: &Snapshot,
    candidate: &Candidate,
    symptoms: &'a [Symptom],
) -> Diagnosis<'a> {
    let Candidate { member, ref gpus, onset_s, ref basis, .. } = *candidate;
    // A symptom explains the slowness if it slows the same part of the step, on a GPU that is slow.
    let (explaining, besides): (Vec<&Symptom>, _) =
        symptoms::of_host(symptoms, member).iter().partition(|symptom| {
            !symptom.is_mild
                && symptom.kind.slows_work() == basis.slows_work()
                && symptom.touches(gpus)
        });
    let cost = candidate.cost.unwrap_or(0.0).max(snapshot.min_excess());
    let idles = || match basis {
        Basis::BusyGpu(gpu) => gpu.idles,
        _ => sat_idle(snapshot, member, gpus, onset_s, cost / (1.0 + cost)),
    };
    let cause = match explaining.first() {
        Some(symptom) => symptom.kind.cause,
        None if !basis.slows_work() => Cause::Network,
        None if matches!(basis, Basis::LateRank(rank) if rank.between_steps) => Cause::Input,
        None if idles() => Cause::Input,
        None => Cause::Compute,
    };
    Diagnosis { cause, explaining, besides }
}
