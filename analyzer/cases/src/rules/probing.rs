//! The course of a probe: keep new work off the host, wait until it is idle, and run a known load
//! on it beside sound hosts.

use super::{Ledger, MAX_LISTED, Pace};
use crate::case::{State, TaskKind};
use crate::config::TestPolicy;
use crate::machine::{self, Input, Probe, ProbeInput, Starter, TestPhase};
use crate::observation::Observation;
use crate::outside::{Cordon, Placement};
use crate::probe::{EndedProbe, ProbePhase, ProbePurpose, ProbeRecord, RUN_PREFIX};
use crate::record::Record;
use laggard_detect::result::Cause;
use laggard_probe::{HostResult, Outcome, Test};

/// What a step of a probe came back with.
#[derive(Clone, Debug)]
pub(crate) enum ProbeNews {
    Cordoned(Cordon),
    Busy,
    Idle { is_scheduled: bool },
    Started,
    Watched(Placement),
}

impl Record {
    /// The probes that have ended since the case was opened or reopened, newest first.
    fn recent_probes(&self, purpose: ProbePurpose) -> impl Iterator<Item = &EndedProbe> {
        let probes = self.probes.iter().rev().filter(move |probe| probe.purpose == purpose);
        probes.filter(|probe| probe.ended_s >= self.slowness.suspected_s)
    }

    /// The tests that would show its fault, as far as that is known.
    fn telling_tests(&self) -> impl Iterator<Item = Test> {
        let of_cause = (self.slowness.suspect.cause == Cause::Network).then_some(Test::Link);
        self.probes.iter().flat_map(|probe| probe.slow_tests.clone()).chain(of_cause)
    }
}

impl Ledger {
    /// What a probe of a case would be for, or why there can be none.
    pub(super) fn probe_purpose(&self, case: &Record) -> Result<ProbePurpose, String> {
        let purpose = case.stage().probe_purpose().ok_or_else(|| match case.state().is_open() {
            true => "the provider is still acting on its report".into(),
            false => format!("it is {}", case.state().name()),
        })?;
        if case.machine.probe().is_some() {
            return Err("a probe is under way".into());
        }
        let needs_cordon = self.scheduler().is_some() && !case.takes_a_cordon();
        let obstacle = self.stop(case).or_else(|| self.cordon_cap(1).filter(|_| needs_cordon));
        obstacle.map_or(Ok(purpose), Err)
    }

    pub(super) fn probes_by_itself(&self) -> bool {
        self.policy.config.probe == TestPolicy::Auto && self.scheduler().is_some()
    }

    /// What the policy probes a case for now.
    pub(super) fn due_probe(&self, case: &Record) -> Option<ProbePurpose> {
        let is_allowed = self.probes_by_itself() && self.breaker().is_none();
        let purpose = is_allowed.then(|| self.probe_purpose(case).ok())??;
        let is_due = match purpose {
            ProbePurpose::Suspect => self.is_worth_a_probe(case),
            ProbePurpose::Repair => case.host.may_be_repaired && case.host.is_idle,
        };
        is_due.then_some(purpose)
    }

    /// A host that is idle costs nothing to probe. To wait for one costs a cordon, as a test does.
    fn is_worth_a_probe(&self, case: &Record) -> bool {
        let slowness = &case.slowness;
        let is_moved = matches!(case.stage().running_test(), Some((_, TestPhase::Measuring(_))));
        let is_costly = slowness.slow_for_s >= self.policy.test_after_s()
            && slowness
                .suspect
                .job_slowdown
                .is_some_and(|it| it >= self.policy.config.test_min_slowdown);
        (case.host.is_idle || is_moved || is_costly)
            && slowness.well_for_s == 0.0
            && slowness.suspect.cause != Cause::Input
            && case.stage().outgoing().is_none()
            && case.recent_probes(ProbePurpose::Suspect).next().is_none()
    }

