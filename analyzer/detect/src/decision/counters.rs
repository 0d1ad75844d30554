//! The rules for candidates that rest on counters.

use super::Rule;
use crate::impact::Candidate;
use crate::impact::busy_gpus::BusyGpu;
use crate::impact::symptoms::{PricedSymptom, Pricing};
use crate::measure::gpu_time::{Activity, Reference, Rise};
use crate::measure::symptoms::{Symptom, of_host};
use crate::model::Snapshot;
use crate::stats::rate_evidence;

/// With no symptom, a rise must last a minute and follow nearly as long a past, because a job's
/// first minute differs between hosts. A rise of three times `min_excess` needs 40 s. Margins.
const LEAST_BLOCKS: usize = 6;
const LEAST_PAST_BLOCKS: usize = 5;
const LARGE_RISE: f32 = 3.0;
const LEAST_BLOCKS_IF_LARGE: usize = 4;
/// A symptom says nothing of a rise until it has lasted for most of the three blocks that make one.
const SYMPTOM_BLOCKS: f64 = 2.0;
/// A cost must reach `min_job_slowdown` with this many standard errors taken off. A margin: the
/// host is known to be faulty by then, and only what that costs is in doubt.
const COST_ERRORS: f32 = 1.5;
/// Sparse readings do not tell idling from waiting, and a GPU that waits for an idle one is up to
/// this much more active than that one. A margin, under the 10% that `healthy` vouches for.
const LEAST_SPARSE_RISE: f32 = 0.09;
/// Their costs stray by about two points, so this much of one is always in doubt.
const SPARSE_DOUBT: f32 = 0.03;

pub fn against_symptom(
    snapshot: &Snapshot,
    candidate: &Candidate,
    symptom: &PricedSymptom,
) -> Option<Rule> {
    match symptom.pricing {
        Pricing::NoSlowdown => Some(Rule::NoSlowdown),
        Pricing::LikeAnotherHost => Some(Rule::SymptomShared),
        Pricing::JobSlowed(_) | Pricing::Traffic(_) | Pricing::ClockAlone => {
            doubt_of_cost(snapshot, candidate, symptom.cost_error, symptom.may_be_hidden)
        }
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
    if snapshot.is_sparse() && gpu.found.rise.size < LEAST_SPARSE_RISE {
        return Some(Rule::TooLittleEvidence);
    }
    // A symptom is evidence of its own, and completes that of any rise.
    let lasted_s =
        |symptom: &Symptom| snapshot.job.last_data_s - snapshot.start_s(symptom.history.onset());
    let backs = |symptom: &Symptom| {
        symptom.shows_slow_work()
            && symptom.touches(&candidate.gpus)
            && lasted_s(symptom) >= SYMPTOM_BLOCKS * activity.table.blocks.length_s()
    };
    if !of_host(symptoms, candidate.member).iter().any(backs) {
        let needed = snapshot.deviations_needed(activity.table.rows.len());
        let rises = [gpu.found.rise].into_iter().chain(gpu.found.also);
        let mut sure = rises
            .filter(|rise| rise.size >= needed * rise.error && has_lasted(snapshot, rise))
            .peekable();
        if sure.peek().is_none() {
            return Some(Rule::TooLittleEvidence);
        } else if !sure.any(|rise| is_high_too_often(snapshot, activity, gpu, &rise)) {
            return Some(Rule::PausesByChance);
        } else if gpu.idles_as_rank_0 {
            return Some(Rule::FirstRankLogs);
        }
    }
    doubt_of_cost(snapshot, candidate, gpu.cost_error, gpu.may_be_hidden)
}

/// A host is not newly named for a cost that is enough only with the benefit of the doubt.
fn doubt_of_cost(
    snapshot: &Snapshot,
    candidate: &Candidate,
    error: Option<f32>,
    may_be_hidden: f32,
) -> Option<Rule> {
    let cost = candidate.cost.filter(|_| snapshot.suspected(candidate.member).is_none())?;
    let least = snapshot.least_slowdown(candidate.member);
    let falls_short = |doubt: f32| (least..least + doubt).contains(&cost);
    let least_doubt = if snapshot.is_sparse() { SPARSE_DOUBT } else { 0.0 };
    if falls_short((COST_ERRORS * error.unwrap_or(0.0)).max(least_doubt)) {
        Some(Rule::TooLittleEvidence)
    } else {
        falls_short(may_be_hidden).then_some(Rule::MayBeHidden)
    }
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
