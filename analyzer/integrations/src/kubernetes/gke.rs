//! Files a report on GKE, by a label on the node.

use super::api::Api;
use super::objects::Node;
use crate::command::plain_name;
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{
    ActionError, Filing, Instance, Progress, Provider, Request, async_trait,
};
use serde::Deserialize;
use serde_json::json;

const FAULT: &str = "cloud.google.com/fault-behavior";
const DESCRIPTION: &str = "cloud.google.com/fault-description";
const STATUS: &str = "cloud.google.com/report-and-replace-status";
const OPERATION: &str = "node.gke.io/report-and-replace-operation";
/// GKE removes its label, so this is what shows later that the report arrived.
const REQUEST_ID: &str = "laggard/report";
/// The names under which a report is followed, before and after GKE has handed it on.
const LABELLED: &str = "labelled";
const RUNNING: &str = "running";
/// GKE's taint for a node whose report failed.
const FAILED_TAINT: &str = "cloud.google.com/report-and-replace-failed";
/// What Google's "Manage AI-optimized GKE clusters" requires, as of October 2026. Its list of
/// machine types keeps growing, so neither stops a report.
const LEAST_VERSION: [u64; 4] = [1, 32, 3, 1_057_001];
const MACHINE_TYPES: [&str; 5] = ["a3-highgpu-8g", "a3-megagpu-", "a3-ultragpu-", "a4-", "a4x-"];

/// `[schedulers.kubernetes.gke]`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether to send the description, which only recent versions take.
    describe: bool,
}

pub struct Gke {
    pub api: Api,
    pub settings: Settings,
}

/// A resource is `NAME/UID`: a node that is made again keeps its name.
fn name_and_uid(instance: &Instance) -> (&str, &str) {
    instance.resource.split_once('/').unwrap_or_default()
}

impl Gke {
    /// The node that a report is about, if it is still there.
    async fn node(&self, instance: &Instance) -> Result<Option<Node>, ActionError> {
        let (name, uid) = name_and_uid(instance);
        let node: Option<Node> = self.api.get(&Node::path(name)?).await?;
        Ok(node.filter(|node| node.metadata.uid == uid))
    }
}

fn gone(report: &Report) -> ActionError {
    let name = name_and_uid(&report.instance).0;
    ActionError::Manual {
        reason: format!("node {name} went away before GKE said what became of the report"),
        step: format!("Look for a reportHostAsFaulty operation on instance {name}."),
    }
}

/// While the fault label is there, an outcome may be that of an earlier report.
fn progress(node: &Node, was_running: bool) -> Progress {
    let (labelled, status) = (node.metadata.label(FAULT).is_some(), node.metadata.label(STATUS));
    let ended = was_running || !labelled;
    match status.unwrap_or_default().to_lowercase().as_str() {
        "operationrunning" => Progress::Pending(RUNNING.into()),
        "operationdone" if ended => Progress::Done,
        "operationfailed" | "error" if ended => Progress::Failed(format!(
            "GKE gives the status {} (operation {}); see the node's events",
            status.unwrap_or_default(),
            node.metadata.label(OPERATION).unwrap_or("none")
        )),
        _ if !ended => Progress::Pending(LABELLED.into()),
        _ if labelled => Progress::Pending(RUNNING.into()),
        _ if was_running => Progress::Done,
        _ => Progress::Failed(format!("the label {FAULT} was removed before GKE filed anything")),
    }
}

/// What a person must do before a node that has been reported can work again.
pub fn remaining_steps(node: &Node) -> Vec<String> {
    let (name, mut steps) = (&node.metadata.name, Vec::new());
    if node.spec.taints.iter().any(|taint| taint["key"] == FAILED_TAINT) {
        steps.push(format!(
            "GKE's report failed, and it has tainted {name}. Report it again, or return it to \
             service with `kubectl taint node {name} {FAILED_TAINT}:NoSchedule-`."
        ));
    }
    let done = node.metadata.label(STATUS).is_some_and(|s| s.eq_ignore_ascii_case("OperationDONE"));
    if let Some([project, zone, vm]) = node.gce_instance().filter(|_| done && !node.is("Ready")) {
        steps.push(format!(
            "If VM {vm} is TERMINATED after the repair, start it with `gcloud compute instances \
             start {vm} --zone={zone} --project={project}`."
        ));
    }
    steps
}

