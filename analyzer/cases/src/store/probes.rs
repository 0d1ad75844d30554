//! The results of probes, by host and by hardware.

use super::{Store, column, record};
use crate::error::Error;
use crate::probe::{ProbeFilter, ProbeRecord};
use crate::record::Record;
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Row};
use std::collections::BTreeMap;

/// The latest results that are kept of each host, and of all. One of eight GPUs has about 9 KiB.
const MAX_OF_HOST: i64 = 32;
const MAX_IN_ALL: i64 = 1 << 17;
/// The latest that are shown with a case.
const MAX_SHOWN: usize = 8;

/// A result that is sent again replaces the first.
pub(super) async fn save(tx: &mut AnyConnection, probe: &ProbeRecord) -> Result<(), Error> {
    let [cluster, host, run] =
        [&probe.cluster, &probe.result.host, &probe.result.run].map(|it| column(it));
    let outdated = sql!(
        "DELETE FROM probes WHERE cluster = $1 AND host = $2 AND (run = $3 OR id NOT IN
         (SELECT id FROM probes WHERE cluster = $1 AND host = $2 AND run <> $3 ORDER BY id DESC LIMIT $4))",
        &cluster,
        &host,
        &run,
        MAX_OF_HOST - 1
    );
    outdated.execute(&mut *tx).await?;
    let insert = sql!(
        "INSERT INTO probes (cluster, host, run, time_s, body) VALUES ($1, $2, $3, $4, $5) RETURNING id",
        cluster,
        host,
        run,
        probe.result.time_s,
        serde_json::to_string(probe)?
    );
    let id: i64 = insert.fetch_one(&mut *tx).await?.try_get(0)?;
    for part in probe.hardware.parts() {
        let insert = sql!(
            "INSERT INTO probe_parts VALUES ($1, $2) ON CONFLICT DO NOTHING",
            id,
            column(part)
        );
        insert.execute(&mut *tx).await?;
    }
    sql!("DELETE FROM probes WHERE id <= $1", id - MAX_IN_ALL).execute(tx).await?;
    Ok(())
}

async fn of_host(
    connection: &mut AnyConnection,
    cluster: &str,
    host: &str,
) -> Result<Vec<AnyRow>, Error> {
    let select = sql!(
        "SELECT body, id FROM probes WHERE cluster = $1 AND host = $2 ORDER BY id DESC",
        column(cluster),
        column(host)
    );
    Ok(select.fetch_all(connection).await?)
}

async fn of_part(connection: &mut AnyConnection, part: &str) -> Result<Vec<AnyRow>, Error> {
    let select = sql!(
        "SELECT body, id FROM probes JOIN probe_parts ON probe_id = id WHERE part = $1 ORDER BY id DESC LIMIT $2",
        column(part),
        MAX_OF_HOST
    );
    Ok(select.fetch_all(connection).await?)
}

/// Those of a case's hardware under any name, and those that it asked for. Newest first.
pub(super) async fn of_case(
    connection: &mut AnyConnection,
    case: &Record,
) -> Result<Vec<ProbeRecord>, Error> {
    let (name, hardware) = (&case.host.name, &case.host.hardware);
    let mut rows = BTreeMap::<i64, AnyRow>::new();
    let mut found = of_host(connection, &case.cluster, name).await?;
    for part in hardware.parts() {
        found.extend(of_part(connection, part).await?);
    }
    for row in found {
        rows.insert(row.try_get(1)?, row);
    }
    let belongs = |probe: &ProbeRecord| {
        let has_name = probe.cluster == case.cluster && probe.result.host == *name;
        probe.hardware.is(hardware).unwrap_or(has_name)
            || has_name && case.probes.iter().any(|asked| asked.run == probe.result.run)
    };
    let probes = rows.values().rev().map(record).filter(|it| it.as_ref().ok().is_none_or(belongs));
    probes.take(MAX_SHOWN).collect()
}

impl Store {
    pub async fn probes(&self, filter: &ProbeFilter) -> Result<Vec<ProbeRecord>, Error> {
        let connection = &mut *self.readers.acquire().await?;
        super::records(match &filter.gpu {
            Some(uuid) => of_part(connection, uuid).await?,
            None => {
                of_host(connection, filter.cluster.as_deref().unwrap_or("default"), &filter.host)
                    .await?
            }
        })
    }
}
