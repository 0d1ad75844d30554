//! Which reports are sent, and that none is sent twice.

use super::world::{down, host};
use super::*;
use crate::case::ReportStatus;
use crate::outside::{ActionError, Progress};
use laggard_detect::result::Cause;

pub fn has_report(status: ReportStatus) -> impl Fn(&Case) -> bool {
    move |case| case.report.as_ref().is_some_and(|report| report.status == status)
}

/// Why `auto` mode does not file a confirmed case in this world.
async fn left_to_a_person(change: impl FnOnce(&mut World)) -> String {
    let story = Story::with(automatic(), change).await;
    story.until_state(State::Confirmed).await;
    story.pass(50).await;
    assert_eq!(story.reports(), 0);
    let case = story.case().await;
    story.act(Action::Approve).await.unwrap();
    story.pass(10).await;
    assert_eq!(story.reports(), 1);
    case.problem.map_or(case.next_step, |problem| problem.reason)
}

#[tokio::test]
async fn a_dry_run_records_the_request_that_approve_mode_sends() {
    let mut story = Story::new(Config { mode: Config::default().mode, ..automatic() }).await;
    let recorded = story.until(has_report(ReportStatus::DryRun)).await.report.unwrap();
    story.act(Action::Approve).await.unwrap();
    story.pass(30).await;

    story.config.mode = Mode::Approve;
    story.restart().await;
    story.pass(30).await;
    assert_eq!(story.reports(), 0, "an approval given in a dry run sent a report");
    story.act(Action::Approve).await.unwrap();
    let sent = story.until(has_report(ReportStatus::Done)).await.report.unwrap();
    assert_eq!((sent.request, sent.approved_by.as_deref()), (recorded.request, Some("oncall")));
}

#[tokio::test]
async fn going_back_to_dry_run_stops_an_approved_report() {
    let mut story =
        Story::with(automatic(), |world| world.fail("send", 1, ActionError::Busy("429".into())))
            .await;
    story.until(|case| case.problem.is_some()).await;
    story.config.mode = Mode::DryRun;
    story.restart().await;
    story.pass(60).await;
    assert_eq!(story.reports(), 0);
}

#[tokio::test]
async fn a_cure_that_any_restart_would_bring_is_left_to_a_person() {
    let change =
        |world: &mut World| (world.fault, world.physical_evidence) = (Fault::UntilRestart, false);
    assert_says(left_to_a_person(change).await, "the restart alone may have cured the job");
}

#[tokio::test]
async fn a_cpu_cause_xid_errors_and_other_jobs_are_left_to_a_person() {
    assert_says(left_to_a_person(|world| world.cause = Cause::Cpu).await, "the cause is the CPU");
    let xid =
        |world: &mut World| world.hosts.entry("n1".into()).or_insert(host("n1")).xids.push(79);
    assert_says(left_to_a_person(xid).await, "XID errors [79]");
    assert_says(
        left_to_a_person(|world| world.run("8", 0, &["n1"])).await,
        "other jobs run on the host: 8",
    );
    assert_says(
        left_to_a_person(|world| world.unseen_jobs.push("9".into())).await,
        "job 9 runs on n1",
    );
}

#[tokio::test]
async fn a_job_with_no_step_time_is_not_restarted_unasked() {
    let story = Story::with(automatic(), |world| world.hides_steps = true).await;
    story.pass(200).await;
    let case = story.case().await;
    assert_eq!(case.state, State::Suspected);
    assert_says(case.next_step, "step time is not known");
}

