//! Writes reports, and decides which may be sent.

use super::Ledger;
use crate::case::{Case, Report, ReportStatus, State, TaskKind};
use crate::config::Mode;
use crate::outside::{ActionError, Filing, Instance, Progress};
use laggard_detect::result::Cause;

impl Ledger {
    /// Why `auto` mode leaves a confirmed case to a person.
    pub(super) fn needs_a_person(&self, case: &Case) -> Option<String> {
        let reported =
            |other: &Case| other.was_reported() && other.hardware.overlaps(&case.hardware);
        let reason = if case.suspect.cause == Cause::Cpu {
            "the cause is the CPU, which other software on the host may explain".into()
        } else if case.suspect.cause == Cause::Input {
            "the rank waits for its input, which its data or its loader may explain".into()
        } else if !case.xids.is_empty() {
            format!(
                "the host has XID errors {:?}, which call for a reset or another report",
                case.xids
            )
        } else if !case.other_jobs.is_empty() {
            format!("other jobs run on the host: {}", case.other_jobs.join(", "))
        } else if !case.physical_evidence && case.slow_in.len() < 2 {
            "the restart alone may have cured the job: no counter shows a fault, and the hardware \
             was slow only once"
                .into()
        } else if !case.scheduler_agrees {
            "no scheduler has agreed that the job ran on the host".into()
        } else if self.cases.iter().any(reported) {
            "this hardware has been reported before".into()
        } else if case.has_given_up(TaskKind::Send) {
            "the last try to report it failed".into()
        } else {
            return None;
        };
        Some(reason)
    }

    /// Keeps the report of a confirmed or approved case true to the case and to the mode.
    pub(super) fn prepare_report(&mut self, index: usize) {
        use ReportStatus::{Approved, DryRun, Proposed};
        let (case, mode) = (&self.cases[index], self.mode());
        // For a rank that waits for its input, a report is written only once a person asks for it.
        let is_due = case.state == State::Confirmed && case.suspect.cause != Cause::Input;
        let wanted = is_due || case.report.is_some();
        let unsent = matches!(case.report_status(), None | Some(Proposed | DryRun | Approved));
        if !wanted || !unsent || !case.can_end() {
            return;
        }
        if self.provider().is_some() && case.instance.is_none() {
            if !case.has_given_up(TaskKind::LookUp) {
                self.queue(index, TaskKind::LookUp);
            }
            return;
        }
        let mut report = case.report.clone().unwrap_or_else(|| self.new_report());
        let was = Some(report.status).filter(|_| !report.request.url.is_empty());
        // An approval given in dry-run mode, or before a change to it, never sends anything.
        if was.is_some() && (report.status == DryRun) != (mode == Mode::DryRun) {
            report.approved_by = None;
        }
        let automatic = mode == Mode::Auto
            && case.state == State::Confirmed
            && self.provider().is_some()
            && self.needs_a_person(case).is_none();
        report.status = match mode {
            Mode::DryRun => DryRun,
            _ if report.approved_by.is_some() || automatic => Approved,
            _ => Proposed,
        };
        if !report.in_doubt && (was != Some(Approved) || report.approved_by.is_none()) {
            self.write(&mut report, case);
        }
        let status = report.status;
        self.cases[index].report = Some(report);
        if status == Approved {
            self.queue(index, TaskKind::Send);
        } else {
            self.cases[index].drop_task(TaskKind::Send);
        }
        if was != Some(status) {
            self.note(
                index,
                match status {
                    DryRun => "Dry run: the report was recorded, and not sent.",
                    Approved => "The report is cleared for sending.",
                    _ => "The report is written, and waits for approval.",
                },
            );
        }
    }

    pub(super) fn new_report(&self) -> Report {
        let status =
            if self.mode() == Mode::DryRun { ReportStatus::DryRun } else { ReportStatus::Proposed };
        Report { status, request_id: (self.policy.new_request_id)(), ..Report::default() }
    }

    fn write(&self, report: &mut Report, case: &Case) {
        if let Some((provider, instance)) = self.provider().zip(case.instance.as_ref()) {
            report.request =
                provider.request(Filing { request_id: &report.request_id, instance, case });
            (report.provider, report.instance) = (provider.name().into(), instance.clone());
        } else if let Some(example) = self.policy.config.example_report {
            report.request = (example.write)(&case.host, &report.request_id);
            (report.provider, report.instance) = (example.provider.into(), Instance::default());
        }
    }

