//! The sentence that tells an operator what happens next.

use super::Ledger;
use crate::case::{Case, Phase, Problem, ReportStatus, State, TaskKind};
use crate::config::{Mode, TestPolicy};
use laggard_detect::result::Cause;

impl Ledger {
    pub(super) fn next_step(&self, index: usize) -> String {
        let case = &self.cases[index];
        if let Some(Problem { manual_step: Some(step), .. }) = &case.problem {
            return step.clone();
        }
        if let Some(stop) = self.stop(case).filter(|_| case.task(TaskKind::Uncordon).is_some()) {
            return format!("The host stays cordoned, because {stop}.");
        }
        match case.state {
            State::Testing => testing(case).into(),
            State::Reported if case.report_status() == Some(ReportStatus::Done) => format!(
                "Wait for the repair. If the same hardware comes back, `laggard cases dismiss {}` \
                 lets it work again.",
                case.id
            ),
            State::Reported => "Wait: the provider is acting on the report.".into(),
            State::Cleared => "Leave the host in service, and look at the job.".into(),
            state if !state.is_open() => "None.".into(),
            state if state == State::Confirmed || case.report.is_some() => self.filing(case),
            _ => self.untested(index),
        }
    }

    fn untested(&self, index: usize) -> String {
        let case = &self.cases[index];
        if case.well_for_s > 0.0 {
            return "Wait: the host works like its peers again, and the case closes if that lasts."
                .into();
        }
        if case.is_only_host && case.suspect.cause != Cause::Input {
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

    fn filing(&self, case: &Case) -> String {
        let flag = if case.state == State::Confirmed { "" } else { " --unconfirmed" };
        let approve = format!("`laggard cases approve {}{flag}`", case.id);
        let doubt = self.needs_a_person(case).filter(|_| case.state == State::Confirmed);
        let caution = doubt.map(|doubt| format!("A person must decide, because {doubt}. "));
        let caution = caution.unwrap_or_default();
        match case.report_status() {
            Some(ReportStatus::Approved | ReportStatus::Sending) => match self.wait_to_send(case) {
                Some(reason) if case.instance.is_some() => {
                    format!("The report waits, because {reason}.")
                }
                _ => "Wait: the report is being sent.".into(),
            },
            Some(ReportStatus::Failed) => format!("Mend the cause, then {approve} tries again."),
            _ if self.mode() == Mode::DryRun => {
                format!(
                    "{caution}Nothing is sent in dry-run mode: send the report yourself, or set cases.mode."
                )
            }
            _ if self.provider().is_none() => {
                "Configure a provider, or send the report yourself.".into()
            }
            _ => format!(
                "{caution}{approve} files the report, which may stop the VM and erase its local disks."
            ),
        }
    }
}

fn testing(case: &Case) -> &'static str {
    match case.test.as_ref().map(|test| test.phase) {
        Some(Phase::Measuring) => "Wait: the job is being measured without the host.",
        Some(Phase::Waiting) => "Wait for the job to run again.",
        _ => "Wait: the job is being moved.",
    }
}
