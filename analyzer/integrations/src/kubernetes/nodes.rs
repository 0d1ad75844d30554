//! What Laggard sets on nodes: cordons, and marks that last for a move.
//!
//! An autoscaler would remove a node that a move has emptied, be it the suspect or one that the job
//! is to come back to. So a node is kept from scaling down while it bears any of these.

use super::api::Api;
use super::objects::{Labels, Node};
use laggard_cases_core::outside::{ActionError, Cordon};
use ring::digest::{SHA256, digest};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use std::collections::BTreeSet;

/// Unlike `spec.unschedulable`, a taint of our own cannot be mistaken for a person's cordon.
pub const TAINT: &str = "laggard/suspect";
/// The same, under the prefix that Cluster Autoscaler leaves out of its templates for new nodes.
pub const STATUS_TAINT: &str = "status-taint.cluster-autoscaler.kubernetes.io/laggard-suspect";
const MOVE_TAINT_PREFIX: &str = "status-taint.cluster-autoscaler.kubernetes.io/laggard-move-";
const MOVE_LABEL_PREFIX: &str = "laggard/move-";
const CONDITION: &str = "LaggardSuspect";
const NO_SCALE_DOWN: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
/// Lists those of [`NO_SCALE_DOWN`] that Laggard added, and so may remove.
const ADDED: &str = "laggard/added-annotations";
/// Up to this many nodes are read one by one, and more from a listing of all.
const MAX_SINGLE_READS: usize = 32;

pub fn cordon_taint(key: &str, case: i64) -> Value {
    json!({"key": key, "value": format!("case-{case}"), "effect": "NoSchedule"})
}

fn is_cordon(taint: &Value) -> bool {
    taint["key"] == TAINT || taint["key"] == STATUS_TAINT
}

/// Changes a node's taints and labels by `edit`, and its annotations to match.
async fn change(api: &Api, host: &str, edit: impl Fn(&mut Node)) -> Result<(), ActionError> {
    let patch = |object: &Value| {
        let (old, mut new) = (Node::deserialize(object).ok()?, Node::deserialize(object).ok()?);
        edit(&mut new);
        guard_from_scale_down(&mut new);
        difference(&old, &new)
    };
    api.update(&Node::path(host)?, patch).await.map(drop)
}

fn guard_from_scale_down(node: &mut Node) {
    let is_marked = node.spec.taints.iter().any(is_cordon)
        || node.metadata.labels.keys().any(|key| key.starts_with(MOVE_LABEL_PREFIX));
    let annotations = &mut node.metadata.annotations;
    let earlier = annotations.remove(ADDED).unwrap_or_default();
    annotations.retain(|key, _| !(NO_SCALE_DOWN.contains(&&**key) && earlier.contains(key)));
    let added: Vec<_> =
        NO_SCALE_DOWN.into_iter().filter(|key| !annotations.contains_key(*key)).collect();
    if is_marked && !added.is_empty() {
        annotations.extend(added.iter().map(|&key| (key.into(), "true".into())));
        annotations.insert(ADDED.into(), added.join(","));
    }
}

/// The merge patch from one state of a node to another, if they differ. It replaces all taints.
fn difference(old: &Node, new: &Node) -> Option<Value> {
    let changes = |old: &Labels, new: &Labels| {
        let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
        changed.map(|key| (key.clone(), json!(new.get(key)))).collect::<Map<_, _>>()
    };
    let labels = changes(&old.metadata.labels, &new.metadata.labels);
    let annotations = changes(&old.metadata.annotations, &new.metadata.annotations);
    (!labels.is_empty() || !annotations.is_empty() || old.spec.taints != new.spec.taints).then(
        || {
            let metadata = json!({"labels": labels, "annotations": annotations});
            json!({"metadata": metadata, "spec": {"taints": new.spec.taints}})
        },
    )
}

async fn set_condition(api: &Api, host: &str, condition: Value) -> Result<(), ActionError> {
    let patch = json!({"status": {"conditions": [condition]}});
    api.patch(&format!("{}/status", Node::path(host)?), &patch).await
}

