//! Kubernetes: a taint keeps new work off a node, and a job moves by being suspended and resumed.
//!
//! Nothing is evicted. An evicted pod counts as failed, its peers fail with it, and few training
//! jobs are allowed that many failures.

mod api;
mod by_hand;
mod gke;
mod kueue;
mod nodes;
mod objects;
mod plan;
mod planner;
pub mod pod_tokens;
mod probe;
mod selectors;
mod spares;
mod survival;
mod suspension;
#[cfg(test)]
mod tests;
mod workload;

use crate::command::plain_name;
use crate::settings::{DEFAULT_TIMEOUT_S, invalid, stored_plan};
use crate::{ConfigError, Integration, Outside};
use api::Api;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, MovePlan, NodeState, Placement, ProbeJob, Scheduler,
    async_trait,
};
use laggard_detect::result::JobKey;
use nodes::MoveMarks;
use objects::{Node, Pod, UNFINISHED};
use plan::{Method, StoredPlan};
use planner::Planner;
use probe::Prober;
use serde::Deserialize;
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::PathBuf;
use suspension::{Mover, PATIENCE, Patience};
use workload::{Workload, parse_id};

/// The most names that a sentence lists.
const MAX_LISTED: usize = 8;

/// `[schedulers.kubernetes]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    url: String,
    /// The folder with the service account's `token` and `ca.crt`.
    credentials_dir: PathBuf,
    /// Whether a move waits for a free node. An autoscaler adds one only for a pod that waits.
    require_spare: bool,
    /// Whether the cordon's taint has a key that Cluster Autoscaler does not copy.
    status_taint: bool,
    /// Where probes' pods are made. Without it, a person runs probes.
    probe_namespace: Option<String>,
    timeout_s: f64,
    gke: Option<gke::Settings>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            url: "https://kubernetes.default.svc".into(),
            credentials_dir: "/var/run/secrets/kubernetes.io/serviceaccount".into(),
            require_spare: true,
            status_taint: false,
            probe_namespace: None,
            timeout_s: DEFAULT_TIMEOUT_S,
            gke: None,
        }
    }
}

impl Integration for Settings {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let scheduler = Kubernetes::new(self)?;
        if let Some(settings) = self.gke.clone() {
            outside.report_to(gke::Gke { api: scheduler.api.clone(), settings })?;
        }
        outside.schedule_with(scheduler)
    }
}

struct Kubernetes {
    api: Api,
    require_spare: bool,
    /// The key of the cordon's taint.
    taint: &'static str,
    reports_to_gke: bool,
    probe_namespace: Option<String>,
    patience: Patience,
}

fn hosts_of(pods: &[Pod]) -> BTreeSet<String> {
    pods.iter().map(|pod| pod.spec.node_name.clone()).filter(|name| !name.is_empty()).collect()
}

/// The first few names, and a count of the rest.
fn listed(names: impl IntoIterator<Item: AsRef<str>>) -> String {
    let mut names = names.into_iter();
    let first = names.by_ref().take(MAX_LISTED).map(|name| format!("{:.253}", name.as_ref()));
    let first = first.collect::<Vec<_>>().join(", ");
    match names.count() {
        0 => first,
        more => format!("{first} and {more} more"),
    }
}

impl Kubernetes {
    fn new(settings: &Settings) -> Result<Self, ConfigError> {
        let namespace = settings.probe_namespace.as_deref().map(plain_name).transpose();
        let namespace = namespace.map_err(|error| invalid("kubernetes.probe_namespace", error))?;
        Ok(Kubernetes {
            probe_namespace: namespace.map(Into::into),
            api: Api::new(settings)?,
            require_spare: settings.require_spare,
            taint: if settings.status_taint { nodes::STATUS_TAINT } else { nodes::TAINT },
            reports_to_gke: settings.gke.is_some(),
            patience: PATIENCE,
        })
    }

    fn prober<'a>(&'a self, probe: &'a ProbeJob) -> Result<Prober<'a>, ActionError> {
        let unset =
            || ActionError::Refused("schedulers.kubernetes.probe_namespace is not set".into());
        Ok(Prober {
            api: &self.api,
            namespace: self.probe_namespace.as_ref().ok_or_else(unset)?,
            probe,
        })
    }

    async fn node(&self, host: &str) -> Result<Option<Node>, ActionError> {
        self.api.get(&Node::path(host)?).await
    }
}

