//! Keeps a signal's shape between two cuts.

use crate::report::Wave;

/// Faster samples are averaged down to about 50 Hz.
const MIN_INTERVAL_S: f64 = 0.015;
const MAX_SAMPLES: usize = 1024;

#[derive(Default)]
pub struct WaveBuffer {
    start_s: f64,
    /// Each sample's time and level.
    samples: Vec<(f64, f32)>,
}

impl WaveBuffer {
    /// Takes the level over the `seconds` up to `time_s`.
    #[inline]
    pub fn push(&mut self, time_s: f64, seconds: f64, level: f32) {
        let before_last_s = match self.samples[..] {
            [] => {
                self.start_s = time_s - seconds;
                f64::NEG_INFINITY
            }
            [_] => self.start_s,
            [.., (time_s, _), _] => time_s,
        };
        let has_room = self.samples.len() < MAX_SAMPLES;
        match self.samples.last_mut() {
            Some(last) if last.0 - before_last_s < MIN_INTERVAL_S => {
                let weight = (seconds / (last.0 - before_last_s + seconds)) as f32;
                *last = (time_s, last.1 + (level - last.1) * weight);
            }
            _ if has_room => self.samples.push((time_s, level)),
            _ => {}
        }
    }

    pub fn clear(&mut self) {
        self.samples.clear();
    }

    pub fn wave(&self, instantaneous: bool) -> Option<Wave> {
        let full_scale = self
            .samples
            .iter()
            .map(|sample| sample.1)
            .reduce(f32::max)
            .filter(|x| x.is_finite())?;
        let mut last_ms = 0;
        let interval = |&(time_s, _): &(f64, f32)| {
            let ms = ((time_s - self.start_s) * 1e3 + 0.5) as u32;
            ms.saturating_sub(std::mem::replace(&mut last_ms, ms))
        };
        Some(Wave {
            start_s: self.start_s,
            intervals_ms: self.samples.iter().map(interval).collect(),
            levels: self
                .samples
                .iter()
                .map(|sample| (sample.1 / full_scale * 255.0 + 0.5) as u8)
                .collect(),
            full_scale,
            instantaneous,
        })
    }
}
