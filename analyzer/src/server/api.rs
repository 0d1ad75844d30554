//! The routes that readers use.

use super::problem::Problem;
use crate::analyzer::Analyzer;
use crate::metrics;
use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use laggard_detect::result::Document;
use std::sync::Arc;
use tokio::task::spawn_blocking;

type Shared = State<Arc<Analyzer>>;

pub fn routes() -> Router<Arc<Analyzer>> {
    Router::new().route("/api/v1/jobs", get(jobs)).route("/metrics", get(scrape))
}

/// Every running job's verdict, as of the last evaluation.
#[utoipa::path(get, path = "/api/v1/jobs", tag = "detection", responses((status = 200, body = Document)))]
async fn jobs(State(analyzer): Shared) -> Result<Response, Problem> {
    Ok(spawn_blocking(move || Json(&analyzer.snapshot().document).into_response()).await?)
}

/// Metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "monitoring", responses((status = 200, body = String)))]
async fn scrape(State(analyzer): Shared) -> Result<impl IntoResponse, Problem> {
    let text = spawn_blocking(move || metrics::render(&analyzer)).await?;
    let text = text.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Whether detection is running. Needs no token.
#[utoipa::path(get, path = "/healthz", tag = "monitoring", security(()),
    responses((status = 200, body = String), (status = 503, body = Problem)))]
pub async fn health(State(analyzer): Shared) -> Result<&'static str, Problem> {
    let stopped = || Problem::new(StatusCode::SERVICE_UNAVAILABLE, "evaluations have stopped");
    analyzer.is_detecting().then_some("ok\n").ok_or_else(stopped)
}
