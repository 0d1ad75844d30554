//! Accepts connections, within a limit on their number.

use super::client::{Client, Counted, Peer};
use super::socket::{Socket, Ticker};
use crate::analyzer::Analyzer;
use crate::config;
use anyhow::{Context, Result};
use axum::Router;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

/// Open files that connections may not take, kept for the store and the schedulers.
const SPARE_FILES: u64 = 128;
const SHUTDOWN_GRACE: Duration = Duration::from_secs(3);

pub struct Listener {
    pub url: String,
    socket: TcpListener,
    ticker: Arc<Ticker>,
    analyzer: Arc<Analyzer>,
    max_connections: i64,
    tls: watch::Sender<Option<TlsAcceptor>>,
    /// Each connection holds a receiver, and ends when it hears from this.
    closing: watch::Sender<()>,
}

impl Listener {
    pub fn bind(analyzer: Arc<Analyzer>) -> Result<Listener> {
        let config = &analyzer.config.server;
        let tls = acceptor(config)?;
        let socket =
            listen(config).with_context(|| format!("cannot listen on {}", config.listen))?;
        let files = raise_file_limit().saturating_sub(SPARE_FILES).max(1);
        Ok(Listener {
            url: format!(
                "{}://{}",
                if tls.is_some() { "https" } else { "http" },
                socket.local_addr()?
            ),
            socket,
            ticker: Ticker::new()?,
            max_connections: files.min(config.max_connections as u64) as i64,
            tls: watch::Sender::new(tls),
            closing: watch::Sender::new(()),
            analyzer,
        })
    }

    pub fn reload(&self) -> Result<()> {
        self.tls.send_replace(acceptor(&self.analyzer.config.server)?);
        Ok(())
    }

    pub async fn serve(&self, router: Router) {
        tokio::join!(self.keep_accepting(router), self.ticker.run());
    }

    async fn accept(&self) -> std::io::Result<(Socket, SocketAddr)> {
        let (stream, address) = self.socket.accept().await?;
        Ok((Socket::new(stream, self.ticker.clone())?, address))
    }

    async fn keep_accepting(&self, router: Router) {
        let (counters, patience) =
            (&self.analyzer.counters, self.analyzer.config.server.patience());
        loop {
            let (stream, address) = match self.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(200)).await;
                    continue;
                }
            };
            if counters.connections.get() >= self.max_connections {
                counters.connections_refused.inc();
                if counters.connections_refused.get().is_power_of_two() {
                    tracing::warn!(
                        "refusing connections past {}: raise server.max_connections or the limit on open files",
                        self.max_connections
                    );
                }
                continue;
            }
            let client = Client {
                peer: Peer(address.ip().to_canonical()),
                router: router.clone(),
                patience,
                ticker: self.ticker.clone(),
                fd: stream.as_raw_fd(),
                connections: Counted::new(counters.connections.clone()),
            };
            let closing = self.closing.subscribe();
            // Two kinds of task, so that a plain connection does not carry the room for TLS.
            match self.tls.borrow().clone() {
                None => tokio::spawn(client.serve(stream, closing)),
                Some(tls) => tokio::spawn(async move {
                    if let Ok(Ok(stream)) = Box::pin(timeout(patience, tls.accept(stream))).await {
                        client.serve(Box::new(stream), closing).await;
                    }
                }),
            };
        }
    }

    pub async fn close(self) {
        drop(self.socket);
        self.closing.send_replace(());
        let _ = timeout(SHUTDOWN_GRACE, self.closing.closed()).await;
    }
}

fn listen(config: &config::Server) -> std::io::Result<TcpListener> {
    let socket = match config.listen {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    socket.set_reuseaddr(true)?;
    // Connections inherit both. The second drops a client that stops reading its reply.
    socket.set_nodelay(true)?;
    rustix::net::sockopt::set_tcp_user_timeout(&socket, (config.client_timeout_s * 1e3) as u32)?;
    socket.bind(config.listen)?;
    // A whole fleet reconnects after a restart. The kernel lowers this to net.core.somaxconn.
    socket.listen(65_535)
}

/// Every agent keeps a connection, and the usual soft limit is 1,024 files.
pub fn raise_file_limit() -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!("cannot raise the limit on open files: {error}");
    }
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub fn acceptor(config: &config::Server) -> Result<Option<TlsAcceptor>> {
    let (Some(chain), Some(key)) = (&config.tls_cert_file, &config.tls_key_file) else {
        return Ok(None);
    };
    let chain = CertificateDer::pem_file_iter(chain)
        .and_then(Iterator::collect)
        .with_context(|| format!("cannot read the certificate {}", chain.display()))?;
    let key = PrivateKeyDer::from_pem_file(key)
        .with_context(|| format!("cannot read the private key {}", key.display()))?;
    let tls = tls_acceptor(chain, key);
    tls.map(Some).context("server.tls_cert_file and server.tls_key_file are not a usable pair")
}

pub fn tls_acceptor(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> Result<TlsAcceptor> {
    let provider = rustls::crypto::CryptoProvider::get_default().context("TLS has no provider")?;
    let tls = rustls::ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    Ok(Arc::new(tls).into())
}
