//! Which step may be done now, and what follows from how it went.

use super::judgement::{self, inconclusive};
use super::{Ledger, MAX_LISTED, ProbeNews};
use crate::case::TaskKind;
use crate::machine::{self, Failure, Input, Starter, Step, TestPhase, Undo};
use crate::outside::{
    ActionError, Cordon, Instance, Migration, MovePlan, NodeState, Placement, ProbeJob, Progress,
};
use crate::record::Record;

/// The longest wait between tries.
const MAX_BACKOFF_S: f64 = 600.0;
/// A job may stay pinned and a host cordoned for weeks, so they are asked after at this multiple
/// of `retry_s`.
const SLOW_POLLS: f64 = 6.0;
/// A job that may be held comes first, and questions last.
const URGENCY: [TaskKind; 14] = {
    use TaskKind::*;
    [
        Restore, Migrate, Cordon, EndProbe, Uncordon, Send, Plan, Unpin, Follow, Watch, LookUp,
        Verify, Probe, Inspect,
    ]
};

/// A step to do outside.
#[derive(Clone, Debug)]
pub(crate) struct Work {
    pub kind: TaskKind,
    pub case: Record,
    /// The probe that it is a step of, or that it ends.
    pub probe: Option<ProbeJob>,
}

impl Work {
    fn undo(&self) -> Option<&Undo> {
        self.case.machine.owed().iter().find(|undo| undo.kind() == self.kind)
    }

    /// The move that it is a step of, or that it undoes.
    pub fn migration(&self) -> Option<&Migration> {
        match self.undo() {
            Some(undo) => undo.migration(),
            None => self.case.stage().running_test().map(|(test, _)| &test.migration),
        }
    }

    /// Whether the case, as it is now, still wants this very step.
    fn is_wanted_by(&self, now: &Record) -> bool {
        let then = &self.case;
        let started_s = |case: &Record| case.stage().test().map_or(0.0, |test| test.started_s);
        let request_id = |case: &Record| case.report().map(|report| report.request_id);
        let probing = |case: &Record| case.machine.probe().map(|it| (it.run.clone(), it.phase));
        now.machine.is_pending(self.kind)
            && match (self.kind, self.undo()) {
                (_, Some(undo)) => now.machine.owed().contains(undo),
                (kind, _) if kind.is_question() => {
                    (&now.host.name, &now.slowness.job) == (&then.host.name, &then.slowness.job)
                }
                // A time can lose its last bit on its way through JSON.
                (kind, _) if kind.is_of_test() => (started_s(now) - started_s(then)).abs() < 1e-4,
                (TaskKind::Send | TaskKind::Follow, _) => request_id(now) == request_id(then),
                (TaskKind::Probe, _) => probing(now) == probing(then),
                _ => true,
            }
    }
}

/// What a step that went well came back with.
#[derive(Clone, Debug)]
pub(crate) enum Done {
    Verified,
    /// With what may stand in the way of a report.
    LookedUp(Instance, Vec<String>),
    Planned(serde_json::Value, MovePlan),
    Restored,
    Cordoned(Cordon),
    Migrated,
    Watched(Placement),
    Inspected(NodeState),
    Unpinned(bool),
    Uncordoned(bool),
    Reported(Progress),
    Probed(ProbeNews),
    ProbeEnded,
    /// A guard stopped it at the last moment.
    Deferred,
}

impl Ledger {
    /// Picks the next step that no guard stops. The ledger must be stored before it is done.
    pub fn next_work(&mut self) -> Option<Work> {
        self.catch_up();
        let work = URGENCY.into_iter().find_map(|kind| {
            let index = (0..self.cases.len()).find(|&index| {
                let due_s =
                    self.cases[index].machine.steps().get(&kind).and_then(|step| step.due_s);
                due_s.is_some_and(|due_s| due_s <= self.now_s) && self.admit(index, kind)
            })?;
            let case = self.cases[index].clone();
            Some(Work { kind, probe: self.probe_job(&case, kind), case })
        });
        self.settle();
        work
    }

