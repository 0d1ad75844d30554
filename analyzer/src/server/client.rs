//! Serves one connection, within limits on its buffers and idle time.

use super::socket::Ticker;
use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use prometheus::IntGauge;
use std::future::poll_fn;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

/// The most that a connection buffers, and so the longest head of a request.
const BUFFER_BYTES: usize = 16 << 10;
/// What a resting connection buffers: enough to notice a request.
const RESTING_BYTES: usize = 16;
/// From this many on, connections that rest wait for the [`Ticker`]. With fewer, it saves little.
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
    pub connections: Counted,
    pub ticker: Arc<Ticker>,
    /// The socket under the stream that it serves.
    pub fd: RawFd,
}

impl Client {
    /// A client that goes away or talks nonsense harms only itself, so no error is reported.
    pub async fn serve(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        mut closing: watch::Receiver<()>,
    ) {
        let mut stream = BufReader::with_capacity(RESTING_BYTES, stream);
        // Both are made once: to wait on them anew would take a place in the runtime's lists each time.
        let (mut closing, mut silence) = (pin!(closing.changed()), pin!(sleep(self.patience)));
        while Box::pin(self.answer(&mut stream, closing.as_mut())).await {
            silence.as_mut().reset(Instant::now() + self.patience);
            let request = async {
                stream.flush().await?;
                stream.fill_buf().await.map(|bytes| !bytes.is_empty())
            };
            let asks = tokio::select! {
                biased;
                asks = request => matches!(asks, Ok(true)),
                _ = &mut closing => false,
                () = &mut silence => false,
            };
            if !asks {
                return;
            }
        }
    }

    /// Answers requests until the connection [`Rests`]. False if it has ended instead.
    async fn answer(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        closing: impl Future,
    ) -> bool {
        let router = TowerToHyperService::new(self.router.clone());
        let is_resting = &AtomicBool::new(false);
        let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
            is_resting.store(false, Relaxed);
            request.extensions_mut().insert(self.peer);
            let reply = router.call(request);
            async move {
                reply.await.inspect(|reply| {
                    let Some(Rests { can_wait }) = reply.extensions().get() else { return };
                    is_resting.store(true, Relaxed);
                    if *can_wait && self.connections.0.get() >= BUSY_CONNECTIONS {
                        self.ticker.set_aside(self.fd);
                    }
                })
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
            Poll::Pending if is_resting.load(Relaxed) => Poll::Ready(true),
            ended => ended.map(|_| false),
        });
        tokio::select! {
            biased;
            // A part of a request that was sent without waiting for the reply cannot be put back.
            rests = until_rest => rests && connection.into_parts().read_buf.is_empty(),
            _ = closing => {
                Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
                false
            }
        }
    }
}
