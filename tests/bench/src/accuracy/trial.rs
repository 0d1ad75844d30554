//! Plays one simulated job past every detector, with each kind of data.

use super::rivals::{Peaks, Watch};
use super::score::LEAST_COST;
use super::scraper::Scraper;
use laggard_detect::result::{Cause, JobResult, Verdict};
use laggard_detect::{Config, Engine};
use laggard_simulator::{Fault, FaultKind, Job, Spec, true_slowdown};
use laggard_telemetry::report::Batch;
use std::collections::{BTreeMap, BTreeSet};

/// How often agents report.
pub const REPORT_S: f64 = 5.0;
/// How often the detectors look.
pub const INTERVAL_S: f64 = 2.0 * REPORT_S;
/// With an agent and timings, with an agent alone, and with no agent: from dcgm-exporter's default
/// fields, and with those turned on that the manual asks for.
pub const MODES: [&str; 4] = ["timings", "counters", "dcgm", "dcgm_more_fields"];
/// So many of them have agents, whose reports the published rules read.
pub const AGENT_MODES: usize = 2;
pub type EachMode<T> = [T; MODES.len()];
const FIRST_MINUTE_S: f64 = 60.0;

#[derive(Clone, Copy)]
pub struct Plan {
    pub run_s: f64,
    /// Which of the [`MODES`] are judged.
    pub modes: EachMode<bool>,
    pub rivals: bool,
    pub narrate: bool,
}

impl Plan {
    pub fn laggard_alone(run_s: f64) -> Plan {
        Plan {
            run_s,
            modes: std::array::from_fn(|mode| mode < AGENT_MODES),
            rivals: false,
            narrate: false,
        }
    }
}

/// A host with a fault.
pub struct Faulty {
    pub host: usize,
    pub onset_s: f64,
    /// What it costs the job from its onset to the end of the run.
    pub slowdown: f64,
    /// Whether it is right to name it: it costs enough then, or in its first minute, before
    /// something worse may hide it.
    pub costs: bool,
    /// Whether its fault is a storm of errors or congestion that was there from the start.
    pub is_standing_storm: bool,
}

/// A count of errors or congestion does not say what they cost, and with no healthy time to compare
/// with, nothing else may. Such a fault should be a finding.
pub fn is_standing_storm(fault: &Fault) -> bool {
    use FaultKind::{Congestion, LinkErrors, NvlinkErrors};
    fault.onset_s == 0.0 && matches!(fault.kind, LinkErrors | Congestion | NvlinkErrors)
}

/// The time that hosts spend in a job that runs for `run_s`.
pub fn host_days(spec: &Spec, run_s: f64) -> f64 {
    let (restart_s, left) = spec.elastic_restart().unwrap_or((run_s, 0));
    let whole_s = restart_s.min(run_s);
    (spec.hosts.len() as f64 * whole_s + left as f64 * (run_s - whole_s)) / super::DAY_S
}

/// A host that Laggard named.
pub struct Named {
    pub first_s: f64,
    /// The rest is as it was last seen.
    pub last_s: f64,
    pub slowdown: Option<f64>,
    pub cause: Cause,
    pub evidence: Vec<String>,
    /// What the host had truly cost the job by then.
    pub true_slowdown: f64,
}

/// What the detectors made of one kind of data.
#[derive(Default)]
pub struct Outcome {
    /// False in a mode that the plan leaves out.
    pub is_judged: bool,
    pub named: BTreeMap<usize, Named>,
    /// The hosts that had a finding at any moment.
    pub findings: BTreeSet<usize>,
    /// How many evaluations gave each verdict.
    pub verdicts: BTreeMap<Verdict, usize>,
    pub step_s: Option<f64>,
    pub rivals: Vec<Peaks>,
}

pub struct Trial {
    pub spec: Spec,
    pub run_s: f64,
    pub faulty: Vec<Faulty>,
    /// In the order of [`MODES`].
    pub outcomes: EachMode<Outcome>,
}

struct Detectors {
    engine: Engine,
    rivals: Option<Watch>,
    outcome: Outcome,
    told: (Verdict, usize, usize),
}

impl Detectors {
    fn take(&mut self, host: usize, batch: &Batch, now_s: f64) {
        self.engine.ingest(batch, now_s).expect("a job is within the default limits");
        self.rivals.iter_mut().for_each(|watch| watch.take(host, &batch.reports[0], now_s));
    }

