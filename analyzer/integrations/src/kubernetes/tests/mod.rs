//! The scheduler against a loopback server. A job runs on nodes `a` and `b`, of which `b` is the
//! suspect, and `c` and `d` are free.

mod moving;
mod planning;
mod server;

use super::objects::HOSTNAME_LABEL;
use super::suspension::Field;
use super::*;
use server::{PODS, Server, World, merge};

const JOB: &str = "/apis/batch/v1/namespaces/ml/jobs/llm";
const PYTORCH_JOB: &str = "/apis/kubeflow.org/v1/namespaces/ml/pytorchjobs/llm";
const WORKLOAD: &str = "/apis/kueue.x-k8s.io/v1beta1/namespaces/ml/workloads/job-llm";

fn node_path(name: &str) -> String {
    Node::path(name).unwrap()
}

/// A running job whose pods have `pod` merged in.
fn world(path: &str, field: Field, pod: Value) -> World {
    let mut world = World { switch: Some((path.into(), field)), ..World::default() };
    for (name, rack) in [("a", "1"), ("b", "1"), ("c", "2"), ("d", "1")] {
        let ready = json!([{"type": "Ready", "status": "True"}]);
        let node = json!({
            "metadata": {"labels": {HOSTNAME_LABEL: name, "rack": rack}},
            "spec": {"providerID": format!("gce://p/z/vm-{name}"), "taints": []},
            "status": {"allocatable": {"nvidia.com/gpu": "8"}, "conditions": ready},
        });
        world.put(&node_path(name), node);
    }
    let containers = json!([{"resources": {"requests": {"nvidia.com/gpu": "8"}}}]);
    world.template = json!({"spec": {"containers": containers}, "status": {"phase": "Running"}});
    merge(&mut world.template, &pod);
    world.put(path, json!({"spec": {}}));
    world.reconcile();
    world
}

fn owned(label: &str, api_version: &str, kind: &str) -> Value {
    let owners = json!([{"apiVersion": api_version, "kind": kind, "name": "llm"}]);
    json!({"metadata": {"labels": {label: "llm"}, "ownerReferences": owners}})
}

fn plain_job() -> World {
    world(JOB, Field::Suspend, owned("batch.kubernetes.io/job-name", "batch/v1", "Job"))
}

fn pytorch_job() -> World {
    let pod = owned("training.kubeflow.org/job-name", "kubeflow.org/v1", "PyTorchJob");
    world(PYTORCH_JOB, Field::RunPolicySuspend, pod)
}

impl Server {
    async fn plan(&self, kind: &str) -> Result<Migration, ActionError> {
        let name = if kind == "leaderworkerset" { "llm-0" } else { "llm" };
        let job = JobKey { id: format!("ml/{kind}/{name}"), ..JobKey::default() };
        let hosts = vec!["b".to_owned()];
        let plan = self.scheduler.plan(&job, &hosts).await?;
        Ok(Migration { job, hosts, plan })
    }

    async fn plan_and_cordon(&self, kind: &str) -> Migration {
        let migration = self.plan(kind).await.unwrap();
        assert_eq!(self.scheduler.cordon("b", 1).await, Ok(Cordon::Ours));
        migration
    }

    async fn hosts(&self, migration: &Migration) -> Vec<String> {
        match self.scheduler.placement(&migration.job.id).await.unwrap() {
            Placement::Running { hosts, .. } => hosts,
            other => panic!("{other:?}"),
        }
    }

    /// The objects, other than the suspect, that bear anything of Laggard's.
    fn leftovers(&self) -> Vec<String> {
        let is_marked = |text: String| text.contains("laggard") || text.contains("scale-down");
        let objects = self.world().objects.clone().into_iter();
        let marked =
            objects.filter(|(path, it)| *path != node_path("b") && is_marked(it.to_string()));
        marked.map(|(path, _)| path).collect()
    }
}

#[tokio::test]
async fn a_pod_on_a_dead_or_deleted_node_is_not_part_of_its_job() {
    let server = Server::start(plain_job()).await;
    let migration = server.plan("job").await.unwrap();
    assert_eq!(server.hosts(&migration).await, ["a", "b"]);
    let silent = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    server.world().patch(&node_path("a"), &silent);
    assert_eq!(server.hosts(&migration).await, ["b"]);
    server.world().objects.remove(&node_path("b"));
    assert!(matches!(server.scheduler.placement("ml/job/llm").await, Ok(Placement::Waiting(_))));
}

#[tokio::test]
async fn a_node_is_known_by_its_instance_until_it_is_deleted() {
    let mut server = Server::start(plain_job()).await;
    assert_eq!(server.scheduler.instance_name("b").await, Ok(Some("vm-b".into())));
    let failed = json!([{"key": "cloud.google.com/report-and-replace-failed"}]);
    server.world().patch(&node_path("b"), &json!({"spec": {"taints": failed}}));
    assert_eq!(server.scheduler.inspect("b").await, Ok(NodeState::default()));
    server.scheduler.reports_to_gke = true;
    assert_eq!(server.scheduler.inspect("b").await.unwrap().remaining_steps.len(), 1);
    server.world().objects.remove(&node_path("b"));
    assert!(server.scheduler.inspect("b").await.unwrap().is_gone);
    assert_eq!(server.scheduler.instance_name("b").await, Ok(None));
}

#[tokio::test]
async fn a_cordon_stops_scale_down_and_takes_back_only_what_it_added() {
    let mut server = Server::start(plain_job()).await;
    let theirs = json!({"karpenter.sh/do-not-disrupt": "true"});
    server.world().patch(&node_path("b"), &json!({"metadata": {"annotations": theirs}}));
    let node = |server: &Server| server.world().objects[&node_path("b")].clone();
    for key in [nodes::TAINT, nodes::STATUS_TAINT] {
        server.scheduler.taint = key;
        server.scheduler.cordon("b", 1).await.unwrap();
        assert_eq!(node(&server)["spec"]["taints"], json!([nodes::cordon_taint(key, 1)]));
    }
    let annotations = &node(&server)["metadata"]["annotations"];
    assert_eq!(annotations["cluster-autoscaler.kubernetes.io/scale-down-disabled"], "true");
    assert_eq!(server.scheduler.uncordon("b").await, Ok(true));
    assert_eq!(node(&server)["metadata"]["annotations"], theirs);
    assert_eq!(node(&server)["spec"]["taints"], json!([]));
}

#[tokio::test]
async fn a_pod_that_holds_devices_by_claim_alone_counts_as_work_on_its_node() {
    let server = Server::start(plain_job()).await;
    let claims = json!({"spec": {"nodeName": "b", "resourceClaims": [{"name": "gpu"}]}});
    server.world().put(&format!("{PODS}/model"), claims);
    server.world().put(&format!("{PODS}/dns"), json!({"spec": {"nodeName": "b"}}));
    assert_eq!(server.scheduler.jobs_on("b").await.unwrap(), ["ml/job/llm", "ml/pod/model"]);
}
