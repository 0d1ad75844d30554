//! Whether a job outlives being suspended, and what it loses.
//!
//! To suspend a Job, its controller takes the tracking finalizer off each pod and then deletes it,
//! so that it counts as neither failed nor succeeded. Kubeflow's training operator deletes the pods
//! whatever the `cleanPodPolicy`, and judges none while the job is suspended. This module holds the
//! exceptions. When one rank goes its peers fail too, perhaps before they are told to stop.

use super::objects::{Pod, items, text};
use super::workload::{Controller, Workload};
use serde_json::Value;
use std::collections::BTreeSet;

/// How ranks exit: after an exception, an abort, SIGKILL and SIGTERM.
const EXIT_CODES: [u64; 4] = [1, 134, 137, 143];
/// The pods that the Job controller stops at once: two requests each, in its default burst of 30.
const PODS_STOPPED_AT_ONCE: usize = 15;
const DEFAULT_BACKOFF_LIMIT: u64 = 6;

/// How a suspension could end a job. The text follows "because".
#[derive(Debug, PartialEq)]
pub enum Hazard {
    /// In the ordinary course of things.
    Fatal(String),
    /// Only if the job loses a race. Every preemption by Kueue runs the same risk.
    Race(String),
}

/// `pods` are the job's active pods.
pub fn hazard(workload: &Workload, pods: &[Pod]) -> Option<Hazard> {
    let spec = &workload.object["spec"];
    match workload.controller {
        Controller::Job => job_hazard(spec, pods),
        Controller::JobSet => jobset_hazard(&workload.object, pods),
        Controller::TrainingOperator => Some(Hazard::Race(
            "many trainers exit 0 on SIGTERM, and Kubeflow takes that for the job's success if \
             it is resumed, by anyone, before its pods have gone"
                .into(),
        )),
        Controller::MpiOperator => {
            let limit = backoff_limit(&spec["runPolicy"]);
            let restarts = pods.iter().map(Pod::container_restarts).max().unwrap_or(0);
            (restarts + 1 >= limit).then(|| {
                Hazard::Race(format!(
                    "its launcher can fail as the workers stop, and its backoffLimit is {limit}"
                ))
            })
        }
        _ => None,
    }
}

fn backoff_limit(spec: &Value) -> u64 {
    spec["backoffLimit"].as_u64().unwrap_or(DEFAULT_BACKOFF_LIMIT)
}

fn job_hazard(spec: &Value, pods: &[Pod]) -> Option<Hazard> {
    if failure_policy_may_end(&spec["podFailurePolicy"]["rules"]) {
        let why = "a rule of its podFailurePolicy could end it as its pods exit";
        return Some(Hazard::Fatal(why.into()));
    }
    // Containers that restart in place count against the limit even while the Job is suspended.
    let (limit, in_place) =
        (backoff_limit(spec), spec["template"]["spec"]["restartPolicy"] == "OnFailure");
    let restarts: u64 = pods.iter().map(|pod| pod.container_restarts() + 1).sum();
    (in_place && pods.len() > PODS_STOPPED_AT_ONCE && restarts >= limit).then(|| {
        Hazard::Race(format!(
            "its backoffLimit is {limit}, and its containers could reach {restarts} restarts \
             before the last is stopped"
        ))
    })
}

/// The Job controller holds every failed pod against these rules, with or without its finalizer.
/// The first rule that matches decides. A deleted pod has no condition `DisruptionTarget`.
fn failure_policy_may_end(rules: &Value) -> bool {
    EXIT_CODES.iter().any(|&code| {
        let matched = items(rules).find(|rule| {
            let codes = &rule["onExitCodes"];
            let listed = items(&codes["values"]).any(|value| *value == code);
            codes.is_object() && listed == (codes["operator"] == "In")
        });
        matched.is_some_and(|rule| rule["action"] == "FailJob" || rule["action"] == "FailIndex")
    })
}

/// The specs that a JobSet makes its Jobs from.
fn child_specs(jobset: &Value) -> impl Iterator<Item = &Value> {
    items(&jobset["spec"]["replicatedJobs"]).map(|job| &job["template"]["spec"])
}

