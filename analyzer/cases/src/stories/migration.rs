//! The migration test, and each way in which it can end.

use super::world::{down, host};
use super::*;
use crate::case::{Phase, TaskKind};
use crate::outside::{ActionError, Cordon, Placement};

fn in_phase(phase: Phase) -> impl Fn(&Case) -> bool {
    move |case| case.test.as_ref().is_some_and(|test| test.phase == phase)
}

/// Plays a test in which something changes once the job has been moved.
async fn spoiled_by(change: impl FnOnce(&mut World)) -> Case {
    let story = Story::new(automatic()).await;
    story.until(in_phase(Phase::Waiting)).await;
    change(&mut story.world());
    let case = story.until(in_phase(Phase::Ended)).await;
    assert_eq!((case.state, case.cordoned, story.reports()), (State::Inconclusive, false, 0));
    case
}

#[tokio::test]
async fn a_bad_host_is_cordoned_swapped_confirmed_and_reported_once() {
    let story = Story::new(automatic()).await;
    story.pass(50).await;
    assert_eq!(story.changes(), [""; 0]);
    story.pass(400).await;
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "report n1"]);
    let detail = story.cases.show(1).await.unwrap();
    let test = detail.case.test.unwrap();
    let gain = test.speedup.unwrap();
    assert!(0.18 < gain.low && gain.low < 0.2 && 0.2 < gain.high && gain.high < 0.22, "{gain:?}");
    assert_eq!(
        (detail.case.state, &test.replacements[..]),
        (State::Reported, &["s-n1".into()][..])
    );
    assert!(
        detail.snapshot.steps_before[0].step_s > 2.3 && detail.snapshot.steps_after[0].step_s < 2.1
    );
    assert_eq!(story.world().log.len(), detail.timeline.len());
}

#[tokio::test]
async fn a_job_is_restarted_only_on_request_by_default() {
    let story = Story::new(Config { test: Config::default().test, ..automatic() }).await;
    story.pass(200).await;
    assert_eq!(story.changes(), [""; 0]);
    assert_says(story.case().await.next_step, "laggard cases test 1");
    story.act(Action::Test).await.unwrap();
    assert_says(story.act(Action::Test).await.unwrap_err(), "the case is testing");
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn all_suspects_of_a_job_are_swapped_in_one_move() {
    let story = Story::with(automatic(), |world| world.fault = Fault::hosts(&["n1", "n3"])).await;
    story.pass(300).await;
    assert_eq!(
        story.changes(),
        ["cordon n1", "cordon n3", "move 7 off n1 n3", "report n1", "report n3"]
    );
}

#[tokio::test]
async fn slowness_that_follows_the_rank_clears_the_host_and_restarts_the_job_once() {
    let story = Story::with(automatic(), |world| world.fault = Fault::Rank(1)).await;
    assert_says(story.until_state(State::Cleared).await.summary, "Look at that rank's share");
    story.pass(300).await;
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "uncordon n1"]);
    assert_says(&story.all().await[1].next_step, "case 1 has tested the job already");
}

#[tokio::test]
async fn a_rank_that_the_detector_no_longer_blames_on_its_host_clears_the_case_too() {
    let setup = |world: &mut World| (world.fault, world.remembers_ranks) = (Fault::Rank(1), true);
    let story = Story::with(automatic(), setup).await;
    assert_says(story.until_state(State::Cleared).await.summary, "Look at that rank's share");
    story.pass(300).await;
    assert_eq!(story.all().await.len(), 1);
}

#[tokio::test]
async fn a_job_that_is_no_faster_clears_the_host() {
    let story = Story::with(automatic(), |world| world.fault = Fault::Job).await;
    assert_says(story.until_state(State::Cleared).await.summary, "stayed with the job");
    assert!(story.world().cordons.is_empty());
}

#[tokio::test]
async fn a_fault_that_faded_just_before_the_move_proves_nothing() {
    let story = Story::new(on_request(Mode::Auto)).await;
    story.pass(200).await;
    story.world().faded = true;
    story.pass(20).await;
    story.act(Action::Test).await.unwrap();
    story.cases.step().await;
    assert_says(story.until_state(State::Inconclusive).await.summary, "already faded");
}