    fn evaluate(&mut self, spec: &Spec, now_s: f64) -> Option<JobResult> {
        self.rivals.iter_mut().for_each(|watch| watch.evaluate(now_s));
        let job = self.engine.evaluate(now_s).jobs.pop()?;
        self.outcome.step_s = job.step_time_s;
        *self.outcome.verdicts.entry(job.verdict).or_default() += 1;
        let number = |name: &String| spec.hosts.iter().position(|host| host == name);
        self.outcome.findings.extend(job.findings.iter().filter_map(|found| number(&found.host)));
        for suspect in &job.suspects {
            let host = number(&suspect.host)?;
            let named = Named {
                first_s: self.outcome.named.get(&host).map_or(now_s, |named| named.first_s),
                last_s: now_s,
                slowdown: suspect.job_slowdown,
                cause: suspect.cause,
                evidence: suspect.evidence.clone(),
                true_slowdown: 0.0,
            };
            self.outcome.named.insert(host, named);
        }
        Some(job)
    }

    fn narrate(&mut self, mode: &str, job: &JobResult, now_s: f64) {
        let state = (job.verdict, job.suspects.len(), job.findings.len());
        if std::mem::replace(&mut self.told, state) != state {
            println!("{now_s:4} s {mode:8} {}: {}", job.verdict.name(), job.summary);
            job.suspects
                .iter()
                .take(4)
                .for_each(|s| println!("{:18}{}: {:?}", "", s.host, s.evidence));
            job.findings.iter().take(4).for_each(|f| println!("{:18}{}: {}", "", f.host, f.text));
        }
    }
}

impl Trial {
    pub fn run(spec: Spec, plan: Plan) -> Trial {
        let faulty = spec.faults.iter().map(|fault| {
            let Fault { host, onset_s, .. } = *fault;
            let until = |end_s| true_slowdown(&spec, host, onset_s, end_s);
            let slowdown = until(plan.run_s);
            let costs = slowdown >= LEAST_COST || until(onset_s + FIRST_MINUTE_S) >= LEAST_COST;
            Faulty { host, onset_s, slowdown, costs, is_standing_storm: is_standing_storm(fault) }
        });
        let faulty: Vec<Faulty> = faulty.collect();
        let onsets: Vec<_> = faulty.iter().map(|faulty| (faulty.host, faulty.onset_s)).collect();
        let roles: Vec<usize> = (0..spec.ranks()).map(|rank| spec.role(rank)).collect();
        let mut modes: EachMode<_> = std::array::from_fn(|mode| Detectors {
            engine: Engine::new(Config::default()),
            rivals: (plan.rivals && plan.modes[mode] && mode < AGENT_MODES)
                .then(|| Watch::new(spec.hosts.len(), &onsets, roles.clone())),
            outcome: Outcome { is_judged: plan.modes[mode], ..Outcome::default() },
            told: Default::default(),
        });

        let mut job = Job::new(Spec { timings: spec.timings && plan.modes[0], ..spec.clone() });
        let scraped = (AGENT_MODES..MODES.len()).filter(|&mode| plan.modes[mode]);
        let mut scrapers: Vec<_> =
            scraped.map(|mode| (mode, Scraper::new(&mut job, mode > AGENT_MODES))).collect();
        for tick in 1..=(plan.run_s / INTERVAL_S) as u32 {
            let now_s = f64::from(tick) * INTERVAL_S;
            job.advance_through(&[now_s - REPORT_S, now_s], |host, sent_s, mut batch| {
                if plan.modes[0] {
                    modes[0].take(host, &batch, sent_s);
                }
                if plan.modes[1] {
                    batch.reports[0].jobs.iter_mut().for_each(|share| share.ranks.clear());
                    modes[1].take(host, &batch, sent_s);
                }
            });
            for (mode, scraper) in &mut scrapers {
                for batch in scraper.poll(&mut job, now_s) {
                    modes[*mode].engine.ingest(&batch, now_s).expect("a job is within the limits");
                }
            }
            for (mode, detectors) in MODES.iter().zip(&mut modes) {
                if let Some(job) = detectors.evaluate(&spec, now_s).filter(|_| plan.narrate) {
                    detectors.narrate(mode, &job, now_s);
                }
            }
        }

        let outcomes = modes.map(|Detectors { mut outcome, rivals, .. }| {
            for faulty in &faulty {
                if let Some(named) = outcome.named.get_mut(&faulty.host) {
                    named.true_slowdown = match named.last_s {
                        last_s if last_s == plan.run_s => faulty.slowdown,
                        last_s => true_slowdown(&spec, faulty.host, faulty.onset_s, last_s),
                    };
                }
            }
            Outcome { rivals: rivals.map(Watch::finish).unwrap_or_default(), ..outcome }
        });
        Trial { spec, run_s: plan.run_s, faulty, outcomes }
    }

    pub fn host_days(&self) -> f64 {
        host_days(&self.spec, self.run_s)
    }
}
