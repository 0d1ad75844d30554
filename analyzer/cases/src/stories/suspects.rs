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
