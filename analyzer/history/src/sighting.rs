//! What the history takes from one evaluation of one job.

use crate::loss::gpus_lost;
use crate::rerun::Pace;
use laggard_detect::result::{JobResult, Verdict};
use std::collections::BTreeSet;

/// The most hosts that are listed with a verdict.
const MAX_NAMED: usize = 64;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sighting {
    /// The start and the end of the job's data. Time in which nothing was heard is not counted.
    pub first_data_s: f64,
    pub time_s: f64,
    pub verdict: Verdict,
    /// When what the verdict names began, which is before it was given.
    pub began_s: f64,
    pub summary: String,
    pub slowdown: Option<f64>,
    pub gpus_lost: f64,
    pub step_s: Option<f64>,
    pub host_count: usize,
    pub gpu_count: usize,
    /// The suspects, or the hosts that a hung job waits for, in order of name.
    pub named: Vec<String>,
    /// Each suspect's share of the loss.
    pub shares: Vec<(String, f64)>,
    /// Not every sighting needs one.
    pub pace: Option<Pace>,
}

impl Sighting {
    pub fn of(job: &JobResult, began_s: f64) -> Sighting {
        let suspects = job.suspects.iter().map(|it| &it.host);
        let named =
            BTreeSet::from_iter(suspects.chain(job.missing_ranks.iter().map(|it| &it.host)));
        let costs =
            job.suspects.iter().map(|it| (&it.host, it.job_slowdown.unwrap_or(0.0).max(0.0)));
        let total: f64 = costs.clone().map(|(_, cost)| cost).sum();
        let shares = costs.filter(|(_, cost)| *cost > 0.0 && job.verdict == Verdict::Straggler);
        Sighting {
            first_data_s: job.first_data_s,
            time_s: job.last_data_s,
            verdict: job.verdict,
            began_s,
            summary: job.summary.clone(),
            slowdown: job.slowdown,
            gpus_lost: gpus_lost(job),
            step_s: job.step_time_s,
            host_count: job.host_count,
            gpu_count: job.gpu_count,
            named: named.into_iter().take(MAX_NAMED).cloned().collect(),
            shares: shares.map(|(host, cost)| (host.clone(), cost / total)).collect(),
            pace: None,
        }
    }

    /// Whether both have one verdict, about the same hosts.
    pub fn agrees_with(&self, other: &Sighting) -> bool {
        (self.verdict, &self.named) == (other.verdict, &other.named)
    }
}