    fn probe_job(&self, case: &Record, kind: TaskKind) -> Option<ProbeJob> {
        let run = match (kind, case.machine.owed().iter().find(|undo| undo.kind() == kind)) {
            (_, Some(Undo::EndProbe(run))) => run,
            (TaskKind::Probe, _) => &case.machine.probe()?.run,
            _ => return None,
        };
        Some(ProbeJob {
            run: run.clone(),
            case: case.id,
            host: case.host.name.clone(),
            unfit_peers: self.unfit_peers(case),
            command: self.policy.probe_command(run, &self.cluster),
            timeout_s: self.policy.config.probe_timeout_s,
        })
    }

    fn admit(&mut self, index: usize, kind: TaskKind) -> bool {
        let case = &self.cases[index];
        match kind {
            // None of these changes a host, and a job must not stay held because of a pause.
            TaskKind::Verify | TaskKind::LookUp | TaskKind::Watch | TaskKind::Follow => true,
            TaskKind::Inspect | TaskKind::Restore | TaskKind::EndProbe => true,
            TaskKind::Probe => self.admit_probe_step(index),
            TaskKind::Unpin => {
                let mut pinned = case.machine.owed().iter().filter_map(Undo::migration);
                let tests = || self.cases.iter().filter_map(|other| other.stage().running_test());
                !pinned
                    .any(|pinned| tests().any(|(test, _)| test.migration.job.id == pinned.job.id))
            }
            TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate => {
                self.admit_test_step(index, kind)
            }
            // Asking after a report in doubt is harmless. Sending it again has its own check.
            TaskKind::Send => case.stage().is_in_doubt() || self.wait_to_send(case).is_none(),
            TaskKind::Uncordon => {
                let needs_it = |other: &Record| {
                    other.host.name == case.host.name && other.machine.holds_cordon()
                };
                if self.cases.iter().any(needs_it) {
                    self.cases[index].machine.discharge(&Undo::Uncordon, self.now_s);
                    return false;
                }
                // The end of a probe puts the cordon back.
                self.stop(case).is_none() && !case.machine.is_pending(TaskKind::EndProbe)
            }
        }
    }

    fn is_asked_for(&self, index: usize) -> bool {
        self.cases[index].stage().test().is_some_and(|test| test.started_by != Starter::Policy)
    }

    fn admit_test_step(&mut self, index: usize, kind: TaskKind) -> bool {
        let group = self.group(index);
        let cases = || group.iter().map(|&index| &self.cases[index]);
        let stop = cases().find_map(|case| self.stop(case));
        if let Some(reason) = stop.or_else(|| self.breaker().filter(|_| !self.is_asked_for(index)))
        {
            self.call_off_test(index, &reason);
            return false;
        }
        if kind != TaskKind::Migrate && cases().any(|case| case.slowness.well_for_s > 0.0) {
            self.conclude(index, &judgement::faded());
            return false;
        }
        if kind == TaskKind::Cordon {
            self.apply(index, Input::AskingForCordon);
        }
        true
    }

    /// Asks again a little later, if the step is still called for.
    fn poll(&mut self, index: usize, kind: TaskKind) {
        let polls =
            if matches!(kind, TaskKind::Unpin | TaskKind::Inspect) { SLOW_POLLS } else { 1.0 };
        let due_s = self.now_s + polls * self.policy.config.retry_s;
        self.cases[index].machine.record(kind, Step::due_at(due_s));
    }

    /// Takes the result of a step, unless the case has stopped wanting it meanwhile.
    pub fn finish_work(&mut self, work: &Work, result: Result<Done, ActionError>) {
        if let Some(index) =
            self.index(work.case.id).filter(|&index| work.is_wanted_by(&self.cases[index]))
        {
            match result {
                Ok(done) => self.succeed(index, work, done),
                Err(error) => self.fail(index, work, error),
            }
        }
        self.settle();
    }

