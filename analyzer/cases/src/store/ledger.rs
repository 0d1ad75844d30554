//! Loads and saves a ledger within one writer's turn, and says which analyzer acts.

use super::{Store, column, log, record, records};
use crate::case::Event;
use crate::error::Error;
use crate::hardware::Hardware;
use crate::log::LogEntry;
use crate::probe::ProbeRecord;
use crate::record::Record;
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
    loaded: (Vec<Record>, BTreeMap<JobKey, Roster>, Controls),
    _place: OwnedMutexGuard<()>,
}

impl Store {
    pub async fn take_turn(&self) -> Result<Turn, Error> {
        let place = self.writers.clone().lock_owned().await;
        let mut tx = self.pool.begin().await?;
        sql!("UPDATE controls SET turn = turn + 1").execute(&mut *tx).await?;
        Ok(Turn { tx, loaded: Default::default(), _place: place })
    }

    /// Fills an empty ledger that will not be saved, and waits for no writer.
    pub async fn peek(&self, ledger: &mut Ledger) -> Result<(), Error> {
        load(&mut *self.readers.acquire().await?, ledger).await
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
        load(&mut self.tx, ledger).await?;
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
            sql!("UPDATE controls SET record = $1", json(&ledger.controls)?)
                .execute(&mut *tx)
                .await?;
        }
        for (index, case) in ledger.cases.iter().enumerate() {
            let old = cases.get(index);
            if old != Some(case) {
                save_record(tx, case, ledger.policy.needed_until_s(case)).await?;
                save_identities(tx, case, old).await?;
                save_sending(tx, case, old).await?;
                super::history::save_move(tx, case, old).await?;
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

    /// The newest `count` lines of a case's timeline, oldest first.
    pub async fn timeline(&mut self, id: i64, count: u64) -> Result<Vec<Event>, Error> {
        super::read::timeline(&mut self.tx, id, count as i64).await
    }

    /// Replaces one field of a case's snapshot of a job.
    pub async fn save_snapshot(
        &mut self,
        (id, job): (i64, &JobKey),
        field: &str,
        value: impl Serialize,
    ) -> Result<(), Error> {
        let upsert = sql!(
            "INSERT INTO job_snapshots VALUES ($1, $2, $3, $4)
             ON CONFLICT (case_id, job, field) DO UPDATE SET body = excluded.body",
            id,
            json(job)?,
            field,
            json(&value)?
        );
        upsert.execute(&mut *self.tx).await?;
        Ok(())
    }

    /// Replaces the evidence of some cases, which share one copy. `body` has megabytes, so it is moved.
    pub async fn save_evidence(&mut self, ids: &[i64], body: String) -> Result<(), Error> {
        let (tx, name) = (&mut *self.tx, &uuid::Uuid::new_v4().to_string());
        sql!("INSERT INTO evidence VALUES ($1, $2)", name, body).execute(&mut *tx).await?;
        for id in ids {
            sql!("UPDATE cases SET evidence = $1 WHERE id = $2", name, id)
                .execute(&mut *tx)
                .await?;
        }
        drop_unused_evidence(tx).await
    }

    pub async fn save_probe(&mut self, probe: &ProbeRecord) -> Result<(), Error> {
        super::probes::save(&mut self.tx, probe).await
    }

    /// Forgets ended cases that last changed before `before_s`, and probes as old.
    pub async fn prune(&mut self, now_s: f64, before_s: f64) -> Result<(), Error> {
        let tx = &mut *self.tx;
        let cases =
            sql!("DELETE FROM cases WHERE needed_until_s < $1 AND changed_s < $2", now_s, before_s);
        cases.execute(&mut *tx).await?;
        sql!("DELETE FROM sent WHERE sent_s < $1", before_s).execute(&mut *tx).await?;
        sql!("DELETE FROM probes WHERE time_s < $1", before_s).execute(&mut *tx).await?;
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

async fn load(tx: &mut AnyConnection, ledger: &mut Ledger) -> Result<(), Error> {
    let (cluster, now_s) = (&column(&ledger.cluster), ledger.now_s);
    ledger.controls = record(&sql!("SELECT record FROM controls").fetch_one(&mut *tx).await?)?;
    let cases = sql!(
        "SELECT record FROM cases WHERE cluster = $1 AND needed_until_s > $2 ORDER BY id",
        cluster,
        now_s
    );
    ledger.cases = records(cases.fetch_all(&mut *tx).await?)?;
    let rosters = sql!("SELECT job, body FROM rosters WHERE cluster = $1", cluster);
    for row in rosters.fetch_all(&mut *tx).await? {
        ledger.rosters.insert(record(&row)?, serde_json::from_str(&row.try_get::<String, _>(1)?)?);
    }
    let elsewhere = sql!(
        "SELECT cluster, host, cordoned, report FROM cases
             WHERE cluster <> $1 AND (cordoned = 1 OR report = 'approved') ORDER BY id",
        cluster
    );
    for row in elsewhere.fetch_all(&mut *tx).await? {
        ledger.cordoned_in_other_clusters += row.try_get::<i64, _>(2)? as usize;
        if row.try_get::<String, _>(3)? == "approved" {
            ledger.approved_in_other_clusters.push((row.try_get(0)?, row.try_get(1)?));
        }
    }
    let sent = sql!("SELECT request_id FROM sent WHERE sent_s > $1", now_s - DAY_S);
    let sent = sent.fetch_all(&mut *tx).await?;
    ledger.sent_today =
        sent.iter().map(|row| row.try_get(0)).collect::<Result<BTreeSet<_>, _>>()?;
    Ok(())
}

pub(super) async fn save_record(
    tx: &mut AnyConnection,
    case: &Record,
    needed_until_s: f64,
) -> Result<(), Error> {
    // A report in doubt stays in the list of cases until a person has seen to it.
    let is_stuck = case.machine.is_stuck() || !case.state().is_open() && case.stage().is_in_doubt();
    let upsert = sql!(
        "INSERT INTO cases VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, '', $13)
         ON CONFLICT (id) DO UPDATE SET host = $3, job_id = $4, state = $5, is_open = $6, report = $7,
         cordoned = $8, stuck = $9, changed_s = $10, due_s = $11, needed_until_s = $12, record = $13",
        case.id,
        column(&case.cluster),
        column(&case.host.name),
        column(&case.slowness.job.id),
        case.state().name(),
        i64::from(case.state().is_open()),
        case.report().map_or("", |report| report.status.name()),
        i64::from(case.takes_a_cordon()),
        i64::from(is_stuck),
        case.changed_s,
        case.machine.steps().values().filter_map(|step| step.due_s).fold(f64::MAX, f64::min),
        needed_until_s,
        json(case)?
    );
    upsert.execute(tx).await?;
    Ok(())
}

/// The hardware and the jobs by which a case is found.
pub(super) async fn save_identities(
    tx: &mut AnyConnection,
    case: &Record,
    old: Option<&Record>,
) -> Result<(), Error> {
    if old.is_none_or(|old| old.host.hardware != case.host.hardware) {
        for part in case.host.hardware.parts() {
            let insert = sql!(
                "INSERT INTO parts VALUES ($1, $2) ON CONFLICT DO NOTHING",
                case.id,
                column(part)
            );
            insert.execute(&mut *tx).await?;
        }
    }
    let (then, now): (BTreeSet<_>, BTreeSet<_>) =
        (old.into_iter().flat_map(Record::jobs).collect(), case.jobs().collect());
    for job in now.difference(&then) {
        let insert =
            sql!("INSERT INTO case_jobs VALUES ($1, $2, $3)", case.id, json(job)?, column(&job.id));
        insert.execute(&mut *tx).await?;
    }
    for job in then.difference(&now) {
        for delete in [
            "DELETE FROM case_jobs WHERE case_id = $1 AND job = $2",
            "DELETE FROM job_snapshots WHERE case_id = $1 AND job = $2",
        ] {
            sql!(delete, case.id, json(job)?).execute(&mut *tx).await?;
        }
    }
    Ok(())
}

/// A report counts towards the daily cap from before it leaves, and no longer if it never arrived.
async fn save_sending(
    tx: &mut AnyConnection,
    case: &Record,
    old: Option<&Record>,
) -> Result<(), Error> {
    let Some(report) = case.report() else { return Ok(()) };
    let was_sent = old.and_then(Record::report).is_some_and(|old| old.sent_s.is_some());
    let change = match report.sent_s {
        Some(sent_s) => sql!(
            "INSERT INTO sent VALUES ($1, $2) ON CONFLICT (request_id) DO UPDATE SET sent_s = $2",
            report.request_id,
            sent_s
        ),
        None if was_sent => sql!("DELETE FROM sent WHERE request_id = $1", report.request_id),
        None => return Ok(()),
    };
    change.execute(tx).await?;
    Ok(())
}
