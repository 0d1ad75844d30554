//! Decides whether and how a job is moved. It changes nothing.

use super::api::Api;
use super::kueue::{self, Admission};
use super::objects::{Node, Pod, UNFINISHED, items, text};
use super::plan::{CONSENT, Method, Plan};
use super::selectors::selects;
use super::spares::{Cluster, Fit, Leaver};
use super::survival::{self, Hazard};
use super::suspension::{Field, Suspension};
use super::workload::{self, Controller, Workload};
use super::{Kubernetes, by_hand, hosts_of, nodes};
use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use laggard_telemetry::pod::JobId;
use serde_json::Value;

/// With more free nodes than this, tainting them all would keep the job waiting too long.
const MAX_FENCED: usize = 256;
const MAY_SCATTER: &str =
    "It may come back on other free nodes too, and then the test is inconclusive.";

pub struct Planner<'a> {
    scheduler: &'a Kubernetes,
    api: &'a Api,
    job: &'a JobId,
    suspects: &'a [String],
    /// The job's active pods.
    pods: Vec<Pod>,
}

/// Where a job's pods can go, and how many other pods wait for its nodes.
struct Room {
    fit: Fit,
    rivals: usize,
}

impl<'a> Planner<'a> {
    pub async fn plan(
        scheduler: &'a Kubernetes,
        job: &'a JobId,
        suspects: &'a [String],
    ) -> Result<Plan, ActionError> {
        let api = &scheduler.api;
        let pods = workload::active_pods(api, job).await?;
        let planner = Planner { scheduler, api, job, suspects, pods };
        let leaving = planner.leaving();
        if leaving.is_empty() {
            return Err(ActionError::Refused(format!(
                "job {job} has left {}",
                suspects.join(", ")
            )));
        }
        if leaving.iter().any(|pod| pod.tolerates(&nodes::cordon_taint(scheduler.taint, 0))) {
            let why =
                format!("its pods tolerate the taint {}, and could come back", scheduler.taint);
            return Err(by_hand::refusal_to_change(job, suspects, &why));
        }
        if !workload::is_known(job) {
            return Err(planner.refusal(&format!("Laggard cannot suspend a {}", job.kind)));
        }
        let ended = || ActionError::Refused(format!("job {job} has ended"));
        let workload = Workload::find(api, job).await?.ok_or_else(ended)?;
        if let Some(step) = by_hand::step(workload.controller, job, &leaving) {
            return planner.by_hand(step).await;
        }
        let outermost = workload.outermost(api).await?.ok_or_else(ended)?;
        planner.by_suspension(&workload, &outermost).await
    }

    fn leaving(&self) -> Vec<&Pod> {
        self.pods.iter().filter(|pod| self.suspects.contains(&pod.spec.node_name)).collect()
    }

    fn refusal(&self, why: &str) -> ActionError {
        by_hand::refusal(self.job, self.suspects, why)
    }

    async fn by_hand(&self, step: String) -> Result<Plan, ActionError> {
        let leavers = self.leavers(None).await?;
        let Fit { placed, spares, unused } = self.room(&leavers).await?.fit;
        let mut losses = survival::files_lost(&self.pods);
        if placed < leavers.len() {
            losses.push(format!("It may wait for a node: {}.", no_spare(placed, &leavers)));
        }
        if !unused.is_empty() {
            losses.push(MAY_SCATTER.into());
        }
        let (method, spares) = (Method::ByHand(step), Vec::from_iter(spares));
        Ok(Plan { method, spares, losses, needs_consent: None })
    }

