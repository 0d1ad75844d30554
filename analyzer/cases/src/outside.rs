//! The two interfaces to the outside world: a [`Scheduler`] moves work, a [`Provider`] takes reports.
//!
//! An implementation makes one attempt and says how it went. Retries, guards and bookkeeping are the
//! caller's. Any call may be cut short by a crash and made again, perhaps by another analyzer, so
//! each must be safe to repeat. Host and job names come from agents and are untrusted.

use crate::case::Report;
pub use async_trait::async_trait;
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Why a step was not done. The text is shown to the operator.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ActionError {
    /// Down, slow or failing. The step may have had its effect. It is retried a few times.
    #[error("{0}")]
    Unavailable(String),
    /// Turned away for now, certainly with no effect. It is retried a few times.
    #[error("{0}")]
    Busy(String),
    /// Turned away for good. It is not retried.
    #[error("{0}")]
    Refused(String),
    /// The step cannot be done safely here, and `step` tells a person how to do it.
    #[error("{reason}")]
    Manual { reason: String, step: String },
    /// From [`Scheduler::plan`]: the job would have nowhere to go. It is asked again until
    /// `cases.spare_wait_s` has passed.
    #[error("{0}")]
    NoSpare(String),
}

/// Where a scheduler has a job.
#[derive(Clone, Debug, PartialEq)]
pub enum Placement {
    /// `hosts` are named as their agents name them. `attempt` is as agents count it, if known.
    Running { attempt: Option<u32>, hosts: Vec<String> },
    /// Queued, held or starting, with the scheduler's reason.
    Waiting(String),
    /// Finished, or never heard of.
    Ended,
}

/// Who keeps new work off a host.
#[derive(Clone, Debug, PartialEq)]
pub enum Cordon {
    /// Laggard does, and will lift it.
    Ours,
    /// Someone else already did, for this reason. It was left as it was.
    Theirs(String),
}

/// A move of one attempt of a job off some hosts. It is stored before it is begun.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Migration {
    pub job: JobKey,
    /// The hosts to leave. The job keeps all its others.
    pub hosts: Vec<String>,
    /// What [`Scheduler::plan`] last returned for this job, in any attempt.
    pub plan: serde_json::Value,
}

/// What a planned move will do, for the operator who decides on it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct MovePlan {
    /// What is done to the job and its hosts once the suspects are cordoned, as sentences in order.
    pub steps: Vec<String>,
    /// The hosts that will take the suspects' places, or those that the scheduler may choose from.
    pub spares: Vec<String>,
    /// What the job loses or risks, as sentences, besides the work since its last checkpoint.
    pub losses: Vec<String>,
    /// Why only an operator may start this move, and the policy may not. It follows "because".
    pub needs_consent: Option<String>,
}

/// A cordoned host, as its scheduler has it now.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeState {
    /// Whether the node has been deleted, and its cordon with it.
    pub is_gone: bool,
    /// What a person must do before it can work again, such as to start its VM.
    pub remaining_steps: Vec<String>,
}

/// A probe of one cordoned host, beside up to two sound ones like it.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ProbeJob {
    /// Letters, digits and `-`. No other probe has it.
    pub run: String,
    pub case: i64,
    pub host: String,
    /// The hosts that cannot serve as sound ones.
    pub unfit_peers: Vec<String>,
    /// What to run on each host, once.
    pub command: Vec<String>,
    /// For how long it may run.
    pub timeout_s: f64,
}

/// A workload manager, such as Slurm.
#[async_trait]
pub trait Scheduler: Send + Sync {
    /// Its name in messages.
    fn name(&self) -> &'static str;

    /// Where the job with this id is now.
    async fn placement(&self, job: &str) -> Result<Placement, ActionError>;

    /// The ids of the jobs that run on a host.
    async fn jobs_on(&self, host: &str) -> Result<Vec<String>, ActionError>;

    /// Keeps new work off a host, and leaves running work alone. The cordon must bear a mark by
    /// which [`Scheduler::uncordon`] knows it.
    async fn cordon(&self, host: &str, case: i64) -> Result<Cordon, ActionError>;

    /// Lifts a cordon if it bears Laggard's mark, and else does nothing. Says whether it did.
    async fn uncordon(&self, host: &str) -> Result<bool, ActionError>;

    /// Checks, changing nothing, that the job can be moved off `hosts` and will survive it.
    /// Returns what `migrate` and `restore` will need, such as settings to put back.
    async fn plan(&self, job: &JobKey, hosts: &[String]) -> Result<serde_json::Value, ActionError>;

    /// Restarts the job without the hosts, which are cordoned by now. Called again, it goes on
    /// from where it got to, and never restarts a later attempt. On [`ActionError::Manual`] the
    /// hosts stay cordoned for a person to move the job.
    async fn migrate(&self, migration: &Migration) -> Result<(), ActionError>;

