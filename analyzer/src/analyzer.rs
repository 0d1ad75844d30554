//! The running detector: one engine, evaluated on a schedule, and what it last found.

use crate::clock::Clock;
use crate::config::Config;
use crate::journal::Journal;
use crate::metrics::Counters;
use crate::snapshot::Snapshot;
use laggard_detect::Engine;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinError;
use tokio::time::MissedTickBehavior;

pub struct Analyzer {
    pub config: Config,
    pub clock: Clock,
    pub counters: Counters,
    /// Fair, so batches that arrive during an evaluation wait here in order.
    pub engine: Arc<Mutex<Engine>>,
    started_s: f64,
    latest: watch::Sender<Arc<Snapshot>>,
    journal: Mutex<Journal>,
}

impl Analyzer {
    pub fn new(config: Config, clock: Clock) -> Arc<Analyzer> {
        Arc::new(Analyzer {
            engine: Arc::new(Mutex::new(Engine::new(config.detect.clone()))),
            started_s: clock(),
            config,
            clock,
            counters: Counters::new(),
            latest: Default::default(),
            journal: Default::default(),
        })
    }

    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.latest.borrow().clone()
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
    pub async fn evaluate(&self) {
        let (clock, duration) = (self.clock.clone(), self.counters.evaluation_seconds.clone());
        let evaluation = self.with_engine(move |engine| {
            let (now_s, start) = (clock(), Instant::now());
            let document = engine.evaluate(now_s);
            let snapshot = Snapshot::new(engine, document, now_s);
            duration.observe(start.elapsed().as_secs_f64());
            (now_s, Arc::new(snapshot))
        });
        // A panic has been logged, and the health check fails if it recurs.
        let Ok((now_s, snapshot)) = evaluation.await else { return };
        let before = self.latest.send_replace(snapshot.clone());
        for entry in self.journal.lock().await.entries(&before, &snapshot, now_s) {
            tracing::info!(entry = entry.to_string());
        }
    }

    /// Evaluates every `detect.interval_s`, for ever.
    pub async fn keep_evaluating(self: Arc<Self>) {
        let mut ticks =
            tokio::time::interval(Duration::from_secs_f64(self.config.detect.interval_s));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            self.evaluate().await;
        }
    }
}
