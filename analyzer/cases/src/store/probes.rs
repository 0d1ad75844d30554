//! The results of probes, by host and by hardware.

use super::{Store, column, record};
use crate::error::Error;
use crate::hardware::Hardware;
use crate::probe::{ProbeFilter, ProbeRecord};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, Row};
use std::collections::BTreeSet;

/// The latest results that are kept of each host, and of all. One of eight GPUs has about 9 KiB.
const MAX_OF_HOST: i64 = 32;
const MAX_IN_ALL: i64 = 1 << 17;
/// The latest that are shown with a case or a host.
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
        "SELECT body FROM probes WHERE cluster = $1 AND host = $2 ORDER BY id DESC",
        column(cluster),
        column(host)
    );
    Ok(select.fetch_all(connection).await?)
}

async fn of_part(connection: &mut AnyConnection, part: &str) -> Result<Vec<AnyRow>, Error> {
    let select = sql!(
        "SELECT body FROM probes JOIN probe_parts ON probe_id = id WHERE part = $1 ORDER BY id DESC LIMIT $2",
        column(part),
        MAX_OF_HOST
    );
    Ok(select.fetch_all(connection).await?)
}

/// Those of some hardware under any name, and the `runs` under its present name. Newest first.
pub(super) async fn of_hardware(
    connection: &mut AnyConnection,
    (cluster, name): (&str, &str),
    hardware: &Hardware,
    runs: &[&str],
) -> Result<Vec<ProbeRecord>, Error> {
    let named = sql!(
        "SELECT id FROM probes WHERE cluster = $1 AND host = $2",
        column(cluster),
        column(name)
    );
    let of_part =
        |part: &String| sql!("SELECT probe_id FROM probe_parts WHERE part = $1", column(part));
    let mut ids = BTreeSet::<i64>::new();
    for select in Vec::from_iter(hardware.parts().map(of_part).chain([named])) {
        for row in select.fetch_all(&mut *connection).await? {
            ids.insert(row.try_get(0)?);
        }
    }
    let belongs = |probe: &ProbeRecord| {
        let has_name = probe.cluster == cluster && probe.result.host == name;
        probe.hardware.is(hardware).unwrap_or(has_name)
            || has_name && runs.contains(&&*probe.result.run)
    };
    let mut probes = Vec::new();
    while let Some(id) = ids.pop_last().filter(|_| probes.len() < MAX_SHOWN) {
        let row = sql!("SELECT body FROM probes WHERE id = $1", id)
            .fetch_optional(&mut *connection)
            .await?;
        probes.extend(row.as_ref().map(record).transpose()?.filter(belongs));
    }
    Ok(probes)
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
