//! A Job, JobSet or Kubeflow job, and whether it would outlive an eviction.
//!
//! When one rank goes, its peers fail too, so an eviction is taken to cost one failure of every pod.

use super::objects::{JOB_LABEL, JOBSET_LABEL, KUBEFLOW_LABEL, Pod};
use crate::command::plain_name;
use laggard_cases_core::outside::ActionError;
use serde_json::Value;

/// Those whose operator makes an evicted pod again.
const KUBEFLOW_KINDS: [&str; 5] = ["pytorchjob", "tfjob", "jaxjob", "xgboostjob", "paddlejob"];

/// The parts of a job's id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Workload<'a> {
    pub namespace: &'a str,
    pub kind: &'a str,
    pub name: &'a str,
}

impl<'a> Workload<'a> {
    pub fn parse(id: &'a str) -> Result<Self, ActionError> {
        match id.split('/').map(plain_name).collect::<Result<Vec<_>, _>>().as_deref() {
            Ok(&[namespace, kind, name]) => Ok(Workload { namespace, kind, name }),
            _ => Err(ActionError::Refused(format!(
                "job {id:?} is not NAMESPACE/KIND/NAME: start its agents with --kubernetes"
            ))),
        }
    }

    fn is_kubeflow(&self) -> bool {
        KUBEFLOW_KINDS.contains(&self.kind)
    }

    /// Narrows a listing of the namespace to its pods, where its kind is known.
    pub fn selector(&self) -> String {
        match self.kind {
            "job" => format!("{JOB_LABEL}={}", self.name),
            "jobset" => format!("{JOBSET_LABEL}={}", self.name),
            _ if self.is_kubeflow() => format!("{KUBEFLOW_LABEL}={}", self.name),
            _ => String::new(),
        }
    }

    /// Where its object is, if Laggard knows the kind.
    pub fn path(&self) -> Option<String> {
        let Workload { namespace, kind, name } = self;
        let group = match *kind {
            "job" => "batch/v1",
            "jobset" => "jobset.x-k8s.io/v1alpha2",
            _ if self.is_kubeflow() => "kubeflow.org/v1",
            _ => return None,
        };
        Some(format!("/apis/{group}/namespaces/{namespace}/{kind}s/{name}"))
    }

    /// Why an eviction could end it for good.
    pub fn danger(&self, object: &Value, pods: &[Pod]) -> Option<String> {
        match self.kind {
            "job" => job_danger(object, pods),
            "jobset" => jobset_danger(object),
            _ if pods.iter().any(|pod| pod.spec.restart_policy == "Never") => {
                Some("its restartPolicy lets one failed replica end it".into())
            }
            _ => restart_danger(object["spec"]["runPolicy"]["backoffLimit"].as_u64()?, pods),
        }
    }
}

