//! Slurm, through `squeue`, `sinfo` and `scontrol`, and for probes `sbatch` and `scancel`.

pub mod hostlist;
mod job;
mod node;
mod partition;
mod plan;
mod planning;
mod power;
mod probe;
mod requeue;
mod reservation;
mod tools;

use crate::case_tables::SlurmConfig;
use crate::command::plain_name;
use crate::settings::stored_plan;
use crate::{ConfigError, Integration, Outside};
use job::Job;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, MovePlan, NodeState, Placement, ProbeJob, Scheduler,
    async_trait,
};
use laggard_detect::result::JobKey;
use node::Node;
use plan::Plan;
use requeue::Move;
use serde_json::{Value, json};
use std::time::Duration;
use tools::Tools;

struct Slurm(Tools);

impl Integration for SlurmConfig {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let bin_dir = self.bin_dir.clone().unwrap_or_default();
        let timeout = Duration::from_secs_f64(self.timeout_s);
        outside.schedule_with(Slurm(Tools { bin_dir, timeout }))
    }
}

/// A node's `NodeAddr`, if the `scontrol` on the `PATH` gives it soon.
pub async fn node_address(host: &str) -> Option<String> {
    let tools = Tools { bin_dir: Default::default(), timeout: Duration::from_secs(5) };
    Some(Node::read(&tools, host).await.ok()??.address()?.into())
}

#[async_trait]
impl Scheduler for Slurm {
    fn name(&self) -> &'static str {
        "slurm"
    }

    async fn placement(&self, job: &str) -> Result<Placement, ActionError> {
        Ok(Job::placement(Job::read(&self.0, job).await?))
    }

    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let states = "--states=RUNNING,SUSPENDED,CONFIGURING,STOPPED";
        job::list(&self.0, &[states, "--nodelist", plain_name(host)?]).await
    }

    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        node::drain(&self.0, host, case).await
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        node::resume(&self.0, host).await
    }

    async fn plan(&self, job: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        Ok(json!(planning::plan(&self.0, &job.id, hosts, None).await?))
    }

    async fn plan_again(&self, migration: &Migration) -> Result<Value, ActionError> {
        let earlier = stored_plan(migration).ok();
        Ok(json!(planning::plan(&self.0, &migration.job.id, &migration.hosts, earlier).await?))
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        stored_plan(migration).map(|plan: Plan| plan.describe(migration)).unwrap_or_default()
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        Move::new(&self.0, migration)?.migrate().await
    }

    async fn restore(&self, migration: &Migration) -> Result<(), ActionError> {
        Move::new(&self.0, migration)?.restore().await
    }

    async fn unpin(&self, migration: &Migration) -> Result<bool, ActionError> {
        Move::new(&self.0, migration)?.unpin().await
    }

    async fn inspect(&self, host: &str) -> Result<NodeState, ActionError> {
        let node = Node::read(&self.0, host).await?;
        let remaining_steps = node.as_ref().map(Node::remaining_steps).unwrap_or_default();
        Ok(NodeState { is_gone: node.is_none(), remaining_steps })
    }

    async fn instance_name(&self, host: &str) -> Result<Option<String>, ActionError> {
        let Some(node) = Node::read(&self.0, host).await? else { return Ok(None) };
        node.instance_name(&self.0).await
    }

    fn runs_probes(&self) -> bool {
        true
    }

    async fn start_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        probe::start(&self.0, probe).await
    }

    async fn watch_probe(&self, probe: &ProbeJob) -> Result<Placement, ActionError> {
        probe::watch(&self.0, probe).await
    }

    async fn end_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        probe::end(&self.0, probe).await
    }
}
