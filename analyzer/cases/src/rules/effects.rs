//! Whether an order can be carried out, and all that it would do, in words.
//!
//! An order is refused if these differ from what its sender saw, so they hold no figure that drifts.

use super::Ledger;
use crate::case::{Action, State, TaskKind};
use crate::config::Mode;
use crate::machine::{Stage, Starter, Step, Undo};
use crate::probe::ProbePurpose;
use crate::record::Record;

impl Record {
    /// What Laggard keeps failing to take off a job.
    pub(super) fn overdue_on_jobs(&self) -> Vec<Undo> {
        let is_overdue = |undo: &&Undo| {
            undo.migration().is_some()
                && self.machine.steps().get(&undo.kind()).is_some_and(Step::needs_a_person)
        };
        self.machine.owed().iter().filter(is_overdue).cloned().collect()
    }
}

impl Ledger {
    pub(super) fn effects(&self, index: usize, action: Action) -> Result<Vec<String>, String> {
        match action {
            Action::Test => Ok(self.testing(&self.test_group(index)?)),
            Action::Approve => self.approving(index),
            Action::Dismiss => self.dismissing(index),
            Action::Probe => Ok(self.probing(index, self.probe_purpose(&self.cases[index])?)),
        }
    }

    /// Such as `n1 (case 1), n3 (case 2)`.
    fn hosts(&self, group: impl IntoIterator<Item = usize>) -> String {
        let name = |index: usize| {
            format!("{} (case {})", self.cases[index].host.name, self.cases[index].id)
        };
        group.into_iter().map(name).collect::<Vec<_>>().join(", ")
    }

    /// What a report does to its host, with a space before it.
    pub(super) fn consequence(&self) -> String {
        self.provider().map(|provider| format!(" {}", provider.consequence())).unwrap_or_default()
    }

    fn testing(&self, group: &[usize]) -> Vec<String> {
        let (job, them) =
            (&self.cases[group[0]].slowness.job.id, if group.len() > 1 { "them" } else { "it" });
        let mut effects = vec![
            format!("Cordons {}.", self.hosts(group.iter().copied())),
            format!("Restarts job {job} without {them}. Work since its last checkpoint is lost."),
            format!(
                "Measures job {job}, and lifts each cordon unless the test confirms that host."
            ),
        ];
        effects.extend(self.reporting_unasked());
        effects
    }

    fn reporting_unasked(&self) -> Option<String> {
        let provider = self.provider().filter(|_| self.mode() == Mode::Auto)?;
        Some(format!(
            "The mode is auto, so a host that is confirmed on strong evidence is reported to {} unasked.{}",
            provider.name(),
            self.consequence()
        ))
    }

    fn probing(&self, index: usize, purpose: ProbePurpose) -> Vec<String> {
        let host = self.hosts([index]);
        let mut effects = match self.scheduler() {
            Some(_) => vec![
                format!("Cordons {host}, and waits for its jobs to end. None is restarted."),
                "Has it probed beside up to two healthy idle hosts, or gives the command for that."
                    .into(),
            ],
            None => vec![format!(
                "Gives the command that probes {host}. No scheduler keeps work off it."
            )],
        };
        match purpose {
            ProbePurpose::Repair => {
                effects.push("A pass declares it repaired, and lets jobs run there again.".into())
            }
            ProbePurpose::Suspect => {
                effects.push("A failed probe confirms the case. A pass clears nothing.".into());
                effects.extend(self.reporting_unasked());
            }
        }
        effects
    }

    fn approving(&self, index: usize) -> Result<Vec<String>, String> {
        let case = &self.cases[index];
        let (stage, host) = (case.stage(), &case.host.name);
        match (stage, stage.outgoing().and_then(|draft| draft.approved_by.as_ref())) {
            (Stage::Sending { .. }, _) => return Err("it is being sent".into()),
            (_, Some(approver)) => return Err(format!("{approver} has approved it already")),
            (Stage::Waiting { .. } | Stage::Approved { .. }, None) => {}
            _ => return Err(format!("it is {}", case.state().name())),
        }
        self.hold(case).or_else(|| self.rival_report(case)).map_or(Ok(()), Err)?;
        let mut effects = vec![match (self.mode(), self.provider()) {
            (Mode::DryRun, _) if stage.is_in_doubt() => {
                return Err("the mode is dry-run, and an earlier report may have arrived".into());
            }
            (Mode::DryRun, _) => {
                format!("Records a report on {host}. The mode is dry-run, so nothing is sent.")
            }
            (_, None) => return Err("no provider is configured".into()),
            (_, Some(provider)) => self.sending(case, provider.name()),
        }];
        if self.provider().is_some() && case.host.instance.is_none() && !stage.is_in_doubt() {
            effects.push(format!(
                "The provider has not found the instance named {host}, so there is no request to show. It is asked again."
            ));
        }
        if case.state() != State::Confirmed {
            effects.push("No migration test has confirmed this case.".into());
        }
        if stage.is_in_doubt() {
            effects.push(format!(
                "An earlier try may have arrived, as request {}. Unless the provider can tell, it gets the report a second time.",
                self.draft(index).request_id
            ));
        }
        if !case.host.other_jobs.is_empty() {
            effects
                .push(format!("Other jobs run on the host: {}.", case.host.other_jobs.join(", ")));
        }
        let wait = self.pause().or_else(|| self.report_cap(&self.draft(index).request_id));
        let wait = wait.filter(|_| self.mode() != Mode::DryRun);
        effects.extend(wait.map(|reason| format!("The report waits, because {reason}.")));
        Ok(effects)
    }

