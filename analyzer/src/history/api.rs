//! The routes of the history. All are for readers.

use super::file::{self, EvidenceView};
use crate::analyzer::Analyzer;
use crate::page;
use crate::server::Problem;
use crate::snapshot::HostState;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use laggard_cases_core::bundle;
use laggard_cases_core::history::*;
use serde::Serialize;
use std::sync::Arc;
use utoipa::{OpenApi, ToSchema};

/// As many as the store gives.
const MAX_FOUND_HOSTS: usize = 50;

type Shared = State<Arc<Analyzer>>;
type Asks<T> = Result<Query<T>, QueryRejection>;
type Answer = Result<Response, Problem>;

pub fn routes() -> Router<Arc<Analyzer>> {
    Router::new()
        .route("/api/v1/history", get(search))
        .route("/api/v1/history/job", get(past_job))
        .route("/api/v1/history/job.html", get(past_job_file))
        .route("/api/v1/history/host", get(host))
        .route("/api/v1/report", get(report))
        .route("/api/v1/report.csv", get(report_file))
        .route("/api/v1/cases/{id}/view", get(evidence))
        .route("/api/v1/cases/{id}/view.html", get(evidence_file))
}

pub fn openapi() -> utoipa::openapi::OpenApi {
    #[derive(OpenApi)]
    #[openapi(paths(
        search,
        past_job,
        past_job_file,
        host,
        report,
        report_file,
        evidence,
        evidence_file
    ))]
    struct Api;
    Api::openapi()
}

/// Answers away from the thread that takes agents' batches.
async fn recall<F: Future<Output = Answer> + Send + 'static>(
    analyzer: Arc<Analyzer>,
    answer: impl FnOnce(Arc<Analyzer>) -> F,
) -> Answer {
    analyzer.readers.recall(answer(analyzer.clone())).await?
}

fn download(kind: &'static str, name: &str, body: impl IntoResponse) -> Response {
    let attachment = format!("attachment; filename=\"laggard-{name}\"");
    (
        [
            (header::CONTENT_TYPE, format!("{kind}; charset=utf-8")),
            (header::CONTENT_DISPOSITION, attachment),
        ],
        body,
    )
        .into_response()
}

fn unknown(what: &str) -> Problem {
    Problem::new(StatusCode::NOT_FOUND, format!("the history holds no such {what}"))
}

/// The runs in a time range, and the hosts and cases that match.
#[utoipa::path(get, path = "/api/v1/history", tag = "history", params(SearchQuery),
    responses((status = 200, body = Found), (status = "default", body = Problem)))]
async fn search(State(analyzer): Shared, query: Asks<SearchQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        let mut found = analyzer.cases.history().search(&query).await?;
        // The store knows no host that has never had a job.
        let wanted = query.find.trim().to_lowercase();
        for live in analyzer.snapshot().hosts.iter().filter(|_| !wanted.is_empty()) {
            let HostState { cluster, host, instance_id, last_report_s, .. } = live;
            if found.hosts.len() < MAX_FOUND_HOSTS
                && [host, instance_id].iter().any(|it| it.to_lowercase().contains(&wanted))
                && !found.hosts.iter().any(|it| (&it.cluster, &it.host) == (cluster, host))
            {
                let [cluster, host, instance_id] = [cluster, host, instance_id].map(String::clone);
                found.hosts.push(FoundHost {
                    machine: None,
                    cluster,
                    host,
                    instance_id,
                    last_seen_s: *last_report_s,
                });
            }
        }
        Ok(Json(found).into_response())
    })
    .await
}

/// A run, and its page as it was at one moment.
#[derive(Serialize, ToSchema)]
struct PastJob {
    #[serde(flatten)]
    past: PastRun,
    /// `null`, like the next two, if it is not kept.
    #[schema(value_type = Option<crate::views::JobView>)]
    view: Option<serde_json::Map<String, serde_json::Value>>,
    view_number: Option<u32>,
    view_s: Option<f64>,
}

/// One run over its whole life, and as it looked then.
#[utoipa::path(get, path = "/api/v1/history/job", tag = "history", params(RunQuery),
    responses((status = 200, body = PastJob), (status = "default", body = Problem)))]
async fn past_job(State(analyzer): Shared, query: Asks<RunQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        let (past, mut views) =
            analyzer.cases.history().job(&query, false).await?.ok_or(unknown("job"))?;
        let (view_number, view_s) = views.first().map(|it| (it.number, it.time_s)).unzip();
        Ok(Json(PastJob { past, view: views.pop().map(|it| it.view), view_number, view_s })
            .into_response())
    })
    .await
}

