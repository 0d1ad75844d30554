//! The subcommands of `laggard` that concern cases.

mod orders;
mod request;
mod text;

pub use orders::{CaseArgs, HostArgs, LiftArgs, OrderArgs};
pub use text::plain;
// For the program's other commands.
#[doc(hidden)]
pub use {request::fetch, text::columns};

use super::api::{CaseList, LogList};
use anyhow::{Context, Result, ensure};
use laggard_cases_core::case::{Action, CaseFilter};
use laggard_cases_core::config::Mode;
use laggard_cases_core::{Config, LogFilter, Status, bundle, copy_store};
use request::{Analyzer, ask, get};
use reqwest::{Client, Url};
use serde::Serialize;
use serde_json::json;
use std::io::{ErrorKind, Read, Write};
use std::path::{Path, PathBuf};

/// The largest bundle that is replayed.
#[doc(hidden)]
pub const MAX_BUNDLE_BYTES: u64 = 4 << 30;

/// To be flattened into the program's subcommands.
#[derive(Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum Command {
    /// List, test, probe, approve, dismiss and export cases
    #[command(subcommand)]
    Cases(CaseCommand),
    /// Keep Laggard from cordoning, uncordoning, testing or reporting a host
    Hold(HostArgs),
    /// End one hold; the host is free once it has none
    Release(LiftArgs<HostArgs>),
    /// Stop every action; detection goes on
    Pause(OrderArgs),
    /// End one pause, and reset the breakers
    Resume(LiftArgs<OrderArgs>),
    /// Search the stored log of verdicts, cases and detection
    Logs(LogArgs),
    /// Copy a stopped analyzer's SQLite store into an empty PostgreSQL database
    CopyStore {
        /// The analyzer's data folder
        #[arg(long, value_name = "DIR")]
        data_dir: PathBuf,
        /// A file that holds the PostgreSQL URL
        #[arg(long, value_name = "FILE")]
        database_url_file: PathBuf,
    },
}

