//! `laggard history`.

use super::{Remote, print, print_answer, print_json};
use crate::cases::cli::{MAX_BUNDLE_BYTES, parse_time};
use crate::history::file::EvidenceView;
use crate::text::{history, plain};
use crate::{page, report};
use anyhow::{Context, Result};
use laggard_cases_core::history::{HostQuery, RunQuery, SearchQuery};
use std::io::Read;
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the jobs that ran in some time, the latest first
    List {
        /// Any part of a job's id, or of a host's name, instance id or GPU UUID
        find: Option<String>,
        /// From this time on: an age such as 90m or 30d, or a date or time (UTC unless it has an offset) [default: 1d]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        since: Option<f64>,
        /// Up to this time [default: now]
        #[arg(long, value_name = "TIME", value_parser = parse_time)]
        until: Option<f64>,
    },
    /// Show one attempt of a job over its whole life
    Job {
        #[arg(required_unless_present = "run")]
        id: Option<String>,
        /// The job's cluster [default: default]
        #[arg(long)]
        cluster: Option<String>,
        /// [default: the latest]
        #[arg(long, value_name = "N")]
        attempt: Option<u32>,
        /// In place of an id, the number that `laggard history list` shows
        #[arg(long, value_name = "N", conflicts_with_all = ["id", "cluster", "attempt"])]
        run: Option<i64>,
        /// Write its pages as one file, to attach to a ticket
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
    },
    /// Show a host's hardware across its jobs and names
    Host {
        host: String,
        /// The host's cluster [default: default]
        #[arg(long)]
        cluster: Option<String>,
    },
    /// Write the job in a case's evidence bundle as one page; it needs no analyzer
    Bundle {
        /// From `laggard cases export`
        bundle: PathBuf,
        #[arg(long, value_name = "FILE")]
        html: PathBuf,
    },
}

impl Command {
    pub async fn run(self, remote: &Remote, json: bool) -> Result<()> {
        match self {
            Command::List { find, since, until } => {
                let query =
                    SearchQuery { since_s: since, until_s: until, find: find.unwrap_or_default() };
                print_answer(&remote.get("history", &query).await?, json, history::found)
            }
            Command::Job { id, cluster, attempt, run, html } => {
                let query = RunQuery { run, cluster, id, attempt, view: None };
                match html {
                    Some(path) => save(&path, &remote.get("history/job.html", &query).await?, json),
                    None => {
                        print_answer(&remote.get("history/job", &query).await?, json, history::run)
                    }
                }
            }
            Command::Host { host, cluster } => {
                let query = HostQuery { machine: None, cluster, host };
                print_answer(&remote.get("history/host", &query).await?, json, history::host)
            }
            Command::Bundle { bundle, html } => {
                let open = || {
                    EvidenceView::of_bundle(std::fs::File::open(&bundle)?.take(MAX_BUNDLE_BYTES))
                };
                let view = open().with_context(|| format!("cannot open {}", bundle.display()))?;
                save(&html, page::standalone(&[view])?.as_bytes(), json)
            }
        }
    }
}

fn save(path: &Path, page: &[u8], json: bool) -> Result<()> {
    report::check_target(path)?;
    let file = path.display().to_string();
    std::fs::write(path, page).with_context(|| format!("cannot write {file}"))?;
    if json {
        print_json(&serde_json::json!({ "file": file }))
    } else {
        print(&format!("Wrote {}.\n", plain(&file)))
    }
}
