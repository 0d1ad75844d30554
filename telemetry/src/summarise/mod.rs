//! Turns one host's samples into reports of bounded size.

mod counter;
mod cycle;
mod durations;
mod gpu;
mod marker;
mod numbering;
mod partners;
mod port;
mod rank;
mod rows;
mod step;
mod stream;
mod untimed;
mod wave;

use crate::lines::Note;
use crate::report::{Job, Report, Untimed};
use crate::sample::{
    Call, CpuSample, GpuHealth, GpuIdentity, GpuSample, JobRef, PortSample, Process, Throttling,
    group_id,
};
use crate::wire::{MAX_GPUS, MAX_NAME_BYTES, MAX_PORTS, MAX_PROCESSES};
use counter::Rate;
use gpu::GpuState;
use port::PortState;
use rank::RankState;
use std::collections::{BTreeMap, BTreeSet};

/// The most groups on a host whose names are kept. Further ones are known by their ids alone.
const MAX_GROUP_NAMES: usize = 4096;
/// The most Python stacks in a report: one for each GPU of a large host.
const MAX_STACKS: usize = 16;

/// Takes one host's samples, and gives a [`Report`] of them each time it is [cut](Self::cut).
///
/// Each GPU's and port's samples come in order of time. A process's calls may come in any order
/// between two cuts, and should come soon after they finish. Whatever is over a limit of
/// [`crate::wire`], or cannot be true, is dropped and counted.
#[derive(Default)]
pub struct Summariser {
    last_cut_s: Option<f64>,
    host_job: Option<JobRef>,
    ranks: Vec<(Process, RankState)>,
    /// Where the last call's process is in `ranks`: calls come in runs.
    latest_rank: usize,
    group_names: BTreeMap<u64, Box<str>>,
    gpus: Vec<Option<GpuState>>,
    ports: Vec<PortState>,
    latest_port: usize,
    steal: Rate,
    pressure: Rate,
    dropped: u64,
}

impl Summariser {
    /// Names the job that the whole host belongs to, whether or not any process of it is seen.
    pub fn set_host_job(&mut self, job: Option<JobRef>) {
        self.host_job = job;
    }

    /// Takes a call. Its process counts as alive until [`Self::end_process`].
    pub fn call(&mut self, process: &Process, call: &Call) {
        self.take_call(process, call, None);
    }

    /// The same, from a source that knows which training step the call belongs to.
    pub fn call_in_step(&mut self, process: &Process, call: &Call, step: u64) {
        self.take_call(process, call, Some(step));
    }

    /// Keeps the name behind a [`group_id`], so that a hung job can be said to wait in it.
    pub fn name_group(&mut self, name: &str) {
        if name.len() <= MAX_NAME_BYTES && self.group_names.len() < MAX_GROUP_NAMES {
            self.group_names.entry(group_id(name)).or_insert_with(|| name.into());
        }
    }

    /// Says that a process has made a call whose time is not known. While such calls keep coming,
    /// none of its timings is reported, since the missing time would pass for compute.
    pub fn untimed_call(&mut self, process: &Process, why: Untimed, now_s: f64) {
        self.with_rank(process, |rank| rank.lose_time(why, now_s));
    }

    /// Takes a note from the PyTorch hook, which sends one before any call.
    pub fn note(&mut self, process: &Process, note: &Note, now_s: f64) {
        if note.untimed == Untimed::No {
            self.with_rank(process, |rank| rank.note(&note.hook, now_s));
        } else {
            self.untimed_call(process, note.untimed, now_s);
        }
    }

    /// Says that a process's later times do not follow on from its earlier ones.
    pub fn clock_stepped(&mut self, process: &Process, now_s: f64) {
        self.with_rank(process, |rank| rank.break_off(now_s));
    }

    fn take_call(&mut self, process: &Process, call: &Call, step: Option<u64>) {
        self.with_rank(process, |rank| rank.push(call, step));
    }

