//! What files show that no agent's report carries, and how that completes the detector's result.
//!
//! Only the detector accuses a host. What is here adds measurements and causes, tells of a hang
//! that is over, and withdraws a verdict that the files cannot bear.

use crate::error::some_of;
use laggard_detect::result::{
    Cause, Document, JobKey, JobResult, LateRank, MissingRank, Signal, StuckCall, Suspect, Verdict,
};
use std::collections::HashSet;

/// With fewer steps than this, a rank that is always last may not stand out from chance.
pub const ENOUGH_STEPS: usize = 20;
/// `healthy` claims that a rank which is late by this share of a step would have been named.
const PLAINLY_LATE: f64 = 0.1;
/// One thing is the cause of a rank's lateness if it makes up this share of it.
const MAIN_PART: f64 = 0.6;

#[derive(Default)]
pub struct Supplement {
    pub profile: Option<Profile>,
    pub dumps: Option<DumpedJob>,
    /// Hosts whose names were made from a path or a rank.
    pub guessed_hosts: HashSet<String>,
    /// Whether Prometheus has said that some of its data is missing.
    pub is_partial: bool,
}

/// What matching the ranks' calls one by one has shown.
pub struct Profile {
    pub late_ranks: Vec<LateRank>,
    /// How many steps a profiler marked, and the median step.
    pub steps: Option<usize>,
    pub step_s: Option<f64>,
    /// Whether the GPUs' own work is seen, so that a call behind which they compute is no wait.
    pub has_kernels: bool,
    /// Whether the calls are sure to be the same ones on all ranks.
    pub is_matched: bool,
    pub lacks_hosts: bool,
    pub lacks_ranks: bool,
}

/// What Flight Recorder dumps say of their job.
pub struct DumpedJob {
    pub hang: Option<DumpedHang>,
    pub host_count: usize,
    pub rank_count: usize,
    pub hosts_without_data: Vec<String>,
    pub first_call_s: f64,
    pub last_call_s: f64,
}

pub struct DumpedHang {
    pub summary: String,
    pub next_step: &'static str,
    pub missing_ranks: Vec<MissingRank>,
    pub stuck_in: Vec<StuckCall>,
    /// False where a running job, dumped in mid-call, could look the same.
    pub is_certain: bool,
}

impl Supplement {
    pub fn complete(&self, document: &mut Document, unnamed_job: &str) {
        // Traces and dumps name no job, so theirs is the only one or the one that has no name.
        let place = match &document.jobs[..] {
            [_] => Some(0),
            jobs => jobs.iter().position(|job| job.key.id == unnamed_job),
        };
        let place = place.or_else(|| {
            document.jobs.push(self.dumps.as_ref()?.job(unnamed_job));
            Some(document.jobs.len() - 1)
        });
        if let Some(job) = place.map(|place| &mut document.jobs[place]) {
            self.profile.iter().for_each(|profile| profile.complete(job));
            self.dumps.iter().for_each(|dumps| dumps.complete(job));
        }
        let is_healthy = |job: &&mut JobResult| job.verdict == Verdict::Healthy;
        for job in document.jobs.iter_mut().filter(is_healthy).filter(|_| self.is_partial) {
            let summary = "Nothing was found, but Prometheus gave only part of its data.";
            withdraw(job, summary.into(), "Ask again once all of its stores answer.");
        }
    }
}

fn withdraw(job: &mut JobResult, summary: String, next_step: &str) {
    (job.verdict, job.summary, job.next_step) = (Verdict::Unknown, summary, next_step.into());
    (job.suspects, job.slowdown) = Default::default();
}

fn milliseconds(seconds: f64) -> String {
    let decimals = usize::from(seconds.abs() < 0.01);
    format!("{:.decimals$} ms", seconds * 1e3)
}

