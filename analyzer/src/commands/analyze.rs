//! `laggard analyze`.

use crate::config::Config;
use crate::proposal::propose_reports;
use crate::views::{JobView, has_host};
use crate::{page, text};
use anyhow::{Context, Result, ensure};
use laggard_detect::Engine;
use laggard_detect::result::{Document, JobKey, JobResult, NotNamed};
use laggard_import::Progress;
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Tables (CSV, plain or gzipped), profiler output, or folders of them; - is standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The TOML configuration, of which [detect] and the choice of provider are used
    #[arg(long, value_name = "FILE", env = "LAGGARD_CONFIG")]
    config: Option<PathBuf>,
    /// Also write the jobs' pages as one file, to attach to a ticket
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also say why this host was named or was not, in each of its jobs
    #[arg(long, value_name = "HOST")]
    why: Option<String>,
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
    let config = Config::load(args.config.as_deref())?;
    let recording = laggard_import::load(&args.paths, Progress::Terminal)?;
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
    let on_compute_engine = config.is_on_compute_engine();
    let mut outcome =
        recording.replay_watched(&config.detect, Progress::Terminal, |engine, found| {
            if args.html.is_some() {
                pictures.take(engine, found, on_compute_engine);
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
        std::fs::write(path, page::standalone(&pictures.finish(document))?)
            .with_context(|| format!("cannot write {}", path.display()))?;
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
        if on_compute_engine {
            text::report_commands(&mut out, &job)?;
        }
        why.iter().try_for_each(|why| text::why(&mut out, why))?;
    }
    super::print(if out.is_empty() { "The files hold no job.\n" } else { &out })
}

/// Each job's latest window that still shows its fault, if it had one.
#[derive(Default)]
struct Pictures(BTreeMap<JobKey, Picture>);

struct Picture {
    view: JobView,
    data_s: f64,
    onset_s: Option<f64>,
}

impl Pictures {
    fn take(&mut self, engine: &Engine, document: &Document, on_compute_engine: bool) {
        for job in &document.jobs {
            let earlier = self.0.get(&job.key);
            let onset_s =
                job.suspects.iter().map(|it| job.first_data_s + it.onset_after_s).reduce(f64::min);
            let onset_s = onset_s.or(earlier.and_then(|it| it.onset_s));
            let shows_fault = !job.suspects.is_empty()
                || onset_s
                    .is_none_or(|onset_s| job.last_data_s - onset_s < engine.config().window_s);
            if !shows_fault || earlier.is_some_and(|it| job.last_data_s <= it.data_s) {
                continue;
            }
            let mut shown = job.clone();
            propose_reports(&mut shown);
            // Hosts that have recovered are still to be compared.
            let former =
                earlier.and_then(|it| it.view.job.as_ref()).map_or(&[][..], |it| &it.suspects);
            let recovered =
                former.iter().filter(|old| job.suspects.iter().all(|it| it.host != old.host));
            shown.suspects.extend(recovered.cloned());
            let view = JobView::new(engine, job.key.clone(), Some(shown), None, on_compute_engine);
            self.0.insert(job.key.clone(), Picture { view, data_s: job.last_data_s, onset_s });
        }
    }

    /// Under the verdicts of the whole recording, worst first.
    fn finish(mut self, document: &Document) -> Vec<JobView> {
        let mut jobs: Vec<_> = document.jobs.iter().collect();
        jobs.sort_by_key(|job| job.verdict);
        let views = jobs.into_iter().filter_map(|job| {
            let view = self.0.remove(&job.key)?.view;
            Some(JobView {
                gpus_lost: Some(crate::snapshot::gpus_lost(job)),
                job: Some(job.clone()),
                ..view
            })
        });
        views.collect()
    }
}
