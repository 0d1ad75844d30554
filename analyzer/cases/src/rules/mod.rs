//! The rules of cases. They read no clock, file or socket.
//!
//! A [`Ledger`] is one cluster's cases at one moment. The store loads one, a rule changes it, and
//! the store saves it, all in one transaction. What must be done outside is left in each case's
//! `tasks`, so a change of state and the action that it calls for are stored together.

mod advice;
mod filing;
mod guards;
mod judgement;
mod migration;
mod orders;
mod step_time;
mod suspects;
mod tasks;

pub(crate) use guards::{Controls, DAY_S};
pub(crate) use orders::Control;
pub(crate) use tasks::{Done, Work};

use crate::case::{Case, Event, State, Task, TaskKind};
use crate::config::{Config, Mode};
use crate::observation::{Observation, Watch};
use crate::outside::Provider;
use laggard_detect::result::JobKey;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// The name in the timeline for what no operator asked for.
pub(crate) const LAGGARD: &str = "laggard";
/// The most entries in each of a case's lists.
const MAX_LISTED: usize = 16;

/// What the rules are told of this analyzer.
#[derive(Clone)]
pub(crate) struct Policy {
    pub config: Config,
    pub detect: laggard_detect::Config,
    pub scheduler: Option<&'static str>,
    /// The rules only have it write requests.
    pub provider: Option<Arc<dyn Provider>>,
    pub new_request_id: fn() -> String,
}

impl Policy {
    fn test_after_s(&self) -> f64 {
        self.config.test_after_s.unwrap_or(self.detect.window_s)
    }

    fn settle_s(&self) -> f64 {
        self.config.settle_s.unwrap_or(self.detect.window_s / 10.0)
    }

    fn measure_s(&self) -> f64 {
        self.config.measure_s.unwrap_or(self.detect.window_s / 2.0)
    }

    fn close_after_s(&self) -> f64 {
        self.config.close_after_s.unwrap_or(self.detect.window_s)
    }

    /// For how long what the detector said still counts as the present.
    pub fn fresh_s(&self) -> f64 {
        self.detect.stale_after_s.max(3.0 * self.detect.interval_s)
    }

    /// Until when the rules need a case before them.
    pub fn needed_until_s(&self, case: &Case) -> f64 {
        if case.state.is_open() || case.cordoned || !case.tasks.is_empty() {
            f64::MAX
        } else if case.was_reported() {
            case.changed_s + self.config.retention_days * DAY_S
        } else {
            case.changed_s.max(case.last_slow_s) + self.config.expire_after_s
        }
    }
}

/// The hosts of a slow job, by which a move is told from other changes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Roster {
    pub hosts: BTreeSet<String>,
    pub pattern: Option<u32>,
}

/// How an observation stands to those before it.
#[derive(Clone, Copy)]
pub(crate) struct Pace {
    /// Seconds since the last one.
    pub elapsed_s: f64,
    /// Whether the analyzer has run for long enough that what it does not see is really absent.
    pub warm: bool,
}

/// One cluster's cases, and what all clusters share.
pub(crate) struct Ledger {
    pub policy: Arc<Policy>,
    pub now_s: f64,
    /// Who the timeline credits.
    pub by: String,
    pub cluster: String,
    /// In order of id.
    pub cases: Vec<Case>,
    /// Older cases, and other clusters', of hardware that has just turned suspect.
    pub past: Vec<Case>,
    pub rosters: BTreeMap<JobKey, Roster>,
    pub controls: Controls,
    pub cordoned_in_other_clusters: usize,
    /// The request ids of the reports that were sent in the last 24 hours.
    pub sent_today: BTreeSet<String>,
    /// New lines of timelines, by case.
    pub events: Vec<(i64, Event)>,
    /// New lines about automation, each with the host that it concerns, if any.
    pub notices: Vec<(Option<String>, String)>,
}

impl Ledger {
    pub fn new(policy: Arc<Policy>, cluster: &str, now_s: f64) -> Self {
        Ledger {
            policy,
            now_s,
            by: LAGGARD.into(),
            cluster: cluster.into(),
            cases: Vec::new(),
            past: Vec::new(),
            rosters: BTreeMap::new(),
            controls: Controls::default(),
            cordoned_in_other_clusters: 0,
            sent_today: BTreeSet::new(),
            events: Vec::new(),
            notices: Vec::new(),
        }
    }

    /// Takes an evaluation.
    pub fn observe(&mut self, seen: &Observation, pace: Pace) {
        self.expire();
        self.follow_hardware(seen);
        self.follow_suspects(seen, pace);
        self.check_breaker(seen);
        self.notice_moves_by_hand(seen);
        self.advance_tests(seen, pace);
        self.start_due_tests();
        self.settle();
        let needed: BTreeSet<_> =
            self.cases.iter().filter(|case| case.state.is_open()).map(|case| &case.job).collect();
        self.rosters.retain(|job, _| needed.contains(job));
    }

