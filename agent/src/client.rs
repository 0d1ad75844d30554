//! What the agent's HTTP clients share.

use crate::reason::{Fault, Reason};
use anyhow::{Context, ensure};
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Certificate, Client, RequestBuilder, Response, StatusCode, Url};
use std::path::Path;
use std::time::Duration;

/// A client for `url` that uses no proxy, follows no redirect and gives up after ten seconds.
pub fn build(url: &Url, ca_file: Option<&Path>) -> anyhow::Result<Client> {
    let builder = Client::builder()
        .user_agent(concat!("laggard-agent/", env!("CARGO_PKG_VERSION")))
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .connect_timeout(Duration::from_secs(5))
        .timeout(Duration::from_secs(10));
    let builder = match ca_file {
        // Plain HTTP must work on a host that has no CA certificates.
        _ if url.scheme() == "http" => builder.tls_certs_only([]),
        Some(path) => builder.tls_certs_only(
            certificates(path).with_context(|| format!("cannot use {}", path.display()))?,
        ),
        None => builder,
    };
    builder.build().with_context(|| format!("cannot set up TLS for {url}; give a CA file"))
}

fn certificates(path: &Path) -> anyhow::Result<Vec<Certificate>> {
    let certificates = Certificate::from_pem_bundle(&std::fs::read(path)?)?;
    ensure!(!certificates.is_empty(), "it holds no PEM certificate");
    Ok(certificates)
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
