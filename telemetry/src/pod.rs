//! Which job a Kubernetes pod belongs to.
//!
//! Agents name jobs by this, and the analyzer finds their pods again by it, so the two agree. It is
//! public only so that they can share it.

use serde::Deserialize;
use std::collections::BTreeMap;
use std::fmt;

const JOB_LABEL: &str = "batch.kubernetes.io/job-name";
const JOBSET_LABEL: &str = "jobset.sigs.k8s.io/jobset-name";
const JOBSET_RESTARTS_LABEL: &str = "jobset.sigs.k8s.io/restart-attempt";
const KUBEFLOW_LABEL: &str = "training.kubeflow.org/job-name";
const KUBEFLOW_OPERATOR_LABEL: &str = "training.kubeflow.org/operator-name";
const VOLCANO_LABEL: &str = "volcano.sh/job-name";
const RAY_LABEL: &str = "ray.io/cluster";
const LWS_LABEL: &str = "leaderworkerset.sigs.k8s.io/name";
const LWS_GROUP_LABEL: &str = "leaderworkerset.sigs.k8s.io/group-index";

/// Every label by which a pod's job is known.
pub const LABELS: [&str; 9] = [
    JOB_LABEL,
    JOBSET_LABEL,
    JOBSET_RESTARTS_LABEL,
    KUBEFLOW_LABEL,
    KUBEFLOW_OPERATOR_LABEL,
    VOLCANO_LABEL,
    RAY_LABEL,
    LWS_LABEL,
    LWS_GROUP_LABEL,
];

/// The kinds that Kubeflow's training operator and MPI operator run.
pub const KUBEFLOW_KINDS: [&str; 6] =
    ["pytorchjob", "tfjob", "jaxjob", "xgboostjob", "paddlejob", "mpijob"];

/// The `metadata` of a Kubernetes object.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    /// When an object that is being deleted is due to be gone, its grace period included.
    pub deletion_timestamp: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub owner_references: Vec<Owner>,
}

/// An entry of `ownerReferences`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[non_exhaustive]
pub struct Owner {
    pub api_version: String,
    pub kind: String,
    pub name: String,
    pub controller: bool,
}

/// A job, whose id is written `NAMESPACE/KIND/NAME`.
#[derive(Clone, Debug, PartialEq)]
pub struct JobId {
    pub namespace: String,
    /// In lower case.
    pub kind: String,
    pub name: String,
}

impl Metadata {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// The job of a pod. The outermost owner counts: a JobSet's pods, and an MPIJob's launcher,
    /// belong to plain Jobs too. Replicas of a Deployment and the like do not wait for each other,
    /// so they form no job, and each group of a LeaderWorkerSet is a job of its own.
    pub fn job(&self) -> Option<JobId> {
        let id = |kind: &str, name: &str| {
            let namespace = self.namespace.clone();
            Some(JobId { namespace, kind: kind.to_lowercase(), name: name.into() })
        };
        let owner = self.owner_references.iter().find(|owner| owner.kind.ends_with("Job"));
        if let Some(name) = self.label(JOBSET_LABEL) {
            return id("jobset", name);
        }
        if let Some(name) = self.label(KUBEFLOW_LABEL) {
            return match (owner, self.label(KUBEFLOW_OPERATOR_LABEL)) {
                (Some(owner), _) if owner.kind != "Job" => id(&owner.kind, name),
                (_, Some("mpi-operator")) => id("mpijob", name),
                (_, operator) => id(operator?.trim_end_matches("-controller"), name),
            };
        }
        if let Some(owner) = owner {
            let group = owner.api_version.split_once('/').map(|(group, _)| group);
            return match (&*owner.kind, group) {
                // Volcano's own short name for its kind `Job`.
                ("Job", Some("batch.volcano.sh")) => id("vcjob", &owner.name),
                ("Job", Some(group)) if group != "batch" => {
                    id(&format!("job.{group}"), &owner.name)
                }
                (kind, _) => id(kind, &owner.name),
            };
        }
        if let Some((name, group)) = self.label(LWS_LABEL).zip(self.label(LWS_GROUP_LABEL)) {
            return id("leaderworkerset", &format!("{name}-{group}"));
        }
        let labelled = [("raycluster", RAY_LABEL), ("vcjob", VOLCANO_LABEL), ("job", JOB_LABEL)];
        labelled.into_iter().find_map(|(kind, label)| id(kind, self.label(label)?))
    }

