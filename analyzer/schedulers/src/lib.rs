//! Kubernetes, HTCondor and AWS Batch as [`Scheduler`]s, and GKE and EC2 as [`Provider`]s.

mod kubernetes;
mod settings;

use laggard_cases::{Provider, Scheduler};
use serde::Deserialize;
use std::sync::Arc;

/// The `[schedulers]` table of the configuration file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    kubernetes: Option<kubernetes::Settings>,
}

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
    #[error("{0} and {1} are both configured; choose one")]
    Rivals(&'static str, &'static str),
    #[error(transparent)]
    Cases(#[from] laggard_cases::ConfigError),
}

impl Config {
    /// Builds the one scheduler and the one provider that are set, here or in `cases`. It reads the
    /// files that the settings name, and calls no service.
    pub fn build(&self, cases: &laggard_cases::Config) -> Result<Outside, ConfigError> {
        let mut outside = Outside { scheduler: cases.scheduler()?, provider: cases.provider()? };
        if let Some(settings) = &self.kubernetes {
            settings.add_to(&mut outside)?;
        }
        Ok(outside)
    }
}

impl Outside {
    fn schedule_with(&mut self, scheduler: impl Scheduler + 'static) -> Result<(), ConfigError> {
        let name = scheduler.name();
        let rival = self.scheduler.replace(Arc::new(scheduler));
        rival.map_or(Ok(()), |rival| Err(ConfigError::Rivals(rival.name(), name)))
    }

    fn report_to(&mut self, provider: impl Provider + 'static) -> Result<(), ConfigError> {
        let name = provider.name();
        let rival = self.provider.replace(Arc::new(provider));
        rival.map_or(Ok(()), |rival| Err(ConfigError::Rivals(rival.name(), name)))
    }
}
