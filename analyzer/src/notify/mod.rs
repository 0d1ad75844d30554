//! Tells people through a chat's incoming webhook, for teams that have no Alertmanager.

mod notices;

use crate::analyzer::Analyzer;
use anyhow::{Context, Result, ensure};
use laggard_cases_core::case::CaseFilter;
use laggard_cases_core::notices::Notice;
use laggard_integrations::http;
use reqwest::{Client, Url};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than a try can take, so that two replicas never send the same notice at once.
const RETRY_S: f64 = 30.0;
/// What has been over for this long is news again. A suspect that comes and goes is told of once.
const FORGET_S: f64 = 1800.0;
/// The most notices in one message, of which there is one for each evaluation. Slack takes one message
/// a second and cuts it at 40,000 characters, and Mattermost at 16,383.
const MAX_LINES: usize = 8;

/// The `[notify]` table of the configuration file.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    webhook_url_file: Option<PathBuf>,
    page_url: Option<String>,
}

pub struct Chat {
    client: Client,
    webhook: Url,
    page: Url,
}

impl Chat {
    /// `None` if no webhook is configured.
    pub fn new(settings: &Settings) -> Result<Option<Arc<Chat>>> {
        let Some(file) = &settings.webhook_url_file else { return Ok(None) };
        let key = "notify.webhook_url_file";
        let url = std::fs::read_to_string(file)
            .with_context(|| format!("{key}: cannot read {}", file.display()))?;
        let (webhook, client) = http::secret_client(url.trim(), TIMEOUT)
            .map_err(|fault| anyhow::anyhow!("{key}: {fault}"))?;
        let page = settings
            .page_url
            .as_deref()
            .context("set notify.page_url to the address at which people open the page")?;
        let page = Url::parse(&format!("{}/", page.trim_end_matches('/')))
            .context("notify.page_url is not a URL")?;
        ensure!(
            ["http", "https"].contains(&page.scheme()),
            "notify.page_url must begin with http:// or https://"
        );
        Ok(Some(Arc::new(Chat { client, webhook, page })))
    }

    /// Tells of what each evaluation finds, for ever.
    pub async fn keep_telling(self: Arc<Self>, analyzer: Arc<Analyzer>) {
        let mut evaluations = analyzer.evaluations();
        while evaluations.changed().await.is_ok() {
            // A fault of the store has been logged, and shows in the status.
            let _ = self.tell(&analyzer).await;
        }
    }

    async fn tell(&self, analyzer: &Analyzer) -> Result<(), laggard_cases_core::Error> {
        let cases = &analyzer.cases;
        let open = cases.list(&CaseFilter::default()).await?;
        let present = notices::all(&self.page, &analyzer.snapshot(), &open, &cases.status());
        let due = cases.claim_notices(&present, MAX_LINES, (RETRY_S, FORGET_S)).await?;
        if due.is_empty() {
            return Ok(());
        }
        match self.post(&due).await {
            Ok(()) => cases.notices_sent(&due).await?,
            Err(error) => {
                analyzer.counters.notices_failed.inc();
                tracing::warn!("a notification was not sent, and will be tried again: {error:#}");
            }
        }
        Ok(())
    }

    async fn post(&self, notices: &[Notice]) -> Result<()> {
        let text = Vec::from_iter(notices.iter().map(|notice| &*notice.line)).join("\n");
        let message = json!({"text": text, "unfurl_links": false, "unfurl_media": false});
        let reply =
            http::send("the chat webhook", self.client.post(self.webhook.clone()).json(&message))
                .await?;
        let said = String::from_utf8_lossy(&reply.body);
        ensure!(
            reply.status.is_success(),
            "the chat webhook answered {}: {:.200}",
            reply.status,
            said.trim()
        );
        Ok(())
    }
}
