//! The parts of pods and nodes that Laggard reads.

use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
pub use laggard_telemetry::pod::Metadata;
use serde::Deserialize;
use serde_json::Value;
use std::collections::BTreeMap;

pub const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
/// A field selector for pods that hold their place on a node, or wait for one.
pub const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

pub type Labels = BTreeMap<String, String>;

/// The elements of a list. Anything else has none.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A string. Anything else is empty.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub r#type: String,
    pub status: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub node_selector: Labels,
    pub affinity: Value,
    pub topology_spread_constraints: Value,
    pub tolerations: Vec<Toleration>,
    pub restart_policy: String,
    pub containers: Vec<Container>,
    init_containers: Vec<Container>,
    resource_claims: Value,
    pub volumes: Value,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    resources: Resources,
    restart_policy: String,
    pub volume_mounts: Vec<Mount>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Mount {
    pub name: String,
    pub mount_path: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Resources {
    requests: Labels,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub conditions: Vec<Condition>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    restart_count: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Toleration {
    key: String,
    operator: String,
    value: String,
    effect: String,
}

impl Pod {
    pub fn container_restarts(&self) -> u64 {
        self.status.container_statuses.iter().map(|status| u64::from(status.restart_count)).sum()
    }

    /// Why it does not run yet.
    pub fn why_waiting(&self) -> String {
        let unmet = self.status.conditions.iter().find(|c| c.status == "False");
        format!(
            "pod {}: {:.300}",
            self.metadata.name,
            unmet.map_or(&self.status.phase, |c| &c.message)
        )
    }

    pub fn is_stopping(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it runs or is yet to, and has not been told to stop.
    pub fn is_active(&self) -> bool {
        !self.is_stopping() && !matches!(&*self.status.phase, "Succeeded" | "Failed")
    }

    /// Whether it comes with the node: a DaemonSet's pod, or the mirror of a static one.
    pub fn is_part_of_node(&self) -> bool {
        let mut owners = self.metadata.owner_references.iter();
        owners.any(|owner| matches!(&*owner.kind, "DaemonSet" | "Node"))
    }

    /// What the scheduler sets aside for it, in thousandths. Sidecars run beside the containers,
    /// and other init containers before them.
    pub fn requests(&self) -> BTreeMap<&str, u64> {
        let (sidecars, earlier): (Vec<_>, Vec<_>) =
            self.spec.init_containers.iter().partition(|it| it.restart_policy == "Always");
        let mut total = BTreeMap::<&str, u64>::new();
        let together = self.spec.containers.iter().chain(sidecars);
        for (name, quantity) in together.flat_map(|it| &it.resources.requests) {
            let sum = total.entry(name).or_default();
            *sum = sum.saturating_add(thousandths(quantity));
        }
        for (name, quantity) in earlier.iter().flat_map(|it| &it.resources.requests) {
            let most = total.entry(name).or_default();
            *most = thousandths(quantity).max(*most);
        }
        total.retain(|_, amount| *amount > 0);
        total
    }

    /// Whether it asks for devices by dynamic resource allocation, which its requests do not show.
    pub fn has_claims(&self) -> bool {
        items(&self.spec.resource_claims).next().is_some()
    }

    /// Whether it has claims, or extended resources such as `nvidia.com/gpu`.
    pub fn holds_devices(&self) -> bool {
        self.has_claims() || self.requests().keys().any(|name| name.contains('/'))
    }

    pub fn tolerates(&self, taint: &Value) -> bool {
        self.spec.tolerations.iter().any(|Toleration { key, operator, value, effect }| {
            (effect.is_empty() || taint["effect"] == **effect)
                && (key.is_empty() || taint["key"] == **key)
                && (operator == "Exists" || text(&taint["value"]) == value)
        })
    }
}

/// A quantity such as `500m`, `8Gi` or `1k`. The server sends none that cannot be read.
pub fn thousandths(quantity: &str) -> u64 {
    let number = quantity.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let suffix = quantity.strip_prefix(number).unwrap_or_default();
    let (prefix, base) = suffix.strip_suffix('i').map_or((suffix, 1000f64), |it| (it, 1024.0));
    let power = match prefix {
        "n" => -3,
        "u" => -2,
        "m" => -1,
        "k" | "K" => 1,
        "M" => 2,
        "G" => 3,
        "T" => 4,
        "P" => 5,
        "E" => 6,
        _ => 0,
    };
    (number.parse().unwrap_or(0f64) * base.powi(power) * 1000.0).round() as u64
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
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub allocatable: Labels,
    pub conditions: Vec<Condition>,
    pub node_info: NodeInfo,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeInfo {
    pub kubelet_version: String,
}

impl Node {
    pub fn path(name: &str) -> Result<String, ActionError> {
        Ok(format!("/api/v1/nodes/{}", plain_name(name)?))
    }

    pub fn is(&self, condition: &str) -> bool {
        self.status.conditions.iter().any(|c| c.r#type == condition && c.status == "True")
    }

    pub fn machine_type(&self) -> Option<&str> {
        self.metadata.label("node.kubernetes.io/instance-type")
    }

    /// The project, zone and name of its VM, from `gce://PROJECT/ZONE/NAME`.
    pub fn gce_instance(&self) -> Option<[&str; 3]> {
        let parts = self.spec.provider_id.strip_prefix("gce://")?.split('/');
        parts.map(|part| plain_name(part).ok()).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// Its instance's name on Compute Engine, or id on EC2. The latter ends `aws:///ZONE/i-ID`, and
    /// SageMaker HyperPod's `aws:///ZONE/sagemaker/cluster/hyperpod-CLUSTER-i-ID`.
    pub fn instance_name(&self) -> Option<String> {
        if let Some([_, _, name]) = self.gce_instance() {
            return Some(name.into());
        }
        let (before, id) = self.spec.provider_id.strip_prefix("aws://")?.rsplit_once("i-")?;
        let is_id = !id.is_empty() && id.chars().all(|c| c.is_ascii_hexdigit());
        (is_id && before.ends_with(['/', '-'])).then(|| format!("i-{id}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn quantities_are_read_in_any_unit() {
        let read = ["8", "500m", "1k", "1.5Gi", "12e3", "9Ei", "", "é"].map(thousandths);
        assert_eq!(read, [8000, 500, 1_000_000, 1_610_612_736_000, 12_000_000, u64::MAX, 0, 0]);
    }

    #[test]
    fn a_sidecar_adds_to_the_requests_and_another_init_container_does_not() {
        let asks =
            |cpu, policy| json!({"resources": {"requests": {"cpu": cpu}}, "restartPolicy": policy});
        let init = json!([asks("1", "Always"), asks("3", "")]);
        let spec = json!({"containers": [asks("4", "")], "initContainers": init});
        let pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
        assert_eq!(pod.requests()["cpu"], 5000);
    }

    #[test]
    fn the_instance_is_read_from_the_provider_id() {
        for (id, expected) in [
            ("gce://project/us-east5-a/vm-7", Some("vm-7")),
            ("aws:///us-east-1a/i-0abc", Some("i-0abc")),
            ("aws:///use1-az4/sagemaker/cluster/hyperpod-tqci-i-0abc", Some("i-0abc")),
            ("aws:///us-east-1a/0a/fargate-ip-10-0-0-1.ec2.internal", None),
            ("gce://project/zone/..", None),
            ("azure:///subscriptions/s/virtualMachines/i-0", None),
            ("", None),
        ] {
            let mut node = Node::default();
            node.spec.provider_id = id.into();
            assert_eq!(node.instance_name().as_deref(), expected, "{id}");
        }
    }
}
