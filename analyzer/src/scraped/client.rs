//! Asks Prometheus for raw samples, in queries that are small enough for it and for us.

use super::Settings;
use crate::text::plain;
use anyhow::{Context, Result, anyhow, bail};
use laggard_import::exporters::{Scrapes, is_of_port, metric_names};
use reqwest::blocking::{ClientBuilder, RequestBuilder, Response};
use reqwest::header::{HeaderName, HeaderValue};
use reqwest::{StatusCode, Url};
use std::collections::BTreeSet;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

/// About 300,000 series of a few samples each.
const MAX_REPLY_BYTES: u64 = 128 << 20;
const MAX_ERROR_BYTES: u64 = 4096;
/// The sizes of a query, largest first: its span in seconds, and into how many parts the devices
/// are split. The first asks about 1,024 hosts in a reply of 15 MB.
const SIZES: [(f64, usize); 6] =
    [(600.0, 1), (150.0, 1), (75.0, 2), (75.0, 10), (25.0, 10), (5.0, 10)];
/// After this many fetches at one size, the next larger is tried again.
const FETCHES_AT_A_SIZE: u32 = 40;
/// A metric that the server lacks is asked for once in this many fetches.
const FETCHES_WITHOUT_ABSENT: u32 = 4;
/// What Prometheus, Thanos, Mimir and VictoriaMetrics say of a query that is over a limit.
const OVER_A_LIMIT: [&str; 5] = ["too many", "exceed", "limit", "timed out", "-search.max"];

pub struct Client {
    http: reqwest::blocking::Client,
    url: Url,
    settings: Settings,
    /// A place in `SIZES`.
    size: usize,
    fetches: u32,
    /// The metrics that the latest fetch found.
    present: BTreeSet<&'static str>,
}

enum Failure {
    TooLarge(anyhow::Error),
    TooSlow,
    Other(anyhow::Error),
}

fn secret(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path);
    Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim().into())
}

/// Matches one of `parts` sets of devices, by the last digit of a `label`. The first set has all
/// that the others do not, so that no series is missed.
fn shard(label: &str, part: usize, parts: usize) -> Option<String> {
    let digits = |is_wanted: &dyn Fn(usize) -> bool| -> String {
        (0..10).filter(|digit| is_wanted(digit % parts)).map(|digit| digit.to_string()).collect()
    };
    match (part, parts) {
        (_, 1) => None,
        (0, _) => Some(format!("{label}!~\".*[{}]\"", digits(&|of| of != 0))),
        _ => Some(format!("{label}=~\".*[{}]\"", digits(&|of| of == part))),
    }
}

impl Client {
    /// Reads the files that the settings name, and calls no server. Not for an async task.
    pub fn new(settings: &Settings) -> Result<Client> {
        let given = settings.url.as_deref().context("name the server with --prometheus URL")?;
        let url = Url::parse(&format!("{}/api/v1/query", given.trim_end_matches('/'))).ok();
        let is_sound =
            |url: &Url| ["http", "https"].contains(&url.scheme()) && url.query().is_none();
        let url = url.filter(is_sound).context("give Prometheus's URL as http://HOST:9090")?;
        let timeout = Duration::from_secs_f64(settings.timeout_s);
        let mut builder =
            laggard_http::client_trusting(&url, timeout, settings.ca_file.as_deref())?;
        if let Some(tenant) = &settings.tenant {
            let name = HeaderName::try_from(&settings.tenant_header)
                .context("prometheus.tenant_header")?;
            let value = HeaderValue::try_from(tenant).context("prometheus.tenant")?;
            builder = builder.default_headers([(name, value)].into_iter().collect());
        }
        let http = ClientBuilder::from(builder).timeout(timeout).build()?;
        let (settings, present) = (settings.clone(), BTreeSet::new());
        let client = Client { http, url, settings, size: 0, fetches: 0, present };
        client.request().map(drop)?;
        Ok(client)
    }

    /// Secrets are read each time, since tokens are rotated.
    fn request(&self) -> Result<RequestBuilder> {
        let request = self.http.post(self.url.clone());
        let Settings { bearer_token_file, username, password_file, .. } = &self.settings;
        Ok(match (bearer_token_file, username, password_file) {
            (Some(path), ..) => request.bearer_auth(secret(path)?),
            (_, Some(user), Some(path)) => request.basic_auth(user, Some(secret(path)?)),
            _ => request,
        })
    }

    /// Whether the latest fetch found any GPU's metrics.
    pub fn has_found_gpus(&self) -> bool {
        self.present.iter().any(|name| !is_of_port(name))
    }

