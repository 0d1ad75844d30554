//! The rules for candidates that rest on counters.

use super::Rule;
use crate::impact::Candidate;
use crate::impact::busy_gpus::BusyGpu;
use crate::impact::links::bubble;
use crate::impact::symptoms::{PricedSymptom, Pricing};
use crate::measure::activity::{Activity, Busy, SAMPLE, Subject, busy_share};
use crate::measure::pace::Pace;
use crate::measure::symptoms::{Symptom, backs_slow_compute};
use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile, rate_evidence};
use crate::window::devices::gpu;

pub fn against_symptom(symptom: &PricedSymptom) -> Option<Rule> {
    match symptom.pricing {
        Pricing::NoSlowdown => Some(Rule::NoSlowdown),
        Pricing::LikeAnotherHost => Some(Rule::SymptomShared),
        _ => None,
    }
}

pub fn against_busy_gpu(
    snapshot: &Snapshot,
    candidate: &Candidate,
    gpu: &BusyGpu,
    symptoms: &[Symptom],
    activity: &Activity,
) -> Option<Rule> {
    let (found, others) = (&gpu.found, activity.others());
    let subject = &activity.subjects[found.subject];
    if !found.certain {
        Some(Rule::TooLittleEvidence)
    } else if snapshot.suspected(candidate.member).is_some() {
        None
    } else if is_hidden(
        snapshot,
        found,
        &activity.subjects,
        (&activity.busy, &others),
        (gpu.idles, &activity.pace),
    ) {
        Some(Rule::NotWaitedFor)
    } else if backs_slow_compute(symptoms, candidate.member, &candidate.gpus) {
        None
    } else if came_with_a_link(found, subject, symptoms) {
        Some(Rule::TooLittleEvidence)
    } else {
        (gpu.idles && pauses_by_chance(snapshot, found, subject, &others))
            .then_some(Rule::PausesByChance)
    }
}

/// A change that came with another host's link fault must last this many buckets.
const BUCKETS_BESIDE_A_LINK: usize = 12;

/// Whether the job would not wait for a GPU that is `found` busy, so that what the job has lost
/// belongs to a busy GPU on another host.
fn is_hidden(
    snapshot: &Snapshot,
    found: &Busy,
    subjects: &[Subject],
    (busy, others): (&[Busy], &[&Subject]),
    (idles, pace): (bool, &Pace),
) -> bool {
    let subject = &subjects[found.subject];
    let elsewhere = busy.iter().filter(|other| subjects[other.subject].member != subject.member);
    let Some(worst) = elsewhere.map(|other| other.rise).reduce(f32::max) else { return false };
    let since = snapshot.since(found.onset);
    let sound = stats::spread_over(others, 63).map(|other| busy_share(other.gpu, &since));
    let own = busy_share(subject.gpu, &since);
    // A later stage of a pipeline can idle for as long as the first forward pass takes to reach it.
    let fills_bubble = || own * found.rise < 0.4 * bubble(snapshot, pace, subject.member, 0.0);
    found.rise < 0.5 * worst || own < quantile(sound, 0.97) || (idles && fills_bubble())
}

/// Whether a GPU's share has only just changed, after another host's link went wrong: longer
/// waits make every GPU's share noisier than its past shows.
fn came_with_a_link(found: &Busy, subject: &Subject, symptoms: &[Symptom]) -> bool {
    let is_link =
        |symptom: &&Symptom| !symptom.kind.slows_work() && symptom.member != subject.member;
    let came_then = |symptom: &Symptom| symptom.onset() > 0 && found.onset + 2 >= symptom.onset();
    found.changed
        && subject.excess.len() - found.onset < BUCKETS_BESIDE_A_LINK
        && symptoms.iter().filter(is_link).any(came_then)
}

/// Whether a GPU that idles may only have had more than its share of the pauses that all have now
/// and then, as in garbage collection. Those are far from normal noise, so buckets are counted.
fn pauses_by_chance(
    snapshot: &Snapshot,
    found: &Busy,
    subject: &Subject,
    others: &[&Subject],
) -> bool {
    let since = snapshot.since(found.onset);
    let used = |subject: &Subject| subject.gpu.series.column(&since, gpu::UTILIZATION).collect();
    let own: Vec<f32> = used(subject);
    let rest: Vec<f32> =
        stats::spread_over(others, SAMPLE).flat_map(|other| -> Vec<f32> { used(other) }).collect();
    let limit = 0.5 * (mean(own.iter().copied()) + median(rest.iter().copied()));
    let count = |used: &[f32]| {
        let seen = used.iter().filter(|x| !x.is_nan());
        (seen.clone().filter(|&&x| x < limit).count() as f32, seen.count() as f32)
    };
    let (own, rest) = (count(&own), count(&rest));
    rest.0 > 0.005 * rest.1 && rate_evidence(own, rest) < snapshot.evidence_needed(others.len())
}
