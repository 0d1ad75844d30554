//! The configuration file.

use anyhow::{Context, Result, ensure};
use laggard_integrations::case_tables::CaseTables;
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;
use toml::Spanned;
use toml::de::{DeTable, DeValue, Deserializer};

/// Where the analyzer listens, unless told otherwise.
pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9470);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub access: Access,
    pub detect: laggard_detect::Config,
    pub prometheus: crate::scraped::Settings,
    pub cases: laggard_cases_core::Config,
    pub history: laggard_cases_core::history::Retention,
    pub notify: crate::notify::Settings,
    pub schedulers: laggard_integrations::Config,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    pub listen: SocketAddr,
    pub data_dir: PathBuf,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub max_connections: usize,
    pub ingest_queue_mib: usize,
    pub client_timeout_s: f64,
}

impl Default for Server {
    fn default() -> Self {
        Server {
            listen: DEFAULT_ADDRESS,
            data_dir: "laggard-data".into(),
            tls_cert_file: None,
            tls_key_file: None,
            max_connections: 70_000,
            ingest_queue_mib: 128,
            client_timeout_s: 20.0,
        }
    }
}

impl Server {
    /// How long a client may keep the server waiting.
    pub fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.client_timeout_s)
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Access {
    pub agent_tokens_file: Option<PathBuf>,
    pub join_key_file: Option<PathBuf>,
    pub revoked_hosts_file: Option<PathBuf>,
    pub kubernetes: Option<laggard_integrations::PodTokenSettings>,
    pub reader_tokens_file: Option<PathBuf>,
    pub operator_tokens_file: Option<PathBuf>,
    pub allow_anonymous: bool,
    pub server_names: Vec<String>,
}

impl Access {
    pub fn agents_have_tokens(&self) -> bool {
        self.agent_tokens_file.is_some()
            || self.join_key_file.is_some()
            || self.kubernetes.is_some()
    }
}

impl Config {
    /// Reads and checks a file, or gives the defaults.
    pub fn load(path: Option<&Path>) -> Result<Config> {
        let Some(path) = path else { return Ok(Config::default()) };
        let read = || Config::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use the configuration {}", path.display()))
    }

    /// Some schedulers and providers have their tables under `[cases]`, whose rules know none.
    fn read(text: &str) -> Result<Config, toml::de::Error> {
        let mut file = DeTable::parse(text)?;
        let mut tables = Spanned::new(file.span(), DeTable::new());
        if let Some(DeValue::Table(cases)) = file.get_mut().get_mut("cases").map(Spanned::get_mut) {
            tables
                .get_mut()
                .extend(CaseTables::KEYS.iter().filter_map(|&key| cases.remove_entry(key)));
        }
        let mut config = Config::deserialize(Deserializer::from(file))?;
        config.schedulers.cases = CaseTables::deserialize(Deserializer::from(tables))?;
        Ok(config)
    }

    /// Whether reports go to Compute Engine, so that its commands and warnings apply.
    pub fn is_on_compute_engine(&self) -> bool {
        self.schedulers.cases.compute_engine.is_some()
    }

    pub fn parse(text: &str) -> Result<Config> {
        let config = Config::read(text).map_err(|mut error| {
            error.set_input(Some(text));
            error
        })?;
        config.schedulers.cases.check()?;
        config.detect.check()?;
        config.cases.check()?;
        config.prometheus.check()?;
        let Config { server, history, .. } = &config;
        for (key, value, least, most) in [
            ("server.max_connections", server.max_connections as f64, 1.0, 1e7),
            ("server.ingest_queue_mib", server.ingest_queue_mib as f64, 2.0, 65_536.0),
            ("server.client_timeout_s", server.client_timeout_s, 0.1, 3600.0),
            ("history.retention_days", history.retention_days, 1.0, 3660.0),
            ("history.max_runs", history.max_runs.into(), 100.0, 1e7),
            ("history.max_views_mib", history.max_views_mib.into(), 0.0, 1e6),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "{key} is {value}; it must be from {least} to {most}"
            );
        }
        ensure!(
            server.tls_cert_file.is_some() == server.tls_key_file.is_some(),
            "server.tls_cert_file and server.tls_key_file go together"
        );
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_named() {
        for (text, named) in [
            ("[detect]\nwindows_s = 60", "windows_s"),
            ("[cases.slurm]\nbin = 'x'", "line 2"),
            ("[cases.slurn]", "slurn"),
            ("[cases.slurm]\ntimeout_s = 0", "cases.slurm.timeout_s is 0"),
            ("[detekt]", "detekt"),
            ("[access]\ntoken = 'x'", "token"),
            ("[detect]\nwindow_s = 1", "detect.window_s is 1"),
            ("[server]\nclient_timeout_s = nan", "server.client_timeout_s is NaN"),
            ("[history]\nretention_days = 0", "history.retention_days is 0"),
            ("[server]\ntls_key_file = 'k'", "go together"),
        ] {
            let error = Config::parse(text).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn whole_numbers_serve_as_seconds() {
        assert_eq!(Config::parse("[detect]\nwindow_s = 60").unwrap().detect.window_s, 60.0);
    }
}
