//! The HTTP API. The server puts its tokens in front: readers' for [`reading`], and the operator's
//! for [`actions`].

use axum::body::Bytes;
use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{DefaultBodyLimit, Path, Query, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use laggard_cases_core::case::{Action, Case, CaseDetail, CaseFilter, Order};
use laggard_cases_core::preview::{Control, Preview, Seen};
use laggard_cases_core::{Cases, Error, LogFilter, Status};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, OpenApi, ToSchema};

const MAX_BODY_BYTES: usize = 16 << 10;

/// The routes that change nothing. All are `GET`.
pub fn reading(cases: Cases) -> Router {
    Router::new()
        .route("/api/v1/cases", get(list_cases))
        .route("/api/v1/cases/{id}", get(show_case))
        .route("/api/v1/cases/{id}/bundle", get(export_case))
        .route("/api/v1/cases/{id}/preview", get(preview_case))
        .route("/api/v1/automation", get(automation))
        .route("/api/v1/automation/preview", get(preview_control))
        .route("/api/v1/logs", get(logs))
        .with_state(cases)
}

/// The routes that need the operator's token. All are `POST`.
pub fn actions(cases: Cases) -> Router {
    Router::new()
        .route("/api/v1/cases/{id}/test", post(test_case))
        .route("/api/v1/cases/{id}/probe", post(probe_case))
        .route("/api/v1/cases/{id}/approve", post(approve_case))
        .route("/api/v1/cases/{id}/dismiss", post(dismiss_case))
        .route("/api/v1/holds", post(hold))
        .route("/api/v1/holds/release", post(release))
        .route("/api/v1/automation/pause", post(pause))
        .route("/api/v1/automation/resume", post(resume))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(cases)
}

/// The description of both sets of routes.
pub fn openapi() -> utoipa::openapi::OpenApi {
    #[derive(OpenApi)]
    #[openapi(paths(
        list_cases,
        show_case,
        export_case,
        preview_case,
        automation,
        preview_control,
        logs,
        test_case,
        probe_case,
        approve_case,
        dismiss_case,
        hold,
        release,
        pause,
        resume
    ))]
    struct Api;
    Api::openapi()
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct CaseList {
    pub cases: Vec<Case>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct LogList {
    pub entries: Vec<serde_json::Value>,
}

/// The name that goes with a request's token, as an extension of the request.
#[derive(Clone)]
pub struct OperatorName(pub String);

/// An order, with what its sender saw.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct SeenOrder {
    #[serde(flatten)]
    pub order: Order,
    #[serde(flatten)]
    pub seen: Seen,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(crate) struct PauseOrder {
    /// The hold, pause or breaker to end. By default the only one, or else the sender's oldest.
    pub id: Option<u64>,
    /// Adds a hold or pause even if the sender has one with the same reason.
    #[serde(default)]
    pub another: bool,
    #[serde(flatten)]
    pub order: SeenOrder,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct HoldOrder {
    pub host: String,
    /// By default, the analyzer's own.
    pub cluster: Option<String>,
    #[serde(flatten)]
    pub order: PauseOrder,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct CaseQuery {
    /// `test` if left out.
    #[param(inline)]
    pub action: Option<Action>,
    /// For a test, also ask the scheduler how it would move the job.
    pub plan: bool,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub(crate) struct ControlQuery {
    /// Preview a hold or a pause, and not the end of one.
    pub stop: bool,
    /// Without it, the order is about pauses and breakers.
    pub host: Option<String>,
    pub cluster: Option<String>,
    pub id: Option<u64>,
    /// The sender's name.
    pub by: String,
}

/// The body of every refusal.
#[derive(Serialize, Deserialize, ToSchema)]
pub(crate) struct CaseError {
    pub error: String,
}

type Answer<T> = Result<Json<T>, Error>;
type Id = Result<Path<i64>, PathRejection>;
type Filter<T> = Result<Query<T>, QueryRejection>;

fn invalid(fault: impl ToString) -> Error {
    Error::Invalid(fault.to_string())
}

/// An empty body is an empty object.
fn parse<T: serde::de::DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(invalid)
}

/// List cases, newest first
#[utoipa::path(get, path = "/api/v1/cases", tag = "cases", params(CaseFilter),
    responses((status = 200, body = CaseList), (status = "default", body = CaseError)))]
async fn list_cases(State(cases): State<Cases>, filter: Filter<CaseFilter>) -> Answer<CaseList> {
    Ok(Json(CaseList { cases: cases.list(&filter.map_err(invalid)?.0).await? }))
}

/// Show a case with its timeline, its snapshot and its hardware's history
#[utoipa::path(get, path = "/api/v1/cases/{id}", tag = "cases", params(("id" = i64, Path)),
    responses((status = 200, body = CaseDetail), (status = "default", body = CaseError)))]
