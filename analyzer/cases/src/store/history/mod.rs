//! Past runs, hardware and losses. `0004.sql` describes the tables.
//!
//! Writers of history take turns among themselves, so on PostgreSQL they hold up no case.

mod hosts;
mod machines;
mod moves;
mod prune;
mod read;
mod report;
mod runs;

pub(crate) use machines::Machines;
pub(super) use moves::save as save_move;

use super::Store;
use crate::error::Error;
use laggard_detect::result::JobKey;
use laggard_history::LossCause;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use sqlx::{Any, Row, Transaction};
use std::io::Read;
use tokio::sync::MutexGuard;

const HOUR_S: f64 = 3600.0;
/// The `cause` of GPU time that was not lost, but won back.
const WON_BACK: &str = "won_back";
/// Ten times the roster of 65,536 hosts.
const MAX_UNPACKED_BYTES: u64 = 512 << 20;

impl Store {
    pub(super) async fn history_turn(
        &self,
    ) -> Result<(Transaction<'static, Any>, Option<MutexGuard<'_, ()>>), Error> {
        let place = if self.shared { None } else { Some(self.writers.lock().await) };
        let mut tx = self.pool.begin().await?;
        sql!("UPDATE history_turn SET turn = turn + 1").execute(&mut *tx).await?;
        Ok((tx, place))
    }
}

/// What [`crate::history::pack`] made, from a row's first column.
fn unpack<T: DeserializeOwned>(row: &AnyRow) -> Result<T, Error> {
    let packed: Vec<u8> = row.try_get(0)?;
    let mut json = Vec::new();
    zstd::Decoder::new(&packed[..])
        .and_then(|reader| reader.take(MAX_UNPACKED_BYTES).read_to_end(&mut json))
        .map_err(|error| Error::Store(error.to_string()))?;
    Ok(serde_json::from_slice(&json)?)
}

fn key_of(row: &AnyRow) -> Result<JobKey, Error> {
    let attempt = row.try_get::<i64, _>("attempt")? as u32;
    Ok(JobKey { cluster: row.try_get("cluster")?, id: row.try_get("job_id")?, attempt })
}

/// `None` for what was won back.
fn cause_of(row: &AnyRow) -> Result<Option<LossCause>, Error> {
    let name: String = row.try_get("cause")?;
    Ok(LossCause::ALL.iter().copied().find(|cause| cause.name() == name))
}

fn ids(rows: Vec<AnyRow>) -> Result<Vec<i64>, Error> {
    Ok(rows.iter().map(|row| row.try_get(0)).collect::<Result<_, _>>()?)
}

/// For `IN (...)`, which may not be empty. No row has the id 0.
fn id_list(ids: impl IntoIterator<Item = i64>) -> String {
    ids.into_iter().fold("0".into(), |list, id| format!("{list}, {id}"))
}
