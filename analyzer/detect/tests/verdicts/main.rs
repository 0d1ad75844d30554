//! The detector's verdicts on whole jobs, on an injected clock.

mod charts;
mod costs;
mod counters;
mod delivery;
mod demo;
mod hangs;
mod harmless;
mod honesty;
mod hook;
mod links;
mod overlap;
mod restarts;
mod sources;
mod standings;
mod steps;
mod timings;

use laggard_detect::result::{JobResult, Verdict};
use laggard_detect::{Config, Engine};
use laggard_simulator::{Fault, FaultKind, Job, Spec};
use laggard_telemetry::report::{Batch, Report};

/// Each evaluation of a job, with its time.
struct Run {
    results: Vec<(f64, JobResult)>,
    engine: Engine,
}

/// A data-parallel job on hosts `node-0` and up, of two GPUs each.
fn job(hosts: usize, faults: &[Fault]) -> Spec {
    Spec { gpus_per_host: 2, faults: faults.into(), ..Spec::new("4711", "node", hosts) }
}

/// Judges every 10 s what `batches` gives every 5 s.
fn judge(for_s: u32, batches: impl FnMut(f64) -> Vec<Batch>) -> Run {
    judge_with(Config::default(), for_s, batches)
}

fn judge_with(config: Config, for_s: u32, mut batches: impl FnMut(f64) -> Vec<Batch>) -> Run {
    let (mut engine, mut results) = (Engine::new(config), Vec::new());
    for now_s in (5..=for_s).step_by(5).map(f64::from) {
        batches(now_s).iter().for_each(|batch| engine.ingest(batch, now_s).unwrap());
        if now_s % 10.0 == 0.0 {
            results.extend(engine.evaluate(now_s).jobs.into_iter().map(|job| (now_s, job)));
        }
    }
    Run { results, engine }
}

/// A GPU that computes `size` longer from `onset_s`, with no symptom.
fn slow_gpu(host: usize, size: f64, onset_s: f64) -> Fault {
    Fault { gpu: Some(1), ..Fault::new(host, FaultKind::PlainSlow, size, onset_s) }
}

/// Plays a job whose agents send nothing but timings.
fn timings_only(spec: Spec, for_s: u32) -> Run {
    let mut job = Job::new(spec);
    judge(for_s, |now_s| job.advance(now_s).into_iter().map(without_counters).collect())
}

fn without_counters(mut batch: Batch) -> Batch {
    for report in &mut batch.reports {
        let jobs = std::mem::take(&mut report.jobs);
        *report =
            Report { start_s: report.start_s, end_s: report.end_s, jobs, ..Report::default() };
    }
    batch
}

fn play(spec: Spec, for_s: u32) -> Run {
    let mut job = Job::new(spec);
    judge(for_s, |now_s| job.advance(now_s))
}

impl Run {
    fn last(&self) -> &JobResult {
        &self.results.last().unwrap().1
    }

    /// Every host that was ever a suspect.
    fn accused(&self) -> Vec<&str> {
        let suspects = self.results.iter().flat_map(|(_, job)| &job.suspects);
        let mut hosts: Vec<&str> = suspects.map(|suspect| suspect.host.as_str()).collect();
        hosts.sort_unstable();
        hosts.dedup();
        hosts
    }

    #[track_caller]
    fn keeps(&self, verdict: Verdict, from_s: f64, to_s: f64) {
        let during = || self.results.iter().filter(|(time_s, _)| (from_s..=to_s).contains(time_s));
        assert!(during().count() > 0);
        during()
            .for_each(|(time_s, job)| assert_eq!(job.verdict, verdict, "at {time_s} s: {job:#?}"));
    }
}
