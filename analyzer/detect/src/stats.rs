//! Robust statistics. NaN stands for a missing value, and every function here skips it.

use multiversion::multiversion;
use statrs::distribution::{Continuous, ContinuousCDF, Normal};

/// Turns a median absolute deviation into the standard deviation of normal noise.
pub const MAD_TO_SD: f32 = 1.4826;

/// A healthy rank is never this much slower than its peers: five times the spread of an old fleet.
pub const BEYOND_ANY_FLEET: f32 = 0.15;

/// A value that is neither missing nor infinite.
pub fn known(value: f32) -> Option<f32> {
    value.is_finite().then_some(value)
}

/// Collecting before filtering allocates once, since the count is then known.
pub fn present(values: impl IntoIterator<Item = f32>) -> Vec<f32> {
    let mut values: Vec<f32> = values.into_iter().collect();
    // Most have no gap, and this is the quicker search for one.
    if values.iter().fold(false, |any, x| any | x.is_nan()) {
        values.retain(|x| !x.is_nan());
    }
    values
}

/// An integer in the order of [`f32::total_cmp`], which is quicker to compare.
pub fn sort_key(value: f32) -> i32 {
    let bits = value.to_bits() as i32;
    if bits < 0 { bits ^ i32::MAX } else { bits }
}

pub fn from_sort_key(key: i32) -> f32 {
    f32::from_bits(sort_key(f32::from_bits(key as u32)) as u32)
}

/// The value that has `share` of the others below it, rounding down. NaN if there is none.
pub fn quantile(values: impl IntoIterator<Item = f32>, share: f32) -> f32 {
    let mut keys = Vec::from_iter(present(values).into_iter().map(sort_key));
    let Some(last) = keys.len().checked_sub(1) else { return f32::NAN };
    from_sort_key(*keys.select_nth_unstable((last as f32 * share) as usize).1)
}

/// The lower of the two middle values: where half of a job is slow, it is one of the fast half.
pub fn median(values: impl IntoIterator<Item = f32>) -> f32 {
    const HALF: f32 = 0.5;
    quantile(values, HALF)
}

/// The higher of the two middle values, for speeds.
pub fn upper_median(values: impl IntoIterator<Item = f32>) -> f32 {
    -median(values.into_iter().map(|x| -x))
}

/// The mean of the middle half: nearly as steady as a mean, and as deaf to outliers as a median.
pub fn midmean(values: impl IntoIterator<Item = f32>) -> f32 {
    const QUARTERS: usize = 4;
    let mut values = present(values);
    values.sort_unstable_by(f32::total_cmp);
    let cut = values.len().div_ceil(QUARTERS).min(values.len().saturating_sub(1) / 2);
    mean(values[cut..values.len() - cut].iter().copied())
}

/// By how many standard deviations the largest of `count` normal values lies above their mean, by
/// Blom's approximation.
pub fn expected_maximum(count: usize) -> f32 {
    const BLOM: f64 = 0.375;
    let count = count.max(1) as f64;
    Normal::standard().inverse_cdf((count - BLOM) / (count + 1.0 - 2.0 * BLOM)) as f32
}

/// The mean of a normal value in which whatever is under zero counts as zero.
pub fn expected_positive(mean: f32, deviation: f32) -> f32 {
    let Some(z) = known(mean / deviation).map(f64::from) else { return mean.max(0.0) };
    mean * Normal::standard().cdf(z) as f32 + deviation * Normal::standard().pdf(z) as f32
}

pub fn mean(values: impl IntoIterator<Item = f32>) -> f32 {
    let present = values.into_iter().filter(|x| !x.is_nan());
    let (sum, count) = present.fold((0.0, 0), |(sum, count), x| (sum + f64::from(x), count + 1));
    (sum / f64::from(count)) as f32
}

/// The same, in several sums at once, for the loop over every rank's every step.
#[multiversion(targets("x86_64+avx2"))]
pub fn mean_of(values: &[f32]) -> f32 {
    /// As many as the widest vector registers hold.
    const LANES: usize = 16;
    let (mut sums, mut counts) = ([0.0_f32; LANES], [0_u32; LANES]);
    let (blocks, rest) = values.as_chunks::<LANES>();
    let last = std::array::from_fn(|lane| rest.get(lane).copied().unwrap_or(f32::NAN));
    for block in blocks.iter().chain([&last]) {
        for ((sum, count), &x) in sums.iter_mut().zip(&mut counts).zip(block) {
            *sum += if x.is_nan() { 0.0 } else { x };
            *count += u32::from(!x.is_nan());
        }
    }
    sums.iter().sum::<f32>() / counts.iter().sum::<u32>() as f32
}

/// The mean with its standard error.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f32,
    pub error: f32,
    pub count: usize,
}

