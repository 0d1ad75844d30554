//! `laggard join-token`.

use super::{print, print_json};
use crate::clock;
use crate::config::Config;
use crate::server::JoinKeys;
use anyhow::{Result, ensure};
use jiff::SignedDuration;
use reqwest::Url;
use serde_json::json;
use std::path::PathBuf;

/// In the folder that the packaged agent may write to.
const TOKEN_FILE: &str = "/var/lib/laggard-agent/agent.token";

#[derive(clap::Args)]
pub struct Args {
    /// Where the hosts reach the analyzer. Give each replica's
    #[arg(required = true, value_name = "URL", value_parser = url)]
    urls: Vec<String>,
    /// The analyzer's configuration, which names the key
    #[arg(long, value_name = "FILE", env = "LAGGARD_CONFIG")]
    #[arg(default_value = "/etc/laggard/laggard.toml")]
    config: PathBuf,
    /// For how long hosts can join with it, such as 10m or 72h
    #[arg(long, value_name = "TIME", default_value = "1h")]
    valid: SignedDuration,
    /// The hosts' cluster
    #[arg(long, value_name = "NAME", default_value = "default", value_parser = word)]
    cluster: String,
}

/// What systemd, a shell and Docker all read alike from a file of variables.
fn word(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c);
    (!text.is_empty() && text.chars().all(is_plain))
        .then(|| text.into())
        .ok_or("it may have only letters, digits and -_.:/[]")
}

fn url(text: &str) -> Result<String, &'static str> {
    let is_http = Url::parse(text).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
    if is_http { word(text) } else { Err("write it as https://HOST:PORT") }
}

pub fn run(args: Args, json: bool) -> Result<()> {
    ensure!(args.valid.is_positive(), "--valid must be more than nothing");
    let until = jiff::Timestamp::now().checked_add(args.valid)?;
    let until_s = until.as_duration().as_secs_f64().ceil();
    let keys = JoinKeys::read(&Config::load(Some(&args.config))?.access)?;
    let token = keys.join_token(&args.cluster, until_s)?;
    if json {
        return print_json(&json!({"token": token, "cluster": args.cluster, "until_s": until_s}));
    }
    print(&format!(
        "# Save this as /etc/laggard/agent.env on each host, for root alone, and restart laggard-agent.\n\
         # Hosts can join until {}. Those that have joined stay.\n\
         LAGGARD_ANALYZER={}\n\
         LAGGARD_CLUSTER={}\n\
         LAGGARD_AGENT_TOKEN_FILE={TOKEN_FILE}\n\
         LAGGARD_JOIN_TOKEN={token}\n",
        clock::format(until_s),
        args.urls.join(","),
        args.cluster
    ))
}
