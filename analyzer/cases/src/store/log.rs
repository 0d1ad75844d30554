//! The stored log.

use super::{Store, column, limit, records};
use crate::error::Error;
use crate::log::{LogEntry, LogFilter};
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use std::time::Duration;
use tokio::time::timeout;

/// The most entries that are kept, however recent.
const MAX_ENTRIES: i64 = 2_000_000;
/// How long a search waits for its turn, and then for its answer.
const SEARCH_WAIT: Duration = Duration::from_secs(30);

pub(super) async fn append(tx: &mut AnyConnection, entries: &[LogEntry]) -> Result<(), Error> {
    for entry in entries {
        let insert = sql!(
            "INSERT INTO log (time_s, kind, cluster, job_id, body) VALUES ($1, $2, $3, $4, $5) RETURNING id",
            entry.time_s,
            column(&entry.kind),
            column(&entry.cluster),
            column(&entry.job_id),
            column(&entry.json)
        );
        let id: i64 = insert.fetch_one(&mut *tx).await?.try_get(0)?;
        for (host, instance_id) in &entry.hosts {
            let insert = sql!(
                "INSERT INTO log_hosts VALUES ($1, $2, $3)",
                id,
                column(host),
                column(instance_id)
            );
            insert.execute(&mut *tx).await?;
        }
    }
    Ok(())
}

impl Store {
    pub async fn append_log(&self, entries: &[LogEntry]) -> Result<(), Error> {
        let _place = self.writers.lock().await;
        let mut tx = self.pool.begin().await?;
        append(&mut tx, entries).await?;
        Ok(tx.commit().await?)
    }

    pub async fn logs(&self, filter: &LogFilter) -> Result<Vec<serde_json::Value>, Error> {
        let conditions = [
            ("kind = ?", &filter.kind),
            ("cluster = ?", &filter.cluster),
            ("job_id = ?", &filter.job_id),
            ("id IN (SELECT entry FROM log_hosts WHERE host = ?)", &filter.host),
            ("id IN (SELECT entry FROM log_hosts WHERE instance_id = ?)", &filter.instance_id),
        ];
        let mut text = "SELECT body FROM log WHERE time_s BETWEEN $1 AND $2".to_owned();
        let mut values = Vec::new();
        for (condition, value) in conditions {
            if let Some(value) = value {
                text = format!(
                    "{text} AND {}",
                    condition.replace('?', &format!("${}", 4 + values.len()))
                );
                values.push(column(value));
            }
        }
        let query = sql!(
            AssertSqlSafe(text + " ORDER BY time_s DESC, id DESC LIMIT $3"),
            filter.since_s.unwrap_or(f64::MIN),
            filter.until_s.unwrap_or(f64::MAX),
            limit(filter.limit)
        );
        let query = values.into_iter().fold(query, |query, value| query.bind(value));
        let busy = |_| {
            Error::Busy("other searches of the log are running; try again, or narrow them".into())
        };
        let turn =
            timeout(SEARCH_WAIT, self.searches.clone().acquire_owned()).await.map_err(busy)?;
        let readers = self.readers.clone();
        // The database goes on with a search whose client has left, so it keeps its turn until then.
        let search = tokio::spawn(async move {
            let _turn = turn;
            query.fetch_all(&readers).await
        });
        let slow = |_| Error::Busy("the search takes too long; narrow it with a time range".into());
        let rows = timeout(SEARCH_WAIT, search).await.map_err(slow)?;
        let mut entries = records(rows.map_err(|error| Error::Store(error.to_string()))??)?;
        entries.reverse();
        Ok(entries)
    }

    /// Drops some of the entries that are too old or too many. Says whether more may be left.
    pub async fn prune_log(&self, before_s: f64) -> Result<bool, Error> {
        const AT_ONCE: i64 = 5000;
        let _place = self.writers.lock().await;
        let delete = sql!(
            "DELETE FROM log WHERE id IN (SELECT id FROM log
             WHERE time_s < $1 OR id <= (SELECT MAX(id) FROM log) - $2 LIMIT $3)",
            before_s,
            MAX_ENTRIES,
            AT_ONCE
        );
        Ok(delete.execute(&self.pool).await?.rows_affected() >= AT_ONCE as u64)
    }
}
