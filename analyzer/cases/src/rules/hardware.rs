//! Follows each case's hardware through renames, repairs and new instances.

use super::{Ledger, add_once};
use crate::case::TaskKind;
use crate::machine::Input;
use crate::observation::{Observation, SeenHost};

impl Ledger {
    /// Notices other hardware under a case's name, and its hardware under other names.
    pub(super) fn follow_hardware(&mut self, seen: &Observation) {
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            let name = case.host.name.clone();
            if case.stage().was_reported() {
                let returned: Vec<_> = (seen.hosts.iter())
                    .filter(|(other, host)| {
                        **other != name && case.host.hardware.overlaps(&host.hardware)
                    })
                    .map(|(other, _)| {
                        format!("The hardware reported as {name} is back as {other}.")
                    })
                    .collect();
                returned.into_iter().for_each(|warning| self.warn(index, warning));
            }
            let case = &self.cases[index];
            let Some(host) = seen.hosts.get(&name).filter(|_| case.state().is_open()) else {
                continue;
            };
            let keeps_some = case.host.hardware.is(&host.hardware) == Some(true);
            if case.is_about(&host.hardware) != Some(false) {
                if !case.host.hardware.replaced_gpus(&host.hardware).is_empty() {
                    self.warn(
                        index,
                        format!("{name} has a new GPU, and still has one that was slow."),
                    );
                }
                self.update_host(index, host);
            } else if case.stage().can_end() {
                let summary = match keeps_some {
                    true => format!("A GPU of {name} has been replaced."),
                    false => format!("Other hardware now has the name {name}."),
                };
                self.end(index, Input::Close, summary);
            } else if case.stage().is_dealt_with()
                && !self.probes_by_itself()
                && case.machine.probe().is_none()
            {
                let how = if keeps_some { "with a GPU replaced" } else { "on other hardware" };
                self.enter(index, Input::Repaired, format!("{name} is back {how}."));
            }
        }
    }

    pub(super) fn update_host(&mut self, index: usize, seen: &SeenHost) {
        let case = &mut self.cases[index];
        let host = &mut case.host;
        let old_id = host.hardware.instance_id.clone();
        host.hardware.update(&seen.hardware);
        for &xid in &seen.xids {
            add_once(&mut host.xids, xid);
        }
        host.other_jobs.clear();
        for job in seen.jobs.iter().filter(|job| job.id != case.slowness.job.id) {
            add_once(&mut host.other_jobs, job.id.clone());
        }
        if !old_id.is_empty() && old_id != host.hardware.instance_id && case.stage().can_end() {
            self.note(index, "The hardware now runs another instance.");
            self.identify(index);
        }
    }

    /// An approval from before the instance was found holds only if the agent shows that the name
    /// still means the suspect: by its own instance id, or by being slow now.
    pub(super) fn check_blind_approval(&mut self, index: usize) {
        let case = &self.cases[index];
        let is_blind = case.stage().outgoing().is_some_and(|draft| !draft.is_written());
        if is_blind && case.host.hardware.instance_id.is_empty() && !self.is_slow_now(case) {
            self.apply(index, Input::Withdraw);
            self.note(
                index,
                "The instance was found only after the approval, and may be a new one under the \
                 old name. Check it, and approve again.",
            );
        }
    }

    /// What one provider said of a host, and an approval to tell it, mean nothing to another.
    pub(super) fn follow_provider(&mut self, index: usize) {
        let case = &self.cases[index];
        let Some((was, now)) = case.host.provider.as_ref().zip(self.provider()) else { return };
        if was != now.name() && case.stage().can_end() {
            self.note(index, format!("Reports now go to {}, and went to {was}.", now.name()));
            self.identify(index);
        }
    }

    /// Forgets which instance the host is, with any approval to report it, and asks again.
    pub(super) fn identify(&mut self, index: usize) {
        self.apply(index, Input::Withdraw);
        let has_provider = self.provider().is_some();
        let case = &mut self.cases[index];
        (case.host.instance, case.host.provider) = (None, None);
        if has_provider {
            case.machine.ask(TaskKind::LookUp, self.now_s);
        }
    }
}
