//! Gives a host that has a join token a token of its own.

use super::access::{Gate, bearer};
use super::client::Peer;
use super::problem::Problem;
use crate::clock;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Json, Router};
use laggard_telemetry::wire::{JOIN_PATH, MAX_NAME_BYTES};
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use utoipa::ToSchema;

const MAX_BODY_BYTES: usize = 4096;

#[derive(Deserialize, ToSchema)]
struct Joining {
    host: String,
    cluster: String,
}

#[derive(Serialize, ToSchema)]
struct Joined {
    /// An agent's token for that host alone.
    token: String,
}

struct Door {
    gate: Arc<Gate>,
    refused: AtomicU64,
}

pub fn route(gate: Arc<Gate>) -> Router {
    Router::new()
        .route(JOIN_PATH, post(join))
        .with_state(Arc::new(Door { gate, refused: 0.into() }))
}

/// Trades a join token for a host's own token.
#[utoipa::path(post, path = "/api/v1/join", tag = "agents", request_body = Joining,
    responses((status = 200, body = Joined), (status = "default", body = Problem)))]
async fn join(State(door): State<Arc<Door>>, request: Request) -> Result<Json<Joined>, Problem> {
    let from = request.extensions().get::<Peer>().map(|peer| peer.0.to_string());
    match let_in(&door.gate, request).await {
        Ok((Joining { host, cluster }, token)) => {
            tracing::info!(host, cluster, from, "a host has joined");
            Ok(Json(Joined { token }))
        }
        Err(problem) => {
            // Ever more rarely, since anyone can ask.
            let so_far = door.refused.fetch_add(1, Ordering::Relaxed) + 1;
            if so_far.is_power_of_two() {
                tracing::warn!(so_far, from, "refused a join: {}", problem.error);
            }
            Err(problem)
        }
    }
}

async fn let_in(gate: &Gate, request: Request) -> Result<(Joining, String), Problem> {
    let (keys, token) = (gate.join_keys(), bearer(request.headers()).unwrap_or_default());
    let cluster = (keys.cluster_to_join(token, clock::time_of_day_s()))
        .map_err(|why| Problem::new(StatusCode::UNAUTHORIZED, why))?;
    let body = gate.read_body(request.into_body(), MAX_BODY_BYTES).await?;
    let joining = serde_json::from_slice::<Joining>(&body).ok();
    let joining =
        joining.filter(|it| (1..=MAX_NAME_BYTES).contains(&it.host.len())).ok_or_else(|| {
            let why =
                format!("the body must give a cluster, and a host of 1 to {MAX_NAME_BYTES} bytes");
            Problem::new(StatusCode::BAD_REQUEST, why)
        })?;
    if joining.cluster != cluster {
        let why = format!("the join token is for the cluster {cluster:?}");
        return Err(Problem::new(StatusCode::FORBIDDEN, why));
    }
    let token = (keys.host_token(&cluster, &joining.host))
        .map_err(|why| Problem::new(StatusCode::FORBIDDEN, why))?;
    Ok((joining, token))
}
