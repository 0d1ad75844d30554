//! A running job: its steps, and an agent on each of its hosts.

use crate::noise::Noise;
use crate::sensors::{GpuSensor, HostSensor, PORT_NAMES};
use crate::step::Model;
use crate::timeline::Timeline;
use crate::{Sensors, Spec};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
use laggard_telemetry::sample::{GpuIdentity, JobRef, Process, ProcessId, group_id};
use std::collections::VecDeque;

const SAMPLE_EVERY_S: f64 = 0.11;
const HEALTH_EVERY: u64 = 20;
/// Agents cut their reports at different moments, up to this far apart.
const STAGGER_S: f64 = 4.0;

struct Agent {
    identity: Host,
    summariser: Summariser,
    gpus: Vec<(Process, GpuSensor)>,
    sensor: HostSensor,
    noise: Noise,
    /// Its clock, less the job's time.
    clock_s: f64,
    lag_s: f64,
    ticks: u64,
    next_s: f64,
    health_s: f64,
    /// The end of a gap in its sampling.
    blind_until_s: f64,
}

pub struct Job {
    model: Model,
    timeline: Timeline,
    agents: Vec<Agent>,
    /// The number and start of each step that an agent may still be reading.
    steps: VecDeque<(u64, f64)>,
}

impl Job {
    pub fn new(spec: Spec) -> Job {
        let timeline = Timeline::new(spec.hosts.len(), spec.ranks(), true, spec.timings);
        let model = Model::new(spec);
        let agents = (0..model.spec.hosts.len()).map(|host| Agent::new(&model, host)).collect();
        Job { model, timeline, agents, steps: VecDeque::new() }
    }

    pub fn spec(&self) -> &Spec {
        &self.model.spec
    }

    /// Runs until `to_s`, on the clock of [`Spec::start_s`], and gives the batch that each host
    /// sends then. Call it about every 5 s of that clock.
    pub fn advance(&mut self, to_s: f64) -> Vec<Batch> {
        let mut batches = Vec::with_capacity(self.agents.len());
        self.advance_through(&[to_s], |_, _, batch| batches.push(batch));
        batches
    }

    /// The same for several times in order, host by host, which keeps a large job in the cache.
    /// `take` gets each batch with its host and its time.
    pub fn advance_through(&mut self, times_s: &[f64], mut take: impl FnMut(usize, f64, Batch)) {
        let start_s = self.model.spec.start_s;
        let Some(to_s) = times_s.last().map(|time_s| time_s - start_s) else { return };
        loop {
            let reached_s =
                self.timeline.ranks.iter().map(|rank| rank.now_s).fold(f64::INFINITY, f64::min);
            if reached_s > to_s {
                break;
            }
            let number = self.steps.back().map_or(0, |(number, _)| number + 1);
            self.steps.push_back((number, reached_s));
            self.model.play(&mut self.timeline, number, reached_s);
        }
        let steps = &*self.steps.make_contiguous();
        for (host, agent) in self.agents.iter_mut().enumerate() {
            for &time_s in times_s {
                let (spec, timeline) = (&self.model.spec, &mut self.timeline);
                take(host, time_s, agent.run(spec, host, timeline, steps, time_s - start_s));
            }
        }
        while self.steps.get(1).is_some_and(|(_, start_s)| *start_s < to_s - STAGGER_S) {
            self.steps.pop_front();
        }
    }
}

