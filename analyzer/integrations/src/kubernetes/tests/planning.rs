//! What is planned for each kind of job, and what is refused.

use super::*;

const SUSPECTS_POD: &str = "/api/v1/namespaces/ml/pods/rank-b-1";

async fn described(world: World, kind: &str) -> MovePlan {
    let server = Server::start(world).await;
    let before = server.world().objects.clone();
    let plan = server.scheduler.describe(&server.plan(kind).await.unwrap());
    assert_eq!(server.world().objects, before, "planning changes nothing");
    plan
}

async fn refusal(world: World, kind: &str) -> String {
    format!("{:?}", Server::start(world).await.plan(kind).await.unwrap_err())
}

fn changed(mut world: World, path: &str, patch: Value) -> World {
    merge(world.objects.get_mut(path).unwrap(), &patch);
    world
}

/// A Job that Kueue has placed in one rack.
fn queued_job() -> World {
    let mut world = World { switch: Some((WORKLOAD.into(), Field::Active)), ..plain_job() };
    let sets = json!([{"topologyAssignment": {"levels": [HOSTNAME_LABEL]}}]);
    let admission = json!({"clusterQueue": "team", "podSetAssignments": sets});
    let metadata = json!({"labels": {"kueue.x-k8s.io/job-uid": "llm"}});
    world.put(WORKLOAD, json!({"metadata": metadata, "status": {"admission": admission}}));
    let pod = json!({
        "metadata": {"annotations": {"kueue.x-k8s.io/podset-required-topology": "rack"}},
        "spec": {"nodeSelector": {HOSTNAME_LABEL: "b"}},
    });
    changed(world, SUSPECTS_POD, pod)
}

#[tokio::test]
async fn a_plan_names_its_steps_and_its_spare() {
    let plan = described(plain_job(), "job").await;
    assert_eq!(plan.steps[1], "Suspend job/llm, and wait for all 2 of the job's pods to go.");
    assert!(plan.steps[2].contains("(d) PreferNoSchedule"), "{plan:?}");
    assert_eq!(plan.steps[3], "Resume job/llm.");
    assert_eq!((plan.spares, plan.losses, plan.needs_consent), (vec!["c".into()], vec![], None));
}

#[tokio::test]
async fn a_pytorch_job_needs_consent_unless_its_owner_has_given_it() {
    let plan = described(pytorch_job(), "pytorchjob").await;
    assert!(plan.needs_consent.unwrap().contains("laggard/allow-move=true"));
    let consent = json!({"metadata": {"annotations": {"laggard/allow-move": "true"}}});
    let plan = described(changed(pytorch_job(), PYTORCH_JOB, consent), "pytorchjob").await;
    assert_eq!(plan.needs_consent, None);
    assert!(plan.losses[0].contains("exit 0 on SIGTERM"), "{plan:?}");
}

#[tokio::test]
async fn an_mpi_job_and_a_train_job_are_suspended_by_their_own_fields() {
    let pod = owned("training.kubeflow.org/job-name", "kubeflow.org/v2beta1", "MPIJob");
    let path = "/apis/kubeflow.org/v2beta1/namespaces/ml/mpijobs/llm";
    let mpi = world(path, Field::RunPolicySuspend, pod);

    let pod = owned("jobset.sigs.k8s.io/jobset-name", "batch/v1", "Job");
    let path = "/apis/trainer.kubeflow.org/v1alpha1/namespaces/ml/trainjobs/llm";
    let mut train = world(path, Field::Suspend, pod);
    let owners = json!([{"kind": "TrainJob", "name": "llm", "controller": true}]);
    let path = "/apis/jobset.x-k8s.io/v1alpha2/namespaces/ml/jobsets/llm";
    train.put(path, json!({"metadata": {"ownerReferences": owners}}));

    for (world, kind) in [(mpi, "mpijob"), (train, "jobset")] {
        let server = Server::start(world).await;
        let migration = server.plan_and_cordon(kind).await;
        server.scheduler.migrate(&migration).await.unwrap();
        assert_eq!(server.hosts(&migration).await, ["a", "c"], "{kind}");
    }
}

#[tokio::test]
async fn under_kueue_the_spare_is_in_the_required_domain_and_the_workload_is_deactivated() {
    let server = Server::start(queued_job()).await;
    let migration = server.plan_and_cordon("job").await;
    let plan = server.scheduler.describe(&migration);
    assert_eq!((plan.spares, plan.needs_consent), (vec!["d".into()], None));
    server.scheduler.migrate(&migration).await.unwrap();
    assert_eq!(server.hosts(&migration).await, ["a", "d"]);
    assert_eq!(server.world().taints_at_start["c"][0]["effect"], "NoSchedule");
    assert_eq!(server.world().objects[JOB]["spec"], json!({}));
}

