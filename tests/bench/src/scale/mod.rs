//! What a real `laggard serve` costs under a whole fleet's reports.

mod agents;
mod fleet;
pub mod http;
mod process;
mod prometheus;
mod readers;
mod template;
mod trial;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fleet::Fleet;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use trial::Figures;
pub use trial::serve_in;

const SMALL_JOB_HOSTS: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// The hosts of the fleet, each with 8 GPUs and 8 ports
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(2..=25_000))]
    hosts: u32,
    /// How the fleet is divided into jobs
    #[arg(long, value_delimiter = ',', default_value = "giant,small")]
    shapes: Vec<Shape>,
    /// How long to measure once the window is full
    #[arg(long, default_value_t = 60, value_parser = clap::value_parser!(u64).range(20..=86_400))]
    seconds: u64,
    /// Then measure for as long again with this many open pages, for how long pushes wait
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=1000))]
    readers: u32,
    /// The analyzer to measure [default: the release build, made now]
    #[arg(long, value_name = "PATH")]
    laggard: Option<PathBuf>,
    /// Also measure Prometheus on as many hosts. Its window takes ten minutes to fill
    #[arg(long, value_name = "PATH", num_args = 0..=1, default_missing_value = "prometheus")]
    prometheus: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Shape {
    /// One job on all hosts
    Giant,
    /// Jobs of 32 hosts
    Small,
}

#[derive(Serialize)]
struct Outcome {
    hosts: u32,
    #[serde(flatten)]
    worse: Figures,
    shapes: BTreeMap<Shape, Figures>,
    prometheus: Option<prometheus::Figures>,
    /// The machine's, over the last five minutes, with the benchmark itself.
    load_average: f64,
}

pub fn run(args: Args) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let needed = u64::from(args.hosts) * if args.prometheus.is_some() { 3 } else { 1 }
        + u64::from(args.readers)
        + 256;
    ensure!(
        maximum.is_none_or(|files| files >= needed),
        "this needs {needed} open files: raise `ulimit -Hn`"
    );
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let laggard = analyzer(args.laggard.as_deref())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, measure(&args, &laggard))?;
    if args.json {
        println!("{}", serde_json::to_string_pretty(&outcome)?);
    } else {
        print_table(&outcome);
    }
    Ok(())
}

/// The program that was named, or else the release build.
pub fn analyzer(named: Option<&Path>) -> Result<PathBuf> {
    named.map_or_else(build, |path| {
        path.canonicalize().with_context(|| format!("no {}", path.display()))
    })
}

fn build() -> Result<PathBuf> {
    let output = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()))
        .args(["build", "--release", "--workspace", "--bin", "laggard"])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo: name a built analyzer with --laggard")?;
    ensure!(output.status.success(), "the analyzer did not build");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let program = |message: serde_json::Value| Some(message["executable"].as_str()?.into());
    messages.flatten().find_map(program).context("cargo built no analyzer")
}

async fn measure(args: &Args, laggard: &Path) -> Result<Outcome> {
    let (hosts, length) = (args.hosts as usize, Duration::from_secs(args.seconds));
    let ours = async {
        let mut shapes = BTreeMap::new();
        for &shape in &args.shapes {
            eprintln!("{shape:?}: {hosts} hosts resend ten minutes of reports");
            let job_hosts = if shape == Shape::Giant { hosts } else { SMALL_JOB_HOSTS };
            shapes.insert(
                shape,
                trial::run(laggard, Fleet::new(hosts, job_hosts), length, args.readers).await?,
            );
        }
        Ok(shapes)
    };
    let theirs = async {
        let Some(program) = &args.prometheus else { return Ok(None) };
        prometheus::run(program, hosts, length).await.map(Some)
    };
    let (shapes, prometheus) = tokio::try_join!(ours, theirs)?;
    let worse = shapes.values().cloned().reduce(|a, b| a.worse(&b)).context("no shape was run")?;
    let load = std::fs::read_to_string("/proc/loadavg")?;
    let load_average = load.split(' ').nth(1).unwrap_or_default().parse()?;
    Ok(Outcome { hosts: args.hosts, worse, shapes, prometheus, load_average })
}

fn print_table(outcome: &Outcome) {
    println!("{} simulated hosts, load average {}", outcome.hosts, outcome.load_average);
    println!(
        "            cores    MiB  p99 evaluation  in resend  dropped  named  wrongly  suspects back"
    );
    for (shape, it) in &outcome.shapes {
        println!(
            "{:<10} {:6.3} {:6.0} {:13.3} s {:8.3} s {:8} {:>6} {:8} {:>14}",
            format!("{shape:?}"),
            it.cores,
            it.rss_mib,
            it.evaluation_p99_s,
            it.resend_evaluation_s,
            it.reports_dropped,
            format!("{}/{}", it.stragglers_named, it.stragglers_planted),
            it.healthy_hosts_named,
            it.suspects_back_s.map_or("never".into(), |seconds| format!("{seconds:.0} s")),
        );
    }
    for (shape, it) in &outcome.shapes {
        if let Some(read) = &it.with_readers {
            println!(
                "{shape:?}: a push waits {:.2} s at most, and {:.2} s with {} open pages, whose answers take {:.2} s at most",
                it.longest_push_s, read.longest_push_s, read.readers, read.longest_answer_s
            );
        }
    }
    if let Some(it) = &outcome.prometheus {
        println!("Prometheus {:6.3} {:6.0}", it.cores, it.rss_mib);
    }
}
