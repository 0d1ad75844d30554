//! Two operators, each with their own view of things.

use super::filing::has_report;
use super::world::down;
use super::*;
use crate::case::ReportStatus;
use crate::outside::ActionError;
use crate::preview::{Control, Preview, Seen};

fn by(name: &str) -> Order {
    Order { by: name.into(), unconfirmed: true, ..Order::default() }
}

impl Story {
    async fn preview(&self, action: Action) -> Preview {
        self.cases.preview(1, action, true).await.unwrap()
    }

    async fn confirm(&self, action: Action, preview: &Preview) -> Result<Case, Error> {
        self.cases.act_as_seen(1, action, by("ben"), &preview.seen).await
    }
}

async fn confirmed(mode: Mode) -> Story {
    let story = Story::new(Config { mode, ..automatic() }).await;
    story.until_state(State::Confirmed).await;
    story
}

#[tokio::test]
async fn a_dismissal_from_before_an_approval_does_not_declare_the_host_repaired() {
    let story = confirmed(Mode::Approve).await;
    let dismissal = story.preview(Action::Dismiss).await;
    story.act(Action::Approve).await.unwrap();
    story.until(has_report(ReportStatus::Done)).await;
    let refusal = story.confirm(Action::Dismiss, &dismissal).await.unwrap_err();
    assert_says(refusal, "oncall: Approved the report.");
    story.pass(20).await;
    assert_eq!(story.world().cordons.len(), 1);
    assert_eq!(story.preview(Action::Dismiss).await.title, "Declare repaired");
}

#[tokio::test]
async fn a_second_approval_is_refused_before_and_after_the_first_fails() {
    let story = confirmed(Mode::Approve).await;
    let approval = story.preview(Action::Approve).await;
    story.act(Action::Approve).await.unwrap();
    assert_says(story.act(Action::Approve).await.unwrap_err(), "oncall has approved it already");
    story.world().fail("send", 99, down());
    story.until(has_report(ReportStatus::Failed)).await;
    assert_says(story.confirm(Action::Approve, &approval).await.unwrap_err(), "The report failed");
}

#[tokio::test]
async fn the_passing_of_time_alone_makes_no_order_stale() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(20).await;
    let approval = story.preview(Action::Approve).await;
    story.pass(200).await;
    let report = story.confirm(Action::Approve, &approval).await.unwrap().report.unwrap();
    assert_eq!(Some(report.request), approval.request);
}

#[tokio::test]
async fn an_order_is_refused_after_a_restart_in_another_mode_or_with_another_provider() {
    let mut story = Story::new(on_request(Mode::DryRun)).await;
    story.pass(20).await;
    let approval = story.preview(Action::Approve).await;
    assert_says(&approval.effects[0], "nothing is sent");
    story.config.mode = Mode::Approve;
    story.restart().await;
    let refusal = story.confirm(Action::Approve, &approval).await.unwrap_err();
    assert_says(refusal, "the mode is now approve, and was dry-run");

    let approval = story.preview(Action::Approve).await;
    story.world().provider = "another";
    story.restart().await;
    assert_says(
        story.confirm(Action::Approve, &approval).await.unwrap_err(),
        "Reports now go to another",
    );
    story.pass(30).await;
    assert_eq!(story.reports(), 0);
}

#[tokio::test]
async fn a_test_names_every_host_that_it_drains_and_so_does_a_dismissal_in_mid_test() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(20).await;
    let of_one = story.preview(Action::Test).await;
    story.world().fault = Fault::hosts(&["n1", "n3"]);
    story.pass(20).await;
    assert_says(
        story.confirm(Action::Test, &of_one).await.unwrap_err(),
        "n1 (case 1), n3 (case 2)",
    );

    let of_both = story.preview(Action::Test).await;
    assert_eq!(of_both.plan.as_ref().unwrap().spares, ["s-n1", "s-n3"]);
    assert_eq!(story.changes(), [""; 0]);
    story.confirm(Action::Test, &of_both).await.unwrap();
    let effects = story.preview(Action::Dismiss).await.effects.join(" ");
    assert_says(effects, "Calls off the test of job 7, for n1 (case 1), n3 (case 2)");
}

#[tokio::test]
async fn a_dismissal_keeps_the_report_on_record() {
    for (mode, status) in
        [(Mode::DryRun, ReportStatus::DryRun), (Mode::Approve, ReportStatus::Withdrawn)]
    {
        let story = confirmed(mode).await;
        let before = story.case().await.report.unwrap();
        let after = story.act(Action::Dismiss).await.unwrap().report.unwrap();
        assert_eq!((after.status, after.request_id), (status, before.request_id));
    }
}