    fn with_rank(&mut self, process: &Process, take: impl FnOnce(&mut RankState) -> bool) {
        if self
            .ranks
            .get(self.latest_rank)
            .is_none_or(|(known, _)| known.id != process.id || known.job != process.job)
        {
            match self.ranks.iter().position(|(known, _)| known == process) {
                Some(index) => self.latest_rank = index,
                None if self.ranks.len() < MAX_PROCESSES
                    && process.job.id.len() <= MAX_NAME_BYTES =>
                {
                    self.latest_rank = self.ranks.len();
                    self.ranks.push((process.clone(), RankState::default()));
                }
                None => return self.dropped += 1,
            }
        }
        self.dropped += u64::from(!take(&mut self.ranks[self.latest_rank].1));
    }

    /// Forgets a process that has exited, once the next report has carried its last calls.
    pub fn end_process(&mut self, process: &Process) {
        if let Some((_, rank)) = self.ranks.iter_mut().find(|(known, _)| known == process) {
            rank.ended = true;
        }
    }

    /// Says which GPU is at `index`. Another UUID than before starts that index afresh.
    pub fn identify_gpu(&mut self, index: u32, identity: GpuIdentity) {
        let names = [
            identity.uuid.as_deref(),
            identity.model.as_deref(),
            identity.job.as_ref().map(|job| &*job.id),
        ];
        let fits = names.into_iter().flatten().all(|name| name.len() <= MAX_NAME_BYTES);
        self.with_gpu(index, |gpu| fits && gpu.identify(identity));
    }

    /// Takes a GPU's fast readings.
    #[inline]
    pub fn gpu(&mut self, index: u32, sample: &GpuSample) {
        self.gpu_with_throttling(index, sample, sample.throttle_reasons.map(Throttling::from_nvml));
    }

    /// The same, with `throttling` in place of the sample's `throttle_reasons`.
    #[inline]
    pub fn gpu_with_throttling(
        &mut self,
        index: u32,
        sample: &GpuSample,
        throttling: Option<Throttling>,
    ) {
        self.with_gpu(index, |gpu| gpu.sample(sample, throttling));
    }

    /// Takes a GPU's slow readings.
    pub fn gpu_health(&mut self, index: u32, health: &GpuHealth) {
        self.with_gpu(index, |gpu| gpu.health(health));
    }

    /// Takes an XID error.
    pub fn xid(&mut self, index: u32, xid: u32) {
        self.with_gpu(index, |gpu| gpu.xid(xid));
    }

    /// Takes a port's readings. A port that has none for a minute is forgotten.
    #[inline]
    pub fn port(&mut self, name: &str, sample: &PortSample) {
        let next = (self.latest_port + 1).min(self.ports.len());
        let mut likeliest_first =
            [self.latest_port].into_iter().chain(next..self.ports.len()).chain(0..next);
        match likeliest_first
            .find(|&index| self.ports.get(index).is_some_and(|port| port.name == name))
        {
            Some(index) => self.latest_port = index,
            None if self.ports.len() < MAX_PORTS && name.len() <= MAX_NAME_BYTES => {
                self.latest_port = self.ports.len();
                self.ports.push(PortState::new(name));
            }
            None => return self.dropped += 1,
        }
        self.dropped += u64::from(!self.ports[self.latest_port].sample(sample));
    }

    /// Takes a cumulative reading of `port_xmit_wait`, of a port that [`Self::port`] has been given.
    pub fn port_transmit_wait(&mut self, name: &str, time_s: f64, ticks: u64) {
        match self.ports.iter_mut().find(|port| port.name == name) {
            Some(port) => _ = port.transmit_wait.push_count(time_s, Some(ticks)),
            None => self.dropped += 1,
        }
    }

    /// Takes the processors' readings.
    pub fn cpu(&mut self, sample: &CpuSample) {
        self.steal.push(sample.time_s, sample.steal_s);
        self.pressure.push(sample.time_s, sample.pressure_s);
    }

