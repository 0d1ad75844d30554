//! The course of a migration test. All of a job's suspects go through it together.

use super::judgement::{self, Outcome};
use super::{Ledger, Pace};
use crate::case::{Case, MigrationTest, Phase, Speedup, State, StepTime, TaskKind};
use crate::config::TestPolicy;
use crate::observation::{Observation, SeenJob};
use crate::outside::Migration;
use laggard_detect::result::Cause;

/// A test that is not clear after this many times `measure_s` is given up.
const PATIENCE: f64 = 3.0;

impl Ledger {
    fn is_slow_now(&self, case: &Case) -> bool {
        case.well_for_s == 0.0 && self.now_s - case.last_slow_s <= self.policy.fresh_s()
    }

    /// The cases that a test of this one would move, or why there can be no test.
    pub(super) fn test_group(&self, index: usize) -> Result<Vec<usize>, String> {
        let case = &self.cases[index];
        if !case.awaits_test() {
            return Err(format!("the case is {}", case.state.name()));
        }
        if self.scheduler().is_none() {
            return Err(format!("no scheduler is configured for cluster {}", self.cluster));
        }
        if !self.is_slow_now(case) {
            return Err(format!("{} is not holding up a job now", case.host));
        }
        let mut group = Vec::new();
        for (index, other) in self.cases.iter().enumerate().filter(|(_, c)| c.job.id == case.job.id)
        {
            if other.state == State::Testing || other.task(TaskKind::Restore).is_some() {
                return Err(format!("case {} is still testing the job", other.id));
            }
            if other.job == case.job && other.awaits_test() && self.is_slow_now(other) {
                if let Some(stop) = self.stop(other) {
                    return Err(stop);
                }
                group.push(index);
            }
        }
        let more = group.iter().filter(|&&index| !self.cases[index].cordoned).count();
        self.cordon_cap(more).map_or(Ok(group), Err)
    }

    /// Why the policy does not test a case, although an operator could.
    pub(super) fn policy_refusal(&self, case: &Case) -> Option<String> {
        let config = &self.policy.config;
        // Where ranks are not known, slowness that follows one makes a suspect of each new host.
        // Testing them all would restart the job for ever.
        let tested = self.cases.iter().find(|other| {
            other.test.as_ref().is_some_and(|test| {
                test.migration.job.id == case.job.id
                    && self.now_s - test.started_s < config.expire_after_s
            })
        });
        if let Some(other) = tested {
            Some(format!("case {} has tested the job already", other.id))
        } else if case.suspect.cause == Cause::Input {
            Some("the rank waits for its input: look at its data and its loader first".into())
        } else if case.is_only_host {
            Some("the job has no other host".into())
        } else if case.has_given_up(TaskKind::Verify) {
            Some("the scheduler has not agreed that the job runs there".into())
        } else if case.suspect.job_slowdown.is_none_or(|cost| cost < config.test_min_slowdown) {
            Some(format!("it costs the job under {:.0}%", 100.0 * config.test_min_slowdown))
        } else {
            self.breaker()
        }
    }

