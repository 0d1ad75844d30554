//! Summarises one GPU.

use super::counter::{Mean, Rate};
use super::wave::WaveBuffer;
use crate::report::{Gpu, Wave};
use crate::sample::{GpuHealth, GpuIdentity, GpuSample, Throttling};

const MAX_XIDS: usize = 8;
const IDLE_BELOW: f32 = 0.5;
/// A GPU that waits in a collective draws under a third of its working power, and keeps about a
/// sixth of its SMs active. Above this share of its recent peak, it is computing.
const COMPUTING_ABOVE: f32 = 0.6;
/// What is left of that peak after each report.
const PEAK_DECAY: f32 = 0.99;
/// A sample of activity over this share of the peak holds no wait. A margin for the scatter of samples.
const AT_WORK_ABOVE: f32 = 0.85;
/// The weight of one such sample in their running mean, which so covers a few seconds.
const AT_WORK_WEIGHT: f32 = 1.0 / 32.0;
/// Until a second sample shows otherwise, a GPU may be read as seldom as dcgm-exporter reads it.
const SLOW_INTERVAL_S: f64 = 30.0;
/// A longer time between two samples is a gap, and not their interval.
const MAX_INTERVAL_S: f64 = 300.0;
/// A sample is missing after this many intervals. A scraped one can be half an interval late.
const LATE_INTERVALS: f64 = 2.2;

#[derive(Default)]
pub struct GpuState {
    pub identity: GpuIdentity,
    fresh: bool,
    last_s: Option<f64>,
    /// Between its two latest samples.
    interval_s: Option<f64>,
    utilization: Mean,
    idle_s: f32,
    longest_idle_s: Option<f32>,
    sm_active: Mean,
    tensor_active: Mean,
    power_w: Mean,
    peak_activity: f32,
    /// Its activity while it computes. The peak is higher, by the luckiest sample's noise.
    working_activity: f32,
    peak_power_w: f32,
    computing: Mean,
    loaded_clock_mhz: Mean,
    thermal_mask: Mean,
    brake_mask: Mean,
    thermal_time: Rate,
    brake_time: Rate,
    temperature_c: Mean,
    pcie_generation: Option<u32>,
    pcie_width: Option<u32>,
    pcie_replays: Rate,
    nvlink_errors: Rate,
    ecc_errors: Rate,
    xids: Vec<u32>,
    wave: WaveBuffer,
    wave_is_power: bool,
}

/// Keeps a reading that a GPU can give, and notes one that it cannot.
#[inline]
fn plausible(value: Option<f32>, most: f32, sound: &mut bool) -> Option<f32> {
    let kept = value.filter(|value| (0.0..=most).contains(value));
    *sound &= kept.is_some() == value.is_some();
    kept
}

/// Where `level` lies against the running `peak`, from 0 to 1.
#[inline]
fn against_peak(level: f32, peak: &mut f32) -> f32 {
    *peak = peak.max(level);
    if *peak > 0.0 { level / *peak } else { 0.0 }
}

impl GpuState {
    pub fn identify(&mut self, identity: GpuIdentity) -> bool {
        if self.identity.uuid.is_some() && self.identity.uuid != identity.uuid {
            *self = Self::default();
        }
        self.identity = identity;
        true
    }

    #[inline]
    pub fn sample(&mut self, sample: &GpuSample, throttling: Option<Throttling>) -> bool {
        let mut sound = sample.time_s.is_finite();
        if !sound {
            return false;
        }
        let utilization = plausible(sample.utilization, 1.0, &mut sound);
        let sm_active = plausible(sample.sm_active, 1.0, &mut sound);
        let tensor_active = plausible(sample.tensor_active, 1.0, &mut sound);
        let power_w = plausible(sample.power_w, 5000.0, &mut sound);
        let clock_mhz = plausible(sample.sm_clock_mhz, 10_000.0, &mut sound);
        self.fresh = true;
        self.utilization.push(utilization);
        self.sm_active.push(sm_active);
        self.tensor_active.push(tensor_active);
        self.power_w.push(power_w);

        // Activity is a mean over the interval, so a sample can be part computing. Power is read at
        // an instant, so it is one or the other.
        let activity = sm_active.or(tensor_active).map(|level| self.against_working(level));
        let powered =
            power_w.map(|level| against_peak(level, &mut self.peak_power_w) > COMPUTING_ABOVE);
        let computing = activity.or(powered.map(f32::from));
        self.computing.push(computing);
        if utilization.is_none_or(|share| share >= 0.5)
            && computing.is_none_or(|share| share > COMPUTING_ABOVE)
        {
            self.loaded_clock_mhz.push(clock_mhz);
        }
        if let Some(Throttling { thermal, braked }) = throttling {
            self.thermal_mask.push(Some(f32::from(thermal)));
            self.brake_mask.push(Some(f32::from(braked)));
        }

        let activity = tensor_active.or(sm_active);
        let seconds = self.last_s.replace(sample.time_s).map(|last_s| sample.time_s - last_s);
        self.interval_s = seconds;
        if let Some((utilization, seconds)) = utilization.zip(seconds) {
            self.idle_s = if utilization < IDLE_BELOW {
                self.idle_s + seconds.clamp(0.0, 60.0) as f32
            } else {
                0.0
            };
            self.longest_idle_s = Some(self.longest_idle_s.unwrap_or(0.0).max(self.idle_s));
        }
        self.wave_is_power &= activity.is_none();
        self.wave_is_power |= self.peak_activity == 0.0 && activity.is_none();
        let level = if self.wave_is_power { power_w } else { activity };
        if let (Some(level), Some(seconds)) = (level, seconds.filter(|&seconds| seconds > 0.0)) {
            self.wave.push(sample.time_s, seconds, level);
        }
        sound
    }

