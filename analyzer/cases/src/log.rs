//! The entries that `laggard logs` answers from.

use crate::case::Event;
use crate::record::Record;
use serde::{Deserialize, Serialize};
use serde_json::json;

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

impl LogEntry {
    pub(crate) fn of_case(record: &Record, event: &Event) -> LogEntry {
        let case = record.view();
        let instance_id =
            case.instance.as_ref().map(|instance| &instance.id).filter(|id| !id.is_empty());
        let instance_id = instance_id.unwrap_or(&case.hardware.instance_id);
        let severity = if case.problem.is_some() { "WARNING" } else { "NOTICE" };
        let fields = json!({
            "case": case.id,
            "state": event.state,
            "job_id": case.job.id,
            "attempt": case.job.attempt,
            "host": case.host,
            "instance_id": Some(instance_id).filter(|id| !id.is_empty()),
            "report": case.report.as_ref().map(|report| report.status),
        });
        LogEntry {
            job_id: case.job.id.clone(),
            hosts: vec![(case.host.clone(), instance_id.clone())],
            ..LogEntry::new("case", severity, &case.cluster, event, fields)
        }
    }

    pub(crate) fn of_automation(cluster: &str, host: Option<&String>, event: &Event) -> LogEntry {
        LogEntry {
            hosts: host.map(|host| (host.clone(), String::new())).into_iter().collect(),
            ..LogEntry::new("automation", "NOTICE", cluster, event, json!({"host": host}))
        }
    }

    fn new(
        kind: &str,
        severity: &str,
        cluster: &str,
        event: &Event,
        mut line: serde_json::Value,
    ) -> Self {
        let time = timestamp(event.time_s);
        let common = [
            ("time", time.as_str()),
            ("severity", severity),
            ("logging.googleapis.com/severity", severity),
            ("kind", kind),
            ("cluster", cluster),
            ("by", &event.by),
            ("message", &event.text),
        ];
        for (key, value) in common {
            line[key] = value.into();
        }
        let (kind, cluster, json) = (kind.into(), cluster.into(), line.to_string());
        LogEntry { time_s: event.time_s, kind, cluster, json, ..LogEntry::default() }
    }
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
pub fn timestamp(time_s: f64) -> String {
    jiff::Timestamp::from_second(time_s as i64).unwrap_or_default().to_string()
}
