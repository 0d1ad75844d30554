//! The routes that readers use, and the document that describes all routes.

use super::problem::Problem;
use crate::analyzer::Analyzer;
use crate::metrics;
use crate::views::{Fleet, JobView};
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use axum::http::uri::Authority;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use laggard_detect::result::{Document, JobKey};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;
use tokio::task::spawn_blocking;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::{IntoParams, OpenApi, ToSchema};

type Shared = State<Arc<Analyzer>>;

pub fn routes() -> Router<Arc<Analyzer>> {
    Router::new()
        .route("/api/v1/jobs", get(jobs))
        .route("/api/v1/job", get(job))
        .route("/api/v1/fleet", get(fleet))
        .route("/api/v1/targets", get(targets))
        .route("/api/v1/openapi.json", get(async || Json(document())))
        .route("/metrics", get(scrape))
}

/// The OpenAPI document.
pub fn document() -> utoipa::openapi::OpenApi {
    #[derive(OpenApi)]
    #[openapi(
        info(title = "Laggard", description = "Times are Unix seconds. Replies may gain fields and values."),
        paths(jobs, job, fleet, targets, scrape, health, super::ingest::push, super::access::me,
            super::join::join, super::probes::list_probes, super::probes::take_probe),
        security(("token" = []))
    )]
    struct Api;
    let mut document = Api::openapi()
        .merge_from(crate::cases::api::openapi())
        .merge_from(crate::history::api::openapi());
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    document
}

/// Every running job's verdict, as of the last evaluation.
#[utoipa::path(get, path = "/api/v1/jobs", tag = "detection",
    responses((status = 200, description = "The result document", body = Document)))]
async fn jobs(State(analyzer): Shared) -> Result<Response, Problem> {
    let snapshot = analyzer.snapshot();
    Ok(analyzer.readers.render(move || Json(&snapshot.document).into_response()).await?)
}

/// The fleet at a glance.
#[utoipa::path(get, path = "/api/v1/fleet", tag = "detection",
    responses((status = 200, description = "The fleet", body = Fleet)))]
async fn fleet(State(analyzer): Shared) -> Result<Response, Problem> {
    let shown = analyzer.clone();
    Ok(analyzer.readers.render(move || Json(Fleet::new(&shown)).into_response()).await?)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct JobQuery {
    id: String,
    /// `default` if left out.
    cluster: Option<String>,
    /// The latest that is running, if left out.
    attempt: Option<u32>,
    /// A host to compare with its peers, besides the suspects. `why` then says why it is named or not.
    host: Option<String>,
}

/// One job's step times, heat map and suspects over the window.
#[utoipa::path(get, path = "/api/v1/job", tag = "detection", params(JobQuery), responses(
    (status = 200, description = "The job", body = JobView),
    (status = 404, description = "The window does not hold it", body = Problem)))]
async fn job(
    State(analyzer): Shared,
    query: Result<Query<JobQuery>, QueryRejection>,
) -> Result<Response, Problem> {
    let Query(query) = query?;
    let snapshot = analyzer.snapshot();
    let (cluster, id) = (query.cluster.unwrap_or("default".into()), query.id);
    let mut running = snapshot.document.jobs.iter().map(|job| &job.key);
    let latest = running.rfind(|key| key.cluster == cluster && key.id == id).map(|key| key.attempt);
    let key = JobKey { cluster, id, attempt: query.attempt.or(latest).unwrap_or(0) };
    let (view, asked) = analyzer.view(key, query.host).await?;
    if view.is_empty() {
        return Err(Problem::new(StatusCode::NOT_FOUND, "the window holds no such job"));
    }
    let render = move || {
        let mut view = Cow::Borrowed(&*view);
        asked.into_iter().for_each(|asked| view.to_mut().put_first(asked));
        Json(view).into_response()
    };
    Ok(analyzer.readers.render(render).await?)
}

/// One agent, as Prometheus's HTTP service discovery takes it.
#[derive(Serialize, ToSchema)]
struct Target<'a> {
    targets: Vec<&'a str>,
    labels: BTreeMap<&'static str, &'a str>,
}

/// The agents that can be scraped.
#[utoipa::path(get, path = "/api/v1/targets", tag = "monitoring",
    responses((status = 200, description = "For http_sd_configs", body = Vec<Target>)))]
async fn targets(State(analyzer): Shared) -> Result<Response, Problem> {
    let snapshot = analyzer.snapshot();
    let is_address = |text: &str| {
        !text.contains('@') && text.parse::<Authority>().is_ok_and(|it| it.port().is_some())
    };
    Ok(analyzer
        .readers
        .render(move || {
            let hosts = snapshot.hosts.iter().filter(|host| is_address(&host.metrics_address));
            let targets = hosts.map(|host| Target {
                targets: vec![&host.metrics_address],
                labels: BTreeMap::from([
                    ("cluster", &*host.cluster),
                    ("__meta_laggard_host", &host.host),
                    ("__meta_laggard_instance_id", &host.instance_id),
                    ("__meta_laggard_project", &host.project),
                    ("__meta_laggard_zone", &host.zone),
                ]),
            });
            Json(targets.collect::<Vec<_>>()).into_response()
        })
        .await?)
}

/// Metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", tag = "monitoring",
    responses((status = 200, description = "The metrics", body = String)))]
async fn scrape(State(analyzer): Shared) -> Result<impl IntoResponse, Problem> {
    let text = spawn_blocking(move || metrics::render(&analyzer)).await?;
    let text = text.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

/// Whether detection is running. Needs no token.
#[utoipa::path(get, path = "/healthz", tag = "monitoring", security(()), responses(
    (status = 200, description = "It is", body = String),
    (status = 503, description = "Evaluations have stopped", body = Problem)))]
pub async fn health(State(analyzer): Shared) -> Result<&'static str, Problem> {
    let stopped = || Problem::new(StatusCode::SERVICE_UNAVAILABLE, "evaluations have stopped");
    analyzer.is_detecting().then_some("ok\n").ok_or_else(stopped)
}
