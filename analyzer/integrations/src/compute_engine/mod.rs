//! Files reports with Compute Engine's `reportHostAsFaulty`.

mod vm;

use crate::case_tables::{ComputeEngineConfig, GoogleCredentials, compute_endpoint};
use crate::command::plain_name;
use crate::http::{self, Reply};
use crate::instance_names::{InstanceNames, check_namesakes};
use crate::{Integration, Outside};
use google_cloud_auth::credentials::{self, CacheableResource, Credentials};
use laggard_cases_core::ConfigError;
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use laggard_detect::result::ProposedReport;
use reqwest::{RequestBuilder, StatusCode};
use serde_json::{Value, json};
use std::net::Ipv4Addr;
use std::time::Duration;
use tokio::sync::Mutex;
use vm::Vm;

pub(crate) const NAME: &str = "compute_engine";
/// What a report does on Compute Engine.
pub const CONSEQUENCE: &str = "That stops the VM, erases its local SSD, starts a repair of 3 to 14 days and cannot be \
         withdrawn.";
const SERVICE: &str = "Compute Engine";
const SCOPE: &str = "https://www.googleapis.com/auth/compute";
/// The most pages of operations that are searched for a request id.
const MAX_PAGES: usize = 100;

/// Google's documented errors, with what each means for the operator.
const ERRORS: [(&str, &str); 7] = [
    ("INSTANCE_SHOULD_BE_RUNNING", "the VM is not running; start it, then approve again"),
    ("MACHINE_TYPE_NOT_SUPPORTED", "this machine type cannot be reported; open a support case"),
    (
        "INSTANCES_WITHOUT_RESERVATION_NOT_SUPPORTED",
        "the VM has no reservation; open a support case",
    ),
    ("FAULT_REASONS_EMPTY_SHOULD_BE_SPECIFIED", "the report arrived without its reasons"),
    (
        "FAILED_WITH_UNEXPECTED_STATUS",
        "another report of this VM is in progress; do not send a second",
    ),
    ("RATE_LIMIT_EXCEEDED", "too many reports, or Google has no capacity; try later"),
    ("INTERNAL_ERROR", "the VM may have been deleted during the operation"),
];

pub(crate) struct ComputeEngine {
    config: ComputeEngineConfig,
    client: reqwest::Client,
    names: InstanceNames,
    /// Kept only while they work: after one refusal, Google's crate never asks for a token again.
    credentials: Mutex<Option<Credentials>>,
}

/// The request for a host when no provider is configured, with the parts that are then unknown.
pub(crate) fn example(host: &str, request_id: &str) -> Request {
    let name = plain_name(instance_name(host)).unwrap_or("NAME");
    request(
        &compute_endpoint(),
        &format!("projects/PROJECT/zones/ZONE/instances/{name}"),
        request_id,
    )
}

fn request(endpoint: &str, resource: &str, request_id: &str) -> Request {
    Request {
        method: "POST".into(),
        url: format!("{endpoint}/compute/v1/{resource}/reportHostAsFaulty?requestId={request_id}"),
        body: json!(ProposedReport::straggler()),
    }
}

/// A VM's internal DNS name starts with its instance name.
fn instance_name(host: &str) -> &str {
    host.split_once('.').filter(|_| host.ends_with(".internal")).map_or(host, |(name, _)| name)
}

impl Integration for ComputeEngineConfig {
    fn add_to(&self, outside: &mut Outside) -> Result<(), crate::ConfigError> {
        outside.report_to(ComputeEngine::new(self.clone(), InstanceNames::new(outside))?)
    }
}

impl ComputeEngine {
    pub fn new(mut config: ComputeEngineConfig, names: InstanceNames) -> Result<Self, ConfigError> {
        // A project of a domain is `example.com:name`.
        let mut parts = config.project.split(':').chain(config.zones.iter().map(String::as_str));
        if config.zones.is_empty() || !parts.all(|name| plain_name(name).is_ok()) {
            return Err(ConfigError::new(
                "compute_engine needs a project and zones, by their plain names",
            ));
        }
        config.zones.sort();
        config.zones.dedup();
        config.endpoint = config.endpoint.trim_end_matches('/').into();
        let (_, client) =
            http::provider_client("compute_engine.endpoint", &config.endpoint, config.timeout_s)?;
        Ok(ComputeEngine { config, client, names, credentials: Mutex::default() })
    }

