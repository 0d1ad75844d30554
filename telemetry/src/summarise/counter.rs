//! Means and rates over one report's time.

/// The mean of the values that were measured.
#[derive(Clone, Copy, Default)]
pub struct Mean {
    sum: f32,
    count: u32,
}

impl Mean {
    pub fn push(&mut self, value: Option<f32>) {
        if let Some(value) = value {
            self.sum += value;
            self.count += 1;
        }
    }

    pub fn take(&mut self) -> Option<f32> {
        let Mean { sum, count } = std::mem::take(self);
        (count > 0).then(|| sum / count as f32)
    }
}

/// How fast a cumulative counter rises. An interval in which it was reset gives no rate.
#[derive(Clone, Copy, Default)]
pub struct Rate {
    last: Option<(f64, f64)>,
    rise: f64,
    seconds: f64,
}

impl Rate {
    /// Takes a reading, and gives the rise and the seconds since the one before.
    #[inline]
    pub fn push(&mut self, time_s: f64, total: Option<f64>) -> Option<(f64, f64)> {
        let total = total.filter(|total| total.is_finite() && time_s.is_finite())?;
        if self.last.is_some_and(|(last_s, _)| last_s == time_s) {
            return None;
        }
        let (last_s, last_total) = self.last.replace((time_s, total))?;
        let (rise, seconds) = (total - last_total, time_s - last_s);
        (rise >= 0.0 && seconds > 0.0).then(|| {
            self.rise += rise;
            self.seconds += seconds;
            (rise, seconds)
        })
    }

    #[inline]
    pub fn push_count(&mut self, time_s: f64, total: Option<u64>) -> Option<(f64, f64)> {
        self.push(time_s, total.map(|total| total as f64))
    }

    pub fn take(&mut self) -> Option<f32> {
        let rate = std::mem::take(&mut self.rise) / std::mem::take(&mut self.seconds);
        Some(rate as f32).filter(|rate| rate.is_finite())
    }
}
