//! Which stored step may be done now, and what follows from how it went.

use super::Ledger;
use super::judgement::{self, inconclusive};
use crate::case::{Case, Phase, Problem, ReportStatus, State, Task, TaskKind};
use crate::outside::{ActionError, Cordon, Instance, Placement, Progress};

/// The longest wait between tries.
const MAX_BACKOFF_S: f64 = 600.0;
/// A job may stay pinned for weeks, so it is asked after at this multiple of `retry_s`.
const UNPIN_POLLS: f64 = 6.0;
/// A job that may be held comes first, and questions last.
const URGENCY: [TaskKind; 11] = {
    use TaskKind::*;
    [Restore, Migrate, Cordon, Uncordon, Send, Plan, Unpin, Follow, Watch, LookUp, Verify]
};

/// A step to do outside.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub kind: TaskKind,
    pub case: Case,
}

/// What a step that went well came back with.
#[derive(Clone, Debug)]
pub(crate) enum Done {
    Verified,
    LookedUp(Instance),
    Planned(serde_json::Value),
    Restored,
    Cordoned(Cordon),
    Migrated,
    Watched(Placement),
    Unpinned(bool),
    Uncordoned(bool),
    Reported(Progress),
    /// A guard stopped it at the last moment.
    Deferred,
}

impl Ledger {
    /// Picks the next step that no guard stops. The ledger must be stored before it is done.
    pub fn next_work(&mut self) -> Option<Work> {
        self.expire();
        self.settle();
        let work = URGENCY.into_iter().find_map(|kind| {
            let index = (0..self.cases.len()).find(|&index| {
                let due = self.cases[index].task(kind).is_some_and(|task| task.due_s <= self.now_s);
                due && self.admit(index, kind)
            })?;
            Some(Work { kind, case: self.cases[index].clone() })
        });
        self.settle();
        work
    }

    fn admit(&mut self, index: usize, kind: TaskKind) -> bool {
        let case = &self.cases[index];
        match kind {
            // None of these changes a host, and a job must not stay held because of a pause.
            TaskKind::Verify | TaskKind::LookUp | TaskKind::Watch | TaskKind::Follow => true,
            TaskKind::Restore => true,
            TaskKind::Unpin => {
                let job = case.tested_job_id();
                !self.cases.iter().any(|it| it.state == State::Testing && it.tested_job_id() == job)
            }
            TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate => {
                self.admit_test_step(index, kind)
            }
            // Asking after a report in doubt is harmless. Sending it again has its own check.
            TaskKind::Send => {
                case.report.as_ref().is_some_and(|report| report.in_doubt)
                    || self.wait_to_send(case).is_none()
            }
            TaskKind::Uncordon => {
                let needs_it = |other: &Case| {
                    other.id != case.id
                        && other.host == case.host
                        && other.cordoned
                        && other.task(kind).is_none()
                };
                if self.cases.iter().any(needs_it) {
                    self.cases[index].drop_task(kind);
                    self.cases[index].cordoned = false;
                    return false;
                }
                self.stop(case).is_none()
            }
        }
    }

    fn admit_test_step(&mut self, index: usize, kind: TaskKind) -> bool {
        let group = self.group(index);
        let cases = || group.iter().map(|&index| &self.cases[index]);
        let requested =
            self.cases[index].test.as_ref().is_some_and(|test| test.requested_by.is_some());
        let stop = cases().find_map(|case| self.stop(case));
        if let Some(reason) = stop.or_else(|| self.breaker().filter(|_| !requested)) {
            self.abandon_test(index, &reason);
            return false;
        }
        if kind != TaskKind::Migrate && cases().any(|case| case.well_for_s > 0.0) {
            self.conclude(index, &judgement::faded());
            return false;
        }
        // A crash in the middle of the call must leave a cordon that Laggard knows to lift.
        self.cases[index].cordoned |= kind == TaskKind::Cordon;
        true
    }

