//! Files a report with EC2's `ReportInstanceStatus`. It is feedback only: AWS promises no repair.

use super::api::Api;
use super::is_instance_id;
use crate::command::plain_name;
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use laggard_detect::result::Cause;
use serde::Deserialize;

/// `[schedulers.aws.ec2]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {}

pub struct Ec2(pub Api);

#[derive(Deserialize)]
struct Set<T> {
    #[serde(default = "Vec::new")]
    item: Vec<T>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Described {
    reservation_set: Set<Reservation>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reservation {
    instances_set: Set<Listed>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Listed {
    instance_id: String,
}

#[derive(Deserialize)]
struct Acknowledged {
    r#return: Option<bool>,
}

fn form(action: &str, fields: &[(&str, &str)]) -> String {
    let fields = [&[("Action", action), ("Version", "2016-11-15")], fields].concat();
    // Pairs of strings always encode.
    serde_urlencoded::to_string(fields).unwrap_or_default()
}

#[async_trait]
impl Provider for Ec2 {
    fn name(&self) -> &'static str {
        "ec2"
    }

    fn consequence(&self) -> &'static str {
        "That is feedback to AWS: the instance keeps running, and no repair is promised."
    }

    /// A host is named by its instance id, or by its private DNS name with or without the domain.
    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let filter = if is_instance_id(host) { "instance-id" } else { "private-dns-name" };
        let fields = [
            ("Filter.1.Name", "instance-state-name"),
            ("Filter.1.Value.1", "running"),
            ("Filter.2.Name", filter),
            ("Filter.2.Value.1", plain_name(host)?),
            ("Filter.2.Value.2", &format!("{host}.*")),
        ];
        let described: Described = self.0.query(&form("DescribeInstances", &fields)).await?;
        let reservations = described.reservation_set.item.into_iter();
        let found: Vec<_> = reservations.flat_map(|r| r.instances_set.item).collect();
        let [Listed { instance_id: id }] = &found[..] else {
            let count = found.len();
            return Err(ActionError::Refused(format!(
                "{count} running instances are called {host}"
            )));
        };
        Ok(Instance { id: id.clone(), resource: id.clone(), ..Instance::default() })
    }

    fn request(&self, Filing { request_id, instance, case }: Filing<'_>) -> Request {
        let network = case.suspect.cause == Cause::Network;
        let fields = [
            ("InstanceId.1", &*instance.id),
            ("Status", "impaired"),
            ("ReasonCode.1", if network { "performance-network" } else { "performance-other" }),
            ("Description", &format!("straggler node (report {request_id})")),
        ];
        let body = form("ReportInstanceStatus", &fields).into();
        Request { method: "POST".into(), url: self.0.url.clone(), body }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let reply: Acknowledged =
            self.0.query(report.request.body.as_str().unwrap_or_default()).await?;
        Ok(match reply.r#return {
            Some(false) => Progress::Failed("EC2 did not take the report".into()),
            _ => Progress::Done,
        })
    }

    /// Feedback changes nothing, so a second copy does no harm.
    async fn find(&self, _: &Report) -> Result<Option<Progress>, ActionError> {
        Ok(None)
    }

    async fn follow(&self, _: &Report, _: &str) -> Result<Progress, ActionError> {
        Err(ActionError::Refused("EC2 has no operations to follow".into()))
    }
}
