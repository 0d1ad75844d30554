//! Hosts that have no agent, seen through the exporters that a Prometheus scrapes.

mod client;
mod follow;
mod jobs;
mod range;

pub use follow::{Following, check, follow};
pub use range::Range;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// The `[prometheus]` table of the configuration file.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub url: Option<String>,
    /// The cluster that its hosts are in, as agents give it.
    pub cluster: String,
    /// Label matchers for dcgm-exporter's series, and for node_exporter's.
    pub selector: Option<String>,
    pub port_selector: Option<String>,
    pub bearer_token_file: Option<PathBuf>,
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
    pub tenant: Option<String>,
    pub tenant_header: String,
    pub ca_file: Option<PathBuf>,
    pub poll_s: f64,
    /// How long a sample takes to be stored: Prometheus's default time-out for a scrape.
    pub delay_s: f64,
    pub timeout_s: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            url: None,
            cluster: "default".into(),
            selector: None,
            port_selector: None,
            bearer_token_file: None,
            username: None,
            password_file: None,
            tenant: None,
            tenant_header: "X-Scope-OrgID".into(),
            ca_file: None,
            poll_s: 15.0,
            delay_s: 10.0,
            timeout_s: 30.0,
        }
    }
}

impl Settings {
    pub fn check(&self) -> Result<()> {
        for (key, value, least, most) in [
            ("poll_s", self.poll_s, 0.1, 300.0),
            ("delay_s", self.delay_s, 0.0, 600.0),
            ("timeout_s", self.timeout_s, 0.1, 3600.0),
        ] {
            ensure!(
                (least..=most).contains(&value),
                "prometheus.{key} is {value}; it must be from {least} to {most}"
            );
        }
        ensure!(
            self.username.is_some() == self.password_file.is_some(),
            "prometheus.username and prometheus.password_file go together"
        );
        ensure!(
            self.username.is_none() || self.bearer_token_file.is_none(),
            "prometheus has both a bearer token and a username; choose one"
        );
        Ok(())
    }
}

/// The commonest settings, as flags.
#[derive(clap::Args)]
#[command(next_help_heading = "Reading dcgm-exporter through Prometheus")]
pub struct Flags {
    /// The server, such as http://prometheus:9090; [prometheus] in the configuration has more
    #[arg(long, value_name = "URL")]
    prometheus: Option<String>,
    /// Read only the GPUs with these labels, such as hpc_job="4711"
    #[arg(long, value_name = "MATCHERS")]
    prometheus_selector: Option<String>,
    /// A file that holds a bearer token
    #[arg(long, value_name = "FILE")]
    prometheus_token_file: Option<PathBuf>,
    /// The tenant, for Mimir or Cortex
    #[arg(long, value_name = "NAME")]
    prometheus_tenant: Option<String>,
}

impl Flags {
    pub fn names_a_server(&self) -> bool {
        self.prometheus.is_some()
    }

    pub fn apply(self, settings: &mut Settings) -> Result<()> {
        settings.url = self.prometheus.or(settings.url.take());
        settings.selector = self.prometheus_selector.or(settings.selector.take());
        settings.bearer_token_file =
            self.prometheus_token_file.or(settings.bearer_token_file.take());
        settings.tenant = self.prometheus_tenant.or(settings.tenant.take());
        settings.check()
    }
}