    /// Asks again a little later.
    pub(super) fn poll(&mut self, index: usize, kind: TaskKind) {
        let polls = if kind == TaskKind::Unpin { UNPIN_POLLS } else { 1.0 };
        let due_s = self.now_s + polls * self.policy.config.retry_s;
        self.cases[index].drop_task(kind);
        self.cases[index].tasks.push(Task { kind, failures: 0, due_s });
    }

    /// Takes the result of a step, unless the case has stopped wanting it meanwhile.
    pub fn finish_work(&mut self, work: &Work, result: Result<Done, ActionError>) {
        let wanted = |index: &usize| {
            let case = &self.cases[*index];
            let asked = matches!(work.kind, TaskKind::Verify | TaskKind::LookUp);
            // A time can lose its last bit on its way through JSON.
            let started = |case: &Case| case.test.as_ref().map_or(0.0, |test| test.started_s);
            let of_test =
                matches!(work.kind, TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate);
            case.task(work.kind).is_some()
                && (!asked || (&case.host, &case.job) == (&work.case.host, &work.case.job))
                && (!of_test || (started(case) - started(&work.case)).abs() < 1e-4)
        };
        if let Some(index) = self.index(work.case.id).filter(wanted) {
            match result {
                Ok(done) => self.succeed(index, work.kind, done),
                Err(error) => self.fail(index, work.kind, error),
            }
        }
        self.settle();
    }

    fn succeed(&mut self, index: usize, kind: TaskKind, done: Done) {
        let group = self.group(index);
        let case = &mut self.cases[index];
        case.drop_task(kind);
        case.problem.take_if(|problem| problem.task == kind);
        let (host, job) = (case.host.clone(), case.job.id.clone());
        match done {
            Done::Deferred | Done::Unpinned(false) => self.poll(index, kind),
            Done::Unpinned(true) => {}
            Done::Verified => case.scheduler_agrees = true,
            Done::LookedUp(instance) => case.instance = Some(instance),
            Done::Planned(plan) => {
                self.change_test(&group, |test| test.migration.plan = plan.clone());
                self.enter_phase(&group, Phase::Cordoning);
                for index in group {
                    self.cases[index].scheduler_agrees = true;
                    self.queue(index, TaskKind::Cordon);
                }
            }
            Done::Cordoned(cordon) => {
                case.cordoned = cordon == Cordon::Ours;
                self.note(
                    index,
                    match cordon {
                        Cordon::Ours => format!("Cordoned {host}."),
                        Cordon::Theirs(reason) => {
                            format!("Someone else has cordoned {host}: {reason}")
                        }
                    },
                );
                if group.iter().all(|&index| self.cases[index].task(kind).is_none()) {
                    self.enter_phase(&group, Phase::Moving);
                    self.queue(group[0], TaskKind::Migrate);
                }
            }
            Done::Migrated => {
                self.note_all(&group, &format!("Had the scheduler restart job {job}."));
                self.await_move(&group);
            }
            Done::Watched(Placement::Ended) => self.conclude(index, &inconclusive("the job ended")),
            Done::Watched(placement) => {
                if let Placement::Waiting(reason) = placement {
                    case.summary = format!("Job {job} waits to run again: {reason}");
                }
                self.poll(index, kind);
            }
            Done::Restored => {
                self.note(index, format!("Took back what the move left on job {job}."))
            }
            Done::Uncordoned(lifted) => {
                case.cordoned = false;
                self.note(
                    index,
                    match lifted {
                        true => format!("Lifted the cordon on {host}."),
                        false => format!("Left {host} as it is: it has no cordon of Laggard's."),
                    },
                );
            }
            Done::Reported(progress) => self.record_progress(index, progress),
        }
    }

    fn await_move(&mut self, group: &[usize]) {
        self.enter_phase(group, Phase::Waiting);
        self.poll(group[0], TaskKind::Watch);
    }