/// What makes up most of a rank's lateness, and that as a clause.
fn main_part(late: &LateRank) -> Option<(Cause, String)> {
    let split = late.split.as_ref()?;
    let parts = [
        (split.kernels_s, Cause::Gpu, "its GPU's kernels run"),
        (Some(split.data_loader_s), Cause::Input, "it waits for its data loader"),
        (split.idle_gpu_s, Cause::Cpu, "its GPU waits for its CPU"),
    ];
    let known =
        parts.into_iter().filter_map(|(seconds, cause, what)| Some((seconds?, cause, what)));
    let (seconds, cause, what) = known.max_by(|a, b| a.0.total_cmp(&b.0))?;
    let clause = format!("{what} {} longer in each step than on its peers", milliseconds(seconds));
    (seconds >= MAIN_PART * late.late_s).then_some((cause, clause))
}

impl Profile {
    fn complete(&self, job: &mut JobResult) {
        job.step_time_s = job.step_time_s.or(self.step_s);
        self.list_late_ranks(job);
        for suspect in &mut job.suspects {
            give_cause(suspect, &job.late_ranks);
        }
        restate_cause(job);

        let worst = job.late_ranks.first();
        let is_plain = worst.zip(job.step_time_s).is_some_and(|(worst, step_s)| {
            worst.late_s >= PLAINLY_LATE * step_s && worst.last_share > 0.5
        });
        let is_short = self.steps.is_some_and(|steps| steps < ENOUGH_STEPS);
        let more_steps = "Profile 20 or more steps on every rank, with schedule(active=30).";
        match job.verdict {
            _ if !self.is_matched => {
                let summary = "The ranks' calls cannot be matched with one another's.";
                withdraw(job, summary.into(), "Profile the same steps on every rank, and fewer.");
            }
            Verdict::Widespread if self.lacks_hosts && worst.is_some() => {
                let summary = self.together(job);
                withdraw(
                    job,
                    summary,
                    "Find the hosts of those ranks. If that is one host, test it.",
                );
            }
            Verdict::Healthy if self.lacks_ranks => {
                let summary = "No rank that is recorded holds the job up, but not every rank is.";
                withdraw(job, summary.into(), "Give the files of every rank.");
            }
            Verdict::Workload if is_plain && is_spared_for_logging(job) => {
                let summary = format!(
                    "{} That is a slow GPU, or work that only rank 0 does.",
                    who_waits(job)
                );
                withdraw(job, summary, "Give rank 0 another GPU, and see whether the delay moves.");
            }
            Verdict::Healthy if is_plain => withdraw(job, self.measured(job), more_steps),
            Verdict::Unknown if is_short && job.gpu_count > 1 => {
                withdraw(job, self.measured(job), more_steps)
            }
            _ => {}
        }
    }

    /// Without kernels, a call that overlaps compute passes for waiting. The detector allows for
    /// that, so its sizes stand once it has seen enough steps.
    fn list_late_ranks(&self, job: &mut JobResult) {
        let is_short = self.steps.is_some_and(|steps| steps < ENOUGH_STEPS);
        if self.has_kernels || is_short || job.late_ranks.is_empty() {
            return job.late_ranks.clone_from(&self.late_ranks);
        }
        for late in &mut job.late_ranks {
            if let Some(own) = self.late_ranks.iter().find(|own| own.rank == late.rank) {
                (late.waited_in, late.split) = (own.waited_in.clone(), own.split);
            }
        }
    }

    fn measured(&self, job: &JobResult) -> String {
        let steps = match self.steps {
            Some(1) => "One step is".into(),
            Some(steps) => format!("{steps} steps are"),
            None => "The steps are".into(),
        };
        let claim = if job.late_ranks.is_empty() { "be sure of that" } else { "accuse its host" };
        format!("{} {steps} too few to {claim}.", who_waits(job))
    }

    fn together(&self, job: &JobResult) -> String {
        let worst_s = job.late_ranks.first().map_or(0.0, |worst| worst.late_s);
        let alike = job.late_ranks.iter().filter(|late| late.late_s > worst_s / 2.0);
        let mut ranks: Vec<_> = alike.filter_map(|late| late.rank).collect();
        ranks.sort_unstable();
        let ranks = match ranks[..] {
            [first, .., last] if (last - first) as usize + 1 == ranks.len() => {
                format!("{first} to {last}")
            }
            _ => some_of(ranks),
        };
        format!(
            "Ranks {ranks} are late together, by up to {} a step. The files name no hosts, so that \
             may be one slow machine or several.",
            milliseconds(worst_s)
        )
    }
}

