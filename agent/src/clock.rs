//! The agent's time, and the schedule of its samplers.

use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime};

/// Unix time as of the agent's start, carried on by a clock that never steps.
pub fn now_s() -> f64 {
    static START: LazyLock<(Instant, f64)> = LazyLock::new(|| {
        (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64())
    });
    START.1 + START.0.elapsed().as_secs_f64()
}

/// Times on a fixed grid, each moved a little at random so that a short step cannot alias.
pub struct Schedule {
    period_s: f64,
    jitter_s: f64,
    slot_s: f64,
}

impl Schedule {
    pub fn new(period_s: f64, jitter_s: f64, now_s: f64) -> Self {
        Schedule { period_s, jitter_s, slot_s: now_s }
    }

    /// The next time. Slots that have passed are skipped, not made up for.
    fn next_s(&mut self, now_s: f64) -> f64 {
        let passed = ((now_s + self.jitter_s - self.slot_s) / self.period_s).floor().max(0.0);
        self.slot_s += (passed + 1.0) * self.period_s;
        self.slot_s + rand::random_range(-1.0..=1.0) * self.jitter_s
    }

    pub fn wait(&mut self) {
        let now_s = now_s();
        std::thread::sleep(Duration::from_secs_f64((self.next_s(now_s) - now_s).max(0.0)));
    }
}

/// Says when slower work is due, starting at once.
pub struct Every {
    period_s: f64,
    due_s: f64,
}

impl Every {
    pub fn new(period_s: f64) -> Self {
        Every { period_s, due_s: 0.0 }
    }

    pub fn is_due(&mut self, now_s: f64) -> bool {
        let due = now_s >= self.due_s;
        if due {
            self.due_s = now_s + self.period_s;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_uneven_but_never_drift_from_the_grid() {
        let mut schedule = Schedule::new(0.1, 0.02, 0.0);
        let mut now_s = 0.0;
        let mut farthest_s = 0.0_f64;
        for slot in 1..=10_000 {
            now_s = schedule.next_s(now_s + 0.003);
            farthest_s = farthest_s.max((now_s - f64::from(slot) * 0.1).abs());
        }
        assert!((0.015..0.0201).contains(&farthest_s), "{farthest_s}");
    }

    #[test]
    fn a_stall_is_not_followed_by_a_burst() {
        let mut schedule = Schedule::new(0.1, 0.0, 0.0);
        assert!((schedule.next_s(5.03) - 5.1).abs() < 1e-9);
    }
}