    /// Brings reports and advice into line with whatever has changed.
    fn settle(&mut self) {
        self.by = LAGGARD.into();
        for index in 0..self.cases.len() {
            self.prepare_report(index);
            self.cases[index].next_step = self.next_step(index);
        }
    }

    /// What the next observation must include.
    pub fn watch(&self, seen: &Observation) -> Watch {
        let mut watch = Watch::default();
        for case in self.cases.iter().filter(|case| case.state.is_open() || case.was_reported()) {
            watch.parts.extend(case.hardware.parts().cloned());
            if case.state.is_open() {
                watch.hosts.insert(case.host.clone());
                watch.job_ids.insert(case.job.id.clone());
                watch.job_ids.extend(case.moved_job().map(|job| job.id.clone()));
            }
            if matches!(case.state, State::Suspected | State::Inconclusive)
                && seen.job(&case.job).is_none()
            {
                watch
                    .patterns
                    .extend(self.rosters.get(&case.job).and_then(|roster| roster.pattern));
            }
        }
        watch
    }

    fn is_own_cluster(&self) -> bool {
        self.cluster == self.policy.config.cluster
    }

    fn scheduler(&self) -> Option<&'static str> {
        self.policy.scheduler.filter(|_| self.is_own_cluster())
    }

    fn provider(&self) -> Option<&Arc<dyn Provider>> {
        self.policy.provider.as_ref().filter(|_| self.is_own_cluster())
    }

    fn mode(&self) -> Mode {
        if self.is_own_cluster() { self.policy.config.mode } else { Mode::DryRun }
    }

    pub fn index(&self, id: i64) -> Option<usize> {
        self.cases.binary_search_by_key(&id, |case| case.id).ok()
    }

    /// Adds a line to a case's timeline.
    fn note(&mut self, index: usize, text: impl Into<String>) {
        let Case { id, state, .. } = self.cases[index];
        let event = Event { time_s: self.now_s, by: self.by.clone(), state, text: text.into() };
        self.events.push((id, event));
    }

    fn enter(&mut self, index: usize, state: State, summary: impl Into<String>) {
        let case = &mut self.cases[index];
        (case.state, case.changed_s, case.summary) = (state, self.now_s, summary.into());
        let summary = case.summary.clone();
        self.note(index, summary);
    }

    fn warn(&mut self, index: usize, warning: String) {
        if add_once(&mut self.cases[index].warnings, warning.clone()) {
            self.note(index, warning);
        }
    }

    /// Calls for a step outside, at once.
    fn queue(&mut self, index: usize, kind: TaskKind) {
        let case = &mut self.cases[index];
        if case.task(kind).is_none() {
            case.problem.take_if(|problem| problem.task == kind);
            case.tasks.push(Task { kind, failures: 0, due_s: self.now_s });
        }
    }

    /// Ends a case, and undoes what Laggard did for it.
    fn end(&mut self, index: usize, state: State, summary: impl Into<String>) {
        if self.cases[index].state == State::Testing {
            let reason = format!("case {} was {}", self.cases[index].id, state.name());
            self.abandon_test(index, &reason);
        }
        self.withdraw_report(index);
        for kind in [TaskKind::Verify, TaskKind::LookUp, TaskKind::Follow] {
            self.cases[index].drop_task(kind);
        }
        let undoes =
            |kind| matches!(kind, TaskKind::Restore | TaskKind::Unpin | TaskKind::Uncordon);
        self.cases[index].problem.take_if(|problem| !undoes(problem.task));
        self.enter(index, state, summary);
        self.lift_cordon(index);
    }

    fn lift_cordon(&mut self, index: usize) {
        if self.cases[index].cordoned {
            self.queue(index, TaskKind::Uncordon);
        }
    }
}

/// Adds to one of a case's lists, unless it is there or the list is full.
fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) -> bool {
    let adds = list.len() < MAX_LISTED && !list.contains(&item);
    list.extend(adds.then_some(item));
    adds
}

impl Case {
    fn task(&self, kind: TaskKind) -> Option<&Task> {
        self.tasks.iter().find(|task| task.kind == kind)
    }

    fn drop_task(&mut self, kind: TaskKind) {
        self.tasks.retain(|task| task.kind != kind);
    }

    fn has_given_up(&self, kind: TaskKind) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.given_up && problem.task == kind)
    }

    pub(crate) fn moved_job(&self) -> Option<&JobKey> {
        self.test.as_ref()?.moved_job.as_ref()
    }

    fn tested_job_id(&self) -> Option<&String> {
        Some(&self.test.as_ref()?.migration.job.id)
    }

    /// Whether the provider has a report of this hardware, or may have.
    fn was_reported(&self) -> bool {
        matches!(self.state, State::Reported | State::Repaired)
            || self.report.as_ref().is_some_and(|report| report.in_doubt)
    }

    /// Whether it counts towards the cap on cordons: a test does from its start.
    pub(crate) fn takes_a_cordon(&self) -> bool {
        let about_to =
            |test: &crate::case::MigrationTest| test.phase <= crate::case::Phase::Cordoning;
        self.cordoned || self.test.as_ref().is_some_and(about_to)
    }
}
