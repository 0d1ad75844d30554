//! The settings of Slurm, Compute Engine and the webhook, whose tables are under `[cases]`.

use crate::settings::{DEFAULT_TIMEOUT_S, TIMEOUTS_S, default_timeout_s};
use laggard_cases_core::ConfigError;
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The tables under `[cases]` that each name a scheduler or a provider.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CaseTables {
    pub slurm: Option<SlurmConfig>,
    pub compute_engine: Option<ComputeEngineConfig>,
    pub webhook: Option<WebhookConfig>,
}

impl CaseTables {
    /// Their keys.
    pub const KEYS: [&str; 3] = ["slurm", "compute_engine", "webhook"];

    /// Checks what can be checked without reading a file.
    pub fn check(&self) -> Result<(), ConfigError> {
        let timeouts = [
            self.slurm.as_ref().map(|table| table.timeout_s),
            self.compute_engine.as_ref().map(|table| table.timeout_s),
            self.webhook.as_ref().map(|table| table.timeout_s),
        ];
        for (key, timeout_s) in Self::KEYS.into_iter().zip(timeouts) {
            if let Some(value) = timeout_s.filter(|value| !TIMEOUTS_S.contains(value)) {
                return Err(ConfigError::new(format!(
                    "{key}.timeout_s is {value}; it must be from 0.1 to 300"
                )));
            }
        }
        if self.compute_engine.is_some() && self.webhook.is_some() {
            return Err(ConfigError::new(
                "compute_engine and cases.webhook are both set; choose one",
            ));
        }
        Ok(())
    }
}

/// `[cases.slurm]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SlurmConfig {
    /// Where Slurm's commands are, if not on the `PATH`.
    pub bin_dir: Option<PathBuf>,
    /// The time limit of each command.
    pub timeout_s: f64,
}

impl Default for SlurmConfig {
    fn default() -> Self {
        SlurmConfig { bin_dir: None, timeout_s: DEFAULT_TIMEOUT_S }
    }
}

/// `[cases.compute_engine]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ComputeEngineConfig {
    pub project: String,
    /// The zones in which a host's name is looked for.
    pub zones: Vec<String>,
    pub credentials: GoogleCredentials,
    #[serde(default = "compute_endpoint")]
    pub endpoint: String,
    #[serde(default = "default_timeout_s")]
    pub timeout_s: f64,
}

pub(crate) fn compute_endpoint() -> String {
    "https://compute.googleapis.com".into()
}

/// Where tokens for Google's API come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum GoogleCredentials {
    /// Application Default Credentials: a key file, gcloud's login, or the metadata server.
    ApplicationDefault,
    /// The metadata server at this URL, and nothing else.
    MetadataServer(String),
}

/// `[cases.webhook]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    pub url: String,
    /// A file that holds the key with which requests are signed.
    pub secret_file: PathBuf,
    /// Whether the receiver ignores a request id that it has had, so that resending is safe.
    #[serde(default)]
    pub idempotent: bool,
    #[serde(default = "default_timeout_s")]
    pub timeout_s: f64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slurms_settings_are_documented_with_their_defaults() {
        let page = include_str!("../../../docs/slurm.md");
        for (key, default) in serde_json::json!(SlurmConfig::default()).as_object().unwrap() {
            let row =
                page.lines().rev().find_map(|line| line.strip_prefix(&format!("| `{key}` |")));
            let cell = row.and_then(|row| row.split('|').next()).expect(key);
            let given: serde_json::Value =
                cell.trim_matches([' ', '`']).parse().unwrap_or_default();
            let same_number = given.is_number() && given.as_f64() == default.as_f64();
            assert!(given == *default || same_number, "the default of {key} is {default}");
        }
    }
}
