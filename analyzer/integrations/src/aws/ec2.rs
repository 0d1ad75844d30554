//! Files a report with EC2's `ReportInstanceStatus`. It is feedback only: AWS promises no repair.

use super::api::Api;
use super::is_instance_id;
use crate::command::plain_name;
use crate::instance_names::{InstanceNames, check_namesakes};
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use laggard_detect::result::Cause;
use serde::Deserialize;
use std::net::Ipv4Addr;

/// The most characters of a probe's finding in a report's description.
const MAX_FIGURES: usize = 180;

/// `[schedulers.aws.ec2]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {}

pub struct Ec2 {
    pub api: Api,
    pub names: InstanceNames,
}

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

impl Ec2 {
    /// The running instances with this id, private address, or private DNS name with or without
    /// the domain.
    async fn running(&self, name: &str) -> Result<Vec<Instance>, ActionError> {
        let with_domain = format!("{}.*", plain_name(name)?);
        let mut fields = vec![
            ("Filter.1.Name", "instance-state-name"),
            ("Filter.1.Value.1", "running"),
            ("Filter.2.Value.1", name),
        ];
        if is_instance_id(name) {
            fields.push(("Filter.2.Name", "instance-id"));
        } else if name.parse::<Ipv4Addr>().is_ok() {
            fields.push(("Filter.2.Name", "network-interface.addresses.private-ip-address"));
        } else {
            fields.extend([
                ("Filter.2.Name", "private-dns-name"),
                ("Filter.2.Value.2", &with_domain),
            ]);
        }
        let described: Described = self.api.query(&form("DescribeInstances", &fields)).await?;
        let listed = described.reservation_set.item.into_iter().flat_map(|r| r.instances_set.item);
        let instance = |Listed { instance_id: id }| Instance {
            resource: id.clone(),
            id,
            ..Instance::default()
        };
        Ok(listed.map(instance).collect())
    }
}

#[async_trait]
impl Provider for Ec2 {
    fn name(&self) -> &'static str {
        "ec2"
    }

    fn consequence(&self) -> &'static str {
        "That is feedback to AWS: the instance keeps running, and no repair is promised."
    }

    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let given = self.names.of(host).await?;
        let name = given.as_deref().unwrap_or(host);
        let [instance] = <[_; 1]>::try_from(self.running(name).await?).map_err(|found| {
            ActionError::Refused(format!("{} running instances are called {name}", found.len()))
        })?;
        if given.is_some() {
            check_namesakes(host, &instance, &self.running(host).await?)?;
        }
        Ok(instance)
    }

    fn request(&self, Filing { request_id, instance, case }: Filing<'_>) -> Request {
        let network = case.suspect.cause == Cause::Network;
        let failed = case.probes.iter().rfind(|probe| !probe.slow_tests.is_empty());
        let figures = failed.and_then(|probe| probe.findings.first());
        let figures = figures.map(|it| format!(". {it:.MAX_FIGURES$}")).unwrap_or_default();
        let fields = [
            ("InstanceId.1", &*instance.id),
            ("Status", "impaired"),
            ("ReasonCode.1", if network { "performance-network" } else { "performance-other" }),
            ("Description", &format!("straggler node (report {request_id}){figures}")),
        ];
        let body = form("ReportInstanceStatus", &fields).into();
        Request { method: "POST".into(), url: self.api.url.clone(), body }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let reply: Acknowledged =
            self.api.query(report.request.body.as_str().unwrap_or_default()).await?;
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
