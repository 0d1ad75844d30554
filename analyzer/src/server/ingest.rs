//! Takes agents' batches.
//!
//! A batch waits for the engine still compressed, and is answered once the engine has it. So the
//! queue is the waiting requests themselves, and its limit is on their bytes.

use super::access::Gate;
use super::client::{Peer, Rests};
use super::problem::Problem;
use super::tokens::{Holder, random_hex};
use crate::analyzer::Analyzer;
use crate::metrics::Reason;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use http_body_util::BodyExt;
use laggard_detect::Engine;
use laggard_telemetry::report::Host;
use laggard_telemetry::wire::{self, Decoder, MAX_BODY_BYTES, WireError};
use prometheus::IntGauge;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use tokio::task::yield_now;

/// New at each start. An agent that sees it change sends its last ten minutes again.
const EPOCH: HeaderName = HeaderName::from_static("laggard-epoch");
const RETRY_AFTER_S: HeaderValue = HeaderValue::from_static("5");
/// A larger batch is a resend, and worth a change of thread to keep other requests moving.
const INLINE_BYTES: usize = 16 << 10;

struct Ingest {
    analyzer: Arc<Analyzer>,
    gate: Arc<Gate>,
    epoch: HeaderValue,
    /// Locked only by whoever has the engine.
    decoder: Arc<Mutex<Decoder>>,
}

struct Refused(Reason, Problem);

impl From<WireError> for Refused {
    fn from(error: WireError) -> Self {
        refused(Reason::Invalid, error)
    }
}

fn refused(reason: Reason, why: impl ToString) -> Refused {
    let status = match reason {
        Reason::Overloaded | Reason::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        Reason::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Reason::Invalid => StatusCode::BAD_REQUEST,
        Reason::Slow => StatusCode::REQUEST_TIMEOUT,
        Reason::Unauthorized => StatusCode::FORBIDDEN,
    };
    Refused(reason, Problem::new(status, why))
}

pub fn route(analyzer: Arc<Analyzer>, gate: Arc<Gate>) -> anyhow::Result<Router> {
    let ingest =
        Ingest { analyzer, gate, epoch: random_hex()?.try_into()?, decoder: Arc::default() };
    Ok(Router::new().route(wire::PATH, post(push)).with_state(Arc::new(ingest)))
}

/// Takes a batch of reports from an agent.
#[utoipa::path(post, path = "/api/v1/reports", tag = "agents",
    request_body(content_type = "application/x-laggard-batch", description = "Protobuf in one zstd frame"),
    responses(
        (status = 204, description = "Taken", headers(("laggard-epoch" = String, description = "New at each start"))),
        (status = 429, description = "Send it again after Retry-After seconds", body = Problem),
        (status = "4XX", description = "Refused", body = Problem)))]
async fn push(State(ingest): State<Arc<Ingest>>, request: Request) -> Response {
    let counters = &ingest.analyzer.counters;
    let peer = request.extensions().get::<Peer>().copied();
    let is_routine = request.body().size_hint().lower() <= INLINE_BYTES as u64;
    let mut response = match ingest.take(request, peer).await {
        Ok(reports) => {
            counters.batches_accepted.inc();
            counters.reports_accepted.inc_by(reports as u64);
            (Extension(Rests { can_wait: is_routine }), StatusCode::NO_CONTENT).into_response()
        }
        Err(Refused(reason, problem)) => {
            let count = counters.batches_refused.with_label_values(&[reason.name()]);
            count.inc();
            // Ever more rarely, so that a flood of batches is not one of log lines too.
            let so_far = count.get() as u64;
            if so_far.is_power_of_two() {
                let from = peer.map(|peer| peer.0.to_string());
                tracing::warn!(
                    reason = reason.name(),
                    so_far,
                    from,
                    "refused a batch: {}",
                    problem.error
                );
            }
            problem.into_response()
        }
    };
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        response.headers_mut().insert(header::RETRY_AFTER, RETRY_AFTER_S);
    }
    response.headers_mut().insert(EPOCH, ingest.epoch.clone());
    response
}