    async fn by_suspension(
        &self,
        workload: &Workload,
        outermost: &Workload,
    ) -> Result<Plan, ActionError> {
        let mut risks = Vec::new();
        match survival::hazard(workload, &self.pods) {
            Some(Hazard::Fatal(why)) => return Err(self.refusal(&why)),
            Some(Hazard::Race(why)) => risks.push(why),
            None => {}
        }
        let admission = Admission::find(self.api, &outermost.metadata).await?;
        self.check_owners(outermost, admission.as_ref())?;
        let leavers = self.leavers(admission.as_ref()).await?;
        self.check_ties(workload, &leavers)?;
        let mut suspension = self.suspension(outermost, admission.as_ref());
        self.check_pods(&suspension).await?;
        self.check_budgets().await?;
        self.try_suspending(&suspension).await?;

        let Room { fit, rivals } = self.room(&leavers).await?;
        let mut losses = survival::files_lost(&self.pods);
        losses.extend(survival::limits_touched(workload, outermost));
        if fit.placed < leavers.len() {
            let shortage = no_spare(fit.placed, &leavers);
            if self.scheduler.require_spare {
                return Err(ActionError::NoSpare(shortage));
            }
            losses.push(format!("It waits until a node is added: {shortage}."));
        } else if fit.unused.len() > MAX_FENCED {
            losses.push(MAY_SCATTER.into());
        } else {
            suspension.fenced = fit.unused;
        }
        risks.extend(leavers.iter().find_map(Leaver::doubt).map(String::from));
        if rivals > 0 {
            risks.push(format!("other pods ({rivals}) wait for GPUs, and may take its nodes"));
        }
        if let Some(Admission { cluster_queue, waiting, .. }) = &admission {
            losses.push(format!("It gives up its quota in {cluster_queue}, and queues again."));
            if *waiting > 0 {
                risks.push(format!("other workloads ({waiting}) wait, and may take its quota"));
            }
        }
        losses.extend(risks.iter().map(|why| format!("It is at risk, because {why}.")));
        let has_consent =
            [workload, outermost].iter().any(|it| it.metadata.annotation(CONSENT) == Some("true"));
        let needs_consent = risks
            .first()
            .filter(|_| !has_consent)
            .map(|why| format!("{why}, and the job lacks the annotation {CONSENT}=true"));
        let (method, spares) = (Method::Suspend(suspension), Vec::from_iter(fit.spares));
        Ok(Plan { method, spares, losses, needs_consent })
    }

    /// An owner that Laggard does not know might resume the job at once, or give it up.
    fn check_owners(&self, job: &Workload, queued: Option<&Admission>) -> Result<(), ActionError> {
        let mut owners = job.metadata.owner_references.iter();
        if let Some(owner) = owners.find(|owner| owner.controller && owner.kind != "CronJob") {
            return Err(self.refusal(&format!("{} {} controls it", owner.kind, owner.name)));
        }
        let danger = match queued {
            Some(admission) => admission.danger(),
            None => kueue::is_queued(&job.metadata, &self.pods)
                .then_some("Kueue queues it, and has admitted no Workload for the whole job"),
        };
        danger.map_or(Ok(()), |why| Err(self.refusal(why)))
    }

    fn check_ties(&self, workload: &Workload, leavers: &[Leaver]) -> Result<(), ActionError> {
        let named = names_a_node(&workload.object["spec"]).then_some("its template's nodeName");
        let Some(tie) = named.or_else(|| leavers.iter().find_map(Leaver::tie)) else {
            return Ok(());
        };
        let why = format!("a pod is tied to its node by {tie}");
        Err(by_hand::refusal_to_change(self.job, self.suspects, &why))
    }

    async fn check_pods(&self, suspension: &Suspension) -> Result<(), ActionError> {
        let job = self.job;
        if let Some(pod) = self.pods.iter().find(|pod| pod.spec.node_name.is_empty()) {
            let name = &pod.metadata.name;
            return Err(ActionError::Busy(format!("pod {name} of job {job} waits for a node")));
        }
        let alive = nodes::alive(self.api, &hosts_of(&self.pods)).await?;
        match self.pods.iter().find(|pod| !alive.contains(&pod.spec.node_name)) {
            Some(Pod { metadata, spec, .. }) if suspension.needs_pods_gone => {
                Err(ActionError::Busy(format!(
                    "pod {} of job {job} could not stop, since node {} is down",
                    metadata.name, spec.node_name
                )))
            }
            _ => Ok(()),
        }
    }

    /// The server holds only evictions to a disruption budget, so Laggard holds itself to it.
    async fn check_budgets(&self) -> Result<(), ActionError> {
        let path =
            format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets", self.job.namespace);
        for budget in self.api.list::<Value>(&path, &[]).await? {
            let covers = |pod: &&Pod| selects(&budget["spec"]["selector"], &pod.metadata.labels);
            let covered = self.pods.iter().filter(covers).count() as u64;
            let allowed = budget["status"]["disruptionsAllowed"].as_u64().unwrap_or(0);
            if covered > allowed {
                return Err(ActionError::Busy(format!(
                    "the disruption budget {} lets {allowed} pods stop, and a move stops {covered}",
                    text(&budget["metadata"]["name"])
                )));
            }
        }
        Ok(())
    }

