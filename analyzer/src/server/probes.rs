//! Takes and gives the results of probes. A host's agent token speaks for its probe too.

use super::access::Gate;
use super::problem::Problem;
use super::tokens::Role;
use crate::analyzer::Analyzer;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use laggard_cases_core::probe::{ProbeFilter, ProbeRecord};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use utoipa::ToSchema;

pub const PATH: &str = "/api/v1/probes";
/// The result of a host with eight GPUs has about 9 KiB.
const MAX_BODY_BYTES: usize = 128 << 10;

type Shared = State<(Arc<Analyzer>, Arc<Gate>)>;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ProbeList {
    pub probes: Vec<ProbeRecord>,
}

pub fn routes(analyzer: Arc<Analyzer>, gate: Arc<Gate>) -> Router {
    Router::new().route(PATH, get(list_probes).post(take_probe)).with_state((analyzer, gate))
}

/// The latest results of one host's probes. Its own agent's token will do too.
#[utoipa::path(get, path = "/api/v1/probes", tag = "probes", params(ProbeFilter),
    responses((status = 200, body = ProbeList), (status = "default", body = Problem)))]
async fn list_probes(
    State((analyzer, gate)): Shared,
    headers: HeaderMap,
    filter: Result<Query<ProbeFilter>, QueryRejection>,
) -> Result<Response, Problem> {
    let Query(filter) = filter.map_err(|bad| Problem::new(bad.status(), bad.body_text()))?;
    let is_its_agent = gate.admit_agent(&headers).await.is_ok_and(|holder| {
        holder.is_some_and(|it| {
            it.may_speak_for(&filter.host, filter.cluster.as_deref().unwrap_or("default"))
        })
    });
    if !is_its_agent {
        gate.admit(Role::Reader, &headers)?;
    }
    Ok(analyzer
        .cases
        .probes(&filter)
        .await
        .map(|probes| Json(ProbeList { probes }))
        .into_response())
}

/// Takes one host's result.
#[utoipa::path(post, path = "/api/v1/probes", tag = "probes", request_body = ProbeRecord,
    responses((status = 204, description = "Stored"), (status = "default", body = Problem)))]
async fn take_probe(
    State((analyzer, gate)): Shared,
    request: Request,
) -> Result<Response, Problem> {
    let (head, body) = request.into_parts();
    let holder = gate.admit_agent(&head.headers).await?;
    let body = gate.read_body(body, MAX_BODY_BYTES).await?;
    let mut record: ProbeRecord = serde_json::from_slice(&body).map_err(|error| {
        Problem::new(StatusCode::BAD_REQUEST, format!("the body is not a result: {error}"))
    })?;
    let (host, cluster) = (&record.result.host, &record.cluster);
    if holder.is_some_and(|holder| !holder.may_speak_for(host, cluster)) {
        let why = format!("the token is not for {host:?} in cluster {cluster:?}");
        return Err(Problem::new(StatusCode::FORBIDDEN, why));
    }
    // Only the agent knows where a VM is.
    if let Some(known) = analyzer.engine.lock().await.host(cluster, host) {
        record.hardware.physical_host.clone_from(&known.identity.physical_host);
        record.hardware.instance_id.clone_from(&known.identity.instance_id);
    }
    Ok(analyzer.cases.take_probe(record).await.map(|()| StatusCode::NO_CONTENT).into_response())
}
