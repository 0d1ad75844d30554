//! AWS Batch: draining keeps new work off an instance, and a failed attempt moves a job.
//!
//! The job is never terminated or submitted again, so it keeps its id and its submission time.

use super::api::Api;
use super::ecs::{self, ContainerInstance, Ecs};
use super::is_instance_id;
use super::job::{Job, STOP_REASON, Task};
use crate::MAX_NAMED_SPARES;
use crate::command::plain_name;
use crate::settings::stored_plan;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, MovePlan, NodeState, Placement, Scheduler, async_trait,
};
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;

/// `[schedulers.aws.batch]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Whether Laggard may drain an instance. AWS warns against changing the clusters of Batch.
    drain: bool,
    /// Whether a move waits until the compute environment has an idle instance or room to grow.
    require_spare: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Settings { drain: false, require_spare: true }
    }
}

pub struct Batch {
    pub api: Api,
    pub ecs: Ecs,
    pub settings: Settings,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    /// Only the main node's failure starts a new attempt, and each attempt has its own task.
    main_task: String,
    /// Absent from the plans of Laggard 0.1.0.
    #[serde(default)]
    spares: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Environment {
    ecs_cluster_arn: String,
    status: String,
    compute_resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resources {
    r#type: String,
    maxv_cpus: u64,
    desiredv_cpus: u64,
}

fn ended(id: &str) -> ActionError {
    ActionError::Refused(format!("job {id} has ended"))
}

fn undrained(instance: &ContainerInstance) -> ActionError {
    let (host, arn) = (&instance.ec2_instance_id, &instance.container_instance_arn);
    ActionError::Manual {
        reason: format!(
            "a retry could land on {host} again, and schedulers.aws.batch.drain is off"
        ),
        step: format!(
            "Run `aws ecs update-container-instances-state --cluster {} --container-instances {arn} \
             --status DRAINING` and test again. Afterwards, set it back to ACTIVE or terminate it.",
            ecs::cluster_of(arn).unwrap_or("CLUSTER")
        ),
    }
}

impl Batch {
    async fn jobs(&self, ids: &[String]) -> Result<Vec<Job>, ActionError> {
        self.api.describe("DescribeJobs", json!({}), "jobs", ids).await
    }

    /// A job that has not ended. The child of an array job is `ID:INDEX`.
    async fn job(&self, id: &str) -> Result<Option<Job>, ActionError> {
        id.splitn(2, ':').try_for_each(|part| plain_name(part).map(drop))?;
        let job = self.jobs(&[id.into()]).await?.pop().filter(|job| !job.has_ended());
        if job.as_ref().is_some_and(|job| !job.has_instances()) {
            return Err(ActionError::Refused(format!("job {id} runs on Fargate or EKS")));
        }
        Ok(job)
    }

    /// The tasks of the present attempt, the main one first, once they all run.
    async fn tasks(&self, job: &Job) -> Result<Option<Vec<Task>>, ActionError> {
        if !job.is_running() {
            return Ok(None);
        }
        let ids = job.node_ids();
        let nodes = self.jobs(&ids).await?;
        let task =
            |id: &String| nodes.iter().find(|node| node.job_id == *id)?.task_in(job).cloned();
        Ok(ids.iter().map(task).collect())
    }

    async fn instances(&self, tasks: &[Task]) -> Result<Vec<ContainerInstance>, ActionError> {
        let arns: Vec<_> = tasks.iter().map(|task| task.container_instance_arn.clone()).collect();
        self.ecs.describe(&arns).await
    }

    /// Those that have EC2 instances in an ECS cluster.
    async fn environments(&self) -> Result<Vec<Environment>, ActionError> {
        let listing =
            self.api.list("DescribeComputeEnvironments", json!({}), "computeEnvironments");
        let mut environments: Vec<Environment> = listing.await?;
        environments.retain(|environment| {
            !environment.ecs_cluster_arn.is_empty()
                && !environment.status.starts_with("DELET")
                && !environment.compute_resources.r#type.starts_with("FARGATE")
        });
        Ok(environments)
    }

    /// `None` once Batch has given the instance up.
    async fn instance(&self, host: &str) -> Result<Option<ContainerInstance>, ActionError> {
        self.instance_in(&self.environments().await?, host).await
    }

    async fn instance_in(
        &self,
        environments: &[Environment],
        host: &str,
    ) -> Result<Option<ContainerInstance>, ActionError> {
        if !is_instance_id(host) {
            return Err(ActionError::Refused(format!(
                "{host:?} is not an instance id: start its agent with --host INSTANCE_ID"
            )));
        }
        for Environment { ecs_cluster_arn, .. } in environments {
            let found = self.ecs.find(ecs_cluster_arn, &format!("ec2InstanceId == {host}")).await?;
            if let Some(instance) = found.into_iter().find(|found| found.ec2_instance_id == host) {
                return Ok(Some(instance));
            }
        }
        Ok(None)
    }

    /// The instances like this one that its environment has idle, and how many more it may add.
    async fn spares(&self, like: &ContainerInstance) -> Result<(Vec<String>, u64), ActionError> {
        let cluster = ecs::cluster_of(&like.container_instance_arn)?;
        let mut idle = self.ecs.find(cluster, "runningTasksCount == 0").await?;
        idle.retain(|instance| instance.is_idle() && instance.vcpus() >= like.vcpus());
        let environments = self.environments().await?;
        let own =
            environments.iter().find(|e| e.ecs_cluster_arn.rsplit('/').next() == Some(cluster));
        let room = |r: &Resources| r.maxv_cpus.saturating_sub(r.desiredv_cpus);
        let more = own.map_or(0, |own| room(&own.compute_resources) / like.vcpus().max(1));
        Ok((idle.into_iter().map(|instance| instance.ec2_instance_id).collect(), more))
    }
}

#[async_trait]
impl Scheduler for Batch {
    fn name(&self) -> &'static str {
        "aws_batch"
    }

    async fn placement(&self, id: &str) -> Result<Placement, ActionError> {
        let Some(job) = self.job(id).await? else { return Ok(Placement::Ended) };
        let Some(tasks) = self.tasks(&job).await? else {
            return Ok(Placement::Waiting(match job.is_running() {
                true => "not all of its nodes run".into(),
                false => format!("{} {:.300}", job.status, job.status_reason).trim().into(),
            }));
        };
        let instances = self.instances(&tasks).await?.into_iter();
        let hosts: BTreeSet<_> = instances.map(|instance| instance.ec2_instance_id).collect();
        Ok(Placement::Running { attempt: Some(job.attempt()), hosts: Vec::from_iter(hosts) })
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let Some(instance) = self.instance(host).await? else { return Ok(Vec::new()) };
        self.ecs.jobs_on(&instance.container_instance_arn).await
    }

    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        let instance = self.instance(host).await?;
        let instance = instance
            .ok_or_else(|| ActionError::Refused(format!("AWS Batch has no instance {host}")))?;
        if !instance.is_active() && !instance.is_marked() {
            return Ok(Cordon::Theirs(format!("the instance is {}", instance.status)));
        }
        if instance.is_active() {
            if !self.settings.drain {
                return Err(undrained(&instance));
            }
            // The mark comes first, so that no drain of Laggard's is ever without it.
            self.ecs.set_mark(&instance.container_instance_arn, Some(case)).await?;
            self.ecs.set_status(&instance.container_instance_arn, "DRAINING").await?;
        }
        Ok(Cordon::Ours)
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        let marked = self.instance(host).await?.filter(ContainerInstance::is_marked);
        let Some(ContainerInstance { container_instance_arn: arn, status, .. }) = marked else {
            return Ok(false);
        };
        let draining = status == "DRAINING";
        if draining {
            self.ecs.set_status(&arn, "ACTIVE").await?;
        }
        self.ecs.set_mark(&arn, None).await?;
        Ok(draining)
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        let id = &key.id;
        let job = self.job(id).await?.ok_or_else(|| ended(id))?;
        if let Some(why) = job.retry_danger() {
            return Err(ActionError::Manual {
                reason: format!("Batch might not retry job {id}: {why}"),
                step: format!(
                    "Drain {} in ECS, and have the job's owner submit it again, which puts it at the \
                     back of the queue. Laggard judges the move.",
                    hosts.join(", ")
                ),
            });
        }
        let tasks = self.tasks(&job).await?.filter(|_| job.attempt() == key.attempt);
        let tasks = tasks.ok_or_else(|| ActionError::Refused(format!("job {id} has restarted")))?;
        let mut leaving = self.instances(&tasks).await?;
        leaving.retain(|instance| hosts.contains(&instance.ec2_instance_id));
        if let Some(instance) = leaving.iter().find(|i| i.is_active() && !self.settings.drain) {
            return Err(undrained(instance));
        }
        let (mut spares, more) = match leaving.first() {
            Some(like) => self.spares(like).await?,
            None => Default::default(),
        };
        let (found, needed) = (more.saturating_add(spares.len() as u64), leaving.len());
        if self.settings.require_spare && found < needed as u64 {
            return Err(ActionError::NoSpare(format!(
                "the compute environment has {found} instances idle or within maxvCpus, and the \
                 job needs {needed}"
            )));
        }
        spares.truncate(MAX_NAMED_SPARES);
        Ok(json!(Plan { main_task: tasks[0].task_arn.clone(), spares }))
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        let JobKey { id, attempt, .. } = &migration.job;
        let spares = stored_plan(migration).map(|plan: Plan| plan.spares).unwrap_or_default();
        let place = match spares.is_empty() {
            true => "No instance is idle, so it waits for Batch to start or free one.",
            false => "Batch chooses its instances, and may change the healthy ones too.",
        };
        MovePlan {
            steps: vec![
                format!("Stop the main task of job {id}, which ends attempt {attempt} on all its nodes."),
                format!("Batch queues the next attempt. {place}"),
            ],
            spares,
            losses: vec![
                "It uses up one of the attempts in its retryStrategy.".into(),
                "The files in its containers are lost.".into(),
                "Its instances are not kept for it, so another job can take them.".into(),
            ],
            needs_consent: Some(
                "Batch counts a job that exits 0 on SIGTERM as succeeded and does not retry it, and \
                 Laggard cannot tell how this one exits"
                    .into(),
            ),
        }
    }

    /// ECS lists an instance until it is deregistered, which ends its drain too. A listing with no
    /// environment at all may be that of the wrong account or region, and proves nothing.
    async fn inspect(&self, host: &str) -> Result<NodeState, ActionError> {
        let environments = self.environments().await?;
        let is_listed = self.instance_in(&environments, host).await?.is_some();
        Ok(NodeState { is_gone: !is_listed && !environments.is_empty(), ..NodeState::default() })
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let (key, plan): (_, Plan) = (&migration.job, stored_plan(migration)?);
        let job = self.job(&key.id).await?.ok_or_else(|| ended(&key.id))?;
        if job.is_running() && job.attempt() == key.attempt {
            self.ecs.stop_task(&plan.main_task, STOP_REASON).await?;
        }
        Ok(())
    }

    /// Batch queues the next attempt by itself, and nothing of the job has been changed.
    async fn restore(&self, _: &Migration) -> Result<(), ActionError> {
        Ok(())
    }
}
