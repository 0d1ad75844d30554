//! How a symptom has run over the window.

use crate::stats::{self, mean, median};

/// A symptom is at full strength from this share of its present severity on. A margin for the
/// scatter of counts.
const FULL_STRENGTH: f32 = 0.7;
/// The present severity is the median of this many buckets, so that one odd bucket does not set it.
const PRESENT_BUCKETS: usize = 3;

/// Its severity in each of the snapshot's buckets: zero where it did not show, NaN where unknown.
#[derive(Clone, Debug, Default)]
pub struct History(Vec<f32>);

impl History {
    /// Readings that lie `apart` buckets apart each stand for the time since the one before.
    pub(super) fn new(mut severities: Vec<f32>, apart: usize) -> History {
        for place in 0..severities.len() {
            let mut coming = severities[place..].iter().copied().take(apart);
            severities[place] = coming.find(|severity| !severity.is_nan()).unwrap_or(f32::NAN);
        }
        History(severities)
    }

    /// Whether it showed in the bucket at `place`.
    pub fn shows(&self, place: usize) -> Option<bool> {
        Some(stats::known(*self.0.get(place)?)? > 0.0)
    }

    /// The first bucket in which it showed.
    pub fn first(&self) -> usize {
        self.0.iter().position(|&severity| severity > 0.0).unwrap_or(0)
    }

    /// The first bucket of the run that it is in now. Zero if the device was never seen without it.
    pub fn onset(&self) -> usize {
        self.0.iter().rposition(|&severity| severity == 0.0).map_or(0, |clear| clear + 1)
    }

    /// The bucket of that run in which it reached full strength.
    pub fn full_strength(&self) -> usize {
        let (onset, known) = (self.onset(), |severity: &f32| !severity.is_nan());
        let run = &self.0[onset..];
        let present = median(run.iter().rev().copied().filter(known).take(PRESENT_BUCKETS));
        onset + run.iter().position(|&severity| severity >= FULL_STRENGTH * present).unwrap_or(0)
    }

    /// How many buckets of this run have a reading, if all are `within` that of one another. Else 0.
    pub fn steady_buckets(&self, within: f32) -> usize {
        let run = || self.0[self.onset()..].iter().copied().filter_map(stats::known);
        let range = run().fold(0.0, f32::max) - run().fold(f32::INFINITY, f32::min);
        if range <= within { run().count() } else { 0 }
    }

    /// Its mean severity in this run.
    pub fn strength(&self) -> f32 {
        mean(self.0[self.onset()..].iter().copied())
    }

    /// Its mean severity since it first showed, over its mean in this run. That is 1 unless it
    /// comes and goes.
    pub fn duty(&self) -> f32 {
        // It came at some moment in the first bucket of a run.
        let whole = |from: usize| stats::known(mean(self.0.iter().copied().skip(from + 1)));
        let run = whole(self.onset()).unwrap_or_else(|| self.strength());
        whole(self.first()).map_or(1.0, |all| (all / run).min(1.0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symptom_that_comes_and_goes_is_dated_from_its_latest_run() {
        let history = History(vec![0.0, 1.0, 2.0, 0.0, 0.0, 0.0, 0.0, 2.0, f32::NAN, 2.0]);
        assert_eq!((history.onset(), history.duty()), (7, 3.0 / 7.0));
        assert_eq!([0, 1, 8].map(|place| history.shows(place)), [Some(false), Some(true), None]);
    }

    #[test]
    fn a_sparse_reading_stands_for_the_time_before_it_and_not_for_a_gap() {
        let none = f32::NAN;
        let history = History::new(vec![none, 0.0, none, none, 2.0, none, none, none, 2.0], 3);
        let (well, ill) = (Some(false), Some(true));
        assert_eq!([0, 2, 5, 6].map(|place| history.shows(place)), [well, ill, None, ill]);
    }

    #[test]
    fn a_symptom_is_steady_only_if_its_whole_run_is() {
        assert_eq!(History(vec![0.3, 0.0, 0.2, f32::NAN, 0.201, 0.2]).steady_buckets(0.005), 3);
        assert_eq!(History(vec![0.0, 0.21, 0.2, 0.2, 0.2]).steady_buckets(0.005), 0);
        assert_eq!(History(vec![0.2, 0.0]).steady_buckets(0.005), 0);
    }

    #[test]
    fn a_growing_symptom_reaches_full_strength_late() {
        let history = History(vec![0.0, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0]);
        assert_eq!((history.onset(), history.full_strength(), history.duty()), (1, 4, 1.0));
    }
}
