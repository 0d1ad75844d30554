//! Requests to a running analyzer.

use super::plain;
use crate::api::CaseError;
use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Client, RequestBuilder, Url};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// A client that sends the token, and the analyzer's URL.
pub(super) type Analyzer = (Client, Url);

pub(super) fn get((client, url): &Analyzer, path: &str) -> Result<RequestBuilder> {
    Ok(client.get(url.join(&format!("api/v1/{path}"))?))
}

pub(super) fn post(
    (client, url): &Analyzer,
    path: &str,
    body: &impl Serialize,
) -> Result<RequestBuilder> {
    Ok(client.post(url.join(&format!("api/v1/{path}"))?).json(body))
}

pub async fn fetch(request: RequestBuilder) -> Result<Vec<u8>> {
    let response = request.send().await.context("cannot reach the analyzer")?;
    let (status, body) = (response.status(), Vec::from(response.bytes().await?));
    if !status.is_success() {
        let unexplained = |_| anyhow!("the analyzer answered {status}");
        let CaseError { error } = serde_json::from_slice(&body).map_err(unexplained)?;
        let lacks_token = status == reqwest::StatusCode::UNAUTHORIZED;
        bail!("{}{}", plain(&error), if lacks_token { "; pass --token-file" } else { "" });
    }
    Ok(body)
}

pub(super) async fn ask<T: DeserializeOwned>(request: RequestBuilder) -> Result<T> {
    serde_json::from_slice(&fetch(request).await?).context("the analyzer's answer cannot be read")
}