    fn fail(&mut self, index: usize, kind: TaskKind, error: ActionError) {
        let (config, reason) = (&self.policy.config, error.to_string());
        let case = &mut self.cases[index];
        let Some(task) = case.tasks.iter_mut().find(|task| task.kind == kind) else { return };
        task.due_s =
            self.now_s + (config.retry_s * 2f64.powi(task.failures as i32)).min(MAX_BACKOFF_S);
        task.failures += u32::from(!matches!(error, ActionError::NoSpare(_)));
        let waited_s = case.test.as_ref().map_or(f64::MAX, |test| self.now_s - test.phase_s);
        let given_up = match error {
            ActionError::Unavailable(_) | ActionError::Busy(_) => task.failures >= config.max_tries,
            ActionError::NoSpare(_) => waited_s > config.spare_wait_s,
            ActionError::Refused(_) | ActionError::Manual { .. } => true,
        };
        let manual_step = match &error {
            ActionError::Manual { step, .. } => Some(step.clone()),
            _ => given_up.then(|| leftover(case, kind)).flatten(),
        };
        let problem = Problem { task: kind, reason: reason.clone(), manual_step, given_up };
        if !given_up {
            if case.problem.as_ref().is_none_or(|earlier| earlier.task != kind) {
                self.note(index, format!("The step {} will be tried again: {reason}", kind.name()));
            }
            return self.show(index, problem);
        }
        case.drop_task(kind);
        match (kind, error) {
            (TaskKind::Migrate, ActionError::Manual { .. }) => {
                self.note(index, format!("A person must move the job: {reason}"));
                self.await_move(&self.group(index));
            }
            (TaskKind::Plan, ActionError::NoSpare(_)) => {
                return self
                    .conclude(index, &inconclusive(&format!("no spare host came: {reason}")));
            }
            (TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate, _) => {
                self.abandon_test(index, &reason);
            }
            (TaskKind::Send, _) => self.fail_report(index, &reason),
            (TaskKind::LookUp, _) if case.report_status() == Some(ReportStatus::Approved) => {
                self.fail_report(index, &reason);
            }
            _ => self.note(index, format!("Gave up on the step {}: {reason}", kind.name())),
        }
        self.show(index, problem);
    }

    /// A job that may be held, or a host that is still cordoned, stays the problem that is shown.
    fn show(&mut self, index: usize, problem: Problem) {
        let case = &mut self.cases[index];
        if !case.has_given_up(TaskKind::Restore) && !case.has_given_up(TaskKind::Uncordon) {
            case.problem = Some(problem);
        } else if let (Some(shown), Some(step)) = (&mut case.problem, problem.manual_step) {
            shown.manual_step =
                Some(format!("{} {step}", shown.manual_step.take().unwrap_or_default()));
        }
    }

    /// Records that a send was turned away, when no earlier one can have arrived either.
    pub fn clear_doubt(&mut self, id: i64) {
        if let Some(report) = self.index(id).and_then(|index| self.cases[index].report.as_mut()) {
            (report.status, report.in_doubt) = (ReportStatus::Approved, false);
        }
    }
}

/// What a person must see to once Laggard has given up on a step.
fn leftover(case: &Case, kind: TaskKind) -> Option<String> {
    match kind {
        TaskKind::Restore => Some(format!("Job {} may still be held: release it.", case.job.id)),
        TaskKind::Unpin => Some(format!(
            "Job {} may still be tied to its hosts: undo that when it is next queued.",
            case.tested_job_id()?
        )),
        TaskKind::Uncordon => Some(format!(
            "{} is still cordoned: lift that, or try again with `laggard cases dismiss {}`.",
            case.host, case.id
        )),
        TaskKind::Follow => {
            let operation = case.report.as_ref()?.operation.as_ref()?;
            Some(format!("Ask the provider how operation {operation} ended."))
        }
        _ => None,
    }
}
