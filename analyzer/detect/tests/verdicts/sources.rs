//! Agents that cannot time their ranks, or that share a name.

use crate::{job, judge, slow_gpu, without_counters};
use laggard_detect::result::{Signal, Verdict};
use laggard_detect::shared_name;
use laggard_simulator::{Fault, FaultKind, Job, Spec};
use laggard_telemetry::report::{Batch, Rank, Untimed};
use std::collections::BTreeSet;

fn untime(batch: &mut Batch) {
    let shares = batch.reports.iter_mut().flat_map(|report| &mut report.jobs);
    for rank in shares.flat_map(|share| &mut share.ranks) {
        let untimed = Untimed::StaleTimes.into();
        *rank = Rank { number: rank.number, gpu: rank.gpu, untimed, ..Rank::default() };
    }
}

#[test]
fn a_job_with_untimed_ranks_is_judged_by_its_counters_says_so_and_returns_to_timings() {
    for untimed_hosts in [1, 8] {
        let mut job = Job::new(job(8, &[Fault::new(3, FaultKind::Thermal, 0.27, 150.0)]));
        let run = judge(700, |now_s| {
            let mut batches = job.advance(now_s);
            let count = if (100.0..500.0).contains(&now_s) { untimed_hosts } else { 0 };
            batches.iter_mut().take(count).for_each(untime);
            batches
        });
        run.keeps(Verdict::Straggler, 300.0, 700.0);
        assert_eq!(run.accused(), ["node-3"]);
        for (time_s, job) in &run.results {
            let says_so = job.warnings.iter().any(|it| it.contains("counters alone"));
            assert_eq!(says_so, (100.0..500.0).contains(time_s), "{time_s}: {job:#?}");
            assert_eq!(says_so, !job.signals.contains(&Signal::Timings));
        }
    }
}

#[test]
fn with_nothing_but_untimed_ranks_a_job_is_neither_healthy_nor_hung() {
    let mut job = Job::new(job(4, &[slow_gpu(1, 0.27, 150.0)]));
    let run = judge(900, |now_s| {
        let mut batches: Vec<_> = job.advance(now_s).into_iter().map(without_counters).collect();
        batches.iter_mut().filter(|_| now_s >= 100.0).for_each(untime);
        batches
    });
    run.keeps(Verdict::Unknown, 100.0, 900.0);
}

/// Two jobs, whose slow hosts both call themselves `gpu`.
fn namesakes(heard: impl Fn(&str, f64) -> bool, for_s: u32) -> crate::Run {
    let mut jobs = ["a", "b"].map(|id| {
        Job::new(Spec {
            gpus_per_host: 2,
            faults: vec![slow_gpu(1, 0.3, 20.0)],
            ..Spec::new(id, id, 5)
        })
    });
    judge(for_s, |now_s| {
        let mut batches: Vec<_> = jobs.iter_mut().flat_map(|job| job.advance(now_s)).collect();
        batches.retain(|batch| heard(&batch.host.name[..1], now_s));
        let slow = batches.iter_mut().filter(|batch| batch.host.name.ends_with("-1"));
        slow.for_each(|batch| batch.host.name = "gpu".into());
        batches
    })
}

#[test]
fn two_machines_of_one_name_are_kept_apart_and_warned_of() {
    let run = namesakes(|_, _| true, 200);
    let accused = run.accused();
    assert_eq!(Vec::from_iter(accused.iter().map(|host| shared_name(host))), [Some("gpu"); 2]);
    let hosts = accused.iter().map(|name| run.engine.host("default", name).unwrap());
    assert_eq!(BTreeSet::from_iter(hosts.flat_map(|host| &host.gpu_uuids)).len(), 4);
    assert!(run.engine.host("default", "gpu").is_none());
    for (_, job) in run.results.iter().rev().take(2) {
        let host = run.engine.host("default", &job.suspects[0].host).unwrap();
        assert_eq!((&host.jobs[..], job.host_count), (&[job.key.clone()][..], 5));
        assert!(job.warnings.iter().any(|it| it.contains("same host name")), "{job:#?}");
    }
}

#[test]
fn a_machine_that_replaces_another_keeps_the_name_and_so_does_the_last_of_two() {
    let replaced = namesakes(|job, now_s| (job == "a") == (now_s < 100.0), 300);
    assert_eq!(replaced.accused(), ["gpu"]);
    let outlasted = namesakes(|job, now_s| job == "b" || now_s < 100.0, 900);
    let last = outlasted.last();
    let suspects = Vec::from_iter(last.suspects.iter().map(|suspect| &*suspect.host));
    assert_eq!((suspects, last.host_count), (vec!["gpu"], 5), "{last:#?}");
}
