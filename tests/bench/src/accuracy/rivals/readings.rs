//! What the published rules look at: each rank's last minute, and each host's metrics.

use laggard_telemetry::report::{Gpu, Port, Rank, Report};
use std::collections::VecDeque;

const WINDOW_S: f64 = 60.0;
/// Minder's window.
pub const SAMPLES: usize = 8;
pub const METRICS: usize = 9;

/// A rank or, without timings, a GPU.
#[derive(Clone, Default)]
pub struct Worker {
    pub role: usize,
    /// When each step was reported, and the share of it in which the worker did not wait. All
    /// workers have the same step, so shares compare as times do.
    steps: VecDeque<(f64, f32)>,
    pub mean: f32,
    pub median: f32,
}

#[derive(Clone, Default)]
pub struct Host {
    workers: Vec<Worker>,
    /// Its latest metrics, newest first. High is bad in each.
    pub metrics: VecDeque<[f32; METRICS]>,
    /// The minutes in which a GPU was thermally throttled or braked, among the last ten.
    pub throttled_minutes: Vec<u64>,
}

pub struct Readings {
    pub hosts: Vec<Host>,
    roles: Vec<usize>,
}

fn most<T>(devices: &[T], value: impl Fn(&T) -> Option<f32>) -> f32 {
    devices.iter().filter_map(value).reduce(f32::max).unwrap_or(0.0)
}

fn busy(gpu: &Gpu) -> Option<f32> {
    Some(gpu.computing? + 1.0 - gpu.utilization?)
}

/// Whether a rank has a pipeline stage before it and after it, as a number.
fn place(rank: &Rank) -> usize {
    rank.neighbours.iter().fold(0, |sides, link| sides | 1 << usize::from(link.peer > rank.number))
}

impl Readings {
    pub fn new(hosts: usize, roles: Vec<usize>) -> Self {
        Readings { hosts: vec![Host::default(); hosts], roles }
    }

    pub fn take(&mut self, number: usize, report: &Report, now_s: f64) {
        let ranks = report.jobs.first().map_or(&[][..], |job| &job.ranks);
        let per_host = self.roles.len() / self.hosts.len();
        let host = &mut self.hosts[number];
        let workers = ranks.len().max(report.gpus.len()).max(host.workers.len());
        host.workers.resize_with(workers, Worker::default);
        for (slot, worker) in host.workers.iter_mut().enumerate() {
            let rank = ranks.get(slot);
            worker.role =
                self.roles.get(number * per_host + slot).copied().or(rank.map(place)).unwrap_or(0);
            let track = rank.and_then(|rank| rank.tracks.iter().min_by_key(|t| (t.op, t.group)));
            if let Some(track) = track {
                let rows = track.own_us.iter().zip(&track.collective_us).zip(&track.exchange_us);
                let share = |((&own, &a), &b): ((&u64, &u64), &u64)| {
                    own as f32 / (own + a + b).max(1) as f32
                };
                worker.steps.extend(rows.map(|row| (now_s, share(row))));
            } else if ranks.is_empty() {
                worker.steps.extend(report.gpus.get(slot).and_then(busy).map(|busy| (now_s, busy)));
            }
        }

        let (gpus, ports) = (&report.gpus[..], &report.ports[..]);
        let newest = |worker: &Worker| Some(worker.steps.back()?.1);
        host.metrics.push_front([
            most(&host.workers, newest),
            most(gpus, |gpu| gpu.temperature_c),
            most(gpus, |gpu| Some(-gpu.loaded_clock_mhz?)),
            most(gpus, |gpu| Some(-gpu.power_w?)),
            most(gpus, |gpu| Some(gpu.nvlink_errors_per_s? + gpu.ecc_errors_per_s?)),
            report.cpu_steal.unwrap_or(0.0) + report.cpu_pressure.unwrap_or(0.0),
            most(ports, |port: &Port| port.tx_bytes_per_s),
            most(ports, |port: &Port| port.errors_per_s),
            most(ports, |port: &Port| port.congestion_per_s),
        ]);
        host.metrics.truncate(SAMPLES);

        let minute = (now_s / 60.0) as u64;
        host.throttled_minutes.retain(|&then| then + 10 > minute);
        let throttled = most(gpus, |gpu| Some(gpu.thermal_throttle? + gpu.power_brake?)) > 0.0;
        if throttled && !host.throttled_minutes.contains(&minute) {
            host.throttled_minutes.push(minute);
        }
    }

    /// Takes each worker's mean and median over the window, or over its last three steps.
    pub fn settle(&mut self, now_s: f64) {
        let mut shares = Vec::new();
        for worker in self.hosts.iter_mut().flat_map(|host| &mut host.workers) {
            while worker.steps.len() > 3 && worker.steps[0].0 <= now_s - WINDOW_S {
                worker.steps.pop_front();
            }
            shares.clear();
            shares.extend(worker.steps.iter().map(|step| step.1));
            worker.mean = shares.iter().sum::<f32>() / shares.len() as f32;
            worker.median = median(&mut shares);
        }
    }

    /// The workers that have three steps, with their hosts.
    pub fn workers(&self) -> impl Iterator<Item = (usize, &Worker)> + Clone {
        let hosts = self.hosts.iter().enumerate();
        let all = hosts.flat_map(|(number, host)| host.workers.iter().map(move |w| (number, w)));
        all.filter(|(_, worker)| worker.steps.len() >= 3)
    }
}

/// NaN if there are no values.
pub fn median(values: &mut [f32]) -> f32 {
    let Some(last) = values.len().checked_sub(1) else { return f32::NAN };
    *values.select_nth_unstable_by(last / 2, f32::total_cmp).1
}
