//! Carries each evaluation to the store's history. Detection never waits for it.

use super::schedule::{Due, Tracked};
use crate::analyzer::Analyzer;
use crate::snapshot::Snapshot;
use crate::views::JobView;
use anyhow::Result;
use laggard_cases_core::history::{HistoryStatus, NewView, Update, hardware_of, pack};
use laggard_detect::result::JobKey;
use laggard_detect::view::Standing;
use laggard_detect::{Config, Engine};
use laggard_history::rerun::Pace;
use laggard_history::{Survey, Surveyed};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// About this many jobs are stored in a second, and each at least once in the longest wait.
const JOBS_A_SECOND: f64 = 8.0;
const LONGEST_WAIT_S: f64 = 60.0;
/// One transaction ends once it has this many jobs or hosts.
const JOBS_AT_ONCE: usize = 32;
const HOSTS_AT_ONCE: usize = 1024;
const PRUNE_EVERY_S: f64 = 3600.0;
/// How long to leave a store alone that has failed, since each try makes views anew.
const AFTER_FAILURE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Recorder(Mutex<State>);

#[derive(Default)]
struct State {
    jobs: BTreeMap<JobKey, Tracked>,
    status: Arc<HistoryStatus>,
    dropped: u64,
    pruned_s: Option<f64>,
}

impl Recorder {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// As of the last evaluation that could be stored.
    pub fn status(&self) -> Arc<HistoryStatus> {
        self.state().status.clone()
    }

    /// The sightings that were lost because the store did not take them in time.
    pub fn dropped(&self) -> u64 {
        self.state().dropped
    }

    pub fn see(&self, snapshot: &Snapshot, config: &Config) {
        let State { jobs, dropped, .. } = &mut *self.state();
        jobs.values_mut().for_each(Tracked::lose);
        for (job, began_s) in snapshot.jobs() {
            let is_silent =
                snapshot.time_s.is_some_and(|now_s| now_s - job.last_data_s > config.stale_after_s);
            // While the store is down, as many ended jobs may wait as may run.
            let has_room = jobs.len() < 2 * config.max_jobs;
            match jobs.get_mut(&job.key) {
                Some(tracked) => *dropped += tracked.see(job, began_s, is_silent) as u64,
                None if has_room => drop(jobs.insert(job.key.clone(), Tracked::new(job, began_s))),
                None => *dropped += 1,
            }
        }
    }
}

/// All of an update that is quick to take from the engine.
fn sightings_and_hosts(engine: &Engine, due: &Due) -> Update {
    let (job, mut sightings) = (&due.result, due.sightings.clone());
    if let Some(last) = sightings.last_mut() {
        last.pace = engine.profile(&job.key).map(|it| Pace::of(&it, job.host_count, job.gpu_count));
    }
    let surveyed = |host: String| {
        let findings = Vec::from_iter(due.findings.get(&host).cloned());
        let seen = Surveyed {
            was_suspected: due.suspected.contains(&host),
            findings,
            ..Surveyed::default()
        };
        (host, seen)
    };
    let hosts =
        || engine.members(&job.key).into_iter().map(|member| surveyed(member.host)).collect();
    let survey = due.wants_hosts.then(|| Survey { hosts: hosts(), heat_map: None });
    let charged = sightings.iter().flat_map(|seen| &seen.shares).map(|(host, _)| host);
    let named = BTreeSet::from_iter(survey.iter().flat_map(|it| it.hosts.keys()).chain(charged));
    let hardware =
        |host: &String| Some((host.clone(), hardware_of(engine.host(&job.key.cluster, host)?)));
    Update {
        key: job.key.clone(),
        hardware: named.into_iter().filter_map(hardware).collect(),
        sightings,
        survey,
        view: None,
    }
}

fn add_view(update: &mut Update, due: &Due, view: JobView, standings: Vec<Standing>) -> Result<()> {
    let Some(survey) = update.survey.as_mut().filter(|_| view.heat_map.is_some()) else {
        return Ok(());
    };
    if due.wants_survey {
        survey.heat_map.clone_from(&view.heat_map);
    }
    for Standing { host, gpu_uuid, slower } in standings {
        survey.hosts.entry(host).and_modify(|seen| seen.standings.push((gpu_uuid, slower)));
    }
    update.view = Some(NewView {
        time_s: due.result.last_data_s,
        of_incident: due.wants_picture.then_some(due.result.verdict),
        is_last: due.wants_survey,
        body: pack(&view.rounded())?,
    });
    Ok(())
}

