//! The course of a migration test. All of a job's suspects go through it together.

use super::judgement::{self, Judgement};
use super::{Ledger, Pace};
use crate::case::{Speedup, State, StepTime, TaskKind};
use crate::config::TestPolicy;
use crate::machine::{Input, Measurement, Starter, Test, TestPhase};
use crate::observation::{Observation, SeenJob};
use crate::outside::Migration;
use crate::record::Record;
use laggard_detect::result::Cause;

/// A test that is not clear after this many times `measure_s` is given up.
const PATIENCE: f64 = 3.0;
/// The most new hosts of a moved job that are listed.
const MAX_REPLACEMENTS: usize = 64;

impl Ledger {
    pub(super) fn is_slow_now(&self, case: &Record) -> bool {
        case.slowness.well_for_s == 0.0
            && self.now_s - case.slowness.last_slow_s <= self.policy.fresh_s()
    }

    /// The cases that a test of this one would move, or why there can be no test.
    pub(super) fn test_group(&self, index: usize) -> Result<Vec<usize>, String> {
        let (case, job) = (&self.cases[index], &self.cases[index].slowness.job);
        if case.stage().outgoing().is_some() {
            return Err("its report has been approved".into());
        }
        if !case.stage().awaits_test() {
            return Err(format!("the case is {}", case.state().name()));
        }
        if self.scheduler().is_none() {
            return Err(format!("no scheduler is configured for cluster {}", self.cluster));
        }
        if !self.is_slow_now(case) {
            return Err(format!("{} is not holding up a job now", case.host.name));
        }
        let mut group = Vec::new();
        for (index, other) in self.cases.iter().enumerate() {
            let is_busy =
                other.state() == State::Testing || other.machine.is_pending(TaskKind::Restore);
            if is_busy && other.stage().test().is_some_and(|test| test.migration.job.id == job.id) {
                return Err(format!("case {} is still testing the job", other.id));
            }
            if other.slowness.job == *job && other.stage().awaits_test() && self.is_slow_now(other)
            {
                self.stop(other).map_or(Ok(()), Err)?;
                group.push(index);
            }
        }
        let more = group.iter().filter(|&&index| !self.cases[index].takes_a_cordon()).count();
        self.cordon_cap(more).map_or(Ok(group), Err)
    }

    /// Why the policy does not test a case, although an operator could.
    pub(super) fn policy_refusal(&self, case: &Record) -> Option<String> {
        let (config, slowness) = (&self.policy.config, &case.slowness);
        // Where ranks are not known, slowness that follows one makes a suspect of each new host.
        // Testing them all would restart the job for ever.
        let tested = self.cases.iter().find(|other| {
            other.stage().test().is_some_and(|test| {
                test.migration.job.id == slowness.job.id
                    && self.now_s - test.started_s < config.expire_after_s
            })
        });
        if let Some(other) = tested {
            Some(format!("case {} has tested the job already", other.id))
        } else if slowness.suspect.cause == Cause::Input {
            Some("the rank waits for its input: look at its data and its loader first".into())
        } else if slowness.is_only_host {
            Some("the job has no other host".into())
        } else if case.machine.has_given_up(TaskKind::Verify) {
            Some("the scheduler has not agreed that the job runs there".into())
        } else if slowness.slow_steps.is_none() {
            Some("the job's step time is not known, so a test could prove nothing".into())
        } else if slowness.suspect.job_slowdown.is_none_or(|cost| cost < config.test_min_slowdown) {
            Some(format!("it costs the job under {:.0}%", 100.0 * config.test_min_slowdown))
        } else {
            self.breaker()
        }
    }

    /// The cases that the policy tests now on this one's account.
    pub(super) fn due_test(&self, index: usize) -> Option<Vec<usize>> {
        let case = &self.cases[index];
        let is_due = self.policy.config.test == TestPolicy::Auto
            && case.state() == State::Suspected
            && case.slowness.slow_for_s >= self.policy.test_after_s()
            && self.policy_refusal(case).is_none();
        is_due.then(|| self.test_group(index).ok())?
    }

    pub(super) fn start_due_tests(&mut self) {
        for index in 0..self.cases.len() {
            if let Some(group) = self.due_test(index) {
                self.start_test(&group, Starter::Policy, true);
            }
        }
    }

