//! Jobs that start again, on other hosts or on fewer.

use crate::{job, judge, play, slow_gpu};
use laggard_detect::result::Verdict;
use laggard_simulator::{Course, Fault, FaultKind, Job, LookAlike, Shape, Sharding, Spec};

#[test]
fn the_survivors_of_an_elastic_restart_are_not_compared_with_the_departed() {
    for (shape, keeps_batch) in [(Shape::Data, true), (Shape::Data, false), (Shape::Overlap, true)]
    {
        let look_alikes = vec![LookAlike::ElasticRestart { at_s: 100.0, hosts: 2, keeps_batch }];
        let run = play(Spec { shape, look_alikes, ..job(4, &[]) }, 400);
        assert_eq!((run.accused(), run.last().host_count), (vec![], 2), "{shape:?}");
        run.keeps(Verdict::Healthy, 240.0, 400.0);
    }
}

/// Rank 5 is slow on `node-2`. The next attempt has `spare` in that host's place.
fn moved(second_faults: &[Fault]) -> crate::Run {
    let first = job(6, &[slow_gpu(2, 0.25, 0.0)]);
    let mut second =
        Spec { attempt: 1, start_s: 1000.0, faults: second_faults.into(), ..first.clone() };
    second.hosts[2] = "spare".into();
    let (mut first, mut second) = (Job::new(first), Job::new(second));
    judge(1300, |now_s| match now_s {
        ..=100.0 => first.advance(now_s),
        ..=1000.0 => Vec::new(),
        _ => second.advance(now_s),
    })
}

#[test]
fn slowness_that_follows_a_rank_is_not_its_new_hosts() {
    let run = moved(&[slow_gpu(2, 0.25, 0.0)]);
    run.keeps(Verdict::Workload, 1040.0, 1300.0);
    assert_eq!((run.accused(), &*run.last().why("spare").rule), (vec!["node-2"], "follows_rank"));
}

#[test]
fn the_new_host_is_named_if_it_was_fast_at_first() {
    assert_eq!(moved(&[slow_gpu(2, 0.25, 100.0)]).accused(), ["node-2", "spare"]);
}

#[test]
fn the_new_host_is_named_for_what_it_adds_to_a_slow_rank() {
    let run = moved(&[slow_gpu(2, 0.5, 0.0), slow_gpu(2, 0.2, 150.0)]);
    run.keeps(Verdict::Workload, 1040.0, 1150.0);
    run.keeps(Verdict::Straggler, 1200.0, 1300.0);
    // The rank's 0.8 s of compute had become 1.2 s of a step of 1.4 s, and now grow by a fifth.
    let suspect = &run.last().suspects[0];
    assert_eq!(suspect.host, "spare");
    assert!((suspect.job_slowdown.unwrap() - 0.17).abs() < 0.03, "{suspect:#?}");
}

#[test]
fn a_first_long_step_of_sends_is_no_restart() {
    for shape in [Shape::RingAttention { width: 4, layers: 4 }, Shape::Pipeline { stages: 2 }] {
        for step_s in [2.5, 6.0, 24.0] {
            let run = play(Spec { shape, step_s, ..job(4, &[]) }, 150);
            let warnings = run.last().warnings.concat();
            assert!(!warnings.contains("restarted"), "{shape:?} {step_s}: {warnings}");
        }
    }
}

#[test]
fn a_step_read_from_counters_is_not_taken_for_seconds_when_timings_return() {
    for seed in 0..6 {
        let throttled = Fault { gpu: Some(1), ..Fault::new(0, FaultKind::Thermal, 0.26, 680.0) };
        let restart = LookAlike::ElasticRestart { at_s: 2570.0, hosts: 8, keeps_batch: true };
        let spec = Spec {
            shape: Shape::Overlap,
            step_s: 69.0,
            transfer_share: 0.16,
            look_alikes: vec![restart],
            seed,
            ..job(16, &[throttled])
        };
        assert!(highest_cost(&play(spec, 3450)) < 1.0, "seed {seed}");
    }
}

#[test]
fn a_step_read_from_one_counter_is_not_compared_with_one_from_another() {
    let sharding = Sharding { layers: 12, accumulation: 1, clips_gradients: true };
    for seed in 0..8 {
        let narrow = Fault::new(5, FaultKind::LinkRate, 0.35, 256.0);
        let restart = LookAlike::ElasticRestart { at_s: 390.0, hosts: 8, keeps_batch: true };
        let spec = Spec {
            shape: Shape::Fsdp(sharding),
            step_s: 8.8,
            transfer_share: 0.6,
            timings: false,
            gpus_per_host: 8,
            look_alikes: vec![restart],
            seed,
            ..job(17, &[Fault { course: Course::Ramp(207.0), ..narrow }])
        };
        assert!(highest_cost(&play(spec, 900)) < 2.0, "seed {seed}");
    }
}

fn highest_cost(run: &crate::Run) -> f64 {
    let suspects = run.results.iter().flat_map(|(_, job)| &job.suspects);
    suspects.filter_map(|suspect| suspect.job_slowdown).fold(0.0, f64::max)
}