#[tokio::test]
async fn work_that_waits_for_the_jobs_quota_or_nodes_calls_for_consent() {
    let mut world = queued_job();
    let path = "/apis/kueue.x-k8s.io/v1beta1/clusterqueues/team";
    world.put(path, json!({"status": {"pendingWorkloads": 2}}));
    assert!(described(world, "job").await.needs_consent.unwrap().contains("take its quota"));

    let mut world = plain_job();
    let status = json!({"conditions": [{"type": "PodScheduled", "status": "False"}]});
    world.put(&format!("{PODS}/next"), json!({"spec": world.template["spec"], "status": status}));
    assert!(described(world, "job").await.needs_consent.unwrap().contains("take its nodes"));
}

#[tokio::test]
async fn a_job_that_might_not_come_back_is_refused_with_the_reason() {
    let job = |patch| changed(plain_job(), JOB, patch);
    let pod = |spec| changed(plain_job(), SUSPECTS_POD, json!({"spec": spec}));
    let owners = json!([{"kind": "AppWrapper", "name": "x", "controller": true}]);
    let checks = json!({"status": {"admissionChecks": [{"name": "provisioning"}]}});
    let named = json!({"template": {"spec": {"containers": [], "nodeName": "b"}}});

    let mut local = pod(json!({"volumes": [{"persistentVolumeClaim": {"claimName": "ssd"}}]}));
    let path = "/api/v1/namespaces/ml/persistentvolumeclaims/ssd";
    local.put(path, json!({"spec": {"volumeName": "ssd-b"}}));
    let test = json!({"key": HOSTNAME_LABEL, "operator": "In", "values": ["b"]});
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [test]}]}});
    local.put("/api/v1/persistentvolumes/ssd-b", json!({"spec": {"nodeAffinity": affinity}}));

    for (world, expected) in [
        (job(json!({"metadata": {"ownerReferences": owners}})), "AppWrapper x controls it"),
        (job(json!({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "q"}}})), "no Workload"),
        (job(json!({"spec": named})), "nodeName"),
        (changed(queued_job(), WORKLOAD, checks), "admission checks"),
        (pod(json!({"tolerations": [{"operator": "Exists"}]})), "node affinity that rules out b"),
        (pod(json!({"nodeSelector": {HOSTNAME_LABEL: "b"}})), "its node selector"),
        (local, "a local volume"),
        (World { prunes: true, ..plain_job() }, "cannot suspend it"),
    ] {
        let refusal = refusal(world, "job").await;
        assert!(refusal.starts_with("Manual") && refusal.contains(expected), "{refusal}");
    }
}

#[tokio::test]
async fn a_disruption_budget_must_allow_every_pod_to_stop() {
    let budgeted = |allowed: u32| {
        let mut world = plain_job();
        let budget = json!({"spec": {"selector": {}}, "status": {"disruptionsAllowed": allowed}});
        world.put("/apis/policy/v1/namespaces/ml/poddisruptionbudgets/keep", budget);
        world
    };
    assert!(refusal(budgeted(1), "job").await.contains("budget keep lets 1 pods stop"));
    assert_eq!(described(budgeted(2), "job").await.spares, ["c"]);
}

#[tokio::test]
async fn volcano_ray_and_leader_worker_sets_are_left_to_a_person() {
    let mut group = owned("leaderworkerset.sigs.k8s.io/name", "apps/v1", "StatefulSet");
    group["metadata"]["labels"]["leaderworkerset.sigs.k8s.io/group-index"] = "0".into();
    let volcano = owned("volcano.sh/job-name", "batch.volcano.sh/v1alpha1", "Job");
    let ray = owned("ray.io/cluster", "ray.io/v1", "RayCluster");
    for (kind, version, plural, pod, command) in [
        ("vcjob", "batch.volcano.sh/v1alpha1", "jobs", volcano, "suspend -n ml -N llm`"),
        ("raycluster", "ray.io/v1", "rayclusters", ray, "delete pod rank-b-1`"),
        ("leaderworkerset", "leaderworkerset.x-k8s.io/v1", "leaderworkersets", group, "pod llm-0`"),
    ] {
        let path = format!("/apis/{version}/namespaces/ml/{plural}/llm");
        let server = Server::start(world(&path, Field::Suspend, pod)).await;
        let migration = server.plan_and_cordon(kind).await;
        assert_eq!(server.scheduler.jobs_on("b").await.unwrap(), [&*migration.job.id]);
        assert!(server.scheduler.describe(&migration).steps[0].starts_with("A person must move"));
        let outcome = server.scheduler.migrate(&migration).await;
        assert!(
            matches!(&outcome, Err(ActionError::Manual { step, .. }) if step.contains(command))
        );
        assert_eq!(server.hosts(&migration).await, ["a", "b"]);
    }
}
