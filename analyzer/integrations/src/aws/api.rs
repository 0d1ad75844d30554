//! Calls to Batch, ECS, EC2 and SageMaker, each in its own protocol.

use super::Settings;
use super::signing::Signing;
use crate::http::{self, Reply};
use crate::{ConfigError, settings};
use laggard_cases_core::outside::ActionError;
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use std::time::Duration;

/// The most ids that a `Describe` call takes, and the most that a page holds.
pub const BATCH_SIZE: usize = 100;
const MAX_PAGES: usize = 1000;
/// A step makes many calls, and would seldom end if each throttled one began it again.
const THROTTLE_WAITS_MS: [u64; 3] = [200, 800, 3200];
const THROTTLED: [&str; 4] =
    ["TooManyRequestsException", "ThrottlingException", "Throttling", "RequestLimitExceeded"];
const EXPIRED: [&str; 3] = ["ExpiredToken", "ExpiredTokenException", "RequestExpired"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Service {
    Batch,
    Ecs,
    Ec2,
    SageMaker,
}

impl Service {
    /// Its name in signatures, and in messages.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Service::Batch => ("batch", "AWS Batch"),
            Service::Ecs => ("ecs", "ECS"),
            Service::Ec2 => ("ec2", "EC2"),
            Service::SageMaker => ("sagemaker", "SageMaker"),
        }
    }

    /// Its name in URLs.
    fn endpoint_prefix(self) -> &'static str {
        if self == Service::SageMaker { "api.sagemaker" } else { self.names().0 }
    }
}

pub struct Api {
    /// With a final slash.
    pub url: String,
    service: Service,
    signing: Signing,
    client: Client,
}

impl Api {
    pub fn new(config: &Settings, service: Service) -> Result<Self, ConfigError> {
        let (id, region) = (service.endpoint_prefix(), &*config.region);
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let url = config.endpoint.clone().unwrap_or(format!("https://{id}.{region}.{domain}"));
        let url = settings::private_url("aws.endpoint", &url.replace("{service}", id))?;
        let timeout = settings::timeout("aws", config.timeout_s)?;
        Ok(Api {
            url: format!("{}/", url.as_str().trim_end_matches('/')),
            service,
            signing: Signing::new(config.credentials, (service.names().0, region), &url, timeout)?,
            client: settings::client("aws.endpoint", http::client(&url, timeout))?,
        })
    }

    async fn post(
        &self,
        path: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> Result<Vec<u8>, ActionError> {
        let (url, name) = (format!("{}{path}", self.url), self.service.names().1);
        let mut waits = THROTTLE_WAITS_MS.into_iter();
        loop {
            let request =
                self.client.post(&url).headers(self.signing.headers(&url, headers, body).await?);
            let reply = http::send(name, request.body(body.to_owned())).await?;
            if reply.status.is_success() {
                return Ok(reply.body);
            }
            let fault = Fault::read(self.service, &reply);
            match waits.next().filter(|_| fault.is_throttling(&reply)) {
                Some(wait_ms) => tokio::time::sleep(Duration::from_millis(wait_ms)).await,
                None => return Err(fault.into_error(name, &reply)),
            }
        }
    }

    fn unreadable(&self, error: impl std::fmt::Display) -> ActionError {
        let name = self.service.names().1;
        ActionError::Unavailable(format!("the answer of {name} cannot be read: {error}"))
    }

    /// Calls any service but EC2.
    pub async fn call<T: DeserializeOwned>(
        &self,
        action: &str,
        input: &Value,
    ) -> Result<T, ActionError> {
        let body = if self.service == Service::Batch {
            let path = format!("v1/{}", action.to_lowercase());
            self.post(&path, &[("content-type", "application/json")], &input.to_string()).await?
        } else {
            let target = match self.service {
                Service::SageMaker => format!("SageMaker.{action}"),
                _ => format!("AmazonEC2ContainerServiceV20141113.{action}"),
            };
            let headers =
                [("content-type", "application/x-amz-json-1.1"), ("x-amz-target", &target)];
            self.post("", &headers, &input.to_string()).await?
        };
        serde_json::from_slice(&body).map_err(|error| self.unreadable(error))
    }

    /// The list called `field`, from all pages of a call.
    pub async fn list<T: DeserializeOwned>(
        &self,
        action: &str,
        mut input: Value,
        field: &str,
    ) -> Result<Vec<T>, ActionError> {
        let mut items = Vec::new();
        let next = if self.service == Service::SageMaker { "NextToken" } else { "nextToken" };
        for _ in 0..MAX_PAGES {
            let page: Value = self.call(action, &input).await?;
            let listed =
                Option::<Vec<T>>::deserialize(&page[field]).map_err(|e| self.unreadable(e))?;
            items.extend(listed.into_iter().flatten());
            match page[next].as_str() {
                None | Some("") => return Ok(items),
                Some(token) => input[next] = token.into(),
            }
        }
        Err(ActionError::Refused(format!("{action} gave over {MAX_PAGES} pages")))
    }

    /// Calls a `Describe` action on any number of ids. It lists them, and its answer, as `field`.
    pub async fn describe<T: DeserializeOwned>(
        &self,
        action: &str,
        mut input: Value,
        field: &str,
        ids: &[String],
    ) -> Result<Vec<T>, ActionError> {
        let mut items = Vec::new();
        for ids in ids.chunks(BATCH_SIZE) {
            input[field] = ids.into();
            items.extend(self.list(action, input.clone(), field).await?);
        }
        Ok(items)
    }

    /// Calls EC2 with a form.
    pub async fn query<T: DeserializeOwned>(&self, form: &str) -> Result<T, ActionError> {
        let body =
            self.post("", &[("content-type", "application/x-www-form-urlencoded")], form).await?;
        quick_xml::de::from_reader(&*body).map_err(|error| self.unreadable(error))
    }
}

/// The body of an error.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Fault {
    #[serde(alias = "__type", alias = "Code")]
    code: String,
    #[serde(alias = "Message")]
    message: String,
}

