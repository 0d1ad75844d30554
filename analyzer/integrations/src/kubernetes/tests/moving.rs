//! A move that is cut short, and one that meets the job's owner.

use super::*;

const LONG_AGO: &str = "2020-01-01T00:00:00Z";
const FAR_AHEAD: &str = "2999-01-01T00:00:00Z";

/// A Job whose move fails from its nth request on, unless the move needs fewer.
async fn cut_short(request: usize) -> Option<(Server, Migration)> {
    let server = Server::start(plain_job()).await;
    let migration = server.plan_and_cordon("job").await;
    let so_far = server.world().requests;
    server.world().fails_from = Some(so_far + request);
    server.scheduler.migrate(&migration).await.err()?;
    server.world().fails_from = None;
    Some((server, migration))
}

fn apply_late(server: &Server) {
    let late = server.world().unanswered.take();
    late.inspect(|(path, patch)| _ = server.world().patch(path, patch));
}

#[tokio::test]
async fn a_job_keeps_its_other_node_and_takes_the_planned_spare() {
    let server = Server::start(plain_job()).await;
    let migration = server.plan_and_cordon("job").await;
    server.scheduler.migrate(&migration).await.unwrap();
    assert_eq!(server.hosts(&migration).await, ["a", "c"]);
    assert_eq!(server.world().taints_at_start["d"][0]["effect"], "PreferNoSchedule");
    assert_eq!(server.leftovers(), ["a", "c"].map(node_path), "they must not be scaled down yet");
    assert_eq!(server.scheduler.unpin(&migration).await, Ok(true));
    assert_eq!(server.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_move_that_is_cut_short_anywhere_and_made_again_restarts_the_job_once() {
    for is_applied in [false, true] {
        let mut request = 1;
        while let Some((server, migration)) = cut_short(request).await {
            if is_applied {
                apply_late(&server);
            }
            for _ in 0..2 {
                server.scheduler.migrate(&migration).await.unwrap();
            }
            apply_late(&server);
            server.scheduler.unpin(&migration).await.unwrap();
            assert_eq!(server.hosts(&migration).await, ["a", "c"], "request {request}");
            assert_eq!(server.world().starts, 2, "request {request}");
            assert_eq!(server.leftovers(), [""; 0], "request {request}");
            request += 1;
        }
        assert!(request > 15, "a move has more requests than {request}");
    }
}

#[tokio::test]
async fn a_restored_job_runs_even_if_an_unanswered_patch_arrives_afterwards() {
    for arrives_first in [true, false] {
        let mut request = 1;
        while let Some((server, migration)) = cut_short(request).await {
            if arrives_first {
                apply_late(&server);
            }
            server.scheduler.restore(&migration).await.unwrap();
            assert_eq!(server.leftovers(), [""; 0], "request {request}");
            apply_late(&server);
            assert!(!server.world().is_suspended(), "request {request}");
            request += 1;
        }
    }
}

#[tokio::test]
async fn a_job_that_its_owner_has_suspended_stays_so() {
    let server = Server::start(plain_job()).await;
    let migration = server.plan_and_cordon("job").await;
    server.world().patch(JOB, &Field::Suspend.patch(true));
    let refusal = server.scheduler.migrate(&migration).await.unwrap_err();
    assert!(refusal.to_string().contains("someone else has suspended"), "{refusal}");
    server.scheduler.restore(&migration).await.unwrap();
    assert!(server.world().is_suspended());
}

#[tokio::test]
async fn a_job_that_its_owner_resumes_and_suspends_in_mid_move_stays_suspended() {
    let server = Server::start(World { pods_due: Some(FAR_AHEAD), ..plain_job() }).await;
    let migration = server.plan_and_cordon("job").await;
    assert!(matches!(server.scheduler.migrate(&migration).await, Err(ActionError::Busy(_))));
    let theirs = json!([{"manager": "kubectl", "fieldsV1": {"f:spec": {"f:suspend": {}}}}]);
    server.world().patch(JOB, &json!({"metadata": {"managedFields": theirs}}));
    server.scheduler.restore(&migration).await.unwrap();
    assert!(server.world().is_suspended());
    assert_eq!(server.leftovers(), [""; 0]);
}

#[tokio::test]
async fn a_job_is_not_resumed_beside_its_old_pods_unless_their_node_has_died() {
    let server = Server::start(World { pods_due: Some(FAR_AHEAD), ..plain_job() }).await;
    let migration = server.plan_and_cordon("job").await;
    assert!(matches!(server.scheduler.migrate(&migration).await, Err(ActionError::Busy(_))));
    assert!(matches!(server.scheduler.restore(&migration).await, Err(ActionError::Busy(_))));
    server.world().pods_due = Some(LONG_AGO);
    server.world().reconcile();
    server.scheduler.restore(&migration).await.unwrap();
    assert!(!server.world().is_suspended());
}

#[tokio::test]
async fn a_kubeflow_job_is_never_resumed_while_a_terminating_pod_would_fail_it() {
    let server = Server::start(World { pods_due: Some(LONG_AGO), ..pytorch_job() }).await;
    let migration = server.plan_and_cordon("pytorchjob").await;
    server.scheduler.migrate(&migration).await.unwrap_err();
    let stuck = server.scheduler.restore(&migration).await.unwrap_err();
    assert!(stuck.to_string().contains("delete pod --force"), "{stuck}");
    assert!(server.world().is_suspended());
    server.world().pods_due = None;
    server.world().reconcile();
    server.scheduler.restore(&migration).await.unwrap();
    assert_eq!(server.hosts(&migration).await, ["a", "c"]);
}

#[tokio::test]
async fn a_job_whose_controller_does_nothing_is_resumed_and_the_move_refused() {
    let server = Server::start(World { switch: None, ..plain_job() }).await;
    let migration = server.plan_and_cordon("job").await;
    assert!(matches!(server.scheduler.migrate(&migration).await, Err(ActionError::Refused(_))));
    assert_eq!(server.world().objects[JOB]["spec"]["suspend"], false);
}

#[tokio::test]
async fn a_plan_of_the_last_release_ends_without_an_eviction() {
    let server = Server::start(plain_job()).await;
    let (migration, before) = (server.plan("job").await.unwrap(), server.world().objects.clone());
    let old = |uid: &str| Migration { plan: json!({"pods": [uid]}), ..migration.clone() };
    assert_eq!(server.scheduler.migrate(&old("evicted")).await, Ok(()));
    let refusal = server.scheduler.migrate(&old("rank-b-1")).await.unwrap_err();
    assert!(refusal.to_string().contains("test again"), "{refusal}");
    assert_eq!(server.scheduler.restore(&old("rank-b-1")).await, Ok(()));
    assert_eq!(server.scheduler.unpin(&old("rank-b-1")).await, Ok(true));
    assert_eq!(server.scheduler.describe(&old("rank-b-1")), MovePlan::default());
    assert_eq!(server.world().objects, before);
}