#[tokio::test]
async fn a_host_that_has_recovered_is_not_tested() {
    let story = Story::new(on_request(Mode::Auto)).await;
    story.pass(60).await;
    story.act(Action::Test).await.unwrap();
    story.world().fault = Fault::hosts(&[]);
    assert_says(story.until_state(State::Inconclusive).await.summary, "already faded");
    assert_says(story.act(Action::Test).await.unwrap_err(), "not holding up a job now");
    assert_eq!(story.changes(), [""; 0]);
}

#[tokio::test]
async fn a_replacement_with_the_same_gpus_proves_nothing() {
    let case = spoiled_by(|world| drop(world.hosts.insert("s-n1".into(), host("n1")))).await;
    assert_says(case.summary, "s-n1 is the same hardware as n1");
}

#[tokio::test]
async fn another_suspect_proves_nothing() {
    let case = spoiled_by(|world| world.fault = Fault::hosts(&["n1", "n3"])).await;
    assert_says(case.summary, "another suspect appeared, n3");
}

#[tokio::test]
async fn a_job_that_changed_proves_nothing() {
    assert_says(
        spoiled_by(|world| world.jobs[0].pattern = 9).await.summary,
        "communicates differently",
    );
    assert_says(
        spoiled_by(|world| world.jobs[0].hosts[2] = "x".into()).await.summary,
        "other hosts were swapped",
    );
    assert_says(
        spoiled_by(|world| world.jobs[0].hosts.truncate(3)).await.summary,
        "3 of its hosts",
    );
}

#[tokio::test]
async fn a_job_that_ended_proves_nothing() {
    assert_says(spoiled_by(|world| world.jobs.clear()).await.summary, "the job ended");
}

#[tokio::test]
async fn without_a_spare_the_job_is_left_running() {
    let config = Config { spare_wait_s: 150.0, ..automatic() };
    let story = Story::with(config, |world| {
        world.fail("plan", 99, ActionError::NoSpare("none idle".into()))
    })
    .await;
    assert_says(
        story.until_state(State::Inconclusive).await.summary,
        "no spare host came: none idle",
    );
    story.pass(100).await;
    assert_eq!(story.changes(), [""; 0]);
}

#[tokio::test]
async fn a_job_that_waits_in_vain_gets_its_host_back() {
    let config = Config { spare_wait_s: 100.0, ..automatic() };
    let story = Story::with(config, |world| world.fail("spare", 1, down())).await;
    assert_says(story.until_state(State::Inconclusive).await.summary, "no spare host came");
    story.pass(200).await;
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "restore 7", "uncordon n1"]);
}

#[tokio::test]
async fn a_move_by_hand_is_judged_whether_requeued_or_submitted_anew() {
    for (id, attempt) in [("7", 1), ("8", 0)] {
        let story = Story::new(on_request(Mode::Approve)).await;
        story.pass(60).await;
        story.world().jobs.clear();
        story.world().run(id, attempt, &["n0", "spare", "n2", "n3"]);
        let test = story.until_state(State::Confirmed).await.test.unwrap();
        assert_eq!(
            (test.by_hand, &*test.moved_job.unwrap().id, story.changes().len()),
            (true, id, 0)
        );
    }
}

#[tokio::test]
async fn a_different_job_on_the_same_hosts_is_no_move() {
    let story = Story::new(on_request(Mode::Auto)).await;
    story.pass(60).await;
    story.world().jobs.clear();
    story.world().run("8", 0, &["n0", "spare", "n2", "n3"]);
    story.world().jobs[0].pattern = 9;
    story.pass(200).await;
    assert_eq!(story.case().await.test, None);
}

#[tokio::test]
async fn a_suspect_that_recovered_is_not_confirmed_along_with_a_real_one() {
    let story =
        Story::with(on_request(Mode::Approve), |world| world.fault = Fault::hosts(&["n1", "n2"]))
            .await;
    story.pass(60).await;
    story.world().fault = Fault::hosts(&["n1"]);
    story.pass(40).await;
    story.world().run("7", 1, &["n0", "a", "b", "n3"]);
    story.until_state(State::Confirmed).await;
    assert_eq!(story.all().await[1].state, State::Inconclusive);
}