    /// Where an activity `level` lies against that of the GPU at work. Noise takes it over 1.
    #[inline]
    fn against_working(&mut self, level: f32) -> f32 {
        if against_peak(level, &mut self.peak_activity) > AT_WORK_ABOVE {
            self.working_activity += (level - self.working_activity) * AT_WORK_WEIGHT;
        }
        let peak = self.peak_activity;
        self.working_activity = self.working_activity.clamp(AT_WORK_ABOVE * peak, peak);
        if peak > 0.0 { level / self.working_activity } else { 0.0 }
    }

    pub fn health(&mut self, health: &GpuHealth) -> bool {
        let mut sound = true;
        self.fresh = true;
        self.temperature_c.push(plausible(health.temperature_c, 150.0, &mut sound));
        self.thermal_time.push(health.time_s, health.thermal_throttle_s);
        self.brake_time.push(health.time_s, health.power_brake_s);
        // A link steps down at idle, so the best reading is the one that counts.
        self.pcie_generation = self.pcie_generation.max(health.pcie_generation);
        self.pcie_width = self.pcie_width.max(health.pcie_width);
        self.pcie_replays.push_count(health.time_s, health.pcie_replays);
        self.nvlink_errors.push_count(health.time_s, health.nvlink_errors);
        self.ecc_errors.push_count(health.time_s, health.ecc_errors);
        sound
    }

    pub fn xid(&mut self, xid: u32) -> bool {
        self.fresh = true;
        if !self.xids.contains(&xid) && self.xids.len() < MAX_XIDS {
            self.xids.push(xid);
        }
        self.xids.contains(&xid)
    }

    /// Whether it is sampled less often than reports are cut, and its next sample is still to come.
    pub fn is_between_samples(&self, now_s: f64) -> bool {
        let Some(last_s) = self.last_s else { return false };
        let interval_s = self.interval_s.unwrap_or(SLOW_INTERVAL_S).min(MAX_INTERVAL_S);
        now_s - last_s <= LATE_INTERVALS * interval_s
    }

    pub fn cut(&mut self, index: u32) -> Option<Gpu> {
        self.peak_activity *= PEAK_DECAY;
        self.peak_power_w *= PEAK_DECAY;
        // The counters catch throttling that falls between two samples of the mask.
        let share = |mask: &mut Mean, time: &mut Rate| {
            mask.take().into_iter().chain(time.take()).reduce(f32::max)
        };
        std::mem::take(&mut self.fresh).then(|| Gpu {
            index,
            uuid: self.identity.uuid.clone().unwrap_or_default(),
            model: self.identity.model.clone().unwrap_or_default(),
            utilization: self.utilization.take(),
            sm_active: self.sm_active.take(),
            tensor_active: self.tensor_active.take(),
            power_w: self.power_w.take(),
            computing: self.computing.take().map(|share| share.min(1.0)),
            loaded_clock_mhz: self.loaded_clock_mhz.take(),
            thermal_throttle: share(&mut self.thermal_mask, &mut self.thermal_time),
            power_brake: share(&mut self.brake_mask, &mut self.brake_time),
            temperature_c: self.temperature_c.take(),
            pcie_generation: self.pcie_generation.take(),
            pcie_width: self.pcie_width.take(),
            pcie_replays_per_s: self.pcie_replays.take(),
            nvlink_errors_per_s: self.nvlink_errors.take(),
            ecc_errors_per_s: self.ecc_errors.take(),
            longest_idle_s: self.longest_idle_s.take(),
            xids: std::mem::take(&mut self.xids),
        })
    }

    pub fn wave(&self) -> Option<Wave> {
        self.wave.wave(self.wave_is_power)
    }

    pub fn clear_wave(&mut self) {
        self.wave.clear();
    }
}
