//! What the agent's HTTP clients share.

use crate::reason::{Fault, Reason};
use anyhow::Context;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, StatusCode, Url};
use std::path::Path;
use std::time::Duration;

/// A client for `url` that uses no proxy, follows no redirect and gives up after ten seconds.
pub fn build(url: &Url, ca_file: Option<&Path>) -> anyhow::Result<Client> {
    let ca_file = ca_file.filter(|_| url.scheme() == "https");
    laggard_http::client_trusting(url, Duration::from_secs(10), ca_file)?
        .user_agent(concat!("laggard-agent/", env!("CARGO_PKG_VERSION")))
        .no_proxy()
        .connect_timeout(Duration::from_secs(5))
        .build()
        .with_context(|| format!("cannot set up TLS for {url}; give a CA file"))
}

/// `path` below `base`, which may have a path of its own.
pub fn below(base: &Url, path: &str) -> String {
    format!("{}{path}", base.as_str().trim_end_matches('/'))
}

/// The `Authorization` header for the token in a file.
pub fn bearer(token_file: &Path) -> Result<HeaderValue, Fault> {
    let refused = |why: &dyn std::fmt::Display| {
        Fault::new(Reason::Refused, format!("cannot use {}: {why}", token_file.display()))
    };
    let token = std::fs::read_to_string(token_file).map_err(|error| refused(&error))?;
    let token = token.trim_start_matches('\u{feff}').trim();
    let header = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let mut header = header
        .filter(|_| !token.is_empty())
        .ok_or_else(|| refused(&"it must hold one token on one line"))?;
    header.set_sensitive(true);
    Ok(header)
}

/// Sends a request, with the token that is in `token_file` now.
pub async fn send(request: RequestBuilder, token_file: Option<&Path>) -> Result<Response, Fault> {
    let request = match token_file {
        Some(path) => request.header(AUTHORIZATION, bearer(path)?),
        None => request,
    };
    request.send().await.map_err(unreachable)
}

fn unreachable(error: reqwest::Error) -> Fault {
    Fault::new(Reason::Unreachable, format!("{:#}", anyhow::Error::from(error)))
}

/// The fault that an unsuccessful reply stands for.
pub fn fault(response: &Response) -> Fault {
    let reason = match response.status() {
        StatusCode::NOT_FOUND => Reason::Unsupported,
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Reason::Refused,
        _ => Reason::Unreachable,
    };
    Fault::new(reason, format!("{} answered {}", response.url(), response.status()))
}

/// The same, with what the analyzer says is wrong.
pub async fn analyzers_fault(mut response: Response) -> Fault {
    let mut fault = fault(&response);
    let first = response.chunk().await.ok().flatten().unwrap_or_default();
    let problem = serde_json::from_slice::<serde_json::Value>(&first).unwrap_or_default();
    if let Some(why) = problem["error"].as_str() {
        fault.detail += &format!(": {why:.300}");
    }
    fault
}

/// The body of a successful reply of at most `limit` bytes.
pub async fn body(mut response: Response, limit: usize) -> Result<Vec<u8>, Fault> {
    if !response.status().is_success() {
        return Err(fault(&response));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(unreachable)? {
        if body.len() + chunk.len() > limit {
            let detail = format!("{} answered with over {limit} bytes", response.url());
            return Err(Fault::new(Reason::Unreachable, detail));
        }
        body.extend(chunk);
    }
    Ok(body)
}
