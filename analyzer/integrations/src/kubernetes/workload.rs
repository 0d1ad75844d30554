//! The kinds of job, and where the API keeps their objects and pods.

use super::api::Api;
use super::objects::{Metadata, Pod, items, text};
use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use laggard_telemetry::pod::{JobId, KUBEFLOW_KINDS};
use serde::Deserialize;
use serde_json::Value;

/// The controller that runs a job, which decides what suspending it does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Controller {
    Job,
    JobSet,
    /// Kubeflow Trainer 2, whose TrainJob owns a JobSet.
    Trainer,
    /// Kubeflow Trainer 1.
    TrainingOperator,
    MpiOperator,
    Volcano,
    KubeRay,
    LeaderWorkerSet,
}

/// A job's object.
#[derive(Clone, Debug)]
pub struct Workload {
    pub controller: Controller,
    pub path: String,
    pub metadata: Metadata,
    pub object: Value,
}

pub fn parse_id(id: &str) -> Result<JobId, ActionError> {
    match id.split('/').map(plain_name).collect::<Result<Vec<_>, _>>().as_deref() {
        Ok(&[namespace, kind, name]) => {
            Ok(JobId { namespace: namespace.into(), kind: kind.into(), name: name.into() })
        }
        _ => Err(ActionError::Refused(format!(
            "job {id:?} is not NAMESPACE/KIND/NAME: start its agents with --kubernetes"
        ))),
    }
}

/// The API groups that may serve a kind, each with its controller.
fn groups(kind: &str) -> &'static [(&'static str, Controller)] {
    use Controller::*;
    match kind {
        "job" => &[("batch/v1", Job)],
        "jobset" => &[("jobset.x-k8s.io/v1alpha2", JobSet)],
        "trainjob" => &[("trainer.kubeflow.org/v1alpha1", Trainer)],
        "mpijob" => &[("kubeflow.org/v2beta1", MpiOperator), ("kubeflow.org/v1", TrainingOperator)],
        "vcjob" => &[("batch.volcano.sh/v1alpha1", Volcano)],
        "raycluster" => &[("ray.io/v1", KubeRay)],
        "leaderworkerset" => &[("leaderworkerset.x-k8s.io/v1", LeaderWorkerSet)],
        _ if KUBEFLOW_KINDS.contains(&kind) => &[("kubeflow.org/v1", TrainingOperator)],
        _ => &[],
    }
}

pub fn is_known(job: &JobId) -> bool {
    !groups(&job.kind).is_empty()
}

/// A job's pods, in any phase.
pub async fn pods(api: &Api, job: &JobId) -> Result<Vec<Pod>, ActionError> {
    let path = format!("/api/v1/namespaces/{}/pods", job.namespace);
    let mut pods: Vec<Pod> = api.list(&path, &[("labelSelector", &job.selector())]).await?;
    pods.retain(|pod| pod.metadata.job().as_ref() == Some(job));
    Ok(pods)
}

/// Those that run or are yet to, and have not been told to stop.
pub async fn active_pods(api: &Api, job: &JobId) -> Result<Vec<Pod>, ActionError> {
    Ok(pods(api, job).await?.into_iter().filter(Pod::is_active).collect())
}

impl Workload {
    /// A job's object, if its kind is known and it has not ended.
    pub async fn find(api: &Api, job: &JobId) -> Result<Option<Self>, ActionError> {
        let kind = if job.kind == "vcjob" { "job" } else { &job.kind };
        let (namespace, name) = (&job.namespace, job.object_name());
        for &(group, controller) in groups(&job.kind) {
            let path = format!("/apis/{group}/namespaces/{namespace}/{kind}s/{name}");
            if let Some(object) = api.get::<Value>(&path).await? {
                let metadata = Metadata::deserialize(&object["metadata"]).unwrap_or_default();
                let workload = Workload { controller, path, metadata, object };
                return Ok(Some(workload).filter(|it| !it.has_ended()));
            }
        }
        Ok(None)
    }

    /// The object that decides whether this one is suspended: a JobSet's TrainJob, else itself.
    pub async fn outermost(&self, api: &Api) -> Result<Option<Self>, ActionError> {
        let mut owners = self.metadata.owner_references.iter();
        let Some(owner) = owners.find(|owner| owner.kind == "TrainJob") else {
            return Ok(Some(self.clone()));
        };
        let id = format!("{}/trainjob/{}", self.metadata.namespace, owner.name);
        Self::find(api, &parse_id(&id)?).await
    }

    fn has_ended(&self) -> bool {
        let ends = ["Complete", "Completed", "Succeeded", "Failed", "Terminated"];
        let status = &self.object["status"];
        // Volcano has a phase where the others have conditions.
        ends.contains(&text(&status["state"]["phase"]))
            || items(&status["conditions"])
                .any(|it| it["status"] == "True" && ends.contains(&text(&it["type"])))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_cannot_reach_another_path_or_widen_a_selector() {
        assert_eq!(parse_id("ml/job/a.b").unwrap().selector(), "batch.kubernetes.io/job-name=a.b");
        for id in ["4711", "ml/job", "ml/job/a/b", "ml/job/..", "ml/job/a,b=c", "ml//a", "a/b/c?d"]
        {
            assert!(parse_id(id).is_err(), "{id}");
        }
    }
}
