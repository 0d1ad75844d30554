//! Probes: of a suspect whose job has ended or moved, and of a host that has been repaired.

use super::world::{down, host};
use super::*;
use crate::case::{ReportStatus, TaskKind};
use crate::outside::{ActionError, Cordon, ProbeJob};
use crate::probe::{ProbeFilter, ProbePhase, ProbeRecord};
use laggard_detect::result::Cause;
use laggard_probe::{HostResult, Measurement, Outcome, Setup, Test};

/// Probes and files by itself, and moves a job only on request.
fn probing() -> Config {
    Config {
        probe: TestPolicy::Auto,
        probe_command: vec!["probe".into()],
        ..on_request(Mode::Auto)
    }
}

fn result(run: &str, name: &str, outcome: Outcome) -> ProbeRecord {
    let result = HostResult {
        run: run.into(),
        host: name.into(),
        result: outcome,
        findings: Vec::from_iter((outcome == Outcome::Slow).then(|| "GPU 0 is 20% slow.".into())),
        setup: Setup { is_gpu: true, ..Setup::default() },
        measurements: vec![Measurement { test: Test::Matmul, outcome, ..Measurement::default() }],
        ..HostResult::default()
    };
    ProbeRecord { cluster: "default".into(), hardware: host(name).hardware, result }
}

impl Story {
    pub(super) async fn send(&self, probe: &ProbeJob, outcome: Outcome) {
        self.cases.take_probe(result(&probe.run, &probe.host, outcome)).await.unwrap();
    }

    async fn until_phase(&self, phase: ProbePhase) -> Case {
        self.until(|case| case.probing.as_ref().is_some_and(|it| it.phase == phase)).await
    }

    async fn until_probe(&self) -> ProbeJob {
        self.until_phase(ProbePhase::Running).await;
        self.world().probes.last().unwrap().0.clone()
    }

    /// n1's agent goes on reporting.
    fn end_job(&self) {
        self.world().jobs.clear();
        self.world().hosts.insert("n1".into(), host("n1"));
    }

    /// No counter shows n1's fault, its job has ended, and its probe runs.
    async fn with_probe(config: Config) -> (Story, ProbeJob) {
        let story = Story::with(config, |world| world.physical_evidence = false).await;
        story.until_phase(ProbePhase::Waiting).await;
        story.end_job();
        let probe = story.until_probe().await;
        (story, probe)
    }

    async fn with_report() -> Story {
        let (story, probe) = Story::with_probe(probing()).await;
        story.send(&probe, Outcome::Slow).await;
        story
            .until(|case| case.report.as_ref().is_some_and(|it| it.status == ReportStatus::Done))
            .await;
        story
    }
}

#[tokio::test]
async fn a_failed_probe_confirms_and_is_reported_with_no_restart() {
    let story = Story::with_report().await;
    assert_eq!(story.changes(), ["cordon n1", "probe n1", "restore n1", "report n1"]);
    let detail = story.cases.show(1).await.unwrap();
    assert!(detail.case.physical_evidence && detail.case.cordoned && detail.case.test.is_none());
    assert_eq!(detail.probe_results[0].result.findings, detail.case.probes[0].findings);
}

#[tokio::test]
async fn nothing_is_probed_unasked_and_an_order_waits_for_the_job() {
    let story = Story::new(Config { probe: TestPolicy::OnRequest, ..probing() }).await;
    story.pass(300).await;
    assert_says(story.case().await.next_step, "`laggard cases probe 1`");
    assert!(story.changes().is_empty());
    story.act(Action::Probe).await.unwrap();
    assert_says(story.act(Action::Probe).await.unwrap_err(), "a probe is under way");
    story.pass(600).await;
    assert_eq!(story.changes(), ["cordon n1"]);
    story.end_job();
    assert_eq!(story.until_probe().await.command[..2], ["probe", "--run"]);
}

#[tokio::test]
async fn a_pass_is_shown_and_frees_the_host_but_does_not_end_the_case() {
    let (story, probe) = Story::with_probe(probing()).await;
    story.send(&probe, Outcome::Pass).await;
    story.pass(600).await;
    let case = story.case().await;
    assert_eq!((case.state, case.probes[0].result), (State::Suspected, Outcome::Pass));
    assert_eq!(story.changes(), ["cordon n1", "probe n1", "restore n1", "uncordon n1"]);
}

#[tokio::test]
async fn after_a_move_the_report_waits_for_the_probe_and_a_pass_does_not_stop_it() {
    let story = Story::new(Config { test: TestPolicy::Auto, ..probing() }).await;
    let probe = story.until_probe().await;
    story.pass(60).await;
    assert_eq!((story.case().await.state, story.reports()), (State::Confirmed, 0));
    story.send(&probe, Outcome::Pass).await;
    story.until_state(State::Reported).await;
    assert_eq!(
        story.changes(),
        ["cordon n1", "move 7 off n1", "probe n1", "restore n1", "report n1"]
    );
}