pub async fn cordon(api: &Api, host: &str, key: &str, case: i64) -> Result<Cordon, ActionError> {
    let node: Option<Node> = api.get(&Node::path(host)?).await?;
    let node =
        node.ok_or_else(|| ActionError::Refused(format!("Kubernetes has no node {host}")))?;
    if node.spec.unschedulable && !node.spec.taints.iter().any(is_cordon) {
        return Ok(Cordon::Theirs("the node is unschedulable".into()));
    }
    let taint = |node: &mut Node| {
        node.spec.taints.retain(|taint| !is_cordon(taint));
        node.spec.taints.push(cordon_taint(key, case));
    };
    change(api, host, taint).await?;
    let condition = json!({
        "type": CONDITION,
        "status": "True",
        "reason": "Straggler",
        "message": format!("See `laggard cases show {case}`."),
        "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
    });
    set_condition(api, host, condition).await?;
    Ok(Cordon::Ours)
}

pub async fn uncordon(api: &Api, host: &str) -> Result<bool, ActionError> {
    let Some(node) = api.get::<Node>(&Node::path(host)?).await? else { return Ok(false) };
    change(api, host, |node| node.spec.taints.retain(|taint| !is_cordon(taint))).await?;
    if node.is(CONDITION) {
        set_condition(api, host, json!({"type": CONDITION, "$patch": "delete"})).await?;
    }
    Ok(node.spec.taints.iter().any(is_cordon))
}

/// Those of `hosts` that exist and are ready. A pod on any other stays `Running` in the API.
pub async fn alive(api: &Api, hosts: &BTreeSet<String>) -> Result<BTreeSet<String>, ActionError> {
    let mut nodes: Vec<Node> = Vec::new();
    if hosts.len() > MAX_SINGLE_READS {
        nodes = api.list("/api/v1/nodes", &[]).await?;
    } else {
        for host in hosts {
            nodes.extend(api.get(&Node::path(host)?).await?);
        }
    }
    let ready = nodes.into_iter().filter(|node| node.is("Ready")).map(|node| node.metadata.name);
    Ok(ready.filter(|name| hosts.contains(name)).collect())
}

/// The marks of one job's move. They are named after the job, so that they can be found without
/// the plan, and so that the moves of two jobs can mark the same node.
pub struct MoveMarks<'a> {
    api: &'a Api,
    label: String,
    taint: String,
}

impl<'a> MoveMarks<'a> {
    pub fn new(api: &'a Api, job: &str) -> Self {
        let hash = digest(&SHA256, job.as_bytes());
        let name = hex::encode(&hash.as_ref()[..8]);
        let (label, taint) = (MOVE_LABEL_PREFIX, MOVE_TAINT_PREFIX);
        MoveMarks { api, label: format!("{label}{name}"), taint: format!("{taint}{name}") }
    }

    /// Keeps a node for the job to come back to.
    pub async fn keep(&self, host: &str) -> Result<(), ActionError> {
        let mark = |node: &mut Node| {
            node.metadata.labels.insert(self.label.clone(), "kept".into());
        };
        change(self.api, host, mark).await
    }

    /// Steers new pods away from a node, by a taint with this effect.
    pub async fn fence(&self, host: &str, effect: &str) -> Result<(), ActionError> {
        let mark = |node: &mut Node| {
            node.metadata.labels.insert(self.label.clone(), "fenced".into());
            node.spec.taints.retain(|taint| taint["key"] != *self.taint);
            node.spec.taints.push(json!({"key": self.taint, "effect": effect}));
        };
        change(self.api, host, mark).await
    }

    pub async fn remove_fences(&self) -> Result<(), ActionError> {
        self.remove(&format!("{}=fenced", self.label)).await
    }

    pub async fn remove_all(&self) -> Result<(), ActionError> {
        self.remove(&self.label).await
    }

    async fn remove(&self, selector: &str) -> Result<(), ActionError> {
        let unmark = |node: &mut Node| {
            node.metadata.labels.remove(&self.label);
            node.spec.taints.retain(|taint| taint["key"] != *self.taint);
        };
        for node in self.api.list::<Node>("/api/v1/nodes", &[("labelSelector", selector)]).await? {
            change(self.api, &node.metadata.name, unmark).await?;
        }
        Ok(())
    }
}
