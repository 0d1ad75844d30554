//! Applies the rules to each evaluation, keeps the store tidy, and holds this analyzer's lease.

use crate::bundle;
use crate::case::State;
use crate::error::Error;
use crate::handle::Shared;
use crate::log::LogEntry;
use crate::observation::{Observation, SeenJob};
use crate::record::Record;
use crate::rules::{DAY_S, Ledger, Pace};
use crate::store::{Lease, Turn};
use laggard_detect::result::JobKey;
use laggard_detect::view::Step;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;
use tokio::time::{Instant, timeout};

/// The longest that a loop sleeps, and so the age of the status.
pub(crate) const IDLE: Duration = Duration::from_secs(3);
/// The most log entries in one transaction.
const ENTRIES_AT_ONCE: usize = 500;
/// The most steps in a snapshot.
const MAX_STEPS: usize = 2000;

impl Shared {
    pub async fn judge_for_ever(&self) {
        loop {
            self.judge_and_tidy().await;
            self.tasks_changed.notify_one();
            let _ = timeout(IDLE, self.observed.notified()).await;
        }
    }

    /// Faults of the store are in the status by the time that `timed` returns them.
    pub async fn judge_and_tidy(&self) {
        if self.judge().await.is_err() {
            self.state().observer.forget_taken();
        } else if self.flush_log().await.is_ok() {
            let _ = self.timed(self.prune()).await;
        }
        self.refresh_status().await;
    }

    async fn judge(&self) -> Result<(), Error> {
        let Some((now_s, mut seen)) = self.state().unjudged.take() else { return Ok(()) };
        let elapsed_s = now_s - self.state().judged_s.replace(now_s).unwrap_or(now_s);
        let own = &self.setup.config.cluster;
        let stored = self.timed(async { self.store().await?.clusters(now_s).await }).await?;
        let mut clusters = BTreeSet::from_iter(stored);
        let eventful = |(cluster, seen): &(&String, &Observation)| {
            !seen.jobs.is_empty() || *cluster == own && !seen.silent_since_s.is_empty()
        };
        clusters.extend(seen.iter().filter(eventful).map(|(cluster, _)| cluster.clone()));
        if self.setup.store.is_shared() {
            if let Some(other) = clusters.iter().find(|it| *it != own && has_suspects(&seen, it))
                && !std::mem::replace(&mut self.state().warned_of_cluster, true)
            {
                tracing::warn!(
                    cluster = other,
                    "on PostgreSQL, a cluster's suspects get cases only from an analyzer whose \
                     cases.cluster names it"
                );
            }
            clusters.retain(|cluster| cluster == own);
        }
        self.state().observer.watches.retain(|cluster, _| clusters.contains(cluster));
        for cluster in clusters {
            let mut seen = seen.remove(&cluster).unwrap_or_default();
            let pace = Pace {
                elapsed_s: elapsed_s.clamp(0.0, self.policy.fresh_s()),
                warm: seen
                    .in_sight_since_s
                    .is_some_and(|s| now_s - s >= 2.0 * self.policy.fresh_s()),
            };
            let windows = pack_windows(&mut seen).await;
            self.timed(self.judge_cluster(&cluster, &seen, pace, windows)).await?;
        }
        Ok(())
    }

    async fn judge_cluster(
        &self,
        cluster: &str,
        seen: &Observation,
        pace: Pace,
        mut windows: BTreeMap<JobKey, String>,
    ) -> Result<(), Error> {
        let Some(mut turn) = self.lead().await? else {
            self.state().observer.watches.remove(cluster);
            return Ok(());
        };
        let mut ledger = self.load(&mut turn, cluster).await?;
        if seen.watched || ledger.cases.is_empty() {
            for suspect in seen.jobs.iter().flat_map(|job| &job.result.suspects) {
                let known =
                    |case: &Record| case.host.name == suspect.host && case.state().is_open();
                if let Some(host) =
                    seen.hosts.get(&suspect.host).filter(|_| !ledger.cases.iter().any(known))
                {
                    turn.load_past(&mut ledger, &host.hardware).await?;
                }
            }
            ledger.observe(seen, pace);
        } else {
            self.state().observer.forget_taken();
        }
        let entries = turn.save(&ledger).await?;
        for job in &seen.jobs {
            save_snapshots(&mut turn, &ledger, job, windows.remove(&job.result.key)).await?;
        }
        self.commit(turn, &entries).await?;
        self.note_moves(&ledger);
        self.state().observer.watches.insert(cluster.into(), ledger.watch(seen));
        Ok(())
    }

    /// Replicas reach the same verdicts, so only the acting one stores them. A standby keeps its
    /// latest, in case the other has died without storing its own.
    fn take_entries(&self) -> Vec<LogEntry> {
        let (config, now_s, mut state) = (&self.setup.config, self.now_s(), self.state());
        let standby = self.setup.store.is_shared() && state.lease_until.is_none();
        let waits = |it: &LogEntry| standby && it.kind == "verdict" && it.cluster == config.cluster;
        state.entries.retain(|it| !waits(it) || now_s - it.time_s < 2.0 * config.lease_s);
        let (mut taken, mut kept) = (Vec::new(), VecDeque::new());
        for entry in state.entries.drain(..) {
            match waits(&entry) || taken.len() == ENTRIES_AT_ONCE {
                true => kept.push_back(entry),
                false => taken.push(entry),
            }
        }
        state.entries = kept;
        taken
    }