    /// Drops a report that the provider cannot have. One that it may have is kept, and not resent.
    pub(super) fn withdraw_report(&mut self, index: usize) {
        let case = &mut self.cases[index];
        case.drop_task(TaskKind::Send);
        match &mut case.report {
            Some(report) if report.in_doubt => report.status = ReportStatus::Failed,
            _ if case.state == State::Reported => {}
            report => *report = None,
        }
    }

    /// What a report that is cleared for sending must wait for.
    pub(super) fn wait_to_send(&self, case: &Case) -> Option<String> {
        let report = case.report.as_ref()?;
        let automatic = report.approved_by.is_none();
        if self.mode() == Mode::DryRun || automatic && self.mode() != Mode::Auto {
            return Some(format!("the mode is now {}", self.mode().name()));
        }
        if self.provider().is_none_or(|provider| provider.name() != report.provider) {
            return Some(format!("it is written for {}, which is not configured", report.provider));
        }
        (self.stop(case))
            .or_else(|| self.breaker().filter(|_| automatic))
            .or_else(|| self.report_cap(&report.request_id))
    }

    /// The last check before a report leaves. It marks the report as sent, and that must be stored
    /// before it is. `None` means not now.
    pub fn commit_to_sending(
        &mut self,
        id: i64,
        request_id: &str,
    ) -> Result<Option<Report>, ActionError> {
        self.expire();
        self.settle();
        let Some(index) = self.index(id) else { return Ok(None) };
        let case = &self.cases[index];
        if self.is_stale(case) {
            return Err(ActionError::Refused("the case has gone stale".into()));
        }
        let due = case.task(TaskKind::Send).is_some() && self.wait_to_send(case).is_none();
        let Some(report) = self.cases[index].report.as_mut() else { return Ok(None) };
        if !due || report.request_id != request_id {
            return Ok(None);
        }
        let first = report.sent_s.is_none();
        (report.status, report.sent_s, report.in_doubt) =
            (ReportStatus::Sending, Some(self.now_s), true);
        let report = report.clone();
        self.sent_today.insert(report.request_id.clone());
        if first {
            self.note(index, format!("Sending the report, with request id {request_id}."));
        }
        self.settle();
        Ok(Some(report))
    }

    /// Takes the provider's word on a report.
    pub(super) fn record_progress(&mut self, index: usize, progress: Progress) {
        let case = &mut self.cases[index];
        let Some(report) = &mut case.report else { return };
        report.in_doubt = false;
        let (host, provider) = (case.host.clone(), report.provider.clone());
        match progress {
            Progress::Pending(operation) => {
                (report.status, report.operation) = (ReportStatus::Accepted, Some(operation));
                self.poll(index, TaskKind::Follow);
            }
            Progress::Done => report.status = ReportStatus::Done,
            Progress::Failed(reason) => return self.fail_report(index, &reason),
        }
        if self.cases[index].state != State::Reported {
            self.cases[index].well_for_s = 0.0;
            self.enter(
                index,
                State::Reported,
                format!("{host} is reported to {provider} as faulty."),
            );
        }
        if self.cases[index].report_status() == Some(ReportStatus::Done) {
            self.note(index, format!("{provider} has dealt with the report."));
        }
    }

    pub(super) fn fail_report(&mut self, index: usize, reason: &str) {
        let case = &mut self.cases[index];
        case.drop_task(TaskKind::Send);
        let Some(report) = &mut case.report else { return };
        (report.status, report.error) = (ReportStatus::Failed, Some(reason.into()));
        let doubt = if report.in_doubt { " The provider may have it all the same." } else { "" };
        let text = format!("The report failed: {}.{doubt}", reason.trim_end_matches('.'));
        if case.state == State::Reported {
            let confirmed =
                case.test.as_ref().is_some_and(|test| test.outcome == Some(State::Confirmed));
            self.enter(index, if confirmed { State::Confirmed } else { State::Suspected }, text);
        } else {
            self.note(index, text);
        }
    }
}
