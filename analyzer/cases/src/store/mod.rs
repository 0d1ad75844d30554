//! The store, on SQLite or PostgreSQL.
//!
//! Writers take turns, so each transaction sees all earlier ones and a cap cannot be passed by two
//! analyzers at once. A commit is on disk before it returns. Records are JSON, with the few columns
//! that queries need beside them.

/// A statement with its arguments.
macro_rules! sql {
    ($text:expr $(, $argument:expr)* $(,)?) => { sqlx::query::<sqlx::Any>($text)$(.bind($argument))* };
}

mod copy;
mod history;
mod ledger;
mod log;
mod notices;
mod probes;
mod read;
mod upgrade;

pub use copy::copy;
pub(crate) use history::Machines;
pub(crate) use ledger::{Lease, Turn};

use crate::Boxed;
use crate::error::Error;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyPoolOptions, AnyRow};
use sqlx::{AnyPool, AssertSqlSafe, Row};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::{Mutex, Semaphore};

/// Each entry brings the schema from one version to the next. None is ever changed.
const MIGRATIONS: &[&str] = &[
    include_str!("0001.sql"),
    include_str!("0002.sql"),
    include_str!("0003.sql"),
    include_str!("0004.sql"),
];
const DATABASE_FILE: &str = "laggard.db";
/// In each of the two pools.
const CONNECTIONS: u32 = 4;

/// Where the store is.
#[derive(Clone)]
#[non_exhaustive]
pub enum Location {
    /// SQLite, in this folder, for one analyzer.
    Directory(PathBuf),
    /// PostgreSQL, at this URL, for any number.
    Postgres(String),
    /// SQLite, gone when the analyzer ends.
    Memory,
}

/// The URL may hold a password, so it is never shown.
impl std::fmt::Debug for Location {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Location::Directory(dir) => write!(out, "{}", dir.join(DATABASE_FILE).display()),
            Location::Postgres(_) => write!(out, "PostgreSQL"),
            Location::Memory => write!(out, "memory"),
        }
    }
}

impl Location {
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self, Location::Postgres(_))
    }
}

pub(crate) struct Store {
    /// For turns, leases and the status. No reader can use it up, so `pause` always gets through.
    pool: AnyPool,
    readers: AnyPool,
    /// A search may read the whole log, so searches get only some of the readers' connections.
    searches: Arc<Semaphore>,
    shared: bool,
    /// This analyzer's writers queue here. SQLite has them poll, which can starve one.
    writers: Arc<Mutex<()>>,
    /// Keeps a second analyzer out of a SQLite store.
    _lock: Option<File>,
}

