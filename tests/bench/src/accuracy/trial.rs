//! Plays one simulated job past every detector, with timings and without.

use super::rivals::{Peaks, Watch};
use super::score::LEAST_COST;
use laggard_detect::result::{Cause, JobResult, Verdict};
use laggard_detect::{Config, Engine};
use laggard_simulator::{Fault, Job, Spec, true_slowdown};
use laggard_telemetry::report::Batch;
use std::collections::BTreeMap;

/// How often agents report.
pub const REPORT_S: f64 = 5.0;
/// How often the detectors look.
pub const INTERVAL_S: f64 = 2.0 * REPORT_S;
pub const MODES: [&str; 2] = ["timings", "counters"];

#[derive(Clone, Copy)]
pub struct Plan {
    pub run_s: f64,
    pub rivals: bool,
    pub narrate: bool,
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
    pub named: BTreeMap<usize, Named>,
    pub step_s: Option<f64>,
    pub rivals: Vec<Peaks>,
}

pub struct Trial {
    pub spec: Spec,
    pub run_s: f64,
    pub faulty: Vec<Faulty>,
    /// In the order of [`MODES`].
    pub outcomes: [Outcome; 2],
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
        for suspect in &job.suspects {
            let host = spec.hosts.iter().position(|host| *host == suspect.host)?;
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
        let faulty = spec.faults.iter().map(|&Fault { host, onset_s, .. }| {
            let until = |end_s| true_slowdown(&spec, host, onset_s, end_s);
            let slowdown = until(plan.run_s);
            let costs = slowdown >= LEAST_COST || until(onset_s + 60.0) >= LEAST_COST;
            Faulty { host, onset_s, slowdown, costs }
        });
        let faulty: Vec<Faulty> = faulty.collect();
        let onsets: Vec<_> = faulty.iter().map(|faulty| (faulty.host, faulty.onset_s)).collect();
        let roles: Vec<usize> = (0..spec.ranks()).map(|rank| spec.role(rank)).collect();
        let mut modes = MODES.map(|_| Detectors {
            engine: Engine::new(Config::default()),
            rivals: plan.rivals.then(|| Watch::new(spec.hosts.len(), &onsets, roles.clone())),
            outcome: Outcome::default(),
            told: Default::default(),
        });

        let mut job = Job::new(spec.clone());
        for tick in 1..=(plan.run_s / INTERVAL_S) as u32 {
            let now_s = f64::from(tick) * INTERVAL_S;
            job.advance_through(&[now_s - REPORT_S, now_s], |host, sent_s, mut batch| {
                modes[0].take(host, &batch, sent_s);
                batch.reports[0].jobs.iter_mut().for_each(|share| share.ranks.clear());
                modes[1].take(host, &batch, sent_s);
            });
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
        self.spec.hosts.len() as f64 * self.run_s / super::DAY_S
    }
}
