//! Kubernetes, HTCondor and AWS Batch as [`Scheduler`]s, and GKE and EC2 as [`Provider`]s.

use laggard_cases::{Provider, Scheduler};
use serde::{Deserialize, Serialize};
use std::sync::Arc;

/// The `[schedulers]` table of the configuration file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {}

/// What the analyzer acts through.
#[non_exhaustive]
pub struct Outside {
    pub scheduler: Option<Arc<dyn Scheduler>>,
    pub provider: Option<Arc<dyn Provider>>,
}

/// A setting that cannot be used. The text names it.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ConfigError {
    #[error("schedulers.{0}")]
    Setting(String),
    #[error(transparent)]
    Cases(#[from] laggard_cases::ConfigError),
}

impl Config {
    /// Builds the one scheduler and the one provider that are set, here or in `cases`. It reads the
    /// files that the settings name, and calls no service.
    pub fn build(&self, cases: &laggard_cases::Config) -> Result<Outside, ConfigError> {
        Ok(Outside { scheduler: cases.scheduler()?, provider: cases.provider()? })
    }
}
