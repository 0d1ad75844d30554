//! The schedulers that Laggard moves jobs with, and the providers that it reports to.
//!
//! Each is one module, and one line in [`Config::integrations`].

#[cfg(feature = "aws")]
mod aws;
pub mod case_tables;
pub mod command;
mod compute_engine;
mod htcondor;
pub mod http;
mod instance_names;
mod kubernetes;
mod settings;
mod slurm;
mod webhook;

pub use compute_engine::CONSEQUENCE as COMPUTE_ENGINE_CONSEQUENCE;
#[doc(hidden)]
pub use kubernetes::pod_tokens::{PodTokenSettings, TokenReviewer};
// For `laggard probe`, which runs under `srun`.
#[doc(hidden)]
pub use slurm::{hostlist, node_address as slurm_node_address};

use case_tables::CaseTables;
use laggard_cases_core::config::ExampleReport;
use laggard_cases_core::{Provider, Scheduler};
use serde::Deserialize;
use std::sync::Arc;

/// With no provider configured, a dry run records what Compute Engine would be sent.
pub const EXAMPLE_REPORT: ExampleReport =
    ExampleReport { provider: compute_engine::NAME, write: compute_engine::example };

/// The most hosts that a plan names where the scheduler chooses among them.
const MAX_NAMED_SPARES: usize = 16;
/// The sound hosts beside which a suspect is probed. With only one, a slow link could be either's.
const PROBE_PEERS: usize = 2;

/// The settings of a scheduler, a provider, or both.
trait Integration {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError>;
}

/// The `[schedulers]` table of the configuration file.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Read from the `[cases]` table.
    #[serde(skip)]
    pub cases: CaseTables,
    kubernetes: Option<kubernetes::Settings>,
    htcondor: Option<htcondor::Settings>,
    #[cfg(feature = "aws")]
    aws: Option<aws::Settings>,
    #[cfg(not(feature = "aws"))]
    aws: Option<serde::de::IgnoredAny>,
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
    Cases(#[from] laggard_cases_core::ConfigError),
}

impl Config {
    /// Schedulers come first, since a provider may ask the scheduler which machine a node is.
    fn integrations(&self) -> impl Iterator<Item = &dyn Integration> {
        fn set(table: &Option<impl Integration>) -> Option<&dyn Integration> {
            table.as_ref().map(|table| table as _)
        }
        let list = [
            set(&self.cases.slurm),
            set(&self.kubernetes),
            set(&self.htcondor),
            set(&self.aws),
            set(&self.cases.compute_engine),
            set(&self.cases.webhook),
        ];
        list.into_iter().flatten()
    }

    /// Builds the one scheduler and the one provider that are set. It reads the files that the
    /// settings name, and calls no service.
    pub fn build(&self) -> Result<Outside, ConfigError> {
        self.cases.check()?;
        let mut outside = Outside { scheduler: None, provider: None };
        self.integrations().try_for_each(|integration| integration.add_to(&mut outside))?;
        Ok(outside)
    }
}

#[cfg(not(feature = "aws"))]
impl Integration for serde::de::IgnoredAny {
    fn add_to(&self, _: &mut Outside) -> Result<(), ConfigError> {
        Err(settings::invalid("aws", "this build lacks the cargo feature `aws`"))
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

#[cfg(test)]
mod tests {
    use super::*;

    fn build(text: &str) -> Result<Outside, String> {
        let config: Config = toml::from_str(text).map_err(|error| error.to_string())?;
        config.build().map_err(|error| error.to_string())
    }

    #[test]
    fn nothing_is_acted_through_unless_it_is_set() {
        let outside = build("").unwrap();
        assert!(outside.scheduler.is_none() && outside.provider.is_none());
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("[condor]", "condor"),
            ("[htcondor]\ntimeout_s = nan", "schedulers.htcondor.timeout_s"),
            ("[kubernetes]\nurl = 'http://api.example'", "https://HOST"),
            ("[kubernetes]\nurl = 'https://a:b@api.example'", "no user"),
            ("[kubernetes]\ncredentials_dir = '/nonexistent'", "/nonexistent/token"),
        ] {
            let error = build(text).err().unwrap();
            assert!(error.contains(named), "{error}");
        }
    }

    #[cfg(feature = "aws")]
    #[test]
    fn aws_needs_its_credentials_named_and_has_no_rival() {
        let aws = "[aws]\nendpoint = 'http://127.0.0.1:1'\nregion = 'us-east-1'\n";
        let signed = format!("{aws}credentials = 'environment'\n");
        for (text, named) in [
            (format!("{aws}[aws.batch]"), "credentials"),
            (signed.clone(), "schedulers.aws.batch"),
            (format!("{}[aws.ec2]", signed.replace("us-east-1", "x.example/")), "aws.region"),
            (format!("{signed}[aws.batch]\n[htcondor]"), "choose one"),
            (format!("{signed}[aws.ec2]\n[aws.hyperpod]\ncluster = 'a'"), "choose one"),
            (format!("{signed}[aws.hyperpod]\ncluster = 'a b'"), "aws.hyperpod.cluster"),
        ] {
            let error = build(&text).err().unwrap();
            assert!(error.contains(named), "{error}");
        }
        assert!(build(&format!("{signed}[aws.ec2]\n[htcondor]")).is_ok());
    }
}
