//! The rules for candidates that rest on counters.

use super::Rule;
use crate::impact::Candidate;
use crate::impact::busy_gpus::BusyGpu;
use crate::impact::symptoms::{PricedSymptom, Pricing};
use crate::measure::gpu_time::{Activity, Reference, Rise};
use crate::measure::symptoms::{Symptom, backs_slow_compute};
use crate::model::Snapshot;
use crate::stats::rate_evidence;

/// With no symptom, a rise must last a minute and follow nearly as long a past, because a job's
/// first minute differs between hosts. A rise of three times `min_excess` needs 40 s. Margins.
const LEAST_BLOCKS: usize = 6;
const LEAST_PAST_BLOCKS: usize = 5;
const LARGE_RISE: f32 = 3.0;
const LEAST_BLOCKS_IF_LARGE: usize = 4;
/// A cost must reach `min_job_slowdown` with this many standard errors taken off. A margin: the
/// GPU is known to be slow by then, and only what that costs is in doubt.
const COST_ERRORS: f32 = 1.5;

pub fn against_symptom(symptom: &PricedSymptom) -> Option<Rule> {
    match symptom.pricing {
        Pricing::NoSlowdown => Some(Rule::NoSlowdown),
        Pricing::LikeAnotherHost => Some(Rule::SymptomShared),
        Pricing::JobSlowed(_) | Pricing::Traffic(_) | Pricing::ClockAlone => None,
    }
}

pub fn against_busy_gpu(
    snapshot: &Snapshot,
    candidate: &Candidate,
    gpu: &BusyGpu,
    symptoms: &[Symptom],
    activity: &Activity,
) -> Option<Rule> {
    if snapshot.suspected(candidate.member).is_some() {
        return None;
    }
    // A symptom is evidence of its own, and completes that of any rise.
    if !backs_slow_compute(symptoms, candidate.member, &candidate.gpus) {
        let needed = snapshot.deviations_needed(activity.table.rows.len());
        let rises = [gpu.found.rise].into_iter().chain(gpu.found.also);
        let mut sure = rises
            .filter(|rise| rise.size >= needed * rise.error && has_lasted(snapshot, rise))
            .peekable();
        if sure.peek().is_none() {
            return Some(Rule::TooLittleEvidence);
        } else if !sure.any(|rise| is_high_too_often(snapshot, activity, gpu, &rise)) {
            return Some(Rule::PausesByChance);
        } else if gpu.idles
            && gpu.found.rise.reference == Reference::Peers
            && may_be_rank_0(snapshot, candidate)
        {
            return Some(Rule::FirstGpuIdles);
        }
    }
    let (cost, error) = candidate.cost.zip(gpu.cost_error)?;
    let least = snapshot.least_slowdown(candidate.member);
    (cost >= least && cost - COST_ERRORS * error < least).then_some(Rule::TooLittleEvidence)
}

fn has_lasted(snapshot: &Snapshot, rise: &Rise) -> bool {
    let is_large = rise.size - rise.bias >= LARGE_RISE * snapshot.min_excess();
    match rise.reference {
        Reference::Past { blocks } if blocks < LEAST_PAST_BLOCKS => false,
        Reference::Past { .. } if is_large => rise.blocks >= LEAST_BLOCKS_IF_LARGE,
        _ => rise.blocks >= LEAST_BLOCKS,
    }
}

/// Whether the GPU is over half of its rise in more blocks than chance allows, by how often sound
/// GPUs are. Pauses for garbage collection and long samples are far from normal noise, and counting
/// assumes nothing about its shape.
fn is_high_too_often(snapshot: &Snapshot, activity: &Activity, gpu: &BusyGpu, rise: &Rise) -> bool {
    let count = |excess: &[f32], usual: f32| {
        let seen = excess.iter().filter(|excess| !excess.is_nan());
        (
            seen.clone().filter(|&excess| excess - usual > rise.size / 2.0).count() as f32,
            seen.count() as f32,
        )
    };
    let own = count(&activity.table.rows[gpu.found.row].excess[rise.onset..], rise.usual);
    let sound = activity
        .sound()
        .map(|row| count(&row.excess, crate::stats::median(row.excess.iter().copied())));
    let sound = sound.fold((0.0, 0.0), |sum, row| (sum.0 + row.0, sum.1 + row.1));
    sound.0 == 0.0
        || rate_evidence(own, sound) >= snapshot.evidence_needed(activity.table.rows.len())
}

/// Rank 0 often logs or loads for the rest. Counters do not say which host has it, so it may be the
/// first GPU of any. Where hosts have one GPU each, it is taken to be on the first by name.
fn may_be_rank_0(snapshot: &Snapshot, candidate: &Candidate) -> bool {
    let gpus = &snapshot.job.members[candidate.member].gpus;
    let is_first = gpus.first().is_some_and(|first| candidate.gpus == [first.index]);
    match candidate.ranks[..] {
        [] => is_first && (gpus.len() > 1 || snapshot.live.first() == Some(&candidate.member)),
        _ => candidate.ranks.contains(&0),
    }
}