fn jobset_hazard(jobset: &Value, pods: &[Pod]) -> Option<Hazard> {
    if let Some(why) = in_place_restarts_spent(jobset) {
        return Some(Hazard::Fatal(why));
    }
    // With a restart to spare, the JobSet outlives any of its Jobs.
    let no_restart = why_no_restart(jobset)?;
    let mut race = None;
    for spec in child_specs(jobset) {
        match job_hazard(spec, pods) {
            Some(Hazard::Fatal(why)) => {
                return Some(Hazard::Fatal(format!("{why}, and {no_restart}")));
            }
            Some(Hazard::Race(why)) => race = Some(why),
            None => {}
        }
    }
    let owners = pods.iter().flat_map(|pod| &pod.metadata.owner_references);
    let jobs = owners.map(|owner| &owner.name).collect::<BTreeSet<_>>().len();
    let is_brittle = |spec: &Value| {
        let per_index = spec["backoffLimitPerIndex"].as_u64();
        let size = spec["parallelism"].as_u64().unwrap_or(1);
        per_index.map_or(backoff_limit(spec) < size, |limit| limit == 0)
    };
    if jobs > 1 && child_specs(jobset).any(is_brittle) {
        race = Some(format!(
            "its {jobs} Jobs are suspended one by one, so one can fail as another's pods stop"
        ));
    }
    race.map(|why| Hazard::Race(format!("{why}, and {no_restart}")))
}

/// Under the strategy `InPlaceRestart` a new pod takes the next attempt, whatever stopped the old.
fn in_place_restarts_spent(jobset: &Value) -> Option<String> {
    let (policy, status) = (&jobset["spec"]["failurePolicy"], &jobset["status"]);
    let count = |value: &Value| value.as_u64().unwrap_or(0);
    let free = count(&status["restarts"]).saturating_sub(count(&status["restartsCountTowardsMax"]));
    let used = count(&status["currentInPlaceRestartAttempt"]).saturating_sub(free);
    let limit = count(&policy["maxRestarts"]);
    (restarts_in_place(jobset) && used >= limit)
        .then(|| format!("it restarts in place, and has used {used} of its {limit} maxRestarts"))
}

fn restarts_in_place(jobset: &Value) -> bool {
    jobset["spec"]["failurePolicy"]["restartStrategy"] == "InPlaceRestart"
}