#[tokio::test]
async fn a_move_is_judged_where_attempts_are_not_counted() {
    let story = Story::with(automatic(), |world| world.counts_attempts = false).await;
    let gain = story.until_state(State::Reported).await.test.unwrap().speedup.unwrap();
    assert!((gain.estimate - 0.2).abs() < 0.01, "{gain:?}");
}

#[tokio::test]
async fn someone_elses_cordon_is_never_lifted() {
    let story = Story::with(automatic(), |world| world.fault = Fault::Rank(1)).await;
    story.world().cordons.insert("n1".into(), Cordon::Theirs("bad fan".into()));
    story.until_state(State::Cleared).await;
    assert_eq!(story.changes(), ["move 7 off n1"]);
}

#[tokio::test]
async fn nothing_is_done_unless_the_scheduler_has_the_job_on_the_host() {
    let elsewhere = Placement::Running { attempt: None, hosts: vec!["other".into()] };
    let story = Story::with(automatic(), |world| world.placement = Some(elsewhere)).await;
    story.pass(100).await;
    story.act(Action::Test).await.unwrap();
    story.pass(20).await;
    story.approve_unconfirmed().await.unwrap();
    story.pass(20).await;
    assert_says(story.case().await.problem.unwrap().reason, "job 7 does not run on n1");
    assert_eq!(story.changes(), [""; 0]);
}

#[tokio::test]
async fn a_scheduler_that_is_down_for_a_while_is_waited_for() {
    let mut story = Story::with(automatic(), |world| world.fail("migrate!", 2, down())).await;
    let problem = story.until(|case| case.problem.is_some()).await.problem.unwrap();
    assert_eq!(
        (problem.task, &*problem.reason, problem.given_up),
        (TaskKind::Migrate, "it is down", false)
    );
    story.restart().await;
    assert_eq!(story.until_state(State::Reported).await.problem, None);
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "report n1"]);
}

#[tokio::test]
async fn a_step_that_fails_halfway_is_undone() {
    for (method, changes) in [
        ("cordon!", &["cordon n1", "uncordon n1"][..]),
        ("migrate!", &["cordon n1", "move 7 off n1", "restore 7", "uncordon n1"]),
    ] {
        let story = Story::with(Config { max_tries: 3, ..automatic() }, |world| {
            world.fail(method, 3, down())
        })
        .await;
        let case = story.until(in_phase(Phase::Ended)).await;
        assert_eq!((case.state, &*case.problem.unwrap().reason), (State::Suspected, "it is down"));
        story.pass(100).await;
        assert_eq!(story.changes(), changes);
    }
}

#[tokio::test]
async fn what_cannot_be_undone_is_spelled_out_and_tried_until_it_can() {
    let story = Story::new(Config { max_tries: 2, ..automatic() }).await;
    story.world().fail("migrate!", 2, down());
    story.world().fail("restore", 99, down());
    story.world().fail("uncordon", 99, ActionError::Refused("forbidden".into()));
    story.pass(300).await;
    let case = story.case().await;
    assert_says(&case.next_step, "Job 7 may still be held");
    assert_says(&case.next_step, "n1 is still cordoned");
    assert_eq!(story.cases.status().stuck, 1);
    story.world().stop_failing();
    story
        .until(|case| !case.cordoned && case.tasks.iter().all(|it| it.kind == TaskKind::Unpin))
        .await;
    assert!(story.world().cordons.is_empty() && !story.world().jobs[0].held);
}

