//! Questions that need no turn.

use super::{Store, column, limit, record, records};
use crate::case::{Case, CaseDetail, CaseFilter, Event, JobSnapshot, ReportStatus, State};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::record::Record;
use crate::rules::{Controls, DAY_S};
use crate::status::Status;
use sqlx::{AnyConnection, Row};
use std::collections::{BTreeMap, BTreeSet};

/// The most earlier cases of one piece of hardware that are shown.
const MAX_HISTORY: usize = 50;
/// The most lines of a timeline that are shown: the newest.
const MAX_EVENTS: i64 = 1000;

/// The cases of this hardware, or of any that shares a part with it, newest first.
pub(super) async fn history(
    connection: &mut AnyConnection,
    hardware: &Hardware,
) -> Result<Vec<Record>, Error> {
    let mut ids = BTreeSet::<i64>::new();
    for part in hardware.parts() {
        let rows = sql!("SELECT case_id FROM parts WHERE part = $1", column(part));
        for row in rows.fetch_all(&mut *connection).await? {
            ids.insert(row.try_get(0)?);
        }
    }
    let mut cases = Vec::new();
    for id in ids.into_iter().rev().take(MAX_HISTORY) {
        cases.extend(
            case(connection, id).await?.filter(|case| case.host.hardware.overlaps(hardware)),
        );
    }
    Ok(cases)
}

async fn case(connection: &mut AnyConnection, id: i64) -> Result<Option<Record>, Error> {
    let row = sql!("SELECT record FROM cases WHERE id = $1", id).fetch_optional(connection).await?;
    row.as_ref().map(record).transpose()
}

/// The newest `count` lines, oldest first.
pub(super) async fn timeline(
    connection: &mut AnyConnection,
    id: i64,
    count: i64,
) -> Result<Vec<Event>, Error> {
    let events =
        sql!("SELECT body FROM events WHERE case_id = $1 ORDER BY id DESC LIMIT $2", id, count);
    let mut timeline = records(events.fetch_all(connection).await?)?;
    timeline.reverse();
    Ok(timeline)
}

impl Store {
    pub async fn cluster_of(&self, id: i64) -> Result<String, Error> {
        Ok(case(&mut *self.pool.acquire().await?, id).await?.ok_or(Error::NotFound(id))?.cluster)
    }

    pub async fn list(&self, filter: &CaseFilter) -> Result<Vec<Case>, Error> {
        let text = |value: &Option<String>| column(value.as_deref().unwrap_or_default());
        let cases = sql!(
            "SELECT record FROM cases WHERE is_open + cordoned + stuck + $1 > 0 AND $2 IN ('', cluster)
             AND $3 IN ('', host) AND ($4 = '' OR id IN (SELECT case_id FROM case_jobs WHERE job_id = $4))
             ORDER BY id DESC LIMIT $5",
            i64::from(filter.all),
            text(&filter.cluster),
            text(&filter.host),
            text(&filter.job),
            limit(filter.limit)
        );
        Ok(records(cases.fetch_all(&self.readers).await?)?.iter().map(Record::view).collect())
    }

    pub async fn detail(&self, id: i64) -> Result<CaseDetail, Error> {
        let connection = &mut *self.readers.acquire().await?;
        let case = case(connection, id).await?.ok_or(Error::NotFound(id))?;
        let mut snapshots = Vec::new();
        for job in case.jobs().cloned() {
            let mut snapshot = serde_json::Map::new();
            let fields = sql!(
                "SELECT body, field FROM job_snapshots WHERE case_id = $1 AND job = $2",
                id,
                serde_json::to_string(&job)?
            );
            for row in fields.fetch_all(&mut *connection).await? {
                snapshot.insert(row.try_get(1)?, record(&row)?);
            }
            snapshots.push(JobSnapshot { job, snapshot: serde_json::from_value(snapshot.into())? });
        }
        let history = history(connection, &case.host.hardware).await?;
        let runs = Vec::from_iter(case.probes.iter().map(|asked| &*asked.run));
        let name = (&*case.cluster, &*case.host.name);
        let probe_results =
            super::probes::of_hardware(connection, name, &case.host.hardware, &runs).await?;
        let mut snapshots = snapshots.into_iter();
        Ok(CaseDetail {
            case: case.view(),
            timeline: timeline(connection, id, MAX_EVENTS).await?,
            snapshot: snapshots.next().unwrap_or_default().snapshot,
            other_snapshots: snapshots.collect(),
            history: history.iter().filter(|other| other.id != id).map(Record::view).collect(),
            probe_results,
        })
    }

    /// A case's window, as the JSON that was saved.
    pub async fn evidence(&self, id: i64) -> Result<Option<String>, Error> {
        let row = sql!(
            "SELECT e.body FROM evidence e JOIN cases c ON c.evidence = e.name WHERE c.id = $1",
            id
        );
        Ok(row.fetch_optional(&self.readers).await?.map(|row| row.try_get(0)).transpose()?)
    }

    /// The clusters that have cases for the rules to look at.
    pub async fn clusters(&self, now_s: f64) -> Result<Vec<String>, Error> {
        let rows = sql!("SELECT DISTINCT cluster FROM cases WHERE needed_until_s > $1", now_s);
        let rows = rows.fetch_all(&self.pool).await?;
        Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
    }

    pub async fn has_work(&self, cluster: &str, now_s: f64) -> Result<bool, Error> {
        let row = sql!(
            "SELECT id FROM cases WHERE cluster = $1 AND due_s <= $2 LIMIT 1",
            column(cluster),
            now_s
        );
        Ok(row.fetch_optional(&self.pool).await?.is_some())
    }

    /// The part of the status that the store knows.
    pub async fn status(&self, now_s: f64) -> Result<Status, Error> {
        let controls: Controls =
            record(&sql!("SELECT record FROM controls").fetch_one(&self.pool).await?)?;
        let sent = sql!("SELECT COUNT(*) FROM sent WHERE sent_s > $1", now_s - DAY_S);
        let mut status = Status {
            paused: controls.pauses.first().cloned(),
            pauses: controls.pauses,
            breakers: controls.breakers,
            holds: controls.holds,
            reports_today: sent.fetch_one(&self.pool).await?.try_get::<i64, _>(0)? as u64,
            cases: State::ALL.iter().map(|&state| (state, 0)).collect(),
            reports: ReportStatus::ALL.iter().map(|&status| (status, 0)).collect(),
            ..Status::default()
        };
        fn add<K: Copy>(
            counts: &mut BTreeMap<K, u64>,
            name: fn(K) -> &'static str,
            key: &str,
            n: u64,
        ) {
            counts.iter_mut().filter(|(k, _)| name(**k) == key).for_each(|(_, count)| *count += n);
        }
        let groups = sql!(
            "SELECT state, report, is_open, cordoned, stuck, COUNT(*) FROM cases GROUP BY 1, 2, 3, 4, 5"
        );
        for row in groups.fetch_all(&self.pool).await? {
            let number = |column: usize| row.try_get::<i64, _>(column).map(|n| n as u64);
            let count = number(5)?;
            add(&mut status.cases, State::name, &row.try_get::<String, _>(0)?, count);
            add(
                &mut status.reports,
                ReportStatus::name,
                &row.try_get::<String, _>(1)?,
                number(2)? * count,
            );
            status.cordoned += number(3)? * count;
            status.stuck += number(4)? * count;
        }
        Ok(status)
    }
}
