//! Runs a probe as one pod on each node, made from the operator's PodTemplate.
//!
//! The suspect keeps its taint throughout, and only the probe's pod tolerates it.

use super::api::Api;
use super::nodes::{STATUS_TAINT, TAINT};
use super::objects::{Node, Pod, UNFINISHED, items};
use super::spares::admits;
use crate::PROBE_PEERS;
use crate::command::plain_name;
use laggard_cases_core::outside::{ActionError, Placement, ProbeJob};
use serde::Deserialize;
use serde_json::{Value, json};

/// Of the PodTemplate, and of the headless Service that gives the pods their addresses.
const NAME: &str = "laggard-probe";
const RUN_LABEL: &str = "laggard/probe";

pub struct Prober<'a> {
    pub api: &'a Api,
    pub namespace: &'a str,
    pub probe: &'a ProbeJob,
}

impl Prober<'_> {
    fn path(&self, kind: &str) -> String {
        format!("/api/v1/namespaces/{}/{kind}", self.namespace)
    }

    /// The suspect's has the number 0.
    fn pod_name(&self, number: usize) -> Result<String, ActionError> {
        Ok(format!("{}-{number}", plain_name(&self.probe.run)?))
    }

    async fn pods(&self) -> Result<Vec<Pod>, ActionError> {
        let selector = format!("{RUN_LABEL}={}", plain_name(&self.probe.run)?);
        self.api.list(&self.path("pods"), &[("labelSelector", &selector)]).await
    }

    /// The suspect's pod is made last, so with it all are there.
    pub async fn start(&self) -> Result<(), ActionError> {
        let (pods, last) = (self.pods().await?, self.pod_name(0)?);
        if pods.iter().any(|pod| pod.metadata.name == last) {
            return Ok(());
        }
        if !pods.is_empty() {
            self.end().await?;
            return Err(ActionError::Busy("the pods of an earlier try are stopping".into()));
        }
        let stored: Option<Value> =
            self.api.get(&self.path(&format!("podtemplates/{NAME}"))).await?;
        let template = stored.map(|it| it["template"].clone()).ok_or_else(|| {
            ActionError::Refused(format!("namespace {} has no PodTemplate {NAME}", self.namespace))
        })?;
        let hosts = [vec![self.probe.host.clone()], self.peers(&template).await?].concat();
        for number in (0..hosts.len()).rev() {
            self.api
                .create(&self.path("pods"), &self.pod(template.clone(), &hosts, number)?)
                .await?;
        }
        Ok(())
    }

    /// Idle nodes with the suspect's machine type and devices.
    async fn peers(&self, template: &Value) -> Result<Vec<String>, ActionError> {
        let host = &self.probe.host;
        let pod = Pod::deserialize(template).map_err(|error| {
            ActionError::Refused(format!("PodTemplate {NAME} cannot be read: {error}"))
        })?;
        let nodes: Vec<Node> = self.api.list("/api/v1/nodes", &[]).await?;
        let suspect = nodes.iter().find(|node| node.metadata.name == *host);
        let suspect = suspect
            .ok_or_else(|| ActionError::Refused(format!("Kubernetes has no node {host}")))?;
        let mut work: Vec<Pod> =
            self.api.list("/api/v1/pods", &[("fieldSelector", UNFINISHED)]).await?;
        work.retain(|pod| {
            !pod.is_part_of_node() && (pod.holds_devices() || pod.metadata.job().is_some())
        });
        let devices = |node: &Node| {
            let mut resources = node.status.allocatable.clone();
            resources.retain(|name, _| name.contains('/'));
            resources
        };
        let is_peer = |node: &&Node| {
            let name = &node.metadata.name;
            (name != host && !self.probe.unfit_peers.contains(name))
                && (node.machine_type(), devices(node))
                    == (suspect.machine_type(), devices(suspect))
                && admits(node, &pod)
                && work.iter().all(|pod| pod.spec.node_name != *name)
        };
        let peers = Vec::from_iter(
            nodes.iter().filter(is_peer).take(PROBE_PEERS).map(|it| it.metadata.name.clone()),
        );
        let lack = || ActionError::NoSpare(format!("no healthy node like {host} is idle"));
        (!peers.is_empty()).then_some(peers).ok_or_else(lack)
    }

    fn pod(&self, mut pod: Value, hosts: &[String], number: usize) -> Result<Value, ActionError> {
        let (name, host) = (self.pod_name(number)?, plain_name(&hosts[number])?);
        let address = |(number, host)| Ok(format!("{host}={}.{NAME}", self.pod_name(number)?));
        let addresses =
            hosts.iter().enumerate().map(address).collect::<Result<Vec<_>, ActionError>>()?;
        let own = [format!("--host={host}"), format!("--hosts={}", addresses.join(","))];
        // A node may have the image to pull first.
        let patience = format!("--join-timeout={}", (self.probe.timeout_s / 4.0).ceil());
        let command = Vec::from_iter(self.probe.command.iter().chain(&own).chain([&patience]));
        let here =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [host]}]});
        let cordons = [TAINT, STATUS_TAINT].map(|key| json!({"key": key, "operator": "Exists"}));
        let tolerations =
            items(&pod["spec"]["tolerations"]).chain(cordons.iter().filter(|_| number == 0));
        let tolerations = json!(Vec::from_iter(tolerations));
        pod["metadata"]["name"] = json!(name);
        pod["metadata"]["labels"][RUN_LABEL] = json!(self.probe.run);
        let spec = &mut pod["spec"];
        let no_container = || ActionError::Refused(format!("PodTemplate {NAME} has no container"));
        let container = spec.pointer_mut("/containers/0").ok_or_else(no_container)?;
        (container["command"], container["args"]) = (json!(command), json!([]));
        (spec["hostname"], spec["subdomain"]) = (json!(name), json!(NAME));
        (spec["restartPolicy"], spec["tolerations"]) = (json!("Never"), tolerations);
        spec["activeDeadlineSeconds"] = json!(self.probe.timeout_s.ceil() as u64);
        spec["affinity"]["nodeAffinity"] = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}});
        Ok(pod)
    }

    /// As the suspect's pod is, since only that sends the result that counts.
    pub async fn watch(&self) -> Result<Placement, ActionError> {
        let name = self.pod_name(0)?;
        Ok(
            match self.pods().await?.iter().find(|pod| pod.metadata.name == name && pod.is_active())
            {
                Some(pod) if pod.status.phase == "Running" => {
                    Placement::Running { attempt: None, hosts: vec![pod.spec.node_name.clone()] }
                }
                Some(pod) => Placement::Waiting(pod.why_waiting()),
                None => Placement::Ended,
            },
        )
    }

    pub async fn end(&self) -> Result<(), ActionError> {
        for pod in self.pods().await? {
            self.api
                .delete(&self.path(&format!("pods/{}", plain_name(&pod.metadata.name)?)))
                .await?;
        }
        Ok(())
    }
}
