//! Restarts a job by suspending it, waiting for its pods to go, and resuming it.
//!
//! The state of a move is an annotation beside the field that suspends, written in the same patch.
//! Each patch names the version that was read. A patch that got no answer may yet be applied, so
//! the annotation is first set to [`PLANNED`]: removing it then makes a late suspension fail.

use super::api::{Api, FIELD_MANAGER};
use super::nodes::MoveMarks;
use super::objects::{Pod, items, text};
use super::{hosts_of, listed, workload};
use jiff::{SignedDuration, Timestamp};
use laggard_cases_core::outside::ActionError;
use laggard_telemetry::pod::JobId;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use std::collections::BTreeSet;
use std::time::Duration;
use tokio::time::{Instant, sleep};

const STATE: &str = "laggard/move";
const PLANNED: &str = "planned";
const SUSPENDED: &str = "suspended";
/// A pod that outlasts its grace period by this much is on a node that will not report it gone.
const OVERDUE: SignedDuration = SignedDuration::from_secs(60);

/// How long one call waits. Other cases' steps wait behind it.
#[derive(Clone, Copy)]
pub struct Patience {
    pub poll: Duration,
    /// For the old pods to go. After that the caller is told to try again.
    pub stop: Duration,
    /// For the new pods to get nodes. After that the fences come down anyway.
    pub start: Duration,
}

pub const PATIENCE: Patience = Patience {
    poll: Duration::from_secs(1),
    stop: Duration::from_secs(120),
    start: Duration::from_secs(60),
};

/// The field that stops a job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    Suspend,
    /// Kubeflow's, on a job whose new pods take the names of the old.
    RunPolicySuspend,
    /// That of Kueue's Workload, which stops the job when it is false.
    Active,
}

impl Field {
    fn keys(self) -> &'static [&'static str] {
        match self {
            Field::Suspend => &["spec", "suspend"],
            Field::RunPolicySuspend => &["spec", "runPolicy", "suspend"],
            Field::Active => &["spec", "active"],
        }
    }

    fn value(self, suspended: bool) -> bool {
        suspended != (self == Field::Active)
    }

    pub fn patch(self, suspended: bool) -> Value {
        self.keys().iter().rfold(json!(self.value(suspended)), |inner, &key| json!({key: inner}))
    }

    pub fn is_suspended(self, object: &Value) -> bool {
        *self.keys().iter().fold(object, |value, key| &value[key]) == self.value(true)
    }

    /// The server records who set each field to its present value.
    fn is_set_by_another(self, object: &Value) -> bool {
        items(&object["metadata"]["managedFields"]).any(|entry| {
            let keys = self.keys().iter();
            let field = keys.fold(&entry["fieldsV1"], |fields, key| &fields[format!("f:{key}")]);
            entry["manager"] != FIELD_MANAGER && field.is_object()
        })
    }
}

/// The stored part of a move.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suspension {
    /// The object that has the field.
    pub path: String,
    pub uid: String,
    pub field: Field,
    /// The UIDs of the job's pods on the suspects. While one is active, the job has not restarted.
    pub leaving: BTreeSet<String>,
    /// How many pods the job runs.
    pub size: usize,
    /// Whether the job must not be resumed while any old pod is left. Kubeflow counts a terminating
    /// pod as failed or succeeded, and cannot make its successor, which has the same name.
    pub needs_pods_gone: bool,
    /// The free nodes that the job is steered away from, and the effect of their taint.
    pub fenced: BTreeSet<String>,
    pub fence_effect: String,
}

/// A move under way.
pub struct Mover<'a> {
    pub api: &'a Api,
    pub patience: Patience,
    pub job: &'a JobId,
    pub plan: &'a Suspension,
}

fn state(object: &Value) -> &str {
    text(&object["metadata"]["annotations"][STATE])
}

fn with_state(mut patch: Value, state: Option<&str>) -> Value {
    patch["metadata"]["annotations"][STATE] = json!(state);
    patch
}

fn is_overdue(pod: &Pod) -> bool {
    let due = pod.metadata.deletion_timestamp.as_ref().and_then(|it| it.parse::<Timestamp>().ok());
    due.is_some_and(|due| Timestamp::now().duration_since(due) > OVERDUE)
}