    /// Notes which hosts are idle or back from repair, and starts the probes that are due.
    pub(super) fn advance_probes(&mut self, seen: &Observation, pace: Pace) {
        for index in 0..self.cases.len() {
            if pace.warm && self.cases[index].state().is_open() {
                follow_host(&mut self.cases[index], seen);
            }
            let case = &self.cases[index];
            let is_forgotten = |probe: &Probe| {
                probe.phase == ProbePhase::ByHand
                    && self.now_s - probe.phase_s > self.policy.config.expire_after_s
            };
            if case.machine.probe().is_some_and(is_forgotten) {
                self.give_up_probe(index, "nobody ran it");
            } else if let Some(purpose) = self.due_probe(case) {
                self.start_probe(index, purpose, Starter::Policy);
            }
        }
    }

    pub(super) fn start_probe(&mut self, index: usize, purpose: ProbePurpose, started_by: Starter) {
        let has_scheduler = self.scheduler().is_some();
        let case = &mut self.cases[index];
        case.host.may_be_repaired = false;
        let probe = Probe {
            run: format!("{RUN_PREFIX}{}-{:.8}", case.id, (self.policy.new_request_id)()),
            purpose,
            started_by,
            phase: if has_scheduler { ProbePhase::Cordoning } else { ProbePhase::ByHand },
            phase_s: self.now_s,
            cordon: case.machine.cordon(),
        };
        let text = format!("{} is to be probed once it is idle.", case.host.name);
        self.apply(index, Input::Probe(ProbeInput::Begin(probe)));
        self.note(index, text);
    }

    /// The pause, hold or breaker that a probe's next step waits for. One that runs is left to end.
    pub(super) fn stop_probe(&self, case: &Record) -> Option<String> {
        let changes =
            |it: &&Probe| matches!(it.phase, ProbePhase::Cordoning | ProbePhase::Starting);
        let probe = case.machine.probe().filter(changes)?;
        self.stop(case).or_else(|| self.breaker().filter(|_| probe.started_by == Starter::Policy))
    }

    pub(super) fn admit_probe_step(&mut self, index: usize) -> bool {
        let case = &self.cases[index];
        if self.stop_probe(case).is_some() || case.machine.is_pending(TaskKind::EndProbe) {
            return false;
        }
        match case.machine.probe().map(|probe| probe.phase) {
            Some(ProbePhase::Cordoning) => {
                self.apply(index, Input::Probe(ProbeInput::AskingForCordon))
            }
            // Its traffic could slow the job that is being measured.
            Some(ProbePhase::Waiting) => return case.state() != State::Testing,
            _ => {}
        }
        true
    }

    /// The hosts that cannot serve as sound ones.
    pub(super) fn unfit_peers(&self, case: &Record) -> Vec<String> {
        let open = self.cases.iter().filter(|other| other.state().is_open());
        let held = self.controls.holds.iter().filter(|hold| hold.cluster == self.cluster);
        let names = open.map(|other| &other.host.name).chain(held.map(|hold| &hold.host));
        names.filter(|name| **name != case.host.name).cloned().collect()
    }

