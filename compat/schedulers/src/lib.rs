//! The released paths under `laggard_schedulers`. New code uses `laggard_integrations`.

pub use laggard_integrations::{ConfigError, Outside};

/// The `[schedulers]` table of the configuration file.
#[derive(Clone, Debug, Default, serde::Deserialize)]
#[serde(transparent)]
pub struct Config(laggard_integrations::Config);

impl Config {
    /// Builds the one scheduler and the one provider that are set, here or in `cases`.
    pub fn build(&self, cases: &laggard_cases::Config) -> Result<Outside, ConfigError> {
        let mut config = self.0.clone();
        config.cases = cases.clone().into();
        config.build()
    }
}