#[derive(Debug, clap::Subcommand)]
#[non_exhaustive]
pub enum CaseCommand {
    /// List the cases that are open, or have left something to see to
    List(CaseFilter),
    /// Show a case: its evidence, test, report and timeline
    Show { case: i64 },
    /// Restart the job without its suspects, and compare; work since its last checkpoint is lost
    Test(CaseArgs),
    /// Keep new work off the host and probe it once it is idle; a reported host returns if it passes
    Probe(CaseArgs),
    /// File the report, which cannot be withdrawn; --plan says what it does to the host
    Approve {
        #[command(flatten)]
        args: CaseArgs,
        /// File although no test has confirmed the case
        #[arg(long)]
        unconfirmed: bool,
    },
    /// End a case and lift Laggard's cordon; a reported host then counts as repaired
    Dismiss(CaseArgs),
    /// Write a case's evidence bundle
    Export {
        case: i64,
        /// Where to write it [default: laggard-case-CASE.json]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Judge an evidence bundle again, offline; fails if the verdict differs
    Replay { bundle: PathBuf },
}

#[derive(Debug, clap::Args)]
pub struct LogArgs {
    /// Only entries of this kind
    #[arg(long, value_parser = ["verdict", "detection", "case", "automation"])]
    kind: Option<String>,
    /// Only this cluster's
    #[arg(long)]
    cluster: Option<String>,
    /// Only this job's
    #[arg(long)]
    job: Option<String>,
    /// Only those that name this host
    #[arg(long)]
    host: Option<String>,
    /// Only those that name this instance
    #[arg(long, value_name = "ID")]
    instance_id: Option<String>,
    /// From this time on: an age such as 90m or 2d, or a date or time (UTC unless it has an offset)
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<f64>,
    /// Up to this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<f64>,
    /// Give the newest so many
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    limit: u32,
}

#[doc(hidden)]
pub fn parse_time(text: &str) -> Result<f64, String> {
    let now = jiff::Timestamp::now().to_zoned_datetime(jiff::tz::TimeZone::UTC);
    let time = (text.parse::<jiff::Timestamp>())
        .or_else(|_| now.time_zone().to_timestamp(text.parse()?))
        .or_else(|_| Ok(now.checked_sub(text.parse::<jiff::Span>()?.abs())?.timestamp()));
    time.map(|time| time.as_millisecond() as f64 / 1e3).map_err(|_: jiff::Error| {
        "give an age such as 90m, or a time such as 2026-12-25T03:00".into()
    })
}

impl Command {
    /// Runs it and prints the result. `connect` gives a client that sends the token, and the
    /// analyzer's URL; commands that work offline do not call it.
    pub async fn run(
        self,
        json: bool,
        connect: impl FnOnce() -> Result<(Client, Url)>,
    ) -> Result<()> {
        match self {
            Command::Cases(command) => command.run(json, connect).await,
            Command::Hold(args) => orders::stop(&connect()?, json, args.into()).await,
            Command::Pause(args) => orders::stop(&connect()?, json, args.into()).await,
            Command::Release(args) => orders::lift(&connect()?, json, args).await,
            Command::Resume(args) => orders::lift(&connect()?, json, args).await,
            Command::Logs(LogArgs {
                kind,
                cluster,
                job,
                host,
                instance_id,
                since,
                until,
                limit,
            }) => {
                let (job_id, since_s, until_s, limit) = (job, since, until, Some(limit));
                let filter =
                    LogFilter { kind, cluster, job_id, host, instance_id, since_s, until_s, limit };
                let list: LogList = ask(get(&connect()?, "logs")?.query(&filter)).await?;
                print(json, &list, |list| text::logs(&list.entries))
            }
            Command::CopyStore { data_dir, database_url_file } => {
                let config =
                    Config { database_url_file: Some(database_url_file), ..Config::default() };
                let rows = copy_store(&data_dir, &config.location(&data_dir)?).await?;
                let line =
                    format!("Copied {} cases and {} log entries.", rows["cases"], rows["log"]);
                print(json, &json!({ "rows": rows }), |_| vec![line])
            }
        }
    }
}

impl CaseCommand {
    async fn run(self, json: bool, connect: impl FnOnce() -> Result<(Client, Url)>) -> Result<()> {
        match self {
            CaseCommand::Test(args) => {
                orders::act(&connect()?, json, (Action::Test, false), args).await
            }
            CaseCommand::Probe(args) => {
                orders::act(&connect()?, json, (Action::Probe, false), args).await
            }
            CaseCommand::Approve { args, unconfirmed } => {
                orders::act(&connect()?, json, (Action::Approve, unconfirmed), args).await
            }
            CaseCommand::Dismiss(args) => {
                orders::act(&connect()?, json, (Action::Dismiss, false), args).await
            }
            CaseCommand::List(filter) => {
                let analyzer = &connect()?;
                let mode = mode(analyzer).await?;
                let list: CaseList = ask(get(analyzer, "cases")?.query(&filter)).await?;
                print(json, &list, |list| text::list(&list.cases, mode))
            }
            CaseCommand::Show { case } => {
                let analyzer = &connect()?;
                let mode = mode(analyzer).await?;
                let detail = ask(get(analyzer, &format!("cases/{case}"))?).await?;
                print(json, &detail, |detail| text::detail(detail, mode))
            }
            CaseCommand::Export { case, output } => {
                let bytes = fetch(get(&connect()?, &format!("cases/{case}/bundle"))?).await?;
                save_bundle(
                    json,
                    &bytes,
                    &output.unwrap_or(format!("laggard-case-{case}.json").into()),
                )
            }
            CaseCommand::Replay { bundle: path } => {
                let replay = || bundle::replay(std::fs::File::open(&path)?.take(MAX_BUNDLE_BYTES));
                let replayed =
                    replay().with_context(|| format!("cannot replay {}", path.display()))?;
                print(json, &replayed, text::replayed)?;
                ensure!(replayed.reproduced, "the verdict differs from the recorded one");
                Ok(())
            }
        }
    }
}

async fn mode(analyzer: &Analyzer) -> Result<Option<Mode>> {
    Ok(Some(ask::<Status>(get(analyzer, "automation")?).await?.mode))
}

fn save_bundle(json: bool, bytes: &[u8], path: &Path) -> Result<()> {
    let has_window = bundle::has_window(bytes).context("the answer is not a bundle")?;
    std::fs::write(path, bytes).with_context(|| format!("cannot write {}", path.display()))?;
    let file = path.display().to_string();
    let line = match has_window {
        true => format!("Wrote {file}. `laggard cases replay {file}` judges it again."),
        false => format!(
            "Wrote {file}. It cannot be replayed: no window was kept (cases.max_evidence_hosts)."
        ),
    };
    print(json, &json!({"file": file, "replayable": has_window}), |_| vec![line])
}

/// Every line is made plain here, so no name can reach the terminal as a control sequence.
fn print<T: Serialize>(json: bool, value: &T, lines: impl FnOnce(&T) -> Vec<String>) -> Result<()> {
    let text = match json {
        true => serde_json::to_string_pretty(value)? + "\n",
        false => lines(value).iter().map(|line| plain(line) + "\n").collect(),
    };
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_an_age_a_date_or_a_timestamp() {
        for text in
            ["1970-01-02", "1970-01-02T00:00", "1970-01-02 00:00:00", "1970-01-02T01:00:00+01:00"]
        {
            assert_eq!(parse_time(text), Ok(86_400.0), "{text}");
        }
        let gap_s = parse_time("90m").unwrap() - parse_time("2d").unwrap();
        assert!((gap_s - 167_400.0).abs() < 600.0, "{gap_s}");
        assert!(parse_time("soon").is_err());
    }
}
