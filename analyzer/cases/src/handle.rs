//! The handle that the server holds.

use crate::Boxed;
use crate::case::{Case, CaseDetail, CaseFilter};
use crate::config::Config;
use crate::error::Error;
use crate::log::{LogEntry, LogFilter};
use crate::observation::{Observation, Observer};
use crate::outside::{Provider, Scheduler};
use crate::rules::{Ledger, Policy};
use crate::status::Status;
use crate::store::{Location, Machines, Store, Turn};
use laggard_detect::Engine;
use laggard_detect::result::{Document, JobKey};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::sync::{Notify, OnceCell};
use tokio::time::Instant;

/// The most log entries that wait for the store. Past it the oldest are dropped and counted.
const MAX_QUEUED_ENTRIES: usize = 100_000;
/// How long one use of the store may take.
const STORE_TIMEOUT: Duration = Duration::from_secs(30);

/// All that [`Cases`] is made from.
pub struct Setup<C = Config> {
    /// It must have passed [`Config::check`].
    pub config: C,
    pub detect: laggard_detect::Config,
    pub store: Location,
    /// Unix seconds, on the clock that the engine is given.
    pub clock: Arc<dyn Fn() -> f64 + Send + Sync>,
    pub scheduler: Option<Arc<dyn Scheduler>>,
    pub provider: Option<Arc<dyn Provider>>,
    /// Hears of each change of a case or of automation, once it is stored.
    pub on_entry: Arc<dyn Fn(&LogEntry) + Send + Sync>,
}

/// Keeps cases and acts on them. Clones share everything.
#[derive(Clone)]
pub struct Cases(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub setup: Setup,
    pub policy: Arc<Policy>,
    /// This analyzer's name in leases.
    pub holder: String,
    store: OnceCell<Store>,
    state: Mutex<Volatile>,
    pub observed: Notify,
    pub tasks_changed: Notify,
    pub previews: tokio::sync::Mutex<()>,
    pub probe_results: tokio::sync::Mutex<()>,
    pub machines: tokio::sync::Mutex<Machines>,
}

/// What is lost in a restart, at no cost.
#[derive(Default)]
pub(crate) struct Volatile {
    pub observer: Observer,
    /// The latest evaluation that has not been judged, with its time.
    pub unjudged: Option<(f64, BTreeMap<String, Observation>)>,
    pub judged_s: Option<f64>,
    /// When an agent of this analyzer's own cluster was last known to report.
    pub in_sight_s: Option<f64>,
    /// Whether a step outside is in hand.
    pub busy: bool,
    pub lease_until: Option<Instant>,
    /// The attempts that Laggard is moving, each with its case.
    pub moving: BTreeMap<JobKey, i64>,
    pub entries: VecDeque<LogEntry>,
    pub entries_dropped: u64,
    pub pruned_s: Option<f64>,
    pub warned_of_cluster: bool,
    pub stored_status: Status,
    pub store_error: Option<String>,
}

impl Cases {
    /// Touches nothing yet. The store is opened on first use, and again for as long as that fails.
    pub fn new(setup: Setup<impl Into<Config>>) -> Cases {
        let Setup { config, detect, store, clock, scheduler, provider, on_entry } = setup;
        let setup: Setup =
            Setup { config: config.into(), detect, store, clock, scheduler, provider, on_entry };
        let policy = Arc::new(Policy {
            config: setup.config.clone(),
            detect: setup.detect.clone(),
            scheduler: setup.scheduler.as_ref().map(|scheduler| scheduler.name()),
            provider: setup.provider.clone(),
            new_request_id: || uuid::Uuid::new_v4().to_string(),
        });
        Cases(Arc::new(Shared {
            setup,
            policy,
            holder: uuid::Uuid::new_v4().to_string(),
            store: OnceCell::new(),
            state: Mutex::default(),
            observed: Notify::new(),
            tasks_changed: Notify::new(),
            previews: Default::default(),
            probe_results: Default::default(),
            machines: Default::default(),
        }))
    }

    /// Takes an evaluation, and waits for nothing. If the last one is still unjudged, it is dropped.
    pub fn observe(&self, engine: &Engine, document: &Document) {
        let (now_s, config) = (self.0.now_s(), &self.0.setup.config);
        let mut state = self.0.state();
        if state.unjudged.take().is_some() {
            state.observer.forget_taken();
        }
        let clusters =
            state.observer.observe(engine, document, now_s, config.max_evidence_hosts as usize);
        drop(state);
        self.0.submit(now_s, clusters);
    }

    /// Judges evaluations and does the steps that they call for, until the future is dropped.
    pub async fn run(self) {
        self.0.run().await;
    }

    /// Judges the last evaluation and does every step that is due, for callers that own the clock.
    pub async fn step(&self) {
        self.0.step().await;
    }

    /// Stores what is queued and lets another analyzer take over at once. Call it after `run` ends.
    pub async fn close(&self) {
        let Some(store) = self.0.store.get() else { return };
        let closing = async {
            self.0.flush_log().await?;
            store.give_up_leases(&self.0.holder).await?;
            store.close().await;
            Ok::<_, Error>(())
        };
        if !matches!(tokio::time::timeout(Duration::from_secs(3), closing).await, Ok(Ok(()))) {
            tracing::warn!("the store was not closed cleanly");
        }
    }

