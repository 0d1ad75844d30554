//! The detector for one job, and the routes by which its nodes reach it.

use super::last_calls;
use super::link::{HEALTH_PATH, LEAVE_PATH, digest_of};
use crate::clock::Clock;
use crate::report::Pictures;
use crate::server::bearer;
use anyhow::Result;
use axum::body::Bytes;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use laggard_detect::result::{Document, JobResult};
use laggard_detect::{Config, Engine, Replay};
use laggard_telemetry::report::{Batch, Host, Job, Rank, Report};
use laggard_telemetry::wire;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Semaphore};
use tokio_rustls::TlsAcceptor;

/// Twice the nodes of the largest jobs. Further connections are closed at once.
const MAX_CONNECTIONS: usize = 32_768;
/// How long a client may take over its handshake, or the head of a request.
const PATIENCE: Duration = Duration::from_secs(10);
/// The report of last calls follows a host's own by this much, so that it is no repeat.
const LAST_CALLS_AFTER_S: f64 = 0.1;

pub type Shared = Arc<Mutex<Judge>>;

pub struct Judge {
    clock: Clock,
    engine: Engine,
    /// The name of the job, as the first agent gave it.
    job: Option<String>,
    /// The evaluations while it trained, folded together, with the end of their last step.
    so_far: Option<(JobResult, Option<f64>)>,
    /// The latest evaluation that had new data.
    latest: Option<JobResult>,
    pictures: Pictures,
    /// Each rank's host, and when its latest report ended on that host's clock.
    hosts: BTreeMap<u32, (Arc<Host>, f64)>,
    /// The launchers whose shares of the job have ended, by digest, with their ranks' last calls.
    pub left: BTreeMap<String, Vec<String>>,
}

impl Judge {
    pub fn new(config: Config, clock: Clock) -> Judge {
        let (job, so_far, latest, pictures, hosts, left) = Default::default();
        Judge { clock, engine: Engine::new(config), job, so_far, latest, pictures, hosts, left }
    }

    /// An agent sees the host's other jobs too, and nodes may name this one differently. Ours is
    /// the one whose ranks reach the private socket, in its latest attempt.
    fn take(&mut self, mut batch: Batch) -> Result<(), laggard_detect::Refusal> {
        let host = Arc::new(batch.host.clone());
        for report in &mut batch.reports {
            let shares = report.jobs.drain(..).filter(|share| !share.ranks.is_empty());
            let steps = |share: &Job| share.ranks.iter().any(|rank| !rank.tracks.is_empty());
            if let Some(mut ours) = shares.max_by_key(|share| (share.attempt, steps(share))) {
                (ours.id, ours.attempt) = (self.job.get_or_insert(ours.id).clone(), 0);
                let room = self.engine.config().max_ranks.saturating_sub(self.hosts.len());
                let ranks = ours.ranks.iter().take(room);
                self.hosts.extend(ranks.map(|it| (it.number, (host.clone(), report.end_s))));
                report.jobs.push(ours);
            }
        }
        self.engine.ingest(&batch, (self.clock)())
    }

    /// Tells the detector of ranks that died in calls of unequal size, as one more report of their hosts.
    pub fn take_last_calls(&mut self) -> Result<(), laggard_detect::Refusal> {
        let mut shares: BTreeMap<&str, (&Host, Vec<Rank>)> = BTreeMap::new();
        for rank in last_calls::of_unequal_size(self.left.values().flatten()) {
            if let Some((host, _)) = self.hosts.get(&rank.number) {
                shares.entry(&host.name).or_insert((host, Vec::new())).1.push(rank);
            }
        }
        for (host, ranks) in shares.into_values() {
            let own = self.hosts.values().filter(|(other, _)| other.name == host.name);
            let start_s = own.map(|(_, end_s)| *end_s).fold(f64::MIN, f64::max);
            let end_s = start_s + LAST_CALLS_AFTER_S;
            let jobs =
                vec![Job { id: self.job.clone().unwrap_or_default(), ranks, ..Job::default() }];
            let reports = vec![Report { start_s, end_s, jobs, ..Report::default() }];
            let batch = Batch { host: host.clone(), sent_s: end_s, reports };
            self.engine.ingest(&batch, (self.clock)())?;
            // This is news, even if another host has reported since.
            self.latest = None;
        }
        Ok(())
    }

