//! The pause, holds, the breaker, the caps and expiry, each through a restart.

use super::filing::has_report;
use super::world::down;
use super::*;
use crate::case::ReportStatus;
use crate::outside::ActionError;
use rand::{RngExt, SeedableRng, rngs::StdRng};

/// Jobs of two hosts each, one of them slow.
fn many_faults(world: &mut World, count: usize) {
    world.jobs.clear();
    let slow: Vec<_> = (0..count).map(|n| format!("bad{n}")).collect();
    for (n, host) in slow.iter().enumerate() {
        world.run(&n.to_string(), 0, &[&format!("good{n}"), host]);
    }
    world.fault = Fault::Hosts(slow);
}

#[tokio::test]
async fn fifty_confirmed_hosts_under_a_cap_of_two_give_two_reports() {
    let config = Config {
        max_reports_per_day: 2,
        max_cordoned_hosts: 50,
        breaker_suspects: 50,
        expire_after_s: 2.0 * 86_400.0,
        ..automatic()
    };
    let mut story = Story::with(config, |world| many_faults(world, 50)).await;
    story.pass(170).await;
    story.restart().await;
    story.cases.act(50, Action::Approve, order()).await.unwrap();
    story.pass(30).await;
    let status = story.cases.status();
    assert_eq!((status.cases[&State::Confirmed], status.cases[&State::Reported]), (48, 2));
    assert_eq!((story.reports(), status.reports_today), (2, 2));
    assert_says(&story.all().await[49].next_step, "the cap of 2 reports in 24 hours");

    story.world().now_s += 86_400.0;
    story.pass(20).await;
    assert_eq!(story.reports(), 4);
}

#[tokio::test]
async fn no_more_hosts_are_cordoned_than_the_cap() {
    let config = Config { max_cordoned_hosts: 2, ..automatic() };
    let mut story = Story::with(config, |world| many_faults(world, 3)).await;
    story.pass(80).await;
    story.restart().await;
    story.pass(150).await;
    assert_eq!((story.world().cordons.len(), story.cases.status().cordoned), (2, 2));
    assert_says(
        story.cases.act(3, Action::Test, order()).await.unwrap_err(),
        "cap of 2 hosts cordoned",
    );
}

#[tokio::test]
async fn many_suspects_at_once_trip_the_breaker_until_an_operator_resets_it() {
    let mut story =
        Story::with(Config { breaker_suspects: 2, ..automatic() }, |world| many_faults(world, 3))
            .await;
    story.pass(30).await;
    story.restart().await;
    story.pass(100).await;
    assert_says(&story.cases.status().breakers["default"].reason, "3 hosts turned suspect");
    assert_eq!(story.changes(), [""; 0]);
    story.cases.pause(false, order()).await.unwrap();
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn many_silent_hosts_stop_automatic_filing_but_not_an_operator() {
    let story = Story::new(automatic()).await;
    story.pass(90).await;
    story.world().silent = 200;
    story.until_state(State::Confirmed).await;
    story.pass(30).await;
    assert_says(story.case().await.next_step, "200 hosts fell silent");
    assert_eq!(story.reports(), 0);
    story.act(Action::Approve).await.unwrap();
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn a_case_that_went_stale_during_a_pause_is_not_acted_on() {
    let mut story = Story::new(automatic()).await;
    story.pass(90).await;
    story.cases.pause(true, order()).await.unwrap();
    story.until(has_report(ReportStatus::Approved)).await;
    story.restart().await;
    story.pass(30).await;
    story.world().now_s += 3.0 * 86_400.0;
    story.cases.pause(false, order()).await.unwrap();
    story.cases.step().await;
    assert_says(story.case().await.summary, "Expired");
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "uncordon n1"]);
}

#[tokio::test]
async fn nothing_overrides_a_hold() {
    let mut story = Story::new(automatic()).await;
    story.cases.hold(None, "n1", true, order()).await.unwrap();
    story.restart().await;
    story.cases.pause(false, order()).await.unwrap();
    story.pass(150).await;
    assert_says(story.act(Action::Test).await.unwrap_err(), "oncall holds n1");
    assert_says(story.approve_unconfirmed().await.unwrap_err(), "oncall holds n1");
    assert_eq!(story.changes(), [""; 0]);
    story.cases.hold(None, "n1", false, order()).await.unwrap();
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn a_hold_stops_a_report_in_doubt_from_being_sent_again() {
    let story = Story::with(automatic(), |world| world.fail("send", 1, down())).await;
    story.until(has_report(ReportStatus::Sending)).await;
    story.cases.hold(None, "n1", true, order()).await.unwrap();
    story.pass(100).await;
    assert_eq!(story.reports(), 0);
}

#[tokio::test]
async fn a_pause_in_the_middle_of_a_move_frees_the_job_and_changes_no_host() {
    let story = Story::with(automatic(), |world| world.fail("migrate!", 1, down())).await;
    story.until(|case| case.problem.is_some()).await;
    story.cases.pause(true, order()).await.unwrap();
    story.pass(30).await;
    assert_eq!(story.changes(), ["cordon n1", "move 7 off n1", "restore 7"]);
    assert_says(story.case().await.next_step, "stays cordoned, because oncall paused");
}

/// Faults, failures, orders and restarts, in any order.
#[tokio::test]
async fn no_run_of_events_files_twice_or_passes_a_guard() {
    let mut reports = 0;
    for seed in 0..12 {
        let mut random = StdRng::seed_from_u64(seed);
        let config =
            Config { max_tries: 2, spare_wait_s: 60.0, max_reports_per_day: 1, ..automatic() };
        let mut story = Story::with(config, |world| many_faults(world, 2)).await;
        let (mut held, mut paused) = (false, false);
        for _ in 0..50 {
            let id = random.random_range(1..=2);
            let explicit = Order { unconfirmed: true, ..order() };
            match random.random_range(0..20) {
                0 => story.restart().await,
                1 => drop(story.cases.act(id, Action::Test, order()).await),
                2 => drop(story.cases.act(id, Action::Approve, explicit).await),
                3 if id == 1 => drop(story.cases.act(id, Action::Dismiss, order()).await),
                4 => {
                    held = !story
                        .cases
                        .hold(None, "bad0", !held, order())
                        .await
                        .unwrap()
                        .holds
                        .is_empty()
                }
                5 => paused = story.cases.pause(!paused, order()).await.unwrap().paused.is_some(),
                6..=10 => {
                    let methods =
                        ["plan", "cordon!", "migrate!", "spare", "send", "send!", "find", "follow"];
                    let method = methods[random.random_range(0..methods.len())];
                    let busy = method == "send" && id == 1;
                    story.world().fail(
                        method,
                        id as usize,
                        if busy { ActionError::Busy("429".into()) } else { down() },
                    );
                }
                _ => {}
            }
            let before = story.changes().len();
            story.pass(10).await;
            for change in
                story.changes()[before..].iter().filter(|change| !change.starts_with("restore"))
            {
                assert!(!(paused || held && change.ends_with("bad0")), "seed {seed}: {change}");
            }
            let cases = story.all().await;
            let known =
                |host: &String| cases.iter().any(|case| case.host == *host && case.cordoned);
            assert!(story.world().cordons.keys().all(known), "seed {seed}: a cordon was forgotten");
        }
        assert!(story.reports() <= 1, "seed {seed}: {:?}", story.changes());
        reports += story.reports();
    }
    assert!(reports >= 6, "too few runs got as far as a report: {reports}");
}
