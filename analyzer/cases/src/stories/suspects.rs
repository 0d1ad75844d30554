//! One fault is one case, and a case follows its hardware.

use super::world::host;
use super::*;
use crate::case::ReportStatus;
use laggard_detect::result::Verdict;

#[tokio::test]
async fn a_fault_that_flaps_through_restarts_is_one_case() {
    let mut story = Story::new(on_request(Mode::DryRun)).await;
    for quiet_s in [30, 200, 60] {
        story.world().fault = Fault::hosts(&["n1"]);
        story.pass(30).await;
        story.restart().await;
        story.world().fault = Fault::hosts(&[]);
        story.pass(quiet_s).await;
    }
    assert_eq!(story.case().await.state, State::Suspected);
    story.until_state(State::Closed).await;
    let states: Vec<_> =
        story.cases.show(1).await.unwrap().timeline.iter().map(|event| event.state).collect();
    assert_eq!(states, [State::Suspected, State::Closed, State::Suspected, State::Closed]);
    assert_eq!((story.all().await.len(), story.changes().len()), (1, 0));
}

#[tokio::test]
async fn a_host_that_is_idle_or_unseen_is_not_acquitted() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(30).await;
    story.world().fault = Fault::hosts(&[]);
    story.world().calm = Verdict::Unknown;
    story.pass(200).await;
    story.world().jobs.clear();
    story.world().hosts.insert("n1".into(), host("n1"));
    story.pass(200).await;
    assert_eq!(story.case().await.state, State::Suspected);
}

#[tokio::test]
async fn a_case_follows_its_gpus_to_a_new_name() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(30).await;
    story.world().jobs.clear();
    story.world().run("8", 0, &["m0", "m1"]);
    story.world().hosts.insert("m1".into(), host("n1"));
    story.world().fault = Fault::hosts(&["m1"]);
    story.pass(20).await;
    let [case] = &story.all().await[..] else { panic!("a second case") };
    assert_eq!(
        (&*case.host, &case.former_names[..], case.slow_in.len()),
        ("m1", &["n1".into()][..], 2)
    );
}

#[tokio::test]
async fn an_agent_that_claims_the_gpus_of_a_live_host_gets_a_case_of_its_own() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(30).await;
    story.world().hosts.insert("n2".into(), host("n1"));
    story.world().fault = Fault::hosts(&["n1", "n2"]);
    story.pass(20).await;
    let hosts: Vec<_> = story.all().await.into_iter().map(|case| case.host).collect();
    assert_eq!(hosts, ["n1", "n2"]);
}

#[tokio::test]
async fn new_gpus_under_an_old_name_void_the_case_and_its_approval() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(30).await;
    story.cases.pause(true, order()).await.unwrap();
    story.approve_unconfirmed().await.unwrap();
    story.world().hosts.insert("n1".into(), host("new"));
    story.pass(10).await;
    story.cases.pause(false, order()).await.unwrap();
    story.pass(30).await;
    let [old, new] = &story.all().await[..] else { panic!("not two cases") };
    assert_eq!((old.state, new.state, story.reports()), (State::Closed, State::Suspected, 0));
}

#[tokio::test]
async fn reported_hardware_that_returns_under_a_new_name_is_pointed_out() {
    let story = Story::new(automatic()).await;
    story
        .until(|case| case.report.as_ref().is_some_and(|it| it.status == ReportStatus::Done))
        .await;
    story.world().hosts.insert("n1".into(), host("new"));
    assert!(!story.until_state(State::Repaired).await.cordoned);

    story.world().now_s += 20.0 * 86_400.0;
    story.world().hosts.insert("m1".into(), host("n1"));
    story.pass(10).await;
    assert_says(&story.case().await.warnings[0], "reported as n1 is back as m1");

    story.world().run("8", 0, &["m0", "m1"]);
    story.world().fault = Fault::hosts(&["m1"]);
    story.pass(300).await;
    let again = story.cases.show(2).await.unwrap();
    assert_says(&again.case.warnings[0], "was reported as n1 in case 1");
    assert_says(again.case.next_step, "has been reported before");
    assert_eq!((again.history[0].id, story.reports()), (1, 1));
}

