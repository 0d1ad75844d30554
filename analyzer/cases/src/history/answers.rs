//! Questions to the history, and its answers, as the API has them.

use crate::case::Case;
use crate::error::Error;
use crate::hardware::Hardware;
use crate::probe::ProbeRecord;
use crate::rules::DAY_S;
use laggard_detect::result::{JobKey, Verdict};
use laggard_detect::view::{HeatMap, Step};
use laggard_history::rerun::Rerun;
use laggard_history::slow_gpus::SlowGpu;
use laggard_history::{LossCause, LossRate, Spell};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::{IntoParams, ToSchema};

/// The year 5138: far enough, and small enough for hours to be counted exactly.
const LAST_TIME_S: f64 = 1e11;

/// From one time to a later one.
pub(crate) type TimeRange = (f64, f64);

fn range(
    since_s: Option<f64>,
    until_s: Option<f64>,
    now_s: f64,
    usual_s: f64,
) -> Result<TimeRange, Error> {
    let until_s = until_s.unwrap_or(now_s);
    let since_s = since_s.unwrap_or(until_s - usual_s);
    match [since_s, until_s].iter().all(|time_s| time_s.abs() < LAST_TIME_S) {
        false => Err(Error::Invalid("times are seconds since 1970".into())),
        true if since_s > until_s => {
            Err(Error::Invalid("the time range ends before it starts".into()))
        }
        true => Ok((since_s, until_s)),
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SearchQuery {
    /// By default, a day before `until_s`.
    pub since_s: Option<f64>,
    /// By default, now.
    pub until_s: Option<f64>,
    /// Any part of a job's id, or of a host's name, instance id or GPU UUID, in any letter case.
    pub find: String,
}

impl SearchQuery {
    pub(super) fn range(&self, now_s: f64) -> Result<TimeRange, Error> {
        range(self.since_s, self.until_s, now_s, DAY_S)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunQuery {
    /// The run's number. Without it, the latest run that has the next three.
    pub run: Option<i64>,
    /// `default` if left out.
    pub cluster: Option<String>,
    pub id: Option<String>,
    pub attempt: Option<u32>,
    /// A spell's `view`, or 0 for the last look. By default the costliest incident's, else 0.
    pub view: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HostQuery {
    /// The machine's number. Without it, the latest machine that has the next two.
    pub machine: Option<i64>,
    /// `default` if left out.
    pub cluster: Option<String>,
    pub host: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ReportQuery {
    /// By default, a week before `until_s`.
    pub since_s: Option<f64>,
    /// By default, now.
    pub until_s: Option<f64>,
    /// By default, all.
    pub cluster: Option<String>,
}

impl ReportQuery {
    pub(super) fn range(&self, now_s: f64) -> Result<TimeRange, Error> {
        range(self.since_s, self.until_s, now_s, 7.0 * DAY_S)
    }
}

/// One attempt of one job, past or running.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Run {
    /// Its number in the store.
    pub run: i64,
    #[serde(flatten)]
    pub key: JobKey,
    pub start_s: f64,
    pub end_s: f64,
    pub host_count: usize,
    pub gpu_count: usize,
    /// That of its costliest spell, like `summary`.
    pub verdict: Verdict,
    pub summary: String,
    /// The median over its life.
    pub step_time_s: Option<f64>,
    pub lost_gpu_hours: f64,
    pub rerun: Option<Rerun>,
    /// The case for which Laggard moved it off its suspects.
    pub moved_by_case: Option<i64>,
    /// Oldest first. A search gives the latest 16 in its time range.
    pub spells: Vec<Spell>,
}

/// A run with all that is kept of it, but for its views.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct PastRun {
    #[serde(flatten)]
    pub run: Run,
    pub life: WholeLife,
    pub hosts: Vec<String>,
}

/// A run from its start to its end, at a coarse grain.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct WholeLife {
    pub steps: Vec<Step>,
    pub losses: Vec<LossRate>,
    pub heat_map: Option<HeatMap>,
}

/// A job's page as it was at `time_s`.
#[derive(Clone, Debug)]
pub struct KeptView {
    pub number: u32,
    pub time_s: f64,
    pub view: serde_json::Map<String, serde_json::Value>,
}

/// A machine, under its latest name.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct FoundHost {
    /// `null` for a host that is reporting and has had no job.
    pub machine: Option<i64>,
    pub cluster: String,
    pub host: String,
    pub instance_id: String,
    pub last_seen_s: f64,
}

/// What a search finds.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Found {
    /// Up to 200 that overlap the time range, the latest first.
    pub runs: Vec<Run>,
    /// Whether there are more.
    pub more: bool,
    /// Up to 50 of each that match `find`. Empty without it.
    pub hosts: Vec<FoundHost>,
    pub cases: Vec<Case>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HostName {
    pub cluster: String,
    pub host: String,
}

/// A machine's part in one run.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct HostJob {
    pub run: i64,
    #[serde(flatten)]
    pub key: JobKey,
    pub start_s: f64,
    pub end_s: f64,
    /// Its name then.
    pub host: String,
    /// How much longer than its peers' its slowest GPU's work took. `null` if it had too few peers.
    pub slower: Option<f64>,
    pub suspected: bool,
    pub findings: Vec<String>,
}

/// One piece of hardware, across its jobs and its names.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct HostRecord {
    /// `null` for a host that has had no job.
    pub machine: Option<i64>,
    pub cluster: String,
    pub host: String,
    pub hardware: Hardware,
    /// Oldest first.
    pub names: Vec<HostName>,
    /// In a job.
    pub last_seen_s: Option<f64>,
    pub slow_gpus: Vec<SlowGpu>,
    /// What it has cost as a suspect.
    pub lost_gpu_hours: f64,
    /// The latest 200, newest first.
    pub jobs: Vec<HostJob>,
    pub cases: Vec<Case>,
    pub probes: Vec<ProbeRecord>,
    /// Other hardware that has had its name.
    pub namesakes: Vec<FoundHost>,
}

