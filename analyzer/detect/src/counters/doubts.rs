//! Reasons not to name a GPU that is busier than its peers.

use super::activity::{Busy, SAMPLE, Subject, busy_share};
use super::links::bubble;
use super::signs::Sign;
use crate::pace::Pace;
use crate::result::Cause;
use crate::scene::{Scene, Slow};
use crate::stats::{self, mean, median, quantile, rate_evidence};
use crate::window::devices::gpu;

/// A change that came with another host's link fault must last this many buckets.
const BUCKETS_BESIDE_A_LINK: usize = 12;

/// Whether the job would not wait for a GPU that is `found` busy, so that what the job has lost
/// belongs to a busy GPU on another host.
pub fn is_hidden(
    scene: &Scene,
    found: &Busy,
    subjects: &[Subject],
    (busy, others): (&[Option<Busy>], &[&Subject]),
    (slow, pace): (&Slow, &Pace),
) -> bool {
    let subject = &subjects[found.subject];
    let elsewhere =
        busy.iter().flatten().filter(|other| subjects[other.subject].member != subject.member);
    let Some(worst) = elsewhere.map(|other| other.rise).reduce(f32::max) else { return false };
    let since = scene.since(found.onset);
    let sound = stats::spread_over(others, 63).map(|other| busy_share(other.gpu, &since));
    let own = busy_share(subject.gpu, &since);
    // A later stage of a pipeline can idle for as long as the first forward pass takes to reach it.
    let fills_bubble = || own * found.rise < 0.4 * bubble(scene, pace, subject.member, 0.0);
    found.rise < 0.5 * worst
        || own < quantile(sound, 0.97)
        || (slow.cause == Cause::Cpu && fills_bubble())
}

/// Whether a GPU's share has only just changed, after another host's link went wrong: longer
/// waits make every GPU's share noisier than its past shows.
pub fn came_with_a_link(found: &Busy, subject: &Subject, signs: &[Sign]) -> bool {
    let is_link = |sign: &&Sign| !sign.kind.slows_work() && sign.member != subject.member;
    let came_then = |sign: &Sign| sign.onset() > 0 && found.onset + 2 >= sign.onset();
    found.changed
        && subject.excess.len() - found.onset < BUCKETS_BESIDE_A_LINK
        && signs.iter().filter(is_link).any(came_then)
}

/// Whether a GPU that idles may only have had more than its share of the pauses that all have now
/// and then, as in garbage collection. Those are far from normal noise, so buckets are counted.
pub fn pauses_by_chance(
    scene: &Scene,
    found: &Busy,
    subject: &Subject,
    others: &[&Subject],
) -> bool {
    let since = scene.since(found.onset);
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
    rest.0 > 0.005 * rest.1 && rate_evidence(own, rest) < scene.evidence_needed(others.len())
}