    async fn authorisation(&self) -> anyhow::Result<reqwest::header::HeaderMap> {
        let mut kept = self.credentials.lock().await;
        if kept.is_none() {
            // Google's crate panics where this fails, as on a machine with no CA certificates.
            reqwest::Client::builder().build()?;
        }
        let credentials = match (kept.take(), &self.config.credentials) {
            (Some(credentials), _) => credentials,
            (None, GoogleCredentials::ApplicationDefault) => {
                credentials::Builder::default().with_scopes([SCOPE]).build()?
            }
            (None, GoogleCredentials::MetadataServer(url)) => {
                credentials::mds::Builder::default().with_endpoint(url).build()?
            }
        };
        let limit = Duration::from_secs_f64(self.config.timeout_s);
        let headers =
            tokio::time::timeout(limit, credentials.headers(Default::default())).await??;
        *kept = Some(credentials);
        match headers {
            CacheableResource::New { data, .. } => Ok(data),
            CacheableResource::NotModified => anyhow::bail!("no token was given"),
        }
    }

    async fn call(&self, request: RequestBuilder) -> Result<Reply, ActionError> {
        let headers = self.authorisation().await;
        let headers = headers
            .map_err(|error| ActionError::Busy(format!("no token for {SERVICE}: {error:#}")))?;
        let reply = http::send(SERVICE, request.headers(headers)).await?;
        if reply.status == StatusCode::UNAUTHORIZED {
            *self.credentials.lock().await = None;
        }
        Ok(reply)
    }

    fn get(&self, resource: &str) -> RequestBuilder {
        self.client.get(format!("{}/compute/v1/{resource}", self.config.endpoint))
    }

    /// The VMs with this name or id, in all the zones.
    async fn vms(&self, name: &str) -> Result<Vec<(Instance, Vm)>, ActionError> {
        let (name, mut found) = (plain_name(instance_name(name))?, Vec::new());
        for zone in &self.config.zones {
            let zone = format!("projects/{}/zones/{zone}", self.config.project);
            let reply = self.call(self.get(&format!("{zone}/instances/{name}"))).await?;
            if reply.status != StatusCode::NOT_FOUND {
                let vm = Vm(parse(reply)?);
                let no_id = || ActionError::Unavailable(format!("{SERVICE} gave no id for {name}"));
                found.push((vm.instance(&zone, name).ok_or_else(no_id)?, vm));
            }
        }
        Ok(found)
    }

    async fn only_vm(&self, name: &str) -> Result<(Instance, Vm), ActionError> {
        <[_; 1]>::try_from(self.vms(name).await?).map(|[vm]| vm).map_err(|found| {
            let (project, zones) = (&self.config.project, self.config.zones.join(", "));
            let (count, name) = (found.len(), instance_name(name));
            ActionError::Refused(format!(
                "{project} has {count} instances called {name} in {zones}"
            ))
        })
    }
}

/// Whether a VM could have this name. Google answers 400, and not 404, for any other.
fn is_valid_name(name: &str) -> bool {
    const MAX_NAME_BYTES: usize = 63;
    name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
        && !name.ends_with('-')
        && name.len() <= MAX_NAME_BYTES
}

/// The operations of the zone that a report went to.
fn operations(report: &Report) -> String {
    format!("{}/operations", report.instance.resource.rsplitn(3, '/').last().unwrap_or_default())
}

/// Google's message, with the remedy if the error is a documented one.
fn explain(error: &Value) -> String {
    let message = error["message"].as_str().or(error["errors"][0]["message"].as_str());
    let (message, whole) = (message.unwrap_or("no message"), error.to_string());
    match ERRORS.iter().find(|(code, _)| whole.contains(code)) {
        Some((code, remedy)) => format!("{code}, {remedy} ({message:.300})"),
        None => format!("{message:.300}"),
    }
}