#[tokio::test]
async fn a_job_that_cannot_be_freed_keeps_no_other_held() {
    let story = Story::new(Config { max_tries: 2, ..on_request(Mode::Approve) }).await;
    story.world().forbidden_job = Some("7");
    for id in ["7", "8"] {
        story.world().run(id, 0, &["n0", "n1"]);
        story.pass(30).await;
        story.world().fail("migrate!", 2, down());
        story.act(Action::Test).await.unwrap();
        story.until(in_phase(Phase::Ended)).await;
    }
    story.pass(200).await;
    assert_eq!(story.world().jobs.iter().map(|job| job.held).collect::<Vec<_>>(), [true, false]);
    assert_says(story.case().await.next_step, "Job 7 may still be held");
}

#[tokio::test]
async fn a_move_that_needs_consent_is_made_only_on_request() {
    let story =
        Story::with(automatic(), |world| world.needs_consent = Some("it may exit 0".into())).await;
    let case = story.until(|case| case.problem.is_some()).await;
    assert_says(case.problem.unwrap().reason, "because it may exit 0");
    story.pass(100).await;
    assert_eq!(story.changes(), [""; 0]);
    story.act(Action::Test).await.unwrap();
    story.until_state(State::Reported).await;
}

/// The states of a real suspect, and of one beside it that is said to cost this much.
async fn beside_a_wrong_suspect(cost: f64, has_counter: bool) -> (Vec<State>, Vec<String>) {
    let story = Story::new(automatic()).await;
    story.world().physical_evidence = has_counter;
    story.world().also_named.insert("n3".into(), cost);
    // Both are slow in a second attempt, which is all that `auto` asks of a confirmed host.
    story.pass(30).await;
    story.world().run("7", 1, &["n0", "n1", "n2", "n3"]);
    story.pass(300).await;
    let reports = story.changes().into_iter().filter(|change| change.starts_with("report"));
    (story.all().await.iter().map(|case| case.state).collect(), reports.collect())
}

#[tokio::test]
async fn one_gain_confirms_only_a_suspect_with_evidence_of_its_own() {
    let only_n1 = (vec![State::Reported, State::Inconclusive], vec!["report n1".to_owned()]);
    assert_eq!(beside_a_wrong_suspect(0.2, true).await, only_n1, "a counter");
    assert_eq!(
        beside_a_wrong_suspect(0.05, false).await,
        only_n1,
        "a gain beyond the other's cost"
    );
    for cost in [0.2, 0.3] {
        assert_eq!(
            beside_a_wrong_suspect(cost, false).await,
            (vec![State::Inconclusive; 2], vec![])
        );
    }
}

#[tokio::test]
async fn a_kept_host_that_came_back_as_another_machine_proves_nothing() {
    let case = spoiled_by(|world| drop(world.hosts.insert("n2".into(), host("new")))).await;
    assert_says(case.summary, "n2 came back on other hardware");
}

#[tokio::test]
async fn a_step_that_only_a_person_can_do_is_shown_and_then_judged() {
    let manual = ActionError::Manual { reason: "unsafe".into(), step: "Move it yourself.".into() };
    for method in ["plan", "migrate"] {
        let story = Story::with(automatic(), |world| world.fail(method, 1, manual.clone())).await;
        assert_eq!(story.until(|case| case.problem.is_some()).await.next_step, "Move it yourself.");
        story.world().run("7", 1, &["n0", "spare", "n2", "n3"]);
        assert_eq!(story.until_state(State::Reported).await.problem, None);
    }
}

#[tokio::test]
async fn a_moved_job_is_unpinned_when_it_is_next_queued_however_long_its_case_has_ended() {
    let mut story = Story::with(automatic(), |world| world.fault = Fault::Job).await;
    story.until_state(State::Cleared).await;
    story.world().now_s += 9.0 * 86_400.0;
    story.restart().await;
    story.pass(100).await;
    assert!(story.world().jobs[0].pinned);
    story.world().jobs[0].held = true;
    story.until(|case| case.tasks.is_empty()).await;
    assert!(!story.world().jobs[0].pinned);
}

#[tokio::test]
async fn a_move_by_hand_is_judged_although_the_spare_is_heard_before_the_suspect_has_left() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(60).await;
    story.world().jobs[0].hosts.push("spare".into());
    story.pass(10).await;
    story.world().jobs[0].hosts.swap_remove(1);
    story.until_state(State::Confirmed).await;
}