    /// How often a pod's JobSet had been restarted as a whole. No other kind counts attempts, and
    /// a JobSet's other counts can differ between ranks that run together.
    pub fn attempt(&self) -> u32 {
        self.label(JOBSET_RESTARTS_LABEL).and_then(|count| count.parse().ok()).unwrap_or(0)
    }
}

impl JobId {
    /// The name of the job's object, which a group of a LeaderWorkerSet shares with the others.
    pub fn object_name(&self) -> &str {
        match self.name.rsplit_once('-') {
            Some((set, _)) if self.kind == "leaderworkerset" => set,
            _ => &self.name,
        }
    }

    /// A label selector that takes in all the job's pods, and perhaps others. It is empty for a
    /// kind whose labels are not known. Names are not escaped.
    pub fn selector(&self) -> String {
        let label = match &*self.kind {
            "job" => JOB_LABEL,
            "jobset" => JOBSET_LABEL,
            "vcjob" => VOLCANO_LABEL,
            "raycluster" => RAY_LABEL,
            "leaderworkerset" => LWS_LABEL,
            kind if KUBEFLOW_KINDS.contains(&kind) => KUBEFLOW_LABEL,
            _ => return String::new(),
        };
        format!("{label}={}", self.object_name())
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}/{}", self.namespace, self.kind, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn pod(labels: Value, api_version: &str, kind: &str) -> Metadata {
        let owners = json!([{"apiVersion": api_version, "kind": kind, "name": "a"}]);
        let metadata = json!({"namespace": "ml", "labels": labels, "ownerReferences": owners});
        serde_json::from_value(metadata).unwrap()
    }

    #[test]
    fn a_pod_belongs_to_its_outermost_workload_whose_selector_finds_it_again() {
        let mpi = json!({KUBEFLOW_LABEL: "b", KUBEFLOW_OPERATOR_LABEL: "mpi-operator"});
        let group = json!({LWS_LABEL: "big-model", LWS_GROUP_LABEL: "2"});
        for (labels, api_version, kind, expected) in [
            (json!({JOB_LABEL: "a"}), "batch/v1", "Job", "ml/job/a"),
            (json!({JOB_LABEL: "a", JOBSET_LABEL: "b"}), "batch/v1", "Job", "ml/jobset/b"),
            (json!({KUBEFLOW_LABEL: "a"}), "kubeflow.org/v1", "PyTorchJob", "ml/pytorchjob/a"),
            (mpi, "batch/v1", "Job", "ml/mpijob/b"),
            (json!({VOLCANO_LABEL: "a"}), "batch.volcano.sh/v1alpha1", "Job", "ml/vcjob/a"),
            (json!({RAY_LABEL: "a"}), "ray.io/v1", "RayCluster", "ml/raycluster/a"),
            (group, "apps/v1", "StatefulSet", "ml/leaderworkerset/big-model-2"),
        ] {
            let pod = pod(labels, api_version, kind);
            let job = pod.job().unwrap();
            assert_eq!(job.to_string(), expected);
            let selector = job.selector();
            let (label, value) = selector.split_once('=').unwrap();
            assert_eq!(pod.label(label), Some(value), "{expected}");
        }
    }

    #[test]
    fn a_job_of_another_api_group_is_not_taken_for_a_plain_job() {
        let job = pod(json!({}), "example.com/v1", "Job").job().unwrap();
        assert_eq!((&*job.to_string(), &*job.selector()), ("ml/job.example.com/a", ""));
    }

    #[test]
    fn replicas_that_do_not_wait_for_each_other_form_no_job() {
        for kind in ["ReplicaSet", "StatefulSet", "DaemonSet"] {
            assert_eq!(pod(json!({}), "apps/v1", kind).job(), None);
        }
    }
}
