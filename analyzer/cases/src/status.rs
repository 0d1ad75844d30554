//! The state of automation, for the page and for metrics.

use crate::case::{ReportStatus, State};
use crate::config::{Mode, TestPolicy};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use utoipa::ToSchema;

/// What `GET /api/v1/automation` gives. All but the last two fields are as last read from the store.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Status {
    pub mode: Mode,
    pub test: TestPolicy,
    pub scheduler: Option<String>,
    pub provider: Option<String>,
    /// What a report to that provider does to a host.
    pub report_consequence: Option<String>,
    /// The oldest of `pauses`.
    pub paused: Option<Stop>,
    /// Actions go on once each has been ended.
    pub pauses: Vec<Stop>,
    /// The tripped breakers, by cluster.
    pub breakers: BTreeMap<String, Stop>,
    /// A host may have several, and is free once each has been released.
    pub holds: Vec<Hold>,
    /// How many cases are in each state.
    pub cases: BTreeMap<State, u64>,
    /// How many open cases have a report of each status.
    pub reports: BTreeMap<ReportStatus, u64>,
    /// Reports sent in the last 24 hours.
    pub reports_today: u64,
    pub max_reports_per_day: u64,
    /// Hosts that Laggard has cordoned.
    pub cordoned: u64,
    pub max_cordoned_hosts: u64,
    /// Cases with a step that Laggard has given up on, or that it keeps failing to undo.
    pub stuck: u64,
    /// The clusters whose cases this analyzer acts on.
    pub acting_on: Vec<String>,
    /// Why the store cannot be used. Nothing is done outside meanwhile.
    pub store_error: Option<String>,
    /// Log entries that could not be stored, since this analyzer started.
    pub logs_dropped: u64,
}

/// Who stopped something, when and why.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Stop {
    /// Tells it from all other holds, pauses and breakers.
    pub id: u64,
    pub by: String,
    pub since_s: f64,
    pub reason: String,
}

/// A host that Laggard must leave as it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Hold {
    pub cluster: String,
    pub host: String,
    #[serde(flatten)]
    pub stop: Stop,
}
