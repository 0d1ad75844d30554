//! The result document. Names in its sentences are as the agents sent them, so escape all of it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The most findings, and the most hosts that are not named, that are listed for a job.
pub(crate) const MAX_LISTED: usize = 256;

/// A number as the result gives it: to four decimals, or unknown.
pub(crate) fn rounded(value: f32) -> Option<f64> {
    const SCALE: f64 = 1e4;
    value.is_finite().then(|| (f64::from(value) * SCALE).round() / SCALE)
}

/// What `laggard analyze --json` and `GET /api/v1/jobs` give.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Document {
    pub jobs: Vec<JobResult>,
}

/// One attempt of one job in one cluster.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, ToSchema,
)]
pub struct JobKey {
    pub cluster: String,
    pub id: String,
    pub attempt: u32,
}

/// What is known of a job. Times are on the analyzer's clock, and unknown numbers are `null`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct JobResult {
    #[serde(flatten)]
    pub key: JobKey,
    pub verdict: Verdict,
    /// The verdict as a plain sentence.
    pub summary: String,
    /// What the operator should do.
    pub next_step: String,
    /// What the verdict rests on.
    pub signals: Vec<Signal>,
    pub hosts_without_data: Vec<String>,
    /// The median over the last minute, or the last ten steps if that is longer.
    pub step_time_s: Option<f64>,
    pub suspects: Vec<Suspect>,
    /// Hosts that are degraded or slow and are not accused.
    pub findings: Vec<Finding>,
    /// Up to 256 hosts that came under suspicion and are not accused, with the rule that decided.
    pub not_named: Vec<NotNamed>,
    /// Up to 16 ranks that others wait for, worst first. It is a measurement, and accuses nobody.
    pub late_ranks: Vec<LateRank>,
    /// Whatever weakens the answer, such as a short recording or lost calls.
    pub warnings: Vec<String>,
    /// In a hung job, the ranks that never arrived or made a different call.
    pub missing_ranks: Vec<MissingRank>,
    /// In a hung job, up to eight calls that ranks wait in, the one with most ranks first.
    pub stuck_in: Vec<StuckCall>,
    /// In a hung job, where up to four of the missing ranks are. Only the PyTorch hook gives these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub stacks: Vec<RankStack>,
    /// Where the hosts' time goes in the mean step. Only the PyTorch hook gives these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<PhaseTime>,
    /// How much longer the mean step is than it would be without what the verdict names.
    pub slowdown: Option<f64>,
    /// When the job got this verdict.
    pub since_s: f64,
    /// When the job's first data came.
    pub first_data_s: f64,
    /// When its latest data came.
    pub last_data_s: f64,
    pub host_count: usize,
    /// Its GPUs, or its ranks where those are more.
    pub gpu_count: usize,
    /// Equal for two attempts that communicate alike. `null` without timings.
    pub pattern: Option<u32>,
}

impl JobResult {
    /// Why a host of this job is a suspect, or is not one.
    pub fn why(&self, host: &str) -> NotNamed {
        let suspect = self.suspects.iter().find(|suspect| suspect.host == host);
        let finding = self.findings.iter().find(|finding| finding.host == host);
        let (rule, text) = if let Some(suspect) = suspect {
            ("suspect", format!("It is a suspect. {}", suspect.evidence.join(" ")))
        } else if let Some(listed) = self.not_named.iter().find(|listed| listed.host == host) {
            return listed.clone();
        } else if self.hosts_without_data.iter().any(|unseen| unseen == host) {
            ("no_data", "It is not named, because its data is missing.".into())
        } else if let Some(Finding { text, .. }) = finding {
            (
                "no_measured_cost",
                format!("{text} It is not named, because that is not seen to slow the job."),
            )
        } else if matches!(self.verdict, Verdict::Unknown | Verdict::Hung) {
            ("not_compared", format!("It could not be compared with its peers. {}", self.summary))
        } else {
            ("like_its_peers", "It is not named, because it is like its peers.".into())
        };
        NotNamed { host: host.into(), rule: rule.into(), text }
    }
}

/// Gives an enum its spelling in JSON, metrics and logs.
#[doc(hidden)]
#[macro_export]
macro_rules! named {
    ($(#[$meta:meta])* $kind:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        pub enum $kind { $($(#[$doc])* #[serde(rename = $name)] $variant,)* }

        impl $kind {
            /// Every value.
            pub const ALL: &[$kind] = &[$($kind::$variant,)*];

            /// The spelling in JSON.
            pub fn name(self) -> &'static str {
                match self { $($kind::$variant => $name,)* }
            }
        }
    };
}

named! {
    /// What is wrong with a job.
    #[derive(Default)]
    Verdict {
        /// A few hosts hold the job up. Only this verdict has suspects.
        Straggler = "straggler",
        /// Many hosts are slow, or all slowed together.
        Widespread = "widespread",
        /// Transfers slowed and no host can be named.
        Network = "network",
        /// The job's own shape costs it time.
        Workload = "workload",
        /// Ranks are alive and collectives do not advance.
        Hung = "hung",
        /// Seen well, and nothing found.
        Healthy = "healthy",
        /// Too little data, or no peers.
        #[default]
        Unknown = "unknown",
    }
}

named! {
    /// A kind of data.
    Signal {
        Timings = "timings",
        Gpu = "gpu",
        Nic = "nic",
        Cpu = "cpu",
    }
}

