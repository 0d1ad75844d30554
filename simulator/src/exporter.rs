//! What Prometheus would store of a host's dcgm-exporter and node_exporter, with their defaults.
//!
//! DCGM reads each GPU every 30 s: its clock and utilisation at that moment, its power over the
//! last second, and its activity since the reading before. Both exporters are scraped every 15 s,
//! so each of DCGM's values is stored twice.

use crate::noise::Noise;
use laggard_telemetry::sample::{GpuHealth, GpuSample, PortSample};
use std::collections::BTreeMap;

const COLLECTION_S: f64 = 30.0;
const SCRAPE_S: f64 = 15.0;
const POWER_MEAN_S: f64 = 1.0;

/// One stored value.
pub struct Scraped {
    pub metric: &'static str,
    /// A GPU's index, or a port's device.
    pub device: String,
    /// On the clock of [`crate::Spec::start_s`].
    pub time_s: f64,
    pub value: f64,
}

#[derive(Clone, Copy, Default)]
struct Mean(f32, u32);

impl Mean {
    fn add(&mut self, value: Option<f32>) {
        value.into_iter().for_each(|value| *self = Mean(self.0 + value, self.1 + 1));
    }

    fn take(&mut self) -> Option<f32> {
        let Mean(sum, count) = std::mem::take(self);
        (count > 0).then(|| sum / count as f32)
    }
}

#[derive(Clone, Default)]
struct Gpu {
    latest: GpuSample,
    health: GpuHealth,
    power_w: Mean,
    sm_active: Mean,
    tensor_active: Mean,
    collected: Vec<(&'static str, f64)>,
}

impl Gpu {
    fn collect(&mut self, has_more_fields: bool) {
        let level = |value: Option<f32>| value.map(f64::from);
        let whole = |value: Option<f32>| level(value).map(f64::round);
        let defaults = [
            ("DCGM_FI_DEV_SM_CLOCK", whole(self.latest.sm_clock_mhz)),
            ("DCGM_FI_DEV_GPU_UTIL", whole(self.latest.utilization.map(|share| 100.0 * share))),
            ("DCGM_FI_DEV_POWER_USAGE", level(self.power_w.take())),
            ("DCGM_FI_DEV_GPU_TEMP", whole(self.health.temperature_c)),
            ("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE", level(self.tensor_active.take())),
            ("DCGM_FI_DEV_PCIE_REPLAY_COUNTER", self.health.pcie_replays.map(|it| it as f64)),
        ];
        let more = [
            ("DCGM_FI_PROF_SM_ACTIVE", level(self.sm_active.take())),
            ("DCGM_FI_DEV_CLOCKS_EVENT_REASONS", self.latest.throttle_reasons.map(|it| it as f64)),
            ("DCGM_FI_DEV_PCIE_LINK_GEN", self.health.pcie_generation.map(f64::from)),
            ("DCGM_FI_DEV_PCIE_LINK_WIDTH", self.health.pcie_width.map(f64::from)),
        ];
        let fields = defaults.into_iter().chain(more.into_iter().filter(|_| has_more_fields));
        self.collected = fields.filter_map(|(name, value)| Some((name, value?))).collect();
    }
}

pub struct Exporter {
    has_more_fields: bool,
    gpus: Vec<Gpu>,
    ports: BTreeMap<String, PortSample>,
    /// The next of each, in the job's time.
    collection_s: f64,
    scrape_s: [f64; 2],
    pub scraped: Vec<Scraped>,
}

impl Exporter {
    pub fn new(gpus: usize, has_more_fields: bool, mut noise: Noise) -> Exporter {
        Exporter {
            has_more_fields,
            gpus: vec![Gpu::default(); gpus],
            ports: BTreeMap::new(),
            collection_s: noise.between(POWER_MEAN_S, COLLECTION_S),
            scrape_s: [(); 2].map(|()| noise.between(0.0, SCRAPE_S)),
            scraped: Vec::new(),
        }
    }

    pub fn gpu(&mut self, index: u32, time_s: f64, sample: &GpuSample) {
        let gpu = &mut self.gpus[index as usize];
        gpu.latest = *sample;
        gpu.sm_active.add(sample.sm_active);
        gpu.tensor_active.add(sample.tensor_active);
        gpu.power_w.add(sample.power_w.filter(|_| time_s > self.collection_s - POWER_MEAN_S));
    }

    pub fn gpu_health(&mut self, index: u32, health: &GpuHealth) {
        self.gpus[index as usize].health = *health;
    }

    /// node_exporter's InfiniBand collector sees no Ethernet port.
    pub fn port(&mut self, name: &str, sample: &PortSample) {
        if name.starts_with("mlx") {
            let known = self.ports.entry(name.into()).or_default();
            known.tx_bytes = sample.tx_bytes.or(known.tx_bytes);
            known.link_rate_bps = sample.link_rate_bps.or(known.link_rate_bps);
            known.errors = sample.errors.or(known.errors);
            known.congestion_events = sample.congestion_events.or(known.congestion_events);
        }
    }

    /// Collects and scrapes whatever is due at `time_s` of a job that began at `start_s`.
    pub fn tick(&mut self, time_s: f64, start_s: f64) {
        if time_s >= self.collection_s {
            self.collection_s += COLLECTION_S;
            self.gpus.iter_mut().for_each(|gpu| gpu.collect(self.has_more_fields));
        }
        let [gpus_due, ports_due] = self
            .scrape_s
            .each_mut()
            .map(|due_s| (time_s >= *due_s).then(|| *due_s += SCRAPE_S).is_some());
        let mut store = |metric, device: String, value| {
            self.scraped.push(Scraped { metric, device, time_s: start_s + time_s, value });
        };
        for (index, gpu) in self.gpus.iter().enumerate().filter(|_| gpus_due) {
            gpu.collected.iter().for_each(|&(name, value)| store(name, index.to_string(), value));
        }
        for (device, port) in self.ports.iter().filter(|_| ports_due) {
            let count = |count: Option<u64>| count.map(|count| count as f64);
            for (name, value) in [
                ("node_infiniband_port_data_transmitted_bytes_total", count(port.tx_bytes)),
                ("node_infiniband_rate_bytes_per_second", port.link_rate_bps.map(|it| it / 8.0)),
                ("node_infiniband_symbol_error_total", count(port.errors)),
                ("node_infiniband_port_discards_transmitted_total", count(port.congestion_events)),
            ] {
                value.into_iter().for_each(|value| store(name, device.clone(), value));
            }
        }
    }
}
