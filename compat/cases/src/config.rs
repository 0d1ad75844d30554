//! The `[cases]` table as one struct, with Slurm and two providers in it.

use laggard_cases_core::{Config as Rules, Location, Provider, Scheduler};
use laggard_integrations::case_tables::CaseTables;
use laggard_integrations::{EXAMPLE_REPORT, Outside};
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use laggard_cases_core::config::{ConfigError, Mode, TestPolicy};
pub use laggard_integrations::case_tables::{
    ComputeEngineConfig, GoogleCredentials, SlurmConfig, WebhookConfig,
};

/// Takes the fields that the released struct shares with [`Rules`].
macro_rules! released_config {
    ($($field:ident: $kind:ty,)*) => {
        /// See [`laggard_cases_core::Config`] and [`CaseTables`].
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $(pub $field: $kind,)*
            pub slurm: Option<SlurmConfig>,
            pub compute_engine: Option<ComputeEngineConfig>,
            pub webhook: Option<WebhookConfig>,
        }

        impl Default for Config {
            fn default() -> Self {
                let Rules { $($field,)* .. } = Rules::default();
                Config { $($field,)* slurm: None, compute_engine: None, webhook: None }
            }
        }

        impl From<Config> for Rules {
            fn from(Config { $($field,)* .. }: Config) -> Rules {
                Rules { $($field,)* example_report: Some(EXAMPLE_REPORT), ..Rules::default() }
            }
        }
    };
}

released_config! {
    mode: Mode,
    test: TestPolicy,
    cluster: String,
    test_after_s: Option<f64>,
    test_min_slowdown: f64,
    settle_s: Option<f64>,
    measure_s: Option<f64>,
    spare_wait_s: f64,
    close_after_s: Option<f64>,
    expire_after_s: f64,
    max_reports_per_day: u32,
    max_cordoned_hosts: u32,
    breaker_suspects: u32,
    breaker_silent_hosts: u32,
    max_tries: u32,
    retry_s: f64,
    max_open_cases: u32,
    max_evidence_hosts: u32,
    retention_days: f64,
    log_retention_days: f64,
    database_url_file: Option<PathBuf>,
    lease_s: f64,
}

impl From<Config> for CaseTables {
    fn from(Config { slurm, compute_engine, webhook, .. }: Config) -> CaseTables {
        CaseTables { slurm, compute_engine, webhook }
    }
}

fn build(tables: CaseTables) -> Result<Outside, ConfigError> {
    let mut config = laggard_integrations::Config::default();
    config.cases = tables;
    config.build().map_err(|error| match error {
        laggard_integrations::ConfigError::Cases(error) => error,
        other => ConfigError::new(other.to_string()),
    })
}

impl Config {
    /// Checks every setting's range.
    pub fn check(&self) -> Result<(), ConfigError> {
        Rules::from(self.clone()).check()?;
        CaseTables::from(self.clone()).check()
    }

    /// The scheduler that these settings name.
    pub fn scheduler(&self) -> Result<Option<Arc<dyn Scheduler>>, ConfigError> {
        Ok(build(CaseTables { slurm: self.slurm.clone(), ..CaseTables::default() })?.scheduler)
    }

    /// The provider that these settings name.
    pub fn provider(&self) -> Result<Option<Arc<dyn Provider>>, ConfigError> {
        Ok(build(self.clone().into())?.provider)
    }

    /// Where the store is.
    pub fn location(&self, data_dir: &Path) -> Result<Location, ConfigError> {
        Rules::from(self.clone()).location(data_dir)
    }
}
