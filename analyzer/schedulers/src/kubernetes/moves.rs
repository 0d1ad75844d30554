//! How often Laggard has moved each job.
//!
//! Kubernetes gives the pods of a Job no shared count of restarts. Agents add this one to a job's
//! attempt, so that what they measure before a move is never mixed with what comes after.

use super::api::{self, Api};
use super::objects::Labels;
use laggard_cases::outside::ActionError;
use reqwest::Method;
use serde::Deserialize;
use serde_json::json;

const CONFIG_MAP: &str = "laggard-moves";

#[derive(Deserialize)]
pub struct Moves {
    #[serde(default)]
    data: Labels,
}

fn path(api: &Api) -> String {
    format!("/api/v1/namespaces/{}/configmaps/{CONFIG_MAP}", api.namespace)
}

/// A key cannot hold a slash, and a Kubernetes name no underscore.
fn key(job: &str) -> String {
    job.replace('/', "_")
}

impl Moves {
    pub async fn read(api: &Api) -> Result<Moves, ActionError> {
        api::parse(&api.send(api.request(Method::GET, &path(api))).await?)
    }

    pub fn of(&self, job: &str) -> u32 {
        self.data.get(&key(job)).and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub fn jobs(&self) -> impl ExactSizeIterator<Item = String> {
        self.data.keys().map(|key| key.replace('_', "/"))
    }
}

/// Sets a job's count, or forgets it.
pub async fn write(api: &Api, job: &str, count: Option<u32>) -> Result<(), ActionError> {
    api.patch(&path(api), &json!({"data": {key(job): count.map(|count| count.to_string())}})).await
}

/// Fails as [`write`] would, and changes nothing.
pub async fn rehearse(api: &Api, job: &str) -> Result<(), ActionError> {
    api.patch(&format!("{}?dryRun=All", path(api)), &json!({"data": {key(job): "1"}})).await
}
