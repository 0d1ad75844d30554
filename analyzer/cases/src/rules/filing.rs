//! Writes reports, and decides which may be sent.

use super::Ledger;
use crate::case::{Report, State, TaskKind};
use crate::config::Mode;
use crate::machine::{Draft, Input, Stage, Unfiled, WhyUnfiled};
use crate::outside::{ActionError, Filing, Instance, Progress};
use crate::record::Record;
use laggard_detect::result::Cause;

impl Ledger {
    /// The other cases of a case's hardware.
    fn same_machine(&self, case: &Record) -> impl Iterator<Item = &Record> {
        self.cases
            .iter()
            .filter(|other| other.id != case.id && other.host.is_same_machine(&case.host))
    }

    /// Why nobody may report this hardware: a new request id would hide the repeat from the provider.
    pub(super) fn rival_report(&self, case: &Record) -> Option<String> {
        let Record { id, .. } =
            self.same_machine(case).find(|other| other.stage().awaits_repair())?;
        Some(format!(
            "case {id} has reported this hardware, or may have, and no repair has followed"
        ))
    }

    /// Why `auto` mode leaves a confirmed case to a person.
    pub(super) fn needs_a_person(&self, case: &Record) -> Option<String> {
        let (host, slowness) = (&case.host, &case.slowness);
        let reason = if slowness.suspect.cause == Cause::Cpu {
            "the cause is the CPU, which other software on the host may explain".into()
        } else if slowness.suspect.cause == Cause::Input {
            "the rank waits for its input, which its data or its loader may explain".into()
        } else if !host.xids.is_empty() {
            format!(
                "the host has XID errors {:?}, which call for a reset or another report",
                host.xids
            )
        } else if !host.other_jobs.is_empty() {
            format!("other jobs run on the host: {}", host.other_jobs.join(", "))
        } else if !slowness.physical_evidence && slowness.slow_in.len() < 2 {
            "the restart alone may have cured the job: no counter shows a fault, and the hardware \
             was slow only once"
                .into()
        } else if !slowness.scheduler_agrees {
            "no scheduler has agreed that the job ran on the host".into()
        } else if host.was_reported_before
            || self.same_machine(case).any(|it| it.stage().was_reported())
        {
            "this hardware has been reported before".into()
        } else if case.stage().unfiled().is_some_and(Unfiled::has_failed) {
            "the last try to report it failed".into()
        } else {
            return None;
        };
        Some(reason)
    }

    /// The report as it would be sent now. One that may have arrived stays as it was, so that the
    /// provider can know it again, and one that failed gets a new id, which it will not ignore.
    pub(super) fn draft(&self, index: usize) -> Draft {
        let (case, stage) = (&self.cases[index], self.cases[index].stage());
        let unfiled = stage.unfiled().filter(|report| report.is_live() || report.is_in_doubt());
        let mut draft = match stage.outgoing().or(unfiled.map(|report| &report.draft)) {
            Some(draft) if stage.is_in_doubt() => return draft.clone(),
            Some(Draft { request_id, approved_by, .. }) => Draft {
                request_id: request_id.clone(),
                approved_by: approved_by.clone(),
                ..Draft::default()
            },
            None => Draft { request_id: case.next_request_id.clone(), ..Draft::default() },
        };
        match (self.provider(), &case.host.instance, self.policy.config.example_report) {
            (Some(provider), Some(instance), _) => {
                let filing = Filing { request_id: &draft.request_id, instance, case: &case.view() };
                draft.request = provider.request(filing);
                (draft.provider, draft.instance) = (provider.name().into(), instance.clone());
            }
            (None, _, Some(example)) => {
                draft.request = (example.write)(&case.host.name, &draft.request_id);
                (draft.provider, draft.instance) = (example.provider.into(), Instance::default());
            }
            _ => {}
        }
        draft
    }

    /// Keeps the report of a confirmed or approved case true to the case and to the mode.
    pub(super) fn prepare_report(&mut self, index: usize) {
        let before = self.cases[index].report();
        if let Some(input) = self.report_input(index) {
            self.apply(index, input);
        }
        let after = self.cases[index].report();
        let case = &mut self.cases[index];
        if case.next_request_id.is_empty()
            || after.as_ref().is_some_and(|it| it.request_id == case.next_request_id)
        {
            case.next_request_id = (self.policy.new_request_id)();
        }
        let shown = |report: Option<Report>| {
            report.filter(|it| !it.provider.is_empty()).map(|it| it.status)
        };
        if shown(before) == shown(after) {
            return;
        }
        let text = match (case.stage(), case.stage().unfiled().map(|report| &report.why)) {
            (Stage::Approved { .. }, _) => "The report is cleared for sending.",
            (_, Some(WhyUnfiled::DryRun)) => "Dry run: the report was recorded, and not sent.",
            (_, Some(WhyUnfiled::Proposed)) => "The report is written, and waits for approval.",
            _ => "The report is no longer cleared for sending.",
        };
        self.note(index, text);
    }

