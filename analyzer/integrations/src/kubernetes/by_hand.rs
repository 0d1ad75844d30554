//! What to tell a person who must move a job.

use super::objects::Pod;
use super::workload::Controller;
use laggard_cases_core::outside::ActionError;
use laggard_telemetry::pod::JobId;

/// How a person moves a job whose suspects Laggard has cordoned, for the kinds that it recognises
/// and does not move. Whether they carry on depends on settings and code that it cannot see.
pub fn step(controller: Controller, job: &JobId, leaving: &[&Pod]) -> Option<String> {
    let JobId { namespace, name, .. } = job;
    let pods: Vec<_> = leaving.iter().map(|pod| &*pod.metadata.name).collect();
    let is_head = |pod: &&Pod| pod.metadata.label("ray.io/node-type") == Some("head");
    Some(match controller {
        Controller::Volcano => format!(
            "Run `vcctl job suspend -n {namespace} -N {name}`, wait for its pods to go, and run \
             `vcctl job resume -n {namespace} -N {name}`. That uses one of its maxRetry."
        ),
        Controller::KubeRay if leaving.iter().any(is_head) => format!(
            "Run `kubectl -n {namespace} delete pod {}`. That takes the head, so be ready to \
             submit the Ray job again.",
            pods.join(" ")
        ),
        Controller::KubeRay => format!(
            "See that the Ray job retries when it loses a worker, and run `kubectl -n {namespace} \
             delete pod {}`.",
            pods.join(" ")
        ),
        Controller::LeaderWorkerSet => format!(
            "Run `kubectl -n {namespace} delete pod {name}`. That is the leader, and its group is \
             made again."
        ),
        _ => return None,
    })
}

/// Refuses a move before anything has changed. `why` follows a colon.
pub fn refusal(job: &JobId, hosts: &[String], why: &str) -> ActionError {
    ActionError::Manual {
        reason: format!("job {job} is not safe to move: {why}"),
        step: format!(
            "Run `kubectl cordon {}`, and have the job's owner submit it again under a new name. \
             Laggard judges the move.",
            hosts.join(" ")
        ),
    }
}

/// The same, for a job whose pods a cordon would not keep away or would leave with no node.
pub fn refusal_to_change(job: &JobId, hosts: &[String], why: &str) -> ActionError {
    ActionError::Manual {
        reason: format!("job {job} is not safe to move: {why}"),
        step: format!(
            "Have the job's owner submit it again under a new name, with a node affinity that \
             rules out {}. Laggard judges the move.",
            hosts.join(", ")
        ),
    }
}