    fn succeed(&mut self, index: usize, work: &Work, done: Done) {
        self.poll(index, work.kind);
        let (group, provider) = (self.group(index), self.provider().map(|it| it.name().into()));
        let case = &mut self.cases[index];
        case.machine.drop_question(work.kind);
        match (work.undo(), &done) {
            (Some(undo), Done::Unpinned(false)) => case.machine.postpone(undo),
            (Some(undo), _) => case.machine.discharge(undo, self.now_s),
            (None, _) => {}
        }
        let host = case.host.name.clone();
        let job = work.migration().map(|it| it.job.id.clone()).unwrap_or_default();
        match done {
            Done::Deferred | Done::Unpinned(_) | Done::ProbeEnded => {}
            Done::Watched(Placement::Running { .. }) => {}
            Done::Probed(news) => self.probe_stepped(index, news),
            Done::Verified => case.slowness.scheduler_agrees = true,
            Done::LookedUp(instance, obstacles) => {
                (case.host.instance, case.host.provider) = (Some(instance), provider);
                self.check_blind_approval(index);
                obstacles.into_iter().for_each(|obstacle| self.warn(index, obstacle));
            }
            Done::Planned(plan, words) => self.planned(index, work, plan, words),
            Done::Cordoned(cordon) => self.cordoned(index, cordon),
            Done::Migrated => {
                self.note_all(&group, &format!("Had the scheduler restart job {job}."));
                self.await_move(&group);
            }
            Done::Watched(Placement::Ended) => self.conclude(index, &inconclusive("the job ended")),
            Done::Watched(Placement::Waiting(reason)) => {
                case.words.summary = format!("Job {job} waits to run again: {reason}");
            }
            Done::Inspected(node) => self.inspected(index, node),
            Done::Restored => {
                self.note(index, format!("Took back what the move left on job {job}."))
            }
            Done::Uncordoned(lifted) => {
                case.words.remaining_steps.clear();
                let text = match lifted {
                    true => format!("Lifted the cordon on {host}."),
                    false => format!("Left {host} as it is: it has no cordon of Laggard's."),
                };
                self.note(index, text);
            }
            Done::Reported(progress) => {
                self.record_progress(index, progress);
                self.poll(index, TaskKind::Follow);
            }
        }
    }

    fn planned(&mut self, index: usize, work: &Work, plan: serde_json::Value, words: MovePlan) {
        if let Some(risk) = words.needs_consent {
            let test = work.case.stage().test();
            if !self.is_asked_for(index) || test.is_some_and(|test| test.if_safe) {
                let reason = format!("this job is moved only with consent, because {risk}");
                let id = work.case.id;
                let step = format!("Ask the job's owner, then run `laggard cases test {id}`.");
                return self.fail(index, work, ActionError::Manual { reason, step });
            }
            self.note_all(
                &self.group(index),
                &format!("Moving the job as asked, although {risk}."),
            );
        }
        for index in self.group(index) {
            self.cases[index].slowness.scheduler_agrees = true;
            self.apply(index, Input::Planned(plan.clone()));
        }
    }

    fn cordoned(&mut self, index: usize, cordon: Cordon) {
        let (host, group) = (&self.cases[index].host.name, self.group(index));
        let (whose, text) = cordon.describe(host);
        self.apply(index, Input::Cordoned(whose));
        self.note(index, text);
        let is_done = |&index: &usize| {
            matches!(
                self.cases[index].stage().running_test(),
                Some((_, TestPhase::Cordoning { is_done: true }))
            )
        };
        if group.iter().all(is_done) {
            self.apply_to_all(&group, &Input::AllCordoned);
        }
    }

    fn inspected(&mut self, index: usize, NodeState { is_gone, mut remaining_steps }: NodeState) {
        remaining_steps.truncate(MAX_LISTED);
        let known = std::mem::replace(
            &mut self.cases[index].words.remaining_steps,
            remaining_steps.clone(),
        );
        for step in remaining_steps.into_iter().filter(|step| !known.contains(step)) {
            self.note(index, step);
        }
        if is_gone {
            self.apply(index, Input::NodeGone);
            let host = &self.cases[index].host.name;
            self.note(
                index,
                format!("The scheduler no longer has {host}, so its cordon no longer counts."),
            );
        }
    }

    fn await_move(&mut self, group: &[usize]) {
        self.apply_to_all(group, &Input::Moved);
        self.poll(group[0], TaskKind::Watch);
    }

