//! Serves `/metrics` and `/healthz`.

use crate::{Agent, clock};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Method, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const MAX_CONNECTIONS: usize = 256;
const MAX_HEADER_BYTES: usize = 16 << 10;
/// How long a client has to ask and to read the answer.
const CONNECTION_TIME: Duration = Duration::from_secs(10);

pub async fn serve(listener: TcpListener, agent: Arc<Agent>) {
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            agent.board.count_dropped("http", "too_many_connections", 1);
            continue;
        };
        let agent = agent.clone();
        let service = hyper::service::service_fn(move |request| {
            let answer = answer(&agent, request.method(), request.uri().path());
            std::future::ready(Ok::<_, Infallible>(answer))
        });
        let connection = hyper::server::conn::http1::Builder::new()
            .timer(TokioTimer::new())
            .keep_alive(false)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            // A client that fails or dawdles loses only its own answer.
            let _ = tokio::time::timeout(CONNECTION_TIME, connection).await;
            drop(place);
        });
    }
}

fn answer(agent: &Agent, method: &Method, path: &str) -> Response<String> {
    let (status, body) = match path {
        _ if method != Method::GET && method != Method::HEAD => {
            (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into())
        }
        "/metrics" => match agent.board.exposition(&agent.name, clock::now_s()) {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        },
        // A restart mends no driver, so a blind source is listed and does not fail the probe.
        "/healthz" => {
            let blind = agent.board.views(clock::now_s()).into_iter().filter_map(|view| {
                let place = format!("{} {}", view.source, view.device);
                Some(format!("{}: {}\n", place.trim_end(), view.fault?.reason.label()))
            });
            (StatusCode::OK, std::iter::once("ok\n".to_owned()).chain(blind).collect())
        }
        _ => (StatusCode::NOT_FOUND, "try /metrics or /healthz\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let text = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, text);
    response
}
