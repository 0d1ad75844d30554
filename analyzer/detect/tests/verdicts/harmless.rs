//! Hosts that cost their job next to nothing, in jobs that make them look costly.

use crate::{job, play};
use laggard_simulator::{Draw, Fault, FaultKind, LookAlike, Shape, Spec, draw, true_slowdown};

/// Job `number` of the benchmark's `--seed` and `--most-hosts`.
fn drawn(seed: u64, most_hosts: usize, number: u64) -> Spec {
    draw(Draw { seed: seed << 32 | number, most_hosts, fault_sizes: Some((0.02, 0.5)) })
}

#[track_caller]
fn accuses_nobody(spec: Spec, for_s: u32) {
    let Fault { host, onset_s, .. } = spec.faults[0];
    assert!(true_slowdown(&spec, host, onset_s, for_s.into()) < 0.01);
    let run = play(spec, for_s);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
}

#[test]
fn lateness_that_overlapping_calls_count_many_times_costs_the_job_once() {
    accuses_nobody(drawn(12, 40, 42), 60);
    accuses_nobody(drawn(21, 32, 586), 120);
    let faults = [Fault::new(3, FaultKind::PlainSlow, 0.12, 0.0)];
    let spec = Spec { shape: Shape::Overlap, ..job(8, &faults) };
    let cost = true_slowdown(&spec, 3, 0.0, 120.0);
    let said = play(spec, 120).last().suspects[0].job_slowdown.unwrap();
    assert!((said - cost).abs() < 0.06, "{said} for {cost}");
}

#[test]
fn a_dead_port_on_a_stage_that_finishes_early_is_not_named() {
    for timings in [true, false] {
        accuses_nobody(Spec { timings, ..drawn(21, 32, 1088) }, 80);
        accuses_nobody(Spec { timings, ..drawn(23, 32, 1152) }, 120);
    }
}

#[test]
fn of_two_congested_stages_only_the_one_that_the_job_waits_for_is_named() {
    let faults = [0, 11].map(|host| Fault::new(host, FaultKind::Congestion, 0.09, 100.0));
    let spec = Spec { shape: Shape::Pipeline { stages: 4 }, step_s: 2.0, ..job(16, &faults) };
    assert!(true_slowdown(&spec, 11, 100.0, 240.0) < 0.01);
    assert_eq!(play(spec, 240).accused(), ["node-0"]);
}

#[test]
fn congestion_from_the_start_is_named_only_on_the_stage_that_the_job_waits_for() {
    for (host, accused) in [(0, &["node-0"][..]), (3, &[])] {
        let faults = [Fault::new(host, FaultKind::Congestion, 0.09, 0.0)];
        let spec = Spec { shape: Shape::Pipeline { stages: 4 }, step_s: 2.0, ..job(16, &faults) };
        assert_eq!(play(spec, 100).accused(), accused);
    }
}

#[test]
fn a_link_is_not_charged_with_a_busy_switch_that_came_before_it() {
    let run = play(Spec { timings: false, ..drawn(12, 40, 218) }, 800);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
}

#[test]
fn a_gpu_that_looks_busier_beside_a_far_slower_one_is_not_named() {
    let run = play(Spec { timings: false, ..drawn(21, 32, 180) }, 450);
    assert_eq!(run.accused(), ["host-13"]);
}

#[test]
fn longer_waits_for_a_slow_link_make_no_gpu_a_suspect() {
    let run = play(Spec { timings: false, ..drawn(23, 32, 228) }, 260);
    assert_eq!(run.accused(), ["host-13", "host-28"]);
}

#[test]
fn a_stage_that_idles_within_the_bubble_is_not_named() {
    let run = play(Spec { timings: false, ..drawn(23, 32, 140) }, 400);
    assert!(!run.accused().contains(&"host-22"));
}

#[test]
fn a_gpu_that_is_unlucky_in_garbage_collection_is_not_named() {
    let run = play(Spec { timings: false, ..drawn(202, 1024, 290) }, 90);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
}

#[test]
fn a_busy_switch_whose_cost_is_at_the_floor_does_not_pass_for_a_few_hosts() {
    for seed in 0..8 {
        let size = 0.02 + 0.002 * seed as f64;
        let look_alikes = vec![LookAlike::BusySwitch { onset_s: 80.0, size }];
        let run = play(Spec { hosts_per_switch: 6, look_alikes, seed, ..job(16, &[]) }, 240);
        assert!(run.accused().is_empty(), "{size}: {:?}", run.accused());
    }
}
