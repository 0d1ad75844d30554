//! The analyzer's HTTP server.

mod access;
pub mod api;
mod client;
mod ingest;
mod join;
mod join_keys;
mod listener;
mod pod_tokens;
pub mod probes;
mod problem;
mod socket;
mod tokens;

use crate::analyzer::Analyzer;
use crate::config::Config;
use access::Gate;
pub use access::{OPERATOR_TOKEN_FILE, bearer};
use anyhow::Result;
use axum::http::StatusCode;
use axum::routing::get;
use axum::{Router, middleware};
pub use join_keys::JoinKeys;
use listener::Listener;
pub use listener::{raise_file_limit, tls_acceptor};
pub use problem::Problem;
use std::sync::Arc;
use std::time::Duration;
pub use tokens::{random_hex, token_lines};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// How often token and certificate files are read again, besides on SIGHUP.
const RELOAD_EVERY: Duration = Duration::from_secs(60);

/// A server that is listening and not yet answering.
pub struct Server {
    listener: Listener,
    gate: Arc<Gate>,
    router: Router,
    signals: [Signal; 3],
}

impl Server {
    /// Reads the tokens and certificates, and changes nothing.
    pub fn check(config: &Config) -> Result<()> {
        Gate::check(config)?;
        listener::acceptor(&config.server).map(drop)
    }

    pub async fn bind(analyzer: &Arc<Analyzer>) -> Result<Server> {
        let signals = [
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
            signal(SignalKind::hangup())?,
        ];
        let gate = Arc::new(Gate::new(&analyzer.config)?);
        let router = api::routes()
            .merge(crate::history::api::routes())
            .merge(crate::cases::api::reading(analyzer.cases.clone()).with_state(()))
            .merge(crate::cases::api::actions(analyzer.cases.clone()).with_state(()))
            .route("/api/v1/me", get(access::me).with_state(gate.clone()))
            .layer(middleware::from_fn_with_state(gate.clone(), access::guard))
            .route("/healthz", get(api::health))
            .with_state(analyzer.clone())
            .merge(ingest::route(analyzer.clone(), gate.clone())?)
            .merge(join::route(gate.clone()))
            .merge(probes::routes(analyzer.clone(), gate.clone()))
            .merge(crate::page::routes())
            .fallback(async || Problem::new(StatusCode::NOT_FOUND, "there is no such route"));
        Ok(Server { listener: Listener::bind(analyzer.clone())?, gate, router, signals })
    }

    pub fn url(&self) -> &str {
        &self.listener.url
    }

    /// Answers until SIGTERM or SIGINT, then finishes the requests in hand.
    pub async fn run(self) {
        tracing::info!(url = self.url(), version = env!("CARGO_PKG_VERSION"), "listening");
        let Server { listener, gate, router, signals: [mut terminate, mut interrupt, mut hangup] } =
            self;
        let reload = async {
            loop {
                let _ = tokio::time::timeout(RELOAD_EVERY, hangup.recv()).await;
                for error in [gate.reload(), listener.reload()].into_iter().filter_map(Result::err)
                {
                    tracing::error!("{error:#}; what was read before stays in use");
                }
            }
        };
        tokio::select! {
            () = listener.serve(router) => {}
            () = reload => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        listener.close().await;
    }
}
