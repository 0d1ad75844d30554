//! Finds a GPU that has become busier than it was, against the rest of its job.

use super::activity::{Busy, Subject};
use super::noise::Noise;
use crate::model::Snapshot;
use crate::stats::{self, MAD_TO_SD, mean, median};
use crate::window::series::BUCKET_S;

/// The fewest buckets on each side of a change.
pub const MIN_BUCKETS: usize = 3;
/// The fewest after a small change that no other counter backs.
pub const MIN_UNBACKED_BUCKETS: usize = 6;

/// The split of `values` at which their mean rises most significantly, with that rise in units of
/// the noise of one value.
fn likeliest_split(values: &[f32]) -> (f32, usize) {
    let total: f32 = values.iter().sum();
    let (mut head, mut best) = (0.0, (0.0, 0));
    for split in 1..=values.len().saturating_sub(MIN_BUCKETS) {
        head += values[split - 1];
        let (before, after) = (split as f32, (values.len() - split) as f32);
        let score = ((total - head) / after - head / before) / (1.0 / before + 1.0 / after).sqrt();
        if split >= MIN_BUCKETS && score > best.0 {
            best = (score, split);
        }
    }
    best
}

/// How much GPUs on other hosts differ in what they did at `onset`. When a whole job changes, its
/// roles change by different amounts.
fn others_spread(subjects: &[Subject], member: usize, onset: usize) -> f32 {
    let others = stats::spread_over(subjects, 31).filter(|other| other.member != member);
    let rise = |other: &Subject| {
        mean(other.excess[onset..].iter().copied()) - mean(other.excess[..onset].iter().copied())
    };
    MAD_TO_SD * median(others.map(|other| rise(other).abs()))
}

/// The likeliest lasting rise in a GPU's excess. `has_symptom` says that a counter shows a fault in it.
pub fn changed(
    snapshot: &Snapshot,
    subjects: &[Subject],
    number: usize,
    noise: Noise,
    has_symptom: bool,
) -> Option<Busy> {
    let (subject, needed) = (&subjects[number], snapshot.deviations_needed(subjects.len()));
    let values: Vec<f32> = subject.excess.iter().copied().filter(|x| !x.is_nan()).collect();
    let least_score = 0.6 * needed * noise.error(&[], 1);
    let (_, split) = Some(likeliest_split(&values)).filter(|best| best.0 >= least_score)?;
    let (past, since) = values.split_at(split);
    let usual = noise.level(past);
    let rise = noise.level(since) - usual;
    let sure_rise = rise - noise.bias(past.len()).hypot(noise.bias(since.len()));
    let error = noise.error(past, past.len()).hypot(noise.error(past, since.len()));
    if sure_rise < snapshot.min_excess()
        || rise < 0.6 * needed * error
        || !noise.still_raised(since, usual, rise)
    {
        return None;
    }
    let onset = (0..subject.excess.len()).filter(|&at| !subject.excess[at].is_nan()).nth(split)?;
    let lasted = since.len() >= MIN_UNBACKED_BUCKETS
        || (sure_rise >= 3.0 * snapshot.min_excess() && since.len() > MIN_BUCKETS);
    let certain =
        has_symptom || (lasted && past.len() >= MIN_UNBACKED_BUCKETS - 1 && rise >= needed * error);
    let unremarkable = !has_symptom && rise < 5.0 * others_spread(subjects, subject.member, onset);
    // A GPU that has risen to the level of the others, and left none behind, had a low start.
    let is_peer =
        |other: &&Subject| other.member != subject.member && other.gpu.index == subject.gpu.index;
    let levels = || {
        subjects
            .iter()
            .filter(is_peer)
            .take(64)
            .map(|other| mean(other.excess[onset..].iter().copied()) - usual)
    };
    let near = |height: f32| levels().filter(|level| (level - height).abs() < 0.4 * rise).count();
    let started_low = !has_symptom && near(rise) > 0 && 8 * near(0.0) < near(rise);
    (!unremarkable && !started_low).then_some(Busy {
        subject: number,
        onset,
        rise,
        usual,
        certain,
        changed: true,
    })
}

/// A suspect's GPU, against what was usual for it before the fault.
pub fn remembered(
    snapshot: &Snapshot,
    number: usize,
    subject: &Subject,
    noise: Noise,
) -> Option<Busy> {
    let usual = *snapshot.suspected(subject.member)?.gpus.get(&subject.gpu.index)?;
    let began_s = snapshot.job.first_data_s
        + snapshot.memory.suspicions.get(snapshot.name(subject.member))?.suspect.onset_after_s;
    let onset = (((began_s / BUCKET_S).round() as i64 - snapshot.buckets.start).max(0) as usize)
        .min(subject.excess.len());
    let rise = mean(subject.excess[onset..].iter().copied()) - usual;
    let lasts =
        rise >= snapshot.min_excess() / 2.0 && noise.still_raised(&subject.excess, usual, rise);
    lasts.then_some(Busy { subject: number, onset, rise, usual, certain: true, changed: true })
}