impl Estimate {
    /// `variance` is the mean square of the `count` values' distances from `mean`.
    pub fn new(mean: f32, variance: f32, count: usize) -> Self {
        Estimate { mean, error: (variance / (count as f32 - 1.0)).sqrt(), count }
    }

    pub fn of(values: impl IntoIterator<Item = f32> + Clone) -> Self {
        let centre = mean(values.clone());
        let count = values.clone().into_iter().filter(|x| !x.is_nan()).count();
        let variance = mean(values.into_iter().map(|x| (x - centre).powi(2)));
        Estimate::new(centre, variance, count)
    }

    /// How far this lies above `other`, and the standard error of that.
    pub fn above(self, other: Estimate) -> (f32, f32) {
        (self.mean - other.mean, self.error.hypot(other.error))
    }
}

/// The standard deviation of a series' noise, from its steps, so that a shift in level is no noise.
pub fn noise(series: &[f32]) -> f32 {
    median(series.windows(2).map(|pair| (pair[1] - pair[0]).abs())) * MAD_TO_SD
        / std::f32::consts::SQRT_2
}

/// The same from the upper quartile of the steps, for a series of bursts in which most are alike.
pub fn burst_noise(series: &[f32]) -> f32 {
    const QUARTILE: f32 = 0.75;
    /// Three quarters of normal noise lie within this many standard deviations.
    const DEVIATIONS: f32 = 1.15;
    let steps = series.windows(2).map(|pair| (pair[1] - pair[0]).abs());
    quantile(steps, QUARTILE) / DEVIATIONS / std::f32::consts::SQRT_2
}

/// The value that occurs most often; of several, the least.
pub fn mode<T: Ord + Copy>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut values: Vec<T> = values.into_iter().collect();
    values.sort_unstable();
    values.chunk_by(|a, b| a == b).rev().max_by_key(|run| run.len()).map(|run| run[0])
}

/// At most `most` of `items`, evenly spread. The stride is odd, so it meets every GPU index.
pub fn spread_over<T>(items: &[T], most: usize) -> impl Iterator<Item = &T> + Clone {
    items.iter().step_by(items.len().div_ceil(most) | 1)
}

/// The log-likelihood ratio for `hits` in `trials` having a higher rate than the others' have.
pub fn rate_evidence((hits, trials): (f32, f32), (other_hits, other_trials): (f32, f32)) -> f32 {
    if hits * other_trials <= other_hits * trials {
        return 0.0;
    }
    let pooled = (hits + other_hits) / (trials + other_trials);
    let term =
        |seen: f32, expected: f32| if seen > 0.0 { seen * (seen / expected).ln() } else { 0.0 };
    let side = |hits: f32, trials: f32| {
        term(hits, trials * pooled) + term(trials - hits, trials * (1.0 - pooled))
    };
    side(hits, trials) + side(other_hits, other_trials)
}

/// Healthy GPUs differ by 0.3% in new fleets (ByteDance's public traces) and by up to 3% in old
/// ones ("Not All GPUs Are Created Equal"). Before a job's own spread is seen, any up to `USUAL_SPREAD`
/// is equally plausible on a logarithmic scale, a wider one less so in proportion, and one beyond
/// `OLD_FLEET_SPREAD` less so by that power again. The first and the last are judgements.
const USUAL_SPREAD: f64 = 0.008;
const OLD_FLEET_SPREAD: f64 = 0.03;
const BEYOND_OLD_FLEET_POWER: i32 = 5;

fn plausibility(spread: f64) -> f64 {
    (USUAL_SPREAD / spread).min(1.0)
        * (OLD_FLEET_SPREAD / spread).min(1.0).powi(BEYOND_OLD_FLEET_POWER)
}

/// The spreads that a fleet may have, each with a weight for how well it fits deviations whose
/// `squares` have so many degrees of `freedom`.
fn likely_spreads(squares: f64, freedom: f64) -> Vec<(f64, f64)> {
    /// From 0.2% to 57%, each a fifth wider than the last.
    const NARROWEST: f64 = 0.002;
    const WIDER: f64 = 1.2;
    const SPREADS: i32 = 32;
    /// A weight under this changes no limit, and is left out to save work.
    const NEGLIGIBLE: f64 = 1e-12;
    let fit = |spread: f64| {
        plausibility(spread).ln() - freedom * spread.ln() - squares / (2.0 * spread * spread)
    };
    let spreads = (0..SPREADS).map(|step| NARROWEST * WIDER.powi(step));
    let fits: Vec<(f64, f64)> = spreads.map(|spread| (spread, fit(spread))).collect();
    let best = fits.iter().map(|(_, fit)| *fit).fold(f64::NEG_INFINITY, f64::max);
    let weights = fits.into_iter().map(|(spread, fit)| (spread, (fit - best).exp()));
    weights.filter(|(_, weight)| *weight > NEGLIGIBLE).collect()
}