impl Agent {
    fn new(model: &Model, host: usize) -> Agent {
        let (spec, name) = (&model.spec, &model.spec.hosts[host]);
        let mut noise = Noise::new(spec.seed, 3 << 40 | host as u64);
        let job = JobRef { id: spec.id.as_str().into(), attempt: spec.attempt };
        let mut summariser = Summariser::default();
        let mut gpu = |index: usize| {
            let rank = host * spec.gpus_per_host + index;
            let process = Process { job: job.clone(), id: ProcessId::Rank(rank as u32) };
            let identity = GpuIdentity {
                uuid: Some(format!("GPU-{:016x}-{index}", group_id(name))),
                model: Some(
                    if spec.sensors == Sensors::Activity {
                        "Simulated H100"
                    } else {
                        "Simulated A100"
                    }
                    .into(),
                ),
                job: Some(job.clone()),
                process: Some(process.id),
            };
            summariser.identify_gpu(index as u32, identity);
            (process, GpuSensor::new(model, rank))
        };
        let gpus = (0..spec.gpus_per_host).map(&mut gpu).collect();
        let clock_s = spec.start_s + noise.between(-3.0, 3.0);
        summariser.cut(clock_s);
        let identity = Host {
            name: name.clone(),
            instance_id: (group_id(name) >> 2).to_string(),
            topology: [("switch".into(), format!("{}-{}", spec.id, host / spec.hosts_per_switch))]
                .into(),
            ..Host::default()
        };
        let (lag_s, next_s) = (noise.between(0.0, STAGGER_S), noise.between(0.01, SAMPLE_EVERY_S));
        let sensor = HostSensor::new(spec, host);
        Agent {
            identity,
            summariser,
            gpus,
            sensor,
            noise,
            clock_s,
            lag_s,
            ticks: 0,
            next_s,
            health_s: 0.0,
            blind_until_s: 0.0,
        }
    }

    fn run(
        &mut self,
        spec: &Spec,
        host: usize,
        timeline: &mut Timeline,
        steps: &[(u64, f64)],
        to_s: f64,
    ) -> Batch {
        let (cut_s, first_rank) = ((to_s - self.lag_s).max(0.0), host * spec.gpus_per_host);
        let faults: Vec<_> = spec.faults.iter().filter(|fault| fault.host == host).collect();
        let mut active = Vec::new();
        timeline.flows[host].sort_by(|a, b| b.start_s.total_cmp(&a.start_s));
        if self.noise.unit() < 0.003 {
            self.blind_until_s = self.next_s + self.noise.between(1.0, 10.0);
        }
        while self.next_s <= cut_s {
            let times = (self.next_s, self.next_s + self.clock_s);
            if !faults.is_empty() {
                let (step, start_s) =
                    steps[steps.partition_point(|step| step.1 <= times.0).saturating_sub(1)];
                active.clear();
                active.extend(
                    faults
                        .iter()
                        .map(|&fault| (fault, fault.size_at(start_s, step)))
                        .filter(|(_, size)| *size > 0.0),
                );
            }
            let (summariser, sees) = (&mut self.summariser, times.0 >= self.blind_until_s);
            for (index, (_, gpu)) in self.gpus.iter_mut().enumerate() {
                let sample = gpu.sample(
                    &mut timeline.ranks[first_rank + index],
                    times,
                    &active,
                    &mut self.noise,
                );
                if sees {
                    summariser.gpu(index as u32, &sample);
                }
            }
            self.sensor.traffic(&mut timeline.flows[host], times, &active, |port, sample| {
                if sees {
                    summariser.port(PORT_NAMES[port], sample);
                }
            });
            if self.ticks.is_multiple_of(HEALTH_EVERY) {
                let since = (times.0 - std::mem::replace(&mut self.health_s, times.0), times.1);
                (0..).zip(&mut self.gpus).for_each(|(index, (_, gpu))| {
                    summariser.gpu_health(index, &gpu.health(spec, since, &active))
                });
                let cpu =
                    self.sensor.health(spec, since, &active, &mut self.noise, |port, sample| {
                        summariser.port(PORT_NAMES[port], sample)
                    });
                summariser.cpu(&cpu);
            }
            self.ticks += 1;
            self.next_s += SAMPLE_EVERY_S + self.noise.between(-0.008, 0.008);
        }
        for (rank, (process, _)) in (first_rank..).zip(&self.gpus) {
            while let Some(call) = timeline.ranks[rank].finished_call(cut_s, self.clock_s) {
                self.summariser.call(process, &call);
            }
        }
        Batch {
            host: self.identity.clone(),
            sent_s: to_s + self.clock_s,
            reports: vec![self.summariser.cut(cut_s + self.clock_s)],
        }
    }
}
