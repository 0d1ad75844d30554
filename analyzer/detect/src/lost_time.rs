//! A suspect's cost since its fault began, which may be long before the window.

use serde::{Deserialize, Serialize};

/// When there are more totals than this, every other one is dropped.
const MAX_TOTALS: usize = 64;

/// The running total of a host's cost over time, as pairs of a time and the total then.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LostTime(Vec<(f64, f64)>);

impl LostTime {
    /// Notes that the host has cost `cost` on average from `from_s` to `now_s`, and gives its
    /// average since it first cost anything.
    pub fn record(&mut self, from_s: f64, now_s: f64, cost: f32) -> f32 {
        match self.0.first_mut() {
            Some(first) => first.0 = first.0.min(from_s),
            None => self.0.push((from_s, 0.0)),
        }
        let before = self.total_at(from_s);
        let earlier = self.0.partition_point(|&(time_s, _)| time_s < now_s);
        self.0.truncate(earlier.max(1));
        if self.0.last().is_none_or(|last| last.0 < from_s) {
            self.0.push((from_s, before));
        }
        if self.0.len() >= MAX_TOTALS {
            self.0 = self.0.iter().copied().step_by(2).collect();
        }
        let total = before + f64::from(cost) * (now_s - from_s);
        self.0.push((now_s, total));
        let lasted_s = now_s - self.0[0].0;
        if lasted_s > 0.0 { (total / lasted_s) as f32 } else { cost }
    }

    /// After its last total the host was well, and cost nothing.
    fn total_at(&self, time_s: f64) -> f64 {
        let (earlier, later) = self.0.split_at(self.0.partition_point(|it| it.0 <= time_s));
        match (earlier.last(), later.first()) {
            (Some(a), Some(b)) => a.1 + (b.1 - a.1) * (time_s - a.0) / (b.0 - a.0),
            (last, _) => last.map_or(0.0, |last| last.1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The average after each ten seconds up to `end_s` has been priced over a window of 600 s.
    fn average(end_s: u32, cost_at: impl Fn(u32) -> f32) -> (f32, LostTime) {
        let (mut lost, mut average) = (LostTime::default(), 0.0);
        for now_s in (10..=end_s).step_by(10) {
            let from_s = now_s.saturating_sub(600);
            let cost = crate::stats::mean((from_s..now_s).map(&cost_at));
            average = lost.record(from_s.into(), now_s.into(), cost);
        }
        (average, lost)
    }

    #[test]
    fn a_fault_that_grew_is_averaged_over_its_whole_life() {
        let (cost, lost) = average(7200, |time_s| if time_s < 1800 { 0.1 } else { 0.3 });
        assert!(
            (average(900, |time_s| if time_s < 300 { 0.0 } else { 0.3 }).0 - 0.2).abs() < 0.005
        );
        assert!((cost - 0.25).abs() < 0.005 && lost.0.len() <= MAX_TOTALS, "{cost}");
    }

    #[test]
    fn the_time_between_two_spells_costs_nothing() {
        let mut lost = LostTime::default();
        assert_eq!(lost.record(0.0, 100.0, 0.3), 0.3);
        assert_eq!(lost.record(200.0, 300.0, 0.3), 0.2);
        assert_eq!(lost.record(200.0, 300.0, 0.3), 0.2);
    }
}
