//! An operator's orders on one case.

use super::Ledger;
use crate::case::{Action, Order, State, TaskKind};
use crate::config::Mode;
use crate::error::Error;
use crate::machine::{Draft, Input, Starter, Step};
use crate::outside::Migration;
use crate::preview::{Preview, Seen, digest};
use laggard_telemetry::wire::MAX_NAME_BYTES;

const MAX_REASON_BYTES: usize = 2000;

impl Ledger {
    /// Credits the operator with what follows, and gives their reason as the end of a sentence.
    pub(super) fn credit(&mut self, order: &Order) -> Result<String, Error> {
        if order.by.len() > MAX_NAME_BYTES || order.reason.len() > MAX_REASON_BYTES {
            return Err(Error::Invalid(format!(
                "`by` may have {MAX_NAME_BYTES} bytes, and `reason` {MAX_REASON_BYTES}"
            )));
        }
        self.by = if order.by.trim().is_empty() { "operator".into() } else { order.by.clone() };
        Ok(if order.reason.is_empty() { ".".into() } else { format!(": {}", order.reason) })
    }

    /// Brings the ledger up to date, and gives a case's version.
    pub fn version(&mut self, id: i64) -> Result<u64, Error> {
        self.catch_up();
        Ok(self.cases[self.ordered(id)?].version)
    }

    fn ordered(&self, id: i64) -> Result<usize, Error> {
        self.index(id).ok_or_else(|| Error::Conflict(format!("case {id} has ended")))
    }

    /// What [`Self::act`] would do, and for a test the move that the scheduler would be asked for.
    pub fn preview_action(
        &mut self,
        id: i64,
        action: Action,
    ) -> Result<(Preview, Option<Migration>), Error> {
        let (version, index) = (self.version(id)?, self.ordered(id)?);
        let title = match action {
            Action::Test => "Test a migration",
            Action::Probe => "Probe the host",
            Action::Approve => "Approve the report",
            Action::Dismiss if self.cases[index].state() == State::Reported => "Declare repaired",
            Action::Dismiss => "Dismiss",
        };
        let mut preview = self.preview(title, Some(version), self.effects(index, action));
        let draft = self.draft(index);
        let shows_request =
            action == Action::Approve && preview.refusal.is_none() && draft.is_written();
        preview.request = shows_request.then_some(draft.request);
        let group = self.test_group(index).ok().filter(|_| action == Action::Test);
        Ok((preview, group.map(|group| self.migration(&group))))
    }

    pub(super) fn check_mode_and_effects(
        &self,
        seen: &Seen,
        effects: &[String],
    ) -> Result<(), Error> {
        let mode = self.policy.config.mode;
        let change = match seen.mode {
            Some(was) if was != mode => {
                format!("the mode is now {}, and was {}", mode.name(), was.name())
            }
            _ if seen.digest.as_ref().is_some_and(|seen| *seen != digest(effects)) => {
                "it would no longer do what you saw".into()
            }
            _ => return Ok(()),
        };
        Err(Error::Conflict(format!(
            "nothing was done, because {change}. It would now do this: {}",
            effects.join(" ")
        )))
    }

    /// Carries out an order. The caller has compared `seen.version` with [`Self::version`].
    pub fn act(
        &mut self,
        id: i64,
        action: Action,
        order: &Order,
        seen: &Seen,
    ) -> Result<(), Error> {
        let (because, index) = (self.credit(order)?, self.ordered(id)?);
        let verb = match action {
            Action::Test => "tested",
            Action::Probe => "probed",
            Action::Approve => "filed",
            Action::Dismiss => "dismissed",
        };
        let refuse =
            |reason: String| Error::Conflict(format!("case {id} cannot be {verb}: {reason}"));
        self.check_mode_and_effects(seen, &self.effects(index, action).map_err(refuse)?)?;
        match action {
            Action::Test => {
                let group = self.test_group(index).map_err(refuse)?;
                self.note(index, format!("Asked for a migration test{because}"));
                self.start_test(&group, Starter::Operator(self.by.clone()), seen.if_safe);
            }
            Action::Probe => {
                let purpose = self.probe_purpose(&self.cases[index]).map_err(refuse)?;
                self.note(index, format!("Asked for a probe{because}"));
                self.start_probe(index, purpose, Starter::Operator(self.by.clone()));
            }
            Action::Approve => self.approve(index, order.unconfirmed, &because).map_err(refuse)?,
            Action::Dismiss => self.dismiss(index, &because),
        }
        self.settle();
        Ok(())
    }

    fn approve(&mut self, index: usize, unconfirmed: bool, because: &str) -> Result<(), String> {
        let text = match self.cases[index].state() {
            State::Confirmed => format!("Approved the report{because}"),
            _ if unconfirmed => {
                format!("Approved a report, although no test has confirmed the case{because}")
            }
            _ => {
                return Err(
                    "no test has confirmed it; to file it all the same, add --unconfirmed".into()
                );
            }
        };
        let draft = Draft { approved_by: Some(self.by.clone()), ..self.draft(index) };
        let is_dry_run = self.mode() == Mode::DryRun;
        self.apply(
            index,
            if is_dry_run { Input::RecordDryRun(draft) } else { Input::Approve(draft) },
        );
        if self.cases[index].machine.has_given_up(TaskKind::LookUp) {
            self.cases[index].machine.drop_question(TaskKind::LookUp);
        }
        self.note(index, text);
        Ok(())
    }

    fn dismiss(&mut self, index: usize, because: &str) {
        match self.cases[index].state() {
            State::Reported => {
                self.enter(index, Input::Repaired, format!("Declared repaired{because}"))
            }
            state if state.is_open() => {
                self.end(index, Input::Dismiss, format!("Dismissed{because}"))
            }
            _ => {
                if self.cases[index].stage().is_in_doubt() {
                    self.apply(index, Input::SettleDoubt);
                }
                for undo in self.cases[index].overdue_on_jobs() {
                    self.cases[index].machine.discharge(&undo, self.now_s);
                }
                self.cases[index].machine.drop_given_up();
                self.note(index, format!("Dismissed what was left of the case{because}"));
            }
        }
        // A cordon is never forgotten, and is tried again at once.
        let machine = &mut self.cases[index].machine;
        if let Some(step) = machine.steps().get(&TaskKind::Uncordon).cloned() {
            machine.record(TaskKind::Uncordon, Step { due_s: Some(self.now_s), ..step });
        }
    }
}
