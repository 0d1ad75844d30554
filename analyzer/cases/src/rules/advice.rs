//! The sentence that tells an operator what happens next.

use super::Ledger;
use crate::case::{Problem, ReportStatus, State, TaskKind};
use crate::config::{Mode, TestPolicy};
use crate::machine::{Stage, TestPhase, WhyUnfiled};
use crate::record::Record;
use laggard_detect::result::Cause;

impl Ledger {
    pub(super) fn advise(&mut self, index: usize) {
        let case = &self.cases[index];
        let dry_run = case.stage().unfiled().filter(|report| report.why == WhyUnfiled::DryRun);
        let command =
            (dry_run.zip(self.provider())).filter(|_| case.state() == State::Confirmed).and_then(
                |(report, provider)| provider.command(&report.draft.view(ReportStatus::DryRun)),
            );
        self.cases[index].words.next_step = self.next_step(index);
        self.cases[index].words.report_command = command;
    }

    fn next_step(&self, index: usize) -> String {
        let case = &self.cases[index];
        if let Some(Problem { manual_step: Some(step), .. }) = case.machine.problem() {
            return step;
        }
        if let Some(stop) = self.stop(case).filter(|_| case.machine.is_pending(TaskKind::Uncordon))
        {
            return format!("The host stays cordoned, because {stop}.");
        }
        if let Some(advice) = self.advise_on_probe(case) {
            return advice;
        }
        let dismiss = format!("`laggard cases dismiss {}`", case.id);
        match case.stage() {
            Stage::Testing { phase, .. } => match phase {
                TestPhase::Measuring(_) => "Wait: the job is being measured without the host.",
                TestPhase::Waiting => "Wait for the job to run again.",
                _ => "Wait: the job is being moved.",
            }
            .into(),
            Stage::Reported { .. } if !case.words.remaining_steps.is_empty() => {
                case.words.remaining_steps.join(" ")
            }
            stage if stage.is_dealt_with() => format!(
                "Wait for the repair. Then `laggard cases probe {}` lets it work again if it passes, and {dismiss} does so untested.",
                case.id
            ),
            Stage::Reported { .. } => "Wait: the provider is acting on the report.".into(),
            stage @ Stage::Ended(_) if stage.is_in_doubt() => format!(
                "The provider may have its report. Find out and see to the host, then say so with {dismiss}."
            ),
            _ if case.state() == State::Cleared => {
                "Leave the host in service, and look at the job.".into()
            }
            Stage::Ended(_) => "None.".into(),
            Stage::Approved { .. } | Stage::Sending { .. } => match self.wait_to_send(case) {
                Some(reason) if case.host.instance.is_some() => {
                    format!("The report waits, because {reason}.")
                }
                _ => "Wait: the report is being sent.".into(),
            },
            Stage::Waiting { report, .. } => {
                let has_report = report.as_ref().is_some_and(|it| it.why != WhyUnfiled::Withdrawn);
                if has_report || case.state() == State::Confirmed {
                    self.filing(case)
                } else {
                    self.untested(index) + &self.offer_probe(case)
                }
            }
        }
    }

    fn untested(&self, index: usize) -> String {
        let case = &self.cases[index];
        if case.slowness.well_for_s > 0.0 {
            return "Wait: the host works like its peers again, and the case closes if that lasts."
                .into();
        }
        if case.slowness.is_only_host && case.slowness.suspect.cause != Cause::Input {
            return "The job has no other host. Swap that GPU with another in \
                    CUDA_VISIBLE_DEVICES, and see whether the delay follows it."
                .into();
        }
        if self.scheduler().is_none() {
            return "Restart the job with its suspects swapped and its other hosts kept. \
                    Laggard judges the move."
                .into();
        }
        if let Err(reason) = self.test_group(index) {
            return format!("No test can run, because {reason}.");
        }
        let by_hand =
            format!("`laggard cases test {}` restarts the job without the host.", case.id);
        if self.policy.config.test == TestPolicy::OnRequest {
            return by_hand;
        }
        match self.policy_refusal(case) {
            Some(reason) => {
                format!("Laggard will not test it by itself, because {reason}. {by_hand}")
            }
            None => format!(
                "Laggard tests it once it has been slow for {} s.",
                self.policy.test_after_s()
            ),
        }
    }

    /// With a space before it.
    fn offer_probe(&self, case: &Record) -> String {
        if case.slowness.well_for_s > 0.0
            || !case.probes.is_empty()
            || self.probe_purpose(case).is_err()
        {
            return String::new();
        }
        format!(
            " `laggard cases probe {}` tests the host once it is idle, with no restart.",
            case.id
        )
    }

    fn filing(&self, case: &Record) -> String {
        if let Some(rival) = self.rival_report(case) {
            return format!("It cannot be reported, because {rival}.");
        }
        let is_confirmed = case.state() == State::Confirmed;
        let flag = if is_confirmed { "" } else { " --unconfirmed" };
        let approve = format!("`laggard cases approve {}{flag}`", case.id);
        let doubt = self.needs_a_person(case).filter(|_| is_confirmed);
        let caution = doubt.map(|doubt| format!("A person must decide, because {doubt}. "));
        let caution = caution.unwrap_or_default();
        if case.stage().unfiled().is_some_and(|report| report.has_failed()) {
            format!("Mend the cause, then {approve} tries again.")
        } else if self.mode() == Mode::DryRun {
            format!(
                "{caution}Nothing is sent in dry-run mode: send the report yourself, or set cases.mode."
            )
        } else if self.provider().is_none() {
            "Configure a provider, or send the report yourself.".into()
        } else {
            format!("{caution}{approve} files the report.{}", self.consequence())
        }
    }
}
