//! The history in the store: what Laggard's own programs write to it, and ask of it.
//!
//! `laggard_history` has its rules. What other programs may rely on is the HTTP API.

mod answers;

pub use answers::*;

use crate::error::Error;
use crate::handle::{Cases, Shared};
use crate::hardware::Hardware;
use crate::machine::TestPhase;
use crate::rules::{DAY_S, Ledger};
use crate::store::Store;
use laggard_detect::result::{JobKey, Verdict};
use laggard_detect::view::HostInfo;
use laggard_history::{Sighting, Survey};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::time::Duration;

/// How long a question may take. A slow one is no fault of the store.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(20);

/// The `[history]` table of the configuration file.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub retention_days: f64,
    pub max_runs: u32,
    pub max_views_mib: u32,
}

impl Default for Retention {
    fn default() -> Self {
        Retention { retention_days: 90.0, max_runs: 250_000, max_views_mib: 1024 }
    }
}

/// What is new of one run.
#[derive(Clone, Debug, Default)]
pub struct Update {
    pub key: JobKey,
    /// Oldest first. There must be one.
    pub sightings: Vec<Sighting>,
    pub survey: Option<Survey>,
    /// Of the surveyed hosts and of the suspects.
    pub hardware: BTreeMap<String, Hardware>,
    pub view: Option<NewView>,
}

/// The job's page at one moment.
#[derive(Clone, Debug)]
pub struct NewView {
    pub time_s: f64,
    /// The verdict of the incident that it is to be kept for.
    pub of_incident: Option<Verdict>,
    /// Whether it is to be kept as the run's last look.
    pub is_last: bool,
    /// From [`pack`].
    pub body: Vec<u8>,
}

/// A value as the history stores it.
pub fn pack(value: &impl Serialize) -> Result<Vec<u8>, Error> {
    zstd::bulk::compress(&serde_json::to_vec(value)?, 0)
        .map_err(|error| Error::Store(error.to_string()))
}

pub fn hardware_of(host: &HostInfo) -> Hardware {
    Hardware::of(host)
}

/// Whether nothing shows them to be two machines.
pub fn may_be_one(one: &Hardware, other: &Hardware) -> bool {
    one.is(other) != Some(false)
}

impl Shared {
    /// Keeps which jobs Laggard is moving, for [`Cases::moving_case`].
    pub(crate) fn note_moves(&self, ledger: &Ledger) {
        let moving = &mut self.state().moving;
        moving.retain(|job, _| job.cluster != ledger.cluster);
        for case in &ledger.cases {
            if let Some((test, phase)) = case.stage().running_test()
                && !matches!(phase, TestPhase::Planning | TestPhase::Cordoning { .. })
                && test.started_by != crate::machine::Starter::Hand
            {
                moving.entry(test.migration.job.clone()).or_insert(case.id);
            }
        }
    }
}

impl Cases {
    /// The case for which Laggard is moving an attempt off its suspects.
    #[doc(hidden)]
    pub fn moving_case(&self, job: &JobKey) -> Option<i64> {
        self.0.state().moving.get(job).copied()
    }

    /// Whether another analyzer acts on the cluster, and so also writes its history.
    #[doc(hidden)]
    pub fn stands_by(&self, cluster: &str) -> bool {
        let setup = &self.0.setup;
        setup.store.is_shared()
            && setup.config.cluster == cluster
            && self.0.state().lease_until.is_none()
    }

    #[doc(hidden)]
    pub fn history(&self) -> History<'_> {
        History(&self.0)
    }
}

#[derive(Clone, Copy)]
pub struct History<'a>(&'a Shared);

impl<'a> History<'a> {
    /// Stores all or none of them. Time that the store has been told of already adds nothing.
    pub async fn save(self, updates: &[Update]) -> Result<(), Error> {
        let shared = self.0;
        let mut machines = shared.machines.lock().await;
        machines.expire(shared.now_s());
        // Each turn is short, since a job may have thousands of hosts that the store has never seen.
        while shared
            .timed(async { shared.store().await?.meet(updates, &mut machines).await })
            .await?
        {}
        let window_s = shared.setup.detect.window_s;
        let saved = shared
            .timed(async { shared.store().await?.save_runs(updates, &machines, window_s).await })
            .await;
        // Another analyzer may have pruned one of them.
        saved.inspect_err(|_| *machines = Default::default())
    }

    /// Notes how many hosts each cluster has that are reporting now.
    pub async fn hear(self, clusters: &BTreeMap<String, usize>) -> Result<(), Error> {
        self.0.timed(async { self.0.store().await?.hear(clusters, self.0.now_s()).await }).await
    }

    /// Judges the GPUs that have new standings.
    pub async fn review(self) -> Result<(), Error> {
        while self.0.timed(async { self.0.store().await?.review_machines().await }).await? {}
        Ok(())
    }

    pub async fn prune(self, retention: Retention) -> Result<(), Error> {
        let before_s = self.0.now_s() - retention.retention_days * DAY_S;
        while self
            .0
            .timed(async { self.0.store().await?.prune_history(before_s, retention).await })
            .await?
        {}
        Ok(())
    }

    async fn ask<T, F: Future<Output = Result<T, Error>>>(
        self,
        question: impl FnOnce(&'a Store) -> F,
    ) -> Result<T, Error> {
        let answer = question(self.0.timed(self.0.store()).await?);
        let slow = |_| Error::Busy("the store takes too long to answer; try a shorter time".into());
        tokio::time::timeout(ANSWER_TIMEOUT, answer).await.map_err(slow)?
    }

    pub async fn status(self) -> Result<HistoryStatus, Error> {
        let running_s = self.0.now_s() - self.0.setup.detect.window_s;
        self.0.timed(async { self.0.store().await?.history_status(running_s).await }).await
    }

    pub async fn search(self, query: &SearchQuery) -> Result<Found, Error> {
        let range = query.range(self.0.now_s())?;
        self.ask(|store| store.search(range, query.find.trim())).await
    }

    /// With the one view that is asked for or, if `all_views`, with all.
    pub async fn job(
        self,
        query: &RunQuery,
        all_views: bool,
    ) -> Result<Option<(PastRun, Vec<KeptView>)>, Error> {
        self.ask(|store| store.past_run(query, all_views)).await
    }

    /// `live` is the hardware that has the name now, if any does.
    pub async fn host(
        self,
        query: &HostQuery,
        live: Option<Hardware>,
    ) -> Result<Option<HostRecord>, Error> {
        self.ask(|store| store.host_record(query, live)).await
    }

    pub async fn report(self, query: &ReportQuery) -> Result<LossReport, Error> {
        let range = query.range(self.0.now_s())?;
        self.ask(|store| store.loss_report(range, query.cluster.as_deref().unwrap_or_default()))
            .await
    }
}
