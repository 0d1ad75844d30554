//! Jobs that were moved off their suspects.

use super::super::column;
use crate::case::{MigrationTest, Phase};
use crate::error::Error;
use crate::record::Record;
use laggard_detect::result::JobKey;
use laggard_history::{Life, Move};
use sqlx::{AnyConnection, Row};

/// A case's test, once its job has stopped. Cases that are tested together have the same one.
fn done_move(case: &Record) -> Option<MigrationTest> {
    case.stage().test()?;
    let has_moved = |test: &MigrationTest| test.phase == Phase::Waiting || test.moved_job.is_some();
    case.view().test.filter(has_moved)
}

pub(in super::super) async fn save(
    tx: &mut AnyConnection,
    case: &Record,
    old: Option<&Record>,
) -> Result<(), Error> {
    let Some(test) = done_move(case).filter(|test| old.and_then(done_move).as_ref() != Some(test))
    else {
        return Ok(());
    };
    let (from, to) = (&test.migration.job, test.moved_job.as_ref());
    let upsert = sql!(
        "INSERT INTO moves VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) ON CONFLICT (job_id, cluster, attempt, started_s)
         DO UPDATE SET to_job_id = $7, to_attempt = $8, speedup = $9 WHERE moves.speedup = 0 AND $8 >= 0",
        column(&from.id),
        column(&from.cluster),
        i64::from(from.attempt),
        test.started_s,
        case.id,
        i64::from(test.by_hand),
        column(to.map_or("", |job| &job.id)),
        to.map_or(-1, |job| i64::from(job.attempt)),
        test.speedup.filter(|it| test.phase == Phase::Ended && it.low > 0.0).map_or(0.0, |it| it.estimate)
    );
    upsert.execute(tx).await?;
    Ok(())
}

/// The latest move that made this run faster, and not an earlier one with the same key.
pub(super) async fn leading_to(
    tx: &mut AnyConnection,
    key: &JobKey,
    life: &Life,
) -> Result<Option<Move>, Error> {
    let select = sql!(
        "SELECT m.started_s, m.speedup, COALESCE((SELECT MAX(r.end_s) FROM runs r WHERE r.job_id = m.job_id
           AND r.cluster = m.cluster AND r.attempt = m.attempt AND r.start_s <= m.started_s), m.started_s)
         FROM moves m WHERE m.to_job_id = $1 AND m.cluster = $2 AND m.to_attempt = $3 AND m.speedup > 0
           AND NOT EXISTS (SELECT 1 FROM runs r WHERE r.job_id = $1 AND r.cluster = $2 AND r.attempt = $3
             AND r.end_s > m.started_s AND r.end_s < $4)
         ORDER BY m.started_s DESC LIMIT 1",
        column(&key.id),
        column(&key.cluster),
        i64::from(key.attempt),
        life.start_s
    );
    let Some(row) = select.fetch_optional(tx).await? else { return Ok(None) };
    let (started_s, speedup, stopped_s): (f64, f64, f64) =
        (row.try_get(0)?, row.try_get(1)?, row.try_get(2)?);
    // Where a scheduler counts no attempts, the run is its own predecessor, and no gap shows.
    let resumed_s =
        if stopped_s <= life.start_s { life.start_s } else { started_s.max(life.start_s) };
    Ok(Some(Move { stopped_s: stopped_s.min(resumed_s), resumed_s, speedup }))
}
