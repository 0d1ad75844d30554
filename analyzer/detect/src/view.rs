//! What the window holds, in the shapes that the page and the cases need.

use crate::result::JobKey;
use laggard_telemetry::report::Host;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A host as last heard from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostInfo {
    /// As its agent gave it, with `cluster` filled in.
    pub identity: Host,
    pub last_report_s: f64,
    /// In the order of their indices.
    pub gpu_uuids: Vec<String>,
    /// The distinct XID errors of the last day.
    pub xids: Vec<u32>,
    /// The jobs in its latest report.
    pub jobs: Vec<JobKey>,
}

/// A host's part in a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Member {
    pub host: String,
    pub ranks: Vec<u32>,
    pub gpus: Vec<u32>,
}

/// One measurement of the step time: a step or a few with timings, an estimate without.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Step {
    pub time_s: f64,
    pub step_s: f64,
}

/// Hosts by time. Columns split the time from `start_s` to `end_s` evenly.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HeatMap {
    pub start_s: f64,
    pub end_s: f64,
    /// What the cells measure, as a phrase.
    pub measure: String,
    /// Sorted by role, then by name.
    pub rows: Vec<HeatRow>,
}

/// One host of a [`HeatMap`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct HeatRow {
    pub host: String,
    /// Such as `stage 2 of 4` or `all ranks`.
    pub role: String,
    /// Percent by which its busiest rank worked longer than the job's median rank, or `null`.
    /// One bad host is a line, a heavy stage a band, and a rotating late rank scattered cells.
    pub cells: Vec<Option<i16>>,
}

/// One signal of one host beside its peers', over the columns of the job's [`HeatMap`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Comparison {
    pub signal: String,
    pub unit: String,
    pub start_s: f64,
    pub end_s: f64,
    pub host: Vec<Option<f32>>,
    /// The median of the peers.
    pub peers: Vec<Option<f32>>,
}

/// What a job does in one step, and how long that takes.
#[doc(hidden)]
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Equal for two runs whose steps make the same calls. Zero without timings.
    pub calls: u64,
    /// How many of its GPUs are of each model.
    pub gpu_models: std::collections::BTreeMap<String, usize>,
    pub step_s: f64,
    /// The part of the step in which the last rank does not wait.
    pub compute_s: Option<f64>,
    /// What a rank sends in a step or, without timings, a host.
    pub step_bytes: Option<f64>,
    /// A GPU's tensor cycles in a step, in millions. A larger batch has more, and a slow GPU has not.
    pub step_cycles: Option<f64>,
}

/// One GPU beside its peers over the window.
#[doc(hidden)]
#[derive(Clone, Debug, PartialEq)]
pub struct Standing {
    pub host: String,
    /// Empty if it is not known which GPU the rank has.
    pub gpu_uuid: String,
    /// How much longer than theirs its work takes: 0.02 is 2%.
    pub slower: f32,
}
