//! Posts reports, signed, to a ticket system or to a bridge to another provider.

use crate::case_tables::WebhookConfig;
use crate::http;
use crate::{Integration, Outside};
use laggard_cases_core::case::Report;
use laggard_cases_core::config::{ConfigError, read_secret};
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use reqwest::Url;
use ring::hmac;
use serde_json::json;

const MIN_SECRET_BYTES: usize = 16;

pub(crate) struct Webhook {
    url: Url,
    key: hmac::Key,
    idempotent: bool,
    client: reqwest::Client,
}

impl Integration for WebhookConfig {
    fn add_to(&self, outside: &mut Outside) -> Result<(), crate::ConfigError> {
        outside.report_to(Webhook::new(self)?)
    }
}

impl Webhook {
    pub fn new(config: &WebhookConfig) -> Result<Self, ConfigError> {
        let secret = read_secret("webhook.secret_file", &config.secret_file)?;
        if secret.len() < MIN_SECRET_BYTES {
            return Err(ConfigError::new(format!(
                "webhook.secret_file must hold {MIN_SECRET_BYTES} bytes or more"
            )));
        }
        let (url, client) = http::provider_client("webhook.url", &config.url, config.timeout_s)?;
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
        Ok(Webhook { url, key, idempotent: config.idempotent, client })
    }
}

#[async_trait]
impl Provider for Webhook {
    fn name(&self) -> &'static str {
        "webhook"
    }

    fn consequence(&self) -> &'static str {
        "What follows is up to the webhook's receiver, and Laggard cannot withdraw it."
    }

    /// The receiver knows its machines, and finds the host by its name.
    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        Ok(Instance { resource: host.into(), ..Instance::default() })
    }

    fn request(&self, Filing { request_id, case, .. }: Filing<'_>) -> Request {
        let body = json!({
            "type": "faulty_host",
            "request_id": request_id,
            "case": case.id,
            "cluster": case.cluster,
            "host": case.host,
            "hardware": case.hardware,
            "job": {"id": case.job.id, "attempt": case.job.attempt},
            "behavior": "PERFORMANCE",
            "description": "straggler node",
            "cause": case.suspect.cause,
            "job_slowdown": case.suspect.job_slowdown,
            "evidence": case.suspect.evidence,
            "test": case.test.as_ref().and_then(|test| test.outcome),
            "probe": case.probes.last().map(|it| json!({"result": it.result, "findings": it.findings})),
            "summary": case.summary,
        });
        // Readers see the request, and a URL's user or query often holds a key.
        let url = format!("{}{}", self.url.origin().ascii_serialization(), self.url.path());
        Request { method: "POST".into(), url, body }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let (time, body) =
            (report.sent_s.unwrap_or_default() as i64, report.request.body.to_string());
        let tag = hmac::sign(&self.key, format!("{time}.{body}").as_bytes());
        let signature = hex::encode(tag);
        let request = (self.client.post(self.url.clone()))
            .header("content-type", "application/json")
            .header("idempotency-key", &report.request_id)
            .header("laggard-timestamp", time)
            .header("laggard-signature", format!("sha256={signature}"));
        let reply = http::send("the webhook", request.body(body)).await?;
        if reply.status.is_success() {
            return Ok(Progress::Done);
        }
        let said = String::from_utf8_lossy(&reply.body);
        Err(reply.error(format!(
            "the webhook answered {}: {:.300}",
            reply.status.as_u16(),
            said.trim()
        )))
    }

    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError> {
        if self.idempotent {
            return Ok(None);
        }
        Err(ActionError::Manual {
            reason: "the webhook gave no clear answer, and sending again could file twice".into(),
            step: format!(
                "See whether the receiver has request {}. If not, approve the case again.",
                report.request_id
            ),
        })
    }

    async fn follow(&self, _: &Report, _: &str) -> Result<Progress, ActionError> {
        Err(ActionError::Refused("a webhook has no operations to follow".into()))
    }
}