#[tokio::test]
async fn a_dismissed_host_gets_a_new_case_only_in_another_job() {
    let story = Story::new(automatic()).await;
    story.pass(20).await;
    story.act(Action::Dismiss).await.unwrap();
    story.pass(200).await;
    assert_eq!((story.all().await.len(), story.changes().len()), (1, 0));
    let dismissal = story.cases.show(1).await.unwrap().timeline.pop().unwrap();
    assert_eq!((&*dismissal.by, dismissal.state), ("oncall", State::Dismissed));

    story.world().jobs[0].key.id = "8".into();
    story.pass(10).await;
    assert_eq!(story.all().await[1].slow_in.len(), 1);
}

#[tokio::test]
async fn open_cases_stop_at_their_limit() {
    let config = Config { max_open_cases: 2, ..on_request(Mode::DryRun) };
    let story = Story::with(config, |world| world.fault = Fault::hosts(&["n0", "n1", "n2"])).await;
    story.pass(20).await;
    assert_eq!(story.all().await.len(), 2);
}

#[tokio::test]
async fn a_job_on_one_host_is_not_moved_off_it() {
    let story = Story::new(automatic()).await;
    let id = story.world().jobs.remove(0).key.id;
    story.world().run(&id, 0, &["n1"]);
    story.pass(900).await;
    let case = story.case().await;
    assert_eq!((case.state, story.changes().len()), (State::Suspected, 0));
    assert!(case.next_step.contains("CUDA_VISIBLE_DEVICES"), "{}", case.next_step);
}

/// The state of a reported host of eight GPUs, of which the third was slow, once it has had these.
async fn back_with(sightings: &[[&str; 8]]) -> State {
    let set = |world: &mut World, gpus: [&str; 8]| {
        let uuids = gpus.into_iter().filter(|uuid| !uuid.is_empty()).map(String::from);
        world.hosts.entry("n1".into()).or_default().hardware.gpu_uuids = uuids.collect();
    };
    let story = Story::with(automatic(), |world| world.slow_gpus = vec![2]).await;
    set(&mut story.world(), ["a", "b", "c", "d", "e", "f", "g", "h"]);
    story.until(super::filing::has_report(ReportStatus::Done)).await;
    for &gpus in sightings {
        set(&mut story.world(), gpus);
        story.pass(20).await;
    }
    let state = story.case().await.state;
    assert_eq!(story.world().cordons.is_empty(), !state.is_open());
    state
}

#[tokio::test]
async fn a_host_is_repaired_once_its_slow_gpu_has_been_replaced() {
    let replaced = ["a", "b", "NEW", "d", "e", "f", "g", "h"];
    let off_the_bus = ["a", "b", "", "d", "e", "f", "g", "h"];
    assert_eq!(back_with(&[replaced]).await, State::Repaired);
    assert_eq!(back_with(&[["NEW", "b", "c", "d", "e", "f", "g", "h"]]).await, State::Reported);
    assert_eq!(back_with(&[off_the_bus]).await, State::Reported);
    assert_eq!(back_with(&[off_the_bus, replaced]).await, State::Repaired);
}

#[tokio::test]
async fn a_case_that_spans_two_jobs_keeps_the_evidence_of_each_under_its_name() {
    let story = Story::with(on_request(Mode::DryRun), |world| world.fault = Fault::Job).await;
    story.pass(30).await;
    story.world().fail("plan", 2, super::world::down());
    story.act(Action::Test).await.unwrap();
    story.pass(10).await;
    story.world().jobs.clear();
    story.until_state(State::Suspected).await;
    story.world().run("8", 0, &["m0", "n1"]);
    story.pass(20).await;

    let detail = story.cases.show(1).await.unwrap();
    let (case, first) = (&detail.case, &detail.case.also_slowed[0]);
    assert_eq!((&*case.job.id, &*case.suspect.evidence[0]), ("8", "Late in job 8."));
    assert_eq!((&*first.job.id, &*first.suspect.evidence[0]), ("7", "Late in job 7."));
    assert_says(&case.summary, "job 8");
    let steps =
        [&detail.snapshot, &detail.other_snapshots[0].snapshot].map(|it| it.steps_before.len());
    assert_eq!(steps, [0, 20]);
    let of_first = CaseFilter { job: Some("7".into()), ..CaseFilter::default() };
    assert_eq!(story.cases.list(&of_first).await.unwrap().len(), 1);
}
