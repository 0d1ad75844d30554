//! A few simulated hosts whose samples go through the agent's own summariser.

use laggard_telemetry::Summariser;
use laggard_telemetry::report::Report;
use laggard_telemetry::sample::{
    Call, CpuSample, GpuHealth, GpuIdentity, GpuSample, JobRef, Op, PortSample, Process, ProcessId,
    Timing,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use std::collections::VecDeque;
use std::ops::Range;

/// The GPUs of a host, and its ports.
pub const DEVICES: u32 = 8;
pub const REPORT_S: f64 = 5.0;
pub const WINDOW_S: f64 = 600.0;
/// A host's own group. The group across hosts of local rank `n` is `n`.
pub const TENSOR_GROUP: u64 = DEVICES as u64;
const LAYERS: u64 = 8;
/// A healthy rank's work in a step of one second, and a straggler's.
const WORK_S: f64 = 0.70;
const SLOW_WORK_S: f64 = 0.85;
const SAMPLES_PER_S: u32 = 10;

pub struct Template {
    summariser: Summariser,
    random: StdRng,
    processes: Vec<Process>,
    /// Each rank's work in a step.
    work_s: Vec<f64>,
    /// Report `n` ends at `phase_s + (n + 1) * REPORT_S`.
    pub phase_s: f64,
    steps: u64,
    /// Calls that have been drawn and have not ended yet, by local rank.
    pending: Vec<(usize, Call)>,
    sent_bytes: [u64; DEVICES as usize],
    /// The last ten minutes, as an agent keeps them.
    pub reports: VecDeque<Report>,
    made: u64,
}

impl Template {
    pub fn new(seed: u64, phase_s: f64, slow_rank: Option<u32>) -> Template {
        let (mut summariser, mut random) = (Summariser::default(), StdRng::seed_from_u64(seed));
        let job = JobRef { id: "template".into(), attempt: 0 };
        let process = |rank| Process { job: job.clone(), id: ProcessId::Rank(rank) };
        for index in 0..DEVICES {
            let identity = GpuIdentity {
                uuid: None,
                model: Some("NVIDIA H100 80GB HBM3".into()),
                job: Some(job.clone()),
                process: Some(ProcessId::Rank(index)),
            };
            summariser.identify_gpu(index, identity);
        }
        summariser.cut(phase_s);
        let work_s = |rank| {
            let usual_s = if slow_rank == Some(rank) { SLOW_WORK_S } else { WORK_S };
            usual_s * random.random_range(0.995..1.005)
        };
        Template {
            work_s: (0..DEVICES).map(work_s).collect(),
            processes: (0..DEVICES).map(process).collect(),
            summariser,
            random,
            phase_s,
            steps: 0,
            pending: Vec::new(),
            sent_bytes: Default::default(),
            reports: VecDeque::new(),
            made: 0,
        }
    }

    pub fn end_s(&self, report: u64) -> f64 {
        self.phase_s + (report + 1) as f64 * REPORT_S
    }

    /// Makes the reports that are due by `now_s`, and gives the numbers of those that are held.
    pub fn advance(&mut self, now_s: f64) -> Range<u64> {
        while self.end_s(self.made) <= now_s {
            let end_s = self.end_s(self.made);
            self.make_calls(end_s);
            for tick in (0..REPORT_S as u32 * SAMPLES_PER_S).rev() {
                let ago_s = (f64::from(tick) + self.random.random_range(0.0..0.5))
                    / f64::from(SAMPLES_PER_S);
                self.sample(end_s - ago_s, tick % 25 == 0);
            }
            self.reports.push_back(self.summariser.cut(end_s));
            self.reports.pop_front_if(|oldest| end_s - oldest.end_s > WINDOW_S);
            self.made += 1;
        }
        self.made - self.reports.len() as u64..self.made
    }

    fn make_calls(&mut self, until_s: f64) {
        while (self.steps as f64) < until_s {
            self.draw_step();
        }
        let ended = |(_, call): &mut (usize, Call)| call.timing.known_at_s() <= until_s;
        for (rank, call) in self.pending.extract_if(.., ended) {
            self.summariser.call(&self.processes[rank], &call);
        }
    }

    /// Layers that each end in an all-reduce within the host, then gradients across hosts.
    fn draw_step(&mut self) {
        let (step, pending) = (self.steps, &mut self.pending);
        let mut call = |rank, group, op, seq, span: Range<f64>| {
            let timing =
                Timing::Finished { start_s: span.start, duration_s: span.end - span.start };
            let bytes = Some(if group == TENSOR_GROUP { 1 << 26 } else { 1 << 30 });
            let (peer, group_rank, group_size) = (None, None, None);
            pending
                .push((rank, Call { group, op, seq, bytes, peer, group_rank, group_size, timing }));
        };
        let mut now_s = step as f64;
        for layer in 0..LAYERS {
            let arrive = |work_s: &f64| {
                now_s + work_s / LAYERS as f64 * self.random.random_range(0.97..1.03)
            };
            let arrivals: Vec<f64> = self.work_s.iter().map(arrive).collect();
            now_s = arrivals.iter().copied().fold(0.0, f64::max) + 0.004;
            for (rank, start_s) in arrivals.into_iter().enumerate() {
                call(rank, TENSOR_GROUP, Op::AllReduce, step * LAYERS + layer, start_s..now_s);
            }
        }
        for rank in 0..DEVICES as usize {
            let end_s = (step + 1) as f64 - self.random.random_range(0.0..0.001);
            call(rank, rank as u64, Op::ReduceScatter, step, now_s..end_s - 0.04);
            call(rank, rank as u64, Op::AllGather, step, end_s - 0.035..end_s);
        }
        self.steps += 1;
    }

    fn sample(&mut self, time_s: f64, with_health: bool) {
        for (index, work_s) in (0..).zip(&self.work_s) {
            let busy = f32::from(time_s.fract() < *work_s);
            let mut noisy = |level: f32| Some(level * self.random.random_range(0.95..1.05));
            let gpu = GpuSample {
                time_s,
                power_w: noisy(150.0 + 450.0 * busy),
                sm_clock_mhz: noisy(1800.0),
                utilization: Some(1.0),
                sm_active: noisy(0.15 + 0.7 * busy),
                tensor_active: noisy(0.6 * busy),
                throttle_reasons: Some(0),
            };
            self.summariser.gpu(index, &gpu);
            let health = GpuHealth {
                time_s,
                temperature_c: noisy(65.0),
                thermal_throttle_s: Some(0.0),
                power_brake_s: Some(0.0),
                pcie_generation: Some(5),
                pcie_width: Some(16),
                pcie_replays: Some(0),
                nvlink_errors: Some(0),
                ecc_errors: Some(0),
            };
            if with_health {
                self.summariser.gpu_health(index, &health);
            }
            let sent = &mut self.sent_bytes[index as usize];
            *sent += noisy(1e6 + 2e9 * f32::from(time_s.fract() > WORK_S)).unwrap_or(0.0) as u64;
            let port = PortSample {
                time_s,
                tx_bytes: Some(*sent),
                rx_bytes: Some(*sent - *sent / 50),
                link_rate_bps: Some(4e11),
                errors: Some(0),
                congestion_events: Some(0),
            };
            self.summariser.port(&format!("mlx5_{index}:1"), &port);
        }
        let cpu = CpuSample { time_s, steal_s: Some(0.0), pressure_s: Some(0.01 * time_s) };
        self.summariser.cpu(&cpu);
    }
}
