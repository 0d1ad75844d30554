//! A case as the API gives it. Times are Unix seconds.
//!
//! Evidence bundles hold these too, so a new field needs a default. Texts hold names as agents
//! sent them: escape all of it.

use crate::hardware::Hardware;
use crate::outside::{Instance, Migration, Request};
use crate::probe::{EndedProbe, ProbeRecord, Probing};
use laggard_detect::result::{JobKey, Suspect};
use laggard_detect::view::{Comparison, Step};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A named enum that has a default, and may gain values.
macro_rules! named {
    ($(#[$meta:meta])* $kind:ident $variants:tt) => {
        laggard_detect::named! { $(#[$meta])* #[derive(Default)] #[non_exhaustive] $kind $variants }
    };
}
pub(crate) use named;

named! {
    /// Where a case stands.
    State {
        /// The detector named the host.
        #[default]
        Suspected = "suspected",
        /// The job is being moved off it, or measured without it.
        Testing = "testing",
        /// The slowness stayed with the rank or the job.
        Cleared = "cleared",
        /// The test proved nothing.
        Inconclusive = "inconclusive",
        /// The job is faster without it, or it failed a probe.
        Confirmed = "confirmed",
        /// The provider has the report.
        Reported = "reported",
        /// It is back, on new or mended hardware.
        Repaired = "repaired",
        /// It recovered, or the case went stale.
        Closed = "closed",
        /// An operator ended the case.
        Dismissed = "dismissed",
    }
}

impl State {
    /// Whether the case may still lead somewhere.
    pub fn is_open(self) -> bool {
        !matches!(self, State::Cleared | State::Repaired | State::Closed | State::Dismissed)
    }
}

/// One fault of one piece of hardware.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Case {
    pub id: i64,
    /// Rises with each line of its timeline. An order can name the one that its sender saw.
    pub version: u64,
    pub state: State,
    pub cluster: String,
    pub host: String,
    /// Other names that this hardware has had.
    pub former_names: Vec<String>,
    /// As its agent gave it.
    pub hardware: Hardware,
    /// Why the case is in its state, as a sentence.
    pub summary: String,
    /// What happens next, or what the operator should do.
    pub next_step: String,
    /// What went wrong with the scheduler or the provider.
    pub problem: Option<Problem>,
    pub warnings: Vec<String>,
    /// The attempt in which the host was last slow.
    pub job: JobKey,
    /// The detector's finding, as last seen.
    pub suspect: Suspect,
    /// The findings from other jobs and attempts, oldest first.
    pub also_slowed: Vec<OtherJob>,
    /// The attempts and jobs in which this hardware was slow, with no other job on it.
    pub slow_in: Vec<JobKey>,
    /// Whether a counter or a probe showed the fault.
    pub physical_evidence: bool,
    pub xids: Vec<u32>,
    /// Whether `job` runs on this host alone, so that a move would change every GPU of it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_only_host: bool,
    /// Other jobs on the host.
    pub other_jobs: Vec<String>,
    /// Whether the scheduler agreed that `job` ran on the host.
    pub scheduler_agrees: bool,
    /// As the provider gave it for the host's name.
    pub instance: Option<Instance>,
    /// Whether Laggard has cordoned the host, or may have.
    pub cordoned: bool,
    pub test: Option<MigrationTest>,
    pub probing: Option<Probing>,
    /// The probes that it has asked for and that have ended, oldest first.
    pub probes: Vec<EndedProbe>,
    pub report: Option<Report>,
    /// A shell command that files a dry run's report by hand, if the provider has one.
    pub report_command: Option<String>,
    /// The steps outside that are still to be done.
    pub tasks: Vec<Task>,
    pub opened_s: f64,
    /// When it entered its state.
    pub changed_s: f64,
    /// When it was opened, or last reopened.
    pub suspected_s: f64,
    /// When the host was last a suspect.
    pub last_slow_s: f64,
    /// For how long it has been a suspect since the case was opened or reopened.
    pub slow_for_s: f64,
    /// For how long it has since worked like its peers.
    pub well_for_s: f64,
    /// The slow job's step time, as of `last_slow_s`.
    pub slow_steps: Option<StepTime>,
    /// That job's last few steps.
    pub latest_steps: Option<StepTime>,
    /// When the last of them ended.
    pub last_step_s: f64,
}

/// What the host did to an attempt other than the case's own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct OtherJob {
    pub job: JobKey,
    pub suspect: Suspect,
    pub last_slow_s: f64,
}

/// A step that failed, or that a person must do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Problem {
    pub task: TaskKind,
    pub reason: String,
    pub manual_step: Option<String>,
    /// Whether Laggard has stopped trying.
    pub given_up: bool,
}

named! {
    /// A step outside.
    TaskKind {
        /// Ask the scheduler whether the job runs on the host.
        #[default]
        Verify = "verify",
        /// Ask the provider which machine has the host's name.
        LookUp = "look_up",
        /// Ask the scheduler whether the job can be moved.
        Plan = "plan",
        /// Take back what a migration left on the job.
        Restore = "restore",
        Cordon = "cordon",
        Migrate = "migrate",
        /// Ask the scheduler what became of the moved job.
        Watch = "watch",
        /// Take back the hosts that a migration tied the job to, once the scheduler allows it.
        Unpin = "unpin",
        Uncordon = "uncordon",
        /// Send the report.
        Send = "send",
        /// Ask the provider what became of the report.
        Follow = "follow",
        /// Ask the scheduler what has become of a cordoned host.
        Inspect = "inspect",
        /// Take the next step of a probe.
        Probe = "probe",
        /// Take back what a probe left with the scheduler.
        EndProbe = "end_probe",
    }
}

