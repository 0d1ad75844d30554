//! The recent shape of one signal of one host.

use laggard_telemetry::report::{Report, Wave};

/// About 400 s at 10 Hz.
const MAX_SAMPLES: usize = 4096;
const MS_IN_SECOND: f32 = 1e3;

/// Waves with the time at which each starts, in order.
#[derive(Clone, Default)]
pub struct WaveWindow {
    pub parts: Vec<Wave>,
}

impl WaveWindow {
    /// Takes a wave of `report`. `offset_s` turns the host's times into the analyzer's.
    pub fn add(&mut self, wave: &Wave, report: &Report, offset_s: f64) {
        // One that is dated later would never leave the window.
        let is_timely = wave.start_s <= report.end_s + 1.0;
        if !is_timely || !(1..=MAX_SAMPLES).contains(&wave.levels.len()) {
            return;
        }
        let start_s = wave.start_s + offset_s;
        self.parts.insert(
            self.parts.partition_point(|part| part.start_s < start_s),
            Wave { start_s, ..wave.clone() },
        );
        let mut samples: usize = self.parts.iter().map(|part| part.levels.len()).sum();
        while samples > MAX_SAMPLES {
            samples -= self.parts.remove(0).levels.len();
        }
    }

    pub fn drop_before(&mut self, time_s: f64) {
        self.parts.retain(|part| part.start_s >= time_s);
    }

    /// Each sample's end, length and level, since `from_s`.
    pub fn samples(&self, from_s: f64) -> Vec<(f64, f32, f32)> {
        let mut samples = Vec::new();
        for part in &self.parts {
            let mut time_s = part.start_s;
            for (&ms, &level) in part.intervals_ms.iter().zip(&part.levels) {
                time_s += f64::from(ms) / f64::from(MS_IN_SECOND);
                if time_s >= from_s && samples.last().is_none_or(|&(last_s, _, _)| time_s > last_s)
                {
                    samples.push((
                        time_s,
                        ms as f32 / MS_IN_SECOND,
                        f32::from(level) / f32::from(u8::MAX) * part.full_scale,
                    ));
                }
            }
        }
        samples
    }
}