/// The numbers of a version such as `v1.32.3-gke.1057001`.
fn version(text: &str) -> Option<[u64; 4]> {
    let numbers = text.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok());
    numbers.collect::<Vec<_>>().try_into().ok()
}

fn obstacles(node: &Node) -> Vec<String> {
    let (label, mut found) = (|key: &str| node.metadata.label(key), Vec::new());
    let is_listed = |kind: &&str| MACHINE_TYPES.iter().any(|listed| kind.starts_with(listed));
    if let Some(kind) = node.machine_type().filter(|kind| !is_listed(kind)) {
        found.push(format!("Google does not list the machine type {kind} as one to report."));
    }
    if ["gke-spot", "gke-preemptible"]
        .iter()
        .any(|key| label(&format!("cloud.google.com/{key}")) == Some("true"))
    {
        found.push("It is a Spot VM, and GKE reports only VMs of a reservation.".into());
    } else if label("cloud.google.com/reservation-name").is_none() {
        found.push("Its labels name no reservation, and GKE reports only VMs of one.".into());
    }
    let running = &node.status.node_info.kubelet_version;
    if version(running).is_some_and(|version| version < LEAST_VERSION) {
        found.push(format!("It runs {running}, and a report needs 1.32.3-gke.1057001 or later."));
    }
    if !node.is("Ready") {
        found.push("It is not Ready, and only a running VM can be reported.".into());
    }
    found
}