    fn sending(&self, case: &Record, provider: &str) -> String {
        let instance = case.host.instance.as_ref().filter(|instance| !instance.id.is_empty());
        let instance = instance.map(|it| format!(", instance {}", it.id)).unwrap_or_default();
        let (host, id) = (&case.host.name, case.id);
        format!("Sends {provider} a report on {host} (case {id}{instance}).{}", self.consequence())
    }

    fn dismissing(&self, index: usize) -> Result<Vec<String>, String> {
        let case = &self.cases[index];
        let (stage, host) = (case.stage(), &case.host.name);
        if case.machine.is_pending(TaskKind::Follow) || matches!(stage, Stage::Sending { .. }) {
            return Err("its report is with the provider, and cannot be withdrawn".into());
        }
        let mut effects = Vec::new();
        match stage {
            Stage::Reported { .. } => {
                effects.push(format!("Declares {host} repaired, and ends the case."))
            }
            Stage::Ended(_) => {
                if stage.is_in_doubt() {
                    effects.push(format!(
                        "Declares that the report on {host} did not arrive, or has been dealt with. The hardware can then be reported again."
                    ));
                }
                let jobs = case
                    .overdue_on_jobs()
                    .into_iter()
                    .filter_map(|undo| Some(undo.migration()?.job.id.clone()));
                effects.extend(jobs.map(|job| {
                    format!("Leaves job {job} to you: Laggard stops trying to undo its move.")
                }));
                effects.dedup();
                let given_up = case.machine.steps().iter().filter(|(_, it)| it.due_s.is_none());
                effects.extend(
                    given_up
                        .map(|(kind, _)| format!("Forgets that the step {} failed.", kind.name())),
                );
            }
            _ => effects.push(format!(
                "Ends the case. {host} gets no other while it slows job {}.",
                case.slowness.job.id
            )),
        }
        if matches!(stage, Stage::Approved { .. }) {
            effects.push("Withdraws the approved report.".into());
        }
        if stage.is_in_doubt() && case.state().is_open() {
            effects.push(format!(
                "An earlier try to report {host} may have arrived, and cannot be called back.{}",
                self.consequence()
            ));
        }
        effects.extend(case.machine.probe().map(|_| "Calls off its probe.".into()));
        let mut freed = vec![index];
        if let Some((test, _)) = stage.running_test() {
            freed = self.group(index);
            let hosts = self.hosts(freed.iter().copied());
            effects
                .push(format!("Calls off the test of job {}, for {hosts}.", test.migration.job.id));
        }
        freed.retain(|&index| self.cases[index].takes_a_cordon());
        if !freed.is_empty() {
            effects.push(format!(
                "Lifts the cordon on {}, so that jobs can run there again.",
                self.hosts(freed)
            ));
        }
        if effects.is_empty() { Err(format!("it is {}", case.state().name())) } else { Ok(effects) }
    }

    /// Each report, move and change to a host that no pause, hold or breaker stops. It uses up the
    /// ledger.
    pub(super) fn due_actions(mut self) -> Vec<String> {
        let lets_send = |cluster: &String, host: &String| {
            format!("Lets the analyzer of cluster {cluster} send its report on {host}.")
        };
        let mut actions = if self.is_own_cluster() {
            self.own_due_actions()
        } else {
            // Another analyzer's cluster is not judged by this one's settings.
            (self.cases.iter())
                .filter(|case| case.stage().outgoing().is_some() && self.stop(case).is_none())
                .map(|case| lets_send(&case.cluster, &case.host.name))
                .collect()
        };
        for (cluster, host) in &self.approved_in_other_clusters {
            if self.pause().is_none() && !self.controls.breakers.contains_key(cluster) {
                actions.push(lets_send(cluster, host));
            }
        }
        actions
    }

    fn own_due_actions(&mut self) -> Vec<String> {
        let mut actions = Vec::new();
        self.catch_up();
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            let outgoing =
                case.stage().outgoing().filter(|draft| self.stop_report(case, draft).is_none());
            if let Some((draft, provider)) = outgoing.zip(self.provider()) {
                let mut action = self.sending(case, provider.name());
                match self.report_cap(&draft.request_id) {
                    Some(cap) => action += &format!(" It waits, because {cap}."),
                    None => drop(self.sent_today.insert(draft.request_id.clone())),
                }
                actions.push(action);
            }
            if case.machine.is_pending(TaskKind::Uncordon) && self.stop(case).is_none() {
                actions.push(format!("Lifts the cordon on {}.", self.hosts([index])));
            }
        }
        for index in 0..self.cases.len() {
            if let Some(group) = self.due_test(index) {
                actions.extend(self.testing(&group));
                self.start_test(&group, Starter::Policy, true);
            }
        }
        for index in 0..self.cases.len() {
            if let Some(purpose) = self.due_probe(&self.cases[index]) {
                self.start_probe(index, purpose, Starter::Policy);
            }
            let case = &self.cases[index];
            if let Some(probe) = case.machine.probe().filter(|_| self.stop_probe(case).is_none()) {
                actions.extend(self.probing(index, probe.purpose));
            }
        }
        actions
    }
}
