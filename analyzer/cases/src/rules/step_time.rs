//! Mean step times, and the confidence interval of their ratio.

use crate::case::{Speedup, StepTime};
use laggard_detect::view::Step;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// Neighbouring steps are alike, so the error comes from the means of this many runs of steps.
const BATCHES: usize = 8;
pub(super) const MIN_STEPS: usize = 4;
/// A step of this many times the median is a checkpoint or an evaluation. One of those before a
/// move, and none after it, must not pass for a gain.
const STALL: f64 = 4.0;

impl StepTime {
    /// The mean of the steps that ended from `from_s` on, if there are enough.
    pub(super) fn since(steps: &[Step], from_s: f64) -> Option<StepTime> {
        let usable = steps.iter().filter(|step| step.time_s >= from_s && step.step_s.is_normal());
        let mut times: Vec<f64> = usable.map(|step| step.step_s).collect();
        if times.len() < MIN_STEPS {
            return None;
        }
        let median = *times.clone().select_nth_unstable_by(times.len() / 2, f64::total_cmp).1;
        times.retain(|&time| time < STALL * median);
        let (count, batches) = (times.len(), times.len().min(BATCHES));
        let means: Vec<f64> = (0..batches)
            .map(|batch| times[batch * count / batches..(batch + 1) * count / batches].mean())
            .collect();
        (count >= MIN_STEPS).then(|| StepTime {
            mean_s: times.mean(),
            standard_error_s: means.std_dev() / (batches as f64).sqrt(),
            batches: batches as u32,
        })
    }
}

impl Speedup {
    /// Welch's interval for the logarithm of the ratio.
    pub(super) fn between(before: StepTime, after: StepTime) -> Speedup {
        let variance = |time: StepTime| (time.standard_error_s / time.mean_s).powi(2);
        let total = variance(before) + variance(after);
        let share = |time: StepTime| variance(time).powi(2) / (f64::from(time.batches) - 1.0);
        // Steps with no spread give no degrees of freedom, and an interval of no width.
        let t = StudentsT::new(0.0, 1.0, total.powi(2) / (share(before) + share(after)));
        let margin = t.map_or(1.0, |t| (t.inverse_cdf(0.975) * total.sqrt()).exp());
        let ratio = before.mean_s / after.mean_s;
        Speedup { estimate: ratio - 1.0, low: ratio / margin - 1.0, high: ratio * margin - 1.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    /// Each step keeps half of the noise of the one before.
    fn noisy(random: &mut StdRng, mean_s: f64) -> Vec<Step> {
        let mut noise = 0.0;
        let step = |n| {
            noise = 0.5 * noise + random.random_range(-0.1..0.1);
            Step { time_s: f64::from(n), step_s: mean_s * (1.0 + noise) }
        };
        (0..240).map(step).collect()
    }

    #[test]
    fn the_interval_covers_the_truth_nineteen_times_in_twenty() {
        let mut random = StdRng::seed_from_u64(1);
        let covers = |_: &u32| {
            let mut time = |mean_s| StepTime::since(&noisy(&mut random, mean_s), 0.0).unwrap();
            let speedup = Speedup::between(time(1.1), time(1.0));
            (speedup.low..speedup.high).contains(&0.1)
        };
        let covered = (0..1000).filter(covers).count();
        assert!((925..=975).contains(&covered), "{covered}");
    }

    #[test]
    fn a_checkpoint_does_not_lengthen_the_mean() {
        let step = |n| Step { time_s: f64::from(n), step_s: if n == 20 { 90.0 } else { 1.0 } };
        let time = StepTime::since(&(0..40).map(step).collect::<Vec<_>>(), 0.0).unwrap();
        assert_eq!(Speedup::between(time, time), Speedup::default());
        assert_eq!(time.mean_s, 1.0);
    }

    #[test]
    fn too_few_steps_give_no_mean() {
        let steps = [1.0, f64::NAN, 0.0, 1.0, 1.0].map(|step_s| Step { time_s: 1.0, step_s });
        assert_eq!(StepTime::since(&steps, 0.0), None);
    }
}
