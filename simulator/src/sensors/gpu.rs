//! Reads a rank's timeline as its GPU would show it.
//!
//! The levels are those seen on real H100 hosts: 100% utilisation while waiting, about 150 W then
//! and 550 W when training, stages up to 13% apart in activity, local rank 0 up to 11% less active,
//! tensor activity that drops out for single samples, and healthy GPUs at the power cap 14 °C apart.

use super::Active;
use crate::model::Model;
use crate::noise::Noise;
use crate::timeline::{RankTimeline, State};
use crate::{FaultKind, LookAlike, Sensors, Spec};
use laggard_telemetry::sample::{GpuHealth, GpuSample, throttle};

pub struct GpuSensor {
    kind: Sensors,
    index: usize,
    sm_level: f32,
    tensor_level: f32,
    waiting_level: f32,
    power_w: f32,
    clock_mhz: f32,
    temperature_c: f32,
    /// The share of its speed that follows its clock.
    clock_bound: f32,
    /// Whether it stays as active in each cycle while it is slow for no visible reason.
    hides_stalls: bool,
    /// How fast the utilisation follows, which the driver takes over a sixth of a second to one.
    utilization_per_s: f32,
    utilization: f32,
    averaged_power_w: f32,
    read_s: f64,
    /// Cumulative ECC errors, PCIe replays, NVLink errors, and seconds too hot and braked.
    totals: [f64; 5],
    worn: bool,
}

impl GpuSensor {
    pub fn new(model: &Model, rank: usize) -> Self {
        let (spec, index) = (&model.spec, rank % model.spec.gpus_per_host);
        let (mut job, mut own) =
            (Noise::new(spec.seed, 2), Noise::new(spec.seed, 1 << 40 | rank as u64));
        let mut role = Noise::new(spec.seed, 100 + spec.role(rank) as u64);
        let is_stage = spec.shape.stages().is_some();
        let role = if is_stage { role.between(0.87, 1.0) } else { 1.0 };
        let first = job.between(0.89, 0.94).max(f64::from(job.unit() < 0.5));
        let activity = role * if index == 0 && spec.gpus_per_host > 1 { first } else { 1.0 };
        let worn = spec.look_alikes.contains(&LookAlike::HarmlessWear);
        let hot = worn && rank / spec.gpus_per_host == 0;
        GpuSensor {
            kind: spec.sensors,
            index,
            sm_level: (job.between(0.65, 0.95) * activity * own.around_one(0.005)) as f32,
            tensor_level: (job.between(0.3, 0.6) * activity * own.around_one(0.005)) as f32,
            waiting_level: job.between(0.05, 0.22) as f32,
            power_w: (job.between(500.0, 690.0) * role * own.around_one(0.015)) as f32,
            clock_mhz: (job.between(1700.0, 1980.0) / model.silicon[rank]) as f32,
            temperature_c: (own.between(58.0, 72.0) + 12.0 * f64::from(hot)) as f32,
            clock_bound: job.between(0.6, 1.0) as f32,
            hides_stalls: job.unit() < 0.5,
            utilization_per_s: 2.0 / job.between(1.0 / 6.0, 1.0) as f32,
            utilization: 1.0,
            averaged_power_w: 500.0,
            read_s: 0.0,
            totals: [0.0; 5],
            worn: worn && rank == spec.ranks() - 1,
        }
    }

