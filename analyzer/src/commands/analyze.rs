//! `laggard analyze`.

use crate::config::Config;
use crate::proposal::propose_reports;
use crate::report::{self, Pictures};
use crate::views::has_host;
use crate::{scraped, text};
use anyhow::{Result, ensure};
use laggard_detect::result::{JobResult, NotNamed};
use laggard_import::Progress;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Traces, Flight Recorder dumps, logs and tables, or folders or archives of them; - is standard input
    #[arg(required_unless_present_any = ["prometheus", "from"], value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The TOML configuration, of which [detect], [prometheus] and the choice of provider are used
    #[arg(long, value_name = "FILE", env = "LAGGARD_CONFIG")]
    config: Option<PathBuf>,
    /// Also write the jobs' pages as one file, to attach to a ticket
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also say why this host was named or was not, in each of its jobs
    #[arg(long, value_name = "HOST")]
    why: Option<String>,
    #[command(flatten)]
    prometheus: scraped::Flags,
    #[command(flatten)]
    range: scraped::Range,
}

/// A job's result, with the answer to `--why` if that host is one of its own.
#[derive(Serialize)]
struct Answer<'a> {
    #[serde(flatten)]
    job: &'a JobResult,
    #[serde(skip_serializing_if = "Option::is_none")]
    why: Option<NotNamed>,
}

pub fn run(args: Args, json: bool) -> Result<()> {
    let mut config = Config::load(args.config.as_deref())?;
    args.html.as_deref().map_or(Ok(()), report::check_target)?;
    let asks_prometheus = args.prometheus.names_a_server() || args.range.is_given();
    args.prometheus.apply(&mut config.prometheus)?;
    let recording = match asks_prometheus {
        true => args.range.load(&config.prometheus, &args.paths)?,
        false => laggard_import::load(&args.paths, Progress::Terminal)?,
    };
    let asked = args.why.as_deref();
    if let Some(host) = asked {
        let hosts = recording.hosts();
        ensure!(
            hosts.iter().any(|known| **known == *host),
            "the files have no host {}; they have {}",
            text::plain(host),
            text::list(hosts)
        );
    }
    let (mut pictures, mut jobs_of_asked) = (Pictures::default(), BTreeSet::new());
    let is_reportable = |host: &str| config.is_on_compute_engine() && !recording.is_guessed(host);
    let mut outcome =
        recording.replay_watched(&config.detect, Progress::Terminal, |engine, found| {
            if args.html.is_some() {
                pictures.take(engine, found, config.is_on_compute_engine());
            }
            for job in &found.jobs {
                if !jobs_of_asked.contains(&job.key)
                    && asked.is_some_and(|it| has_host(engine, job, it))
                {
                    jobs_of_asked.insert(job.key.clone());
                }
            }
        });
    for warning in &outcome.warnings {
        eprintln!("laggard: warning: {warning}");
    }
    outcome.document.jobs.iter_mut().for_each(propose_reports);
    let document = &outcome.document;
    if let Some(path) = &args.html {
        pictures.write(path, &outcome.engine, document, is_reportable)?;
    }
    let answers = document.jobs.iter().map(|job| {
        let asked = asked.filter(|_| jobs_of_asked.contains(&job.key));
        Answer { job, why: asked.map(|host| job.why(host)) }
    });
    if json {
        return super::print_json(&BTreeMap::from([("jobs", Vec::from_iter(answers))]));
    }
    let mut out = String::new();
    for Answer { job, why } in answers {
        out += if out.is_empty() { "" } else { "\n" };
        // Standard error has the recording's warnings already.
        let mut job = job.clone();
        job.warnings.retain(|warning| !outcome.warnings.contains(warning));
        text::answer(&mut out, &job)?;
        text::report_commands(&mut out, &job, is_reportable)?;
        why.iter().try_for_each(|why| text::why(&mut out, why))?;
    }
    super::print(if out.is_empty() { "The files hold no job.\n" } else { &out })
}
