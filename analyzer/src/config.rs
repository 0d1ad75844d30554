//! The configuration file.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Where the analyzer listens, unless told otherwise.
pub const DEFAULT_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), 9470);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub server: Server,
    pub access: Access,
    pub detect: laggard_detect::Config,
    pub cases: laggard_cases::Config,
    pub schedulers: laggard_schedulers::Config,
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
    pub reader_tokens_file: Option<PathBuf>,
    pub operator_tokens_file: Option<PathBuf>,
    pub allow_anonymous: bool,
    pub server_names: Vec<String>,
}

impl Config {
    /// Reads and checks a file, or gives the defaults.
    pub fn load(path: Option<&Path>) -> Result<Config> {
        let Some(path) = path else { return Ok(Config::default()) };
        let read = || Config::parse(&std::fs::read_to_string(path)?);
        read().with_context(|| format!("cannot use the configuration {}", path.display()))
    }

    pub fn parse(text: &str) -> Result<Config> {
        let config: Config = toml::from_str(text)?;
        config.detect.check()?;
        config.cases.check()?;
        let server = &config.server;
        for (key, value, least, most) in [
            ("max_connections", server.max_connections as f64, 1.0, 1e7),
            ("ingest_queue_mib", server.ingest_queue_mib as f64, 2.0, 65_536.0),
            ("client_timeout_s", server.client_timeout_s, 0.1, 3600.0),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "server.{key} is {value}; it must be from {least} to {most}"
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
            ("[detekt]", "detekt"),
            ("[access]\ntoken = 'x'", "token"),
            ("[detect]\nwindow_s = 1", "detect.window_s is 1"),
            ("[server]\nclient_timeout_s = nan", "server.client_timeout_s is NaN"),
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
