//! Trades the fleet's join token for a token that speaks for this host alone.

use crate::reason::{Fault, Reason};
use crate::{Agent, client};
use anyhow::{Context, Result, ensure};
use laggard_telemetry::wire::JOIN_PATH;
use reqwest::{Client, Url};
use serde::Deserialize;
use serde_json::json;
use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

const MAX_REPLY_BYTES: usize = 4096;
const FIRST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub struct Joiner {
    analyzers: Vec<(Url, Client)>,
    join_token: String,
    token_file: PathBuf,
    request: serde_json::Value,
}

#[derive(Deserialize)]
struct Joined {
    token: String,
}

impl Joiner {
    /// `None` if no join token is given.
    pub fn new(agent: &Agent) -> Result<Option<Joiner>> {
        let args = &agent.args;
        let Some(join_token) = args.join_token() else { return Ok(None) };
        let token_file = args.token_file.clone();
        ensure!(!args.analyzer.is_empty(), "--join-token needs --analyzer");
        let connect = |url: &Url| Ok((url.clone(), client::build(url, args.ca_file.as_deref())?));
        Ok(Some(Joiner {
            analyzers: args.analyzer.iter().map(connect).collect::<Result<_>>()?,
            join_token: join_token.into(),
            token_file: token_file
                .context("--join-token needs --token-file, to keep the token in")?,
            request: json!({"host": agent.name, "cluster": args.cluster}),
        }))
    }

    /// Asks at every start, since a token that is there may have come with the disk of another host.
    /// Reports wait meanwhile, as they do for an analyzer that is down.
    pub async fn run(self) {
        let (mut wait, mut refusals) = (FIRST_WAIT, 0);
        for (url, client) in self.analyzers.iter().cycle() {
            let Err(fault) = self.join(url, client).await else {
                return tracing::info!(analyzer = %url, "joined");
            };
            // One replica may have a new key before the others do.
            refusals = if fault.reason == Reason::Refused { refusals + 1 } else { 0 };
            if refusals >= self.analyzers.len() && self.token_file.exists() {
                return tracing::info!("keeping the token from an earlier start: {}", fault.detail);
            }
            tracing::warn!("cannot join, and will try again: {}", fault.detail);
            tokio::time::sleep(wait.mul_f64(rand::random_range(0.5..1.0))).await;
            wait = LONGEST_WAIT.min(2 * wait);
        }
    }

    async fn join(&self, url: &Url, client: &Client) -> Result<(), Fault> {
        let request = client.post(client::below(url, JOIN_PATH)).bearer_auth(&self.join_token);
        let response = client::send(request.json(&self.request), None).await?;
        if !response.status().is_success() {
            return Err(client::analyzers_fault(response).await);
        }
        let body = client::body(response, MAX_REPLY_BYTES).await?;
        let Joined { token } = serde_json::from_slice(&body)
            .map_err(|_| Fault::new(Reason::Failed, format!("{url} answered with no token")))?;
        store(&self.token_file, &token).map_err(|error| {
            Fault::new(
                Reason::Failed,
                format!("cannot write {}: {error}", self.token_file.display()),
            )
        })
    }
}

/// Writes it whole or not at all. The agent's group may read it, to send a probe's results.
fn store(path: &Path, token: &str) -> std::io::Result<()> {
    let draft = path.with_added_extension("new");
    let _ = fs::remove_file(&draft);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    file.set_permissions(Permissions::from_mode(0o640))?;
    writeln!(file, "{token}")?;
    file.sync_all()?;
    fs::rename(draft, path)
}
