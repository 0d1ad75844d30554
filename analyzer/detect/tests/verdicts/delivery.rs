//! What happens to reports on their way changes no answer.

use crate::{job, judge, play};
use laggard_detect::result::Verdict;
use laggard_detect::{Config, Engine, Refusal};
use laggard_simulator::{Fault, FaultKind, Job, Shape, Spec};
use laggard_telemetry::report::Batch;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::BTreeMap;

fn straggling() -> Spec {
    job(5, &[Fault::new(3, FaultKind::Thermal, 0.2, 50.0)])
}

/// Every batch of 120 s, as if sent again at the end.
fn backlog() -> Vec<Batch> {
    let mut job = Job::new(straggling());
    let resent = |now_s: f64| {
        let later = move |batch: Batch| Batch { sent_s: batch.sent_s + 120.0 - now_s, ..batch };
        job.advance(now_s).into_iter().map(later)
    };
    (1..=24).map(|tick| f64::from(tick) * 5.0).flat_map(resent).collect()
}

fn suspects<'a>(batches: impl Iterator<Item = &'a Batch>) -> Vec<(String, Option<f64>)> {
    let mut engine = Engine::new(Config::default());
    batches.for_each(|batch| engine.ingest(batch, 120.0).unwrap());
    let suspects = engine.evaluate(120.0).jobs.into_iter().flat_map(|job| job.suspects);
    suspects.map(|suspect| (suspect.host, suspect.job_slowdown)).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn repeated_and_reordered_reports_change_nothing(order in Just((0..180).collect::<Vec<usize>>()).prop_shuffle()) {
        let batches = backlog();
        let in_order = suspects(batches.iter());
        prop_assert_eq!(&in_order[0].0, "node-3");
        prop_assert_eq!(suspects(order.iter().map(|at| &batches[at % batches.len()])), in_order);
    }

    #[test]
    fn a_healthy_job_of_any_shape_has_no_suspect(seed: u64, timings: bool) {
        let drawn = laggard_simulator::draw(laggard_simulator::Draw { seed, most_hosts: 8, fault_sizes: None });
        let run = play(Spec { timings, ..drawn }, 300);
        prop_assert!(run.accused().is_empty());
    }
}

#[test]
fn a_clock_that_is_an_hour_off_changes_nothing() {
    let (mut on_time, mut ahead) =
        (Job::new(straggling()), Job::new(Spec { start_s: 3600.0, ..straggling() }));
    let run = judge(120, |now_s| {
        let mut batches = on_time.advance(now_s);
        batches[1] = ahead.advance(now_s + 3600.0).swap_remove(1);
        batches
    });
    assert_eq!(run.last().suspects, play(straggling(), 120).last().suspects);
    assert_eq!(run.accused(), ["node-3"]);
}

#[test]
fn a_silent_host_is_listed_and_its_peers_are_not_blamed() {
    let mut job = Job::new(straggling());
    let heard = |now_s: f64, batch: &Batch| now_s < 40.0 || batch.host.name != "node-3";
    let run =
        judge(200, |now_s| job.advance(now_s).into_iter().filter(|b| heard(now_s, b)).collect());
    assert!(run.accused().is_empty());
    assert_eq!(run.last().hosts_without_data, ["node-3"]);
    assert_ne!(run.last().verdict, Verdict::Healthy);
}

#[test]
fn evidence_reproduces_the_verdict() {
    for (timings, shape) in
        [(true, Shape::Data), (true, Shape::Tensor { width: 2 }), (false, Shape::Data)]
    {
        let run = play(Spec { timings, shape, ..straggling() }, 750);
        let evidence = run.engine.evidence(&run.last().key).unwrap();
        let again = evidence.memory.verdict(evidence.batches()).unwrap();
        let (now, then) = (&again.suspects[0], &run.last().suspects[0]);
        assert_eq!(
            (again.verdict, &now.host, now.cause),
            (Verdict::Straggler, &then.host, then.cause)
        );
        assert!((now.job_slowdown.unwrap() - then.job_slowdown.unwrap()).abs() < 0.005);
    }
}

#[test]
fn past_its_limits_the_engine_refuses_and_goes_on() {
    let limits = [
        (Config { max_hosts: 3, ..Config::default() }, Refusal::TooManyHosts),
        (Config { max_ranks: 6, ..Config::default() }, Refusal::TooManyRanks),
    ];
    for (config, refusal) in limits {
        let mut engine = Engine::new(config);
        let refusals: Vec<_> =
            backlog().iter().filter_map(|b| engine.ingest(b, 120.0).err()).collect();
        assert!(refusals.contains(&refusal));
        assert!(engine.evaluate(120.0).jobs[0].step_time_s.is_some());
    }
}

#[test]
fn the_names_of_refused_jobs_are_not_kept() {
    let mut engine = Engine::new(Config { max_jobs: 1, ..Config::default() });
    let mut batch = Job::new(job(2, &[])).advance(5.0).remove(0);
    let share = batch.reports[0].jobs[0].clone();
    batch.reports[0].jobs.push(laggard_telemetry::report::Job { id: "more".into(), ..share });
    assert_eq!(engine.ingest(&batch, 5.0), Err(Refusal::TooManyJobs));
    let kept = &engine.host("default", "node-0").unwrap().jobs;
    assert_eq!(kept.iter().map(|key| &key.id).collect::<Vec<_>>(), ["4711"]);
}

#[test]
fn a_resent_window_is_kept_whole_only_in_the_groups_that_hold_peers() {
    let spec = Spec { shape: Shape::Tensor { width: 2 }, step_s: 0.5, ..straggling() };
    let mut job = Job::new(spec);
    let mut batches: Vec<Batch> =
        (1..=100).flat_map(|tick| job.advance(f64::from(tick) * 5.0)).collect();
    // Each host's latest report, then the rest, with the first host alone in the job throughout.
    batches.sort_by_key(|batch| (batch.host.name.clone(), batch.sent_s < 500.0));
    let mut engine = Engine::new(Config::default());
    engine.ingest(&Batch { sent_s: 500.0, ..batches[0].clone() }, 500.0).unwrap();
    let key = engine.evaluate(500.0).jobs.remove(0).key;
    for batch in batches {
        engine.ingest(&Batch { sent_s: 500.0, ..batch }, 500.0).unwrap();
    }
    let rows = |host: &str| {
        let evidence = engine.evidence(&key).unwrap();
        let batches = evidence.batches().filter(|batch| batch.host.name == host);
        let jobs = batches.flat_map(|batch| batch.reports).flat_map(|report| report.jobs);
        let mut rows = BTreeMap::<u64, usize>::new();
        for track in jobs.flat_map(|job| job.ranks).flat_map(|rank| rank.tracks) {
            *rows.entry(track.group).or_default() += track.spans.len();
        }
        let mut rows: Vec<usize> = rows.into_values().collect();
        rows.sort_unstable();
        rows
    };
    for host in ["node-0", "node-1"] {
        assert!(matches!(rows(host)[..], [.., ..100, (500..), (500..)]), "{:?}", rows(host));
    }
    assert_eq!(engine.evaluate(500.0).jobs[0].suspects[0].host, "node-3");
}