    pub(super) fn probe_stepped(&mut self, index: usize, news: ProbeNews) {
        let (case, config) = (&self.cases[index], &self.policy.config);
        let (host, scheduler) = (&case.host.name, self.scheduler().unwrap_or_default());
        let waited_s = case.machine.probe().map_or(0.0, |probe| self.now_s - probe.phase_s);
        let (input, text) = match news {
            ProbeNews::Cordoned(cordon) => {
                let (whose, text) = cordon.describe(host);
                // A test's cordon has had its line.
                (ProbeInput::Cordoned(whose), (!case.stage().holds_cordon()).then_some(text))
            }
            ProbeNews::Idle { is_scheduled } => {
                (ProbeInput::Idle { is_scheduled }, Some(format!("{host} is idle.")))
            }
            ProbeNews::Started => (
                ProbeInput::Started,
                Some(format!("Had {scheduler} probe {host} beside healthy hosts.")),
            ),
            ProbeNews::Watched(Placement::Ended) => {
                return self.give_up_probe(
                    index,
                    "its job ended, and no result came. Try cases.probe_command by hand",
                );
            }
            ProbeNews::Watched(placement)
                if waited_s > config.spare_wait_s + config.probe_timeout_s =>
            {
                let how = if let Placement::Waiting(why) = placement {
                    why
                } else {
                    "it still ran".into()
                };
                return self
                    .give_up_probe(index, &format!("no result came in {waited_s:.0} s: {how}"));
            }
            ProbeNews::Busy | ProbeNews::Watched(_) => return,
        };
        self.apply(index, Input::Probe(input));
        text.into_iter().for_each(|text| self.note(index, text));
    }

    pub(super) fn give_up_probe(&mut self, index: usize, reason: &str) {
        let finding = format!("It gave no result: {}.", reason.trim_end_matches('.'));
        self.end_probe(index, &HostResult { findings: vec![finding], ..HostResult::default() });
    }

    /// Takes a host's result, if a case is waiting for it.
    pub fn take_probe_result(&mut self, ProbeRecord { hardware, result, .. }: &ProbeRecord) {
        self.catch_up();
        let asked = |case: &Record| {
            case.host.name == result.host
                && case.machine.probe().is_some_and(|it| it.run == result.run)
        };
        let Some(index) = self.cases.iter().position(asked) else { return };
        let case = &self.cases[index];
        if !case.host.hardware.gpu_uuids.is_empty()
            && !result.setup.is_gpu
            && result.trouble.is_none()
        {
            self.give_up_probe(index, "it ran on the processor, and saw none of the host's GPUs");
        } else if case.stage().can_end() && case.is_about(hardware) == Some(false) {
            self.give_up_probe(index, "it ran on other hardware than the case is about");
        } else {
            self.end_probe(index, result);
        }
        self.settle();
    }

    fn end_probe(&mut self, index: usize, result: &HostResult) {
        let case = &mut self.cases[index];
        let Some(Probe { run, purpose, .. }) = case.machine.probe().cloned() else { return };
        let unproven = case.telling_tests().find(|&test| !result.has_passed(test));
        let (outcome, findings) = match (result.result, unproven) {
            (Outcome::Pass, Some(test)) => {
                let finding = format!(
                    "It had nothing to compare with in {}, which would show this fault.",
                    test.name()
                );
                (Outcome::Unknown, vec![finding])
            }
            (outcome, _) => (outcome, result.findings.iter().take(MAX_LISTED).cloned().collect()),
        };
        let (host, first) = (case.host.name.clone(), findings.first().cloned().unwrap_or_default());
        let slow_tests = result.slow_tests();
        case.probes.push(EndedProbe {
            run,
            purpose,
            ended_s: self.now_s,
            result: outcome,
            findings,
            slow_tests,
        });
        case.probes.drain(..case.probes.len().saturating_sub(MAX_LISTED));
        self.apply(index, Input::Probe(ProbeInput::End));
        match (outcome, purpose) {
            (Outcome::Slow, _) => self.confirm_by_probe(index),
            (Outcome::Pass, ProbePurpose::Repair) => {
                self.enter(index, Input::Repaired, format!("{host} passed its probe after the repair."));
            }
            (Outcome::Pass, _) => self.note(
                index,
                format!("{host} passed its probe. That does not overrule what was seen under the job's load."),
            ),
            _ => self.note(index, format!("The probe of {host} proved nothing. {first}")),
        }
    }

