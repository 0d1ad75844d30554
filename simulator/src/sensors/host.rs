//! Reads a host's traffic as its ports would show it, and its load as its kernel would.

use super::Active;
use crate::noise::Noise;
use crate::timeline::Flow;
use crate::{FaultKind, LookAlike, Spec};
use laggard_telemetry::sample::{CpuSample, PortSample};
use std::collections::VecDeque;

/// Each training port's rate: 400 Gb/s.
pub const LINK_BYTES_PER_S: f64 = 50e9;
const PORT_NAMES: [&str; 4] = ["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"];
const MANAGEMENT_PORT: &str = "eth0";
const MANAGEMENT_RATE_BPS: f64 = 50e9;
/// Logs and metrics, on every host.
const MANAGEMENT_BYTES_PER_S: f64 = 2e6;
const BUSY_MANAGEMENT_SHARE: f64 = 0.1;

/// How many training ports each host has.
pub fn ports(spec: &Spec) -> usize {
    (spec.gpus_per_host / 2).clamp(2, PORT_NAMES.len())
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
    /// Where there is a management port: the share of a training port's bytes that it also sends.
    management_share: Option<f64>,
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
            management_share: spec.look_alike(|like| match like {
                LookAlike::ManagementPort { busy_host } => {
                    Some(if busy_host == Some(host) { BUSY_MANAGEMENT_SHARE } else { 0.0 })
                }
                _ => None,
            }),
        }
    }

    /// Each port's byte counters at `time_s`.
    pub fn traffic(
        &mut self,
        flows: &mut VecDeque<Flow>,
        (time_s, clock_s): (f64, f64),
        faults: &Active,
        mut take: impl FnMut(&str, &PortSample),
    ) {
        let mut bytes = 0.0;
        for flow in flows
            .iter()
            .take_while(|flow| flow.start_s < time_s)
            .filter(|flow| flow.end_s > self.read_s)
        {
            bytes += flow.bytes * (flow.end_s.min(time_s) - flow.start_s.max(self.read_s))
                / (flow.end_s - flow.start_s);
        }
        while flows.pop_front_if(|flow| flow.end_s <= time_s).is_some() {}
        self.read_s = time_s;
        let dead = faults.iter().any(|(fault, _)| fault.kind == FaultKind::DeadPort);
        let each = bytes / self.ports.len() as f64;
        for (port, totals) in self.ports.iter_mut().enumerate() {
            totals[0] += each * if dead && port < 2 { 2.0 * port as f64 } else { 1.0 };
            let bytes = Some(totals[0] as u64);
            take(
                PORT_NAMES[port],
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
        mut take: impl FnMut(&str, &PortSample),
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
                PORT_NAMES[port],
                &PortSample {
                    time_s: clock_s,
                    link_rate_bps,
                    errors,
                    congestion_events,
                    ..PortSample::default()
                },
            );
        }
        if let Some(share) = self.management_share {
            let training_bytes = self.ports.last().map_or(0.0, |totals| totals[0]);
            let bytes = MANAGEMENT_BYTES_PER_S * self.read_s;
            let sample = PortSample {
                time_s: clock_s,
                tx_bytes: Some((bytes + share * training_bytes) as u64),
                rx_bytes: Some(bytes as u64),
                link_rate_bps: Some(MANAGEMENT_RATE_BPS),
                errors: Some(0),
                ..PortSample::default()
            };
            take(MANAGEMENT_PORT, &sample);
        }
        CpuSample { time_s: clock_s, steal_s: Some(self.cpu_s[0]), pressure_s: Some(self.cpu_s[1]) }
    }
}