fn who_waits(job: &JobResult) -> String {
    let Some(worst) = job.late_ranks.first() else {
        return "No rank keeps the others waiting.".into();
    };
    let why = main_part(worst).map_or(String::new(), |(_, clause)| format!(": {clause}"));
    let (late, rank) = (milliseconds(worst.late_s), worst.rank.unwrap_or_default());
    format!("The others wait {late} a step for rank {rank}{why}.")
}

/// Whether the detector has put rank 0's lateness down to logging, where its kernels run longer.
fn is_spared_for_logging(job: &JobResult) -> bool {
    job.late_ranks.first().is_some_and(|worst| {
        job.why(&worst.host).rule == "first_rank_logs"
            && matches!(main_part(worst), Some((Cause::Gpu, _)))
    })
}

/// What the trace of a suspect's latest rank shows, unless a counter has shown a cause.
fn traced_cause(suspect: &Suspect, late_ranks: &[LateRank]) -> Option<(u32, Cause, String)> {
    let late = late_ranks.iter().find(|late| late.host == suspect.host)?;
    let (cause, clause) = main_part(late).filter(|_| !suspect.physical_evidence)?;
    Some((late.rank?, cause, clause))
}

fn give_cause(suspect: &mut Suspect, late_ranks: &[LateRank]) {
    if let Some((rank, cause, clause)) = traced_cause(suspect, late_ranks) {
        suspect.cause = cause;
        suspect.evidence.push(format!("The trace of rank {rank} shows that {clause}."));
    }
}

/// From the calls alone, any lateness within a step looks like compute.
fn restate_cause(job: &mut JobResult) {
    let Some(worst) = job.suspects.first() else { return };
    let Some((rank, cause, clause)) = traced_cause(worst, &job.late_ranks) else { return };
    job.next_step = match cause {
        Cause::Input => "Look at that rank's data loader, its storage and the host's CPUs. The GPU is not slow, so report no host.",
        Cause::Cpu => "Look for other processes on that host's CPUs, and for work that only that rank does. If there is neither, test a migration.",
        _ => return,
    }
    .into();
    let by = job.slowdown.map_or(String::new(), |cost| format!(" by {:.0}%", 100.0 * cost));
    job.summary = format!("Rank {rank} on {} slows the job{by}: {clause}.", worst.host);
}

impl DumpedJob {
    /// For dumps that give the detector nothing.
    fn job(&self, id: &str) -> JobResult {
        JobResult {
            key: JobKey { cluster: "default".into(), id: id.into(), attempt: 0 },
            summary: "The dumps show no hang, and have no durations to show a straggler.".into(),
            next_step: "Run the job with TORCH_NCCL_ENABLE_TIMING=1, or profile it.".into(),
            signals: vec![Signal::Timings],
            since_s: self.last_call_s,
            first_data_s: self.first_call_s,
            last_data_s: self.last_call_s,
            host_count: self.host_count,
            gpu_count: self.rank_count,
            ..JobResult::default()
        }
    }

    fn complete(&self, job: &mut JobResult) {
        job.hosts_without_data.extend(self.hosts_without_data.iter().cloned());
        job.hosts_without_data.sort_unstable();
        job.hosts_without_data.dedup();
        let Some(hang) = &self.hang else { return };
        // Most moments of a running job find the others waiting for its straggler.
        let is_suspect =
            |it: &MissingRank| job.suspects.iter().any(|suspect| suspect.host == it.host);
        if !hang.is_certain && !job.suspects.is_empty() && hang.missing_ranks.iter().all(is_suspect)
        {
            job.warnings.push(format!("If the job timed out, it did so here: {}", hang.summary));
            return;
        }
        withdraw(job, hang.summary.clone(), hang.next_step);
        (job.verdict, job.since_s) = (Verdict::Hung, self.last_call_s);
        (job.missing_ranks, job.stuck_in) = (hang.missing_ranks.clone(), hang.stuck_in.clone());
        if !hang.is_certain {
            let doubt = "Dumps do not say how long ranks had waited. These are taken to follow a \
                         time-out: a running job that is dumped in mid-call can look the same.";
            job.warnings.push(doubt.into());
        }
    }
}