impl Ingest {
    /// Gives the number of reports taken.
    async fn take(&self, request: Request, peer: Option<Peer>) -> Result<usize, Refused> {
        let analyzer = &self.analyzer;
        let arrived_s = (analyzer.clock)();
        let (head, body) = request.into_parts();
        let holder = self.gate.admit_agent(&head.headers).await;
        let holder = holder.map_err(|problem| Refused(Reason::Unauthorized, problem))?;
        let patience = analyzer.config.server.patience();
        let body = tokio::time::timeout(patience, self.read(body)).await.map_err(|_| {
            refused(Reason::Slow, "the batch did not arrive within server.client_timeout_s")
        })??;
        let is_small = body.bytes.len() <= INLINE_BYTES;
        let (this, decoder) = (analyzer.clone(), self.decoder.clone());
        let deliver = move |engine: &mut Engine| {
            let mut decoder = decoder.lock().unwrap_or_else(PoisonError::into_inner);
            let (sender, reports) =
                body.deliver(&mut decoder, engine, holder.as_deref(), peer, arrived_s)?;
            this.following.hear_agent(&this.config.prometheus, sender, arrived_s);
            Ok(reports)
        };
        if is_small {
            // The batches of one tick are all read, then all taken, then all answered. Each stage's
            // code so stays in the processor's cache, which saves a tenth.
            yield_now().await;
            let taken = deliver(&mut *analyzer.engine.lock().await);
            yield_now().await;
            taken
        } else {
            analyzer
                .with_engine(deliver)
                .await
                .map_err(|bug| Refused(Reason::Invalid, bug.into()))?
        }
    }

    /// Bytes count as they come, so a client cannot reserve the queue by promising them.
    async fn read(&self, mut body: Body) -> Result<Queued, Refused> {
        let too_large =
            || refused(Reason::TooLarge, format!("a batch may have {MAX_BODY_BYTES} bytes"));
        if body.size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Err(too_large());
        }
        let room = (self.analyzer.config.server.ingest_queue_mib << 20) as i64;
        let mut queued =
            Queued { bytes: Vec::new(), total: self.analyzer.counters.queue_bytes.clone() };
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|_| refused(Reason::Invalid, "the batch is cut short"))?;
            let Some(bytes) = frame.data_ref() else { continue };
            if queued.bytes.len() + bytes.len() > MAX_BODY_BYTES {
                return Err(too_large());
            }
            if queued.total.get() + bytes.len() as i64 > room {
                drop(queued);
                // An agent that is cut off while it still sends would never see the reply.
                let mut rest = http_body_util::Limited::new(body, MAX_BODY_BYTES);
                while let Some(Ok(_)) = rest.frame().await {}
                return Err(refused(
                    Reason::Overloaded,
                    "server.ingest_queue_mib of batches are waiting",
                ));
            }
            queued.total.add(bytes.len() as i64);
            queued.bytes.extend_from_slice(bytes);
        }
        Ok(queued)
    }
}

/// A body whose length is part of `total` for as long as it lives.
struct Queued {
    bytes: Vec<u8>,
    total: IntGauge,
}

impl Drop for Queued {
    fn drop(&mut self) {
        self.total.sub(self.bytes.len() as i64);
    }
}

impl Queued {
    /// Gives the sender and the number of its reports.
    fn deliver<'a>(
        self,
        decoder: &'a mut Decoder,
        engine: &mut Engine,
        holder: Option<&Holder>,
        peer: Option<Peer>,
        arrived_s: f64,
    ) -> Result<(&'a Host, usize), Refused> {
        let (mut reports, mut outcome) = (0, Ok(()));
        let sender = decoder.decode(&self.bytes, |piece| {
            check_sender(&mut piece.host, holder, peer)?;
            reports += piece.reports.len();
            // Later reports may be of jobs for which there is room.
            outcome = outcome.and(engine.ingest(piece, arrived_s));
            Ok::<_, Refused>(())
        })?;
        outcome.map_err(|refusal| refused(Reason::OverLimit, refusal))?;
        Ok((sender, reports))
    }
}

/// Holds it to its token, and fills in the address of an agent that listens on all of its own.
fn check_sender(
    sender: &mut Host,
    holder: Option<&Holder>,
    peer: Option<Peer>,
) -> Result<(), Refused> {
    let claimed = if sender.cluster.is_empty() { "default" } else { &sender.cluster };
    if let Some(holder @ Holder::AgentOf { host, cluster }) = holder
        && !holder.may_speak_for(&sender.name, claimed)
    {
        let why = format!(
            "the token is for {host:?} in cluster {cluster:?}, and the batch from {:?} in {claimed:?}",
            sender.name
        );
        return Err(refused(Reason::Unauthorized, why));
    }
    if let (Ok(address), Some(Peer(ip))) = (sender.metrics_address.parse::<SocketAddr>(), peer)
        && address.ip().is_unspecified()
    {
        sender.metrics_address = SocketAddr::new(ip, address.port()).to_string();
    }
    Ok(())
}
