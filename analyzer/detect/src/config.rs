//! The detector's settings.

use serde::{Deserialize, Serialize};

/// The `[detect]` table of the configuration file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// How much of the past is judged, in seconds.
    pub window_s: f64,
    /// Seconds between evaluations.
    pub interval_s: f64,
    /// A host is without data after this many seconds of silence.
    pub stale_after_s: f64,
    /// How much longer than its peers a suspect must compute. Healthy GPUs differ by up to 3%.
    pub min_excess: f64,
    /// How much a suspect must slow its job.
    pub min_job_slowdown: f64,
    /// The accepted chance that noise alone looks like a straggler, for one job and evaluation.
    pub significance: f64,
    /// A host must be late for this many seconds before it is named.
    pub min_evidence_s: f64,
    /// A suspect must be like its peers for this many seconds before it is cleared.
    pub recovery_s: f64,
    /// More slow hosts than this, and than `widespread_share`, are one shared problem.
    pub widespread_hosts: usize,
    /// See `widespread_hosts`.
    pub widespread_share: f64,
    /// The share of the step that makes a `workload`, `network` or `widespread` verdict.
    pub min_job_loss: f64,
    /// The least time without progress that is a hang. Checkpoints of 108 s have been seen.
    pub hang_after_s: f64,
    /// The most hosts that are followed.
    pub max_hosts: usize,
    /// The most attempts of jobs that are followed.
    pub max_jobs: usize,
    /// The most processes that are followed, over all jobs.
    pub max_ranks: usize,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            window_s: 600.0,
            interval_s: 10.0,
            stale_after_s: 30.0,
            min_excess: 0.04,
            min_job_slowdown: 0.03,
            significance: 1e-7,
            min_evidence_s: 12.0,
            recovery_s: 20.0,
            widespread_hosts: 2,
            widespread_share: 0.05,
            min_job_loss: 0.05,
            hang_after_s: 120.0,
            max_hosts: 65_536,
            max_jobs: 65_536,
            max_ranks: 524_288,
        }
    }
}

/// A setting outside its range.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("detect.{key} is {value}; it must be from {least} to {most}")]
pub struct ConfigError {
    key: &'static str,
    value: f64,
    least: f64,
    most: f64,
}

impl Config {
    /// Checks every setting's range.
    pub fn check(&self) -> Result<(), ConfigError> {
        let ranges = [
            ("window_s", self.window_s, 30.0, 7200.0),
            ("interval_s", self.interval_s, 0.1, self.window_s),
            ("stale_after_s", self.stale_after_s, 1.0, self.window_s),
            ("min_excess", self.min_excess, 0.005, 1.0),
            ("min_job_slowdown", self.min_job_slowdown, 0.0, 1.0),
            ("significance", self.significance, 1e-30, 0.01),
            ("min_evidence_s", self.min_evidence_s, 0.0, self.window_s),
            ("recovery_s", self.recovery_s, 1.0, self.window_s),
            ("widespread_share", self.widespread_share, 0.0, 1.0),
            ("min_job_loss", self.min_job_loss, 0.005, 1.0),
            ("hang_after_s", self.hang_after_s, 10.0, 86_400.0),
            ("max_hosts", self.max_hosts as f64, 1.0, 1e7),
            ("max_jobs", self.max_jobs as f64, 1.0, 1e7),
            ("max_ranks", self.max_ranks as f64, 1.0, 1e8),
        ];
        match ranges.into_iter().find(|(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((key, value, least, most)) => Err(ConfigError { key, value, least, most }),
            None => Ok(()),
        }
    }
}