#[tokio::test]
async fn each_hold_and_each_pause_lasts_until_it_is_ended_itself() {
    for host in [Some("n1".to_owned()), None] {
        let mut story = Story::new(automatic()).await;
        let stop = Control::Stop { host: host.clone(), another: false };
        let lift = Control::Lift { host, id: None };
        for name in ["ana", "ana", "ben"] {
            story.cases.control(None, &stop, by(name), &Seen::default()).await.unwrap();
        }
        story.restart().await;
        let end = async |name| story.cases.control(None, &lift, by(name), &Seen::default()).await;
        assert_says(end("cy").await.unwrap_err(), "number 1, by ana; number 2, by ben");
        let status = end("ana").await.unwrap();
        assert_eq!(status.holds.len() + status.pauses.len(), 1);
        story.pass(150).await;
        assert_eq!(story.changes(), [""; 0]);
        end("ben").await.unwrap();
        story.until_state(State::Reported).await;
    }
}

#[tokio::test]
async fn resuming_lists_what_it_will_send_and_is_refused_once_that_is_more() {
    let story = confirmed(Mode::Approve).await;
    story.cases.pause(true, order()).await.unwrap();
    let resume = Control::Lift { host: None, id: None };
    let preview = async || story.cases.preview_control(None, &resume, &order()).await.unwrap();
    let harmless = preview().await;
    assert_says(&harmless.effects[1], "No report");
    story.act(Action::Approve).await.unwrap();
    let refusal = story.cases.control(None, &resume, order(), &harmless.seen).await.unwrap_err();
    assert_says(refusal, "Sends fake a report on n1");
    story.cases.control(None, &resume, order(), &preview().await.seen).await.unwrap();
    story.until_state(State::Reported).await;
}

#[tokio::test]
async fn resuming_also_lists_a_report_that_must_then_wait_for_the_cap() {
    let config = Config { max_reports_per_day: 0, ..on_request(Mode::Approve) };
    let story = Story::new(config).await;
    story.pass(20).await;
    story.cases.pause(true, order()).await.unwrap();
    story.approve_unconfirmed().await.unwrap();
    let resume = Control::Lift { host: None, id: None };
    let effects = story.cases.preview_control(None, &resume, &order()).await.unwrap().effects;
    assert_says(&effects[1], "Sends fake a report on n1");
    assert_says(&effects[1], "waits, because the cap");
}

#[tokio::test]
async fn resuming_in_auto_mode_says_that_a_test_can_end_in_a_report() {
    let story = Story::new(automatic()).await;
    story.cases.pause(true, order()).await.unwrap();
    story.pass(100).await;
    let resume = Control::Lift { host: None, id: None };
    let effects = story.cases.preview_control(None, &resume, &order()).await.unwrap().effects;
    assert_says(effects.join(" "), "is reported to fake unasked");
}

#[tokio::test]
async fn a_job_that_may_not_survive_is_moved_only_for_one_who_was_warned() {
    let story = Story::new(on_request(Mode::Approve)).await;
    story.pass(20).await;
    story.world().fail("plan", 1, ActionError::NoSpare("all are busy".into()));
    let without_a_plan = story.preview(Action::Test).await;
    story.world().needs_consent = Some("it may exit 0".into());
    story.confirm(Action::Test, &without_a_plan).await.unwrap();
    story.pass(50).await;
    assert_eq!(story.changes(), [""; 0]);
    assert_says(story.case().await.problem.unwrap().reason, "because it may exit 0");

    story.confirm(Action::Test, &story.preview(Action::Test).await).await.unwrap();
    story.until_state(State::Confirmed).await;
    let timeline = story.cases.show(1).await.unwrap().timeline;
    assert!(timeline.iter().any(|event| event.text.contains("although it may exit 0")));
}

#[tokio::test]
async fn a_dismissal_warns_of_a_report_that_may_have_arrived() {
    let story = confirmed(Mode::Approve).await;
    story.world().fail("send", 99, down());
    story.act(Action::Approve).await.unwrap();
    story.until(has_report(ReportStatus::Failed)).await;
    assert_says(story.preview(Action::Dismiss).await.effects.join(" "), "may have arrived");
}

#[tokio::test]
async fn an_approval_does_not_pass_to_an_instance_that_nobody_has_seen() {
    for (is_still_slow, reports) in [(true, 1), (false, 0)] {
        let story = Story::new(on_request(Mode::Approve)).await;
        story.world().fail("look_up", 1, ActionError::Refused("there is no such VM".into()));
        story.pass(20).await;
        story.world().jobs.retain(|_| is_still_slow);
        story.pass(200).await;
        let approval = story.preview(Action::Approve).await;
        story.confirm(Action::Approve, &approval).await.unwrap();
        story.pass(50).await;
        assert_eq!(story.reports(), reports);
        assert_says(approval.effects.join(" "), "has not found the instance");
        if !is_still_slow {
            story.approve_unconfirmed().await.unwrap();
            story.until_state(State::Reported).await;
        }
    }
}
