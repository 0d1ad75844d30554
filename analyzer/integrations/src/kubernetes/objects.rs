//! The parts of pods and nodes that Laggard reads.

use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

pub const JOBSET_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";
pub const KUBEFLOW_LABEL: &str = "training.kubeflow.org/job-name";
pub const JOB_LABEL: &str = "batch.kubernetes.io/job-name";

pub type Labels = BTreeMap<String, String>;

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub deletion_timestamp: Option<String>,
    pub labels: Labels,
    pub annotations: Labels,
    pub owner_references: Vec<Owner>,
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }
}

#[derive(Debug, Deserialize)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub message: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub node_selector: Labels,
    pub affinity: Value,
    pub tolerations: Vec<Toleration>,
    pub restart_policy: String,
    pub containers: Vec<Container>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Container {
    resources: Resources,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Labels,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: u32,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

impl Pod {
    /// The id that agents give this pod's job. The outermost owner counts: a JobSet's pods, and an
    /// MPIJob's launcher, belong to plain Jobs too.
    pub fn job(&self) -> Option<String> {
        let meta = &self.metadata;
        let owner = meta.owner_references.iter().find(|owner| owner.kind.ends_with("Job"));
        let operator = meta.label("training.kubeflow.org/operator-name");
        let (kind, name) = match (meta.label(JOBSET_LABEL), meta.label(KUBEFLOW_LABEL), owner) {
            (Some(name), _, _) => ("jobset", name),
            (None, Some(name), Some(owner)) if owner.kind != "Job" => (&*owner.kind, name),
            (None, Some(name), _) if operator? == "mpi-operator" => ("mpijob", name),
            (None, Some(name), _) => (operator?.trim_end_matches("-controller"), name),
            (None, None, Some(owner)) => (&*owner.kind, &*owner.name),
            (None, None, None) => ("job", meta.label(JOB_LABEL)?),
        };
        Some(format!("{}/{}/{name}", meta.namespace, kind.to_lowercase()))
    }

    /// How often its JobSet had been restarted.
    pub fn jobset_restarts(&self) -> u32 {
        let label = self.metadata.label("jobset.sigs.k8s.io/restart-attempt");
        label.and_then(|count| count.parse().ok()).unwrap_or(0)
    }

    pub fn container_restarts(&self) -> u64 {
        self.status.container_statuses.iter().map(|status| u64::from(status.restart_count)).sum()
    }

    pub fn is_stopping(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it comes with the node: a DaemonSet's pod, or the mirror of a static one.
    pub fn is_part_of_node(&self) -> bool {
        let mut owners = self.metadata.owner_references.iter();
        owners.any(|owner| matches!(&*owner.kind, "DaemonSet" | "Node"))
    }

    /// The extended resources, such as `nvidia.com/gpu`, that it holds.
    pub fn devices(&self) -> BTreeMap<&str, u64> {
        let mut devices = BTreeMap::<&str, u64>::new();
        let requests = self.spec.containers.iter().flat_map(|c| &c.resources.requests);
        for (name, quantity) in requests.filter(|(name, _)| name.contains('/')) {
            let held = devices.entry(name).or_default();
            *held = held.saturating_add(count(quantity));
        }
        devices.retain(|_, held| *held > 0);
        devices
    }

    pub fn tolerates(&self, taint: &Value) -> bool {
        self.spec.tolerations.iter().any(|Toleration { key, operator, value, effect }| {
            (effect.is_empty() || taint["effect"] == **effect)
                && (key.is_empty() || taint["key"] == **key)
                && (operator == "Exists" || taint["value"].as_str().unwrap_or_default() == value)
        })
    }
}

/// A number of devices. The server writes round thousands as `1k`.
pub fn count(quantity: &str) -> u64 {
    quantity.replace('k', "000").parse().unwrap_or(0)
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub unschedulable: bool,
    /// Kept whole, since they are written back.
    pub taints: Vec<Value>,
    #[serde(rename = "providerID")]
    pub provider_id: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub allocatable: Labels,
    pub conditions: Vec<Condition>,
}

impl Node {
    pub fn path(name: &str) -> Result<String, ActionError> {
        Ok(format!("/api/v1/nodes/{}", plain_name(name)?))
    }

    pub fn is(&self, condition: &str) -> bool {
        self.status.conditions.iter().any(|c| c.r#type == condition && c.status == "True")
    }
}