named! {
    /// Why a host is slow: `compute` where no counter shows it.
    #[derive(Default)]
    Cause {
        Gpu = "gpu",
        Cpu = "cpu",
        Network = "network",
        /// The rank is late only between steps, as when it waits for its batch.
        Input = "input",
        #[default]
        Compute = "compute",
    }
}

/// A host that holds its job up.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Suspect {
    pub host: String,
    /// As its agent gave it.
    pub instance_id: Option<String>,
    /// The slow ranks, where their numbers in the job are known.
    pub ranks: Vec<u32>,
    /// The indices of the slow GPUs, where they are known.
    pub gpus: Vec<u32>,
    pub cause: Cause,
    /// Whether a hardware or kernel counter shows the fault, beyond its effect on time.
    pub physical_evidence: bool,
    /// The mean step since the fault began, over what it would be without this host, less 1.
    pub job_slowdown: Option<f64>,
    /// How much longer than its peers it works in each step, in seconds.
    pub delay_s: Option<f64>,
    /// Seconds from the job's first data until the host was named.
    pub flagged_after_s: f64,
    /// Seconds from the job's first data until the fault began, as far as the window shows.
    pub onset_after_s: f64,
    pub evidence: Vec<String>,
    /// The detector knows no provider and leaves it empty. `laggard` fills it in.
    pub proposed_report: Option<ProposedReport>,
}

/// The body of a faulty-host report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct ProposedReport {
    pub disruption_schedule: String,
    pub fault_reasons: Vec<FaultReason>,
}

/// One reason in a [`ProposedReport`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct FaultReason {
    pub behavior: String,
    pub description: String,
}

impl ProposedReport {
    /// The report for a straggler.
    pub fn straggler() -> Self {
        let reason =
            FaultReason { behavior: "PERFORMANCE".into(), description: "straggler node".into() };
        ProposedReport { disruption_schedule: "IMMEDIATE".into(), fault_reasons: vec![reason] }
    }
}

/// Something wrong with a host that does not make it a suspect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Finding {
    pub host: String,
    pub cause: Cause,
    pub text: String,
}

/// Why a host is not a suspect.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct NotNamed {
    pub host: String,
    /// The rule that decided, such as `costs_too_little`. More may be added.
    pub rule: String,
    /// What was measured and why that does not name the host, as plain sentences.
    pub text: String,
}

impl NotNamed {
    pub(crate) const FOLLOWS_RANK: &str = "follows_rank";

    /// Whether the host holds the job up, and goes unnamed because its rank did so on another host.
    pub fn is_for_its_rank(&self) -> bool {
        self.rule == Self::FOLLOWS_RANK
    }
}

/// A rank that others wait for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct LateRank {
    pub rank: Option<u32>,
    /// Given where the rank is not known.
    pub pid: Option<u32>,
    pub host: String,
    /// How much later than its peers it is in one step, in seconds.
    pub late_s: f64,
    /// The share of steps in which it is the last to arrive.
    pub last_share: f64,
    /// Up to three kinds of call in which others wait for it, worst first. Only traces and dumps
    /// give these.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waited_in: Vec<WaitedCall>,
    /// Where its extra time goes. Only traces give this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub split: Option<TimeSplit>,
}

/// One kind of call in which other ranks wait for a late one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct WaitedCall {
    pub op: String,
    /// `null` where the files name no group.
    pub group: Option<String>,
    /// How much longer the others stay in these calls in one step, whether or not they compute
    /// meanwhile.
    pub wait_s: f64,
    /// The first 16 of the ranks that wait, and how many there are.
    pub ranks: Vec<u32>,
    pub rank_count: usize,
}

/// How much more of each step than its peers a rank spends on each thing, in seconds. Without GPU
/// kernels in the trace, only the data loader's part is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TimeSplit {
    /// In kernels and copies that do not communicate: the GPU.
    pub kernels_s: Option<f64>,
    /// In the data loader, with nothing for the GPU to do.
    pub data_loader_s: f64,
    /// With nothing for the GPU to do, for any other reason: the CPU.
    pub idle_gpu_s: Option<f64>,
}

/// A call that ranks of a hung job wait in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct StuckCall {
    /// The group's name where its source gave one, else its id in hexadecimal.
    pub group: String,
    pub op: String,
    pub seq: u64,
    /// How many ranks wait in it.
    pub ranks: usize,
    /// Whether they made it where the rest of their group made another.
    pub is_mismatch: bool,
    /// The size of its message. Only the PyTorch hook gives this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bytes: Option<u64>,
    /// The line of the job's code that made it. Only pickled Flight Recorder dumps give this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
}

/// A process that the rest of a hung job waits for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct MissingRank {
    pub host: String,
    pub rank: Option<u32>,
    /// Given where the rank is not known.
    pub pid: Option<u32>,
}

/// Where a rank's training thread is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct RankStack {
    pub host: String,
    pub rank: u32,
    /// Python's frames, innermost first, each as `FILE:LINE in FUNCTION`.
    pub frames: Vec<String>,
}

/// The seconds that one part of the mean step takes on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct PhaseTime {
    /// `data_loader`, `garbage_collection` or `checkpoint`. More may be added.
    pub phase: String,
    /// On the median rank.
    pub median_s: f64,
    /// On the rank where it takes longest, which is `rank`.
    pub most_s: f64,
    pub rank: u32,
}