/// The whole update at once, from an engine that nothing else waits for.
pub fn update_of(engine: &Engine, due: &Due) -> Result<Update> {
    let (mut update, key) = (sightings_and_hosts(engine, due), &due.result.key);
    if due.wants_survey || due.wants_picture {
        let view = JobView::new(engine, key.clone(), Some(due.result.clone()), None, false);
        add_view(
            &mut update,
            due,
            view,
            if due.wants_survey { engine.standings(key) } else { Vec::new() },
        )?;
    }
    Ok(update)
}

impl Analyzer {
    /// Stores each evaluation, for ever.
    pub async fn keep_recording(self: Arc<Self>) {
        let mut evaluations = self.evaluations();
        while evaluations.changed().await.is_ok() {
            if let Err(error) = self.record().await {
                // A fault of the store has been logged, and shows in the status.
                tracing::debug!("the history was not stored: {error:#}");
                tokio::time::sleep(AFTER_FAILURE).await;
            }
        }
    }

    /// Stores what is due.
    pub async fn record(&self) -> Result<()> {
        let (history, now_s) = (self.cases.history(), (self.clock)());
        let mut reporting = BTreeMap::new();
        for host in self.snapshot().hosts.iter().filter(|host| host.up) {
            *reporting.entry(host.cluster.clone()).or_default() += 1;
        }
        if !reporting.is_empty() {
            history.hear(&reporting).await?;
        }
        let every_s = (self.recorder.state().jobs.len() as f64 / JOBS_A_SECOND).min(LONGEST_WAIT_S);
        self.store_jobs(every_s).await?;
        history.review().await?;
        self.recorder.state().status = Arc::new(history.status().await?);
        if self.recorder.state().pruned_s.is_none_or(|pruned_s| now_s - pruned_s >= PRUNE_EVERY_S) {
            history.prune(self.config.history).await?;
            self.recorder.state().pruned_s = Some(now_s);
        }
        Ok(())
    }

    /// Stores each job whose waiting sightings span `every_s`, or that is due for another reason.
    pub async fn store_jobs(&self, every_s: f64) -> Result<()> {
        let mut all = self.jobs_due(every_s);
        while !all.is_empty() {
            let (mut batch, mut hosts) = (Vec::new(), 0);
            while let Some(due) =
                all.pop_if(|_| batch.len() < JOBS_AT_ONCE && hosts < HOSTS_AT_ONCE)
            {
                hosts += due.result.host_count;
                batch.push(due);
            }
            let batch = Arc::new(batch);
            self.cases.history().save(&self.updates(batch.clone()).await?).await?;
            let jobs = &mut self.recorder.state().jobs;
            for due in &*batch {
                jobs.entry(due.result.key.clone()).and_modify(|tracked| tracked.has_stored(due));
            }
        }
        Ok(())
    }

    fn jobs_due(&self, every_s: f64) -> Vec<Due> {
        let unstored_s = (self.clock)() - LONGEST_WAIT_S - 2.0 * self.config.cases.lease_s;
        let (jobs, mut all) = (&mut self.recorder.state().jobs, Vec::new());
        jobs.retain(|key, tracked| {
            match self.cases.stands_by(&key.cluster) {
                true => tracked.leave_to_another(unstored_s),
                false => all.extend(tracked.due(&self.config.detect, every_s)),
            }
            !tracked.is_done()
        });
        all
    }

    /// The costly parts take their turns with readers.
    async fn updates(&self, batch: Arc<Vec<Due>>) -> Result<Vec<Update>> {
        let all = batch.clone();
        let quick = move |engine: &Engine| {
            Vec::from_iter(all.iter().map(|due| sightings_and_hosts(engine, due)))
        };
        let mut updates = Vec::new();
        for (mut update, due) in self.read_engine(quick).await?.into_iter().zip(&*batch) {
            if due.wants_survey || due.wants_picture {
                let (key, due) = (update.key.clone(), due.clone());
                let view = self.make_view(key.clone(), Some(due.result.clone())).await?;
                let standings = match due.wants_survey {
                    true => self.read_engine(move |engine| engine.standings(&key)).await?,
                    false => Vec::new(),
                };
                let add = move || add_view(&mut update, &due, view, standings).map(|()| update);
                update = self.readers.render(add).await??;
            }
            updates.push(update);
        }
        Ok(updates)
    }
}