#[tokio::test]
async fn a_move_that_proves_nothing_keeps_the_cordon_for_the_probe() {
    let story = Story::new(Config { test: TestPolicy::Auto, ..probing() }).await;
    story.until(|case| case.test.as_ref().is_some_and(|it| it.moved_job.is_some())).await;
    story.end_job();
    let probe = story.until_probe().await;
    assert_eq!(story.case().await.state, State::Inconclusive);
    story.send(&probe, Outcome::Slow).await;
    story.until_state(State::Reported).await;
    assert!(!story.changes().contains(&"uncordon n1".into()));
}

#[tokio::test]
async fn only_the_run_that_it_asked_for_on_its_own_hardware_counts() {
    let changes: [fn(&mut ProbeRecord); 5] = [
        |it| it.result.run = "case-1-other".into(),
        |it| it.result.host = "n2".into(),
        |it| it.cluster = "other".into(),
        |it| it.hardware = host("new").hardware,
        |it| (it.hardware, it.result.setup) = Default::default(),
    ];
    for change in changes {
        let (story, probe) = Story::with_probe(probing()).await;
        let mut record = result(&probe.run, "n1", Outcome::Slow);
        change(&mut record);
        story.cases.take_probe(record).await.unwrap();
        story.pass(60).await;
        let case = story.case().await;
        assert_eq!((case.state, case.physical_evidence), (State::Suspected, false));
    }
}

#[tokio::test]
async fn a_probe_that_gives_no_result_ends_and_leaves_nothing() {
    let troubles: [fn(&mut World); 2] =
        [|world| world.probes[0].1 = false, |world| world.now_s += 5000.0];
    for (trouble, why) in troubles.into_iter().zip(["its job ended", "resources"]) {
        let (story, _) = Story::with_probe(probing()).await;
        trouble(&mut story.world());
        let case = story.until(|case| !case.cordoned).await;
        assert_says(&case.probes[0].findings[0], why);
        assert!(case.state == State::Suspected && story.world().probes.is_empty());
    }
}

#[tokio::test]
async fn with_no_sound_host_it_waits_and_then_frees_the_suspect() {
    let story = Story::new(Config { spare_wait_s: 100.0, ..probing() }).await;
    story.world().fail("start_probe", 1000, ActionError::NoSpare("none is idle".into()));
    story.pass(10).await;
    story.end_job();
    story.until_phase(ProbePhase::Starting).await;
    story.pass(80).await;
    assert!(story.case().await.cordoned);
    assert_says(story.until(|case| !case.cordoned).await.problem.unwrap().reason, "none is idle");
}

#[tokio::test]
async fn a_dismissal_ends_the_probe_before_it_lifts_the_cordon() {
    let (mut story, _) = Story::with_probe(probing()).await;
    story.world().fail("end_probe", 3, down());
    story.act(Action::Dismiss).await.unwrap();
    story.pass(20).await;
    story.restart().await;
    assert!(story.case().await.tasks.iter().any(|task| task.kind == TaskKind::EndProbe));
    story.until(|case| !case.cordoned).await;
    assert_eq!(story.changes(), ["cordon n1", "probe n1", "restore n1", "uncordon n1"]);
}

#[tokio::test]
async fn a_pause_a_hold_and_the_cap_on_cordons_stop_it() {
    let capped = Story::new(Config { max_cordoned_hosts: 0, ..probing() }).await;
    capped.pass(300).await;
    assert_says(capped.act(Action::Probe).await.unwrap_err(), "the cap of 0 hosts");
    assert!(capped.changes().is_empty());

    let story = Story::new(probing()).await;
    story.until_phase(ProbePhase::Waiting).await;
    story.cases.pause(true, order()).await.unwrap();
    story.cases.hold(None, "n1", true, order()).await.unwrap();
    story.cases.hold(None, "n2", true, order()).await.unwrap();
    story.end_job();
    story.pass(100).await;
    story.cases.pause(false, order()).await.unwrap();
    story.pass(100).await;
    assert_says(story.case().await.next_step, "The probe waits, because oncall holds n1");
    assert_eq!(story.changes(), ["cordon n1"]);
    let release = crate::preview::Control::Lift { host: Some("n1".into()), id: None };
    let preview = story.cases.preview_control(None, &release, &order()).await.unwrap();
    assert_says(preview.effects.join(" "), "Has it probed");
    story.cases.hold(None, "n1", false, order()).await.unwrap();
    assert_eq!(story.until_probe().await.unfit_peers, ["n2"]);
}

