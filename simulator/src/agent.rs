//! One host's agent: it samples the sensors, takes the calls and cuts reports.

use crate::exporter::Exporter;
use crate::model::Model;
use crate::noise::Noise;
use crate::sensors::{Active, GpuSensor, HostSensor};
use crate::timeline::{Clock, Timeline};
use crate::{LookAlike, Sensors, Spec};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
use laggard_telemetry::sample::{GpuIdentity, JobRef, Process, ProcessId, group_id};

const SAMPLE_EVERY_S: f64 = 0.11;
const SAMPLE_JITTER_S: f64 = 0.008;
/// The slow counters are read with one sample in this many.
const HEALTH_EVERY: u64 = 20;
/// The chance, for each report, that sampling stops for 1 to 10 s.
const GAP_CHANCE: f64 = 0.003;
/// Agents cut their reports at different moments, up to this far apart.
pub const STAGGER_S: f64 = 4.0;

pub struct Agent {
    host: usize,
    identity: Host,
    summariser: Summariser,
    gpus: Vec<(Process, GpuSensor)>,
    sensor: HostSensor,
    noise: Noise,
    clock: Clock,
    lag_s: f64,
    ticks: u64,
    next_s: f64,
    health_s: f64,
    /// The end of a gap in its sampling.
    blind_until_s: f64,
    /// The share of calls that never reach it.
    lost_share: f64,
    /// Picks those, so that the sensors read the same with timings and without.
    losses: Noise,
    /// When the host's processes exit, and whether the job then leaves the host.
    exit: Option<(f64, bool)>,
    /// They read the same sensors, where the job is scraped.
    pub exporters: Vec<Exporter>,
}

/// A GPU of the host, and the process that uses it.
fn gpu_identity(spec: &Spec, host: usize, index: usize, user: Option<&Process>) -> GpuIdentity {
    let model = if spec.sensors == Sensors::Activity { "Simulated H100" } else { "Simulated A100" };
    GpuIdentity {
        uuid: Some(format!("GPU-{:016x}-{index}", group_id(&spec.hosts[host]))),
        model: Some(model.into()),
        job: user.map(|process| process.job.clone()),
        process: user.map(|process| process.id),
    }
}

impl Agent {
    pub fn new(model: &Model, host: usize) -> Agent {
        let (spec, name) = (&model.spec, &model.spec.hosts[host]);
        let mut noise = Noise::new(spec.seed, 3 << 40 | host as u64);
        let job = JobRef { id: spec.id.as_str().into(), attempt: spec.attempt };
        let mut summariser = Summariser::default();
        let gpu = |index: usize| {
            let rank = host * spec.gpus_per_host + index;
            let process = Process { job: job.clone(), id: ProcessId::Rank(rank as u32) };
            summariser.identify_gpu(index as u32, gpu_identity(spec, host, index, Some(&process)));
            (process, GpuSensor::new(model, rank))
        };
        let gpus = (0..spec.gpus_per_host).map(gpu).collect();
        let rate = spec.look_alike(|like| match like {
            LookAlike::ClockRate { host: skewed, rate } if skewed == host => Some(rate),
            _ => None,
        });
        let lost_share = spec.look_alike(|like| match like {
            LookAlike::LostCalls { host: only, share } if only.unwrap_or(host) == host => {
                Some(share)
            }
            _ => None,
        });
        let clock =
            Clock { start_s: spec.start_s + noise.between(-3.0, 3.0), rate: rate.unwrap_or(1.0) };
        summariser.cut(clock.start_s);
        let identity = Host {
            name: name.clone(),
            instance_id: (group_id(name) >> 2).to_string(),
            topology: [("switch".into(), format!("{}-{}", spec.id, host / spec.hosts_per_switch))]
                .into(),
            ..Host::default()
        };
        let (lag_s, next_s) = (noise.between(0.0, STAGGER_S), noise.between(0.01, SAMPLE_EVERY_S));
        Agent {
            host,
            identity,
            summariser,
            gpus,
            sensor: HostSensor::new(spec, host),
            noise,
            clock,
            lag_s,
            ticks: 0,
            next_s,
            health_s: 0.0,
            blind_until_s: 0.0,
            lost_share: lost_share.unwrap_or(0.0),
            losses: Noise::new(spec.seed, 4 << 40 | host as u64),
            exit: None,
            exporters: Vec::new(),
        }
    }

    /// The host's processes exit at `time_s`. If the job `leaves`, no others take its GPUs.
    pub fn end_processes_at(&mut self, time_s: f64, leaves: bool) {
        self.exit = Some((time_s, leaves));
    }

