//! Requests to the API server, as a service account.

use super::Settings;
use crate::http::{self, Reply};
use crate::{ConfigError, settings};
use laggard_cases_core::outside::ActionError;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Client, Method, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use std::path::PathBuf;

const SERVICE: &str = "Kubernetes";
/// Keeps a page of large pods under the limit on a reply.
const PAGE_ITEMS: &str = "250";
/// Kubernetes is built for 150,000 pods.
const MAX_PAGES: usize = 1000;
/// How often an update is tried while other writers get in first.
const MAX_CONFLICTS: usize = 5;
/// The name under which the server records the fields that Laggard has set.
pub const FIELD_MANAGER: &str = "laggard";
const MERGE_PATCH: &str = "application/merge-patch+json";

#[derive(Clone)]
pub struct Api {
    /// Without a final slash.
    pub url: String,
    token_file: PathBuf,
    client: Client,
}

#[derive(Deserialize)]
struct Page<T> {
    items: Option<Vec<T>>,
    metadata: Bookmark,
}

#[derive(Deserialize)]
struct Bookmark {
    #[serde(default)]
    r#continue: String,
}

impl Api {
    pub fn new(config: &Settings) -> Result<Self, ConfigError> {
        let url = settings::private_url("kubernetes.url", &config.url)?;
        let (token_file, ca_file) =
            (config.credentials_dir.join("token"), config.credentials_dir.join("ca.crt"));
        let fault = |fault: String| settings::invalid("kubernetes.credentials_dir", fault);
        std::fs::read_to_string(&token_file)
            .map_err(|error| fault(format!("{}: {error}", token_file.display())))?;
        let timeout = settings::timeout("kubernetes", config.timeout_s)?;
        let ca_file = (url.scheme() == "https").then_some(&*ca_file);
        let builder = laggard_http::client_trusting(&url, timeout, ca_file)
            .map_err(|error| fault(format!("{error:#}")))?;
        Ok(Api {
            url: url.as_str().trim_end_matches('/').into(),
            token_file,
            client: settings::client("kubernetes.url", builder)?,
        })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url))
    }

    /// The kubelet renews the token, so it is read each time.
    async fn send(&self, request: RequestBuilder) -> Result<Reply, ActionError> {
        let token = tokio::fs::read_to_string(&self.token_file).await.map_err(|error| {
            ActionError::Busy(format!("cannot read {}: {error}", self.token_file.display()))
        })?;
        http::send(SERVICE, request.bearer_auth(token.trim())).await
    }

    /// An object, if it exists.
    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<Option<T>, ActionError> {
        let reply = self.send(self.request(Method::GET, path)).await?;
        (reply.status != StatusCode::NOT_FOUND).then(|| parse(&reply)).transpose()
    }

    /// A kind that is not installed has no objects.
    pub async fn list<T: DeserializeOwned>(
        &self,
        path: &str,
        selectors: &[(&str, &str)],
    ) -> Result<Vec<T>, ActionError> {
        let (mut items, mut bookmark) = (Vec::new(), String::new());
        for _ in 0..MAX_PAGES {
            let paging = [("limit", PAGE_ITEMS), ("continue", &bookmark)];
            let request = self.request(Method::GET, path).query(selectors).query(&paging);
            let reply = self.send(request).await?;
            if reply.status == StatusCode::NOT_FOUND && path.starts_with("/apis/") {
                return Ok(items);
            }
            let page: Page<T> = parse(&reply)?;
            items.extend(page.items.into_iter().flatten());
            bookmark = page.metadata.r#continue;
            if bookmark.is_empty() {
                return Ok(items);
            }
        }
        Err(ActionError::Refused(format!("{SERVICE} listed over {MAX_PAGES} pages of {path}")))
    }

    pub async fn create(&self, path: &str, object: &Value) -> Result<(), ActionError> {
        self.post::<IgnoredAny>(path, object).await.map(drop)
    }

    pub async fn post<T: DeserializeOwned>(
        &self,
        path: &str,
        object: &Value,
    ) -> Result<T, ActionError> {
        parse(&self.send(self.request(Method::POST, path).json(object)).await?)
    }

    /// An object that does not exist counts as deleted.
    pub async fn delete(&self, path: &str) -> Result<(), ActionError> {
        let reply = self.send(self.request(Method::DELETE, path)).await?;
        (reply.status != StatusCode::NOT_FOUND)
            .then(|| parse::<IgnoredAny>(&reply))
            .transpose()
            .map(drop)
    }

    /// A strategic merge patch, which only built-in kinds take.
    pub async fn patch(&self, path: &str, patch: &Value) -> Result<(), ActionError> {
        let request = (self.request(Method::PATCH, path))
            .header(CONTENT_TYPE, "application/strategic-merge-patch+json");
        parse::<IgnoredAny>(&self.send(request.body(patch.to_string())).await?).map(drop)
    }

    fn merge_patch(&self, path: &str, patch: &Value) -> RequestBuilder {
        let request = self.request(Method::PATCH, path).query(&[("fieldManager", FIELD_MANAGER)]);
        request.header(CONTENT_TYPE, MERGE_PATCH).body(patch.to_string())
    }

    /// What a merge patch would make of an object. Rights and admission are checked as for real.
    pub async fn dry_run(&self, path: &str, patch: &Value) -> Result<Value, ActionError> {
        parse(&self.send(self.merge_patch(path, patch).query(&[("dryRun", "All")])).await?)
    }

    /// Reads an object, and applies the merge patch that `change` gives for it, if any. The patch
    /// holds only while the object is as it was read. Returns the object as it then is.
    pub async fn update(
        &self,
        path: &str,
        change: impl Fn(&Value) -> Option<Value>,
    ) -> Result<Option<Value>, ActionError> {
        for _ in 0..MAX_CONFLICTS {
            let Some(object) = self.get::<Value>(path).await? else { return Ok(None) };
            let Some(mut patch) = change(&object) else { return Ok(Some(object)) };
            patch["metadata"]["resourceVersion"] = object["metadata"]["resourceVersion"].clone();
            let reply = self.send(self.merge_patch(path, &patch)).await?;
            if !matches!(reply.status, StatusCode::CONFLICT | StatusCode::NOT_FOUND) {
                return parse(&reply).map(Some);
            }
        }
        Err(ActionError::Busy(format!("{path} keeps changing in {SERVICE}")))
    }
}

fn parse<T: DeserializeOwned>(reply: &Reply) -> Result<T, ActionError> {
    if reply.status.is_success() {
        return serde_json::from_slice(&reply.body).map_err(|error| {
            ActionError::Unavailable(format!("the answer of {SERVICE} cannot be read: {error}"))
        });
    }
    let status = serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
    let said = status["message"].as_str().unwrap_or_default();
    let mut text = format!("{SERVICE} answered {}: {said:.500}", reply.status);
    if reply.status == StatusCode::FORBIDDEN {
        text += "; see that this release's deploy/kubernetes/rbac.yaml is applied, and for probes its probe.yaml";
    }
    Err(match reply.status {
        // A token that was being renewed, a lost race, or a listing that took too long.
        StatusCode::UNAUTHORIZED | StatusCode::CONFLICT | StatusCode::GONE => {
            ActionError::Busy(text)
        }
        _ => reply.error(text),
    })
}
