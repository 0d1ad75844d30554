//! Files a report on GKE, by a label on the node.

use super::api::Api;
use super::objects::Node;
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
    async fn node(&self, report: &Report) -> Result<Option<Node>, ActionError> {
        let (name, uid) = name_and_uid(&report.instance);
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

#[async_trait]
impl Provider for Gke {
    fn name(&self) -> &'static str {
        "gke"
    }

    fn consequence(&self) -> &'static str {
        "GKE then drains the node, stops its VM and erases its local SSD, which cannot be withdrawn."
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
        let node = self.node(report).await.map_err(|error| match error {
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
        let node = self.node(report).await?.ok_or_else(|| gone(report))?;
        let arrived = node.metadata.annotation(REQUEST_ID) == Some(&report.request_id);
        Ok(arrived.then(|| progress(&node, false)))
    }

    async fn follow(&self, report: &Report, operation: &str) -> Result<Progress, ActionError> {
        match self.node(report).await? {
            Some(node) => Ok(progress(&node, operation == RUNNING)),
            None if operation == RUNNING => Ok(Progress::Done),
            None => Err(gone(report)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