    /// A move of the cases' job off their hosts, with the plan of its last move.
    pub(super) fn migration(&self, group: &[usize]) -> Migration {
        let job = &self.cases[group[0]].slowness.job;
        let earlier = (self.cases.iter().filter_map(|case| case.stage().test()))
            .filter(|test| test.migration.job.id == job.id)
            .max_by(|a, b| a.started_s.total_cmp(&b.started_s));
        Migration {
            job: job.clone(),
            hosts: group.iter().map(|&index| self.cases[index].host.name.clone()).collect(),
            plan: earlier.map(|test| test.migration.plan.clone()).unwrap_or_default(),
        }
    }

    pub(super) fn start_test(&mut self, group: &[usize], started_by: Starter, if_safe: bool) {
        let migration = self.migration(group);
        let (job, hosts) = (&migration.job.id, migration.hosts.join(", "));
        let summary = match started_by {
            Starter::Hand => format!("Someone moved job {job} off {hosts}."),
            _ => format!("Testing whether job {job} is faster without {hosts}."),
        };
        let cases = group.iter().map(|&index| self.cases[index].id).collect();
        let test = Test {
            started_by,
            started_s: self.now_s,
            phase_s: self.now_s,
            cases,
            migration,
            if_safe,
        };
        for &index in group {
            let cordon = self.cases[index].machine.cordon();
            self.enter(index, Input::BeginTest(test.clone(), cordon), &summary);
        }
    }

    /// The cases that share the test that this one is in. The first leads.
    pub(super) fn group(&self, index: usize) -> Vec<usize> {
        let test = self.cases[index].stage().running_test();
        test.iter().flat_map(|(test, _)| &test.cases).filter_map(|&id| self.index(id)).collect()
    }

    pub(super) fn apply_to_all(&mut self, group: &[usize], input: &Input) {
        group.iter().for_each(|&index| self.apply(index, input.clone()));
    }

    pub(super) fn note_all(&mut self, group: &[usize], text: &str) {
        group.iter().for_each(|&index| self.note(index, text));
    }

    /// Ends a test unjudged, which leaves its cases where they were.
    pub(super) fn call_off_test(&mut self, index: usize, reason: &str) {
        let summary = format!("The test was called off: {}.", reason.trim_end_matches('.'));
        for index in self.group(index) {
            self.enter(index, Input::EndTest(None), &summary);
        }
    }

    /// Ends a test in the same way for all of its cases.
    pub(super) fn conclude(&mut self, index: usize, (outcome, summary): &Judgement) {
        for index in self.group(index) {
            self.enter(index, Input::EndTest(Some(*outcome)), summary);
        }
    }

    /// Finds jobs that came back without their suspects, though Laggard did not move them.
    pub(super) fn notice_moves_by_hand(&mut self, seen: &Observation) {
        for index in 0..self.cases.len() {
            let Some(moved) = self.moved_by_hand(&self.cases[index], seen) else { continue };
            let job = &self.cases[index].slowness.job;
            let left = |case: &Record| {
                case.slowness.job == *job
                    && case.stage().awaits_test()
                    && !moved.hosts.contains(&case.host.name)
            };
            let group: Vec<_> = (0..self.cases.len()).filter(|&i| left(&self.cases[i])).collect();
            self.start_test(&group, Starter::Hand, false);
            self.start_measuring(&group, moved);
        }
    }

