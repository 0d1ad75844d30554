//! The log entries that an evaluation calls for.

use crate::clock;
use crate::snapshot::Snapshot;
use laggard_cases_core::LogEntry;
use laggard_detect::result::{JobKey, JobResult, Suspect, Verdict};
use serde_json::{Value, json};
use std::collections::{BTreeMap, BTreeSet};

/// Half of the promised minute, so that an evaluation on the way may be late.
const DETECTION_EVERY_S: f64 = 30.0;
/// Keeps an entry well under the 256 KB that log services accept.
const MAX_HOSTS_IN_ENTRY: usize = 200;
const GOOGLE_PAYLOAD_TYPE: &str =
    "type.googleapis.com/ml.aitelemetry.performancedebugging.output.NetworkStragglersOutput";

/// Remembers when the last detection entry was written.
#[derive(Default)]
pub struct Journal {
    detection_s: Option<f64>,
}

impl Journal {
    /// One entry for each job whose verdict or suspects changed, and a detection entry if due.
    /// `moving_case` gives the case for which Laggard is moving an attempt.
    pub fn entries(
        &mut self,
        before: &Snapshot,
        now: &Snapshot,
        now_s: f64,
        moving_case: impl Fn(&JobKey) -> Option<i64>,
    ) -> Vec<LogEntry> {
        let accused = |job: &JobResult| {
            (job.verdict, job.suspects.iter().map(|it| it.host.clone()).collect::<BTreeSet<_>>())
        };
        warn_of_shared_names(before, now);
        let mut entries = Vec::new();
        for job in &now.document.jobs {
            let earlier = before.job(&job.key);
            if earlier.is_none_or(|earlier| accused(earlier) != accused(job)) {
                entries.push(verdict(job, earlier, now));
            }
        }
        let gone = before.document.jobs.iter().filter(|job| now.job(&job.key).is_none());
        entries.extend(gone.map(|job| ended(job, before, moving_case(&job.key))));

        if suspected(before).keys().ne(suspected(now).keys())
            || self.detection_s.is_none_or(|last_s| now_s - last_s >= DETECTION_EVERY_S)
        {
            self.detection_s = Some(now_s);
            entries.push(detection(now));
        }
        entries.into_iter().map(|entry| indexed(entry, now_s)).collect()
    }
}

fn warn_of_shared_names(before: &Snapshot, now: &Snapshot) {
    for state in &now.hosts {
        if let Some(given) = laggard_detect::shared_name(&state.host)
            && before.host(&state.cluster, &state.host).is_none()
        {
            tracing::warn!(
                cluster = state.cluster,
                host = given,
                kept_as = state.host,
                instance_id = state.instance_id,
                "agents on several machines give the same host name; give each its own --host"
            );
        }
    }
}

/// The entry with its time, and with what the store finds it by.
fn indexed(mut entry: Value, time_s: f64) -> LogEntry {
    entry["time"] = clock::format(time_s).into();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
    let named = |list: &Value, id: &str| -> Vec<_> {
        let hosts = list.as_array().into_iter().flatten();
        hosts.map(|host| (text(&host["host"]), text(&host[id]))).collect()
    };
    let nodes = named(&entry["suspectedStragglersDetection"]["nodes"], "instanceId");
    LogEntry {
        time_s,
        kind: text(&entry["kind"]),
        cluster: text(&entry["cluster"]),
        job_id: text(&entry["job_id"]),
        hosts: [named(&entry["hosts"], "instance_id"), nodes].concat(),
        json: entry.to_string(),
    }
}

/// Writes an entry to the log.
pub fn print(entry: &LogEntry) {
    tracing::info!(entry = entry.json);
}

fn verdict(job: &JobResult, earlier: Option<&JobResult>, snapshot: &Snapshot) -> Value {
    let named = [job].into_iter().chain(earlier).flat_map(|job| &job.suspects).map(|it| &it.host);
    let named = named
        .chain(job.missing_ranks.iter().map(|rank| &rank.host))
        .chain(job.findings.iter().map(|finding| &finding.host));
    let mut seen = BTreeSet::new();
    let hosts = named.filter(|host| seen.insert(*host)).take(MAX_HOSTS_IN_ENTRY).map(|host| {
        let instance_id = snapshot.host(&job.key.cluster, host).map(|it| &it.instance_id);
        json!({"host": host, "instance_id": instance_id.filter(|id| !id.is_empty())})
    });
    let calm = matches!(job.verdict, Verdict::Healthy | Verdict::Unknown | Verdict::Workload);
    json!({
        "kind": "verdict",
        "severity": if calm { "INFO" } else { "WARNING" },
        "message": job.summary,
        "cluster": job.key.cluster,
        "job_id": job.key.id,
        "attempt": job.key.attempt,
        "verdict": job.verdict,
        "previous_verdict": earlier.map(|job| job.verdict),
        "slowdown": job.slowdown,
        "step_time_s": job.step_time_s,
        "suspects": job.suspects.iter().take(MAX_HOSTS_IN_ENTRY).collect::<Vec<_>>(),
        "hosts": hosts.collect::<Vec<_>>(),
    })
}