/// Why the failure of one of its Jobs could end a JobSet.
fn why_no_restart(jobset: &Value) -> Option<String> {
    let policy = &jobset["spec"]["failurePolicy"];
    let (status, limit) = (&jobset["status"], policy["maxRestarts"].as_u64().unwrap_or(0));
    let counted = status["restartsCountTowardsMax"].as_u64();
    // The count is left out while it is 0, and by versions that have no rules.
    let unruled = status["restarts"].as_u64().filter(|_| policy["rules"].is_null());
    let of_single_jobs = items(&status["replicatedJobsStatus"])
        .flat_map(|job| items(&job["jobRestartsCountTowardsMax"]))
        .filter_map(Value::as_u64);
    let used = of_single_jobs.fold(counted.or(unruled).unwrap_or(0), u64::saturating_add);
    let spent = (used >= limit).then(|| format!("it has used {used} of its {limit} maxRestarts"));
    for rule in items(&policy["rules"]) {
        let reasons: Vec<_> = items(&rule["onJobFailureReasons"]).collect();
        if !reasons.is_empty() && reasons.iter().all(|reason| *reason == "DeadlineExceeded") {
            continue;
        }
        match text(&rule["action"]) {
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

/// What a suspension does to a job's own limits, as sentences.
pub fn limits_touched(workload: &Workload, outermost: &Workload) -> Vec<String> {
    let (object, mut losses) = (&workload.object, Vec::new());
    let own = [&object["spec"], &object["spec"]["runPolicy"], &outermost.object["spec"]];
    if own.into_iter().chain(child_specs(object)).any(|it| it["activeDeadlineSeconds"].is_u64()) {
        losses.push("Its activeDeadlineSeconds are counted afresh.".into());
    }
    if restarts_in_place(object) {
        losses.push("It uses one of its maxRestarts.".into());
    } else if child_specs(object).any(|it| failure_policy_may_end(&it["podFailurePolicy"]["rules"]))
    {
        losses.push("Its podFailurePolicy may cost it one of its maxRestarts.".into());
    }
    losses
}

/// The files that a job's pods may have written and will not find again, as sentences.
pub fn files_lost(pods: &[Pod]) -> Vec<String> {
    let (mut scratch, mut on_host) = (BTreeSet::new(), BTreeSet::new());
    for pod in pods {
        let mounts = pod.spec.containers.iter().flat_map(|it| &it.volume_mounts);
        for mount in mounts.filter(|it| !it.read_only && !it.mount_path.starts_with("/dev")) {
            for volume in items(&pod.spec.volumes).filter(|it| it["name"] == *mount.name) {
                if volume["emptyDir"].is_object() || volume["ephemeral"].is_object() {
                    scratch.insert(&*mount.mount_path);
                } else if volume["hostPath"].is_object() {
                    on_host.insert(&*mount.mount_path);
                }
            }
        }
    }
    let fates = [
        (scratch, "are deleted with its pods"),
        (on_host, "stay on their nodes, and any rank may come back on another"),
    ];
    let sentence = |(paths, fate)| format!("Its files in {} {fate}.", super::listed(paths));
    fates.into_iter().filter(|(paths, _)| !paths.is_empty()).map(sentence).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// The hazard to a job of `count` pods, which belong to `jobs` Jobs.
    fn judge(controller: Controller, object: Value, count: usize, jobs: usize) -> String {
        let pod = |index: usize| {
            let owners = json!([{"kind": "Job", "name": (index % jobs).to_string()}]);
            serde_json::from_value(json!({"metadata": {"ownerReferences": owners}})).unwrap()
        };
        let (path, metadata) = Default::default();
        let workload = Workload { controller, path, metadata, object };
        let found = hazard(&workload, &(0..count).map(pod).collect::<Vec<_>>());
        found.map_or("safe".into(), |hazard| format!("{hazard:?}"))
    }

    fn exits(action: &str, operator: &str, codes: &[u8]) -> Value {
        json!({"action": action, "onExitCodes": {"operator": operator, "values": codes}})
    }

    #[test]
    fn a_job_needs_no_retries_unless_many_containers_restart_in_place() {
        let job = |policy, limit: u32, count| {
            let template = json!({"spec": {"restartPolicy": policy}});
            let spec = json!({"backoffLimit": limit, "template": template});
            judge(Controller::Job, json!({"spec": spec}), count, 1)
        };
        assert_eq!(job("Never", 0, 64), "safe");
        assert_eq!(job("OnFailure", 0, 4), "safe");
        assert_eq!(job("OnFailure", 65, 64), "safe");
        assert!(job("OnFailure", 6, 64).starts_with("Race"));
    }

    #[test]
    fn a_pod_failure_policy_is_read_in_order() {
        let disrupted =
            |action| json!({"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]});
        for (rules, ends) in [
            (json!(null), false),
            (json!([disrupted("FailJob")]), false),
            (json!([disrupted("Ignore"), exits("FailJob", "In", &[42])]), false),
            (json!([disrupted("Ignore"), exits("FailJob", "In", &[143])]), true),
            (json!([disrupted("Ignore"), exits("FailIndex", "In", &[1])]), true),
            (json!([exits("FailJob", "NotIn", &[143])]), true),
            (json!([exits("Count", "NotIn", &[42]), exits("FailJob", "In", &[1])]), false),
        ] {
            assert_eq!(failure_policy_may_end(&rules), ends, "{rules}");
        }
    }

    #[test]
    fn a_jobset_needs_a_restart_left_only_if_one_of_its_jobs_could_fail() {
        let ruled = json!({"podFailurePolicy": {"rules": [exits("FailJob", "In", &[1])]}});
        for (child, jobs, restarts, expected) in [
            (json!({"backoffLimit": 0, "parallelism": 4}), 1, 0, "safe"),
            (json!({"backoffLimit": 0}), 4, 0, "Race"),
            (json!({"backoffLimit": 0}), 4, 1, "safe"),
            (json!({"backoffLimit": 1}), 4, 0, "safe"),
            (ruled.clone(), 1, 0, "Fatal"),
            (ruled, 1, 1, "safe"),
        ] {
            let children = json!([{"template": {"spec": child}}]);
            let spec =
                json!({"replicatedJobs": children, "failurePolicy": {"maxRestarts": restarts}});
            let found = judge(Controller::JobSet, json!({"spec": spec}), 4, jobs);
            assert!(found.starts_with(expected), "{child} {jobs} {restarts}: {found}");
        }
    }

    #[test]
    fn a_jobsets_restarts_are_counted_under_its_rules() {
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
            let found = why_no_restart(&jobset).unwrap_or("safe".into());
            assert!(found.contains(expected), "{policy}: {found}");
        }
    }

    #[test]
    fn restarts_of_single_jobs_and_in_place_count_too() {
        let status = json!({
            "restartsCountTowardsMax": 1,
            "replicatedJobsStatus": [{"jobRestartsCountTowardsMax": [1, 0, 1]}],
        });
        let jobset = json!({"spec": {"failurePolicy": {"maxRestarts": 3}}, "status": status});
        assert!(why_no_restart(&jobset).unwrap().contains("3 of its 3"));

        let in_place = |attempt: u32| {
            let policy = json!({"maxRestarts": 3, "restartStrategy": "InPlaceRestart"});
            let status = json!({"currentInPlaceRestartAttempt": attempt});
            let jobset = json!({"spec": {"failurePolicy": policy}, "status": status});
            judge(Controller::JobSet, jobset, 4, 1)
        };
        assert_eq!(in_place(2), "safe");
        assert!(in_place(3).starts_with("Fatal"));
    }

    #[test]
    fn the_limits_that_a_move_touches_are_named() {
        let rules = json!({"rules": [exits("FailJob", "In", &[1])]});
        let child = json!({"activeDeadlineSeconds": 60, "podFailurePolicy": rules});
        let object = json!({"spec": {"replicatedJobs": [{"template": {"spec": child}}]}});
        let (path, metadata) = Default::default();
        let jobset = Workload { controller: Controller::JobSet, path, metadata, object };
        let losses = limits_touched(&jobset, &jobset).join(" ");
        assert!(losses.contains("activeDeadlineSeconds") && losses.contains("maxRestarts"));
    }

    #[test]
    fn kubeflows_jobs_can_lose_a_race() {
        assert!(judge(Controller::TrainingOperator, json!({}), 4, 1).contains("exit 0 on SIGTERM"));
        assert_eq!(judge(Controller::MpiOperator, json!({}), 4, 1), "safe");
        let brittle = json!({"spec": {"runPolicy": {"backoffLimit": 0}}});
        assert!(judge(Controller::MpiOperator, brittle, 4, 1).contains("launcher"));
    }

    #[test]
    fn only_volumes_that_are_written_and_do_not_follow_the_pod_are_losses() {
        let volumes = json!([
            {"name": "scratch", "emptyDir": {}}, {"name": "shm", "emptyDir": {}},
            {"name": "ssd", "hostPath": {}}, {"name": "socket", "hostPath": {}},
            {"name": "shared", "persistentVolumeClaim": {}},
        ]);
        let mounts = json!([
            {"name": "scratch", "mountPath": "/scratch"}, {"name": "shm", "mountPath": "/dev/shm"},
            {"name": "ssd", "mountPath": "/ssd"}, {"name": "shared", "mountPath": "/data"},
            {"name": "socket", "mountPath": "/run/laggard", "readOnly": true},
        ]);
        let spec = json!({"volumes": volumes, "containers": [{"volumeMounts": mounts}]});
        let lost = files_lost(&[serde_json::from_value(json!({"spec": spec})).unwrap()]);
        assert_eq!(lost[0], "Its files in /scratch are deleted with its pods.");
        assert!(lost[1].starts_with("Its files in /ssd stay") && lost.len() == 2, "{lost:?}");
    }
}
