//! A job under Kueue, which would at once undo a change to the job's own `suspend`.
//!
//! The job's Workload is deactivated instead. Kueue then suspends the job, and admits it afresh
//! once it is active again. So topology-aware scheduling chooses all nodes anew, and heeds their
//! taints: unlike an eviction, this needs no support for replacing a single node.

use super::api::Api;
use super::objects::{HOSTNAME_LABEL, Metadata, Pod, items, text};
use super::spares::Leaver;
use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use serde_json::Value;

const VERSIONS: [&str; 2] = ["v1beta2", "v1beta1"];
const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

/// A Workload that holds quota.
pub struct Admission {
    pub path: String,
    pub workload: Value,
    pub cluster_queue: String,
    /// How many other Workloads wait in the ClusterQueue.
    pub waiting: u64,
}

/// Whether Kueue seems to have a say over a job for which no Workload was found.
pub fn is_queued(job: &Metadata, pods: &[Pod]) -> bool {
    let is_managed = |pod: &Pod| pod.metadata.label("kueue.x-k8s.io/managed") == Some("true");
    job.label(QUEUE_LABEL).is_some() || pods.iter().any(is_managed)
}

impl Admission {
    /// A cluster may queue jobs that name no queue, so every job is looked for.
    pub async fn find(api: &Api, job: &Metadata) -> Result<Option<Self>, ActionError> {
        let selector = format!("kueue.x-k8s.io/job-uid={}", job.uid);
        for version in VERSIONS {
            let group = format!("/apis/kueue.x-k8s.io/{version}");
            let all = format!("{group}/namespaces/{}/workloads", job.namespace);
            let found: Vec<Value> = api.list(&all, &[("labelSelector", &selector)]).await?;
            let Some(workload) = found.into_iter().find(holds_quota) else { continue };
            let path = format!("{all}/{}", plain_name(text(&workload["metadata"]["name"]))?);
            let name = plain_name(text(&workload["status"]["admission"]["clusterQueue"]))?;
            let queue: Option<Value> = api.get(&format!("{group}/clusterqueues/{name}")).await?;
            let waiting = queue.and_then(|it| it["status"]["pendingWorkloads"].as_u64());
            let (cluster_queue, waiting) = (name.into(), waiting.unwrap_or(0));
            return Ok(Some(Admission { path, workload, cluster_queue, waiting }));
        }
        Ok(None)
    }

    /// Why the job might never be admitted again.
    pub fn danger(&self) -> Option<&'static str> {
        if items(&self.workload["status"]["admissionChecks"]).next().is_some() {
            return Some("it would lose its admission checks, and any nodes provisioned by them");
        }
        let origin = &self.workload["metadata"]["labels"]["kueue.x-k8s.io/multikueue-origin"];
        origin.is_string().then_some("MultiKueue manages it from another cluster")
    }

    /// The node labels that topology-aware scheduling has written into the pods' node selectors.
    fn levels(&self) -> impl Iterator<Item = &str> {
        items(&self.workload["status"]["admission"]["podSetAssignments"])
            .flat_map(|set| items(&set["topologyAssignment"]["levels"]))
            .map(text)
    }

    pub fn chooses_nodes(&self) -> bool {
        self.levels().next().is_some()
    }

    /// Frees a pod from the place that Kueue gave it, but not from the domain that it requires.
    pub fn loosen(&self, leaver: &mut Leaver) {
        let Pod { metadata, spec, .. } = &mut leaver.pod;
        spec.node_selector.retain(|key, _| self.levels().all(|level| level != key));
        let wish = |name: &str| metadata.annotation(&format!("kueue.x-k8s.io/podset-{name}"));
        let layers = wish("slice-required-topology-constraints").unwrap_or_default();
        let layers: Value = serde_json::from_str(layers).unwrap_or_default();
        let required = (["required-topology", "slice-required-topology"].into_iter())
            .filter_map(wish)
            .chain(items(&layers).map(|layer| text(&layer["topology"])));
        leaver.domains.extend(required.filter(|key| *key != HOSTNAME_LABEL).map(String::from));
    }
}

fn holds_quota(workload: &Value) -> bool {
    let status = &workload["status"];
    let finished = |it: &Value| it["type"] == "Finished" && it["status"] == "True";
    status["admission"].is_object() && !items(&status["conditions"]).any(finished)
}
