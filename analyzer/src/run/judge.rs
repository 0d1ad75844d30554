//! The detector for one job, and the routes by which its nodes reach it.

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
use laggard_detect::result::{Document, JobResult, Verdict};
use laggard_detect::{Config, Engine, Replay};
use laggard_telemetry::report::Batch;
use laggard_telemetry::wire;
use std::collections::BTreeSet;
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

pub type Shared = Arc<Mutex<Judge>>;

pub struct Judge {
    clock: Clock,
    engine: Engine,
    /// The name of the job, as the first agent gave it.
    job: Option<String>,
    /// Every evaluation that had new data, folded together, and the latest of them.
    so_far: Option<JobResult>,
    latest: Option<JobResult>,
    pictures: Pictures,
    /// The digests of the launchers whose shares of the job have ended.
    pub left: BTreeSet<String>,
}

impl Judge {
    pub fn new(config: Config, clock: Clock) -> Judge {
        let (engine, pictures, left) = (Engine::new(config), Pictures::default(), BTreeSet::new());
        Judge { clock, engine, job: None, so_far: None, latest: None, pictures, left }
    }

    /// An agent sees the host's other jobs too, and nodes may name this one differently. Ours is
    /// the one whose ranks reach the private socket, in its latest attempt.
    fn take(&mut self, mut batch: Batch) -> Result<(), laggard_detect::Refusal> {
        for report in &mut batch.reports {
            let shares = report.jobs.drain(..).filter(|share| !share.ranks.is_empty());
            let steps = |share: &laggard_telemetry::report::Job| {
                share.ranks.iter().any(|rank| !rank.tracks.is_empty())
            };
            if let Some(mut ours) = shares.max_by_key(|share| (share.attempt, steps(share))) {
                (ours.id, ours.attempt) = (self.job.get_or_insert(ours.id).clone(), 0);
                report.jobs.push(ours);
            }
        }
        self.engine.ingest(&batch, (self.clock)())
    }

    /// The job as it is now, if anything new has come of it.
    pub fn evaluate(&mut self) -> Option<&JobResult> {
        let document = self.engine.evaluate((self.clock)());
        let known_s = self.latest.as_ref().map(|job| job.last_data_s);
        let job = document.jobs.first().filter(|job| Some(job.last_data_s) > known_s)?.clone();
        self.pictures.take(&self.engine, &document, false);
        let mut replay = Replay::default();
        replay.record(Document { jobs: self.so_far.take().into_iter().collect() });
        replay.record(document);
        self.so_far = replay.finish().jobs.pop();
        Some(self.latest.insert(job))
    }

    /// The job as a straggler if it ever was one, unless it has hung since. Else as last judged.
    pub fn result(&self) -> Document {
        let hung = self.latest.as_ref().filter(|job| job.verdict == Verdict::Hung);
        Document { jobs: hung.or(self.so_far.as_ref()).cloned().into_iter().collect() }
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

async fn leave(State(judge): State<Shared>, Extension(who): Extension<Member>) -> Json<Document> {
    let mut judge = judge.lock().await;
    judge.left.insert(who.0);
    Json(judge.result())
}

pub async fn serve(judge: Shared, listener: TcpListener, tls: TlsAcceptor, admitted: PathBuf) {
    let router = Router::new()
        .route(wire::PATH, post(push).layer(DefaultBodyLimit::max(wire::MAX_BODY_BYTES)))
        .route(LEAVE_PATH, post(leave))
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