    fn report_input(&mut self, index: usize) -> Option<Input> {
        let (case, mode) = (&self.cases[index], self.mode());
        let was_dry_run = match case.stage() {
            Stage::Approved { .. } => false,
            Stage::Waiting { report: Some(report), .. } if report.is_live() => {
                report.why == WhyUnfiled::DryRun
            }
            Stage::Waiting { report, .. } if !report.as_ref().is_some_and(Unfiled::has_failed) => {
                // For a rank that waits for its input, a report is written only once a person asks.
                let is_due =
                    case.state() == State::Confirmed && case.slowness.suspect.cause != Cause::Input;
                is_due.then_some(mode == Mode::DryRun)?
            }
            _ => return None,
        };
        if self.provider().is_some() && case.host.instance.is_none() && !case.stage().is_in_doubt()
        {
            let machine = &mut self.cases[index].machine;
            if !machine.has_given_up(TaskKind::LookUp) {
                machine.ask(TaskKind::LookUp, self.now_s);
            }
            return None;
        }
        let mut draft = self.draft(index);
        // An approval given in dry-run mode, or before a change to it, never sends anything.
        draft.approved_by.take_if(|_| was_dry_run != (mode == Mode::DryRun));
        let is_automatic = mode == Mode::Auto
            && case.state() == State::Confirmed
            && self.provider().is_some()
            && self.needs_a_person(case).is_none();
        let is_cleared = mode != Mode::DryRun
            && (draft.approved_by.is_some() || is_automatic)
            && self.rival_report(case).is_none();
        // What a person has approved is sent as they saw it.
        let is_fixed =
            case.stage().outgoing().is_some_and(|it| it.is_written() && it.approved_by.is_some());
        Some(match mode {
            _ if is_cleared => (!is_fixed).then_some(Input::Approve(draft))?,
            _ if case.stage().is_in_doubt() => Input::Withdraw,
            Mode::DryRun => Input::RecordDryRun(draft),
            _ => Input::Propose(Draft { approved_by: None, ..draft }),
        })
    }

    /// What a report that is cleared for sending must wait for.
    pub(super) fn wait_to_send(&self, case: &Record) -> Option<String> {
        let report = case.stage().outgoing()?;
        let automatic = report.approved_by.is_none();
        if self.mode() == Mode::DryRun || automatic && self.mode() != Mode::Auto {
            return Some(format!("the mode is now {}", self.mode().name()));
        }
        if self.provider().is_none_or(|provider| provider.name() != report.provider) {
            return Some(format!("it is written for {}, which is not configured", report.provider));
        }
        (self.stop_report(case, report))
            .or_else(|| self.wait_for_probe(case, automatic))
            .or_else(|| self.report_cap(&report.request_id))
    }

    /// The pause, hold or breaker that a report waits for.
    pub(super) fn stop_report(&self, case: &Record, report: &Draft) -> Option<String> {
        self.stop(case).or_else(|| self.breaker().filter(|_| report.approved_by.is_none()))
    }

    /// The last check before a report leaves. It marks the report as sent, and that must be stored
    /// before it is. `None` means not now.
    pub fn commit_to_sending(
        &mut self,
        id: i64,
        checked: &Report,
    ) -> Result<Option<Report>, ActionError> {
        self.catch_up();
        let Some(index) = self.index(id) else { return Ok(None) };
        let case = &self.cases[index];
        if self.is_stale(case) {
            return Err(ActionError::Refused("the case has gone stale".into()));
        }
        let is_checked = |draft: &Draft| {
            (&draft.request_id, &draft.instance) == (&checked.request_id, &checked.instance)
                && draft.approved_by == checked.approved_by
        };
        if !case.stage().outgoing().is_some_and(is_checked) || self.wait_to_send(case).is_some() {
            return Ok(None);
        }
        let is_retry =
            case.machine.steps().get(&TaskKind::Send).is_some_and(|step| step.failures > 0);
        self.apply(index, Input::Send);
        self.sent_today.insert(checked.request_id.clone());
        if !is_retry {
            self.note(
                index,
                format!("Sending the report, with request id {}.", checked.request_id),
            );
        }
        self.settle();
        Ok(self.cases[index].report())
    }

    /// Records that a send was turned away, when no earlier one can have arrived either.
    pub fn clear_doubt(&mut self, id: i64) {
        let is_sending =
            |index: &usize| matches!(self.cases[*index].stage(), Stage::Sending { .. });
        let Some(index) = self.index(id).filter(is_sending) else { return };
        self.apply(index, Input::TurnedAway);
        if let Some(draft) = self.cases[index].stage().outgoing() {
            self.sent_today.remove(&draft.request_id);
        }
    }

    /// Takes the provider's word on a report.
    pub(super) fn record_progress(&mut self, index: usize, progress: Progress) {
        let case = &mut self.cases[index];
        let provider = case.report().unwrap_or_default().provider;
        match &progress {
            Progress::Failed(reason) => {
                let text = failure(reason, false);
                return self.enter(index, Input::Answered(progress), text);
            }
            _ if case.state() == State::Reported => self.apply(index, Input::Answered(progress)),
            _ => {
                case.slowness.well_for_s = 0.0;
                let summary = format!("{} is reported to {provider} as faulty.", case.host.name);
                self.enter(index, Input::Answered(progress), summary);
            }
        }
        if self.cases[index].stage().is_dealt_with() {
            self.note(index, format!("{provider} has dealt with the report."));
        }
    }

    pub(super) fn give_up_sending(&mut self, index: usize, reason: &str) {
        self.apply(index, Input::GiveUpSending(reason.into()));
        self.note(index, failure(reason, self.cases[index].stage().is_in_doubt()));
    }
}

fn failure(reason: &str, in_doubt: bool) -> String {
    let doubt = if in_doubt { " The provider may have it all the same." } else { "" };
    format!("The report failed: {}.{doubt}", reason.trim_end_matches('.'))
}
