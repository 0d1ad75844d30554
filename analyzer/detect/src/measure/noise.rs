//! How far a GPU's excess strays by chance.

use super::activity::Subject;
use crate::memory::JobRhythm;
use crate::stats::{self, MAD_TO_SD, mean, median};
use crate::window::series::BUCKET_S;

/// How far apart hosts' reports may end.
const REPORT_S: f32 = 5.0;
/// Readings at an instant stay in step with a job for about this many buckets.
const LOCKED_BUCKETS: f32 = 6.0;

#[derive(Clone, Copy)]
pub struct Noise {
    /// In a single bucket. Most of it cancels in the next, which has the rest of the same step.
    pub single: f32,
    /// What does not cancel: the mean of `n` buckets strays by this over the root of `n`.
    lasting: f32,
    /// How much own time varies from step to step.
    pub per_step: f32,
    /// The wait in one step, over the own time in one bucket.
    wait: f32,
    /// One sample's share of the own time in a step, where samples are readings at an instant.
    quantum: f32,
}

impl Noise {
    pub fn of(subjects: &[Subject], step_s: Option<f64>, rhythm: &JobRhythm) -> Noise {
        let sample = || stats::spread_over(subjects, 31);
        let single = median(sample().map(|subject| stats::noise(&subject.excess))).max(0.002);
        let run = (subjects.first().map_or(0, |subject| subject.excess.len()) / 4).clamp(1, 6);
        let level = |run: &[f32]| mean(run.iter().copied());
        let steps =
            sample().flat_map(|subject| subject.excess.windows(2 * run).step_by(run.div_ceil(2)));
        let steps = steps.map(|both| (level(&both[..run]) - level(&both[run..])).abs());
        let lasting = (MAD_TO_SD * median(steps) * (run as f32 / 2.0).sqrt()).max(0.002);

        let own = median(sample().map(|subject| level(&subject.own)));
        let (step_s, bucket_s) = (step_s.unwrap_or(BUCKET_S) as f32, BUCKET_S as f32);
        let wait = ((1.0 - own) * step_s).clamp(0.0, REPORT_S) / (own * bucket_s);
        let uncut = (lasting.powi(2) - (0.35 * wait).powi(2) / run as f32).max(0.0).sqrt();
        let quantum = rhythm.instants_s.map_or(0.0, |interval_s| interval_s / (own * step_s));
        Noise {
            single,
            lasting,
            per_step: uncut * (bucket_s / step_s).sqrt().max(1.0),
            wait,
            quantum,
        }
    }

    /// The standard error of the mean of `values`, which may be noisier than most GPUs' are.
    pub fn error(self, values: &[f32], buckets: usize) -> f32 {
        let own = if values.len() >= 8 { stats::noise(values) / self.single } else { 1.0 };
        self.lasting * own.max(1.0) / (buckets as f32).sqrt()
    }

    /// The most that sampling alone does to the mean of some buckets. Hosts cut them at different
    /// moments, so they can hold one wait more on one host than on another, and each wait can be
    /// one reading longer.
    pub fn bias(self, buckets: usize) -> f32 {
        let locked = (LOCKED_BUCKETS / buckets as f32).min(1.0).sqrt();
        self.wait / buckets as f32 + 0.4 * self.quantum * locked
    }

    /// The mean of `values`, which one odd bucket cannot move far.
    pub fn level(self, values: &[f32]) -> f32 {
        let middle = median(values.iter().copied());
        if middle.is_nan() {
            return middle;
        }
        mean(values.iter().map(|x| x.clamp(middle - 3.0 * self.single, middle + 3.0 * self.single)))
    }

    /// Whether the last few buckets still show a rise.
    pub fn still_raised(self, excess: &[f32], usual: f32, rise: f32) -> bool {
        let few = ((4.0 * self.single / rise) as usize).clamp(2, 6);
        mean(excess.iter().rev().copied().filter(|x| !x.is_nan()).take(few)) - usual >= 0.35 * rise
    }
}