    /// The job as it is now, if anything new has come of it.
    pub fn evaluate(&mut self) -> Option<&JobResult> {
        let document = self.engine.evaluate((self.clock)());
        let known_s = self.latest.as_ref().map(|job| job.last_data_s);
        let job = document.jobs.first().filter(|job| Some(job.last_data_s) > known_s)?.clone();
        // What a job does after its last step, such as saving, must not blank its verdict.
        let stepped_s = self.engine.steps(&job.key).last().map(|step| step.time_s);
        let is_news = self.so_far.as_ref().is_none_or(|(known, known_s)| {
            stepped_s.is_none() || stepped_s != *known_s || job.signals != known.signals
        });
        if is_news {
            self.pictures.take(&self.engine, &document, false);
            let mut replay = Replay::default();
            replay.record(Document { jobs: Vec::from_iter(self.so_far.take().map(|it| it.0)) });
            replay.record(document);
            self.so_far = replay.finish().jobs.pop().map(|job| (job, stepped_s));
        }
        // The ranks of a hung job are killed one by one, which is no news of the hang.
        let stuck = |job: &JobResult| job.stuck_in.iter().map(|call| call.ranks).sum::<usize>();
        let is_fading = |known: &JobResult| !is_news && (1..stuck(known)).contains(&stuck(&job));
        let known = self.latest.take().filter(is_fading);
        Some(self.latest.insert(known.unwrap_or(job)))
    }

    /// The job as it is, if ranks are stuck. Else as a straggler if it ever was one, or as it trained.
    pub fn result(&self) -> Document {
        let stuck = self.latest.as_ref().filter(|job| !job.stuck_in.is_empty());
        let trained = self.so_far.as_ref().map(|(job, _)| job);
        Document { jobs: stuck.or(trained).cloned().into_iter().collect() }
    }

    pub fn write_report(&mut self, path: &Path) -> Result<()> {
        std::mem::take(&mut self.pictures).write(path, &self.engine, &self.result(), |_| false)
    }
}

/// The digest of a token that has been let in.
#[derive(Clone)]
struct Member(String);

/// Lets in the tokens whose digests name files in `admitted`.
async fn guard(
    State(admitted): State<Arc<PathBuf>>,
    mut request: Request,
    next: Next,
) -> Result<Response, StatusCode> {
    let digest = bearer(request.headers()).map(digest_of);
    let digest = digest.filter(|it| admitted.join(it).exists()).ok_or(StatusCode::UNAUTHORIZED)?;
    request.extensions_mut().insert(Member(digest));
    Ok(next.run(request).await)
}

async fn push(State(judge): State<Shared>, body: Bytes) -> StatusCode {
    let Ok(batch) = wire::decode(&body) else { return StatusCode::BAD_REQUEST };
    judge.lock().await.take(batch).map_or(StatusCode::BAD_REQUEST, |()| StatusCode::NO_CONTENT)
}

async fn leave(
    State(judge): State<Shared>,
    Extension(who): Extension<Member>,
    Json(last_calls): Json<Vec<String>>,
) -> Json<Document> {
    let mut judge = judge.lock().await;
    judge.left.insert(who.0, last_calls);
    Json(judge.result())
}

pub async fn serve(judge: Shared, listener: TcpListener, tls: TlsAcceptor, admitted: PathBuf) {
    let router = Router::new()
        .route(wire::PATH, post(push))
        .route(LEAVE_PATH, post(leave))
        .layer(DefaultBodyLimit::max(wire::MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(Arc::new(admitted), guard))
        .route(HEALTH_PATH, get(StatusCode::NO_CONTENT))
        .with_state(judge);
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(200)).await;
            continue;
        };
        let Ok(place) = room.clone().try_acquire_owned() else { continue };
        let (tls, service) = (tls.clone(), TowerToHyperService::new(router.clone()));
        tokio::spawn(async move {
            if let Ok(Ok(stream)) = tokio::time::timeout(PATIENCE, tls.accept(stream)).await {
                let mut http = http1::Builder::new();
                http.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
                // A client that goes away harms only itself.
                let _ = http.serve_connection(TokioIo::new(stream), service).await;
            }
            drop(place);
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::Verdict;
    use laggard_simulator::Spec;
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    #[test]
    fn a_long_silence_after_the_last_step_leaves_the_verdict_as_it_was() {
        let time_s = Arc::new(AtomicU32::new(0));
        let clock = time_s.clone();
        let mut judge = Judge::new(Config::default(), Arc::new(move || clock.load(Relaxed).into()));
        let mut job = laggard_simulator::Job::new(Spec::new("4711", "node", 4));
        for now_s in (5..=400).step_by(5) {
            time_s.store(now_s, Relaxed);
            for mut batch in job.advance(now_s.into()) {
                let shares = batch.reports.iter_mut().flat_map(|report| &mut report.jobs);
                for rank in shares.flat_map(|share| &mut share.ranks).filter(|_| now_s > 100) {
                    (rank.tracks, rank.quiet_s) = (Vec::new(), (now_s - 100) as f32);
                }
                judge.take(batch).unwrap();
            }
            judge.evaluate();
        }
        assert_eq!(judge.latest.as_ref().unwrap().verdict, Verdict::Unknown);
        assert_eq!(judge.result().jobs[0].verdict, Verdict::Healthy);
    }
}