#[tokio::test]
async fn a_wait_for_input_is_neither_tested_nor_reported_unasked_whatever_the_counters_show() {
    let story = Story::with(automatic(), |world| world.cause = Cause::Input).await;
    story.pass(30).await;
    story.world().run("7", 1, &["n0", "n1", "n2", "n3"]);
    story.pass(200).await;
    let case = story.case().await;
    assert_eq!((case.state, case.physical_evidence), (State::Suspected, false));
    assert_eq!(case.slow_in, []);
    assert_says(case.next_step, "look at its data and its loader");

    story.act(Action::Test).await.unwrap();
    story.until_state(State::Confirmed).await;
    story.pass(60).await;
    let case = story.case().await;
    assert_says(case.next_step, "A person must decide, because the rank waits for");
    assert_eq!((case.report, story.reports()), (None, 0));

    story.act(Action::Approve).await.unwrap();
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn hardware_that_is_slow_in_a_second_attempt_needs_no_counter() {
    let story = Story::with(automatic(), |world| world.physical_evidence = false).await;
    story.pass(30).await;
    story.world().run("7", 1, &["n0", "n1", "n2", "n3"]);
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn two_jobs_that_were_slow_side_by_side_are_not_two_witnesses() {
    let story = Story::with(automatic(), |world| world.physical_evidence = false).await;
    story.world().run("8", 0, &["m0", "n1"]);
    story.pass(30).await;
    story.world().jobs.pop();
    let case = story.until_state(State::Confirmed).await;
    assert_says(case.next_step, "the restart alone may have cured the job");
}

#[tokio::test]
async fn an_unconfirmed_case_is_filed_only_explicitly() {
    let story = Story::new(on_request(Mode::Auto)).await;
    story.pass(100).await;
    assert_says(story.act(Action::Approve).await.unwrap_err(), "add --unconfirmed");
    story.approve_unconfirmed().await.unwrap();
    story.pass(100).await;
    assert_says(story.approve_unconfirmed().await.unwrap_err(), "it is reported");
    assert_eq!((story.changes(), story.all().await.len()), (vec!["report n1".into()], 1));
}

#[tokio::test]
async fn a_name_that_has_passed_to_another_instance_is_not_reported() {
    let story = Story::new(automatic()).await;
    story.until_state(State::Testing).await;
    story.world().instance_id = "2002".into();
    let report = story.until(has_report(ReportStatus::Failed)).await.report.unwrap();
    assert_says(report.error.unwrap(), "n1 is now instance 2002, and the case is about 1001");
    story.act(Action::Approve).await.unwrap();
    story.pass(30).await;
    assert_eq!(story.reports(), 0);
}

#[tokio::test]
async fn an_agent_that_gives_another_instance_id_gets_nothing_reported() {
    let story = Story::new(automatic()).await;
    story.world().hosts.entry("n1".into()).or_insert(host("n1")).hardware.instance_id =
        "666".into();
    story.until_state(State::Confirmed).await;
    story.act(Action::Approve).await.unwrap();
    story.pass(30).await;
    assert_says(
        story.case().await.problem.unwrap().reason,
        "n1 is instance 1001, but its agent says 666",
    );
    assert_eq!(story.reports(), 0);
}

#[tokio::test]
async fn a_report_whose_answer_was_lost_is_found_and_not_sent_again() {
    let mut story = Story::with(automatic(), |world| world.fail("send!", 1, down())).await;
    story.world().fail("find", 2, down());
    story.until(has_report(ReportStatus::Sending)).await;
    assert_says(story.act(Action::Dismiss).await.unwrap_err(), "cannot be withdrawn");
    story.restart().await;
    story.until(has_report(ReportStatus::Done)).await;
    assert_eq!(story.reports(), 1);
}

#[tokio::test]
async fn a_report_given_up_in_doubt_keeps_its_id_when_approved_again() {
    let story =
        Story::with(Config { max_tries: 2, ..automatic() }, |world| world.fail("send!", 1, down()))
            .await;
    story.world().fail("find", 1, down());
    assert!(story.until(has_report(ReportStatus::Failed)).await.report.unwrap().in_doubt);
    assert_eq!(story.cases.status().reports[&ReportStatus::Failed], 1);
    story.act(Action::Approve).await.unwrap();
    story.until(has_report(ReportStatus::Done)).await;
    assert_eq!(story.reports(), 1);
}

#[tokio::test]
async fn where_the_provider_cannot_tell_only_a_person_sends_again() {
    let story = Story::with(automatic(), |world| world.fail("send", 1, down())).await;
    story.world().fail(
        "find",
        9,
        ActionError::Manual { reason: "unsure".into(), step: "Look.".into() },
    );
    assert_eq!(story.until(has_report(ReportStatus::Failed)).await.next_step, "Look.");
    story.pass(60).await;
    assert_eq!(story.reports(), 0);
    story.act(Action::Approve).await.unwrap();
    story.until(has_report(ReportStatus::Done)).await;
}

#[tokio::test]
async fn a_failed_operation_is_shown_and_not_retried() {
    let story =
        Story::with(automatic(), |world| world.ending = Progress::Failed("no capacity".into()))
            .await;
    assert_eq!(story.until(has_report(ReportStatus::Failed)).await.state, State::Confirmed);
    story.pass(100).await;
    assert_eq!(story.reports(), 1);
    story.act(Action::Approve).await.unwrap();
    story.pass(10).await;
    let ids = story.world().reports.clone();
    assert_ne!(ids[0], ids[1], "the provider would ignore the old id");
}

#[tokio::test]
async fn a_reported_host_stays_cordoned_until_it_is_declared_repaired() {
    let story = Story::new(automatic()).await;
    story.until(has_report(ReportStatus::Done)).await;
    story.world().now_s += 5.0 * 86_400.0;
    story.pass(10).await;
    assert_eq!(story.world().cordons.len(), 1);
    assert_eq!(story.act(Action::Dismiss).await.unwrap().state, State::Repaired);
    story.pass(10).await;
    assert!(story.world().cordons.is_empty());
}

#[tokio::test]
async fn what_stands_in_the_way_of_a_report_or_of_a_hosts_return_is_shown() {
    let story = Story::new(Config { mode: Mode::DryRun, ..automatic() }).await;
    story.world().obstacles.push("It has no reservation.".into());
    story.world().remaining_steps.push("Start its VM.".into());
    let case = story.until(has_report(ReportStatus::DryRun)).await;
    assert_eq!(case.warnings, ["It has no reservation.", "Start its VM."]);
}

#[tokio::test]
async fn hardware_that_awaits_repair_is_not_reported_by_a_second_case() {
    let by_instance_alone = crate::Hardware { instance_id: "1001".into(), ..Default::default() };
    for hardware in [host("n1").hardware, by_instance_alone, Default::default()] {
        let story = Story::new(automatic()).await;
        story.world().hosts.entry("n1".into()).or_default().hardware = hardware;
        story.until(has_report(ReportStatus::Done)).await;
        story.world().now_s += 2.0 * 86_400.0;
        story.world().run("8", 0, &["m0", "n1"]);
        story.pass(300).await;
        let approve = || story.cases.act(2, Action::Approve, order());
        assert_says(approve().await.unwrap_err(), "case 1 has reported this hardware");

        story.act(Action::Dismiss).await.unwrap();
        story.pass(30).await;
        assert_says(&story.all().await[1].next_step, "has been reported before");
        assert_eq!(story.reports(), 1);
        approve().await.unwrap();
    }
}

#[tokio::test]
async fn a_report_in_doubt_outlives_its_case_until_a_person_has_looked() {
    let config = Config { max_tries: 1, ..on_request(Mode::Approve) };
    let story = Story::with(config, |world| world.fail("send!", 1, down())).await;
    story.pass(20).await;
    story.approve_unconfirmed().await.unwrap();
    story.until(has_report(ReportStatus::Failed)).await;
    story.act(Action::Dismiss).await.unwrap();
    story.world().jobs[0].key.id = "8".into();
    story.pass(20).await;
    assert_eq!(story.cases.list(&CaseFilter::default()).await.unwrap().len(), 2);
    let approve = || story.cases.act(2, Action::Approve, Order { unconfirmed: true, ..order() });
    assert_says(approve().await.unwrap_err(), "or may have");
    story.act(Action::Dismiss).await.unwrap();
    approve().await.unwrap();
}
