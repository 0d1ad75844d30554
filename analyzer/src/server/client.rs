//! Serves one connection, within limits on its buffers and idle time.

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use prometheus::IntGauge;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::{Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until, timeout};

/// The most that a connection buffers, and so the longest head of a request.
const BUFFER_BYTES: usize = 16 << 10;
/// What a resting connection buffers: enough to notice a request.
const RESTING_BYTES: usize = 16;
/// A request that is answered by itself finds the processor's caches cold, and so costs more. From
/// `BUSY_CONNECTIONS` on, those that have rested are answered together at each tick.
const TICK: Duration = Duration::from_millis(250);
const BUSY_CONNECTIONS: i64 = 256;

/// The address that a request came from.
#[derive(Clone, Copy)]
pub struct Peer(pub IpAddr);

/// Marks a short reply, to a request that was read whole, after which the client may be silent for
/// a while. Its connection gives up its buffers, which would be a quarter of what a host costs.
#[derive(Clone, Copy)]
pub struct Rests {
    /// Whether its next request may wait for a tick. The next part of a resend may not.
    pub can_wait: bool,
}

/// A gauge that counts this for as long as it lives.
pub struct Counted(IntGauge);

impl Counted {
    pub fn new(gauge: IntGauge) -> Counted {
        gauge.inc();
        Counted(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}

pub struct Client {
    pub peer: Peer,
    pub router: Router,
    pub patience: Duration,
    pub closing: watch::Receiver<()>,
    pub connections: Counted,
    /// The same for all clients.
    pub first_tick: Instant,
}

impl Client {
    /// A client that goes away or talks nonsense harms only itself, so no error is reported.
    pub async fn serve(mut self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let mut stream = BufReader::with_capacity(RESTING_BYTES, stream);
        while let Some(Rests { can_wait }) = Box::pin(self.answer(&mut stream)).await {
            let request = async {
                stream.flush().await?;
                stream.fill_buf().await.map(|bytes| !bytes.is_empty())
            };
            let asks = tokio::select! {
                asks = timeout(self.patience, request) => matches!(asks, Ok(Ok(true))),
                _ = self.closing.changed() => false,
            };
            if !asks {
                return;
            }
            if can_wait && self.connections.0.get() >= BUSY_CONNECTIONS {
                let ticks = self.first_tick.elapsed().div_duration_f64(TICK).ceil();
                sleep_until(self.first_tick + TICK.mul_f64(ticks)).await;
            }
        }
    }

    /// Answers requests until the connection [`Rests`], or until it ends.
    async fn answer(&mut self, stream: impl AsyncRead + AsyncWrite + Unpin) -> Option<Rests> {
        let (router, peer) = (TowerToHyperService::new(self.router.clone()), self.peer);
        let rests = &Mutex::new(None);
        let rests = || rests.lock().unwrap_or_else(PoisonError::into_inner);
        let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            *rests() = None;
            request.extensions_mut().insert(peer);
            let reply = router.call(request);
            async move {
                let reply = reply.await;
                reply.inspect(|it| *rests() = it.extensions().get::<Rests>().copied())
            }
        });
        let mut connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.patience)
            .max_buf_size(BUFFER_BYTES)
            // Or each request takes a second buffer, to see whether its client has left.
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        let until_rest = poll_fn(|context| match Pin::new(&mut connection).poll(context) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending => rests().map_or(Poll::Pending, |rests| Poll::Ready(Some(rests))),
        });
        tokio::select! {
            // A part of a request that was sent without waiting for the reply cannot be put back.
            rests = until_rest => rests.filter(|_| connection.into_parts().read_buf.is_empty()),
            _ = self.closing.changed() => {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
                None
            }
        }
    }
}