pub fn has_ended(object: &Value) -> bool {
    let ends = ["Complete", "Completed", "Succeeded", "Failed"];
    items(&object["status"]["conditions"])
        .any(|c| c["status"] == "True" && ends.iter().any(|end| c["type"] == *end))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn job_danger(job: &Value, pods: &[Pod]) -> Option<String> {
    let spec = &job["spec"];
    if spec["template"]["spec"]["nodeName"].is_string() {
        return Some("its pods name their node".into());
    }
    if failure_policy_may_end(&spec["podFailurePolicy"]["rules"]) {
        return Some("a rule of its podFailurePolicy could end it".into());
    }
    if let Some(limit) = spec["backoffLimitPerIndex"].as_u64() {
        let key = "batch.kubernetes.io/job-index-failure-count";
        let failures = |pod: &Pod| pod.metadata.annotation(key)?.parse::<u64>().ok();
        if pods.iter().any(|pod| failures(pod).unwrap_or(0) >= limit) {
            return Some(format!("an index has used up its backoffLimitPerIndex of {limit}"));
        }
    }
    let limit = spec["backoffLimit"].as_u64().unwrap_or(0);
    let (failed, count) = (job["status"]["failed"].as_u64().unwrap_or(0), pods.len() as u64);
    if failed.saturating_add(count) > limit {
        return Some(format!(
            "its backoffLimit is {limit}, {failed} pods have failed, and {count} more could"
        ));
    }
    restart_danger(limit, pods)
}

/// Containers that restart in place count against the limit too, and end the job on reaching it.
fn restart_danger(limit: u64, pods: &[Pod]) -> Option<String> {
    let in_place = pods.iter().filter(|pod| pod.spec.restart_policy != "Never");
    let restarts: u64 = in_place.map(|pod| pod.container_restarts() + 1).sum();
    (restarts > 0 && restarts >= limit).then(|| {
        format!("its backoffLimit is {limit}, and its containers could reach {restarts} restarts")
    })
}

/// The first rule that matches decides. The evicted pod has the condition `DisruptionTarget`, and
/// its peers exit as after an exception, an abort or a signal to stop.
fn failure_policy_may_end(rules: &Value) -> bool {
    let matches = |rule: &Value, evicted: bool, code: u64| {
        let codes = &rule["onExitCodes"];
        let listed = items(&codes["values"]).any(|value| *value == code);
        let disrupted = |c: &Value| c["type"] == "DisruptionTarget" && c["status"] != "False";
        (codes.is_object() && listed == (codes["operator"] == "In"))
            || (evicted && items(&rule["onPodConditions"]).any(disrupted))
    };
    let mut fates = [true, false].into_iter().flat_map(|evicted| {
        [1, 134, 137, 143].map(|code| items(rules).find(|rule| matches(rule, evicted, code)))
    });
    fates.any(|rule| rule.is_some_and(|r| r["action"] == "FailJob" || r["action"] == "FailIndex"))
}

fn jobset_danger(jobset: &Value) -> Option<String> {
    let policy = &jobset["spec"]["failurePolicy"];
    let (status, limit) = (&jobset["status"], policy["maxRestarts"].as_u64().unwrap_or(0));
    let counted = status["restartsCountTowardsMax"].as_u64();
    // The count is left out while it is 0, and by versions that have no rules.
    let unruled = status["restarts"].as_u64().filter(|_| policy["rules"].is_null());
    let used = counted.or(unruled).unwrap_or(0);
    let spent = (used >= limit).then(|| format!("it has used {used} of its {limit} maxRestarts"));
    for rule in items(&policy["rules"]) {
        let reasons: Vec<_> = items(&rule["onJobFailureReasons"]).collect();
        if !reasons.is_empty() && reasons.iter().all(|reason| *reason == "DeadlineExceeded") {
            continue;
        }
        match rule["action"].as_str().unwrap_or_default() {
            "FailJobSet" => return Some("a rule of its failurePolicy could end it".into()),
            action if action.ends_with("IgnoreMaxRestarts") => {}
            _ if spent.is_some() => return spent,
            _ => {}
        }
        let narrowing = ["onJobFailureMessagePatterns", "targetReplicatedJobs"];
        if reasons.is_empty() && narrowing.iter().all(|key| items(&rule[key]).next().is_none()) {
            return None;
        }
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn danger(kind: &str, object: Value, restart_policy: &str, restarts: u32) -> String {
        let pod = json!({
            "metadata": {"annotations": {"batch.kubernetes.io/job-index-failure-count": "1"}},
            "spec": {"restartPolicy": restart_policy},
            "status": {"containerStatuses": [{"restartCount": restarts}]},
        });
        let pods: Vec<Pod> = serde_json::from_value(json!([pod, pod, pod, pod])).unwrap();
        Workload { namespace: "ml", kind, name: "a" }
            .danger(&object, &pods)
            .unwrap_or("safe".into())
    }

    #[test]
    fn an_id_cannot_reach_another_path_or_widen_a_selector() {
        assert_eq!(Workload::parse("ml/job/a.b").unwrap().selector(), format!("{JOB_LABEL}=a.b"));
        for id in ["4711", "ml/job", "ml/job/a/b", "ml/job/..", "ml/job/a,b=c", "ml//a", "a/b/c?d"]
        {
            assert!(Workload::parse(id).is_err(), "{id}");
        }
    }

    #[test]
    fn a_job_needs_room_for_every_pod_to_fail_once() {
        let job = |failed: u32| json!({"spec": {"backoffLimit": 6}, "status": {"failed": failed}});
        assert_eq!(danger("job", job(2), "Never", 0), "safe");
        assert!(danger("job", job(3), "Never", 0).contains("3 pods have failed"));
        assert_eq!(danger("job", job(0), "OnFailure", 0), "safe");
        assert!(danger("job", job(0), "OnFailure", 1).contains("8 restarts"));
        let indexed = |n: u32| json!({"spec": {"backoffLimit": 99, "backoffLimitPerIndex": n}});
        assert_eq!(danger("job", indexed(2), "Never", 0), "safe");
        assert!(danger("job", indexed(1), "Never", 0).contains("backoffLimitPerIndex"));
    }

    #[test]
    fn a_pod_failure_policy_is_read_in_order() {
        let disrupted =
            |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]});
        let exits = |action, operator, codes: &[u8]| {
            let codes = json!({"operator": operator, "values": codes});
            json!({"action": action, "onExitCodes": codes})
        };
        for (rules, ends) in [
            (json!(null), false),
            (json!([disrupted("FailJob")]), true),
            (json!([disrupted("Ignore"), exits("FailJob", "In", &[42])]), false),
            (json!([disrupted("Ignore"), exits("FailIndex", "In", &[1])]), true),
            (json!([exits("FailJob", "NotIn", &[143])]), true),
            (json!([exits("Count", "NotIn", &[42]), disrupted("FailJob")]), false),
        ] {
            assert_eq!(failure_policy_may_end(&rules), ends, "{rules}");
        }
    }

    #[test]
    fn a_jobset_needs_a_restart_left_and_no_rule_that_fails_it() {
        let free = json!({"action": "RestartJobSetAndIgnoreMaxRestarts"});
        let narrow = json!({"action": free["action"], "targetReplicatedJobs": ["leader"]});
        let fail = json!({"action": "FailJobSet"});
        let late = json!({"action": "FailJobSet", "onJobFailureReasons": ["DeadlineExceeded"]});
        for (policy, expected) in [
            (json!(null), "2 of its 0"),
            (json!({"maxRestarts": 3}), "safe"),
            (json!({"maxRestarts": 2}), "2 of its 2"),
            (json!({"rules": [free, fail]}), "safe"),
            (json!({"rules": [narrow]}), "2 of its 0"),
            (json!({"maxRestarts": 3, "rules": [narrow, fail]}), "a rule"),
            (json!({"maxRestarts": 3, "rules": [late]}), "safe"),
        ] {
            let status = json!({"restarts": 5, "restartsCountTowardsMax": 2});
            let jobset = json!({"spec": {"failurePolicy": policy}, "status": status});
            assert!(danger("jobset", jobset, "Never", 0).contains(expected), "{policy}");
        }
    }

    #[test]
    fn a_kubeflow_job_needs_replicas_that_restart() {
        assert_eq!(danger("pytorchjob", json!({}), "OnFailure", 9), "safe");
        assert!(danger("pytorchjob", json!({}), "Never", 0).contains("restartPolicy"));
        let limited = json!({"spec": {"runPolicy": {"backoffLimit": 4}}});
        assert!(danger("pytorchjob", limited, "OnFailure", 0).contains("backoffLimit is 4"));
    }
}
