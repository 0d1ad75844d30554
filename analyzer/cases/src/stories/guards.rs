//! The pause, holds, the breaker, the caps and expiry, each through a restart.

use super::filing::has_report;
use super::world::down;
use super::*;
use crate::case::ReportStatus;
use crate::outside::ActionError;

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

#[tokio::test]
async fn the_cordon_of_a_deleted_node_no_longer_uses_up_the_cap() {
    let config = Config { max_cordoned_hosts: 1, ..automatic() };
    let story = Story::with(config, |world| many_faults(world, 2)).await;
    story.until(has_report(ReportStatus::Done)).await;
    assert_says(&story.all().await[1].next_step, "cap of 1 hosts cordoned");
    story.world().deleted.push("bad0".into());
    story.pass(250).await;
    let [deleted, second] = &story.all().await[..] else { panic!("not two cases") };
    assert_eq!((deleted.cordoned, second.state), (false, State::Reported));
}

#[tokio::test]
async fn a_refused_connection_is_no_report_and_leaves_the_cap_alone() {
    let refused = ActionError::Busy("connection refused".into());
    let config = Config { max_reports_per_day: 1, max_tries: 2, ..automatic() };
    let story = Story::with(config, |world| world.fail("send", 2, refused)).await;
    for status in [ReportStatus::Approved, ReportStatus::Failed] {
        let case = story.until(|case| case.problem.is_some() && has_report(status)(case)).await;
        assert_eq!((case.report.unwrap().sent_s, story.cases.status().reports_today), (None, 0));
    }
    story.act(Action::Approve).await.unwrap();
    story.until_state(State::Reported).await;
    assert_eq!(story.cases.status().reports_today, 1);
}