/// GPU-hours for each cause.
pub type Lost = BTreeMap<LossCause, f64>;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Period {
    pub start_s: f64,
    pub end_s: f64,
    #[schema(value_type = BTreeMap<LossCause, f64>)]
    pub lost_gpu_hours: Lost,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct CostlyJob {
    pub run: i64,
    #[serde(flatten)]
    pub key: JobKey,
    #[schema(value_type = BTreeMap<LossCause, f64>)]
    pub lost_gpu_hours: Lost,
    pub total_lost_gpu_hours: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct Offender {
    pub machine: i64,
    pub cluster: String,
    pub host: String,
    /// The attempts that it slowed.
    pub jobs: u64,
    pub lost_gpu_hours: f64,
}

/// What was lost in some time. Each list has 50 at most.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct LossReport {
    pub since_s: f64,
    pub until_s: f64,
    /// Of all the jobs that ran.
    pub gpu_hours: f64,
    #[schema(value_type = BTreeMap<LossCause, f64>)]
    pub lost_gpu_hours: Lost,
    pub total_lost_gpu_hours: f64,
    /// What moved jobs would have gone on losing, less the time for which they stood still.
    pub won_back_gpu_hours: f64,
    pub moves: u64,
    /// Up to 100, of whole hours but for the first and the last.
    pub periods: Vec<Period>,
    /// Worst first.
    pub jobs: Vec<CostlyJob>,
    /// Those that slowed most jobs first.
    pub hosts: Vec<Offender>,
    /// As of now, among the machines that have had a job since `since_s`. Slowest first.
    pub slow_gpus: Vec<SlowGpu>,
    /// Runs that were slower than earlier ones of their work, the latest first.
    pub slower_runs: Vec<Run>,
}

/// When agents were last heard, and how many.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
pub struct LastHeard {
    pub time_s: f64,
    pub host_count: u64,
}

/// What the fleet's view and the metrics need.
#[derive(Clone, Debug, Default)]
pub struct HistoryStatus {
    pub last_heard: Option<LastHeard>,
    /// By cluster, all the GPU-seconds that have ever been lost to each cause, and with none won back.
    pub totals: BTreeMap<String, BTreeMap<Option<LossCause>, f64>>,
    /// Those of the running jobs that are slower than earlier runs.
    pub slower: BTreeMap<JobKey, Rerun>,
}
