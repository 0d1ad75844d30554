//! What files show that no agent's report carries, and how that completes the detector's result.
//!
//! Only the detector accuses a host. What is here adds measurements and causes, tells of a hang
//! that is over, and withdraws a verdict that the files cannot bear.

mod causes;
mod dumps;
mod profile;

pub use dumps::{DumpedHang, DumpedJob};
pub use profile::{ENOUGH_STEPS, Profile, UnevenKernel};

use laggard_detect::result::{Document, JobResult, Verdict};
use std::collections::HashSet;

#[derive(Default)]
pub struct Supplement {
    pub profile: Option<Profile>,
    pub dumps: Option<DumpedJob>,
    /// Hosts whose names were made from a path or a rank.
    pub guessed_hosts: HashSet<String>,
    /// Whether some of Prometheus's data is known to be missing.
    pub is_partial: bool,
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
            let summary = "Nothing was found, but part of the data is missing.";
            withdraw(job, summary.into(), "Mend what the warnings tell of, and ask again.");
        }
    }
}

fn withdraw(job: &mut JobResult, summary: String, next_step: &str) {
    (job.verdict, job.summary, job.next_step) = (Verdict::Unknown, summary, next_step.into());
    (job.suspects, job.slowdown) = Default::default();
}