/// A stored step that is still to be done.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Task {
    pub kind: TaskKind,
    /// Failures in a row.
    pub failures: u32,
    pub due_s: f64,
}

/// A mean step time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct StepTime {
    pub mean_s: f64,
    pub standard_error_s: f64,
    /// The runs of steps from which the error was estimated.
    pub batches: u32,
}

/// The step time with the host over that without it, less 1, with its 95% confidence interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Speedup {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

named! {
    /// How far a migration test has got.
    Phase {
        /// Checking that the job can be moved.
        #[default]
        Planning = "planning",
        Cordoning = "cordoning",
        Moving = "moving",
        /// Waiting for the job to run again.
        Waiting = "waiting",
        Measuring = "measuring",
        Ended = "ended",
    }
}

/// A move of a job off its suspects, and what it showed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct MigrationTest {
    pub phase: Phase,
    /// When that phase began.
    pub phase_s: f64,
    pub started_s: f64,
    /// The operator who asked for it. `null` under the policy, and for a move by hand.
    pub requested_by: Option<String>,
    pub by_hand: bool,
    /// The cases that are tested together. The first does the steps that concern the job.
    pub cases: Vec<i64>,
    pub migration: Migration,
    /// The attempt that runs without the hosts.
    pub moved_job: Option<JobKey>,
    pub replacements: Vec<String>,
    pub before: Option<StepTime>,
    pub after: Option<StepTime>,
    pub speedup: Option<Speedup>,
    /// `confirmed`, `cleared` or `inconclusive`, once it has been judged.
    pub outcome: Option<State>,
}

named! {
    /// How far a report has got.
    ReportStatus {
        /// Written, and not approved.
        #[default]
        Proposed = "proposed",
        /// Recorded in `dry-run` mode, and never sent.
        DryRun = "dry_run",
        /// Cleared for sending.
        Approved = "approved",
        /// It may have reached the provider.
        Sending = "sending",
        /// The provider is acting on it.
        Accepted = "accepted",
        Done = "done",
        Failed = "failed",
        /// Never sent, and no longer wanted.
        Withdrawn = "withdrawn",
    }
}

/// A faulty-host report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Report {
    pub status: ReportStatus,
    pub provider: String,
    pub request_id: String,
    pub instance: Instance,
    pub request: Request,
    /// The operator who approved it. `null` when `auto` mode did.
    pub approved_by: Option<String>,
    /// When it was last sent.
    pub sent_s: Option<f64>,
    /// Whether the provider may have it, although it has not said so.
    pub in_doubt: bool,
    /// The provider's name for its work on the report.
    pub operation: Option<String>,
    pub error: Option<String>,
}

/// One line of a case's timeline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Event {
    pub time_s: f64,
    /// `laggard`, or the name that an operator gave.
    pub by: String,
    /// The case's state afterwards.
    pub state: State,
    pub text: String,
}

/// What a case's page needs after the window has moved on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Snapshot {
    /// The host beside its peers, while it was slow.
    pub comparisons: Vec<Comparison>,
    pub steps_before: Vec<Step>,
    pub steps_after: Vec<Step>,
}

/// The snapshot of one attempt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct JobSnapshot {
    pub job: JobKey,
    pub snapshot: Snapshot,
}

/// A case with all that is kept about it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct CaseDetail {
    #[serde(flatten)]
    pub case: Case,
    /// Oldest first.
    pub timeline: Vec<Event>,
    /// Of the case's `job`.
    pub snapshot: Snapshot,
    /// Of the jobs in `also_slowed`.
    pub other_snapshots: Vec<JobSnapshot>,
    /// Other cases of the same GPUs or physical host, newest first.
    pub history: Vec<Case>,
    /// The latest results of this hardware's probes, whoever ran them, newest first.
    pub probe_results: Vec<ProbeRecord>,
}

/// Which cases to list. They come newest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[cfg_attr(feature = "clap", derive(clap::Args))]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CaseFilter {
    /// Ended cases too
    #[cfg_attr(feature = "clap", arg(long))]
    pub all: bool,
    /// Only this cluster's
    #[cfg_attr(feature = "clap", arg(long))]
    pub cluster: Option<String>,
    /// Only this host's
    #[cfg_attr(feature = "clap", arg(long))]
    pub host: Option<String>,
    /// Only this job's
    #[cfg_attr(feature = "clap", arg(long))]
    pub job: Option<String>,
    /// The most to list, up to 10,000 [default: 1,000]
    #[cfg_attr(feature = "clap", arg(long))]
    pub limit: Option<u32>,
}

/// What an operator can do with a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Move the job off its suspects, which restarts it.
    Test,
    /// File the report.
    Approve,
    /// End the case, and lift Laggard's cordon.
    Dismiss,
    /// Keep new work off the host, and probe it once it is idle.
    Probe,
}

/// Who asks for something, and why.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Order {
    /// A name for the timeline. `operator` if empty.
    pub by: String,
    pub reason: String,
    /// With `approve`: file although no test has confirmed the case.
    pub unconfirmed: bool,
}
