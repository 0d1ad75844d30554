//! The week before the demo starts.
//!
//! The detector judges the first minutes of each job. What it found then stands for the job's
//! remaining hours, which would take too long to play.

use super::script::{self, PastJob};
use crate::analyzer::Analyzer;
use crate::history::{Tracked, update_of};
use anyhow::{Context, Result};
use laggard_cases_core::history::Update;
use laggard_detect::{Config, Engine};
use laggard_history::Sighting;
use laggard_simulator::Job;
use tokio::task::spawn_blocking;

const PLAYED_S: u32 = 100;
const REPORT_S: u32 = 5;
/// A job that hangs has been named by the end of what is played.
const HANG_AFTER_S: f64 = 30.0;
/// How many times the last finding is repeated over a job's life.
const REPEATS: u32 = 60;

pub async fn remember(analyzer: &Analyzer, until_s: f64) -> Result<()> {
    let mut jobs = script::past_week(until_s);
    let second_half = jobs.split_off(jobs.len() / 2);
    let play_all = |jobs: Vec<PastJob>| {
        spawn_blocking(|| jobs.into_iter().map(play).collect::<Result<Vec<_>>>())
    };
    for half in [play_all(jobs), play_all(second_half)] {
        for updates in half.await?? {
            analyzer.cases.history().save(&updates).await?;
        }
    }
    Ok(analyzer.cases.history().review().await?)
}

fn play(PastJob { spec, length_s, hangs }: PastJob) -> Result<Vec<Update>> {
    let config = Config { hang_after_s: HANG_AFTER_S, ..Config::default() };
    let (start_s, mut engine, mut tracked) =
        (spec.start_s, Engine::new(config.clone()), None::<Tracked>);
    let mut job = Job::new(spec);
    for age_s in (REPORT_S..=PLAYED_S).step_by(REPORT_S as usize) {
        let (now_s, stopped_s) =
            (start_s + f64::from(age_s), f64::from(age_s) - f64::from(PLAYED_S) / 2.0);
        for mut batch in job.advance(now_s) {
            if hangs && stopped_s > 0.0 {
                script::hang(&mut batch, stopped_s);
            }
            engine.ingest(&batch, now_s)?;
        }
        for result in
            (age_s % (2 * REPORT_S) == 0).then(|| engine.evaluate(now_s).jobs).into_iter().flatten()
        {
            let began_s = engine.began_s(&result);
            tracked
                .get_or_insert_with(|| Tracked::new(&result, began_s))
                .see(&result, began_s, false);
        }
    }
    let mut tracked = tracked.context("a simulated job was not seen")?;
    tracked.lose();
    let due = tracked.due(&config, 0.0).context("a simulated job left nothing to store")?;
    let mut first = update_of(&engine, &due)?;

    let last = first.sightings.last().context("a simulated job has no verdict")?.clone();
    let later = |repeat: u32| Sighting {
        time_s: last.time_s + length_s * f64::from(repeat) / f64::from(REPEATS),
        ..last.clone()
    };
    first.sightings.extend((1..=REPEATS).map(later));
    let mut rest = Update { sightings: vec![later(REPEATS)], view: None, ..first.clone() };
    if let Some(map) = rest.survey.as_mut().and_then(|survey| survey.heat_map.as_mut()) {
        (map.start_s, map.end_s) = (map.end_s, map.end_s + length_s);
        for row in &mut map.rows {
            let recent = row.cells.split_off(row.cells.len() * 2 / 3);
            row.cells = recent.into_iter().filter(Option::is_some).collect();
        }
    }
    Ok(vec![first, rest])
}
