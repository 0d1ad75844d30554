//! Has SageMaker HyperPod replace a node, with `BatchReplaceClusterNodes`.
//!
//! The call names an instance id, which a replacement ends, so a repeat cannot reach the new
//! instance. Slurm's reason `Action:Replace` and a node's logical id both name what lives on.

use super::api::Api;
use super::is_instance_id;
use crate::ConfigError;
use crate::command::plain_name;
use crate::instance_names::{InstanceNames, check_namesakes};
use crate::settings::invalid;
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use serde::Deserialize;
use serde_json::json;
use std::net::Ipv4Addr;

/// An instance that is still there this long after the call is taken to have been left alone. AWS
/// gives no figure.
const REPLACEMENT_WAIT_S: f64 = 6.0 * 3600.0;

/// `[schedulers.aws.hyperpod]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The cluster's name.
    cluster: String,
}

pub struct HyperPod {
    api: Api,
    region: String,
    cluster: String,
    names: InstanceNames,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Node {
    instance_id: String,
    private_dns_hostname: String,
    instance_status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Status {
    status: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Outcome {
    successful: Vec<String>,
    failed: Vec<Failure>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Failure {
    error_code: String,
    message: String,
}

impl Node {
    /// Slurm's nodes go by their private DNS name or their address, and those of EKS by
    /// `hyperpod-` and their instance id.
    fn is_called(&self, name: &str) -> bool {
        let dns = &self.private_dns_hostname;
        let short = match name.parse::<Ipv4Addr>() {
            Ok(_) => format!("ip-{}", name.replace('.', "-")),
            Err(_) => name.into(),
        };
        name.strip_prefix("hyperpod-").unwrap_or(name) == self.instance_id
            || name == dns
            || dns.split('.').next() == Some(&short)
    }
}

impl HyperPod {
    pub fn new(
        api: Api,
        region: &str,
        Settings { cluster }: &Settings,
        names: InstanceNames,
    ) -> Result<Self, ConfigError> {
        plain_name(cluster)
            .map_err(|_| invalid("aws.hyperpod.cluster", "give its name, not its ARN"))?;
        Ok(HyperPod { api, region: region.into(), cluster: cluster.clone(), names })
    }

    /// Those whose instance exists.
    async fn nodes(&self, cluster: &str) -> Result<Vec<Node>, ActionError> {
        let input = json!({"ClusterName": cluster, "MaxResults": super::api::BATCH_SIZE});
        let mut nodes: Vec<Node> =
            self.api.list("ListClusterNodes", input, "ClusterNodeSummaries").await?;
        nodes.retain(|node| {
            is_instance_id(&node.instance_id) && node.instance_status.status != "NotFound"
        });
        Ok(nodes)
    }

    /// `None` once the instance is gone.
    async fn status(&self, instance: &Instance) -> Result<Option<String>, ActionError> {
        let nodes = self.nodes(cluster_of(instance)?).await?;
        let node = nodes.into_iter().find(|node| node.instance_id == instance.id);
        Ok(node.map(|node| format!("{:.50}", node.instance_status.status)))
    }
}

/// The cluster that an instance was found in, which the settings may no longer name.
fn cluster_of(instance: &Instance) -> Result<&str, ActionError> {
    let foreign = || ActionError::Refused("the instance is not one of HyperPod's".into());
    plain_name(instance.resource.split_once('/').ok_or_else(foreign)?.0)
}

#[async_trait]
impl Provider for HyperPod {
    fn name(&self) -> &'static str {
        "hyperpod"
    }

    fn consequence(&self) -> &'static str {
        "That terminates the instance with any job on it, erases all its volumes, starts a new \
         instance in its place and cannot be withdrawn."
    }

    fn command(&self, Report { instance, .. }: &Report) -> Option<String> {
        let (cluster, id) = (cluster_of(instance).ok()?, &instance.id);
        is_instance_id(id).then(|| {
            format!(
                "aws sagemaker batch-replace-cluster-nodes --region {} --cluster-name {cluster} \
                 --node-ids {id}",
                self.region
            )
        })
    }

    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let (given, cluster) = (self.names.of(plain_name(host)?).await?, &self.cluster);
        let nodes = self.nodes(cluster).await?;
        let instance = |Node { instance_id: id, .. }: &Node| Instance {
            id: id.clone(),
            resource: format!("{cluster}/{id}"),
            ..Instance::default()
        };
        let called = |name| nodes.iter().filter(move |node| node.is_called(name)).map(instance);
        let name = given.as_deref().unwrap_or(host);
        let [found] = <[_; 1]>::try_from(Vec::from_iter(called(name))).map_err(|found| {
            ActionError::Refused(format!("{cluster} has {} nodes called {name}", found.len()))
        })?;
        check_namesakes(host, &found, &Vec::from_iter(called(host)))?;
        Ok(found)
    }

    async fn obstacles(&self, instance: &Instance) -> Result<Vec<String>, ActionError> {
        let status = self.status(instance).await?.unwrap_or("gone".into());
        let obstacle = format!("The instance is {status}, so HyperPod may refuse to replace it.");
        Ok(Vec::from_iter((status != "Running").then_some(obstacle)))
    }

    fn request(&self, Filing { instance, .. }: Filing<'_>) -> Request {
        let cluster = cluster_of(instance).unwrap_or(&self.cluster);
        let body = json!({"ClusterName": cluster, "NodeIds": [instance.id]});
        Request { method: "POST".into(), url: self.api.url.clone(), body }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let outcome: Outcome =
            self.api.call("BatchReplaceClusterNodes", &report.request.body).await?;
        let id = &report.instance.id;
        if outcome.successful.contains(id) {
            return Ok(Progress::Pending(id.clone()));
        }
        // A failure comes in a successful reply.
        let Failure { error_code, message } = outcome.failed.into_iter().next().unwrap_or_default();
        let text = format!("HyperPod did not replace {id}: {error_code:.100} {message:.300}");
        Err(match &*error_code {
            "InstanceIdNotFound" => ActionError::Refused(text),
            "InstanceIdInUse" | "InvalidInstanceStatus" => ActionError::Busy(text),
            _ => ActionError::Unavailable(text),
        })
    }

    /// The call has no request id, so the instance itself must tell.
    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError> {
        Ok(match self.status(&report.instance).await?.as_deref() {
            None => Some(Progress::Done),
            Some("ShuttingDown") => Some(Progress::Pending(report.instance.id.clone())),
            Some(_) => None,
        })
    }

    async fn follow(&self, report: &Report, id: &str) -> Result<Progress, ActionError> {
        let now_s = jiff::Timestamp::now().as_second() as f64;
        let is_overdue = report.sent_s.is_some_and(|sent_s| now_s - sent_s > REPLACEMENT_WAIT_S);
        Ok(match self.status(&report.instance).await? {
            None => Progress::Done,
            Some(status) if is_overdue && status != "ShuttingDown" => {
                Progress::Failed(format!("HyperPod took the call, but {id} is still {status}"))
            }
            Some(_) => Progress::Pending(id.into()),
        })
    }
}
