//! Which nodes could take the pods that leave a suspect. Only the scheduler knows for certain: this
//! looks at selectors, taints, requests, required affinity, topology and volumes.

use super::objects::{HOSTNAME_LABEL, Node, Pod, items, text, thousandths};
use super::selectors::{allows, selects};
use serde_json::Value;
use std::collections::{BTreeSet, HashMap};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// A pod that must find another node.
pub struct Leaver {
    /// Less any node selector that its successor will not have.
    pub pod: Pod,
    /// The topology labels in which its new node must agree with its old.
    pub domains: Vec<String>,
    /// The node affinities of its persistent volumes.
    pub volumes: Vec<Value>,
}

impl Leaver {
    /// Within its old domain, a pod meets its affinity to other pods, and its spread, as before.
    pub fn new(pod: &Pod) -> Self {
        let spread = items(&pod.spec.topology_spread_constraints)
            .filter(|it| it["whenUnsatisfiable"] == "DoNotSchedule")
            .filter(|it| it["topologyKey"] != HOSTNAME_LABEL);
        let terms = items(&pod.spec.affinity["podAffinity"][REQUIRED]).chain(spread);
        let domains = terms.map(|term| text(&term["topologyKey"]).into()).collect();
        Leaver { pod: pod.clone(), domains, volumes: Vec::new() }
    }

    /// What ties it to its node, so that no other will do.
    pub fn tie(&self) -> Option<&'static str> {
        let names_nodes = |required: &Value| {
            let only_here = |test: &Value| {
                (test["key"] == HOSTNAME_LABEL || test["key"] == "metadata.name")
                    && test["operator"] == "In"
                    && items(&test["values"]).count() == 1
            };
            let tests = |term: &Value, key| items(&term[key]).any(only_here);
            matches!(&required["nodeSelectorTerms"].as_array().map(Vec::as_slice), Some([term])
                if tests(term, "matchExpressions") || tests(term, "matchFields"))
        };
        if self.volumes.iter().any(names_nodes) {
            return Some("a local volume");
        }
        let spec = &self.pod.spec;
        let named = spec.node_selector.contains_key(HOSTNAME_LABEL)
            || names_nodes(&spec.affinity["nodeAffinity"][REQUIRED]);
        named.then_some("its node selector or affinity")
    }

    /// Why a node that seems to fit it may not. It follows "because".
    pub fn doubt(&self) -> Option<&'static str> {
        if self.pod.has_claims() {
            return Some("Laggard cannot tell whether a spare has the devices that its pods claim");
        }
        let beside = self.domains.iter().any(|key| key == HOSTNAME_LABEL);
        beside.then_some("Laggard cannot tell whether a spare has the pods that its own must join")
    }
}

/// The nodes, and the pods that will be on them.
pub struct Cluster<'a> {
    nodes: HashMap<&'a str, &'a Node>,
    pods: HashMap<&'a str, Vec<&'a Pod>>,
}

/// Where the pods that leave can go.
#[derive(Debug, Default, PartialEq)]
pub struct Fit {
    /// How many of them found a place.
    pub placed: usize,
    pub spares: BTreeSet<String>,
    /// The other nodes outside the job that could take one.
    pub unused: BTreeSet<String>,
}

impl<'a> Cluster<'a> {
    /// `pods` are those that have not finished.
    pub fn new(nodes: &'a [Node], pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let mut by_node = HashMap::<_, Vec<_>>::new();
        for pod in pods {
            by_node.entry(&*pod.spec.node_name).or_default().push(pod);
        }
        let nodes = nodes.iter().map(|node| (&*node.metadata.name, node)).collect();
        Cluster { nodes, pods: by_node }
    }

    /// Places the leavers on nodes outside `own`, and on their old machine type if it can.
    pub fn place(mut self, leavers: &'a [Leaver], own: &BTreeSet<String>) -> Fit {
        let mut outside: Vec<_> = self.nodes.values().copied().collect();
        outside.retain(|node| !own.contains(&node.metadata.name));
        outside.sort_unstable_by_key(|node| &node.metadata.name);
        for Leaver { pod, .. } in leavers {
            let here = self.pods.entry(&pod.spec.node_name).or_default();
            here.retain(|other| other.metadata.uid != pod.metadata.uid);
        }
        let mut fit = Fit::default();
        for leaver in leavers {
            let Some(&old) = self.nodes.get(&*leaver.pod.spec.node_name) else { continue };
            let shunned = self.shunned(&leaver.pod);
            let mut open: Vec<_> = outside.clone();
            open.retain(|node| {
                admits(node, &leaver.pod)
                    && self.has_room(node, &leaver.pod)
                    && !shunned.iter().any(|&(key, value)| node.metadata.label(key) == Some(value))
            });
            fit.unused.extend(open.iter().map(|node| node.metadata.name.clone()));
            open.retain(|node| can_replace(node, old, leaver));
            let best = open.into_iter().min_by_key(|it| it.machine_type() != old.machine_type());
            if let Some(node) = best {
                self.pods.entry(&node.metadata.name).or_default().push(&leaver.pod);
                fit.spares.insert(node.metadata.name.clone());
                fit.placed += 1;
            }
        }
        fit.unused.retain(|name| !fit.spares.contains(name));
        fit
    }