    /// The batch that it sends at `to_s`. `steps` has the number and start of the latest steps.
    pub fn run(
        &mut self,
        spec: &Spec,
        timeline: &mut Timeline,
        steps: &[(u64, f64)],
        to_s: f64,
    ) -> Batch {
        let cut_s = (to_s - self.lag_s).max(0.0);
        let faults: Vec<_> = spec.faults.iter().filter(|fault| fault.host == self.host).collect();
        let mut active = Vec::new();
        if self.noise.happens(GAP_CHANCE) {
            self.blind_until_s = self.next_s + self.noise.between(1.0, 10.0);
        }
        while self.next_s <= cut_s {
            if !faults.is_empty() {
                let begun = steps.partition_point(|step| step.1 <= self.next_s);
                let (step, start_s) =
                    steps.get(begun.saturating_sub(1)).copied().unwrap_or((0, 0.0));
                let sizes = faults.iter().map(|&fault| (fault, fault.size_at(start_s, step)));
                active.clear();
                active.extend(sizes.filter(|(_, size)| *size > 0.0));
            }
            self.sample(spec, timeline, &active);
            if self.ticks.is_multiple_of(HEALTH_EVERY) {
                self.sample_health(spec, &active);
            }
            self.exporters.iter_mut().for_each(|it| it.tick(self.next_s, spec.start_s));
            self.ticks += 1;
            self.next_s += SAMPLE_EVERY_S + self.noise.between(-SAMPLE_JITTER_S, SAMPLE_JITTER_S);
        }
        self.take_calls(spec, timeline, cut_s);
        if let Some((_, leaves)) = self.exit.take_if(|(exit_s, _)| *exit_s <= cut_s) {
            self.end_processes(spec, leaves);
        }
        Batch {
            host: self.identity.clone(),
            sent_s: self.clock.read(to_s),
            reports: vec![self.summariser.cut(self.clock.read(cut_s))],
        }
    }

    fn sample(&mut self, spec: &Spec, timeline: &mut Timeline, active: &Active) {
        let times = (self.next_s, self.clock.read(self.next_s));
        let (summariser, sees) = (&mut self.summariser, self.next_s >= self.blind_until_s);
        let ranks = &mut timeline.ranks[self.host * spec.gpus_per_host..];
        for (index, ((_, gpu), rank)) in (0..).zip(self.gpus.iter_mut().zip(ranks)) {
            let sample = gpu.sample(rank, times, active, &mut self.noise);
            self.exporters.iter_mut().for_each(|it| it.gpu(index, times.0, &sample));
            if sees {
                summariser.gpu(index, &sample);
            }
        }
        self.sensor.traffic(&mut timeline.flows[self.host], times, active, |port, sample| {
            self.exporters.iter_mut().for_each(|it| it.port(port, sample));
            if sees {
                summariser.port(port, sample);
            }
        });
    }

    fn sample_health(&mut self, spec: &Spec, active: &Active) {
        let seconds = self.next_s - std::mem::replace(&mut self.health_s, self.next_s);
        let (summariser, since) = (&mut self.summariser, (seconds, self.clock.read(self.next_s)));
        for (index, (_, gpu)) in (0..).zip(&mut self.gpus) {
            let health = gpu.health(spec, since, active);
            self.exporters.iter_mut().for_each(|it| it.gpu_health(index, &health));
            summariser.gpu_health(index, &health);
        }
        let cpu = self.sensor.health(spec, since, active, &mut self.noise, |port, sample| {
            self.exporters.iter_mut().for_each(|it| it.port(port, sample));
            summariser.port(port, sample)
        });
        summariser.cpu(&cpu);
    }

    fn take_calls(&mut self, spec: &Spec, timeline: &mut Timeline, cut_s: f64) {
        let ranks = &mut timeline.ranks[self.host * spec.gpus_per_host..];
        for ((process, _), rank) in self.gpus.iter().zip(ranks) {
            while let Some(call) = rank.finished_call(cut_s, self.clock) {
                if self.lost_share == 0.0 || !self.losses.happens(self.lost_share) {
                    self.summariser.call(process, &call);
                }
            }
        }
    }

    fn end_processes(&mut self, spec: &Spec, leaves: bool) {
        for (index, (process, _)) in self.gpus.iter().enumerate() {
            self.summariser.end_process(process);
            if leaves {
                let unused = gpu_identity(spec, self.host, index, None);
                self.summariser.identify_gpu(index as u32, unused);
            }
        }
    }
}