impl Mover<'_> {
    pub async fn migrate(&self, suspects: &[String], spares: &[String]) -> Result<(), ActionError> {
        let (job, marks) = (self.job, self.marks());
        let object = self.update(|_| None).await?;
        let object = object.ok_or_else(|| ActionError::Refused(format!("job {job} has ended")))?;
        let mut is_begun = state(&object) == SUSPENDED;
        if !is_begun {
            let pods = workload::active_pods(self.api, self.job).await?;
            if pods.iter().any(|pod| self.plan.leaving.contains(&pod.metadata.uid)) {
                for host in hosts_of(&pods).iter().chain(spares).filter(|it| !suspects.contains(it))
                {
                    marks.keep(host).await?;
                }
                is_begun = self.suspend().await?;
            }
        }
        if is_begun {
            self.await_stop().await?;
            for host in &self.plan.fenced {
                // A fence only makes the test fair, so it is no reason to keep the job waiting.
                if marks.fence(host, &self.plan.fence_effect).await.is_err() {
                    break;
                }
            }
        }
        if self.resume().await?.is_some_and(|object| self.plan.field.is_suspended(&object)) {
            return Err(ActionError::Refused(format!("someone else has suspended job {job}")));
        }
        let pods = self.await_start(suspects).await?;
        marks.remove_fences().await?;
        match pods.iter().find(|pod| suspects.contains(&pod.spec.node_name)) {
            Some(pod) => Err(ActionError::Refused(format!(
                "job {job} still has a pod on {}: it has restarted since the move was planned, or \
                 its controller does not suspend it",
                pod.spec.node_name
            ))),
            None => Ok(()),
        }
    }

    /// Resumes the job if Laggard has suspended it, once that is safe.
    pub async fn restore(&self) -> Result<(), ActionError> {
        let disarm =
            |object: &Value| (state(object) == PLANNED).then(|| with_state(json!({}), None));
        if self.update(disarm).await?.is_some_and(|object| state(&object) == SUSPENDED) {
            self.await_stop().await?;
            self.resume().await?;
        }
        Ok(())
    }

    fn marks(&self) -> MoveMarks<'_> {
        MoveMarks::new(self.api, &self.job.to_string())
    }

    /// Another object of the same name counts as none.
    async fn update(
        &self,
        change: impl Fn(&Value) -> Option<Value>,
    ) -> Result<Option<Value>, ActionError> {
        let is_same = |object: &Value| object["metadata"]["uid"] == *self.plan.uid;
        let change = |object: &Value| change(object).filter(|_| is_same(object));
        Ok(self.api.update(&self.plan.path, change).await?.filter(is_same))
    }

    fn is_ours(&self, object: &Value) -> bool {
        let field = self.plan.field;
        state(object) == SUSPENDED && field.is_suspended(object) && !field.is_set_by_another(object)
    }

    /// Says whether the job is now suspended by Laggard.
    async fn suspend(&self) -> Result<bool, ActionError> {
        let field = self.plan.field;
        for (from, to, patch) in [("", PLANNED, json!({})), (PLANNED, SUSPENDED, field.patch(true))]
        {
            let step = |object: &Value| {
                (state(object) == from && !field.is_suspended(object))
                    .then(|| with_state(patch.clone(), Some(to)))
            };
            if self.update(step).await?.is_some_and(|object| state(&object) == SUSPENDED) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Takes back the annotation, and the suspension if it is Laggard's.
    async fn resume(&self) -> Result<Option<Value>, ActionError> {
        self.update(|object| {
            let patch = if self.is_ours(object) { self.plan.field.patch(false) } else { json!({}) };
            (!state(object).is_empty()).then(|| with_state(patch, None))
        })
        .await
    }

    /// Returns once it is safe to resume. New pods beside old ones would find their nodes taken,
    /// and two ranks might write one checkpoint.
    async fn await_stop(&self) -> Result<(), ActionError> {
        let deadline = Instant::now() + self.patience.stop;
        loop {
            let mut pods = workload::pods(self.api, self.job).await?;
            pods.retain(|pod| pod.is_active() || pod.is_stopping());
            pods.retain(|pod| self.plan.needs_pods_gone || !is_overdue(pod));
            // This also lets the controllers see that the last pod has gone.
            sleep(self.patience.poll).await;
            if pods.is_empty() || !self.update(|_| None).await?.is_some_and(|it| self.is_ours(&it))
            {
                return Ok(());
            }
            let (job, names) = (self.job, listed(pods.iter().map(|pod| &pod.metadata.name)));
            if pods.iter().all(is_overdue) {
                return Err(ActionError::Busy(format!(
                    "job {job} stays suspended, since it would fail with {names} stuck in \
                     termination: once the processes are gone, use `kubectl -n {} delete pod \
                     --force` on each",
                    job.namespace
                )));
            }
            if Instant::now() >= deadline {
                // With no pod stopping, the controller has not acted, and there is no harm in it.
                let is_under_way = pods.iter().any(Pod::is_stopping);
                let busy = format!("job {job} is suspended, and waits for {names} to stop");
                return if is_under_way { Err(ActionError::Busy(busy)) } else { Ok(()) };
            }
        }
    }

    /// Waits while fences are of use, and returns the active pods.
    async fn await_start(&self, suspects: &[String]) -> Result<Vec<Pod>, ActionError> {
        let deadline = Instant::now() + self.patience.start;
        loop {
            let pods = workload::active_pods(self.api, self.job).await?;
            let bound = pods.iter().filter(|pod| !pod.spec.node_name.is_empty()).count();
            let has_stayed = pods.iter().any(|pod| suspects.contains(&pod.spec.node_name));
            let is_settled = bound >= self.plan.size || has_stayed;
            if self.plan.fenced.is_empty() || is_settled || Instant::now() >= deadline {
                return Ok(pods);
            }
            sleep(self.patience.poll).await;
        }
    }
}
