//! Moves a sender's times onto the agent's clock.
//!
//! A sender may use any clock, and a GPU's timer drifts. The offset stays as still as it can,
//! since each change of it shows as time spent computing. It changes at once only when the
//! sender's clock has stepped.

use super::Received;
use laggard_telemetry::sample::Timing;
use std::ops::RangeInclusive;

/// A sender whose first call is about this old is on the agent's clock already.
const SAME_CLOCK_S: RangeInclusive<f64> = -1.0..=30.0;
const WINDOW_S: f64 = 5.0;
/// A drift of under a second is left alone, and a larger one is followed at 200 parts a million.
const DRIFT_ALLOWED_S: f64 = 1.0;
const SLEW_S: f64 = WINDOW_S * 200e-6;
/// The least change that counts as a step. A smaller one can neither make a hang nor hide one.
const STEP_S: f64 = 5.0;
/// A recording that is played faster than it was made gets ahead of the clock within this time.
const LIVE_AFTER_S: f64 = 2.0;

#[derive(Default)]
pub struct Anchor {
    /// What is added to the sender's times, and since when there has been one.
    offset: Option<(f64, f64)>,
    /// Whether it has given a call from the present, after time enough to get ahead.
    is_live: bool,
    /// The latest time that it has given, on the agent's clock.
    latest_s: f64,
    /// Since when all its calls have been wrong or far behind, and its own time then.
    astray: Option<(f64, f64)>,
    window_from_s: f64,
    /// The age of the freshest call in this window.
    least_age_s: Option<f64>,
}

impl Anchor {
    /// Shifts `calls`, and removes those whose age on arrival is not in `plausible_age_s`.
    /// If the sender's clock has stepped, it gives by how much, and removes what came before.
    pub fn apply(
        &mut self,
        calls: &mut Vec<Received>,
        now_s: f64,
        plausible_age_s: RangeInclusive<f64>,
    ) -> Option<f64> {
        let last = calls.last()?.call.timing;
        let lag_s = now_s - last.known_at_s();
        let fresh_offset_s = if SAME_CLOCK_S.contains(&lag_s) { 0.0 } else { lag_s };
        let (mut offset_s, since_s) = *self.offset.get_or_insert((fresh_offset_s, now_s));
        let age_s = lag_s - offset_s;
        let step_s = self.has_stepped(last, age_s, now_s, &plausible_age_s).then_some(-age_s);
        if step_s.is_some() {
            (offset_s, self.latest_s, self.astray, self.least_age_s) = (lag_s, now_s, None, None);
        }
        self.is_live |= now_s - since_s >= LIVE_AFTER_S && age_s.abs() <= DRIFT_ALLOWED_S;

        calls.retain_mut(|Received { call, .. }| {
            let (Timing::Entered { start_s: time_s }
            | Timing::Finished { start_s: time_s, .. }
            | Timing::DurationOnly { seen_s: time_s, .. }) = &mut call.timing;
            *time_s += offset_s;
            let is_from_before = step_s.is_some() && (now_s - *time_s).abs() > STEP_S;
            let known_at_s = call.timing.known_at_s();
            let age_s = now_s - known_at_s;
            let is_kept = plausible_age_s.contains(&age_s) && !is_from_before;
            if is_kept {
                self.latest_s = self.latest_s.max(known_at_s);
                self.least_age_s = Some(self.least_age_s.map_or(age_s, |least| least.min(age_s)));
            }
            is_kept
        });
        if now_s - self.window_from_s >= WINDOW_S {
            self.window_from_s = now_s;
            let drift_s = self.least_age_s.take().filter(|age_s| age_s.abs() > DRIFT_ALLOWED_S);
            offset_s += drift_s.map_or(0.0, |drift_s| SLEW_S.copysign(drift_s));
        }
        self.offset = Some((offset_s, since_s));
        step_s
    }

    /// A live sender cannot tell of the future, so a step forward shows at once. An old call may
    /// only be late, and a wild time a slip, so those must last while the sender's clock runs on.
    fn has_stepped(
        &mut self,
        last: Timing,
        age_s: f64,
        now_s: f64,
        plausible_age_s: &RangeInclusive<f64>,
    ) -> bool {
        let is_wild = !plausible_age_s.contains(&age_s);
        if !is_wild && age_s < -STEP_S {
            return self.is_live;
        }
        // A call that a rank is stuck in may be told of long after it began.
        if !is_wild && age_s > STEP_S && matches!(last, Timing::Entered { .. }) {
            return false;
        }
        let went_back = self.astray.is_some() || now_s - age_s < self.latest_s - STEP_S;
        let is_behind = age_s > if went_back { STEP_S } else { SAME_CLOCK_S.end() + STEP_S };
        let own_s = last.known_at_s();
        self.astray = (is_wild || is_behind).then(|| self.astray.unwrap_or((now_s, own_s)));
        self.astray.is_some_and(|(since_s, then_s)| now_s - since_s > WINDOW_S && own_s != then_s)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_telemetry::sample::{Call, Op};

    const NOW_S: f64 = 1.8e9;

    fn shifted(anchor: &mut Anchor, start_s: f64, now_s: f64) -> Option<f64> {
        let mut calls = vec![Received::from(Call {
            group: 1,
            op: Op::AllReduce,
            seq: 0,
            bytes: None,
            peer: None,
            group_rank: None,
            group_size: None,
            timing: Timing::Entered { start_s },
        })];
        anchor.apply(&mut calls, now_s, -5.0..=60.0);
        calls.pop().map(|received| received.call.timing.known_at_s())
    }

    #[test]
    fn wall_times_are_kept_and_another_clock_is_moved_with_its_gaps_intact() {
        assert_eq!(shifted(&mut Anchor::default(), NOW_S - 2.0, NOW_S), Some(NOW_S - 2.0));
        let mut anchor = Anchor::default();
        assert_eq!(shifted(&mut anchor, 100.0, NOW_S), Some(NOW_S));
        assert_eq!(shifted(&mut anchor, 100.25, NOW_S + 0.9), Some(NOW_S + 0.25));
    }

    #[test]
    fn one_wild_time_is_refused_and_a_lasting_jump_is_followed() {
        let mut anchor = Anchor::default();
        let times = [0.0, 9000.0, 2.0, 5003.0, 5010.0, 5011.0];
        let seen = times.into_iter().zip([0.0, 1.0, 2.0, 3.0, 10.0, 11.0]).map(|(sent_s, at_s)| {
            shifted(&mut anchor, sent_s, NOW_S + at_s).map(|time_s| time_s - NOW_S)
        });
        assert_eq!(
            Vec::from_iter(seen),
            [Some(0.0), None, Some(2.0), None, Some(10.0), Some(11.0)]
        );
    }

    #[test]
    fn a_timer_that_drifts_for_a_week_stays_near_the_present() {
        for rate in [1.0001, 0.9999] {
            let mut anchor = Anchor::default();
            for second in (0..604_800).step_by(5).map(f64::from) {
                let time_s = shifted(&mut anchor, second * rate, NOW_S + second).unwrap();
                assert!((time_s - NOW_S - second).abs() < 1.1);
            }
        }
    }
}