    /// A test that is under way ends first, and [`Self::catch_up_with_probe`] then confirms.
    fn confirm_by_probe(&mut self, index: usize) {
        let case = &mut self.cases[index];
        let finding = case.probes.last().and_then(|probe| probe.findings.first());
        let text = format!("{} failed its probe. {}", case.host.name, finding.map_or("", |it| it));
        case.slowness.physical_evidence = true;
        (case.slowness.last_slow_s, case.slowness.well_for_s) = (self.now_s, 0.0);
        let input = Input::FailedProbe(case.machine.cordon());
        match case.state() {
            State::Testing => self.note(index, text),
            // The summary keeps the figures of the move.
            State::Confirmed => {
                self.apply(index, input);
                self.note(index, text);
            }
            _ => self.enter(index, input, text),
        }
    }

    pub(super) fn catch_up_with_probe(&mut self, index: usize) {
        let case = &self.cases[index];
        let has_failed =
            case.recent_probes(ProbePurpose::Suspect).any(|it| it.result == Outcome::Slow);
        if has_failed && matches!(case.state(), State::Suspected | State::Inconclusive) {
            self.confirm_by_probe(index);
        }
    }

    /// Why a report waits for a probe. It would stop the VM under one, and lack its figures.
    pub(super) fn wait_for_probe(&self, case: &Record, is_automatic: bool) -> Option<String> {
        let is_awaited = |probe: &Probe| {
            probe.is_launched() || is_automatic && probe.phase != ProbePhase::ByHand
        };
        (case.machine.probe().is_some_and(is_awaited)
            || case.machine.is_pending(TaskKind::EndProbe))
        .then(|| "a probe of the host is under way".into())
    }

    /// What happens next in a probe, or what the operator should do.
    pub(super) fn advise_on_probe(&self, case: &Record) -> Option<String> {
        let probe = case.machine.probe().filter(|_| case.state() != State::Testing)?;
        if let Some(stop) = self.stop_probe(case) {
            return Some(format!("The probe waits, because {stop}."));
        }
        Some(match probe.phase {
            ProbePhase::Cordoning | ProbePhase::Waiting => {
                "Wait: the host is probed once its jobs have ended.".into()
            }
            ProbePhase::Starting | ProbePhase::Running => "Wait: the host is being probed.".into(),
            ProbePhase::ByHand => {
                let hosts = format!("--hosts={},PEER1,PEER2", name_in_command(&case.host.name));
                let words = self.policy.probe_command(&probe.run, &self.cluster);
                let command = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
                format!(
                    "Run this on the idle host and on two healthy ones like it, whose names go in its last word: `{command} {hosts}`"
                )
            }
        })
    }
}

/// Any name that could be more than one in a shell, or in a list of hosts, is left to the reader.
fn name_in_command(name: &str) -> &str {
    if name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c)) { name } else { "HOST" }
}

/// A pass is no sign of a repair by itself: the host must have been away, or have new hardware.
fn follow_host(case: &mut Record, seen: &Observation) {
    let now = seen.hosts.get(&case.host.name);
    case.host.is_idle = now.is_some_and(|host| host.jobs.is_empty());
    if case.state() != State::Reported || case.machine.probe().is_some() {
        return;
    }
    let is_replaced = now.is_some_and(|host| case.is_about(&host.hardware) == Some(false));
    // The same hardware may have passed while it was faulty, unless it is known to have failed.
    let has_failed = case.probes.iter().any(|probe| probe.result == Outcome::Slow);
    let is_untried = case.recent_probes(ProbePurpose::Repair).next().is_none();
    case.host.may_be_repaired |= now.is_none() && has_failed || is_replaced && is_untried;
}

impl Cordon {
    /// Whose it is for the machine, and a line for the timeline.
    pub(super) fn describe(self, host: &str) -> (machine::Cordon, String) {
        match self {
            Cordon::Ours => (machine::Cordon::Ours, format!("Cordoned {host}.")),
            Cordon::Theirs(reason) => {
                (machine::Cordon::Absent, format!("Someone else has cordoned {host}: {reason}"))
            }
        }
    }
}