async fn show_case(State(cases): State<Cases>, id: Id) -> Answer<CaseDetail> {
    cases.show(id.map_err(invalid)?.0).await.map(Json)
}

/// Get a case's evidence bundle
#[utoipa::path(get, path = "/api/v1/cases/{id}/bundle", tag = "cases", params(("id" = i64, Path)),
    responses((status = 200, body = Object), (status = "default", body = CaseError)))]
async fn export_case(State(cases): State<Cases>, id: Id) -> Result<Response, Error> {
    let id = id.map_err(invalid)?.0;
    let headers = [
        (header::CONTENT_TYPE, "application/json".into()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename=\"laggard-case-{id}.json\"")),
    ];
    Ok((headers, cases.export(id).await?).into_response())
}

/// Show the mode, the guards and the health of the store
#[utoipa::path(get, path = "/api/v1/automation", tag = "cases", responses((status = 200, body = Status)))]
async fn automation(State(cases): State<Cases>) -> Json<Status> {
    Json(cases.status())
}

/// Search the stored log
#[utoipa::path(get, path = "/api/v1/logs", tag = "logs", params(LogFilter),
    responses((status = 200, body = LogList), (status = "default", body = CaseError)))]
async fn logs(State(cases): State<Cases>, filter: Filter<LogFilter>) -> Answer<LogList> {
    Ok(Json(LogList { entries: cases.logs(&filter.map_err(invalid)?.0).await? }))
}

async fn act(cases: Cases, id: Id, action: Action, body: Bytes) -> Answer<Case> {
    let SeenOrder { order, seen } = parse(&body)?;
    cases.act_as_seen(id.map_err(invalid)?.0, action, order, &seen).await.map(Json)
}

/// Show all that an order on a case would do, and change nothing
#[utoipa::path(get, path = "/api/v1/cases/{id}/preview", tag = "cases", params(("id" = i64, Path), CaseQuery),
    responses((status = 200, body = Preview), (status = "default", body = CaseError)))]
async fn preview_case(
    State(cases): State<Cases>,
    id: Id,
    query: Filter<CaseQuery>,
) -> Answer<Preview> {
    let CaseQuery { action, plan } = query.map_err(invalid)?.0;
    cases.preview(id.map_err(invalid)?.0, action.unwrap_or(Action::Test), plan).await.map(Json)
}

/// Show all that a hold or a pause, or the end of one, would do, and change nothing
#[utoipa::path(get, path = "/api/v1/automation/preview", tag = "cases", params(ControlQuery),
    responses((status = 200, body = Preview), (status = "default", body = CaseError)))]
async fn preview_control(
    State(cases): State<Cases>,
    name: Option<Extension<OperatorName>>,
    query: Filter<ControlQuery>,
) -> Answer<Preview> {
    let ControlQuery { stop, host, cluster, id, by } = query.map_err(invalid)?.0;
    let control =
        if stop { Control::Stop { host, another: true } } else { Control::Lift { host, id } };
    let order = Order { by: name.map_or(by, |name| name.0.0), ..Order::default() };
    cases.preview_control(cluster.as_deref(), &control, &order).await.map(Json)
}

