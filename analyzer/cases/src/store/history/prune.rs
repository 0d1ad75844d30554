//! Keeps the history within its limits.

use super::super::Store;
use crate::error::Error;
use crate::history::Retention;
use sqlx::Row;

/// The most runs, and the most views, that one turn drops.
const AT_ONCE: i64 = 100;
const MIB: f64 = (1 << 20) as f64;

impl Store {
    /// Drops some of what is too old or too much. Says whether more may be left.
    pub async fn prune_history(&self, before_s: f64, retention: Retention) -> Result<bool, Error> {
        let (mut tx, _place) = self.history_turn().await?;
        let count: i64 = sql!("SELECT COUNT(*) FROM runs").fetch_one(&mut *tx).await?.try_get(0)?;
        let excess = (count - i64::from(retention.max_runs)).clamp(0, AT_ONCE);
        let runs = sql!(
            "DELETE FROM runs WHERE id IN (SELECT id FROM runs WHERE end_s < $1 ORDER BY end_s LIMIT $2)",
            if excess > 0 { f64::MAX } else { before_s },
            if excess > 0 { excess } else { AT_ONCE }
        );
        let mut dropped = runs.execute(&mut *tx).await?.rows_affected();
        if dropped == 0 {
            let views =
                sql!("SELECT COALESCE(SUM(size), 0.0) FROM views").fetch_one(&mut *tx).await?;
            let mut excess_bytes =
                views.try_get::<f64, _>(0)? - f64::from(retention.max_views_mib) * MIB;
            let oldest =
                sql!("SELECT run, number, size FROM views ORDER BY time_s LIMIT $1", AT_ONCE);
            for row in oldest.fetch_all(&mut *tx).await? {
                if excess_bytes > 0.0 {
                    let (run, number): (i64, i64) = (row.try_get(0)?, row.try_get(1)?);
                    sql!("DELETE FROM views WHERE run = $1 AND number = $2", run, number)
                        .execute(&mut *tx)
                        .await?;
                    (excess_bytes, dropped) =
                        (excess_bytes - row.try_get::<f64, _>(2)?, dropped + 1);
                }
            }
        }
        if dropped == 0 {
            for delete in [
                "DELETE FROM machines WHERE seen_s < $1 AND NOT EXISTS (SELECT 1 FROM stints WHERE machine = machines.id)",
                "DELETE FROM moves WHERE started_s < $1",
                "DELETE FROM clusters WHERE heard_s < $1",
            ] {
                sql!(delete, before_s).execute(&mut *tx).await?;
            }
        }
        tx.commit().await?;
        Ok(dropped > 0)
    }
}