impl Store {
    /// Opens the store, creating it or bringing its schema up to date.
    pub fn open(location: &Location) -> Boxed<'_, Result<Store, Error>> {
        Box::pin(Store::connect(location))
    }

    async fn connect(location: &Location) -> Result<Store, Error> {
        sqlx::any::install_default_drivers();
        let options = AnyPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(Duration::from_secs(5));
        let (url, options, lock) = match location {
            Location::Directory(dir) => {
                let lock = lock(dir).map_err(|error| Error::Store(error.to_string()))?;
                (sqlite_url(dir)?, options, Some(lock))
            }
            Location::Postgres(url) => (url.clone(), options, None),
            Location::Memory => {
                let options = options.max_connections(1).idle_timeout(None).max_lifetime(None);
                ("sqlite::memory:".into(), options, None)
            }
        };
        let shared = location.is_shared();
        let set_up = match shared {
            // An analyzer that freezes during its turn must not stop the others. A server may be
            // set up to lose its last commits in a crash, and one of those could be a report.
            true => {
                "SET idle_in_transaction_session_timeout = '10s'; SET synchronous_commit = on;
                 SET client_min_messages = warning"
            }
            false => "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL",
        };
        // The pool would hide a failure behind its time-out, so the first connection is made here.
        let mut first = <sqlx::AnyConnection as sqlx::Connection>::connect(&url).await?;
        sqlx::raw_sql(set_up).execute(&mut first).await?;
        let options = options.after_connect(move |connection, _| {
            Box::pin(async move { sqlx::raw_sql(set_up).execute(connection).await.map(drop) })
        });
        let pool = options.clone().connect_lazy(&url)?;
        // A second connection to a store in memory would be another store.
        let readers = if matches!(location, Location::Memory) {
            pool.clone()
        } else {
            options.connect_lazy(&url)?
        };
        let searches = Arc::new(Semaphore::new(CONNECTIONS as usize / 2));
        let store = Store { pool, readers, searches, shared, writers: Arc::default(), _lock: lock };
        if !shared {
            check(&mut first).await?;
        }
        store.migrate().await?;
        sqlx::Connection::close(first).await?;
        Ok(store)
    }

    async fn migrate(&self) -> Result<(), Error> {
        let mut tx = self.pool.begin().await?;
        if self.shared {
            sqlx::raw_sql("DO 'BEGIN PERFORM pg_advisory_xact_lock(1818322791); END'")
                .execute(&mut *tx)
                .await?;
        }
        sql!("CREATE TABLE IF NOT EXISTS migrations (version BIGINT PRIMARY KEY)")
            .execute(&mut *tx)
            .await?;
        let version: i64 =
            sql!("SELECT COUNT(*) FROM migrations").fetch_one(&mut *tx).await?.try_get(0)?;
        let Some(pending) = MIGRATIONS.get(version as usize..) else {
            return Err(Error::Store(format!(
                "a later release wrote it (schema {version}); upgrade this one"
            )));
        };
        let auto_key = if self.shared { "BIGSERIAL PRIMARY KEY" } else { "INTEGER PRIMARY KEY" };
        for (version, script) in (version + 1..).zip(pending) {
            sqlx::raw_sql(AssertSqlSafe(script.replace("AUTO_KEY", auto_key)))
                .execute(&mut *tx)
                .await?;
            if version == 2 {
                upgrade::to_version_2(&mut tx).await?;
            }
            sql!("INSERT INTO migrations VALUES ($1)", version).execute(&mut *tx).await?;
        }
        Ok(tx.commit().await?)
    }

    #[cfg(test)]
    pub async fn exhaust_readers(&self) -> Vec<sqlx::pool::PoolConnection<sqlx::Any>> {
        let mut taken = Vec::new();
        for _ in 0..CONNECTIONS {
            taken.push(self.readers.acquire().await.unwrap());
        }
        taken
    }

    pub async fn close(&self) {
        self.pool.close().await;
        self.readers.close().await;
    }
}

/// Looks for damage in SQLite's tables. Those that hold most of the history are left out, since to read
/// gigabytes would hold up each start, and no action rests on them.
async fn check(connection: &mut sqlx::AnyConnection) -> Result<(), Error> {
    let findings = sql!(
        "SELECT quick_check FROM sqlite_schema t, pragma_quick_check(t.name) WHERE t.type = 'table'
         AND t.name NOT IN ('lives', 'run_rosters', 'views', 'stints', 'losses') AND quick_check <> 'ok' LIMIT 1"
    );
    match findings.fetch_optional(connection).await? {
        Some(row) => Err(Error::Store(format!("it is corrupt: {}", row.try_get::<String, _>(0)?))),
        None => Ok(()),
    }
}

fn lock(dir: &Path) -> std::io::Result<File> {
    std::fs::create_dir_all(dir)?;
    let file = File::options().create(true).append(true).open(dir.join("laggard.lock"))?;
    match file.try_lock() {
        Err(std::fs::TryLockError::WouldBlock) => {
            Err(std::io::Error::other("another analyzer is using it"))
        }
        result => result.map(|()| file).map_err(Into::into),
    }
}

fn sqlite_url(dir: &Path) -> Result<String, Error> {
    let path = std::path::absolute(dir.join(DATABASE_FILE)).ok();
    let url = path.and_then(|path| url::Url::from_file_path(path).ok());
    let url = url.ok_or_else(|| Error::Store("that is not a usable path".into()))?;
    Ok(format!("sqlite://{}?mode=rwc", url.path()))
}

/// A name as a column holds it. PostgreSQL has no NUL in text.
fn column(name: &str) -> String {
    name.replace('\0', "\u{fffd}")
}

/// The JSON record in a row's first column. It is read as bytes, as everywhere else, because serde
/// compiles a type's reader again for each kind of input.
fn record<T: DeserializeOwned>(row: &AnyRow) -> Result<T, Error> {
    Ok(serde_json::from_slice(row.try_get::<String, _>(0)?.as_bytes())?)
}

fn records<T: DeserializeOwned>(rows: Vec<AnyRow>) -> Result<Vec<T>, Error> {
    rows.iter().map(record).collect()
}

/// How many rows a list gives.
fn limit(asked: Option<u32>) -> i64 {
    asked.unwrap_or(1000).min(10_000).into()
}
