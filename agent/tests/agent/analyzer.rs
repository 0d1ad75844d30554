//! Loopback servers, and one that takes pushes as the analyzer does.

use crate::harness::{now_s, wait_for};
use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::post;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use laggard_telemetry::report::{Batch, Report};
use laggard_telemetry::wire;
use std::sync::{Arc, Mutex, MutexGuard};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

/// Serves for as long as the runtime is kept.
pub fn serve(router: Router, tls: Option<TlsAcceptor>) -> (String, Runtime) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr().unwrap());
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (service, tls) = (TowerToHyperService::new(router.clone()), tls.clone());
            let http = hyper::server::conn::http1::Builder::new();
            tokio::spawn(async move {
                match tls {
                    Some(tls) => http
                        .serve_connection(TokioIo::new(tls.accept(stream).await.ok()?), service)
                        .await
                        .ok(),
                    None => http.serve_connection(TokioIo::new(stream), service).await.ok(),
                }
            });
        }
    });
    (url, runtime)
}

#[derive(Default)]
pub struct State {
    pub epoch: u32,
    /// What to answer in place of accepting.
    pub refusal: Option<StatusCode>,
    pub token: Option<&'static str>,
    /// The join token that is traded for `token`.
    pub join_token: Option<&'static str>,
    pub refused_at_s: Vec<f64>,
    /// Each accepted batch, with when it came.
    pub batches: Vec<(Batch, f64)>,
}

pub struct Analyzer {
    pub url: String,
    state: Arc<Mutex<State>>,
    _runtime: Runtime,
}

impl Analyzer {
    pub fn start(tls: Option<TlsAcceptor>) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let shared = state.clone();
        let take = async move |headers: HeaderMap, body: Bytes| {
            let mut state = shared.lock().unwrap();
            let stranger = state.token.is_some_and(|token| {
                headers.get("authorization").is_none_or(|given| *given != format!("Bearer {token}"))
            });
            let refusal = state.refusal.or(stranger.then_some(StatusCode::UNAUTHORIZED));
            assert_eq!(headers["content-type"], wire::CONTENT_TYPE);
            match refusal {
                Some(_) => state.refused_at_s.push(now_s()),
                None => state.batches.push((wire::decode(&body).unwrap(), now_s())),
            }
            let headers = [("laggard-epoch", state.epoch.to_string()), ("retry-after", "1".into())];
            (refusal.unwrap_or(StatusCode::NO_CONTENT), headers)
        };
        let shared = state.clone();
        let join = async move |headers: HeaderMap| {
            let state = shared.lock().unwrap();
            match state.join_token.map(|token| format!("Bearer {token}")) {
                Some(known) if headers["authorization"] == known => {
                    Ok(axum::Json(serde_json::json!({"token": state.token})))
                }
                _ => Err(StatusCode::UNAUTHORIZED),
            }
        };
        let routes = Router::new().route(wire::PATH, post(take)).route(wire::JOIN_PATH, post(join));
        let (url, _runtime) = serve(routes, tls);
        Analyzer { url, state, _runtime }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn reports(&self) -> Vec<Report> {
        self.state().batches.iter().flat_map(|(batch, _)| batch.reports.clone()).collect()
    }

    /// Waits for a report, from now on, in which `find` finds something.
    #[track_caller]
    pub fn await_report<T>(&self, what: &str, find: impl Fn(Report) -> Option<T>) -> T {
        let from = self.reports().len();
        wait_for(what, || self.reports().into_iter().skip(from).find_map(&find))
    }
}