impl Fault {
    fn read(service: Service, reply: &Reply) -> Fault {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Response {
            errors: Errors,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Errors {
            error: Vec<Fault>,
        }
        let fault = match service {
            Service::Ec2 => (quick_xml::de::from_reader(&*reply.body).ok())
                .and_then(|response: Response| response.errors.error.into_iter().next()),
            _ => serde_json::from_slice(&reply.body).ok(),
        };
        fault.unwrap_or_default()
    }

    /// Without the namespace that some services put before it.
    fn code(&self) -> &str {
        self.code.rsplit('#').next().unwrap_or_default()
    }

    fn is_throttling(&self, reply: &Reply) -> bool {
        reply.status == StatusCode::TOO_MANY_REQUESTS || THROTTLED.contains(&self.code())
    }

    fn into_error(self, service: &str, reply: &Reply) -> ActionError {
        let said = format!("{:.100} {:.500}", self.code(), self.message);
        let text = format!("{service} answered {}: {}", reply.status.as_u16(), said.trim());
        if self.is_throttling(reply) || EXPIRED.contains(&self.code()) {
            return ActionError::Busy(text);
        }
        reply.error(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_says_whether_trying_again_can_help() {
        let xml = |code| {
            format!(
                "<Response><Errors><Error><Code>{code}</Code><Message>no</Message></Error></Errors></Response>"
            )
        };
        let json = |code| format!(r#"{{"__type": "{code}", "Message": "no"}}"#);
        for (service, status, body, expected) in [
            (Service::Batch, 429, "".into(), "Busy"),
            (Service::Batch, 400, r#"{"message": "no"}"#.into(), "Refused(\"S answered 400: no"),
            (Service::Batch, 502, "<html>".into(), "Unavailable"),
            (Service::Ecs, 400, json("com.amazon.coral#ThrottlingException"), "Busy"),
            (Service::Ecs, 400, json("ExpiredTokenException"), "Busy"),
            (Service::Ecs, 400, json("AccessDeniedException"), "Refused"),
            (Service::Ec2, 503, xml("RequestLimitExceeded"), "Busy"),
            (
                Service::Ec2,
                500,
                xml("InternalError"),
                "Unavailable(\"S answered 500: InternalError no",
            ),
        ] {
            let reply = Reply {
                status: StatusCode::from_u16(status).unwrap(),
                body: String::into_bytes(body),
            };
            let error = format!("{:?}", Fault::read(service, &reply).into_error("S", &reply));
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