    pub(super) fn start_due_tests(&mut self) {
        if self.policy.config.test != TestPolicy::Auto {
            return;
        }
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            if case.state == State::Suspected
                && case.slow_for_s >= self.policy.test_after_s()
                && self.policy_refusal(case).is_none()
                && let Ok(group) = self.test_group(index)
            {
                self.start_test(&group, None);
            }
        }
    }

    pub(super) fn start_test(&mut self, group: &[usize], requested_by: Option<String>) {
        let test = MigrationTest { requested_by, ..self.new_test(group) };
        let Migration { job, hosts, .. } = &test.migration;
        let summary =
            format!("Testing whether job {} is faster without {}.", job.id, hosts.join(", "));
        self.begin(group, &test, &summary);
        self.queue(group[0], TaskKind::Plan);
    }

    fn new_test(&self, group: &[usize]) -> MigrationTest {
        let cases = || group.iter().map(|&index| &self.cases[index]);
        let job = &self.cases[group[0]].job;
        let earlier = (self.cases.iter().filter_map(|case| case.test.as_ref()))
            .filter(|test| test.migration.job.id == job.id)
            .max_by(|a, b| a.started_s.total_cmp(&b.started_s));
        MigrationTest {
            phase_s: self.now_s,
            started_s: self.now_s,
            cases: cases().map(|case| case.id).collect(),
            migration: Migration {
                job: job.clone(),
                hosts: cases().map(|case| case.host.clone()).collect(),
                plan: earlier.map(|test| test.migration.plan.clone()).unwrap_or_default(),
            },
            ..MigrationTest::default()
        }
    }

    fn begin(&mut self, group: &[usize], test: &MigrationTest, summary: &str) {
        for &index in group {
            let case = &mut self.cases[index];
            case.drop_task(TaskKind::Uncordon);
            case.problem.take_if(|problem| problem.task != TaskKind::LookUp);
            case.test = Some(test.clone());
            self.enter(index, State::Testing, summary);
        }
    }

    /// The cases that share this one's test. The first leads.
    pub(super) fn group(&self, index: usize) -> Vec<usize> {
        let ids = self.cases[index].test.iter().flat_map(|test| &test.cases);
        ids.filter_map(|&id| self.index(id)).collect()
    }

    pub(super) fn change_test(&mut self, group: &[usize], change: impl Fn(&mut MigrationTest)) {
        for &index in group {
            self.cases[index].test.iter_mut().for_each(&change);
        }
    }

    pub(super) fn enter_phase(&mut self, group: &[usize], phase: Phase) {
        let now_s = self.now_s;
        self.change_test(group, |test| (test.phase, test.phase_s) = (phase, now_s));
    }

    pub(super) fn note_all(&mut self, group: &[usize], text: &str) {
        group.iter().for_each(|&index| self.note(index, text));
    }

    /// Stops a test's steps. A job that may be half moved is put back as it was.
    fn finish_test(&mut self, index: usize) -> Vec<usize> {
        let group = self.group(index);
        let phase = self.cases[index].test.as_ref().filter(|it| !it.by_hand).map(|it| it.phase);
        if let Some((phase, &lead)) = phase.zip(group.first()) {
            if matches!(phase, Phase::Moving | Phase::Waiting) {
                self.queue(lead, TaskKind::Restore);
            }
            if phase >= Phase::Moving {
                self.queue(lead, TaskKind::Unpin);
            }
        }
        self.enter_phase(&group, Phase::Ended);
        for &index in &group {
            for kind in [TaskKind::Plan, TaskKind::Cordon, TaskKind::Migrate, TaskKind::Watch] {
                let case = &mut self.cases[index];
                case.drop_task(kind);
                case.problem.take_if(|problem| problem.task == kind);
            }
        }
        group
    }

    /// Ends a test unjudged, which leaves its cases where they were.
    pub(super) fn abandon_test(&mut self, index: usize, reason: &str) {
        let reason = reason.trim_end_matches('.');
        for index in self.finish_test(index) {
            self.enter(index, State::Suspected, format!("The test was called off: {reason}."));
            self.lift_cordon(index);
        }
    }

    pub(super) fn conclude(&mut self, index: usize, outcome: &Outcome) {
        let slack_s = 2.0 * self.policy.detect.interval_s;
        for index in self.finish_test(index) {
            let case = &mut self.cases[index];
            // The job went on stepping after the detector had let this host go.
            let faded = case.last_step_s > case.last_slow_s + slack_s;
            let (state, summary) = match outcome {
                (State::Confirmed, _) if faded => judgement::faded(),
                outcome => outcome.clone(),
            };
            case.test.iter_mut().for_each(|test| test.outcome = Some(state));
            self.enter(index, state, summary);
            if state != State::Confirmed {
                self.lift_cordon(index);
            }
        }
    }

    /// Finds jobs that came back without their suspects, though Laggard did not move them.
    pub(super) fn notice_moves_by_hand(&mut self, seen: &Observation) {
        for index in 0..self.cases.len() {
            let Some(moved) = self.moved_by_hand(&self.cases[index], seen) else { continue };
            let job = &self.cases[index].job;
            let left = |case: &Case| {
                case.job == *job && case.awaits_test() && !moved.hosts.contains(&case.host)
            };
            let group: Vec<_> = (0..self.cases.len()).filter(|&i| left(&self.cases[i])).collect();
            let test = MigrationTest { by_hand: true, ..self.new_test(&group) };
            let hosts = test.migration.hosts.join(", ");
            self.begin(
                &group,
                &test,
                &format!("Someone moved job {} off {hosts}.", test.migration.job.id),
            );
            self.start_measuring(&group, moved);
        }
    }

    fn moved_by_hand<'a>(&self, case: &Case, seen: &'a Observation) -> Option<&'a SeenJob> {
        let judged =
            |test: &MigrationTest| test.migration.job == case.job && test.moved_job.is_some();
        if !case.awaits_test() || case.test.as_ref().is_some_and(judged) {
            return None;
        }
        let roster = self.rosters.get(&case.job)?;
        let stopped = seen.job(&case.job).is_none();
        seen.jobs.iter().find(|job| {
            let result = &job.result;
            let restarted = result.key.id == case.job.id && result.key.attempt >= case.job.attempt;
            let resubmitted = stopped
                && result.first_data_s >= case.last_step_s
                && roster.pattern.is_some()
                && result.pattern == roster.pattern
                && 2 * job.hosts.intersection(&roster.hosts).count() >= roster.hosts.len();
            // Agents report one by one, so a job's first seconds do not show all of its hosts.
            let whole = self.now_s - result.first_data_s >= self.policy.detect.stale_after_s;
            (restarted || resubmitted)
                && whole
                && !job.hosts.contains(&case.host)
                && !job.hosts.is_subset(&roster.hosts)
        })
    }

    fn start_measuring(&mut self, group: &[usize], moved: &SeenJob) {
        let (key, lead) = (&moved.result.key, &mut self.cases[group[0]]);
        lead.drop_task(TaskKind::Watch);
        lead.problem.take_if(|problem| matches!(problem.task, TaskKind::Watch | TaskKind::Migrate));
        let before = lead.slow_steps;
        self.enter_phase(group, Phase::Measuring);
        self.change_test(group, |test| (test.moved_job, test.before) = (Some(key.clone()), before));
        self.note_all(group, &format!("Measuring attempt {} of job {}.", key.attempt, key.id));
    }

    pub(super) fn advance_tests(&mut self, seen: &Observation, pace: Pace) {
        for index in 0..self.cases.len() {
            let case = &self.cases[index];
            let leads = |test: &&MigrationTest| test.cases.first() == Some(&case.id);
            let Some(test) = case.test.as_ref().filter(leads) else { continue };
            let outcome = match test.phase {
                Phase::Waiting => self.await_restart(index, &test.clone(), seen, pace),
                Phase::Measuring => self.measure(index, test.clone(), seen, pace),
                _ => None,
            };
            if let Some(outcome) = outcome {
                self.conclude(index, &outcome);
            }
        }
    }

    fn await_restart(
        &mut self,
        index: usize,
        test: &MigrationTest,
        seen: &Observation,
        pace: Pace,
    ) -> Option<Outcome> {
        let old = &test.migration.job;
        let roster = self.rosters.get(old);
        let later = |job: &&SeenJob| {
            let key = &job.result.key;
            // Some schedulers count no attempts, and then only the hosts show the move.
            let swapped = roster.is_some_and(|roster| !job.hosts.is_subset(&roster.hosts))
                && test.migration.hosts.iter().all(|host| !job.hosts.contains(host));
            key.id == old.id && key.attempt > old.attempt || key == old && swapped
        };
        if let Some(moved) = seen.jobs.iter().rfind(later) {
            self.start_measuring(&self.group(index), moved);
            return None;
        }
        let wait_s = self.policy.config.spare_wait_s;
        (pace.warm && self.now_s - test.phase_s > wait_s).then(|| {
            judgement::inconclusive(&format!(
                "no spare host came: the job did not move in {wait_s} s"
            ))
        })
    }

    fn measure(
        &mut self,
        index: usize,
        mut test: MigrationTest,
        seen: &Observation,
        pace: Pace,
    ) -> Option<Outcome> {
        let Some(moved) = seen.job(test.moved_job.as_ref()?) else {
            let ended = "the job ended, or restarted again, before it could be measured";
            return pace.warm.then(|| judgement::inconclusive(ended));
        };
        let group = self.group(index);
        let roster = self.rosters.get(&test.migration.job).cloned().unwrap_or_default();
        // A job may take minutes to load before its first step, and its first steps are slow.
        let window_s = self.policy.detect.window_s;
        let first_s = if moved.result.key == test.migration.job {
            test.phase_s
        } else {
            moved.result.first_data_s
        };
        let stepping = moved.steps.iter().find(|step| step.time_s >= first_s);
        let stepping_s = stepping.map(|step| step.time_s.min(first_s + window_s));
        let from_s = stepping_s.unwrap_or(first_s + window_s) + self.policy.settle_s();
        test.replacements = moved.hosts.difference(&roster.hosts).take(64).cloned().collect();
        test.after = StepTime::since(&moved.steps, from_s);
        test.speedup = test.before.zip(test.after).map(|(b, a)| Speedup::between(b, a));
        self.change_test(&group, |stored| stored.clone_from(&test));

        let measure_s = self.policy.measure_s();
        let overdue = self.now_s - test.phase_s
            > window_s + self.policy.settle_s() + PATIENCE * measure_s
            || self.now_s - from_s > PATIENCE * measure_s;
        let trial = judgement::Trial {
            cases: group.iter().map(|&index| &self.cases[index]).collect(),
            test: &test,
            roster: &roster,
            moved,
            seen,
        };
        trial.spoiled().or_else(|| {
            (pace.warm && (overdue || self.now_s - from_s >= measure_s))
                .then(|| trial.judge())?
                .map_or_else(|doubt| overdue.then(|| judgement::inconclusive(&doubt)), Some)
        })
    }
}

impl Case {
    fn awaits_test(&self) -> bool {
        let filing = self.task(TaskKind::Send).is_some();
        matches!(self.state, State::Suspected | State::Inconclusive) && !filing
    }
}
