//! HTTP for providers and schedulers: time limits, bounded replies and no redirects.

use laggard_cases_core::ConfigError;
use laggard_cases_core::outside::ActionError;
pub use laggard_http::client;
use laggard_http::is_loopback;
use reqwest::{RequestBuilder, StatusCode, Url};
use std::time::Duration;

/// The longest reply that is read.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

/// A reply of any status.
#[derive(Clone, Debug)]
pub struct Reply {
    pub status: StatusCode,
    pub body: Vec<u8>,
}

impl Reply {
    /// The error that a failed reply's status calls for, with `text` as its message.
    pub fn error(&self, text: String) -> ActionError {
        match self.status {
            StatusCode::TOO_MANY_REQUESTS => ActionError::Busy(text),
            StatusCode::REQUEST_TIMEOUT => ActionError::Unavailable(text),
            status if status.is_server_error() => ActionError::Unavailable(text),
            _ => ActionError::Refused(text),
        }
    }
}

/// Sends a request to `service`, which is named in errors. The URL is not, as it may hold a secret.
pub async fn send(service: &str, request: RequestBuilder) -> Result<Reply, ActionError> {
    let failed = |error: reqwest::Error| {
        let unsent = error.is_connect();
        let text =
            format!("{service} did not answer: {:#}", anyhow::Error::new(error.without_url()));
        if unsent { ActionError::Busy(text) } else { ActionError::Unavailable(text) }
    };
    let mut response = request.send().await.map_err(failed)?;
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_REPLY_BYTES {
            let text = format!("{service} answered with over {MAX_REPLY_BYTES} bytes");
            return Err(ActionError::Unavailable(text));
        }
    }
    Ok(Reply { status: response.status(), body })
}

/// A client for a URL that must not be reached in the clear. The fault never repeats the URL.
#[doc(hidden)]
pub fn secret_client(url: &str, timeout: Duration) -> Result<(Url, reqwest::Client), String> {
    let url = Url::parse(url).map_err(|error| error.to_string())?;
    if url.scheme() != "https" && !(url.scheme() == "http" && is_loopback(&url)) {
        return Err("it must be an https URL, or http on loopback".into());
    }
    let client = client(&url, timeout).build();
    Ok((url, client.map_err(|error| format!("{:#}", anyhow::Error::new(error)))?))
}

/// The same for the URL in a provider's setting.
pub(crate) fn provider_client(
    key: &str,
    url: &str,
    timeout_s: f64,
) -> Result<(Url, reqwest::Client), ConfigError> {
    secret_client(url, Duration::from_secs_f64(timeout_s))
        .map_err(|fault| ConfigError::new(format!("{key}: {fault}")))
}