    fn suspension(&self, job: &Workload, admission: Option<&Admission>) -> Suspension {
        let is_kubeflow =
            matches!(job.controller, Controller::TrainingOperator | Controller::MpiOperator);
        let (path, object, field) = match admission {
            Some(admission) => (&admission.path, &admission.workload, Field::Active),
            None if is_kubeflow => (&job.path, &job.object, Field::RunPolicySuspend),
            None => (&job.path, &job.object, Field::Suspend),
        };
        // The softer taint turns no pod away, but Kueue does not weigh it.
        let is_hard = admission.is_some_and(Admission::chooses_nodes);
        Suspension {
            path: path.clone(),
            uid: text(&object["metadata"]["uid"]).into(),
            field,
            leaving: self.leaving().iter().map(|pod| pod.metadata.uid.clone()).collect(),
            size: self.pods.len(),
            needs_pods_gone: is_kubeflow,
            fenced: Default::default(),
            fence_effect: if is_hard { "NoSchedule" } else { "PreferNoSchedule" }.into(),
        }
    }

    /// A dry run shows a missing right, a webhook's veto, and an operator too old for the field.
    async fn try_suspending(&self, plan: &Suspension) -> Result<(), ActionError> {
        let now: Value = self.api.get(&plan.path).await?.unwrap_or_default();
        if plan.field.is_suspended(&now) {
            return Err(ActionError::Refused(format!("job {} is suspended already", self.job)));
        }
        match self.api.dry_run(&plan.path, &plan.field.patch(true)).await {
            Ok(object) if plan.field.is_suspended(&object) => Ok(()),
            Ok(_) => Err(self.refusal("this version of its operator cannot suspend it")),
            Err(ActionError::Refused(why)) => Err(self.refusal(&why)),
            Err(error) => Err(error),
        }
    }

    async fn leavers(&self, admission: Option<&Admission>) -> Result<Vec<Leaver>, ActionError> {
        let mut leavers = Vec::new();
        for pod in self.leaving() {
            let mut leaver = Leaver::new(pod);
            admission.inspect(|admission| admission.loosen(&mut leaver));
            for volume in items(&pod.spec.volumes) {
                if let Some(claim) = volume["persistentVolumeClaim"]["claimName"].as_str() {
                    leaver.volumes.push(self.volume_affinity(claim).await?);
                }
            }
            leavers.push(leaver);
        }
        Ok(leavers)
    }

    async fn volume_affinity(&self, claim: &str) -> Result<Value, ActionError> {
        let (namespace, claim) = (&self.job.namespace, plain_name(claim)?);
        let path = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims/{claim}");
        let bound: Value = self.api.get(&path).await?.unwrap_or_default();
        let is_deleted = bound["metadata"]["deletionTimestamp"].is_string();
        let Some(name) = bound["spec"]["volumeName"].as_str().filter(|_| !is_deleted) else {
            return Err(self.refusal(&format!("new pods could not mount its claim {claim}")));
        };
        let path = format!("/api/v1/persistentvolumes/{}", plain_name(name)?);
        let volume: Value = self.api.get(&path).await?.unwrap_or_default();
        Ok(volume["spec"]["nodeAffinity"]["required"].clone())
    }

    async fn room(&self, leavers: &[Leaver]) -> Result<Room, ActionError> {
        let nodes: Vec<Node> = self.api.list("/api/v1/nodes", &[]).await?;
        let pods: Vec<Pod> =
            self.api.list("/api/v1/pods", &[("fieldSelector", UNFINISHED)]).await?;
        let (cluster, own) = (Cluster::new(&nodes, &pods), hosts_of(&self.pods));
        Ok(Room { rivals: cluster.rivals(&own), fit: cluster.place(leavers, &own) })
    }
}

fn no_spare(placed: usize, leavers: &[Leaver]) -> String {
    format!("other nodes have room for {placed} of the {} pods to move", leavers.len())
}

/// Whether a pod template, at any depth of a job's spec, goes past the scheduler and its taints.
fn names_a_node(spec: &Value) -> bool {
    match spec {
        Value::Object(fields) if fields.contains_key("containers") => spec["nodeName"].is_string(),
        Value::Object(fields) => fields.values().any(names_a_node),
        _ => items(spec).any(names_a_node),
    }
}
