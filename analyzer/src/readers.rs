//! Keeps readers from holding up detection.
//!
//! A job's view needs the engine, and pushes wait meanwhile. So each view is made once for each
//! evaluation, in parts, one at a time, and the engine then rests for as long as the part took.

use crate::analyzer::Analyzer;
use crate::views::{Asked, JobView};
use laggard_detect::Engine;
use laggard_detect::result::{JobKey, JobResult};
use std::collections::HashMap;
use std::sync::{Arc, PoisonError};
use tokio::sync::{Mutex, OnceCell, Semaphore};
use tokio::task::{JoinError, spawn_blocking};
use tokio::time::{Instant, sleep_until};

/// The most views, and the most hosts beside their peers, that are kept of one evaluation.
const MAX_KEPT: usize = 1024;
/// The threads that each kind of reader may use at once. The rest are left for the detector.
const THREADS: usize = 2;

pub struct Readers {
    /// When the engine may next be used for a view.
    turn: Arc<Mutex<Instant>>,
    live: Arc<Semaphore>,
    stored: Arc<Semaphore>,
    kept: std::sync::Mutex<Kept>,
}

#[derive(Default)]
struct Kept {
    evaluated_s: Option<f64>,
    views: HashMap<JobKey, Arc<OnceCell<Arc<JobView>>>>,
    hosts: HashMap<(JobKey, String), Arc<OnceCell<Asked>>>,
}

fn cell<K: std::hash::Hash + Eq, V>(
    cells: &mut HashMap<K, Arc<OnceCell<V>>>,
    key: K,
) -> Arc<OnceCell<V>> {
    let is_kept = cells.len() < MAX_KEPT || cells.contains_key(&key);
    if is_kept { cells.entry(key).or_default().clone() } else { Arc::default() }
}

impl Default for Readers {
    fn default() -> Self {
        let threads = || Arc::new(Semaphore::new(THREADS));
        let turn = Arc::new(Mutex::new(Instant::now()));
        Readers { turn, live: threads(), stored: threads(), kept: Default::default() }
    }
}

/// The thread counts until the work ends, even if its client has left.
async fn on_thread<T: Send + 'static>(
    threads: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    let permit = threads.clone().acquire_owned().await;
    spawn_blocking(move || (work(), permit).0).await
}

impl Readers {
    /// For work on what is in memory, such as writing it as JSON.
    pub async fn render<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        on_thread(&self.live, work).await
    }

    /// For work that waits for the store. A store that hangs leaves the live views their threads.
    pub async fn recall<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, JoinError> {
        let runtime = tokio::runtime::Handle::current();
        on_thread(&self.stored, move || runtime.block_on(work)).await
    }
}

impl Analyzer {
    /// Reads the engine in its turn.
    pub async fn read_engine<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Engine) -> T + Send + 'static,
    ) -> Result<T, JoinError> {
        let mut turn = self.readers.turn.clone().lock_owned().await;
        if *turn > Instant::now() {
            sleep_until(*turn).await;
        }
        self.with_engine(move |engine| {
            let start = Instant::now();
            let value = read(engine);
            *turn = Instant::now() + start.elapsed();
            value
        })
        .await
    }

    /// `job` is the attempt's result, if it has one.
    pub async fn make_view(
        &self,
        key: JobKey,
        job: Option<JobResult>,
    ) -> Result<JobView, JoinError> {
        let on_compute_engine = self.config.is_on_compute_engine();
        let has_suspects = job.as_ref().is_some_and(|job| !job.suspects.is_empty());
        let mut view = self.read_engine(move |engine| JobView::charts(engine, key, job)).await?;
        if !has_suspects {
            return Ok(view);
        }
        self.read_engine(move |engine| {
            view.describe_suspects(engine, on_compute_engine);
            view
        })
        .await
    }

    /// As of the latest evaluation.
    pub async fn view(
        &self,
        key: JobKey,
        host: Option<String>,
    ) -> Result<(Arc<JobView>, Option<Asked>), JoinError> {
        let snapshot = self.snapshot();
        let (view, asked) = {
            let mut kept = self.readers.kept.lock().unwrap_or_else(PoisonError::into_inner);
            if kept.evaluated_s != snapshot.time_s {
                *kept = Kept { evaluated_s: snapshot.time_s, ..Kept::default() };
            }
            let asked = host.map(|host| (cell(&mut kept.hosts, (key.clone(), host.clone())), host));
            (cell(&mut kept.views, key.clone()), asked)
        };
        let make =
            async || self.make_view(key.clone(), snapshot.job(&key).cloned()).await.map(Arc::new);
        let view = view.get_or_try_init(make).await?.clone();
        let Some((asked, host)) = asked else { return Ok((view, None)) };
        let (shown, on_compute_engine) = (view.clone(), self.config.is_on_compute_engine());
        let make =
            || self.read_engine(move |engine| Asked::new(engine, &shown, &host, on_compute_engine));
        Ok((view, Some(asked.get_or_try_init(make).await?.clone())))
    }
}
