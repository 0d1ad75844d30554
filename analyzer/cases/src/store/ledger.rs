//! Loads and saves a ledger within one writer's turn, and says which analyzer acts.

use super::{Store, column, log, record, records};
use crate::case::{Case, Event};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::log::LogEntry;
use crate::rules::{Controls, DAY_S, Ledger, Roster};
use laggard_detect::result::JobKey;
use serde::Serialize;
use serde_json::to_string as json;
use sqlx::{Any, AnyConnection, Row, Transaction};
use std::collections::{BTreeMap, BTreeSet};
use tokio::sync::OwnedMutexGuard;

/// A bid to be the analyzer that acts on a cluster's cases.
#[derive(Clone, Copy)]
pub(crate) struct Lease<'a> {
    pub cluster: &'a str,
    pub holder: &'a str,
    pub length_s: f64,
    /// An analyzer that hears no agent, and has no step in hand, gives way to one that is firm.
    pub firm: bool,
}

impl Lease<'_> {
    /// Takes or renews it, by the database's clock, which all analyzers share.
    async fn claim(self, connection: &mut AnyConnection) -> Result<bool, Error> {
        let claim = sql!(
            "INSERT INTO leases VALUES ($1, $2, $3, date_part('epoch', clock_timestamp()) + $4)
             ON CONFLICT (cluster) DO UPDATE SET holder = $2, firm = $3, until_s = excluded.until_s
             WHERE leases.holder = $2 OR leases.firm < $3 OR leases.until_s < excluded.until_s - $4",
            column(self.cluster),
            self.holder,
            i64::from(self.firm),
            self.length_s
        );
        Ok(claim.execute(connection).await?.rows_affected() == 1)
    }
}

/// A transaction during which nobody else changes a case.
pub(crate) struct Turn {
    tx: Transaction<'static, Any>,
    loaded: (Vec<Case>, BTreeMap<JobKey, Roster>, Controls),
    _place: OwnedMutexGuard<()>,
}

impl Store {
    pub async fn take_turn(&self) -> Result<Turn, Error> {
        let place = self.writers.clone().lock_owned().await;
        let mut tx = self.pool.begin().await?;
        sql!("UPDATE controls SET turn = turn + 1").execute(&mut *tx).await?;
        Ok(Turn { tx, loaded: Default::default(), _place: place })
    }

    pub async fn claim(&self, lease: Lease<'_>) -> Result<bool, Error> {
        lease.claim(&mut *self.pool.acquire().await?).await
    }

    pub async fn give_up_leases(&self, holder: &str) -> Result<(), Error> {
        sql!("DELETE FROM leases WHERE holder = $1", holder).execute(&self.pool).await?;
        Ok(())
    }
}

impl Turn {
    pub async fn claim(&mut self, lease: Lease<'_>) -> Result<bool, Error> {
        lease.claim(&mut self.tx).await
    }

    /// Fills an empty ledger.
    pub async fn load(&mut self, ledger: &mut Ledger) -> Result<(), Error> {
        let (tx, cluster, now_s) = (&mut *self.tx, &column(&ledger.cluster), ledger.now_s);
        ledger.controls = record(&sql!("SELECT body FROM controls").fetch_one(&mut *tx).await?)?;
        let cases = sql!(
            "SELECT body FROM cases WHERE cluster = $1 AND needed_until_s > $2 ORDER BY id",
            cluster,
            now_s
        );
        ledger.cases = records(cases.fetch_all(&mut *tx).await?)?;
        let rosters = sql!("SELECT job, body FROM rosters WHERE cluster = $1", cluster);
        for row in rosters.fetch_all(&mut *tx).await? {
            ledger
                .rosters
                .insert(record(&row)?, serde_json::from_str(&row.try_get::<String, _>(1)?)?);
        }
        let cordons =
            sql!("SELECT COUNT(*) FROM cases WHERE cordoned = 1 AND cluster <> $1", cluster);
        ledger.cordoned_in_other_clusters =
            cordons.fetch_one(&mut *tx).await?.try_get::<i64, _>(0)? as usize;
        let sent = sql!("SELECT request_id FROM sent WHERE sent_s > $1", now_s - DAY_S);
        let sent = sent.fetch_all(&mut *tx).await?;
        ledger.sent_today =
            sent.iter().map(|row| row.try_get(0)).collect::<Result<BTreeSet<_>, _>>()?;
        self.loaded = (ledger.cases.clone(), ledger.rosters.clone(), ledger.controls.clone());
        Ok(())
    }

    /// Adds the other cases of some hardware to the ledger's past.
    pub async fn load_past(
        &mut self,
        ledger: &mut Ledger,
        hardware: &Hardware,
    ) -> Result<(), Error> {
        for case in super::read::history(&mut self.tx, hardware).await? {
            if ledger.index(case.id).is_none()
                && ledger.past.iter().all(|known| known.id != case.id)
            {
                ledger.past.push(case);
            }
        }
        Ok(())
    }

