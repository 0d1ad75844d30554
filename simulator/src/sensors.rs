//! Reads a host's timeline as its GPUs, ports and kernel would show it.
//!
//! The levels are those seen on real H100 hosts: 100% utilisation while waiting, about 150 W then
//! and 550 W when training, stages up to 13% apart in activity, local rank 0 up to 11% less active,
//! tensor activity that drops out for single samples, and healthy GPUs at the power cap 14 °C apart.

use crate::noise::Noise;
use crate::step::{LINK_BYTES_PER_S, Model};
use crate::timeline::{Flow, RankTimeline, State};
use crate::{Fault, FaultKind, LookAlike, Sensors, Spec};
use laggard_telemetry::sample::{CpuSample, GpuHealth, GpuSample, PortSample, throttle};

pub const PORT_NAMES: [&str; 4] = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"];

pub fn ports(spec: &Spec) -> usize {
    (spec.gpus_per_host / 2).clamp(2, PORT_NAMES.len())
}

/// A host's faults that are active, with their sizes.
pub type Active<'a> = [(&'a Fault, f64)];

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
        let is_stage = matches!(spec.shape, crate::Shape::Pipeline { .. });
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

/// A host's ports and kernel.
pub struct HostSensor {
    host: usize,
    read_s: f64,
    /// Each port's cumulative bytes, errors and congestion events.
    ports: Vec<[f64; 3]>,
    /// Cumulative steal and pressure.
    cpu_s: [f64; 2],
    usual_pressure: f64,
    usual_congestion_per_s: f64,
    /// Whether contention comes from another VM rather than from another process.
    is_stolen: bool,
    worn: bool,
}

impl HostSensor {
    pub fn new(spec: &Spec, host: usize) -> Self {
        let (mut job, mut own) =
            (Noise::new(spec.seed, 3), Noise::new(spec.seed, 2 << 40 | host as u64));
        HostSensor {
            host,
            read_s: 0.0,
            ports: vec![[0.0; 3]; ports(spec)],
            cpu_s: [0.0; 2],
            usual_pressure: job.log_between(0.002, 0.08) * own.between(0.5, 1.5),
            usual_congestion_per_s: job.log_between(1.0, 200.0) * own.log_between(0.4, 2.5),
            is_stolen: own.unit() < 0.5,
            worn: spec.look_alikes.contains(&LookAlike::HarmlessWear)
                && host == spec.hosts.len() - 1,
        }
    }

    /// Each port's byte counters at `time_s`.
    pub fn traffic(
        &mut self,
        flows: &mut Vec<Flow>,
        (time_s, clock_s): (f64, f64),
        faults: &Active,
        mut take: impl FnMut(usize, &PortSample),
    ) {
        let mut bytes = 0.0;
        // Flows are in order of their starts, latest first.
        for flow in flows
            .iter()
            .rev()
            .take_while(|flow| flow.start_s < time_s)
            .filter(|flow| flow.end_s > self.read_s)
        {
            bytes += flow.bytes * (flow.end_s.min(time_s) - flow.start_s.max(self.read_s))
                / (flow.end_s - flow.start_s);
        }
        while flows.pop_if(|flow| flow.end_s <= time_s).is_some() {}
        self.read_s = time_s;
        let dead = faults.iter().any(|(fault, _)| fault.kind == FaultKind::DeadPort);
        let each = bytes / self.ports.len() as f64;
        for (port, totals) in self.ports.iter_mut().enumerate() {
            totals[0] += each * if dead && port < 2 { 2.0 * port as f64 } else { 1.0 };
            let bytes = Some(totals[0] as u64);
            take(
                port,
                &PortSample {
                    time_s: clock_s,
                    tx_bytes: bytes,
                    rx_bytes: bytes,
                    ..PortSample::default()
                },
            );
        }
    }

    /// The slow counters, `seconds` after they were last read.
    pub fn health(
        &mut self,
        spec: &Spec,
        (seconds, clock_s): (f64, f64),
        faults: &Active,
        noise: &mut Noise,
        mut take: impl FnMut(usize, &PortSample),
    ) -> CpuSample {
        let busy_switch = spec.switch_factor(self.host, self.read_s) - 1.0;
        for totals in &mut self.ports {
            totals[2] += (self.usual_congestion_per_s + 8000.0 * busy_switch)
                * seconds
                * noise.between(0.3, 1.7);
        }
        self.ports[0][1] += 3.0 * seconds * f64::from(self.worn);
        self.cpu_s[1] += self.usual_pressure * seconds * noise.between(0.5, 1.5);
        let mut first_rate = 8.0 * LINK_BYTES_PER_S;
        for &(fault, size) in faults {
            let factor = fault.transfer_factor(spec, size);
            let strain = (factor - 1.0) * seconds * noise.between(0.5, 1.5);
            match fault.kind {
                FaultKind::LinkRate => first_rate /= factor,
                FaultKind::DeadPort => first_rate = 0.0,
                FaultKind::LinkErrors => self.ports[0][1] += 100.0 * strain,
                FaultKind::Congestion => self.ports[0][2] += 8000.0 * strain,
                FaultKind::CpuContention if self.is_stolen => {
                    self.cpu_s[0] += size / (1.0 + size) * seconds
                }
                FaultKind::CpuContention => self.cpu_s[1] += (2.0 * size).min(0.9) * seconds,
                _ => {}
            }
        }
        for (port, totals) in self.ports.iter().enumerate() {
            let link_rate_bps = Some(if port == 0 { first_rate } else { 8.0 * LINK_BYTES_PER_S });
            let (errors, congestion_events) = (Some(totals[1] as u64), Some(totals[2] as u64));
            take(
                port,
                &PortSample {
                    time_s: clock_s,
                    link_rate_bps,
                    errors,
                    congestion_events,
                    ..PortSample::default()
                },
            );
        }
        CpuSample { time_s: clock_s, steal_s: Some(self.cpu_s[0]), pressure_s: Some(self.cpu_s[1]) }
    }
}
