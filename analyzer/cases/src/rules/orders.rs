//! What operators can ask for.

use super::Ledger;
use crate::case::{Action, Order, ReportStatus, State, TaskKind};
use crate::config::Mode;
use crate::error::Error;
use crate::status::{Hold, Stop};
use laggard_telemetry::wire::MAX_NAME_BYTES;

const MAX_HOLDS: usize = 16_384;
const MAX_REASON_BYTES: usize = 2000;

/// An order that concerns no one case.
#[derive(Clone, Debug)]
pub(crate) enum Control {
    Pause,
    /// Ends the pause and resets every breaker.
    Resume,
    Hold(String),
    Release(String),
}

impl Ledger {
    /// Credits the operator with what follows, and gives their reason as the end of a sentence.
    fn sign(&mut self, order: &Order) -> Result<String, Error> {
        if order.by.len() > MAX_NAME_BYTES || order.reason.len() > MAX_REASON_BYTES {
            return Err(Error::Invalid(format!(
                "`by` may have {MAX_NAME_BYTES} bytes, and `reason` {MAX_REASON_BYTES}"
            )));
        }
        self.by = if order.by.trim().is_empty() { "operator".into() } else { order.by.clone() };
        Ok(if order.reason.is_empty() { ".".into() } else { format!(": {}", order.reason) })
    }

    pub fn act(&mut self, id: i64, action: Action, order: &Order) -> Result<(), Error> {
        self.expire();
        let because = self.sign(order)?;
        let index =
            self.index(id).ok_or_else(|| Error::Conflict(format!("case {id} has ended")))?;
        let (verb, result) = match action {
            Action::Test => ("tested", self.request_test(index, &because)),
            Action::Approve => ("filed", self.approve(index, order.unconfirmed, &because)),
            Action::Dismiss => ("dismissed", self.dismiss(index, &because)),
        };
        result
            .map_err(|reason| Error::Conflict(format!("case {id} cannot be {verb}: {reason}")))?;
        self.settle();
        Ok(())
    }

    fn request_test(&mut self, index: usize, because: &str) -> Result<(), String> {
        let group = self.test_group(index)?;
        self.note(index, format!("Asked for a migration test{because}"));
        self.start_test(&group, Some(self.by.clone()));
        Ok(())
    }

    fn approve(&mut self, index: usize, unconfirmed: bool, because: &str) -> Result<(), String> {
        let case = &self.cases[index];
        if !case.can_end() || case.state == State::Testing {
            let sending = case.report_status() == Some(ReportStatus::Sending);
            return Err(format!(
                "it is {}",
                if sending { "being sent" } else { case.state.name() }
            ));
        }
        if case.state != State::Confirmed && !unconfirmed {
            return Err(
                "no test has confirmed it; to file it all the same, add --unconfirmed".into()
            );
        }
        if let Some(hold) = self.hold(case) {
            return Err(hold);
        }
        if self.mode() != Mode::DryRun && self.provider().is_none() {
            return Err("no provider is configured".into());
        }
        let text = match case.state {
            State::Confirmed => format!("Approved the report{because}"),
            _ => format!("Approved a report, although no test has confirmed the case{because}"),
        };
        // A report that the provider may have keeps its id, so that it is never acted on twice.
        let kept = case.report.clone().filter(|r| r.in_doubt || r.status != ReportStatus::Failed);
        let mut report = kept.unwrap_or_else(|| self.new_report());
        report.status =
            if self.mode() == Mode::DryRun { ReportStatus::DryRun } else { ReportStatus::Approved };
        (report.approved_by, report.error) = (Some(self.by.clone()), None);
        let case = &mut self.cases[index];
        case.report = Some(report);
        case.problem.take_if(|problem| matches!(problem.task, TaskKind::LookUp | TaskKind::Send));
        self.note(index, text);
        Ok(())
    }

    fn dismiss(&mut self, index: usize, because: &str) -> Result<(), String> {
        let case = &mut self.cases[index];
        let unfinished = case.cordoned || case.problem.is_some();
        if case.task(TaskKind::Follow).is_some()
            || case.report_status() == Some(ReportStatus::Sending)
        {
            return Err("its report is with the provider, and cannot be withdrawn".into());
        }
        if !case.state.is_open() && !unfinished {
            return Err(format!("it is {}", case.state.name()));
        }
        case.problem = None;
        match case.state {
            State::Reported => {
                self.end(index, State::Repaired, format!("Declared repaired{because}"))
            }
            state if state.is_open() => {
                self.end(index, State::Dismissed, format!("Dismissed{because}"))
            }
            _ => {
                self.note(index, format!("Dismissed what was left of the case{because}"));
                self.lift_cordon(index);
            }
        }
        Ok(())
    }

    /// Changes the controls. Repeating an order changes nothing.
    pub fn control(&mut self, control: Control, order: &Order) -> Result<(), Error> {
        let because = self.sign(order)?;
        let stop = Stop { by: self.by.clone(), since_s: self.now_s, reason: order.reason.clone() };
        let (controls, cluster) = (&mut self.controls, self.cluster.clone());
        let position = |holds: &[Hold], host: &str| {
            holds.iter().position(|hold| hold.cluster == cluster && hold.host == host)
        };
        let (host, text) = match control {
            Control::Pause if controls.paused.is_some() => return Ok(()),
            Control::Pause => {
                controls.paused = Some(stop);
                (None, format!("Paused all actions{because}"))
            }
            Control::Resume => {
                controls.paused = None;
                let tripped = std::mem::take(&mut controls.breakers).into_keys();
                controls.reset_s.extend(tripped.map(|cluster| (cluster, self.now_s)));
                (None, format!("Resumed all actions{because}"))
            }
            Control::Hold(host) if position(&controls.holds, &host).is_some() => return Ok(()),
            Control::Hold(host) => {
                if host.is_empty() || host.len().max(cluster.len()) > MAX_NAME_BYTES {
                    return Err(Error::Invalid(format!("a name has 1 to {MAX_NAME_BYTES} bytes")));
                }
                if controls.holds.len() >= MAX_HOLDS {
                    return Err(Error::Conflict(format!("{MAX_HOLDS} hosts are held already")));
                }
                controls.holds.push(Hold { cluster: cluster.clone(), host: host.clone(), stop });
                (Some(host.clone()), format!("Held {host}{because}"))
            }
            Control::Release(host) => {
                let missing =
                    || Error::Conflict(format!("{host} is not held in cluster {cluster}"));
                controls.holds.remove(position(&controls.holds, &host).ok_or_else(missing)?);
                (Some(host.clone()), format!("Released {host}{because}"))
            }
        };
        for index in 0..self.cases.len() {
            if self.cases[index].state.is_open() && Some(&self.cases[index].host) == host.as_ref() {
                self.note(index, text.clone());
            }
            if self.is_own_cluster() {
                self.cases[index].next_step = self.next_step(index);
            }
        }
        self.notices.push((host, text));
        Ok(())
    }
}