/// How far above its peers a healthy rank may always lie, given how far all of a job's ranks do.
///
/// A small job cannot show which kind of fleet it runs on, so each counts as far as it fits. Values
/// over `floor` that stand apart from the rest are not allowed to widen the limit.
pub fn healthy_limit(excesses: &[f32], roles: usize, floor: f32) -> f32 {
    /// The accepted chance that a job's slowest healthy rank lies beyond the limit. A judgement.
    const RISK: f64 = 2e-4;
    /// Normal spread puts one value in three million this many deviations above the rest.
    const APART: f32 = 5.0;
    /// The limit is sought in steps of 4%, up to some 2,500 times the floor.
    const NEXT_LIMIT: f32 = 1.04;
    const LIMITS: usize = 200;

    let apart = floor.max(APART * MAD_TO_SD * median(excesses.iter().map(|x| x.abs())));
    let kept = || excesses.iter().filter(|&&x| x <= apart);
    let (squares, count) = (kept().map(|&x| f64::from(x * x)).sum(), kept().count());
    let spreads = likely_spreads(squares, count.saturating_sub(roles) as f64);
    let accepted =
        RISK / excesses.len().max(1) as f64 * spreads.iter().map(|(_, weight)| weight).sum::<f64>();
    // The peers' median is uncertain too.
    let widening = (1.0 + roles as f64 / count.max(1) as f64).sqrt();
    let beyond = |limit: f32| -> f64 {
        let chance = |spread: f64| Normal::standard().sf(f64::from(limit) / (spread * widening));
        spreads.iter().map(|&(spread, weight)| weight * chance(spread)).sum()
    };
    let mut limits =
        std::iter::successors(Some(floor), |limit| Some(limit * NEXT_LIMIT)).take(LIMITS);
    limits.find(|&limit| beyond(limit) <= accepted).unwrap_or(f32::INFINITY)
}

/// Where the bulk of `excesses` ends. A long tail with no gap in it belongs to the bulk.
pub fn edge_of_bulk(excesses: &[f32], floor: f32) -> f32 {
    /// The tail begins at three standard deviations, and a value this many times the one before it
    /// lies beyond a gap. Margins.
    const TAIL: f32 = 3.0;
    const GAP: f32 = 1.3;
    let within = floor.max(TAIL * MAD_TO_SD * median(excesses.iter().map(|x| x.abs())));
    let mut tail: Vec<f32> = excesses.iter().copied().filter(|&x| x > within).collect();
    tail.sort_by(f32::total_cmp);
    let top = excesses.iter().copied().filter(|&x| x <= within).fold(0.0, f32::max);
    tail.into_iter().fold(top, |edge, x| if x <= GAP * edge { x } else { edge })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_values_are_skipped() {
        assert_eq!(median([f32::NAN, 3.0, 1.0, f32::NAN, 2.0]), 2.0);
        assert_eq!(mean([f32::NAN, 3.0, 1.0]), 2.0);
        assert!(median([f32::NAN]).is_nan());
    }

    #[test]
    fn sort_keys_keep_the_order_and_the_value() {
        let values = [f32::NEG_INFINITY, -2.5, -1e-40, -0.0, 0.0, 1e-40, 2.5, f32::INFINITY];
        assert!(values.map(sort_key).is_sorted_by(|a, b| a < b));
        assert_eq!(values.map(|x| from_sort_key(sort_key(x)).to_bits()), values.map(f32::to_bits));
    }

    #[test]
    fn evidence_is_one_sided_and_grows_with_trials() {
        assert_eq!(rate_evidence((1.0, 10.0), (30.0, 100.0)), 0.0);
        assert!((rate_evidence((10.0, 10.0), (0.0, 10.0)) - 20.0 * 2f32.ln()).abs() < 1e-4);
    }

    #[test]
    fn the_bulk_reaches_to_the_first_gap() {
        let skewed = || (0..100).map(|i| (i as f32 - 60.0).max(0.0) * 0.005);
        assert!(
            (edge_of_bulk(&skewed().chain([0.5]).collect::<Vec<_>>(), 0.04) - 0.195).abs() < 1e-4
        );
        assert_eq!(edge_of_bulk(&[0.0, 0.01, -0.01, 0.0, 0.0, 0.25, 0.26], 0.04), 0.01);
    }

    #[test]
    fn the_limit_follows_the_fleet_and_not_its_outlier() {
        let fleet = |spread: f32| {
            (0..64).map(|i| spread * (i as f32 * 2.4).sin()).chain([0.3]).collect::<Vec<_>>()
        };
        assert_eq!(healthy_limit(&fleet(0.004), 1, 0.04), 0.04);
        assert!((0.1..0.2).contains(&healthy_limit(&fleet(0.04), 1, 0.04)));
        assert!((0.07..0.135).contains(&healthy_limit(&[-0.008, 0.0, 0.14], 1, 0.04)));
    }
}
