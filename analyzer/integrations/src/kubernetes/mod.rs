//! Kubernetes: a taint keeps new work off a node, and an eviction moves a job.

mod api;
mod gke;
mod objects;
mod spares;
mod workload;

use crate::command::plain_name;
use crate::settings::{DEFAULT_TIMEOUT_S, stored_plan};
use crate::{ConfigError, Integration, Outside};
use api::Api;
use laggard_cases_core::outside::{
    ActionError, Cordon, Migration, Placement, Scheduler, async_trait,
};
use laggard_detect::result::JobKey;
use objects::{Node, Pod};
use reqwest::{Method, StatusCode};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::path::PathBuf;
use workload::Workload;

/// Unlike `spec.unschedulable`, a taint of our own cannot be mistaken for a person's cordon.
const TAINT: &str = "laggard/suspect";
const CONDITION: &str = "LaggardSuspect";
const UNFINISHED: &str = "status.phase!=Succeeded,status.phase!=Failed";

/// `[schedulers.kubernetes]`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    url: String,
    /// The folder with the service account's `token` and `ca.crt`.
    credentials_dir: PathBuf,
    /// Whether a move waits for a free node. An autoscaler adds one only after the eviction.
    require_spare: bool,
    timeout_s: f64,
    gke: Option<gke::Settings>,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            url: "https://kubernetes.default.svc".into(),
            credentials_dir: "/var/run/secrets/kubernetes.io/serviceaccount".into(),
            require_spare: true,
            timeout_s: DEFAULT_TIMEOUT_S,
            gke: None,
        }
    }
}

impl Integration for Settings {
    fn add_to(&self, outside: &mut Outside) -> Result<(), ConfigError> {
        let api = Api::new(self)?;
        if let Some(settings) = self.gke.clone() {
            outside.report_to(gke::Gke { api: api.clone(), settings })?;
        }
        outside.schedule_with(Kubernetes { api, require_spare: self.require_spare })
    }
}

struct Kubernetes {
    api: Api,
    require_spare: bool,
}

#[derive(Serialize, Deserialize)]
struct Plan {
    /// The UIDs of the pods to evict. A later pod of the same name has another.
    pods: BTreeSet<String>,
}

fn taint(case: i64) -> Value {
    json!({"key": TAINT, "value": format!("case-{case}"), "effect": "NoSchedule"})
}

fn is_ours(taint: &Value) -> bool {
    taint["key"] == TAINT
}

fn hosts_of(pods: &[Pod]) -> BTreeSet<String> {
    pods.iter().map(|pod| pod.spec.node_name.clone()).collect()
}

impl Kubernetes {
    /// A job's pods that have not finished.
    async fn pods(&self, job: &str) -> Result<Vec<Pod>, ActionError> {
        let workload = Workload::parse(job)?;
        let path = format!("/api/v1/namespaces/{}/pods", workload.namespace);
        let selectors = [("labelSelector", &*workload.selector()), ("fieldSelector", UNFINISHED)];
        let mut pods: Vec<Pod> = self.api.list(&path, &selectors).await?;
        pods.retain(|pod| pod.job().as_deref() == Some(job));
        Ok(pods)
    }

    /// A job's object, if its kind is known and it has not ended.
    async fn object(&self, job: &str) -> Result<Option<Value>, ActionError> {
        let Some(path) = Workload::parse(job)?.path() else { return Ok(None) };
        Ok(self.api.get(&path).await?.filter(|object| !workload::has_ended(object)))
    }

    /// The list is replaced whole, so the patch holds only while the node is as it was read.
    async fn set_taint(&self, node: &Node, ours: Option<Value>) -> Result<(), ActionError> {
        let others = node.spec.taints.iter().filter(|taint| !is_ours(taint)).cloned();
        let patch = json!({
            "metadata": {"resourceVersion": node.metadata.resource_version},
            "spec": {"taints": others.chain(ours).collect::<Vec<_>>()},
        });
        self.api.patch(&Node::path(&node.metadata.name)?, &patch).await
    }

    async fn set_condition(&self, host: &str, condition: Value) -> Result<(), ActionError> {
        let patch = json!({"status": {"conditions": [condition]}});
        self.api.patch(&format!("{}/status", Node::path(host)?), &patch).await
    }

    /// A disruption budget makes it [`ActionError::Busy`].
    async fn evict(&self, pod: &Pod, dry_run: bool) -> Result<(), ActionError> {
        let objects::Metadata { name, namespace, uid, .. } = &pod.metadata;
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction");
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": name, "namespace": namespace},
            "deleteOptions": {"preconditions": {"uid": uid}, "dryRun": dry_run.then_some(["All"])},
        });
        let reply = self.api.send(self.api.request(Method::POST, &path).json(&eviction)).await?;
        if reply.status == StatusCode::NOT_FOUND {
            return Ok(());
        }
        api::parse::<IgnoredAny>(&reply).map(drop)
    }

    async fn check_spares(&self, leaving: &[&Pod], job: &[Pod]) -> Result<(), ActionError> {
        let (mut nodes, own): (Vec<Node>, _) =
            (self.api.list("/api/v1/nodes", &[]).await?, hosts_of(job));
        nodes.retain(|node| !own.contains(&node.metadata.name));
        let running = self.api.list("/api/v1/pods", &[("fieldSelector", UNFINISHED)]).await?;
        let (found, needed) = (spares::places(leaving, &nodes, &running), leaving.len());
        if found < needed {
            let text = format!("other nodes have room for {found} of the {needed} pods to move");
            return Err(ActionError::NoSpare(text));
        }
        Ok(())
    }
}

