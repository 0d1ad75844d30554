//! The file that `laggard analyze --html` writes.
//!
//! The detector holds one window, and a recording may be far longer. So each fault is pictured as
//! the replay passes it.

use crate::page;
use crate::proposal::propose_reports;
use crate::views::{JobView, MAX_DESCRIBED};
use anyhow::{Context, Result, ensure};
use laggard_detect::Engine;
use laggard_detect::result::{Document, JobKey, JobResult};
use laggard_detect::view::{HeatMap, Step};
use laggard_history::gpus_lost;
use serde::Serialize;
use std::collections::BTreeMap;
use std::io::Read;
use std::path::Path;

/// A fault is pictured until it fills this share of the window. The rest shows the time before it.
const FAULT_SHARE: f64 = 0.8;

/// Refuses to write over anything but a page, as `--html a.csv b.csv` would.
pub fn check_target(path: &Path) -> Result<()> {
    let mut start = Vec::new();
    if path.is_file() {
        let read = std::fs::File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
        read.with_context(|| format!("cannot read {}", path.display()))?;
    }
    ensure!(
        start.is_empty() || page::is_page(&start),
        "--html would overwrite {}, which is not a page; give it the name of a new file",
        path.display()
    );
    Ok(())
}

/// A window of a job, as it was at `data_s`.
struct Picture {
    view: JobView,
    data_s: f64,
}

/// A suspect's picture, with when its fault began and when it was first named.
struct Fault {
    host: String,
    onset_s: f64,
    named_s: f64,
    picture: Picture,
}

#[derive(Default)]
struct JobPictures {
    /// Kept only while the job has had no suspect.
    latest: Option<Picture>,
    /// In the order in which they were named.
    faults: Vec<Fault>,
}

#[derive(Default)]
pub struct Pictures(BTreeMap<JobKey, JobPictures>);

/// A job's page. Its own charts are those of its first fault.
#[derive(Serialize)]
struct Page {
    #[serde(flatten)]
    view: JobView,
    /// Empty unless its faults lie too far apart for one window.
    spells: Vec<Spell>,
}

/// The charts of one window, with the suspects that it shows.
#[derive(Serialize)]
struct Spell {
    hosts: Vec<String>,
    onset_s: f64,
    steps: Vec<Step>,
    heat_map: Option<HeatMap>,
    #[serde(skip)]
    until_s: f64,
}

impl JobPictures {
    fn take(&mut self, engine: &Engine, job: &JobResult, on_compute_engine: bool) {
        let picture = |host: Option<&str>| {
            let mut shown = job.clone();
            shown.suspects.retain(|suspect| Some(&*suspect.host) == host);
            propose_reports(&mut shown);
            let view = JobView::new(engine, job.key.clone(), Some(shown), host, on_compute_engine);
            Picture { view, data_s: job.last_data_s }
        };
        let shown_s = FAULT_SHARE * engine.config().window_s;
        for Fault { host, onset_s, picture: known, .. } in &mut self.faults {
            if known.data_s < job.last_data_s && job.last_data_s - *onset_s < shown_s {
                let mut later = picture(Some(host));
                // A host that has recovered is still a suspect of the recording.
                for (now, then) in later.view.hosts.iter_mut().zip(&mut known.view.hosts) {
                    now.report_command = then.report_command.take();
                    now.report_consequence = then.report_consequence;
                }
                *known = later;
            }
        }
        for suspect in &job.suspects {
            let is_new = self.faults.iter().all(|fault| fault.host != suspect.host);
            if is_new && self.faults.len() < MAX_DESCRIBED {
                self.faults.push(Fault {
                    host: suspect.host.clone(),
                    onset_s: job.first_data_s + suspect.onset_after_s,
                    named_s: job.last_data_s,
                    picture: picture(Some(&suspect.host)),
                });
            }
        }
        if self.faults.is_empty()
            && self.latest.as_ref().is_none_or(|it| it.data_s < job.last_data_s)
        {
            self.latest = Some(picture(None));
        }
    }

    /// Under the verdict of the whole recording.
    fn page(self, engine: &Engine, job: &JobResult, is_reportable: impl Fn(&str) -> bool) -> Page {
        let blank = || JobView::new(engine, job.key.clone(), None, None, false);
        let mut view = self.latest.map_or_else(blank, |picture| picture.view);
        let mut spells: Vec<Spell> = Vec::new();
        for Fault { host, onset_s, named_s, picture } in self.faults {
            let JobView { hosts, steps, heat_map, .. } = picture.view;
            let suspect = job.suspects.iter().find(|suspect| suspect.host == host);
            view.hosts.extend(hosts.into_iter().map(|mut shown| {
                let is_proposed = suspect.is_some_and(|it| it.proposed_report.is_some());
                shown.report_command.take_if(|_| !(is_proposed && is_reportable(&host)));
                shown
            }));
            match spells.last_mut().filter(|spell| named_s <= spell.until_s) {
                Some(spell) => spell.hosts.push(host),
                None => {
                    let until_s = picture.data_s;
                    spells.push(Spell { hosts: vec![host], onset_s, steps, heat_map, until_s });
                }
            }
        }
        if let Some(first) = spells.first() {
            (view.steps, view.heat_map) = (first.steps.clone(), first.heat_map.clone());
        }
        if spells.len() == 1 {
            spells.clear();
        }
        (view.job, view.gpus_lost) = (Some(job.clone()), Some(gpus_lost(job)));
        view.began_s = Some(engine.began_s(job));
        Page { view, spells }
    }
}

impl Pictures {
    /// Takes one evaluation.
    pub fn take(&mut self, engine: &Engine, document: &Document, on_compute_engine: bool) {
        for job in &document.jobs {
            self.0.entry(job.key.clone()).or_default().take(engine, job, on_compute_engine);
        }
    }

    /// Writes the pages of the recording's jobs, worst first.
    pub fn write(
        mut self,
        path: &Path,
        engine: &Engine,
        document: &Document,
        is_reportable: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let mut jobs: Vec<_> = document.jobs.iter().collect();
        jobs.sort_by_key(|job| job.verdict);
        let page = |job: &JobResult| {
            self.0.remove(&job.key).unwrap_or_default().page(engine, job, &is_reportable)
        };
        let pages: Vec<_> = jobs.into_iter().map(page).collect();
        std::fs::write(path, page::standalone(&pages)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
