//! For how long a rank counts as untimed after a call whose time is not known.

use crate::report::Untimed;
use std::ops::RangeInclusive;

/// From three reports, for a call at start-up, to a window, for one that keeps coming.
const HELD_S: RangeInclusive<f64> = 30.0..=600.0;
/// Such calls are expected again for this many times as long as they have been coming.
const HELD_RATIO: f64 = 2.0;

/// A run of such calls, none more than a window after the one before.
#[derive(Clone, Copy)]
pub struct UntimedCalls {
    pub why: Untimed,
    first_s: f64,
    last_s: f64,
}

impl UntimedCalls {
    pub fn extend(earlier: Option<Self>, why: Untimed, now_s: f64) -> Self {
        let same_run = earlier.filter(|run| now_s - run.last_s <= *HELD_S.end());
        UntimedCalls { why, first_s: same_run.map_or(now_s, |run| run.first_s), last_s: now_s }
    }

    pub fn holds_at(&self, time_s: f64) -> bool {
        let held_s = HELD_RATIO * (self.last_s - self.first_s);
        time_s < self.last_s + held_s.clamp(*HELD_S.start(), *HELD_S.end())
    }
}