/// The same as one file, with all of its views.
#[utoipa::path(get, path = "/api/v1/history/job.html", tag = "history", params(RunQuery),
    responses((status = 200, body = String, content_type = "text/html"), (status = "default", body = Problem)))]
async fn past_job_file(State(analyzer): Shared, query: Asks<RunQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        let (past, views) =
            analyzer.cases.history().job(&query, true).await?.ok_or(unknown("job"))?;
        Ok(download("text/html", &format!("run-{}.html", past.run.run), file::of_run(past, views)?))
    })
    .await
}

#[derive(Serialize, ToSchema)]
struct HostPage {
    #[serde(flatten)]
    record: HostRecord,
    /// `null` unless it has been heard within the window.
    live: Option<HostState>,
}

/// One piece of hardware, across its jobs and its names.
#[utoipa::path(get, path = "/api/v1/history/host", tag = "history", params(HostQuery),
    responses((status = 200, body = HostPage), (status = "default", body = Problem)))]
async fn host(State(analyzer): Shared, query: Asks<HostQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        let hardware = async |cluster: &str, host: &str| {
            analyzer.engine.lock().await.host(cluster, host).map(hardware_of)
        };
        let named = hardware(query.cluster.as_deref().unwrap_or("default"), &query.host).await;
        let record = analyzer.cases.history().host(&query, named).await?.ok_or(unknown("host"))?;
        // Other hardware may have its name by now.
        let is_live = hardware(&record.cluster, &record.host)
            .await
            .is_some_and(|it| may_be_one(&it, &record.hardware));
        let live =
            analyzer.snapshot().host(&record.cluster, &record.host).filter(|_| is_live).cloned();
        Ok(Json(HostPage { record, live }).into_response())
    })
    .await
}

/// GPU-hours lost by cause, job and host.
#[utoipa::path(get, path = "/api/v1/report", tag = "history", params(ReportQuery),
    responses((status = 200, body = LossReport), (status = "default", body = Problem)))]
async fn report(State(analyzer): Shared, query: Asks<ReportQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        Ok(Json(analyzer.cases.history().report(&query).await?).into_response())
    })
    .await
}

/// The same as one table.
#[utoipa::path(get, path = "/api/v1/report.csv", tag = "history", params(ReportQuery),
    responses((status = 200, body = String, content_type = "text/csv"), (status = "default", body = Problem)))]
async fn report_file(State(analyzer): Shared, query: Asks<ReportQuery>) -> Answer {
    let Query(query) = query?;
    recall(analyzer, async move |analyzer| {
        let table = super::csv::write(&analyzer.cases.history().report(&query).await?);
        let table =
            table.map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?;
        Ok(download("text/csv", "report.csv", table))
    })
    .await
}

type CaseId = Result<Path<i64>, PathRejection>;

async fn show_evidence(
    analyzer: Arc<Analyzer>,
    id: CaseId,
    show: fn(i64, EvidenceView) -> Answer,
) -> Answer {
    let Path(id) = id.map_err(|bad| Problem::new(bad.status(), bad.body_text()))?;
    recall(analyzer, async move |analyzer| {
        let bundle = analyzer.cases.export(id).await?;
        if !bundle::has_window(bundle.as_bytes())? {
            return Err(Problem::new(StatusCode::NOT_FOUND, "no window was kept for this case"));
        }
        let view = EvidenceView::of_bundle(bundle.as_bytes());
        show(
            id,
            view.map_err(|error| {
                Problem::new(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
            })?,
        )
    })
    .await
}

/// The job as it looked when a case's evidence was taken.
#[utoipa::path(get, path = "/api/v1/cases/{id}/view", tag = "cases", params(("id" = i64, Path)),
    responses((status = 200, body = EvidenceView), (status = "default", body = Problem)))]
async fn evidence(State(analyzer): Shared, id: CaseId) -> Answer {
    show_evidence(analyzer, id, |_, view| Ok(Json(view).into_response())).await
}

/// The same as one file.
#[utoipa::path(get, path = "/api/v1/cases/{id}/view.html", tag = "cases", params(("id" = i64, Path)),
    responses((status = 200, body = String, content_type = "text/html"), (status = "default", body = Problem)))]
async fn evidence_file(State(analyzer): Shared, id: CaseId) -> Answer {
    let show = |id, view| {
        Ok(download("text/html", &format!("case-{id}.html"), page::standalone(&[view])?))
    };
    show_evidence(analyzer, id, show).await
}