    /// Takes back what a migration that failed, or found no spare host, has left on the job, such
    /// as a hold. It may be called when `migrate` did nothing, and is called until it succeeds.
    async fn restore(&self, migration: &Migration) -> Result<(), ActionError>;

    /// Takes back settings that a migration has left on a job that ran again, where that must wait
    /// for the job to be queued. Says whether none is left. If some are, it is asked again later.
    async fn unpin(&self, _migration: &Migration) -> Result<bool, ActionError> {
        Ok(true)
    }

    /// Stands in for `plan` when the job has had one before, which is then `migration.plan`. What
    /// that move has left on the job is not its owner's wish.
    async fn plan_again(&self, migration: &Migration) -> Result<serde_json::Value, ActionError> {
        self.plan(&migration.job, &migration.hosts).await
    }

    /// Puts `migration.plan`, which has just been made, into words.
    fn describe(&self, _migration: &Migration) -> MovePlan {
        MovePlan::default()
    }

    /// Looks at a host that Laggard keeps cordoned. It is asked about once a minute.
    async fn inspect(&self, _host: &str) -> Result<NodeState, ActionError> {
        Ok(NodeState::default())
    }

    /// The name or id of the node's machine at its cloud, where the scheduler knows one.
    async fn instance_name(&self, _host: &str) -> Result<Option<String>, ActionError> {
        Ok(None)
    }

    /// Whether it has the three methods that follow. If not, a person is given the command.
    fn runs_probes(&self) -> bool {
        false
    }

    /// Queues a probe. From then on the host must take no other job, even if nothing is ever called
    /// again. [`ActionError::NoSpare`] says that no sound host is to be had.
    async fn start_probe(&self, _probe: &ProbeJob) -> Result<(), ActionError> {
        Err(ActionError::Refused(format!("{} runs no probes", self.name())))
    }

    async fn watch_probe(&self, _probe: &ProbeJob) -> Result<Placement, ActionError> {
        Ok(Placement::Ended)
    }

    /// Stops a probe, and leaves its host cordoned as it was before. It may be called when
    /// `start_probe` did nothing, and is called until it succeeds.
    async fn end_probe(&self, _probe: &ProbeJob) -> Result<(), ActionError> {
        Ok(())
    }
}

/// A machine as its provider knows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Instance {
    /// Differs for a new machine of the same name. Empty if the provider has no ids.
    pub id: String,
    /// How the provider addresses it, such as `projects/P/zones/Z/instances/NAME`.
    pub resource: String,
    /// Empty if unknown.
    pub physical_host: String,
}

/// What a report is about.
#[derive(Clone, Copy, Debug)]
pub struct Filing<'a> {
    /// A UUID that stays the same however often the report is sent.
    pub request_id: &'a str,
    pub instance: &'a Instance,
    pub case: &'a crate::case::Case,
}

/// A report exactly as it is sent, less its credentials.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Request {
    pub method: String,
    pub url: String,
    /// JSON, or a string for a body of another kind.
    pub body: serde_json::Value,
}

/// How far a provider has got with a report that it received.
#[derive(Clone, Debug, PartialEq)]
pub enum Progress {
    /// Under way, with a name by which to [`Provider::follow`] it.
    Pending(String),
    Done,
    /// Ended without effect.
    Failed(String),
}

/// Whoever repairs hosts: a cloud, or a ticket system.
#[async_trait]
pub trait Provider: Send + Sync {
    /// Its name in messages and stored reports, such as `compute_engine`.
    fn name(&self) -> &'static str;

    /// Finds the machine that has this name now.
    async fn look_up(&self, host: &str) -> Result<Instance, ActionError>;

    /// Writes the report. It is stored and shown, and then given to `send` unchanged.
    fn request(&self, filing: Filing<'_>) -> Request;

    /// Sends `report.request`.
    async fn send(&self, report: &Report) -> Result<Progress, ActionError>;

    /// Looks for a report whose sending got no clear answer. `None` means that sending it again
    /// is safe. A provider that cannot tell, and would act twice, returns [`ActionError::Manual`].
    async fn find(&self, report: &Report) -> Result<Option<Progress>, ActionError>;

    /// Asks after a report that was [`Progress::Pending`].
    async fn follow(&self, report: &Report, operation: &str) -> Result<Progress, ActionError>;

    /// What a report does to the machine, as a sentence that follows "This files the report."
    fn consequence(&self) -> &'static str {
        "That cannot be withdrawn."
    }

    /// A shell command with which a person can file the same report.
    fn command(&self, _report: &Report) -> Option<String> {
        None
    }

    /// Why a report of this machine may be turned down, as sentences. It is asked after `look_up`,
    /// in a dry run too, and stops nothing.
    async fn obstacles(&self, _instance: &Instance) -> Result<Vec<String>, ActionError> {
        Ok(Vec::new())
    }
}