#[async_trait]
impl Scheduler for Kubernetes {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    async fn placement(&self, job: &str) -> Result<Placement, ActionError> {
        let job = parse_id(job)?;
        let mut pods = workload::active_pods(&self.api, &job).await?;
        let alive = nodes::alive(&self.api, &hosts_of(&pods)).await?;
        pods.retain(|pod| pod.spec.node_name.is_empty() || alive.contains(&pod.spec.node_name));
        if let Some(pod) = pods.iter().find(|pod| pod.status.phase != "Running") {
            return Ok(Placement::Waiting(pod.why_waiting()));
        }
        let Some(attempt) = pods.iter().map(|pod| pod.metadata.attempt()).max() else {
            let waiting = |_| Placement::Waiting("it has no pods".into());
            return Ok(Workload::find(&self.api, &job).await?.map_or(Placement::Ended, waiting));
        };
        pods.retain(|pod| pod.metadata.attempt() == attempt);
        Ok(Placement::Running { attempt: Some(attempt), hosts: Vec::from_iter(hosts_of(&pods)) })
    }

    /// A pod of no job counts if it holds a device, as a model server does.
    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let fields = format!("spec.nodeName={},{UNFINISHED}", plain_name(host)?);
        let pods: Vec<Pod> = self.api.list("/api/v1/pods", &[("fieldSelector", &fields)]).await?;
        let jobs = pods.iter().filter(|pod| !pod.is_part_of_node()).filter_map(|pod| {
            let alone = || format!("{}/pod/{}", pod.metadata.namespace, pod.metadata.name);
            let job = pod.metadata.job().map(|job| job.to_string());
            job.or_else(|| pod.holds_devices().then(alone))
        });
        Ok(Vec::from_iter(jobs.collect::<BTreeSet<_>>()))
    }

    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        nodes::cordon(&self.api, host, self.taint, case).await
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        nodes::uncordon(&self.api, host).await
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        Ok(json!(Planner::plan(self, &parse_id(&key.id)?, hosts).await?))
    }

    fn describe(&self, migration: &Migration) -> MovePlan {
        match stored_plan(migration) {
            Ok(StoredPlan::Current(plan)) => plan.describe(),
            _ => MovePlan::default(),
        }
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let job = &parse_id(&migration.job.id)?;
        let plan = match stored_plan(migration)? {
            StoredPlan::Current(plan) => plan,
            // An eviction that is yet to be made was judged by rules that could end the job.
            StoredPlan::Eviction { pods: planned } => {
                let pods = workload::active_pods(&self.api, job).await?;
                if pods.iter().any(|pod| planned.contains(&pod.metadata.uid)) {
                    let why = "an earlier release planned this move as an eviction: test again";
                    return Err(ActionError::Refused(why.into()));
                }
                return Ok(());
            }
        };
        match &plan.method {
            Method::Suspend(suspension) => {
                let mover =
                    Mover { api: &self.api, patience: self.patience, job, plan: suspension };
                mover.migrate(&migration.hosts, &plan.spares).await
            }
            Method::ByHand(step) => Err(ActionError::Manual {
                reason: format!("Laggard cannot tell whether job {job} would outlive a restart"),
                step: format!("{step} Laggard judges the move."),
            }),
        }
    }

    async fn restore(&self, migration: &Migration) -> Result<(), ActionError> {
        // No other plan leaves anything behind.
        if let Ok(StoredPlan::Current(plan)) = stored_plan(migration)
            && let Method::Suspend(plan) = &plan.method
        {
            let job = &parse_id(&migration.job.id)?;
            Mover { api: &self.api, patience: self.patience, job, plan }.restore().await?;
            self.unpin(migration).await?;
        }
        Ok(())
    }

    async fn unpin(&self, migration: &Migration) -> Result<bool, ActionError> {
        MoveMarks::new(&self.api, &migration.job.id).remove_all().await.map(|()| true)
    }

    async fn inspect(&self, host: &str) -> Result<NodeState, ActionError> {
        let node = self.node(host).await?;
        let steps = node.as_ref().filter(|_| self.reports_to_gke).map(gke::remaining_steps);
        Ok(NodeState { is_gone: node.is_none(), remaining_steps: steps.unwrap_or_default() })
    }

    async fn instance_name(&self, host: &str) -> Result<Option<String>, ActionError> {
        Ok(self.node(host).await?.and_then(|node| node.instance_name()))
    }

    fn runs_probes(&self) -> bool {
        self.probe_namespace.is_some()
    }

    async fn start_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        self.prober(probe)?.start().await
    }

    async fn watch_probe(&self, probe: &ProbeJob) -> Result<Placement, ActionError> {
        self.prober(probe)?.watch().await
    }

    async fn end_probe(&self, probe: &ProbeJob) -> Result<(), ActionError> {
        self.prober(probe)?.end().await
    }
}