#[async_trait]
impl Scheduler for Kubernetes {
    fn name(&self) -> &'static str {
        "kubernetes"
    }

    async fn placement(&self, job: &str) -> Result<Placement, ActionError> {
        let mut pods = self.pods(job).await?;
        pods.retain(|pod| !pod.is_stopping());
        if let Some(pod) = pods.iter().find(|pod| pod.status.phase != "Running") {
            let unmet = pod.status.conditions.iter().find(|c| c.status == "False");
            let (name, why) = (&pod.metadata.name, unmet.map_or(&pod.status.phase, |c| &c.message));
            return Ok(Placement::Waiting(format!("pod {name}: {why:.300}")));
        }
        let Some(restarts) = pods.iter().map(Pod::jobset_restarts).max() else {
            let waiting = |_| Placement::Waiting("it has no pods".into());
            return Ok(self.object(job).await?.map_or(Placement::Ended, waiting));
        };
        pods.retain(|pod| pod.jobset_restarts() == restarts);
        Ok(Placement::Running { attempt: Some(restarts), hosts: Vec::from_iter(hosts_of(&pods)) })
    }

    /// A pod of no job counts if it holds a device, as a model server does.
    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError> {
        let fields = format!("spec.nodeName={},{UNFINISHED}", plain_name(host)?);
        let pods: Vec<Pod> = self.api.list("/api/v1/pods", &[("fieldSelector", &fields)]).await?;
        let jobs = pods.iter().filter(|pod| !pod.is_part_of_node()).filter_map(|pod| {
            let alone = || format!("{}/pod/{}", pod.metadata.namespace, pod.metadata.name);
            pod.job().or_else(|| (!pod.devices().is_empty()).then(alone))
        });
        Ok(Vec::from_iter(jobs.collect::<BTreeSet<_>>()))
    }

    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError> {
        let node: Option<Node> = self.api.get(&Node::path(host)?).await?;
        let node =
            node.ok_or_else(|| ActionError::Refused(format!("Kubernetes has no node {host}")))?;
        if node.spec.unschedulable && !node.spec.taints.iter().any(is_ours) {
            return Ok(Cordon::Theirs("the node is unschedulable".into()));
        }
        self.set_taint(&node, Some(taint(case))).await?;
        let condition = json!({
            "type": CONDITION,
            "status": "True",
            "reason": "Straggler",
            "message": format!("See `laggard cases show {case}`."),
            "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
        });
        self.set_condition(host, condition).await?;
        Ok(Cordon::Ours)
    }

    async fn uncordon(&self, host: &str) -> Result<bool, ActionError> {
        let Some(node) = self.api.get::<Node>(&Node::path(host)?).await? else { return Ok(false) };
        let tainted = node.spec.taints.iter().any(is_ours);
        if tainted {
            self.set_taint(&node, None).await?;
        }
        if node.is(CONDITION) {
            self.set_condition(host, json!({"type": CONDITION, "$patch": "delete"})).await?;
        }
        Ok(tainted)
    }

    async fn plan(&self, key: &JobKey, hosts: &[String]) -> Result<Value, ActionError> {
        let (id, workload) = (&key.id, Workload::parse(&key.id)?);
        let pods = self.pods(id).await?;
        let leaving: Vec<_> =
            pods.iter().filter(|pod| hosts.contains(&pod.spec.node_name)).collect();
        if leaving.is_empty() {
            return Err(ActionError::Refused(format!("job {id} has left {}", hosts.join(", "))));
        }
        let danger = match self.object(id).await? {
            None if workload.path().is_none() => {
                Some(format!("Laggard does not know whether a {} outlives that", workload.kind))
            }
            None => return Err(ActionError::Refused(format!("job {id} has ended"))),
            Some(_) if leaving.iter().any(|pod| pod.tolerates(&taint(0))) => {
                Some(format!("its pods tolerate the taint {TAINT}, and could come back there"))
            }
            Some(object) => workload.danger(&object, &pods),
        };
        if let Some(why) = danger {
            return Err(ActionError::Manual {
                reason: format!("job {id} is not safe to move by eviction: {why}"),
                step: format!(
                    "Run `kubectl cordon {}`, and have the job's owner submit it again under a new \
                     name. Laggard judges the move.",
                    hosts.join(" ")
                ),
            });
        }
        for pod in &leaving {
            self.evict(pod, true).await?;
        }
        if self.require_spare {
            self.check_spares(&leaving, &pods).await?;
        }
        let pods = leaving.iter().map(|pod| pod.metadata.uid.clone()).collect();
        Ok(json!(Plan { pods }))
    }

    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError> {
        let plan: Plan = stored_plan(migration)?;
        for pod in self.pods(&migration.job.id).await? {
            if plan.pods.contains(&pod.metadata.uid) && !pod.is_stopping() {
                self.evict(&pod, false).await?;
            }
        }
        Ok(())
    }

    /// An eviction leaves nothing on the job.
    async fn restore(&self, _: &Migration) -> Result<(), ActionError> {
        Ok(())
    }
}
