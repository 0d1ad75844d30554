//! The settings of cases, the migration test and filing.

use crate::case::named;
use crate::outside::Request;
use crate::store::Location;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

named! {
    /// What happens to a confirmed case.
    Mode {
        /// The report is recorded, and never sent.
        #[default]
        DryRun = "dry-run",
        /// The report is sent once an operator approves it.
        Approve = "approve",
        /// The report is sent at once if the evidence is strong, and else waits for approval.
        Auto = "auto",
    }
}

named! {
    /// When a job is moved off its suspects, which restarts it, or when a host is probed.
    TestPolicy {
        /// When an operator asks.
        #[default]
        OnRequest = "on-request",
        /// Also by itself.
        Auto = "auto",
    }
}

/// The `[cases]` table of the configuration file, less the tables of schedulers and providers.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub mode: Mode,
    pub test: TestPolicy,
    pub probe: TestPolicy,
    /// What runs `laggard probe` on a host, with the flags by which it reaches this analyzer.
    pub probe_command: Vec<String>,
    /// For how long a probe may run.
    pub probe_timeout_s: f64,
    /// The cluster that the scheduler and the provider belong to. No other is acted on.
    pub cluster: String,
    /// For how long a host must be slow before the policy tests it. By default, the window.
    pub test_after_s: Option<f64>,
    /// How much it must slow its job for that.
    pub test_min_slowdown: f64,
    /// How much of a restarted job is not measured. By default, a tenth of the window.
    pub settle_s: Option<f64>,
    /// For how long it is measured at least. By default, half the window.
    pub measure_s: Option<f64>,
    /// How long a test waits for a spare host, and for the job to run again.
    pub spare_wait_s: f64,
    /// For how long a host must work like its peers to close its case. By default, the window.
    pub close_after_s: Option<f64>,
    /// How long after the host was last slow a case goes stale.
    pub expire_after_s: f64,
    /// The most reports in any 24 hours, over all analyzers that share the store.
    pub max_reports_per_day: u32,
    /// The most hosts that Laggard keeps cordoned at once, likewise.
    pub max_cordoned_hosts: u32,
    /// The breaker trips when more hosts than this turn suspect within one window.
    pub breaker_suspects: u32,
    /// Or when more than this fall silent, in the middle of a job, within one window.
    pub breaker_silent_hosts: u32,
    /// How often a failing step is tried.
    pub max_tries: u32,
    /// The wait after its first failure, which then doubles. Also the time between polls.
    pub retry_s: f64,
    /// The most open cases in a cluster.
    pub max_open_cases: u32,
    /// The window is kept as evidence for jobs of up to this many hosts.
    pub max_evidence_hosts: u32,
    /// For how long ended cases are kept.
    pub retention_days: f64,
    /// For how long log entries are kept.
    pub log_retention_days: f64,
    /// A file that holds a PostgreSQL URL. Without it the store is SQLite.
    pub database_url_file: Option<PathBuf>,
    /// On PostgreSQL, how long after an analyzer dies another takes over.
    pub lease_s: f64,
    #[serde(skip)]
    pub example_report: Option<ExampleReport>,
}

impl Default for Config {
    fn default() -> Self {
        Config {
            mode: Mode::DryRun,
            test: TestPolicy::OnRequest,
            probe: TestPolicy::OnRequest,
            probe_command: Vec::new(),
            probe_timeout_s: 2400.0,
            cluster: "default".into(),
            test_after_s: None,
            test_min_slowdown: 0.05,
            settle_s: None,
            measure_s: None,
            spare_wait_s: 1800.0,
            close_after_s: None,
            expire_after_s: 86_400.0,
            max_reports_per_day: 2,
            max_cordoned_hosts: 4,
            breaker_suspects: 8,
            breaker_silent_hosts: 16,
            max_tries: 8,
            retry_s: 10.0,
            max_open_cases: 2048,
            max_evidence_hosts: 256,
            retention_days: 365.0,
            log_retention_days: 30.0,
            database_url_file: None,
            lease_s: 15.0,
            example_report: None,
        }
    }
}

/// The report that a dry run records while no provider is configured.
#[derive(Clone, Copy, Debug)]
pub struct ExampleReport {
    pub provider: &'static str,
    /// Takes the host's name and the request id.
    pub write: fn(&str, &str) -> Request,
}

/// A setting that cannot be used. The text names it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("cases.{0}")]
pub struct ConfigError(pub(crate) String);

impl ConfigError {
    /// `text` starts with the setting's key within `[cases]`.
    pub fn new(text: impl Into<String>) -> Self {
        ConfigError(text.into())
    }
}

impl Config {
    /// Checks every setting's range.
    pub fn check(&self) -> Result<(), ConfigError> {
        const WEEK: f64 = 604_800.0;
        let ranges = [
            ("test_after_s", self.test_after_s, 0.0, WEEK),
            ("test_min_slowdown", Some(self.test_min_slowdown), 0.0, 100.0),
            ("settle_s", self.settle_s, 0.0, 86_400.0),
            ("measure_s", self.measure_s, 1.0, 86_400.0),
            ("spare_wait_s", Some(self.spare_wait_s), 1.0, WEEK),
            ("probe_timeout_s", Some(self.probe_timeout_s), 60.0, 86_400.0),
            ("close_after_s", self.close_after_s, 1.0, WEEK),
            ("expire_after_s", Some(self.expire_after_s), 10.0, 4.0 * WEEK),
            ("max_tries", Some(self.max_tries.into()), 1.0, 100.0),
            ("retry_s", Some(self.retry_s), 0.05, 600.0),
            ("max_open_cases", Some(self.max_open_cases.into()), 1.0, 65_536.0),
            ("retention_days", Some(self.retention_days), 30.0, 36_500.0),
            ("log_retention_days", Some(self.log_retention_days), 0.01, 36_500.0),
            ("lease_s", Some(self.lease_s), 3.0, 600.0),
        ];
        for (key, value, least, most) in ranges {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(ConfigError(format!(
                    "{key} is {value}; it must be from {least} to {most}"
                )));
            }
        }
        if self.probe == TestPolicy::Auto && self.probe_command.is_empty() {
            return Err(ConfigError::new("probe is auto, and that needs cases.probe_command"));
        }
        Ok(())
    }

    /// Where the store is.
    pub fn location(&self, data_dir: &Path) -> Result<Location, ConfigError> {
        let Some(path) = &self.database_url_file else {
            return Ok(Location::Directory(data_dir.into()));
        };
        let url = read_secret("database_url_file", path)?;
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(ConfigError(format!(
                "database_url_file: {} has no postgres:// URL",
                path.display()
            )));
        }
        Ok(Location::Postgres(url))
    }
}

/// The text of the file that the setting `key` names, without the space around it.
pub fn read_secret(key: &str, path: &Path) -> Result<String, ConfigError> {
    let text = std::fs::read_to_string(path);
    let text = text.map_err(|error| ConfigError(format!("{key}: {}: {error}", path.display())))?;
    Ok(text.trim().into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn every_setting_is_documented_with_its_default() {
        let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs");
        let page = std::fs::read_to_string(docs.join("cases.md")).unwrap();
        for (key, default) in json!(Config::default()).as_object().unwrap() {
            let row =
                page.lines().rev().find_map(|line| line.strip_prefix(&format!("| `{key}` |")));
            let cell = row.and_then(|row| row.split('|').next()).expect(key);
            let given = cell.trim_matches([' ', '`']).parse().unwrap_or(Value::Null);
            let same_number = given.is_number() && given.as_f64() == default.as_f64();
            assert!(given == *default || same_number, "the default of {key} is {default}");
        }
    }
}