    /// Reads every known metric from after `from_s` up to `to_s`. Some may be read before it fails.
    pub fn fetch(&mut self, scrapes: &mut Scrapes, from_s: f64, to_s: f64) -> Result<()> {
        let asks_all =
            self.fetches.is_multiple_of(FETCHES_WITHOUT_ABSENT) || !self.has_found_gpus();
        self.fetches = self.fetches.wrapping_add(1);
        if self.fetches.is_multiple_of(FETCHES_AT_A_SIZE) {
            self.size = self.size.saturating_sub(1);
        }
        let mut present = BTreeSet::new();
        // One name at a time, since Google's service takes no pattern for a name.
        for name in metric_names() {
            if (asks_all || self.present.contains(name))
                && self.metric(scrapes, name, from_s, to_s)?
            {
                present.insert(name);
            }
        }
        self.present = present;
        Ok(())
    }

    /// Says whether the metric has any value.
    fn metric(
        &mut self,
        scrapes: &mut Scrapes,
        name: &str,
        from_s: f64,
        to_s: f64,
    ) -> Result<bool> {
        let (mut done_s, mut values) = (from_s, 0);
        while done_s < to_s {
            let (span_s, parts) = SIZES[self.size];
            let until_s = to_s.min(done_s + span_s);
            let query =
                |part| self.query(scrapes, &self.selector(name, part, parts), done_s, until_s);
            match (0..parts).map(query).sum::<Result<u64, Failure>>() {
                Ok(more) => (done_s, values) = (until_s, values + more),
                Err(Failure::TooLarge(_)) if self.size + 1 < SIZES.len() => self.size += 1,
                Err(Failure::TooSlow) => {
                    self.size = (self.size + 1).min(SIZES.len() - 1);
                    bail!("Prometheus did not answer within {} s", self.settings.timeout_s);
                }
                Err(Failure::TooLarge(error) | Failure::Other(error)) => return Err(error),
            }
        }
        Ok(values > 0)
    }

    fn selector(&self, name: &str, part: usize, parts: usize) -> String {
        let (own, label) = match is_of_port(name) {
            true => (&self.settings.port_selector, "device"),
            false => (&self.settings.selector, "gpu"),
        };
        let own = own.as_deref().map(|own| own.trim().trim_matches(['{', '}', ',']).to_owned());
        let matchers: Vec<_> = own
            .filter(|own| !own.is_empty())
            .into_iter()
            .chain(shard(label, part, parts))
            .collect();
        if matchers.is_empty() { name.into() } else { format!("{name}{{{}}}", matchers.join(",")) }
    }

    /// A range selector gives the samples as they were stored, where `query_range` would repeat them.
    fn query(
        &self,
        scrapes: &mut Scrapes,
        selector: &str,
        from_s: f64,
        to_s: f64,
    ) -> Result<u64, Failure> {
        let query = format!("{selector}[{}s]", (to_s - from_s).ceil());
        let timeout = format!("{}", self.settings.timeout_s);
        let form = [("query", query), ("time", format!("{to_s:.3}")), ("timeout", timeout)];
        let sent = self.request().map_err(Failure::Other)?.form(&form).send();
        let response = sent.map_err(|error| match error.is_timeout() {
            true => Failure::TooSlow,
            false => {
                Failure::Other(anyhow!(error.without_url()).context("Prometheus did not answer"))
            }
        })?;
        if !response.status().is_success() {
            return Err(refusal(response));
        }
        let too_large = || Failure::TooLarge(anyhow!("a reply of Prometheus is over 128 MiB long"));
        if response.content_length() > Some(MAX_REPLY_BYTES) {
            return Err(too_large());
        }
        let mut body = response.take(MAX_REPLY_BYTES);
        scrapes.read_reply(&mut body).map_err(|error| match body.limit() {
            0 => too_large(),
            _ => Failure::Other(anyhow!(plain(&error.to_string()))),
        })
    }
}

fn refusal(response: Response) -> Failure {
    let (status, mut body) = (response.status(), Vec::new());
    // The status says enough if the body does not come.
    let _ = response.take(MAX_ERROR_BYTES).read_to_end(&mut body);
    let json: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
    let text = json["error"].as_str().map_or(String::from_utf8_lossy(&body), Into::into);
    let hint = match status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            "; check the token, password and tenant"
        }
        StatusCode::NOT_FOUND => "; the URL must be what comes before /api/v1",
        _ => "",
    };
    let error = anyhow!("Prometheus answered {status}: {:.300}{hint}", plain(text.trim()));
    let is_over = OVER_A_LIMIT.iter().any(|words| text.contains(words));
    // To be told to ask less often is no reason to ask more often.
    if is_over && status != StatusCode::TOO_MANY_REQUESTS {
        Failure::TooLarge(error)
    } else {
        Failure::Other(error)
    }
}
