//! Holds every job's window, and judges them.

use crate::Config;
use crate::result::{Document, JobKey, JobResult};
use crate::view::{Comparison, HeatMap, HostInfo, Member, Step};
use laggard_telemetry::report::Batch;
use serde::{Deserialize, Serialize};

/// Why part of a batch was not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the analyzer already follows detect.max_hosts hosts")]
    TooManyHosts,
    #[error("the analyzer already follows detect.max_jobs jobs")]
    TooManyJobs,
    #[error("the analyzer already follows detect.max_ranks processes")]
    TooManyRanks,
}

/// All that a job's verdict rests on.
#[derive(Clone, Debug, PartialEq)]
pub struct Evidence {
    /// The window, as the wire format has it. Each batch keeps within that format's limits.
    pub batches: Vec<Batch>,
    /// What the engine remembers from before the window.
    pub memory: Memory,
}

/// The part of [`Evidence`] that is not in the wire format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub job: JobKey,
    pub now_s: f64,
    pub config: Config,
}

impl Evidence {
    /// Judges the job again, from the evidence alone.
    pub fn verdict(&self) -> Option<JobResult> {
        None
    }
}

/// The detector.
pub struct Engine {
    config: Config,
}

impl Engine {
    /// `config` must have passed [`Config::check`].
    pub fn new(config: Config) -> Self {
        Engine { config }
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Takes a checked batch that arrived at `now_s`. Repeated, late and reordered ones are harmless.
    pub fn ingest(&mut self, _batch: &Batch, _now_s: f64) -> Result<(), Refusal> {
        Ok(())
    }

    /// Drops what has left the window and judges every job that is running, in order of key.
    pub fn evaluate(&mut self, _now_s: f64) -> Document {
        Document::default()
    }

    /// Every host heard from within the window.
    pub fn hosts(&self) -> impl Iterator<Item = &HostInfo> {
        [].iter()
    }

    pub fn host(&self, _cluster: &str, _name: &str) -> Option<&HostInfo> {
        None
    }

    /// A job's hosts. This and the views below answer for a window's length after the job ends.
    pub fn members(&self, _job: &JobKey) -> Vec<Member> {
        Vec::new()
    }

    /// A job's step times over the window, oldest first, as of the last evaluation.
    pub fn steps(&self, _job: &JobKey) -> &[Step] {
        &[]
    }

    pub fn heat_map(&self, _job: &JobKey, _columns: usize) -> Option<HeatMap> {
        None
    }

    /// One host beside its peers, signal by signal.
    pub fn compare(&self, _job: &JobKey, _host: &str, _columns: usize) -> Vec<Comparison> {
        Vec::new()
    }

    /// What the last evaluation of a job rested on.
    pub fn evidence(&self, _job: &JobKey) -> Option<Evidence> {
        None
    }
}