fn ended(job: &JobResult, snapshot: &Snapshot, moving_case: Option<i64>) -> Value {
    let summary = match moving_case {
        Some(case) => format!("Laggard has stopped this attempt, to move the job for case {case}."),
        None => "The job has ended, or all of its hosts have gone silent.".into(),
    };
    let last = JobResult { key: job.key.clone(), summary, ..Default::default() };
    let mut entry = verdict(&last, Some(job), snapshot);
    entry["verdict"] = Value::Null;
    entry
}

/// By cluster and host: a host that slows two jobs is one suspect.
fn suspected(snapshot: &Snapshot) -> BTreeMap<(&str, &str), (&JobResult, &Suspect)> {
    snapshot.suspects().map(|it| ((&*it.0.key.cluster, &*it.1.host), it)).collect()
}

fn detection(snapshot: &Snapshot) -> Value {
    let suspects = suspected(snapshot);
    let (jobs, hosts) = (snapshot.document.jobs.len(), snapshot.hosts.len());
    let message =
        format!("Suspected stragglers: {}. Jobs: {jobs}. Hosts: {hosts}.", suspects.len());
    let nodes = suspects.values().take(MAX_HOSTS_IN_ENTRY * 5).map(|(job, suspect)| {
        json!({
            "instanceId": suspect.instance_id,
            "latencyMs": (suspect.delay_s.unwrap_or(0.0) * 1e3).round() as i64,
            "host": suspect.host,
            "cluster": job.key.cluster,
            "jobId": job.key.id,
        })
    });
    json!({
        "kind": "detection",
        "severity": "INFO",
        "message": message,
        "@type": GOOGLE_PAYLOAD_TYPE,
        "suspectedStragglersDetection":
            {"numNodes": suspects.len(), "nodes": nodes.collect::<Vec<_>>(), "message": message},
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use laggard_detect::result::Document;

    fn fleet(verdict: Verdict, suspects: &[&str]) -> Snapshot {
        let suspect = |host: &&str| Suspect { host: host.to_string(), ..Default::default() };
        let suspects = suspects.iter().map(suspect).collect();
        let job = JobResult { verdict, suspects, ..Default::default() };
        Snapshot { document: Document { jobs: vec![job] }, ..Default::default() }
    }

    #[test]
    fn a_quiet_fleet_gets_a_detection_entry_every_half_minute_and_nothing_else() {
        let (mut journal, calm) = (Journal::default(), fleet(Verdict::Healthy, &[]));
        let entries =
            (0..10).flat_map(|n| journal.entries(&calm, &calm, f64::from(n * 10), |_| None));
        let written: Vec<_> = entries.map(|entry| (entry.kind, entry.time_s)).collect();
        assert_eq!(written, [0.0, 30.0, 60.0, 90.0].map(|time_s| ("detection".into(), time_s)));
    }

    #[test]
    fn a_job_that_laggard_moves_is_not_said_to_have_ended() {
        let (slow, gone) = (fleet(Verdict::Straggler, &["a"]), Snapshot::default());
        let said = |case| Journal::default().entries(&slow, &gone, 0.0, |_| case).remove(0).json;
        assert!(
            said(None).contains("has ended") && said(Some(7)).contains("move the job for case 7")
        );
    }

    #[test]
    fn a_change_of_suspects_is_written_at_once_and_found_by_the_host_that_it_clears() {
        let [a, b] = [["a"], ["b"]].map(|hosts| fleet(Verdict::Straggler, &hosts));
        let mut journal = Journal::default();
        journal.entries(&a, &a, 0.0, |_| None);
        let entries = journal.entries(&a, &b, 10.0, |_| None);
        let hosts = |entry: &LogEntry| entry.hosts.iter().map(|it| &*it.0).collect::<String>();
        let written: Vec<_> = entries.iter().map(|entry| (&*entry.kind, hosts(entry))).collect();
        assert_eq!(written, [("verdict", "ba".into()), ("detection", "b".into())]);
    }
}
