//! Kubernetes, HTCondor and AWS Batch as [`Scheduler`]s, and GKE and EC2 as [`Provider`]s.

#[cfg(feature = "aws")]
mod aws;
mod htcondor;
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
        if let Some(settings) = &self.htcondor {
            settings.add_to(&mut outside)?;
        }
        #[cfg(feature = "aws")]
        if let Some(settings) = &self.aws {
            settings.add_to(&mut outside)?;
        }
        #[cfg(not(feature = "aws"))]
        if self.aws.is_some() {
            return Err(settings::invalid("aws", "this build lacks the cargo feature `aws`"));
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

#[cfg(test)]
mod tests {
    use super::*;

    fn build(text: &str) -> Result<Outside, String> {
        let config: Config = toml::from_str(text).map_err(|error| error.to_string())?;
        config.build(&laggard_cases::Config::default()).map_err(|error| error.to_string())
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
        ] {
            let error = build(&text).err().unwrap();
            assert!(error.contains(named), "{error}");
        }
        assert!(build(&format!("{signed}[aws.ec2]\n[htcondor]")).is_ok());
    }
}