fn parse(reply: Reply) -> Result<Value, ActionError> {
    let body = serde_json::from_slice::<Value>(&reply.body);
    if reply.status.is_success() {
        return body
            .map_err(|error| ActionError::Unavailable(format!("{SERVICE} sent no JSON: {error}")));
    }
    let error = &body.unwrap_or_default()["error"];
    let text = format!("{SERVICE} answered {}: {}", reply.status.as_u16(), explain(error));
    let throttled = error.to_string().to_lowercase().replace('_', "").contains("ratelimitexceeded");
    Err(match reply.error(text) {
        ActionError::Refused(text) if throttled || reply.status == StatusCode::UNAUTHORIZED => {
            ActionError::Busy(text)
        }
        error => error,
    })
}

fn progress(operation: &Value) -> Result<Progress, ActionError> {
    match (operation["status"].as_str(), operation["name"].as_str()) {
        (Some("DONE"), _) if operation["error"].is_null() => Ok(Progress::Done),
        (Some("DONE"), _) => Ok(Progress::Failed(explain(&operation["error"]))),
        (Some(_), Some(name)) => Ok(Progress::Pending(name.into())),
        _ => Err(ActionError::Unavailable(format!("{SERVICE} answered with no operation"))),
    }
}

#[async_trait]
impl Provider for ComputeEngine {
    fn name(&self) -> &'static str {
        NAME
    }

    fn consequence(&self) -> &'static str {
        CONSEQUENCE
    }

    fn command(&self, report: &Report) -> Option<String> {
        let ["projects", project, "zones", zone, "instances", name] =
            report.instance.resource.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let mut names = project.split(':').chain([zone, name]);
        names.all(|name| plain_name(name).is_ok()).then(|| {
            format!(
                "gcloud compute instances report-host-as-faulty {name} --zone={zone} \
                 --project={project} --async --disruption-schedule=IMMEDIATE \
                 --fault-reasons=behavior=PERFORMANCE,description='straggler node'"
            )
        })
    }

    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let Some(given) = self.names.of(host).await? else {
            return Ok(self.only_vm(host).await?.0);
        };
        // A VM cannot be fetched by its address, so that only checks the host's name.
        if given.parse::<Ipv4Addr>().is_ok() {
            let (instance, vm) = self.only_vm(host).await?;
            let conflict =
                format!("the scheduler has {host} at {given}, and {} is not", instance.resource);
            return vm
                .has_address(&given)
                .then_some(instance)
                .ok_or(ActionError::Refused(conflict));
        }
        let (instance, _) = self.only_vm(&given).await?;
        if is_valid_name(instance_name(host)) {
            let namesakes = self.vms(host).await?.into_iter().map(|(instance, _)| instance);
            check_namesakes(host, &instance, &Vec::from_iter(namesakes))?;
        }
        Ok(instance)
    }

    async fn obstacles(&self, instance: &Instance) -> Result<Vec<String>, ActionError> {
        Ok(Vm(parse(self.call(self.get(&instance.resource)).await?)?).obstacles())
    }

    fn request(&self, filing: Filing<'_>) -> Request {
        request(&self.config.endpoint, &filing.instance.resource, filing.request_id)
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let Request { url, body, .. } = &report.request;
        // The token goes to the configured endpoint alone, whatever the store holds.
        if !url.starts_with(&format!("{}/", self.config.endpoint)) {
            return Err(ActionError::Refused("the report was written for another endpoint".into()));
        }
        progress(&parse(self.call(self.client.post(url).json(body)).await?)?)
    }

    /// Google ignores a repeated request id, but does not say for how long it remembers one.
    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError> {
        let mut query = vec![("filter", format!("clientOperationId = \"{}\"", report.request_id))];
        for _ in 0..MAX_PAGES {
            let page = parse(self.call(self.get(&operations(report)).query(&query)).await?)?;
            let mut items = page["items"].as_array().into_iter().flatten();
            if let Some(operation) =
                items.find(|item| item["clientOperationId"] == *report.request_id)
            {
                return progress(operation).map(Some);
            }
            let Some(token) = page["nextPageToken"].as_str() else { return Ok(None) };
            query.truncate(1);
            query.push(("pageToken", token.into()));
        }
        Err(ActionError::Unavailable(format!(
            "{SERVICE} listed over {MAX_PAGES} pages of operations"
        )))
    }

    async fn follow(&self, report: &Report, operation: &str) -> Result<Progress, ActionError> {
        let resource = format!("{}/{}", operations(report), plain_name(operation)?);
        progress(&parse(self.call(self.get(&resource)).await?)?)
    }
}