    /// The state of automation, as of a few seconds ago at most.
    pub fn status(&self) -> Status {
        let (Setup { config, scheduler, provider, .. }, state) = (&self.0.setup, self.0.state());
        let leads = state.lease_until.is_some_and(|until| Instant::now() < until);
        let acts = state.store_error.is_none() && (leads || !self.0.setup.store.is_shared());
        Status {
            mode: config.mode,
            test: config.test,
            scheduler: scheduler.as_ref().map(|scheduler| scheduler.name().into()),
            provider: provider.as_ref().map(|provider| provider.name().into()),
            report_consequence: provider.as_ref().map(|provider| provider.consequence().into()),
            max_reports_per_day: config.max_reports_per_day.into(),
            max_cordoned_hosts: config.max_cordoned_hosts.into(),
            acting_on: acts.then(|| config.cluster.clone()).into_iter().collect(),
            store_error: state.store_error.clone(),
            logs_dropped: state.entries_dropped,
            ..state.stored_status.clone()
        }
    }

    /// Open cases, and ended ones that have left something to see to, unless `filter.all`.
    pub async fn list(&self, filter: &CaseFilter) -> Result<Vec<Case>, Error> {
        self.0.timed(async { self.0.store().await?.list(filter).await }).await
    }

    pub async fn show(&self, id: i64) -> Result<CaseDetail, Error> {
        self.0.timed(async { self.0.store().await?.detail(id).await }).await
    }

    /// A case's evidence bundle, as JSON.
    pub async fn export(&self, id: i64) -> Result<String, Error> {
        let case = self.show(id).await?;
        let window = self.0.timed(async { self.0.store().await?.evidence(id).await }).await?;
        crate::bundle::write(&case, window)
    }

    /// Queues entries for the store, and waits for nothing.
    pub fn append_log(&self, entries: Vec<LogEntry>) {
        let mut state = self.0.state();
        state.entries.extend(entries);
        let excess = state.entries.len().saturating_sub(MAX_QUEUED_ENTRIES);
        state.entries.drain(..excess);
        state.entries_dropped += excess as u64;
        self.0.observed.notify_one();
    }

    pub async fn logs(&self, filter: &LogFilter) -> Result<Vec<serde_json::Value>, Error> {
        // A slow search is no fault of the store, and must not show as one.
        self.0.timed(self.0.store()).await?.logs(filter).await
    }
}

impl Shared {
    fn run(&self) -> Boxed<'_, ()> {
        Box::pin(async {
            tokio::join!(self.judge_for_ever(), self.act_for_ever(), self.renew_for_ever());
        })
    }

    fn step(&self) -> Boxed<'_, ()> {
        Box::pin(async {
            self.judge_and_tidy().await;
            self.act_while_due().await;
        })
    }

    pub fn now_s(&self) -> f64 {
        (self.setup.clock)()
    }

    pub fn state(&self) -> MutexGuard<'_, Volatile> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn submit(&self, now_s: f64, clusters: BTreeMap<String, Observation>) {
        let mut state = self.state();
        if clusters
            .get(&self.setup.config.cluster)
            .is_some_and(|own| own.in_sight_since_s.is_some())
        {
            state.in_sight_s = Some(now_s);
        }
        state.unjudged = Some((now_s, clusters));
        self.observed.notify_one();
    }

    pub async fn store(&self) -> Result<&Store, Error> {
        self.store.get_or_try_init(|| Store::open(&self.setup.store)).await
    }

    /// Uses the store with a time limit, and makes a fault of it known.
    pub async fn timed<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let late = || Err(Error::Store(format!("it did not answer within {STORE_TIMEOUT:?}")));
        match tokio::time::timeout(STORE_TIMEOUT, work).await.unwrap_or_else(|_| late()) {
            Err(Error::Store(fault)) => {
                let fault = format!("{:?}: {fault}", self.setup.store);
                if self.state().store_error.replace(fault.clone()).as_ref() != Some(&fault) {
                    tracing::error!(
                        fault,
                        "the store cannot be used; detection goes on, and no action is taken"
                    );
                }
                Err(Error::Store(fault))
            }
            result => result,
        }
    }

    pub async fn load(&self, turn: &mut Turn, cluster: &str) -> Result<Ledger, Error> {
        let mut ledger = Ledger::new(self.policy.clone(), cluster, self.now_s());
        turn.load(&mut ledger).await?;
        Ok(ledger)
    }

    /// Only a write shows that the store works again: a full disk can still be read.
    pub async fn commit(&self, turn: Turn, entries: &[LogEntry]) -> Result<(), Error> {
        turn.commit().await?;
        if self.state().store_error.take().is_some() {
            tracing::info!("the store works again");
        }
        entries.iter().for_each(&*self.setup.on_entry);
        Ok(())
    }

    pub async fn refresh_status(&self) {
        if let Ok(status) =
            self.timed(async { self.store().await?.status(self.now_s()).await }).await
        {
            self.state().stored_status = status;
        }
    }
}
