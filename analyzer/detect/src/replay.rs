//! Folds a series of evaluations into the one document that describes a recording.

use crate::result::{Document, JobKey, JobResult, Verdict};
use std::collections::BTreeMap;

/// Keeps every host that was suspected at any moment, as last seen.
#[derive(Default)]
pub struct Replay {
    jobs: BTreeMap<JobKey, JobResult>,
}

impl Replay {
    /// Takes the next evaluation.
    pub fn record(&mut self, document: Document) {
        for mut job in document.jobs {
            match self.jobs.remove(&job.key) {
                // Other jobs' data outlasted this one's, which says nothing new about it.
                Some(earlier) if job.last_data_s <= earlier.last_data_s => job = earlier,
                Some(earlier) if earlier.verdict == Verdict::Straggler => {
                    keep_suspects(&mut job, earlier)
                }
                _ => {}
            }
            self.jobs.insert(job.key.clone(), job);
        }
    }

    /// Each job as last judged, or as a straggler if it ever was one.
    pub fn finish(self) -> Document {
        Document { jobs: self.jobs.into_values().collect() }
    }
}

fn keep_suspects(job: &mut JobResult, earlier: JobResult) {
    if job.verdict != Verdict::Straggler {
        job.verdict = Verdict::Straggler;
        (job.summary, job.next_step) = (earlier.summary, earlier.next_step);
        (job.slowdown, job.since_s) = (earlier.slowdown, earlier.since_s);
    }
    for suspect in earlier.suspects {
        match job.suspects.iter_mut().find(|now| now.host == suspect.host) {
            Some(now) => {
                // It may have been cleared and named again since. Both times are of its first spell.
                now.flagged_after_s = suspect.flagged_after_s;
                now.onset_after_s = suspect.onset_after_s;
            }
            None => job.suspects.push(suspect),
        }
    }
}
