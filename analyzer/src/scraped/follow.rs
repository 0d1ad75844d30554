//! Polls Prometheus, and gives the engine what agents on its hosts would have sent.

use super::Settings;
use super::client::Client;
use super::jobs::Jobs;
use crate::analyzer::Analyzer;
use crate::clock::time_of_day_s;
use crate::text::plain;
use anyhow::{Result, anyhow, bail, ensure};
use laggard_cases_core::Scheduler;
use laggard_import::exporters::Feed;
use laggard_telemetry::report::{Batch, Host};
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Each poll reaches this far back into the one before, for samples that were stored late.
const OVERLAP_S: f64 = 45.0;
/// The window is caught up with in stretches of this length, which bounds the memory.
const STRETCH_S: f64 = 150.0;
/// An agent has stopped once it has been silent for this many times `stale_after_s`.
const AGENT_SILENCE: f64 = 2.0;

/// What the rest of the analyzer and the poller tell each other.
#[derive(Default)]
pub struct Following {
    /// Why the latest poll failed. The outer `None` is for no poll yet.
    outcome: Mutex<Option<Option<String>>>,
    /// When each agent of the cluster was last heard. The engine has admitted each.
    agents: Mutex<HashMap<String, f64>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Following {
    pub fn is_up(&self) -> Option<bool> {
        lock(&self.outcome).as_ref().map(Option::is_none)
    }

    pub fn error(&self) -> Option<String> {
        lock(&self.outcome).clone().flatten()
    }

    pub fn hear_agent(&self, settings: &Settings, host: &Host, now_s: f64) {
        let cluster = if host.cluster.is_empty() { "default" } else { &host.cluster };
        if settings.url.is_some() && cluster == settings.cluster {
            lock(&self.agents).insert(host.name.clone(), now_s);
        }
    }
}

/// A blocking client cannot be made within the async runtime.
fn client(settings: &Settings) -> Result<Client> {
    let made = std::thread::scope(|scope| scope.spawn(|| Client::new(settings)).join());
    made.map_err(|_| anyhow!("cannot make a client for Prometheus"))?
}

/// Says whether the settings can be used, if they name a server.
pub fn check(settings: &Settings) -> Result<()> {
    settings.url.as_ref().map_or(Ok(()), |_| client(settings).map(drop))
}

/// Polls for as long as the program runs, if the settings name a server.
pub fn follow(analyzer: &Arc<Analyzer>, scheduler: Option<Arc<dyn Scheduler>>) -> Result<()> {
    let settings = &analyzer.config.prometheus;
    if settings.url.is_none() {
        return Ok(());
    }
    // A host must be heard of twice before it would count as silent.
    let poll_s = settings.poll_s.min(analyzer.config.detect.stale_after_s / 2.0);
    let mut poller = Poller {
        client: client(settings)?,
        analyzer: analyzer.clone(),
        jobs: Jobs::new(scheduler, tokio::runtime::Handle::current()),
        feed: Feed::default(),
        done_s: f64::MIN,
    };
    std::thread::Builder::new().name("prometheus".into()).spawn(move || {
        loop {
            let began = Instant::now();
            let outcome = poller.poll();
            poller.tell(outcome);
            std::thread::sleep(Duration::from_secs_f64(poll_s).saturating_sub(began.elapsed()));
        }
    })?;
    Ok(())
}

struct Poller {
    analyzer: Arc<Analyzer>,
    client: Client,
    jobs: Jobs,
    feed: Feed,
    /// Up to when Prometheus's data has been passed on.
    done_s: f64,
}

impl Poller {
    /// A stretch is passed on whole or not at all. Hosts then fall silent, as if their agents had.
    fn poll(&mut self) -> Result<()> {
        let config = &self.analyzer.config;
        let end_s = time_of_day_s() - config.prometheus.delay_s;
        let mut done_s = self.done_s.max(end_s - config.detect.window_s);
        let mut refusal = Ok(());
        self.jobs.start(end_s);
        while done_s < end_s {
            let (from_s, until_s) = (done_s - OVERLAP_S, end_s.min(done_s - OVERLAP_S + STRETCH_S));
            self.feed.scrapes.discard();
            self.client.fetch(&mut self.feed.scrapes, from_s, until_s)?;
            if let Some(why) = self.feed.scrapes.partial() {
                bail!("Prometheus gave only part of its data: {:.300}", plain(why));
            }
            let batches = self.feed.advance(until_s, |host, labels| self.jobs.of(host, labels));
            (done_s, self.done_s) = (until_s, until_s);
            // One job that is over a limit must not hold up all the others.
            refusal = refusal.and(self.deliver(batches));
        }
        refusal?;
        if let Some(namesakes) = self.feed.scrapes.namesakes() {
            bail!(plain(&namesakes));
        }
        ensure!(self.client.has_found_gpus(), "Prometheus has no recent metric of dcgm-exporter");
        Ok(())
    }

    fn deliver(&self, batches: Vec<Batch>) -> Result<()> {
        let Analyzer { config, clock, engine, following, .. } = &*self.analyzer;
        let Settings { cluster, delay_s, .. } = &config.prometheus;
        let mut engine = engine.blocking_lock();
        let (now_s, sent_s) = (clock(), time_of_day_s());
        let mut agents = lock(&following.agents);
        agents.retain(|_, heard_s| now_s - *heard_s < AGENT_SILENCE * config.detect.stale_after_s);
        // An agent and an exporter may spell their host's name differently.
        let known = agents.keys().filter_map(|name| engine.host(cluster, name));
        let agents_gpus: HashSet<_> = known.flat_map(|host| host.gpu_uuids.clone()).collect();
        let has_no_agent = |batch: &Batch| {
            let uuid = self.feed.gpu_uuid(&batch.host.name);
            !agents.contains_key(&batch.host.name)
                && !uuid.is_some_and(|it| agents_gpus.contains(it))
        };
        let mut outcome = Ok(());
        for mut batch in batches.into_iter().filter(has_no_agent) {
            (batch.host.cluster, batch.sent_s) = (cluster.clone(), sent_s);
            // Data that is always this old is as fresh as it can be.
            for report in &mut batch.reports {
                (report.start_s, report.end_s) = (report.start_s + delay_s, report.end_s + delay_s);
            }
            outcome = outcome.and(engine.ingest(&batch, now_s));
        }
        Ok(outcome?)
    }

    /// Logs each change between working and failing.
    fn tell(&self, outcome: Result<()>) {
        let error = outcome.err().map(|error| format!("{error:#}"));
        let was_up = self.analyzer.following.is_up();
        match &error {
            Some(error) if was_up != Some(false) => {
                tracing::warn!("hosts without an agent may not be seen: {error}");
            }
            None if was_up != Some(true) => tracing::info!("following Prometheus"),
            _ => {}
        }
        *lock(&self.analyzer.following.outcome) = Some(error);
    }
}