    fn fail(&mut self, index: usize, work: &Work, error: ActionError) {
        let (kind, config, reason) = (work.kind, &self.policy.config, error.to_string());
        if kind == TaskKind::Inspect {
            // Nothing waits for its answer, and other steps show a scheduler that is down.
            return self.poll(index, kind);
        }
        let case = &self.cases[index];
        let earlier = case.machine.steps().get(&kind).cloned().unwrap_or_default();
        let failures =
            earlier.failures.saturating_add(u32::from(!matches!(error, ActionError::NoSpare(_))));
        let since_s = match kind {
            TaskKind::Probe => case.machine.probe().map(|probe| probe.phase_s),
            _ => case.stage().test().map(|test| test.phase_s),
        };
        let waited_s = since_s.map_or(f64::MAX, |since_s| self.now_s - since_s);
        let is_hopeless = match error {
            ActionError::Unavailable(_) | ActionError::Busy(_) => failures >= config.max_tries,
            ActionError::NoSpare(_) => waited_s > config.spare_wait_s,
            ActionError::Refused(_) | ActionError::Manual { .. } => true,
        };
        let was_shown = earlier.needs_a_person();
        let manual_step = match &error {
            ActionError::Manual { step, .. } => Some(step.clone()),
            _ => (is_hopeless || was_shown).then(|| leftover(work)).flatten(),
        };
        // A job that may be held costs all its GPUs meanwhile.
        let longest_s =
            if kind == TaskKind::Restore { SLOW_POLLS * config.retry_s } else { MAX_BACKOFF_S };
        let backoff_s = (config.retry_s * f64::from(earlier.failures).exp2()).min(longest_s);
        // Laggard never stops trying to free a job or a host.
        let due_s = (!is_hopeless || kind.is_undo()).then_some(self.now_s + backoff_s);
        let name = kind.name();
        match (due_s, kind, error) {
            (Some(_), ..) if is_hopeless && !was_shown => {
                self.note(
                    index,
                    format!("The step {name} keeps failing, and needs a person: {reason}"),
                );
            }
            (Some(_), ..) if earlier.failure.is_some() => {}
            (Some(_), ..) => {
                self.note(index, format!("The step {name} will be tried again: {reason}"))
            }
            (_, TaskKind::Migrate, ActionError::Manual { .. }) => {
                self.note(index, format!("A person must move the job: {reason}"));
                self.await_move(&self.group(index));
            }
            (_, TaskKind::Plan, ActionError::NoSpare(_)) => {
                return self
                    .conclude(index, &inconclusive(&format!("no spare host came: {reason}")));
            }
            (_, TaskKind::Plan | TaskKind::Cordon | TaskKind::Migrate, _) => {
                self.call_off_test(index, &reason)
            }
            (_, TaskKind::Probe, _) => self.give_up_probe(index, &reason),
            (_, TaskKind::Send, _) => self.give_up_sending(index, &reason),
            (_, TaskKind::LookUp, _) if matches!(case.stage(), machine::Stage::Approved { .. }) => {
                self.give_up_sending(index, &reason);
            }
            _ => self.note(index, format!("Gave up on the step {name}: {reason}")),
        }
        let failure = Some(Failure { time_s: self.now_s, reason, manual_step });
        self.cases[index].machine.record(kind, Step { due_s, failures, failure });
        if let Some(undo) = work.undo() {
            self.cases[index].machine.postpone(undo);
        }
    }
}

/// What a person must see to once a step has failed for good.
fn leftover(work: &Work) -> Option<String> {
    let (case, job) = (&work.case, work.migration().map(|migration| &migration.job.id));
    Some(match work.kind {
        TaskKind::Restore => format!("Job {} may still be held or suspended: let it run.", job?),
        TaskKind::Unpin => {
            format!(
                "Job {} may still be tied to its hosts: undo that when it is next queued.",
                job?
            )
        }
        TaskKind::Uncordon => {
            format!(
                "{} is still cordoned: lift that, or mend what keeps Laggard from it.",
                case.host.name
            )
        }
        TaskKind::EndProbe => format!(
            "The scheduler may still have the job or the reservation of probe {}: mend what keeps Laggard from it.",
            work.probe.as_ref()?.run
        ),
        TaskKind::Follow => {
            format!("Ask the provider how operation {} ended.", case.report()?.operation?)
        }
        _ => return None,
    })
}
