//! Whether evicted pods would have somewhere to go. Only the scheduler knows for certain: this
//! looks at selectors, required affinity, taints and devices.

use super::objects::{Node, Pod, count};
use serde_json::Value;
use std::collections::HashMap;

/// How many of `leaving` fit on `nodes`, beside the `running` pods.
pub fn places(leaving: &[&Pod], nodes: &[Node], running: &[Pod]) -> usize {
    let mut used = HashMap::<(&str, &str), u64>::new();
    for pod in running {
        take(&mut used, pod, &pod.spec.node_name);
    }
    let placed = leaving.iter().filter(|pod| {
        let has_room = |node: &Node| {
            pod.devices().into_iter().all(|(device, wanted)| {
                let total = node.status.allocatable.get(device).map_or(0, |text| count(text));
                let taken = used.get(&(&*node.metadata.name, device)).unwrap_or(&0);
                total.saturating_sub(*taken) >= wanted
            })
        };
        let node = nodes.iter().find(|node| admits(node, pod) && has_room(node));
        node.map(|node| take(&mut used, pod, &node.metadata.name)).is_some()
    });
    placed.count()
}

fn take<'a>(used: &mut HashMap<(&'a str, &'a str), u64>, pod: &'a Pod, node: &'a str) {
    for (device, count) in pod.devices() {
        let taken = used.entry((node, device)).or_default();
        *taken = taken.saturating_add(count);
    }
}

fn admits(node: &Node, pod: &Pod) -> bool {
    let allowed = |taint: &Value| taint["effect"] == "PreferNoSchedule" || pod.tolerates(taint);
    let required =
        &pod.spec.affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    let terms = required["nodeSelectorTerms"].as_array();
    node.is("Ready")
        && !node.spec.unschedulable
        && node.spec.taints.iter().all(allowed)
        && pod.spec.node_selector.iter().all(|(key, value)| node.metadata.label(key) == Some(value))
        && terms.is_none_or(|terms| terms.iter().any(|term| meets(node, term)))
}

fn meets(node: &Node, term: &Value) -> bool {
    let tests = |key: &str| term[key].as_array().into_iter().flatten();
    let label = |test: &Value| node.metadata.label(test["key"].as_str()?);
    tests("matchExpressions").all(|test| passes(label(test), test))
        && tests("matchFields").all(|test| passes(Some(&node.metadata.name), test))
}

fn passes(value: Option<&str>, test: &Value) -> bool {
    let mut values = test["values"].as_array().into_iter().flatten().map(Value::as_str);
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(test["values"][0].as_str()));
    match test["operator"].as_str().unwrap_or_default() {
        "In" => values.any(|listed| listed == value),
        "NotIn" => values.all(|listed| listed != value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn pod(gpus: u32, mut spec: Value) -> Pod {
        let requests = json!({"cpu": "500m", "nvidia.com/gpu": gpus.to_string()});
        spec["containers"] = json!([{"resources": {"requests": requests}}]);
        serde_json::from_value(json!({"spec": spec})).unwrap()
    }

    fn node(spec: Value) -> [Node; 1] {
        let status = json!({
            "allocatable": {"nvidia.com/gpu": "8"},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        let metadata = json!({"name": "a", "labels": {"pool": "h100"}});
        serde_json::from_value(json!([{"metadata": metadata, "spec": spec, "status": status}]))
            .unwrap()
    }

    #[test]
    fn devices_are_given_out_once() {
        let (half, nodes) = (pod(4, json!({})), node(json!({})));
        assert_eq!(places(&[&half, &half, &half], &nodes, &[]), 2);
        assert_eq!(places(&[&half, &half], &nodes, &[pod(1, json!({"nodeName": "a"}))]), 1);
        assert_eq!(places(&[&half, &half], &nodes, &[pod(8, json!({"nodeName": "b"}))]), 2);
    }

    #[test]
    fn a_node_that_would_turn_the_pod_away_is_no_spare() {
        let tainted = json!({"taints": [{"key": "gpu", "value": "x", "effect": "NoSchedule"}]});
        let affinity = |operator: &str| {
            let test = json!({"key": "pool", "operator": operator, "values": ["h100"]});
            let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [test]}]});
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
        };
        for (node_spec, pod_spec, expected) in [
            (json!({"unschedulable": true}), json!({}), 0),
            (tainted.clone(), json!({}), 0),
            (tainted.clone(), json!({"tolerations": [{"key": "gpu", "value": "y"}]}), 0),
            (tainted, json!({"tolerations": [{"key": "gpu", "operator": "Exists"}]}), 1),
            (json!({}), json!({"nodeSelector": {"pool": "a100"}}), 0),
            (json!({}), affinity("In"), 1),
            (json!({}), affinity("NotIn"), 0),
        ] {
            let found = places(&[&pod(1, pod_spec.clone())], &node(node_spec.clone()), &[]);
            assert_eq!(found, expected, "{node_spec} {pod_spec}");
        }
    }
}
