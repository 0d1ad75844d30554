//! Reads a case of store version 1, which kept [`Case`] itself.

use super::{Host, Record, Slowness, Words};
use crate::case::{Case, MigrationTest, Phase, Report, ReportStatus, State, TaskKind};
use crate::machine::*;
use std::collections::BTreeMap;

impl Record {
    /// `version` is the number of lines in the case's timeline.
    pub fn from_version_1(case: Case, version: u64) -> Record {
        let stage = stage(&case);
        let machine = Machine::upgraded(case.id, stage.clone(), owed(&case, &stage), steps(&case));
        Record {
            id: case.id,
            version,
            cluster: case.cluster,
            host: Host {
                name: case.host,
                former_names: case.former_names,
                hardware: case.hardware,
                provider: case
                    .instance
                    .as_ref()
                    .and(case.report)
                    .map(|report| report.provider)
                    .filter(|name| !name.is_empty()),
                instance: case.instance,
                xids: case.xids,
                other_jobs: case.other_jobs,
                ..Host::default()
            },
            slowness: Slowness {
                job: case.job,
                suspect: case.suspect,
                also_slowed: Vec::new(),
                slow_in: case.slow_in,
                physical_evidence: case.physical_evidence,
                is_only_host: case.is_only_host,
                scheduler_agrees: case.scheduler_agrees,
                suspected_s: case.suspected_s,
                last_slow_s: case.last_slow_s,
                slow_for_s: case.slow_for_s,
                well_for_s: case.well_for_s,
                slow_steps: case.slow_steps,
                latest_steps: case.latest_steps,
                last_step_s: case.last_step_s,
            },
            machine,
            probes: Vec::new(),
            words: Words {
                summary: case.summary,
                next_step: case.next_step,
                warnings: case.warnings,
                ..Words::default()
            },
            opened_s: case.opened_s,
            changed_s: case.changed_s,
            next_request_id: String::new(),
        }
    }
}

fn has_task(case: &Case, kind: TaskKind) -> bool {
    case.tasks.iter().any(|task| task.kind == kind)
}

/// Whether a step was due, or had been given up.
fn is_undone(case: &Case, kind: TaskKind) -> bool {
    has_task(case, kind) || case.problem.as_ref().is_some_and(|problem| problem.task == kind)
}

/// Version 1 could spell states that cannot be. Each becomes the nearest one that claims no more
/// against the host, and forgets no report.
fn stage(case: &Case) -> Stage {
    let wanted = case.cordoned && !is_undone(case, TaskKind::Uncordon);
    let cordon = if wanted { Cordon::Ours } else { Cordon::Absent };
    let (test, report) = (case.test.as_ref().map(ended_test), case.report.as_ref().map(unfiled));
    let finding = match (test.clone(), case.state) {
        (Some(test), State::Inconclusive) => Finding::Inconclusive(test),
        (Some(test), State::Confirmed) => Finding::Confirmed(test, cordon),
        (Some(test), State::Reported) if test.outcome == Some(Outcome::Confirmed) => {
            Finding::Confirmed(test, cordon)
        }
        (test, _) => Finding::Suspected(test),
    };
    let filed = || {
        let report = case.report.clone().unwrap_or_default();
        let progress = match (report.status, report.operation.clone()) {
            (ReportStatus::Accepted, Some(operation)) => Repair::Accepted(operation),
            (_, operation) => Repair::Done(operation),
        };
        Filed { draft: draft(&report), sent_s: report.sent_s.unwrap_or(case.changed_s), progress }
    };
    let running = case.test.as_ref().and_then(|old| running_phase(case, old));
    match (case.state, test, running, &case.report) {
        (State::Reported, ..) => Stage::Reported { finding, report: filed() },
        (State::Repaired, test, ..) => Stage::Ended(Ending::Repaired { test, report: filed() }),
        (State::Cleared, Some(test), ..) => Stage::Ended(Ending::Cleared { test, report }),
        (State::Closed | State::Cleared, test, ..) => Stage::Ended(Ending::Closed { test, report }),
        (State::Dismissed, test, ..) => Stage::Ended(Ending::Dismissed { test, report }),
        (State::Testing, Some(EndedTest { test, .. }), Some(phase), _) => {
            Stage::Testing { test, phase, cordon, report }
        }
        (.., Some(old)) if old.status == ReportStatus::Sending => {
            let sent_s = old.sent_s.unwrap_or(case.changed_s);
            Stage::Sending { finding, report: draft(old), sent_s }
        }
        (.., Some(old)) if old.status == ReportStatus::Approved => {
            let doubted_s = old.in_doubt.then(|| old.sent_s.unwrap_or(case.changed_s));
            Stage::Approved { finding, report: draft(old), doubted_s }
        }
        _ => Stage::Waiting { finding, report },
    }
}