    /// The pods that wait for devices, and could take one of the nodes in `own` once it is free.
    pub fn rivals(&self, own: &BTreeSet<String>) -> usize {
        let nodes: Vec<_> = own.iter().filter_map(|name| self.nodes.get(&**name)).collect();
        let fits = |node: &Node, pod: &Pod| {
            admits(node, pod) && pod.requests().iter().all(|(it, &n)| allocatable(node, it) >= n)
        };
        let turned_away = |pod: &Pod| {
            let mut conditions = pod.status.conditions.iter();
            conditions.any(|it| it.r#type == "PodScheduled" && it.status == "False")
        };
        let waiting = self.pods.get("").into_iter().flatten();
        waiting
            .filter(|pod| pod.holds_devices() && turned_away(pod))
            .filter(|pod| nodes.iter().any(|node| fits(node, pod)))
            .count()
    }

    /// What is held by claim cannot be counted, so claims share a node with no other work.
    fn has_room(&self, node: &Node, pod: &Pod) -> bool {
        let here = self.pods.get(&*node.metadata.name).map_or(&[][..], Vec::as_slice);
        let uncounted = here
            .iter()
            .filter(|other| !other.is_part_of_node())
            .any(|other| other.has_claims() || (pod.has_claims() && other.holds_devices()));
        let held: Vec<_> = here.iter().map(|other| other.requests()).collect();
        !uncounted
            && pod.requests().into_iter().all(|(resource, wanted)| {
                let taken = held.iter().filter_map(|it| it.get(resource).copied());
                taken.fold(wanted, u64::saturating_add) <= allocatable(node, resource)
            })
    }

    /// The topology labels, with their values, of the domains that anti-affinity keeps a pod from.
    fn shunned(&self, pod: &'a Pod) -> BTreeSet<(&'a str, &'a str)> {
        let mut shunned = BTreeSet::new();
        for (name, others) in &self.pods {
            let Some(&node) = self.nodes.get(name) else { continue };
            for &other in others {
                let keys = repelling_keys(pod, other).chain(repelling_keys(other, pod));
                shunned.extend(keys.filter_map(|key| Some((key, node.metadata.label(key)?))));
            }
        }
        shunned
    }
}

/// The topology keys of the terms by which `pod` keeps away from `other`. A term that selects
/// namespaces by label is taken to select all.
fn repelling_keys<'a>(pod: &'a Pod, other: &'a Pod) -> impl Iterator<Item = &'a str> {
    let applies = |term: &&Value| {
        let namespace = &other.metadata.namespace;
        let in_scope = term["namespaceSelector"].is_object()
            || match term["namespaces"].as_array().filter(|listed| !listed.is_empty()) {
                Some(listed) => listed.iter().any(|it| it == namespace),
                None => *namespace == pod.metadata.namespace,
            };
        in_scope && selects(&term["labelSelector"], &other.metadata.labels)
    };
    let terms = items(&pod.spec.affinity["podAntiAffinity"][REQUIRED]);
    terms.filter(applies).map(|term| text(&term["topologyKey"]))
}

fn allocatable(node: &Node, resource: &str) -> u64 {
    node.status.allocatable.get(resource).map_or(0, |quantity| thousandths(quantity))
}

pub fn admits(node: &Node, pod: &Pod) -> bool {
    let allowed = |taint: &Value| taint["effect"] == "PreferNoSchedule" || pod.tolerates(taint);
    node.is("Ready")
        && !node.spec.unschedulable
        && node.spec.taints.iter().all(allowed)
        && pod.spec.node_selector.iter().all(|(key, value)| node.metadata.label(key) == Some(value))
        && allows(&pod.spec.affinity["nodeAffinity"][REQUIRED], node)
}

fn can_replace(node: &Node, old: &Node, leaver: &Leaver) -> bool {
    let mut domains = leaver.domains.iter().filter(|key| *key != HOSTNAME_LABEL);
    domains.all(|key| node.metadata.label(key) == old.metadata.label(key))
        && leaver.volumes.iter().all(|required| allows(required, node))
        // By its requests alone, a pod that claims its GPUs would fit on a node that has none.
        && (!leaver.pod.has_claims() || node.machine_type() == old.machine_type())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    /// A pod on the suspect, unless `spec` names another node.
    fn pod(gpus: u32, mut spec: Value) -> Pod {
        let requests = json!({"cpu": "500m", "nvidia.com/gpu": gpus.to_string()});
        spec["containers"] = json!([{"resources": {"requests": requests}}]);
        spec["nodeName"] = spec["nodeName"].as_str().unwrap_or("suspect").into();
        let metadata = json!({"labels": {"app": "train"}});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn node(name: &str, rack: &str, spec: Value) -> Node {
        let status = json!({
            "allocatable": {"nvidia.com/gpu": "8", "cpu": "4"},
            "conditions": [{"type": "Ready", "status": "True"}],
        });
        let labels = json!({"pool": "h100", "rack": rack, HOSTNAME_LABEL: name});
        let metadata = json!({"name": name, "labels": labels});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
            .unwrap()
    }

    /// The suspect is in rack 1, as is `b`. Node `a` is in rack 2.
    fn place(leavers: &[Leaver], node_spec: Value, running: &[Pod]) -> Fit {
        let nodes = [("suspect", "1"), ("a", "2"), ("b", "1")]
            .map(|(name, rack)| node(name, rack, node_spec.clone()));
        Cluster::new(&nodes, running).place(leavers, &["suspect".into()].into())
    }

    fn spares(spec: Value, running: &[Pod]) -> Vec<String> {
        Vec::from_iter(place(&[Leaver::new(&pod(1, spec))], json!({}), running).spares)
    }

    fn only_on(key: &str, operator: &str, value: &str) -> Value {
        let test = json!({"key": key, "operator": operator, "values": [value]});
        json!({"nodeSelectorTerms": [{"matchExpressions": [test]}]})
    }

    #[test]
    fn devices_are_given_out_once() {
        let halves = [(); 5].map(|()| Leaver::new(&pod(4, json!({}))));
        assert_eq!(place(&halves, json!({}), &[]).placed, 4);
        assert_eq!(place(&halves, json!({}), &[pod(1, json!({"nodeName": "a"}))]).placed, 3);
        assert_eq!(place(&halves, json!({}), &[pod(8, json!({"nodeName": "c"}))]).placed, 4);
        let fit = place(&halves[..2], json!({}), &[]);
        assert_eq!((fit.spares, fit.unused), (["a".into()].into(), ["b".into()].into()));
    }

    #[test]
    fn a_node_with_free_gpus_and_no_free_cpu_is_no_spare() {
        assert_eq!(spares(json!({}), &vec![pod(0, json!({"nodeName": "a"})); 8]), ["b"]);
    }

    #[test]
    fn a_node_that_would_turn_the_pod_away_is_no_spare() {
        let tainted = json!({"taints": [{"key": "gpu", "value": "x", "effect": "NoSchedule"}]});
        let affinity = |operator: &str| {
            let required = only_on("pool", operator, "h100");
            json!({"affinity": {"nodeAffinity": {REQUIRED: required}}})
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
            let found = place(&[Leaver::new(&pod(1, pod_spec.clone()))], node_spec.clone(), &[]);
            assert_eq!(found.placed, expected, "{node_spec} {pod_spec}");
        }
    }

    #[test]
    fn affinity_between_pods_decides_the_spare() {
        let term = |kind: &str, key: &str| {
            let selector = json!({"matchLabels": {"app": "train"}});
            let term = json!({"topologyKey": key, "labelSelector": selector});
            json!({"affinity": {kind: {REQUIRED: [term]}}})
        };
        assert_eq!(spares(term("podAffinity", "rack"), &[]), ["b"]);
        let (mut apart, beside) =
            (term("podAntiAffinity", HOSTNAME_LABEL), json!({"nodeName": "a"}));
        assert_eq!(spares(apart.clone(), &[]), ["a"]);
        assert_eq!(spares(apart.clone(), &[pod(0, beside)]), ["b"]);
        assert!(Leaver::new(&pod(1, term("podAffinity", HOSTNAME_LABEL))).doubt().is_some());
        apart["nodeName"] = "a".into();
        assert_eq!(spares(json!({}), &[pod(0, apart)]), ["b"], "the other pod keeps it away");
    }

    #[test]
    fn what_is_held_by_claim_is_neither_free_nor_sure_to_fit() {
        let claims = json!([{"name": "gpus"}]);
        let holder = pod(0, json!({"nodeName": "a", "resourceClaims": claims}));
        assert!(holder.holds_devices() && Leaver::new(&holder).doubt().is_some());
        assert_eq!(spares(json!({}), &[holder]), ["b"]);
    }

    #[test]
    fn a_volume_keeps_a_pod_in_its_zone_or_on_its_node() {
        let with = |required| Leaver { volumes: vec![required], ..Leaver::new(&pod(1, json!({}))) };
        let zonal = [with(only_on("rack", "In", "1"))];
        assert_eq!(zonal[0].tie(), None);
        assert_eq!(place(&zonal, json!({}), &[]).spares, ["b".into()].into());
        assert_eq!(with(only_on(HOSTNAME_LABEL, "In", "suspect")).tie(), Some("a local volume"));
    }
}
