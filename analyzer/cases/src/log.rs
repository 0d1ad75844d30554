//! The entries that `laggard logs` answers from.

use serde::{Deserialize, Serialize};

/// One line of the log, with what it can be found by.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LogEntry {
    pub time_s: f64,
    /// `verdict`, `detection`, `case` or `automation`.
    pub kind: String,
    /// Empty if it concerns none, like `job_id`.
    pub cluster: String,
    pub job_id: String,
    /// The hosts that it concerns, each with its instance id or an empty text.
    pub hosts: Vec<(String, String)>,
    /// The line: one JSON object.
    pub json: String,
}

/// Which entries to give: the newest `limit` that match, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize, utoipa::IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LogFilter {
    pub kind: Option<String>,
    pub cluster: Option<String>,
    pub job_id: Option<String>,
    pub host: Option<String>,
    pub instance_id: Option<String>,
    pub since_s: Option<f64>,
    pub until_s: Option<f64>,
    /// 1,000 by default, and 10,000 at most.
    pub limit: Option<u32>,
}

/// A time in RFC 3339, to the second.
pub(crate) fn timestamp(time_s: f64) -> String {
    jiff::Timestamp::from_second(time_s as i64).unwrap_or_default().to_string()
}