    /// How many samples have been dropped, wholly or in part.
    pub fn dropped(&self) -> u64 {
        self.dropped
    }

    /// Reports what has come since the last cut. Call it every 2 to 10 seconds.
    pub fn cut(&mut self, now_s: f64) -> Report {
        let mut jobs: BTreeMap<JobRef, Job> =
            self.host_job.iter().map(|job| (job.clone(), Job::default())).collect();
        for (process, rank) in &mut self.ranks {
            let uses = |gpu: &GpuState| {
                gpu.identity.process == Some(process.id)
                    && gpu.identity.job.as_ref() == Some(&process.job)
            };
            let gpu = self.gpus.iter().position(|gpu| gpu.as_ref().is_some_and(uses));
            let mut summary = rank.cut(process.id, gpu.map(|index| index as u32), now_s);
            let open = summary.stuck_in.or(summary.hook.as_ref().and_then(|hook| hook.open_call));
            if let Some(name) = open.and_then(|call| self.group_names.get(&call.group)) {
                summary.stuck_in_group = name.to_string();
            }
            jobs.entry(process.job.clone()).or_default().ranks.push(summary);
        }
        self.ranks.retain(|(_, rank)| !rank.ended);
        let ranks = jobs.values_mut().flat_map(|job| &mut job.ranks);
        let hooks = ranks.filter_map(|rank| rank.hook.as_mut()).filter(|it| !it.stack.is_empty());
        let mut with_stacks: Vec<_> = hooks.collect();
        // The ranks that wait in no call are those that a hang waits for.
        with_stacks.sort_by_key(|hook| hook.open_call.is_some());
        with_stacks.into_iter().skip(MAX_STACKS).for_each(|hook| hook.stack.clear());
        if self.group_names.len() >= MAX_GROUP_NAMES / 2 {
            let in_use: BTreeSet<u64> =
                self.ranks.iter().flat_map(|(_, rank)| rank.groups()).collect();
            self.group_names.retain(|group, _| in_use.contains(group));
        }

        let mut gpus = Vec::new();
        for (index, gpu) in (0..).zip(&mut self.gpus) {
            let Some(gpu) = gpu else { continue };
            let Some(summary) = gpu.cut(index) else {
                if let Some(job) =
                    gpu.identity.job.as_ref().filter(|_| gpu.is_between_samples(now_s))
                {
                    jobs.entry(job.clone()).or_default();
                }
                continue;
            };
            gpus.push(summary);
            let owner = gpu.identity.job.as_ref().or(self.host_job.as_ref());
            if let Some(job) = owner.map(|job| jobs.entry(job.clone()).or_default()) {
                job.gpus.push(index);
                if job.gpu_wave.is_none() {
                    job.gpu_wave = gpu.wave();
                }
            }
            gpu.clear_wave();
        }

        let (ports, port_wave) = port::cut(&mut self.ports, now_s);
        let named = |(job, share): (JobRef, Job)| Job {
            id: job.id.to_string(),
            attempt: job.attempt,
            ..share
        };
        Report {
            start_s: self.last_cut_s.replace(now_s).unwrap_or(now_s).min(now_s),
            end_s: now_s,
            jobs: jobs.into_iter().map(named).take(MAX_PROCESSES).collect(),
            gpus,
            ports,
            cpu_steal: self.steal.take(),
            cpu_pressure: self.pressure.take(),
            port_wave,
        }
    }

    fn with_gpu(&mut self, index: u32, take: impl FnOnce(&mut GpuState) -> bool) {
        let index = index as usize;
        if (self.gpus.len()..MAX_GPUS).contains(&index) {
            self.gpus.resize_with(index + 1, || None);
        }
        let taken = self.gpus.get_mut(index).is_some_and(|gpu| take(gpu.get_or_insert_default()));
        self.dropped += u64::from(!taken);
    }
}
