//! The rules of cases. They read no clock, file or socket.
//!
//! A [`Ledger`] is one cluster's cases at one moment. The store loads one, a rule changes it, and
//! the store saves it, all in one transaction. A rule decides which input a case's machine gets.
//! The steps outside follow from its stage, so a change and its action are stored together.

mod advice;
mod controls;
mod effects;
mod filing;
mod guards;
mod hardware;
mod judgement;
mod migration;
mod orders;
mod probing;
mod roster;
mod step_time;
mod suspects;
mod tasks;

pub(crate) use controls::Controls;
pub(crate) use guards::DAY_S;
pub(crate) use probing::ProbeNews;
pub(crate) use roster::Roster;
pub(crate) use tasks::{Done, Work};

use crate::case::{Event, State};
use crate::config::{Config, Mode};
use crate::machine::Input;
use crate::observation::{Observation, Watch};
use crate::outside::Provider;
use crate::record::Record;
use laggard_detect::result::JobKey;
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

    /// What runs a probe on each host. If none is configured, the reader must fill in the capitals.
    pub fn probe_command(&self, run: &str, cluster: &str) -> Vec<String> {
        let start = match &self.config.probe_command[..] {
            [] => ["laggard", "probe", "--analyzer", "URL", "--token-file", "AGENT_TOKEN_FILE"]
                .map(String::from)
                .into(),
            words => words.to_vec(),
        };
        [start, ["--run", run, "--cluster", cluster].map(String::from).into()].concat()
    }

    /// For how long what the detector said still counts as the present.
    pub fn fresh_s(&self) -> f64 {
        self.detect.stale_after_s.max(3.0 * self.detect.interval_s)
    }

    /// Until when the rules need a case before them.
    pub fn needed_until_s(&self, case: &Record) -> f64 {
        if case.state().is_open() || !case.machine.owed().is_empty() {
            f64::MAX
        } else if case.stage().was_reported() {
            case.changed_s + self.config.retention_days * DAY_S
        } else {
            case.changed_s.max(case.slowness.last_slow_s) + self.config.expire_after_s
        }
    }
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
#[derive(Clone)]
pub(crate) struct Ledger {
    pub policy: Arc<Policy>,
    pub now_s: f64,
    /// Who the timeline credits.
    pub by: String,
    pub cluster: String,
    /// In order of id.
    pub cases: Vec<Record>,
    /// Older cases, and other clusters', of hardware that has just turned suspect.
    pub past: Vec<Record>,
    pub rosters: BTreeMap<JobKey, Roster>,
    pub controls: Controls,
    pub cordoned_in_other_clusters: usize,
    /// The cluster and the host of each report that is cleared for sending there.
    pub approved_in_other_clusters: Vec<(String, String)>,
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
            approved_in_other_clusters: Vec::new(),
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
        self.advance_probes(seen, pace);
        self.settle();
        let open = self.cases.iter().filter(|case| case.state().is_open());
        let needed: BTreeSet<_> = open.map(|case| &case.slowness.job).collect();
        self.rosters.retain(|job, _| needed.contains(job));
    }

    /// Brings reports and advice into line with whatever has changed.
    fn settle(&mut self) {
        self.by = LAGGARD.into();
        for index in 0..self.cases.len() {
            self.follow_provider(index);
            self.catch_up_with_probe(index);
            self.prepare_report(index);
            self.advise(index);
        }
    }

    /// Does what time and the configuration call for, before anything is decided.
    fn catch_up(&mut self) {
        self.expire();
        self.settle();
    }

    /// What the next observation must include.
    pub fn watch(&self, seen: &Observation) -> Watch {
        let mut watch = Watch::default();
        for case in &self.cases {
            let (stage, job) = (case.stage(), &case.slowness.job);
            if case.state().is_open() || stage.was_reported() {
                watch.parts.extend(case.host.hardware.parts().cloned());
            }
            if case.state().is_open() {
                watch.hosts.insert(case.host.name.clone());
                watch.job_ids.insert(job.id.clone());
                watch.job_ids.extend(stage.measurement().map(|it| it.moved_job.id.clone()));
            }
            if stage.awaits_test() && seen.job(job).is_none() {
                watch.patterns.extend(self.rosters.get(job).and_then(|roster| roster.pattern));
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
        let case = &mut self.cases[index];
        case.version += 1;
        let (by, state) = (self.by.clone(), case.state());
        self.events.push((case.id, Event { time_s: self.now_s, by, state, text: text.into() }));
    }

    /// Gives a case's machine an input that the rules have found possible.
    fn apply(&mut self, index: usize, input: Input) {
        let case = &mut self.cases[index];
        let before = case.state();
        if !case.machine.apply(case.id, input.clone(), self.now_s) {
            debug_assert!(false, "{input:?} cannot happen in {:?}", case.stage());
            tracing::error!(case = case.id, ?input, "a rule asked for a change that cannot be");
        }
        if case.state() != before {
            case.changed_s = self.now_s;
        }
    }

    /// The same, with the sentence that then says why the case is in its state.
    fn enter(&mut self, index: usize, input: Input, summary: impl Into<String>) {
        self.apply(index, input);
        self.cases[index].words.summary = summary.into();
        self.note(index, self.cases[index].words.summary.clone());
    }

    fn warn(&mut self, index: usize, warning: String) {
        if add_once(&mut self.cases[index].words.warnings, warning.clone()) {
            self.note(index, warning);
        }
    }

    /// Closes or dismisses a case, and first calls off a test that it is in.
    fn end(&mut self, index: usize, ending: Input, summary: impl Into<String>) {
        if self.cases[index].state() == State::Testing {
            let how = if matches!(ending, Input::Dismiss) { "dismissed" } else { "closed" };
            self.call_off_test(index, &format!("case {} was {how}", self.cases[index].id));
        }
        self.enter(index, ending, summary);
    }
}

/// Adds to one of a case's lists, unless it is there or the list is full.
fn add_once<T: PartialEq>(list: &mut Vec<T>, item: T) -> bool {
    let adds = list.len() < MAX_LISTED && !list.contains(&item);
    list.extend(adds.then_some(item));
    adds
}