fn running_phase(case: &Case, old: &MigrationTest) -> Option<TestPhase> {
    Some(match old.phase {
        Phase::Planning => TestPhase::Planning,
        Phase::Cordoning => TestPhase::Cordoning { is_done: !has_task(case, TaskKind::Cordon) },
        Phase::Moving => TestPhase::Moving,
        Phase::Waiting => TestPhase::Waiting,
        Phase::Measuring => TestPhase::Measuring(ended_test(old).measurement?),
        Phase::Ended => return None,
    })
}

fn ended_test(old: &MigrationTest) -> EndedTest {
    let MigrationTest {
        phase_s,
        started_s,
        cases,
        migration,
        replacements,
        before,
        after,
        speedup,
        ..
    } = old.clone();
    let started_by = match &old.requested_by {
        _ if old.by_hand => Starter::Hand,
        Some(name) => Starter::Operator(name.clone()),
        None => Starter::Policy,
    };
    let measured = |moved_job| Measurement { moved_job, replacements, before, after, speedup };
    let outcomes = [Outcome::Confirmed, Outcome::Cleared, Outcome::Inconclusive];
    EndedTest {
        test: Test { started_by, started_s, phase_s, cases, migration, if_safe: false },
        measurement: old.moved_job.clone().map(measured),
        outcome: outcomes.into_iter().find(|outcome| Some(outcome.state()) == old.outcome),
    }
}

fn draft(old: &Report) -> Draft {
    let Report { request_id, provider, instance, request, approved_by, .. } = old.clone();
    Draft { request_id, provider, instance, request, approved_by }
}

fn unfiled(old: &Report) -> Unfiled {
    let Report { error, sent_s, operation, .. } = old.clone();
    let why = match old.status {
        _ if old.in_doubt => {
            WhyUnfiled::InDoubt { error, sent_s: sent_s.unwrap_or_default(), settled: false }
        }
        ReportStatus::Proposed => WhyUnfiled::Proposed,
        ReportStatus::DryRun => WhyUnfiled::DryRun,
        ReportStatus::Failed => WhyUnfiled::Failed { error, sent_s, operation },
        _ => WhyUnfiled::Withdrawn,
    };
    Unfiled { draft: draft(old), why }
}

/// What version 1 had given up undoing is owed too.
fn owed(case: &Case, stage: &Stage) -> Vec<Undo> {
    let migration = |kind| {
        case.test.as_ref().filter(|_| is_undone(case, kind)).map(|test| test.migration.clone())
    };
    let owed = [
        migration(TaskKind::Restore).map(Undo::Restore),
        migration(TaskKind::Unpin).map(Undo::Unpin),
        (case.cordoned && !stage.holds_cordon()).then_some(Undo::Uncordon),
    ];
    owed.into_iter().flatten().collect()
}

fn steps(case: &Case) -> BTreeMap<TaskKind, Step> {
    let mut steps = BTreeMap::<TaskKind, Step>::new();
    for task in &case.tasks {
        steps.insert(task.kind, Step { failures: task.failures, ..Step::due_at(task.due_s) });
    }
    if let Some(problem) = case.problem.clone() {
        let step = steps.entry(problem.task).or_default();
        let (reason, manual_step) = (problem.reason, problem.manual_step);
        step.failure = Some(Failure { time_s: case.changed_s, reason, manual_step });
        if problem.task.is_undo() {
            step.due_s.get_or_insert(case.changed_s);
        }
    }
    steps
}