#[tokio::test]
async fn where_laggard_cannot_run_it_a_person_gets_the_command() {
    let obstacles: [fn(&mut World); 2] = [
        |world| world.runs_probes = false,
        |world| drop(world.cordons.insert("n1".into(), Cordon::Theirs("a loud fan".into()))),
    ];
    for obstacle in obstacles {
        let story = Story::with(probing(), obstacle).await;
        story.pass(10).await;
        story.end_job();
        let case = story.until_phase(ProbePhase::ByHand).await;
        let run = case.probing.unwrap().run;
        assert_says(
            case.next_step,
            &format!("`probe --run {run} --cluster default --hosts=n1,PEER1,PEER2`"),
        );
        story.cases.take_probe(result(&run, "n1", Outcome::Slow)).await.unwrap();
        assert_eq!(story.case().await.state, State::Confirmed);
        assert!(story.world().probes.is_empty());
    }
}

#[tokio::test]
async fn a_result_that_comes_during_a_test_confirms_once_that_has_ended() {
    let story = Story::with(probing(), |world| world.runs_probes = false).await;
    let run = story.until_phase(ProbePhase::Waiting).await.probing.unwrap().run;
    story.act(Action::Test).await.unwrap();
    story.pass(30).await;
    story.cases.take_probe(result(&run, "n1", Outcome::Slow)).await.unwrap();
    assert_eq!(story.case().await.state, State::Testing);
    story.end_job();
    let case = story.until_state(State::Reported).await;
    assert_eq!((case.test.unwrap().outcome, case.cordoned), (Some(State::Inconclusive), true));
}

#[tokio::test]
async fn a_repaired_host_returns_by_passing_and_not_before() {
    let story = Story::with_report().await;
    story.pass(300).await;
    assert_eq!(story.case().await.probing, None, "nothing suggests a repair yet");
    for (outcome, state) in [(Outcome::Slow, State::Reported), (Outcome::Pass, State::Repaired)] {
        story.world().hosts.clear();
        story.pass(60).await;
        story.end_job();
        story.send(&story.until_probe().await, outcome).await;
        story.pass(100).await;
        let case = story.case().await;
        assert_eq!(
            (case.state, case.cordoned, case.probing),
            (state, state == State::Reported, None)
        );
    }
    assert_eq!(story.reports(), 1);
}

#[tokio::test]
async fn new_hardware_must_pass_too_and_in_the_test_that_showed_the_fault() {
    let story = Story::with_report().await;
    story.world().hosts.insert("n1".into(), host("new"));
    let mut record = result(&story.until_probe().await.run, "n1", Outcome::Pass);
    (record.hardware, record.result.measurements[0].test) = (host("new").hardware, Test::Memory);
    story.cases.take_probe(record.clone()).await.unwrap();
    story.pass(100).await;
    assert_eq!(story.case().await.state, State::Reported);
    story.act(Action::Probe).await.unwrap();
    record.result = result(&story.until_probe().await.run, "n1", Outcome::Pass).result;
    story.cases.take_probe(record).await.unwrap();
    let detail = story.cases.show(1).await.unwrap();
    assert_eq!((detail.case.state, detail.probe_results.len()), (State::Repaired, 3));
}

#[tokio::test]
async fn hardware_that_has_never_failed_a_probe_does_not_return_by_itself() {
    for outcome in [Outcome::Pass, Outcome::Unknown] {
        let story = Story::new(Config { test: TestPolicy::Auto, ..probing() }).await;
        story.send(&story.until_probe().await, outcome).await;
        story.until_state(State::Reported).await;
        story.pass(60).await;
        story.end_job();
        story.pass(300).await;
        assert_eq!(story.case().await.probing, None);
    }
}

#[tokio::test]
async fn the_policy_leaves_a_rank_that_waits_for_its_input() {
    let story = Story::with(probing(), |world| world.cause = Cause::Input).await;
    story.pass(200).await;
    story.end_job();
    story.pass(200).await;
    assert!(story.changes().is_empty());
}

#[tokio::test]
async fn results_follow_the_hardware_are_kept_once_and_are_bounded() {
    let story = Story::new(on_request(Mode::DryRun)).await;
    for run in (0..40).chain([39]) {
        story.cases.take_probe(result(&run.to_string(), "n1", Outcome::Pass)).await.unwrap();
    }
    let runs = async |host: &str, gpu: Option<&str>| {
        let filter = ProbeFilter { host: host.into(), cluster: None, gpu: gpu.map(Into::into) };
        let probes = story.cases.probes(&filter).await.unwrap();
        Vec::from_iter(probes.iter().map(|it| it.result.run.parse::<u32>().unwrap()))
    };
    assert_eq!(runs("n1", None).await, Vec::from_iter((8..40).rev()));
    assert_eq!(runs("renamed", Some("GPU-n1")).await, runs("n1", None).await);
    assert!(runs("n1", Some("GPU-new")).await.is_empty());
    story.pass(10).await;
    assert_eq!(story.cases.show(1).await.unwrap().probe_results.len(), 8);
    let nameless = story.cases.take_probe(result("run", "", Outcome::Pass)).await;
    assert!(matches!(nameless, Err(Error::Invalid(_))));
}
