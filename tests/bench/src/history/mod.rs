//! What months of history cost: the store's size, and how long a real analyzer takes to answer from it.

mod past;

use crate::scale::{self, http::get};
use anyhow::{Context, Result, ensure};
use laggard_cases_core::{Cases, Config, Location, Setup};
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

const DAY_S: f64 = 86_400.0;
const JOBS_AT_ONCE: usize = 200;
const TRIES: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 90, value_parser = clap::value_parser!(u16).range(1..=90))]
    days: u16,
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u16).range(64..))]
    hosts: u16,
    #[arg(long, default_value_t = 100_000, value_parser = clap::value_parser!(u32).range(100..=250_000))]
    jobs: u32,
    /// A file with the URL of an empty PostgreSQL database to use, whose size is then not measured
    #[arg(long, value_name = "FILE")]
    database_url_file: Option<PathBuf>,
    /// The analyzer to measure [default: the release build, made now]
    #[arg(long, value_name = "PATH")]
    laggard: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let laggard = scale::analyzer(args.laggard.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    println!("{}", serde_json::to_string_pretty(&runtime.block_on(measure(&args, &laggard))?)?);
    Ok(())
}

async fn measure(args: &Args, laggard: &Path) -> Result<Value> {
    let (folder, now_s) = (tempfile::tempdir()?, SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64());
    let data = folder.path().join("data");
    let database_url_file =
        args.database_url_file.as_deref().map(Path::canonicalize).transpose()?;
    let settings = database_url_file
        .iter()
        .map(|file| format!("[cases]\ndatabase_url_file = {}\n", json!(file)));
    std::fs::write(folder.path().join("laggard.toml"), String::from_iter(settings))?;
    let started = Instant::now();
    let stints =
        fill(Config { database_url_file, ..Config::default() }.location(&data)?, args, now_s)
            .await?;
    let filled_s = started.elapsed().as_secs_f64();
    let size_mib = std::fs::metadata(data.join("laggard.db")).ok().map(|file| file.len() >> 20);

    let started = Instant::now();
    let (mut server, address) = scale::serve_in(laggard, folder).await?;
    while get(address, "/api/v1/cases").await.is_err() {
        server.check_running()?;
        ensure!(
            started.elapsed() < Duration::from_secs(120),
            "the store did not open:\n{}",
            server.log()?
        );
    }
    let opened_s = started.elapsed().as_secs_f64();
    let longest_s = time_answers(address, now_s - f64::from(args.days) * DAY_S, now_s).await?;
    Ok(json!({
        "days": args.days, "hosts": args.hosts, "jobs": args.jobs, "stints": stints,
        "filled_s": filled_s, "size_mib": size_mib, "opened_s": opened_s, "longest_s": longest_s,
    }))
}

/// Through the code that the analyzer stores with. Gives the sum of the jobs' hosts.
async fn fill(store: Location, args: &Args, now_s: f64) -> Result<usize> {
    let (clock, on_entry) = (Arc::new(move || now_s), Arc::new(|_: &_| {}));
    let config = Config::default();
    let cases = Cases::new(Setup {
        config,
        detect: Default::default(),
        store,
        clock,
        scheduler: None,
        provider: None,
        on_entry,
    });
    let mut past =
        past::Past::new(args.hosts.into(), args.jobs, f64::from(args.days) * DAY_S, now_s)?;
    let mut stints = 0;
    for first in (0..args.jobs).step_by(JOBS_AT_ONCE) {
        let updates =
            Vec::from_iter((first..args.jobs).take(JOBS_AT_ONCE).map(|number| past.job(number)));
        stints += updates.iter().map(|update| update.hardware.len()).sum::<usize>();
        cases.history().save(&updates).await?;
    }
    cases.history().hear(&[("default".into(), args.hosts.into())].into()).await?;
    cases.history().review().await?;
    cases.close().await;
    Ok(stints)
}

/// The longest of a few tries of each view, the first included.
async fn time_answers(
    address: SocketAddr,
    since_s: f64,
    now_s: f64,
) -> Result<BTreeMap<&'static str, f64>> {
    let mut longest_s = BTreeMap::new();
    let mut time = async |name, path: String| {
        let mut body = String::new();
        for _ in 0..TRIES {
            let started = Instant::now();
            body = get(address, &format!("/api/v1/{path}")).await?;
            let longest = longest_s.entry(name).or_insert(0.0_f64);
            *longest = longest.max((started.elapsed().as_secs_f64() * 1e3).round() / 1e3);
        }
        anyhow::Ok(body)
    };
    let report: Value = serde_json::from_str(
        &time("report, all days", format!("report?since_s={since_s}")).await?,
    )?;
    let offender = report["hosts"][0]["host"].as_str().context("the report names no host")?;
    let host = past::host_name(7);
    for (name, path) in [
        ("report, a week", "report".into()),
        ("report as CSV", format!("report.csv?since_s={since_s}")),
        ("history, a day", format!("history?since_s={}", now_s - DAY_S)),
        (
            "history, the first day",
            format!("history?since_s={since_s}&until_s={}", since_s + DAY_S),
        ),
        ("search for one host", format!("history?since_s={since_s}&find={host}")),
        (
            "search for ten hosts",
            format!("history?since_s={since_s}&find={}", &host[..past::NUMBER_END - 1]),
        ),
        ("search for all hosts", format!("history?since_s={since_s}&find=gpu")),
        ("search for nothing", format!("history?since_s={since_s}&find=nothing")),
        ("the costliest job", format!("history/job?run={}", report["jobs"][0]["run"])),
        ("a job on all hosts", "history/job?run=1".into()),
        ("that job as a file", "history/job.html?run=1".into()),
        ("a host", format!("history/host?host={offender}")),
    ] {
        time(name, path).await?;
    }
    Ok(longest_s)
}
