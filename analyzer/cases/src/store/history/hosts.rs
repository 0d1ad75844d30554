//! One machine's record.

use super::super::{Store, column, probes, read, record, records};
use super::machines::{self, Machine, Stint};
use super::{HOUR_S, id_list, key_of};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::history::{FoundHost, HostJob, HostName, HostQuery, HostRecord};
use crate::record::Record;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};

const MAX_JOBS: i64 = 200;
const MAX_CASES: i64 = 50;

/// Machines as [`found_hosts`] reads them. `ids` is SQL that chooses them.
pub(super) fn select_machines(ids: &str) -> AssertSqlSafe<String> {
    AssertSqlSafe(format!(
        "SELECT record, id, cluster, host, seen_s FROM machines WHERE id IN ({ids}) ORDER BY host, seen_s DESC"
    ))
}

pub(super) fn found_hosts(rows: Vec<AnyRow>) -> Result<Vec<FoundHost>, Error> {
    let found = |row: &AnyRow| {
        Ok(FoundHost {
            machine: Some(row.try_get(1)?),
            cluster: row.try_get(2)?,
            host: row.try_get(3)?,
            instance_id: record::<Machine>(row)?.hardware.instance_id,
            last_seen_s: row.try_get(4)?,
        })
    };
    rows.iter().map(found).collect()
}

async fn of_machine(connection: &mut AnyConnection, id: i64) -> Result<Option<HostRecord>, Error> {
    let select = sql!(
        "SELECT record, slow_gpus, seen_s, (SELECT COALESCE(SUM(gpu_s), 0.0) FROM losses WHERE machine = $1 AND machine > 0)
         FROM machines WHERE id = $1",
        id
    );
    let Some(row) = select.fetch_optional(&mut *connection).await? else { return Ok(None) };
    let Machine { hardware, names, .. } = record(&row)?;
    let HostName { cluster, host } = names.last().cloned().unwrap_or_default();
    let stints = sql!(
        "SELECT body, run, cluster, job_id, attempt, start_s, end_s FROM stints JOIN runs ON id = run
         WHERE machine = $1 ORDER BY run DESC LIMIT $2",
        id,
        MAX_JOBS
    );
    let job = |row: &AnyRow| {
        let stint: Stint = record(row)?;
        Ok(HostJob {
            run: row.try_get("run")?,
            key: key_of(row)?,
            start_s: row.try_get("start_s")?,
            end_s: row.try_get("end_s")?,
            slower: stint.standings().map(|(_, slower)| slower).reduce(f64::max),
            host: stint.host,
            suspected: stint.was_suspected,
            findings: stint.findings,
        })
    };
    Ok(Some(HostRecord {
        machine: Some(id),
        cluster,
        host,
        hardware,
        names,
        last_seen_s: Some(row.try_get(2)?),
        slow_gpus: serde_json::from_str(&row.try_get::<String, _>(1)?)?,
        lost_gpu_hours: row.try_get::<f64, _>(3)? / HOUR_S,
        jobs: stints.fetch_all(connection).await?.iter().map(job).collect::<Result<_, Error>>()?,
        ..HostRecord::default()
    }))
}

/// Those of its hardware, and those of its name that nothing shows to be other hardware's.
async fn cases(connection: &mut AnyConnection, host: &HostRecord) -> Result<Vec<Record>, Error> {
    let named = sql!(
        "SELECT record FROM cases WHERE cluster = $1 AND host = $2 ORDER BY id DESC LIMIT $3",
        column(&host.cluster),
        column(&host.host),
        MAX_CASES
    );
    let mut cases: Vec<Record> = records(named.fetch_all(&mut *connection).await?)?;
    cases.retain(|case| case.host.hardware.is(&host.hardware).is_none());
    cases.extend(read::history(connection, &host.hardware).await?);
    cases.sort_by_key(|case| std::cmp::Reverse(case.id));
    cases.dedup_by_key(|case| case.id);
    Ok(cases)
}

impl Store {
    pub async fn host_record(
        &self,
        query: &HostQuery,
        live: Option<Hardware>,
    ) -> Result<Option<HostRecord>, Error> {
        let connection = &mut *self.readers.acquire().await?;
        let name = HostName {
            cluster: query.cluster.clone().unwrap_or("default".into()),
            host: query.host.clone(),
        };
        let id = match (query.machine, &live) {
            (Some(id), _) => Some(id),
            (None, Some(live)) => {
                machines::choose(&machines::candidates(connection, &name, live).await?, &name, live)
                    .map(|it| it.0)
            }
            (None, None) => machines::candidates(connection, &name, &Hardware::default())
                .await?
                .first()
                .map(|it| it.0),
        };
        let is_live = live.is_some();
        let mut host = match (of_machine(connection, id.unwrap_or(0)).await?, query.machine) {
            (Some(host), _) => host,
            (None, Some(_)) => return Ok(None),
            (None, None) => {
                let HostName { cluster, host } = name.clone();
                HostRecord {
                    cluster,
                    host,
                    hardware: live.unwrap_or_default(),
                    names: vec![name],
                    ..HostRecord::default()
                }
            }
        };
        host.cases = cases(connection, &host).await?.iter().map(Record::view).collect();
        host.probes =
            probes::of_hardware(connection, (&host.cluster, &host.host), &host.hardware, &[])
                .await?;
        let name = HostName { cluster: host.cluster.clone(), host: host.host.clone() };
        let others = machines::candidates(connection, &name, &Hardware::default()).await?;
        let others =
            id_list(others.iter().map(|it| it.0).filter(|&other| Some(other) != host.machine));
        host.namesakes = found_hosts(
            sql!(select_machines(&others)).persistent(false).fetch_all(connection).await?,
        )?;
        let is_known =
            is_live || host.machine.is_some() || !(host.cases.is_empty() && host.probes.is_empty());
        Ok(is_known.then_some(host))
    }
}
