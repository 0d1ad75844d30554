//! The ECS clusters under Batch's compute environments: their instances and tasks.

use super::api::Api;
use laggard_cases_core::outside::ActionError;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

/// The attribute that tells Laggard's drain from anyone else's.
const MARK: &str = "laggard.case";
const CPU_UNITS: u64 = 1024;

pub struct Ecs(pub Api);

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerInstance {
    pub container_instance_arn: String,
    pub ec2_instance_id: String,
    pub status: String,
    running_tasks_count: u32,
    pending_tasks_count: u32,
    attributes: Vec<Named>,
    registered_resources: Vec<Named>,
}

/// An attribute, a resource or a variable.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Named {
    name: String,
    value: String,
    integer_value: u64,
}

fn named<'a>(list: &'a [Named], name: &str) -> Option<&'a Named> {
    list.iter().find(|item| item.name == name)
}

impl ContainerInstance {
    pub fn is_marked(&self) -> bool {
        named(&self.attributes, MARK).is_some()
    }

    pub fn is_active(&self) -> bool {
        self.status == "ACTIVE"
    }

    pub fn is_idle(&self) -> bool {
        self.is_active() && self.running_tasks_count == 0 && self.pending_tasks_count == 0
    }

    pub fn vcpus(&self) -> u64 {
        named(&self.registered_resources, "CPU").map_or(0, |cpu| cpu.integer_value / CPU_UNITS)
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Task {
    task_arn: String,
    #[serde(default)]
    overrides: Overrides,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Overrides {
    container_overrides: Vec<Override>,
}

#[derive(Deserialize)]
struct Override {
    #[serde(default)]
    environment: Vec<Named>,
}

/// The cluster in the ARN of a task or a container instance: `arn:...:KIND/CLUSTER/ID`.
pub fn cluster_of(arn: &str) -> Result<&str, ActionError> {
    match arn.split('/').collect::<Vec<_>>()[..] {
        [_, cluster, _] => Ok(cluster),
        _ => Err(ActionError::Refused(format!(
            "{arn:.300} is not a long ARN, which names its cluster"
        ))),
    }
}

impl Ecs {
    /// Describes container instances of one cluster.
    pub async fn describe(&self, arns: &[String]) -> Result<Vec<ContainerInstance>, ActionError> {
        let Some(first) = arns.first() else { return Ok(Vec::new()) };
        let input = json!({"cluster": cluster_of(first)?});
        self.0.describe("DescribeContainerInstances", input, "containerInstances", arns).await
    }

    /// The instances that match an expression in ECS's query language.
    pub async fn find(
        &self,
        cluster: &str,
        filter: &str,
    ) -> Result<Vec<ContainerInstance>, ActionError> {
        let input = json!({"cluster": cluster, "filter": filter});
        self.describe(&self.0.list("ListContainerInstances", input, "containerInstanceArns").await?)
            .await
    }

    pub async fn set_mark(&self, arn: &str, case: Option<i64>) -> Result<(), ActionError> {
        let mut attribute = json!({"name": MARK, "targetId": arn});
        if let Some(case) = case {
            attribute["value"] = case.to_string().into();
        }
        let action = if case.is_some() { "PutAttributes" } else { "DeleteAttributes" };
        let input = json!({"cluster": cluster_of(arn)?, "attributes": [attribute]});
        self.0.call::<IgnoredAny>(action, &input).await.map(drop)
    }

    pub async fn set_status(&self, arn: &str, status: &str) -> Result<(), ActionError> {
        let input =
            json!({"cluster": cluster_of(arn)?, "containerInstances": [arn], "status": status});
        let reply: Value = self.0.call("UpdateContainerInstancesState", &input).await?;
        // A failure comes in a successful reply.
        match reply["failures"].get(0) {
            Some(failure) => Err(ActionError::Refused(format!(
                "ECS did not make the instance {status}: {:.300}",
                failure["reason"].as_str().unwrap_or("it gave no reason")
            ))),
            None => Ok(()),
        }
    }

    /// The Batch job of each task on an instance, or else the task's own ARN.
    pub async fn jobs_on(&self, arn: &str) -> Result<Vec<String>, ActionError> {
        let cluster = cluster_of(arn)?;
        let input = json!({"cluster": cluster, "containerInstance": arn});
        let arns = self.0.list("ListTasks", input, "taskArns").await?;
        let tasks = self.0.describe("DescribeTasks", json!({"cluster": cluster}), "tasks", &arns);
        let job = |task: Task| {
            let mut containers = task.overrides.container_overrides.iter();
            let id = containers.find_map(|c| named(&c.environment, "AWS_BATCH_JOB_ID"));
            id.and_then(|id| id.value.split('#').next()).unwrap_or(&task.task_arn).to_owned()
        };
        Ok(tasks.await?.into_iter().map(job).collect())
    }

    pub async fn stop_task(&self, arn: &str, reason: &str) -> Result<(), ActionError> {
        let input = json!({"cluster": cluster_of(arn)?, "task": arn, "reason": reason});
        self.0.call::<IgnoredAny>("StopTask", &input).await.map(drop)
    }
}