#[async_trait]
impl Provider for Gke {
    fn name(&self) -> &'static str {
        "gke"
    }

    fn consequence(&self) -> &'static str {
        "GKE then drains the node, stops its VM and erases its local SSD, which cannot be withdrawn."
    }

    fn command(&self, report: &Report) -> Option<String> {
        let name = plain_name(name_and_uid(&report.instance).0).ok()?;
        Some(format!("kubectl label node {name} {FAULT}=PERFORMANCE"))
    }

    async fn obstacles(&self, instance: &Instance) -> Result<Vec<String>, ActionError> {
        Ok(match self.node(instance).await? {
            Some(node) => obstacles(&node),
            None => vec!["Its node has been deleted.".into()],
        })
    }

    async fn look_up(&self, host: &str) -> Result<Instance, ActionError> {
        let node: Option<Node> = self.api.get(&Node::path(host)?).await?;
        let Some(Node { metadata, .. }) = node.filter(|n| n.spec.provider_id.starts_with("gce://"))
        else {
            return Err(ActionError::Refused(format!("no node {host} is on Compute Engine")));
        };
        let id = metadata.annotation("container.googleapis.com/instance_id");
        let physical_host = metadata.label("cloud.google.com/gce-topology-host");
        Ok(Instance {
            id: id.unwrap_or_default().into(),
            resource: format!("{host}/{}", metadata.uid),
            physical_host: physical_host.unwrap_or_default().into(),
        })
    }

    /// A UID cannot be changed, so the patch fails on any other node.
    fn request(&self, filing: Filing<'_>) -> Request {
        let (name, uid) = name_and_uid(filing.instance);
        let mut annotations = json!({REQUEST_ID: filing.request_id});
        if self.settings.describe {
            annotations[DESCRIPTION] = "straggler node".into();
        }
        let labels = json!({FAULT: "PERFORMANCE"});
        Request {
            method: "PATCH".into(),
            url: format!("{}/api/v1/nodes/{name}", self.api.url),
            body: json!({"metadata": {"uid": uid, "labels": labels, "annotations": annotations}}),
        }
    }

    async fn send(&self, report: &Report) -> Result<Progress, ActionError> {
        let name = name_and_uid(&report.instance).0;
        // Nothing has been sent yet, however this fails.
        let node = self.node(&report.instance).await.map_err(|error| match error {
            ActionError::Unavailable(text) => ActionError::Busy(text),
            error => error,
        })?;
        let node = node.ok_or_else(|| ActionError::Refused(format!("node {name} has gone")))?;
        if node.metadata.annotation(REQUEST_ID) == Some(&report.request_id) {
            return Ok(progress(&node, false));
        }
        if let Some(fault) = node.metadata.label(FAULT) {
            return Err(ActionError::Refused(format!(
                "{name} is being reported for {fault} already"
            )));
        }
        self.api.patch(&Node::path(name)?, &report.request.body).await?;
        Ok(Progress::Pending(LABELLED.into()))
    }

    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError> {
        let node = self.node(&report.instance).await?.ok_or_else(|| gone(report))?;
        let arrived = node.metadata.annotation(REQUEST_ID) == Some(&report.request_id);
        Ok(arrived.then(|| progress(&node, false)))
    }

    async fn follow(&self, report: &Report, operation: &str) -> Result<Progress, ActionError> {
        match self.node(&report.instance).await? {
            Some(node) => Ok(progress(&node, operation == RUNNING)),
            None if operation == RUNNING => Ok(Progress::Done),
            None => Err(gone(report)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::Value;

    fn node(labels: Value, taints: Value, version: &str, ready: &str) -> Node {
        let conditions = json!([{"type": "Ready", "status": ready}]);
        serde_json::from_value(json!({
            "metadata": {"name": "a", "labels": labels},
            "spec": {"providerID": "gce://p/z/vm", "taints": taints},
            "status": {"conditions": conditions, "nodeInfo": {"kubeletVersion": version}},
        }))
        .unwrap()
    }

    #[test]
    fn what_gke_requires_of_a_report_is_checked() {
        let labels = |kind: &str, key: &str| {
            let key = format!("cloud.google.com/{key}");
            json!({"node.kubernetes.io/instance-type": kind, key: "true"})
        };
        let (reserved, recent) = ("reservation-name", "v1.32.10-gke.1000");
        for (labels, version, ready, expected) in [
            (labels("a3-megagpu-8g", reserved), recent, "True", None),
            (labels("a4x-highgpu-4g", reserved), "unknown", "True", None),
            (labels("a3-highgpu-4g", reserved), recent, "True", Some("type a3-highgpu-4g")),
            (labels("a4-highgpu-8g", "gke-spot"), recent, "True", Some("Spot")),
            (labels("a4-highgpu-8g", "other"), recent, "True", Some("no reservation")),
            (labels("a4-highgpu-8g", reserved), "v1.32.3-gke.1057000", "True", Some("or later")),
            (labels("a4-highgpu-8g", reserved), recent, "Unknown", Some("not Ready")),
        ] {
            let found = obstacles(&node(labels, json!([]), version, ready));
            assert_eq!(found.len(), expected.iter().len(), "{found:?}");
            assert!(expected.is_none_or(|text| found[0].contains(text)), "{found:?}");
        }
    }

    #[test]
    fn a_failed_report_and_a_stopped_vm_leave_steps() {
        let steps = |labels, taints, ready| remaining_steps(&node(labels, taints, "", ready));
        let (done, tainted) = (json!({STATUS: "OperationDONE"}), json!([{"key": FAILED_TAINT}]));
        assert!(steps(json!({}), json!([]), "Unknown").is_empty());
        assert!(steps(done.clone(), json!([]), "True").is_empty());
        assert!(steps(done, json!([]), "Unknown")[0].contains("start vm --zone=z --project=p"));
        assert!(steps(json!({}), tainted, "True")[0].contains("replace-failed:NoSchedule-"));
    }

    #[test]
    fn the_outcome_of_an_earlier_report_is_not_taken_for_this_ones() {
        for (labelled, status, was_running, expected) in [
            (true, "", false, "Pending(\"labelled"),
            (true, "PodsEvicted", false, "Pending(\"labelled"),
            (true, "OperationDONE", false, "Pending(\"labelled"),
            (true, "OperationFAILED", false, "Pending(\"labelled"),
            (true, "OperationRUNNING", false, "Pending(\"running"),
            (true, "OperationDONE", true, "Done"),
            (false, "OperationDone", false, "Done"),
            (false, "", true, "Done"),
            (false, "OperationFAILED", true, "Failed"),
            (false, "Error", false, "Failed"),
            (false, "", false, "Failed"),
        ] {
            let mut node = Node::default();
            node.metadata.labels.insert(STATUS.into(), status.into());
            node.metadata.labels.extend(labelled.then(|| (FAULT.into(), "PERFORMANCE".into())));
            let seen = format!("{:?}", progress(&node, was_running));
            assert!(seen.starts_with(expected), "{labelled} {status} {was_running}: {seen}");
        }
    }
}
