//! The hang that Flight Recorder dumps show, as a verdict.

use super::withdraw;
use laggard_detect::result::{JobKey, JobResult, MissingRank, Signal, StuckCall, Verdict};

/// What Flight Recorder dumps say of their job.
pub struct DumpedJob {
    pub hang: Option<DumpedHang>,
    /// False where some ranks have completed calls that others had yet to make.
    pub is_of_one_moment: bool,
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

impl DumpedJob {
    /// For dumps that give the detector nothing.
    pub(super) fn job(&self, id: &str) -> JobResult {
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

    pub(super) fn complete(&self, job: &mut JobResult) {
        job.hosts_without_data.extend(self.hosts_without_data.iter().cloned());
        job.hosts_without_data.sort_unstable();
        job.hosts_without_data.dedup();
        if !self.is_of_one_moment && job.suspects.is_empty() {
            let summary = "The dumps are not of one moment, so they cannot show a hang.";
            withdraw(job, summary.into(), "If the job hung, look at the ranks in the warning.");
        }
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
