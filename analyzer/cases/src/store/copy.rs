//! Copies a SQLite store into an empty PostgreSQL one.

use super::{DATABASE_FILE, Location, Store};
use crate::error::Error;
use sqlx::any::AnyTypeInfoKind;
use sqlx::{AssertSqlSafe, Row, ValueRef};
use std::collections::BTreeMap;
use std::path::Path;

/// Each comes after those that it refers to.
const TABLES: [&str; 25] = [
    "controls",
    "cases",
    "events",
    "parts",
    "case_jobs",
    "job_snapshots",
    "evidence",
    "rosters",
    "sent",
    "log",
    "log_hosts",
    "probes",
    "probe_parts",
    "clusters",
    "machines",
    "machine_parts",
    "runs",
    "lives",
    "run_rosters",
    "views",
    "stints",
    "losses",
    "loss_totals",
    "moves",
    "notices",
];

/// Copies all or nothing, and says how many rows each table had.
pub async fn copy(data_dir: &Path, to: &Location) -> Result<BTreeMap<&'static str, u64>, Error> {
    if !data_dir.join(DATABASE_FILE).is_file() {
        return Err(Error::Invalid(format!("{} has no {DATABASE_FILE}", data_dir.display())));
    }
    let source = Store::open(&Location::Directory(data_dir.into())).await?;
    let mut tx = Store::open(to).await?.pool.begin().await?;
    let untouched = sql!(
        "DELETE FROM controls WHERE record = '{}' AND NOT EXISTS (SELECT 1 FROM log UNION ALL SELECT 1 FROM probes
         UNION ALL SELECT 1 FROM clusters)"
    );
    if untouched.execute(&mut *tx).await?.rows_affected() != 1 {
        return Err(Error::Conflict(
            "the PostgreSQL store is in use; copy into an empty database".into(),
        ));
    }
    let mut counts = BTreeMap::new();
    for table in TABLES {
        let page = match table {
            "evidence" => 1,
            "run_rosters" | "views" => 50,
            _ => 1000,
        };
        let select =
            format!("SELECT rowid, * FROM {table} WHERE rowid > $1 ORDER BY rowid LIMIT {page}");
        let (mut last, count) = (0i64, counts.entry(table).or_default());
        loop {
            let rows = sql!(AssertSqlSafe(select.clone()), last).fetch_all(&source.pool).await?;
            if rows.is_empty() {
                break;
            }
            for row in &rows {
                let places: Vec<_> = (1..row.len()).map(|n| format!("${n}")).collect();
                let mut insert = sql!(AssertSqlSafe(format!(
                    "INSERT INTO {table} VALUES ({})",
                    places.join(", ")
                )));
                for n in 1..row.len() {
                    insert = match row.try_get_raw(n)?.type_info().kind() {
                        AnyTypeInfoKind::Text => insert.bind(row.try_get::<String, _>(n)?),
                        AnyTypeInfoKind::Double => insert.bind(row.try_get::<f64, _>(n)?),
                        AnyTypeInfoKind::Blob => insert.bind(row.try_get::<Vec<u8>, _>(n)?),
                        _ => insert.bind(row.try_get::<i64, _>(n)?),
                    };
                }
                insert.execute(&mut *tx).await?;
                (last, *count) = (row.try_get(0)?, *count + 1);
            }
        }
    }
    for table in ["events", "log", "probes", "machines", "runs"] {
        let advance = format!("SELECT setval('{table}_id_seq', MAX(id)) FROM {table}");
        sql!(AssertSqlSafe(advance)).execute(&mut *tx).await?;
    }
    tx.commit().await?;
    source.close().await;
    Ok(counts)
}
