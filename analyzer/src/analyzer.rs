//! The running detector: one engine, evaluated on a schedule, and what it last found.

use crate::clock::Clock;
use crate::config::Config;
use crate::history::Recorder;
use crate::journal::Journal;
use crate::metrics::Counters;
use crate::readers::Readers;
use crate::scraped::Following;
use crate::snapshot::Snapshot;
use laggard_cases_core::{Cases, Location, LogEntry, Provider, Scheduler, Setup};
use laggard_detect::Engine;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinError;
use tokio::time::MissedTickBehavior;

type EntryListener = Arc<dyn Fn(&LogEntry) + Send + Sync>;

pub struct Analyzer {
    pub config: Config,
    pub clock: Clock,
    pub counters: Counters,
    /// Fair, so batches that arrive during an evaluation wait here in order.
    pub engine: Arc<Mutex<Engine>>,
    pub cases: Cases,
    pub following: Following,
    pub readers: Readers,
    pub recorder: Recorder,
    pub simulated: bool,
    /// Proposed reports are Compute Engine's, and mean nothing to another provider.
    proposes_reports: bool,
    started_s: f64,
    latest: watch::Sender<Arc<Snapshot>>,
    journal: Mutex<Journal>,
    on_entry: EntryListener,
}

/// The world beyond the analyzer.
pub struct Surroundings {
    pub clock: Clock,
    pub store: Location,
    pub scheduler: Option<Arc<dyn Scheduler>>,
    pub provider: Option<Arc<dyn Provider>>,
    /// Hears every entry that is stored in the log.
    pub on_entry: EntryListener,
    pub simulated: bool,
}

impl Analyzer {
    pub fn new(config: Config, surroundings: Surroundings) -> Arc<Analyzer> {
        let Surroundings { clock, store, scheduler, provider, on_entry, simulated } = surroundings;
        let proposes_reports = provider.as_ref().is_none_or(|it| it.name() == "compute_engine");
        let cases = Cases::new(Setup {
            config: laggard_cases_core::Config {
                example_report: Some(laggard_integrations::EXAMPLE_REPORT),
                ..config.cases.clone()
            },
            detect: config.detect.clone(),
            store,
            clock: clock.clone(),
            scheduler,
            provider,
            on_entry: on_entry.clone(),
        });
        Arc::new(Analyzer {
            engine: Arc::new(Mutex::new(Engine::new(config.detect.clone()))),
            started_s: clock(),
            config,
            clock,
            cases,
            simulated,
            on_entry,
            proposes_reports,
            counters: Counters::new(),
            following: Following::default(),
            readers: Readers::default(),
            recorder: Recorder::default(),
            latest: Default::default(),
            journal: Default::default(),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.latest.borrow().clone()
    }

    /// Hears of each later evaluation.
    pub fn evaluations(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.latest.subscribe()
    }

    /// Whether evaluations are keeping to their schedule.
    pub fn is_detecting(&self) -> bool {
        let last_s = self.snapshot().time_s.unwrap_or(self.started_s);
        (self.clock)() - last_s <= (3.0 * self.config.detect.interval_s).max(30.0)
    }

    /// Does long work on the engine, away from the thread that serves connections.
    pub async fn with_engine<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let mut engine = self.engine.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || work(&mut engine)).await
    }

    /// Judges every job, and publishes the result.
    pub async fn evaluate(self: &Arc<Self>) {
        let this = self.clone();
        let evaluation = self.with_engine(move |engine| {
            let _timer = this.counters.evaluation_seconds.start_timer();
            let now_s = (this.clock)();
            let mut document = engine.evaluate(now_s);
            if this.proposes_reports {
                document.jobs.iter_mut().for_each(crate::proposal::propose_reports);
            }
            this.cases.observe(engine, &document);
            (now_s, Arc::new(Snapshot::new(engine, document, now_s)))
        });
        // A panic has been logged, and the health check fails if it recurs.
        let Ok((now_s, snapshot)) = evaluation.await else { return };
        self.recorder.see(&snapshot, &self.config.detect);
        let before = self.latest.send_replace(snapshot.clone());
        let moving_case = |job: &_| self.cases.moving_case(job);
        let entries = self.journal.lock().await.entries(&before, &snapshot, now_s, moving_case);
        entries.iter().for_each(&*self.on_entry);
        self.cases.append_log(entries);
    }

    /// Evaluates every `detect.interval_s`, for ever.
    pub async fn keep_evaluating(self: &Arc<Self>) {
        let mut ticks =
            tokio::time::interval(Duration::from_secs_f64(self.config.detect.interval_s));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            self.evaluate().await;
        }
    }
}
