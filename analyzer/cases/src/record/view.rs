//! A record as the API gives it.

use super::{Host, Record, Slowness};
use crate::case::{Case, MigrationTest, Phase, Report, ReportStatus, Task, TaskKind};
use crate::machine::*;
use crate::probe::Probing;

impl Record {
    pub fn view(&self) -> Case {
        let Host { name, former_names, hardware, instance, xids, other_jobs, .. } =
            self.host.clone();
        let Slowness {
            job,
            suspect,
            also_slowed,
            slow_in,
            physical_evidence,
            is_only_host,
            scheduler_agrees,
            suspected_s,
            last_slow_s,
            slow_for_s,
            well_for_s,
            slow_steps,
            latest_steps,
            last_step_s,
        } = self.slowness.clone();
        // A cordoned host is looked at for as long as it stays so, which is no step still to be done.
        let steps = self.machine.steps().iter().filter(|(kind, _)| **kind != TaskKind::Inspect);
        let tasks = steps.filter_map(|(&kind, step)| {
            Some(Task { kind, failures: step.failures, due_s: step.due_s? })
        });
        Case {
            id: self.id,
            version: self.version,
            state: self.state(),
            cluster: self.cluster.clone(),
            host: name,
            former_names,
            hardware,
            summary: self.words.summary.clone(),
            next_step: self.words.next_step.clone(),
            problem: self.machine.problem(),
            warnings: [&self.words.warnings[..], &self.words.remaining_steps].concat(),
            job,
            suspect,
            also_slowed,
            slow_in,
            physical_evidence,
            xids,
            is_only_host,
            other_jobs,
            scheduler_agrees,
            instance,
            cordoned: self.machine.is_cordoned(),
            test: test(self.stage()),
            probing: self.machine.probe().cloned().map(probing),
            probes: self.probes.clone(),
            report: self.report(),
            report_command: self.words.report_command.clone(),
            tasks: tasks.collect(),
            opened_s: self.opened_s,
            changed_s: self.changed_s,
            suspected_s,
            last_slow_s,
            slow_for_s,
            well_for_s,
            slow_steps,
            latest_steps,
            last_step_s,
        }
    }

    pub fn report(&self) -> Option<Report> {
        Some(match self.stage() {
            Stage::Approved { report, doubted_s, .. } => Report {
                sent_s: *doubted_s,
                in_doubt: doubted_s.is_some(),
                ..report.view(ReportStatus::Approved)
            },
            Stage::Sending { report, sent_s, .. } => Report {
                sent_s: Some(*sent_s),
                in_doubt: true,
                ..report.view(ReportStatus::Sending)
            },
            Stage::Reported { report, .. } | Stage::Ended(Ending::Repaired { report, .. }) => {
                let status = match report.progress {
                    Repair::Accepted(_) => ReportStatus::Accepted,
                    Repair::Done(_) => ReportStatus::Done,
                };
                let operation = report.progress.operation().cloned();
                Report { sent_s: Some(report.sent_s), operation, ..report.draft.view(status) }
            }
            stage => unfiled(stage.unfiled()?),
        })
    }
}

impl Draft {
    pub fn view(&self, status: ReportStatus) -> Report {
        let Draft { request_id, provider, instance, request, approved_by } = self.clone();
        Report { status, provider, request_id, instance, request, approved_by, ..Report::default() }
    }
}

fn unfiled(Unfiled { draft, why }: &Unfiled) -> Report {
    let failed = || draft.view(ReportStatus::Failed);
    match why.clone() {
        WhyUnfiled::Proposed => draft.view(ReportStatus::Proposed),
        WhyUnfiled::DryRun => draft.view(ReportStatus::DryRun),
        WhyUnfiled::Withdrawn => draft.view(ReportStatus::Withdrawn),
        WhyUnfiled::Failed { error, sent_s, operation } => {
            Report { error, sent_s, operation, ..failed() }
        }
        WhyUnfiled::InDoubt { error, sent_s, settled } => {
            Report { error, sent_s: Some(sent_s), in_doubt: !settled, ..failed() }
        }
    }
}

fn operator(starter: Starter) -> Option<String> {
    if let Starter::Operator(name) = starter { Some(name) } else { None }
}

fn probing(Probe { run, purpose, started_by, phase, phase_s, .. }: Probe) -> Probing {
    Probing { run, purpose, phase, phase_s, requested_by: operator(started_by) }
}

fn test(stage: &Stage) -> Option<MigrationTest> {
    let Test { started_by, started_s, phase_s, cases, migration, .. } = stage.test()?.clone();
    let measurement = stage.measurement().cloned();
    let is_measured = measurement.is_some();
    let Measurement { moved_job, replacements, before, after, speedup } =
        measurement.unwrap_or_default();
    Some(MigrationTest {
        phase: match stage.running_test() {
            Some((_, TestPhase::Planning)) => Phase::Planning,
            Some((_, TestPhase::Cordoning { .. })) => Phase::Cordoning,
            Some((_, TestPhase::Moving)) => Phase::Moving,
            Some((_, TestPhase::Waiting)) => Phase::Waiting,
            Some((_, TestPhase::Measuring(_))) => Phase::Measuring,
            None => Phase::Ended,
        },
        phase_s,
        started_s,
        by_hand: started_by == Starter::Hand,
        requested_by: operator(started_by),
        cases,
        migration,
        moved_job: is_measured.then_some(moved_job),
        replacements,
        before,
        after,
        speedup,
        outcome: stage.ended_test().and_then(|ended| ended.outcome).map(Outcome::state),
    })
}