    pub async fn flush_log(&self) -> Result<(), Error> {
        loop {
            let entries = self.take_entries();
            if entries.is_empty() {
                return Ok(());
            }
            if let Err(error) =
                self.timed(async { self.store().await?.append_log(&entries).await }).await
            {
                let queue = &mut self.state().entries;
                entries.into_iter().rev().for_each(|entry| queue.push_front(entry));
                return Err(error);
            }
        }
    }

    /// Runs hourly, and also while the store is at fault, to learn when it has recovered.
    async fn prune(&self) -> Result<(), Error> {
        let (now_s, config) = (self.now_s(), &self.setup.config);
        let recent = self.state().pruned_s.is_some_and(|pruned_s| now_s - pruned_s < 3600.0);
        if recent && self.state().store_error.is_none() {
            return Ok(());
        }
        let store = self.store().await?;
        let more = store.prune_log(now_s - config.log_retention_days * DAY_S).await?;
        let mut turn = store.take_turn().await?;
        turn.prune(now_s, now_s - config.retention_days * DAY_S).await?;
        self.commit(turn, &[]).await?;
        self.state().pruned_s = (!more).then_some(now_s);
        Ok(())
    }

    fn lease(&self) -> Lease<'_> {
        let (config, state) = (&self.setup.config, self.state());
        let in_sight = state.in_sight_s.is_some_and(|s| self.now_s() - s <= self.policy.fresh_s());
        let firm = in_sight || state.busy;
        Lease { cluster: &config.cluster, holder: &self.holder, length_s: config.lease_s, firm }
    }

    /// The lease is counted from before it was asked for, so it ends here before it does there.
    async fn hold_lease(
        &self,
        claim: impl Future<Output = Result<bool, Error>>,
    ) -> Result<bool, Error> {
        let until = Instant::now() + Duration::from_secs_f64(self.setup.config.lease_s);
        let held = claim.await?;
        self.state().lease_until = held.then_some(until);
        Ok(held)
    }

    /// A turn as the one analyzer that acts on the cluster, unless another is that.
    pub async fn lead(&self) -> Result<Option<Turn>, Error> {
        let mut turn = self.store().await?.take_turn().await?;
        let leads =
            !self.setup.store.is_shared() || self.hold_lease(turn.claim(self.lease())).await?;
        Ok(leads.then_some(turn))
    }

    pub async fn renew_for_ever(&self) {
        while self.setup.store.is_shared() {
            let claim = async { self.hold_lease(self.store().await?.claim(self.lease())).await };
            let _ = self.timed(claim).await;
            tokio::time::sleep(Duration::from_secs_f64(self.setup.config.lease_s / 5.0)).await;
        }
    }

    /// Ends when another analyzer may have taken over.
    pub async fn lease_lost(&self) {
        if !self.setup.store.is_shared() {
            return std::future::pending().await;
        }
        let until = || self.state().lease_until.filter(|until| Instant::now() < *until);
        while let Some(until) = until() {
            tokio::time::sleep_until(until).await;
        }
    }
}

fn has_suspects(seen: &BTreeMap<String, Observation>, cluster: &str) -> bool {
    let mut jobs = seen.get(cluster).into_iter().flat_map(|seen| &seen.jobs);
    jobs.any(|job| job.suspects().next().is_some())
}

async fn pack_windows(seen: &mut Observation) -> BTreeMap<JobKey, String> {
    let mut windows = BTreeMap::new();
    for job in &mut seen.jobs {
        let (Some(evidence), result) = (job.evidence.take(), job.result.clone()) else { continue };
        let packing = tokio::task::spawn_blocking(|| bundle::pack(evidence, result));
        match packing.await.map_err(anyhow::Error::new).flatten() {
            Ok(window) => drop(windows.insert(job.result.key.clone(), window)),
            Err(error) => tracing::warn!(%error, "a job's window cannot be kept as evidence"),
        }
    }
    windows
}

/// Keeps what the pages and bundles of a job's cases will need.
async fn save_snapshots(
    turn: &mut Turn,
    ledger: &Ledger,
    job: &SeenJob,
    window: Option<String>,
) -> Result<(), Error> {
    let key = &job.result.key;
    let steps: &[Step] = &job.steps[job.steps.len().saturating_sub(MAX_STEPS)..];
    let mut slow = Vec::new();
    for case in &ledger.cases {
        let (host, is_testing) = (&case.host.name, case.state() == State::Testing);
        let suspected = job.suspects().any(|suspect| suspect.host == *host);
        if case.state().is_open() && suspected && case.jobs().any(|known| known == key) {
            slow.extend((case.slowness.job == *key).then_some(case.id));
            let comparisons = job.comparisons.get(host);
            if let Some(comparisons) = comparisons {
                turn.save_snapshot((case.id, key), "comparisons", comparisons).await?;
            }
            if comparisons.is_some() || is_testing {
                turn.save_snapshot((case.id, key), "steps_before", steps).await?;
            }
        }
        let is_moved_job = case.stage().measurement().is_some_and(|it| it.moved_job == *key);
        if let Some(test) = case.stage().test().filter(|_| is_moved_job)
            && (is_testing || test.phase_s == ledger.now_s)
        {
            turn.save_snapshot((case.id, &test.migration.job), "steps_after", steps).await?;
        }
    }
    match window {
        Some(window) if !slow.is_empty() => turn.save_evidence(&slow, window).await,
        _ => Ok(()),
    }
}
