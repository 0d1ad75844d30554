//! A job as `DescribeJobs` gives it, and whether Batch would retry it.

use serde::Deserialize;
use serde::de::IgnoredAny;

/// Given to ECS, from which Batch takes the failed attempt's status reason.
pub const STOP_REASON: &str = "Laggard is moving the job off a suspect host";

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Job {
    pub job_id: String,
    pub status: String,
    pub status_reason: String,
    started_at: Option<i64>,
    attempts: Vec<Attempt>,
    retry_strategy: RetryStrategy,
    node_properties: Option<NodeProperties>,
    container: Task,
    ecs_properties: EcsProperties,
    eks_properties: Option<IgnoredAny>,
    platform_capabilities: Vec<String>,
    is_cancelled: bool,
    is_terminated: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Attempt {
    stopped_at: Option<i64>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct RetryStrategy {
    attempts: Option<u32>,
    evaluate_on_exit: Vec<Rule>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    on_status_reason: Option<String>,
    on_reason: Option<String>,
    on_exit_code: Option<String>,
    action: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeProperties {
    num_nodes: u16,
    main_node: u16,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EcsProperties {
    task_properties: Vec<Task>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Task {
    pub container_instance_arn: String,
    pub task_arn: String,
}

impl Job {
    fn stops(&self) -> impl Iterator<Item = i64> {
        self.attempts.iter().filter_map(|attempt| attempt.stopped_at)
    }

    /// As in `AWS_BATCH_JOB_ATTEMPT`. It rests neither on the order of the listed attempts nor on
    /// whether the running one is among them.
    pub fn attempt(&self) -> u32 {
        self.stops().fold(1, |count, _| count + 1)
    }

    pub fn has_ended(&self) -> bool {
        matches!(&*self.status, "SUCCEEDED" | "FAILED") || self.is_cancelled || self.is_terminated
    }

    pub fn is_running(&self) -> bool {
        self.status == "RUNNING"
    }

    /// Whether it runs on EC2 instances in an ECS cluster, and not on Fargate or EKS.
    pub fn has_instances(&self) -> bool {
        self.eks_properties.is_none() && !self.platform_capabilities.iter().any(|p| p == "FARGATE")
    }

    /// The ids under which its nodes are described, the main one first.
    pub fn node_ids(&self) -> Vec<String> {
        let Some(NodeProperties { num_nodes, main_node }) = self.node_properties else {
            return vec![self.job_id.clone()];
        };
        let indices = [main_node].into_iter().chain((0..num_nodes).filter(|&i| i != main_node));
        indices.map(|index| format!("{}#{index}", self.job_id)).collect()
    }

    /// The task of a node that runs in the present attempt of `parent`. The nodes of the last
    /// attempt may be listed as running for a while after it has ended.
    pub fn task_in(&self, parent: &Job) -> Option<&Task> {
        let stale = self.started_at.is_some_and(|start| parent.stops().any(|stop| start < stop));
        let mut tasks = [&self.container].into_iter().chain(&self.ecs_properties.task_properties);
        tasks
            .find(|task| !task.container_instance_arn.is_empty())
            .filter(|_| self.is_running() && !stale)
    }

    /// Why Batch might not retry it if its main task were stopped. The first rule that matches
    /// decides, and none means a retry.
    pub fn retry_danger(&self) -> Option<String> {
        let (attempt, allowed) = (self.attempt(), self.retry_strategy.attempts.unwrap_or(1));
        if attempt >= allowed {
            return Some(format!("it is in attempt {attempt} of {allowed}"));
        }
        let rules = &self.retry_strategy.evaluate_on_exit;
        // The process may exit on the signal, be killed after it, or fail as it shuts down.
        for code in ["143", "137", "1"] {
            for status_reason in [STOP_REASON, "Essential container in task exited"] {
                let first = rules.iter().position(|rule| rule.matches(status_reason, code));
                if let Some(index) =
                    first.filter(|&i| !rules[i].action.eq_ignore_ascii_case("retry"))
                {
                    let number = index + 1;
                    return Some(format!(
                        "its evaluateOnExit rule {number} ends it on exit code {code}"
                    ));
                }
            }
        }
        None
    }
}

impl Rule {
    fn matches(&self, status_reason: &str, code: &str) -> bool {
        let fits = |pattern: &Option<String>, text: &str| {
            pattern.as_deref().is_none_or(|pattern| {
                pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
            })
        };
        fits(&self.on_status_reason, status_reason)
            && fits(&self.on_exit_code, code)
            && fits(&self.on_reason, "")
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    fn job(detail: Value) -> Job {
        serde_json::from_value(detail).unwrap()
    }

    #[test]
    fn attempts_are_counted_in_any_order_and_never_mixed() {
        let (first, second) = (json!({"stoppedAt": 100}), json!({"stoppedAt": 200}));
        let running = json!({"startedAt": 300});
        let node = |status, started_at| {
            let container = json!({"containerInstanceArn": "a"});
            job(json!({"status": status, "startedAt": started_at, "container": container}))
        };
        for attempts in
            [json!([first, second]), json!([second, first]), json!([second, running, first])]
        {
            let parent = job(json!({"attempts": attempts}));
            assert_eq!(parent.attempt(), 3);
            assert!(node("RUNNING", 300).task_in(&parent).is_some());
            assert!(node("RUNNING", 150).task_in(&parent).is_none());
            assert!(node("STARTING", 300).task_in(&parent).is_none());
        }
    }

    #[test]
    fn a_task_is_found_in_either_kind_of_definition() {
        let tasks = json!([{"containerInstanceArn": "a", "taskArn": "t"}]);
        let node = job(json!({"status": "RUNNING", "ecsProperties": {"taskProperties": tasks}}));
        assert_eq!(node.task_in(&node).unwrap().task_arn, "t");
    }

    #[test]
    fn the_main_node_comes_first() {
        let parent = job(json!({"jobId": "j", "nodeProperties": {"numNodes": 3, "mainNode": 1}}));
        assert_eq!(parent.node_ids(), ["j#1", "j#0", "j#2"]);
        assert_eq!(job(json!({"jobId": "j:4"})).node_ids(), ["j:4"]);
    }

    #[test]
    fn a_retry_needs_an_attempt_left_and_no_rule_against_it() {
        let spot = json!({"onStatusReason": "Host EC2*", "action": "RETRY"});
        let rest = json!({"onReason": "*", "action": "exit"});
        let code = |pattern, action| json!({"onExitCode": pattern, "action": action});
        for (strategy, expected) in [
            (json!({}), "attempt 2 of 1"),
            (json!({"attempts": 2}), "attempt 2 of 2"),
            (json!({"attempts": 3}), "safe"),
            (json!({"attempts": 3, "evaluateOnExit": [spot, rest]}), "rule 2"),
            (json!({"attempts": 3, "evaluateOnExit": [code("1*", "Retry"), rest]}), "safe"),
            (json!({"attempts": 3, "evaluateOnExit": [code("143", "RETRY"), rest]}), "code 137"),
            (json!({"attempts": 3, "evaluateOnExit": [code("14", "EXIT")]}), "safe"),
        ] {
            let detail = json!({"attempts": [{"stoppedAt": 1}], "retryStrategy": strategy});
            let danger = job(detail).retry_danger().unwrap_or("safe".into());
            assert!(danger.contains(expected), "{strategy}: {danger}");
        }
    }
}