    /// Writes what has changed, with the log entries for it, which it returns.
    pub async fn save(&mut self, ledger: &Ledger) -> Result<Vec<LogEntry>, Error> {
        let (tx, cluster) = (&mut *self.tx, &column(&ledger.cluster));
        let (cases, rosters, controls) = &self.loaded;
        if ledger.controls != *controls {
            sql!("UPDATE controls SET body = $1", json(&ledger.controls)?)
                .execute(&mut *tx)
                .await?;
        }
        for (index, case) in ledger.cases.iter().enumerate() {
            if cases.get(index) != Some(case) {
                save_case(tx, case, cases.get(index), ledger.policy.needed_until_s(case)).await?;
            }
        }
        for (job, _) in rosters.iter().filter(|(job, old)| ledger.rosters.get(job) != Some(old)) {
            let delete =
                sql!("DELETE FROM rosters WHERE cluster = $1 AND job = $2", cluster, json(job)?);
            delete.execute(&mut *tx).await?;
        }
        for (job, roster) in
            ledger.rosters.iter().filter(|(job, new)| rosters.get(job) != Some(new))
        {
            let insert =
                sql!("INSERT INTO rosters VALUES ($1, $2, $3)", cluster, json(job)?, json(roster)?);
            insert.execute(&mut *tx).await?;
        }
        let mut entries = Vec::new();
        for (id, event) in &ledger.events {
            let insert =
                sql!("INSERT INTO events (case_id, body) VALUES ($1, $2)", id, json(event)?);
            insert.execute(&mut *tx).await?;
            entries.extend(
                ledger.index(*id).map(|index| LogEntry::of_case(&ledger.cases[index], event)),
            );
        }
        for (host, text) in &ledger.notices {
            let (by, text) = (ledger.by.clone(), text.clone());
            let event = Event { time_s: ledger.now_s, by, text, ..Event::default() };
            entries.push(LogEntry::of_automation(&ledger.cluster, host.as_ref(), &event));
        }
        log::append(tx, &entries).await?;
        Ok(entries)
    }

    /// Replaces one field of a case's snapshot.
    pub async fn save_snapshot(
        &mut self,
        id: i64,
        field: &str,
        value: impl Serialize,
    ) -> Result<(), Error> {
        let upsert = sql!(
            "INSERT INTO snapshots VALUES ($1, $2, $3)
             ON CONFLICT (case_id, field) DO UPDATE SET body = excluded.body",
            id,
            field,
            json(&value)?
        );
        upsert.execute(&mut *self.tx).await?;
        Ok(())
    }

    /// Replaces the evidence of some cases, which share one copy.
    pub async fn save_evidence(&mut self, ids: &[i64], body: &str) -> Result<(), Error> {
        let (tx, name) = (&mut *self.tx, &uuid::Uuid::new_v4().to_string());
        sql!("INSERT INTO evidence VALUES ($1, $2)", name, body).execute(&mut *tx).await?;
        for id in ids {
            sql!("UPDATE cases SET evidence = $1 WHERE id = $2", name, id)
                .execute(&mut *tx)
                .await?;
        }
        drop_unused_evidence(tx).await
    }

    /// Forgets ended cases that last changed before `before_s`.
    pub async fn prune(&mut self, now_s: f64, before_s: f64) -> Result<(), Error> {
        let tx = &mut *self.tx;
        let cases =
            sql!("DELETE FROM cases WHERE needed_until_s < $1 AND changed_s < $2", now_s, before_s);
        cases.execute(&mut *tx).await?;
        sql!("DELETE FROM sent WHERE sent_s < $1", before_s).execute(&mut *tx).await?;
        drop_unused_evidence(tx).await
    }

    pub async fn commit(self) -> Result<(), Error> {
        Ok(self.tx.commit().await?)
    }
}

async fn drop_unused_evidence(tx: &mut AnyConnection) -> Result<(), Error> {
    sql!("DELETE FROM evidence WHERE name NOT IN (SELECT evidence FROM cases)").execute(tx).await?;
    Ok(())
}

async fn save_case(
    tx: &mut AnyConnection,
    case: &Case,
    old: Option<&Case>,
    needed_until_s: f64,
) -> Result<(), Error> {
    let upsert = sql!(
        "INSERT INTO cases VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, '', $13)
         ON CONFLICT (id) DO UPDATE SET host = $3, job_id = $4, state = $5, is_open = $6, report = $7,
         cordoned = $8, stuck = $9, changed_s = $10, due_s = $11, needed_until_s = $12, body = $13",
        case.id,
        column(&case.cluster),
        column(&case.host),
        column(&case.job.id),
        case.state.name(),
        i64::from(case.state.is_open()),
        case.report.as_ref().map_or("", |report| report.status.name()),
        i64::from(case.takes_a_cordon()),
        i64::from(case.problem.as_ref().is_some_and(|problem| problem.given_up)),
        case.changed_s,
        case.tasks.iter().map(|task| task.due_s).fold(f64::MAX, f64::min),
        needed_until_s,
        json(case)?
    );
    upsert.execute(&mut *tx).await?;
    if old.is_none_or(|old| old.hardware != case.hardware) {
        for part in case.hardware.parts() {
            let insert = sql!(
                "INSERT INTO parts VALUES ($1, $2) ON CONFLICT DO NOTHING",
                case.id,
                column(part)
            );
            insert.execute(&mut *tx).await?;
        }
    }
    if let Some(report) = &case.report
        && let Some(sent_s) = report.sent_s
    {
        let upsert = sql!(
            "INSERT INTO sent VALUES ($1, $2) ON CONFLICT (request_id) DO UPDATE SET sent_s = $2",
            &report.request_id,
            sent_s
        );
        upsert.execute(tx).await?;
    }
    Ok(())
}