    /// The reading at `time_s` of the job's time, stamped with the host's `clock_s`.
    pub fn sample(
        &mut self,
        rank: &mut RankTimeline,
        (time_s, clock_s): (f64, f64),
        faults: &Active,
        noise: &mut Noise,
    ) -> GpuSample {
        let interval_s = (time_s - self.read_s) as f32;
        let per_s = 1.0 / interval_s;
        let (mut spent, mut state) = ([0.0_f32; 3], State::Idle);
        while let Some(&(end_s, now)) = rank.stretches.front() {
            let until_s = if end_s < time_s { end_s } else { time_s };
            spent[now as usize] += (until_s - self.read_s) as f32 * per_s;
            (self.read_s, state) = (until_s, now);
            if end_s > time_s {
                break;
            }
            rank.stretches.pop_front();
        }
        self.read_s = time_s;
        let (computing, waiting) =
            (spent[State::Computing as usize], spent[State::Waiting as usize]);

        let (mut clock, mut tensor, mut power, mut reasons) =
            (1.0, 1.0, 1.0, throttle::SOFTWARE_POWER_CAP);
        for &(fault, size) in
            faults.iter().filter(|(fault, _)| fault.hits(self.index) && fault.kind.slows_compute())
        {
            let (size, seconds) = (size as f32, f64::from(interval_s));
            match fault.kind {
                FaultKind::EccStorm => self.totals[0] += 50_000.0 * f64::from(size) * seconds,
                FaultKind::PlainSlow if self.hides_stalls => continue,
                FaultKind::PlainSlow => {}
                _ => clock /= 1.0 + size / self.clock_bound,
            }
            if fault.kind == FaultKind::Thermal {
                (reasons, self.totals[3]) = (throttle::SOFTWARE_THERMAL, self.totals[3] + seconds);
            } else if fault.kind == FaultKind::PowerBrake {
                (reasons, self.totals[4]) =
                    (throttle::POWER_BRAKE | throttle::HARDWARE_SLOWDOWN, self.totals[4] + seconds);
            }
            tensor /= (1.0 + size) * clock;
            power /= 1.0 + 0.6 * size;
        }

        let [a, b, c, d] = noise.four();
        self.utilization += (computing + waiting - self.utilization)
            * (interval_s * self.utilization_per_s).min(1.0);
        let levels_w = [self.power_w * power * (1.0 + 0.12 * a), 150.0 + 15.0 * a, 110.0];
        let mean_w: f32 = spent.iter().zip(levels_w).map(|(share, level)| share * level).sum();
        self.averaged_power_w += (mean_w - self.averaged_power_w) * interval_s.min(1.0);
        let has_activity = self.kind == Sensors::Activity;
        let dropout = f32::from(c > -0.97);
        GpuSample {
            time_s: clock_s,
            power_w: Some(if self.kind == Sensors::AveragedPower {
                self.averaged_power_w
            } else {
                levels_w[state as usize]
            }),
            sm_clock_mhz: Some(if state == State::Computing {
                self.clock_mhz * clock + 20.0 * d
            } else {
                1980.0 * clock
            }),
            utilization: Some(self.utilization.clamp(0.0, 1.0)),
            sm_active: has_activity.then(|| {
                (computing * self.sm_level * (1.0 + 0.05 * b) + waiting * self.waiting_level)
                    .clamp(0.0, 1.0)
            }),
            tensor_active: has_activity.then(|| {
                (computing * self.tensor_level * tensor * (1.0 + 0.15 * b) * dropout)
                    .clamp(0.0, 1.0)
            }),
            throttle_reasons: Some(reasons),
        }
    }

    pub fn health(
        &mut self,
        spec: &Spec,
        (seconds, clock_s): (f64, f64),
        faults: &Active,
    ) -> GpuHealth {
        let (mut width, mut temperature_c) = (16.0, self.temperature_c);
        self.totals[0] += 0.5 * seconds * f64::from(self.worn);
        self.totals[1] += 2.0 * seconds * f64::from(self.worn);
        for &(fault, size) in faults.iter().filter(|(fault, _)| fault.hits(self.index)) {
            match fault.kind {
                FaultKind::Thermal => temperature_c = 87.0,
                FaultKind::PcieDowngrade => width /= fault.transfer_factor(spec, size),
                FaultKind::NvlinkErrors => self.totals[2] += 400.0 * size * seconds,
                _ => {}
            }
        }
        GpuHealth {
            time_s: clock_s,
            temperature_c: Some(temperature_c),
            thermal_throttle_s: Some(self.totals[3]),
            power_brake_s: Some(self.totals[4]),
            pcie_generation: Some(5),
            pcie_width: Some(width as u32),
            pcie_replays: Some(self.totals[1] as u64),
            nvlink_errors: Some(self.totals[2] as u64),
            ecc_errors: Some(self.totals[0] as u64),
        }
    }
}