/// Restart the job without its suspects, and compare
#[utoipa::path(post, path = "/api/v1/cases/{id}/test", tag = "cases", params(("id" = i64, Path)),
    request_body = SeenOrder, responses((status = 200, body = Case), (status = "default", body = CaseError)))]
async fn test_case(State(cases): State<Cases>, id: Id, body: Bytes) -> Answer<Case> {
    act(cases, id, Action::Test, body).await
}

/// Keep new work off the host, and probe it once it is idle
#[utoipa::path(post, path = "/api/v1/cases/{id}/probe", tag = "cases", params(("id" = i64, Path)),
    request_body = SeenOrder, responses((status = 200, body = Case), (status = "default", body = CaseError)))]
async fn probe_case(State(cases): State<Cases>, id: Id, body: Bytes) -> Answer<Case> {
    act(cases, id, Action::Probe, body).await
}

/// File the case's report
#[utoipa::path(post, path = "/api/v1/cases/{id}/approve", tag = "cases", params(("id" = i64, Path)),
    request_body = SeenOrder, responses((status = 200, body = Case), (status = "default", body = CaseError)))]
async fn approve_case(State(cases): State<Cases>, id: Id, body: Bytes) -> Answer<Case> {
    act(cases, id, Action::Approve, body).await
}

/// End the case, and lift Laggard's cordon
#[utoipa::path(post, path = "/api/v1/cases/{id}/dismiss", tag = "cases", params(("id" = i64, Path)),
    request_body = SeenOrder, responses((status = 200, body = Case), (status = "default", body = CaseError)))]
async fn dismiss_case(State(cases): State<Cases>, id: Id, body: Bytes) -> Answer<Case> {
    act(cases, id, Action::Dismiss, body).await
}

async fn set_hold(cases: Cases, held: bool, body: Bytes) -> Answer<Status> {
    let HoldOrder { host, cluster, order } = parse(&body)?;
    control(cases, held, (cluster, Some(host)), order).await
}

async fn control(
    cases: Cases,
    stops: bool,
    (cluster, host): (Option<String>, Option<String>),
    PauseOrder { id, another, order: SeenOrder { order, seen } }: PauseOrder,
) -> Answer<Status> {
    let control = if stops { Control::Stop { host, another } } else { Control::Lift { host, id } };
    cases.control(cluster.as_deref(), &control, order, &seen).await.map(Json)
}

/// Keep Laggard from acting on a host
#[utoipa::path(post, path = "/api/v1/holds", tag = "cases", request_body = HoldOrder,
    responses((status = 200, body = Status), (status = "default", body = CaseError)))]
async fn hold(State(cases): State<Cases>, body: Bytes) -> Answer<Status> {
    set_hold(cases, true, body).await
}

/// End a hold
#[utoipa::path(post, path = "/api/v1/holds/release", tag = "cases", request_body = HoldOrder,
    responses((status = 200, body = Status), (status = "default", body = CaseError)))]
async fn release(State(cases): State<Cases>, body: Bytes) -> Answer<Status> {
    set_hold(cases, false, body).await
}

/// Stop every action
#[utoipa::path(post, path = "/api/v1/automation/pause", tag = "cases", request_body = PauseOrder,
    responses((status = 200, body = Status), (status = "default", body = CaseError)))]
async fn pause(State(cases): State<Cases>, body: Bytes) -> Answer<Status> {
    control(cases, true, (None, None), parse(&body)?).await
}

/// End a pause, and reset the breakers
#[utoipa::path(post, path = "/api/v1/automation/resume", tag = "cases", request_body = PauseOrder,
    responses((status = 200, body = Status), (status = "default", body = CaseError)))]
async fn resume(State(cases): State<Cases>, body: Bytes) -> Answer<Status> {
    control(cases, false, (None, None), parse(&body)?).await
}
