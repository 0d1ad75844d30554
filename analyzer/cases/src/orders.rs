//! Operators' orders: each is previewed without a change, or carried out in one transaction.

use crate::case::{Action, Case, Order};
use crate::error::Error;
use crate::handle::Cases;
use crate::preview::{Control, Preview, Seen};
use crate::rules::Ledger;
use crate::status::Status;
use crate::store::Turn;

/// The most lines of a timeline that the refusal of a stale order quotes: the newest.
const MAX_CHANGES: u64 = 8;

impl Cases {
    /// Stores an operator's order, and gives the case as it then is. Steps outside follow later.
    pub async fn act(&self, id: i64, action: Action, order: Order) -> Result<Case, Error> {
        self.act_as_seen(id, action, order, &Seen::default()).await
    }

    /// The same, unless what its sender saw has changed.
    pub async fn act_as_seen(
        &self,
        id: i64,
        action: Action,
        order: Order,
        seen: &Seen,
    ) -> Result<Case, Error> {
        let cluster = self.cluster_of(id).await?;
        let change = async {
            let (mut turn, mut ledger) = self.begin(&cluster).await?;
            let version = ledger.version(id)?;
            if let Some(then) = seen.version.filter(|&then| then != version) {
                return Err(stale(&mut turn, &ledger, id, (then, version)).await?);
            }
            ledger.act(id, action, &order, seen)?;
            self.commit(turn, &ledger).await?;
            ledger.index(id).map(|index| ledger.cases[index].view()).ok_or(Error::NotFound(id))
        };
        let case = self.0.timed(change).await?;
        self.0.refresh_status().await;
        Ok(case)
    }

    /// What an order would do. With `plan`, the scheduler is asked how it would move a test's job.
    pub async fn preview(&self, id: i64, action: Action, plan: bool) -> Result<Preview, Error> {
        let mut ledger = self.read(&self.cluster_of(id).await?).await?;
        let (mut preview, migration) = ledger.preview_action(id, action)?;
        if let Some(migration) = migration.filter(|_| plan) {
            self.0.add_plan(&mut preview, &migration).await;
            preview.seen.if_safe =
                preview.plan.as_ref().is_none_or(|it| it.needs_consent.is_none());
        }
        Ok(preview)
    }

    /// Holds a host, or releases it. Without a cluster, it is in this analyzer's own.
    pub async fn hold(
        &self,
        cluster: Option<&str>,
        host: &str,
        held: bool,
        order: Order,
    ) -> Result<Status, Error> {
        self.control(cluster, &stop_or_lift(Some(host.into()), held), order, &Seen::default()).await
    }

    /// Pauses every action of every analyzer on the store, or resumes and resets the breakers.
    pub async fn pause(&self, paused: bool, order: Order) -> Result<Status, Error> {
        self.control(None, &stop_or_lift(None, paused), order, &Seen::default()).await
    }

    /// Adds or ends a hold or a pause. Only an ending is refused if what its sender saw has changed.
    pub async fn control(
        &self,
        cluster: Option<&str>,
        control: &Control,
        order: Order,
        seen: &Seen,
    ) -> Result<Status, Error> {
        let change = async {
            let (turn, mut ledger) =
                self.begin(cluster.unwrap_or(&self.0.setup.config.cluster)).await?;
            ledger.control(control, &order, seen)?;
            self.commit(turn, &ledger).await
        };
        self.0.timed(change).await?;
        self.0.refresh_status().await;
        Ok(self.status())
    }

    /// What [`Self::control`] would do.
    pub async fn preview_control(
        &self,
        cluster: Option<&str>,
        control: &Control,
        order: &Order,
    ) -> Result<Preview, Error> {
        self.read(cluster.unwrap_or(&self.0.setup.config.cluster))
            .await?
            .preview_control(control, order)
    }

    async fn cluster_of(&self, id: i64) -> Result<String, Error> {
        let cluster = self.0.timed(async { self.0.store().await?.cluster_of(id).await }).await?;
        if self.0.setup.store.is_shared() && cluster != self.0.setup.config.cluster {
            return Err(Error::Conflict(format!(
                "case {id} is for the analyzers of cluster {cluster}"
            )));
        }
        Ok(cluster)
    }

    /// A ledger that is never saved.
    async fn read(&self, cluster: &str) -> Result<Ledger, Error> {
        let mut ledger = Ledger::new(self.0.policy.clone(), cluster, self.0.now_s());
        self.0.timed(async { self.0.store().await?.peek(&mut ledger).await }).await?;
        Ok(ledger)
    }

    async fn begin(&self, cluster: &str) -> Result<(Turn, Ledger), Error> {
        let mut turn = self.0.store().await?.take_turn().await?;
        let ledger = self.0.load(&mut turn, cluster).await?;
        Ok((turn, ledger))
    }

    pub(crate) async fn commit(&self, mut turn: Turn, ledger: &Ledger) -> Result<(), Error> {
        let entries = turn.save(ledger).await?;
        self.0.commit(turn, &entries).await?;
        self.0.tasks_changed.notify_one();
        Ok(())
    }
}

fn stop_or_lift(host: Option<String>, stops: bool) -> Control {
    if stops { Control::Stop { host, another: false } } else { Control::Lift { host, id: None } }
}

/// The refusal of an order whose sender saw the case at version `then`.
async fn stale(
    turn: &mut Turn,
    ledger: &Ledger,
    id: i64,
    (then, now): (u64, u64),
) -> Result<Error, Error> {
    if then > now {
        return Ok(Error::Conflict(format!(
            "nothing was done, because case {id} is at version {now}, not {then}"
        )));
    }
    let count = (now - then).min(MAX_CHANGES);
    let mut events = turn.timeline(id, count).await?;
    events.extend(
        ledger.events.iter().filter(|(case, _)| *case == id).map(|(_, event)| event.clone()),
    );
    let lines = events[events.len().saturating_sub(count as usize)..].iter();
    let lines: Vec<_> = lines.map(|event| format!("{}: {}", event.by, event.text)).collect();
    Ok(Error::Conflict(format!(
        "nothing was done, because case {id} has changed since you saw it. {}",
        lines.join(" ")
    )))
}