    fn moved_by_hand<'a>(&self, case: &Record, seen: &'a Observation) -> Option<&'a SeenJob> {
        let (stage, old) = (case.stage(), &case.slowness.job);
        let judged = stage.test().is_some_and(|test| test.migration.job == *old)
            && stage.measurement().is_some();
        if !stage.awaits_test() || judged {
            return None;
        }
        let roster = self.rosters.get(old)?;
        let stopped = seen.job(old).is_none();
        seen.jobs.iter().find(|job| {
            let result = &job.result;
            let restarted = result.key.id == old.id && result.key.attempt >= old.attempt;
            let resubmitted = stopped
                && result.first_data_s >= case.slowness.last_step_s
                && roster.pattern.is_some()
                && result.pattern == roster.pattern
                && 2 * job.hosts.intersection(&roster.hosts).count() >= roster.hosts.len();
            // Agents report one by one, so a job's first seconds do not show all of its hosts.
            let whole = self.now_s - result.first_data_s >= self.policy.detect.stale_after_s;
            (restarted || resubmitted)
                && whole
                && !job.hosts.contains(&case.host.name)
                && !job.hosts.is_subset(&roster.hosts)
        })
    }

    fn start_measuring(&mut self, group: &[usize], moved: &SeenJob) {
        let (key, before) = (&moved.result.key, self.cases[group[0]].slowness.slow_steps);
        let measurement = Measurement { moved_job: key.clone(), before, ..Measurement::default() };
        self.apply_to_all(group, &Input::Measured(measurement));
        self.note_all(group, &format!("Measuring attempt {} of job {}.", key.attempt, key.id));
    }

    pub(super) fn advance_tests(&mut self, seen: &Observation, pace: Pace) {
        for index in 0..self.cases.len() {
            let Some((test, phase)) = self.cases[index].stage().running_test() else { continue };
            if !test.is_led_by(self.cases[index].id) {
                continue;
            }
            match (test.clone(), phase.clone()) {
                (test, TestPhase::Waiting) => self.await_restart(index, &test, seen, pace),
                (test, TestPhase::Measuring(so_far)) => {
                    self.measure(index, (&test, so_far), seen, pace)
                }
                _ => {}
            }
        }
    }

    fn await_restart(&mut self, index: usize, test: &Test, seen: &Observation, pace: Pace) {
        let old = &test.migration.job;
        let roster = self.rosters.get(old);
        let later = |job: &&SeenJob| {
            let key = &job.result.key;
            // Some schedulers count no attempts, and then only the hosts show the move.
            let swapped = roster.is_some_and(|roster| !job.hosts.is_subset(&roster.hosts))
                && test.migration.hosts.iter().all(|host| !job.hosts.contains(host));
            key.id == old.id && key.attempt > old.attempt || key == old && swapped
        };
        let wait_s = self.policy.config.spare_wait_s;
        if let Some(moved) = seen.jobs.iter().rfind(later) {
            self.start_measuring(&self.group(index), moved);
        } else if pace.warm && self.now_s - test.phase_s > wait_s {
            let reason = format!("no spare host came: the job did not move in {wait_s} s");
            self.conclude(index, &judgement::inconclusive(&reason));
        }
    }

    fn measure(
        &mut self,
        index: usize,
        (test, mut measurement): (&Test, Measurement),
        seen: &Observation,
        pace: Pace,
    ) {
        let Some(moved) = seen.job(&measurement.moved_job) else {
            let ended = "the job ended, or restarted again, before it could be measured";
            if pace.warm {
                self.conclude(index, &judgement::inconclusive(ended));
            }
            return;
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
        measurement.replacements =
            moved.hosts.difference(&roster.hosts).take(MAX_REPLACEMENTS).cloned().collect();
        measurement.after = StepTime::since(&moved.steps, from_s);
        measurement.speedup =
            measurement.before.zip(measurement.after).map(|(b, a)| Speedup::between(b, a));
        self.apply_to_all(&group, &Input::Measured(measurement.clone()));

        let measure_s = self.policy.measure_s();
        let overdue = self.now_s - test.phase_s
            > window_s + self.policy.settle_s() + PATIENCE * measure_s
            || self.now_s - from_s > PATIENCE * measure_s;
        let trial = judgement::Trial {
            cases: group.iter().map(|&index| &self.cases[index]).collect(),
            measurement: &measurement,
            roster: &roster,
            moved,
            seen,
            slack_s: 2.0 * self.policy.detect.interval_s,
        };
        if let Some(spoiled) = trial.spoiled() {
            return self.conclude(index, &spoiled);
        }
        if !pace.warm || !overdue && self.now_s - from_s < measure_s {
            return;
        }
        let judge = |case: &&Record| {
            trial
                .judge(case)
                .map_or_else(|doubt| overdue.then(|| judgement::inconclusive(&doubt)), Some)
        };
        let judgements: Option<Vec<_>> = trial.cases.iter().map(judge).collect();
        for (index, (outcome, summary)) in group.into_iter().zip(judgements.unwrap_or_default()) {
            self.enter(index, Input::EndTest(Some(outcome)), summary);
        }
    }
}
