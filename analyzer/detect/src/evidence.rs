//! A job's window as reports again, so that its verdict can be reproduced elsewhere.

use crate::memory::JobMemory;
use crate::model::Snapshot;
use crate::result::{JobKey, JobResult};
use crate::window::devices::{cpu, gpu, port};
use crate::window::rank::RankWindow;
use crate::window::series::BUCKET_S;
use crate::window::{JobWindow, MemberWindow};
use crate::{Config, Engine};
use laggard_telemetry::report::{Batch, Gpu, Job, Port, Rank, Report};
use serde::{Deserialize, Serialize};
use std::fmt;

/// One report may hold a rank's whole window, and this many stay within the wire format's size.
const REPORTS_IN_BATCH: usize = 4;
/// Reports with equal ends are taken for repeats, so theirs lie this far apart.
const ENDS_APART_S: f64 = 1e-5;

/// All that a job's verdict rests on.
#[derive(Clone)]
pub struct Evidence {
    /// A tenth of the size of its batches, and far quicker to copy out of the engine.
    pub(crate) window: JobWindow,
    /// What the engine remembers from before the window.
    pub memory: Memory,
}

impl fmt::Debug for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Evidence").field("memory", &self.memory).finish_non_exhaustive()
    }
}

/// The part of [`Evidence`] that is not in the wire format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub job: JobKey,
    pub now_s: f64,
    pub config: Config,
    pub(crate) first_data_s: f64,
    pub(crate) remembered: JobMemory,
}

impl Evidence {
    /// The window, as the wire format has it. Each batch keeps within that format's limits.
    pub fn batches(&self) -> impl Iterator<Item = Batch> {
        let Memory { job, now_s, config, remembered, .. } = &self.memory;
        let snapshot = Snapshot::new(&self.window, config, remembered, *now_s);
        self.window.members.iter().flat_map(move |member| {
            let batch = |reports: &mut [Report]| Batch {
                host: (*member.host).clone(),
                sent_s: *now_s,
                reports: reports.iter_mut().map(std::mem::take).collect(),
            };
            reports(job, &snapshot, member)
                .chunks_mut(REPORTS_IN_BATCH)
                .map(batch)
                .collect::<Vec<_>>()
        })
    }
}

impl Memory {
    /// Judges the job again, from its evidence alone. `None` if that holds no such job or bad settings.
    pub fn verdict(&self, batches: impl IntoIterator<Item = Batch>) -> Option<JobResult> {
        Some(self.judge(batches)?.1)
    }

    /// The same, with the engine from which the job's charts can be drawn.
    #[doc(hidden)]
    pub fn judge(&self, batches: impl IntoIterator<Item = Batch>) -> Option<(Engine, JobResult)> {
        let Memory { job: key, now_s, config, first_data_s, remembered } = self;
        config.check().ok()?;
        let mut engine = Engine::new(config.clone());
        batches.into_iter().try_for_each(|batch| engine.ingest(&batch, *now_s)).ok()?;
        let job = engine.jobs.get_mut(key)?;
        (job.window.first_data_s, job.window.restarted_s) = (*first_data_s, remembered.restarted_s);
        job.memory = remembered.clone();
        let result = engine.evaluate(*now_s).jobs.into_iter().find(|job| job.key == *key)?;
        Some((engine, result))
    }
}

/// The reports of one member, each with an end of its own so that none is taken for a repeat.
fn reports(key: &JobKey, snapshot: &Snapshot, member: &MemberWindow) -> Vec<Report> {
    let last_s = member.reported_s.max(snapshot.now_s - snapshot.config.window_s + 1.0);
    let mut reports: Vec<Report> = Vec::new();
    let mut add = |end_s: f64, job: Job, report: Report| {
        let end_s = end_s.min(last_s) - ENDS_APART_S * (reports.len() + 1) as f64;
        let jobs = vec![Job { id: key.id.clone(), attempt: key.attempt, ..job }];
        reports.push(Report { start_s: end_s, end_s, jobs, ..report });
    };
    for bucket in snapshot.buckets.clone() {
        let mut report = Report::default();
        for (device, values) in
            member.gpus.iter().filter_map(|gpu| Some((gpu, gpu.series.values(bucket)?)))
        {
            let (uuid, model) = (device.uuid.clone(), device.model.to_string());
            let mut message = Gpu { index: device.index, uuid, model, ..Gpu::default() };
            gpu::fill(&mut message, values);
            report.gpus.push(message);
        }
        for (device, values) in
            member.ports.iter().filter_map(|port| Some((port, port.series.values(bucket)?)))
        {
            let mut message = Port { name: device.name.to_string(), ..Port::default() };
            port::fill(&mut message, values);
            report.ports.push(message);
        }
        cpu::fill(&mut report, member.cpu.values(bucket).unwrap_or_default());
        let gpus = report.gpus.iter().map(|gpu| gpu.index).collect();
        let in_bucket = |rank: &RankWindow| {
            let transfers = rank.transfers_in(bucket);
            let hook = rank.hook.as_ref().and_then(|hook| hook.message_in(bucket)).map(Box::new);
            (hook.is_some() || !transfers.is_empty()).then(|| Rank {
                transfers,
                hook,
                ..rank.message()
            })
        };
        let ranks = member.ranks.iter().filter_map(in_bucket).collect();
        add((bucket + 1) as f64 * BUCKET_S, Job { gpus, ranks, ..Job::default() }, report);
    }
    for wave in &member.gpu_wave.parts {
        add(last_s, Job { gpu_wave: Some(wave.clone()), ..Job::default() }, Report::default());
    }
    for wave in &member.port_wave.parts {
        add(last_s, Job::default(), Report { port_wave: Some(wave.clone()), ..Report::default() });
    }
    for rank in &member.ranks {
        let mut add_rank = |end_s, rank: Rank| {
            add(end_s, Job { ranks: vec![rank], ..Job::default() }, Report::default())
        };
        let tracks: Vec<_> =
            rank.tracks.iter().flat_map(|track| track.tracks(rank.reported_s)).collect();
        for tracks in tracks.chunks(laggard_telemetry::wire::MAX_STREAMS) {
            add_rank(rank.reported_s, Rank { tracks: tracks.to_vec(), ..rank.message() });
        }
        for (seen_s, durations) in rank.duration_messages() {
            add_rank(seen_s, Rank { durations, ..rank.message() });
        }
    }
    let ranks = member
        .ranks
        .iter()
        .filter(|rank| member.is_alive(rank))
        .map(|rank| rank.message())
        .collect();
    let jobs = vec![Job { id: key.id.clone(), attempt: key.attempt, ranks, ..Job::default() }];
    reports.push(Report { start_s: last_s, end_s: last_s, jobs, ..Report::default() });
    reports
}
