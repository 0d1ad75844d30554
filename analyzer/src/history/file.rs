//! A past job, or a case's evidence, as the page draws it and as one file.

use crate::page;
use crate::views::JobView;
use anyhow::Result;
use laggard_cases_core::bundle;
use laggard_cases_core::history::{KeptView, PastRun};
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

/// A job's view as it was when a case's evidence was taken.
#[derive(Serialize, ToSchema)]
pub struct EvidenceView {
    #[serde(flatten)]
    pub view: JobView,
    pub view_s: f64,
    /// Always true: its times are times of day, unlike a recording's.
    wall_clock: bool,
}

impl EvidenceView {
    /// The verdict is the one that was recorded, and the charts are drawn from the bundle's window.
    pub fn of_bundle(bundle: impl std::io::Read) -> Result<EvidenceView> {
        let (engine, replayed) = bundle::open(bundle)?;
        let job = replayed.recorded;
        let view_s = job.last_data_s;
        Ok(EvidenceView {
            view: JobView::new(&engine, job.key.clone(), Some(job), None, false),
            view_s,
            wall_clock: true,
        })
    }
}

/// A page for each view, of which the first also has the whole run.
pub fn of_run(past: PastRun, views: Vec<KeptView>) -> serde_json::Result<String> {
    let page = |KeptView { number, time_s, mut view }| {
        view.extend([("view_number".into(), json!(number)), ("view_s".into(), json!(time_s))]);
        Value::Object(view)
    };
    let mut pages = Vec::from_iter(views.into_iter().map(page));
    if pages.is_empty() {
        pages.push(json!({"key": past.run.key}));
    }
    pages.iter_mut().for_each(|page| page["wall_clock"] = true.into());
    pages[0]["past"] = serde_json::to_value(past)?;
    page::standalone(&pages)
}
