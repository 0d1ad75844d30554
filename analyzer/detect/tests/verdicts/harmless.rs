//! Hosts that cost their job next to nothing, in jobs that make them look costly.

use crate::{job, play};
use laggard_simulator::{
    Course, Fault, FaultKind, LookAlike, Sensors, Shape, Sharding, Spec, true_slowdown,
};

/// Hosts `host-0` and up, of 8 GPUs each and under two switches.
fn sized(hosts: usize, shape: Shape, step_s: f64, transfer_share: f64) -> Spec {
    let hosts_per_switch = hosts / 2;
    Spec { shape, step_s, transfer_share, hosts_per_switch, ..Spec::new("4711", "host", hosts) }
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
    let faults = vec![Fault { gpu: Some(2), ..Fault::new(0, FaultKind::EccStorm, 0.02, 0.0) }];
    accuses_nobody(Spec { faults, ..sized(14, Shape::Overlap, 0.644, 0.265) }, 60);

    let faults = vec![Fault::new(2, FaultKind::PlainSlow, 0.031, 0.0)];
    let look_alikes = vec![LookAlike::GarbageCollection { chance: 0.049, pause_s: 0.215 }];
    accuses_nobody(Spec { faults, look_alikes, ..sized(29, Shape::Overlap, 5.786, 0.103) }, 120);

    let faults = [Fault::new(3, FaultKind::PlainSlow, 0.12, 0.0)];
    let spec = Spec { shape: Shape::Overlap, ..job(8, &faults) };
    let cost = true_slowdown(&spec, 3, 0.0, 120.0);
    let said = play(spec, 120).last().suspects[0].job_slowdown.unwrap();
    assert!((said - cost).abs() < 0.06, "{said} for {cost}");
}

#[test]
fn a_dead_port_on_a_stage_that_finishes_early_is_not_named() {
    for timings in [true, false] {
        let on_the_last_stage = |hosts, stages: usize, step_s, transfer_share| Spec {
            timings,
            faults: vec![Fault::new(stages - 1, FaultKind::DeadPort, 0.1, 0.0)],
            ..sized(hosts, Shape::Pipeline { stages }, step_s, transfer_share)
        };
        accuses_nobody(on_the_last_stage(24, 8, 4.329, 0.127), 80);
        accuses_nobody(Spec { seed: 98_784_248_960, ..on_the_last_stage(8, 4, 2.303, 0.115) }, 120);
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
fn a_storm_from_the_start_is_a_finding_because_nothing_measures_its_cost() {
    for kind in [FaultKind::Congestion, FaultKind::LinkErrors, FaultKind::NvlinkErrors] {
        for timings in [true, false] {
            let run = play(Spec { timings, ..job(6, &[Fault::new(4, kind, 0.3, 0.0)]) }, 150);
            assert!(run.accused().is_empty(), "{kind:?}: {:?}", run.accused());
            assert!(run.last().findings.iter().any(|finding| finding.host == "node-4"), "{kind:?}");
        }
    }
}

#[test]
fn a_link_is_not_charged_with_a_busy_switch_that_came_before_it() {
    let look_alikes = vec![LookAlike::BusySwitch { onset_s: 210.0, size: 0.197 }];
    let errors = Fault::new(6, FaultKind::NvlinkErrors, 0.023, 250.0);
    let faults = vec![Fault { gpu: Some(4), course: Course::Ramp(209.0), ..errors }];
    let spec = Spec { timings: false, look_alikes, faults, ..sized(10, Shape::Data, 3.744, 0.118) };
    let run = play(spec, 800);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
}

#[test]
fn a_gpu_that_looks_busier_beside_a_far_slower_one_is_not_named() {
    let storm = Fault::new(13, FaultKind::EccStorm, 0.445, 280.0);
    let faults = vec![Fault { gpu: Some(1), course: Course::Ramp(214.0), ..storm }];
    let spec = Spec { faults, sensors: Sensors::Power, ..sized(16, Shape::Overlap, 5.066, 0.135) };
    let run = play(Spec { timings: false, ..spec }, 450);
    assert_eq!(run.accused(), ["host-13"]);
}

#[test]
fn longer_waits_for_a_slow_link_make_no_gpu_a_suspect() {
    let congested = |(host, size)| Fault::new(host, FaultKind::Congestion, size, 152.0);
    let faults = [(28, 0.284), (13, 0.216)].map(congested).into();
    let spec =
        Spec { gpus_per_host: 4, hosts_per_switch: 8, ..sized(29, Shape::Data, 4.628, 0.148) };
    let run = play(Spec { timings: false, faults, ..spec }, 260);
    assert_eq!(run.accused(), ["host-13", "host-28"]);
}

#[test]
fn a_stage_that_idles_within_the_bubble_is_not_named() {
    let starved = |(host, size)| Fault::new(host, FaultKind::StarvedInput, size, 180.0);
    let (first_stage, third_stage) = ((8, 0.113), (22, 0.068));
    let spec = Spec {
        gpus_per_host: 1,
        look_alikes: vec![LookAlike::HarmlessWear],
        faults: [first_stage, third_stage].map(starved).into(),
        ..sized(28, Shape::Pipeline { stages: 4 }, 2.763, 0.114)
    };
    let run = play(Spec { timings: false, ..spec }, 400);
    assert!(!run.accused().contains(&"host-22"));
}

#[test]
fn a_gpu_that_is_unlucky_in_garbage_collection_is_not_named() {
    let look_alikes = vec![LookAlike::GarbageCollection { chance: 0.009, pause_s: 0.386 }];
    let spec =
        Spec { gpus_per_host: 4, hosts_per_switch: 8, ..sized(172, Shape::Data, 1.028, 0.118) };
    let run = play(Spec { timings: false, look_alikes, ..spec }, 90);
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

#[test]
fn a_slower_link_that_compute_still_hides_is_a_finding() {
    let shape = Shape::Ddp { buckets: 60, equal_buckets: true, accumulation: 1 };
    for (timings, onset_s) in [(true, 0.0), (true, 100.0), (false, 0.0), (false, 100.0)] {
        let faults = vec![Fault::new(2, FaultKind::LinkRate, 0.1, onset_s)];
        let spec = Spec { timings, faults, gpus_per_host: 2, ..sized(6, shape, 2.0, 0.2) };
        assert!(true_slowdown(&spec, 2, onset_s, 240.0) < 0.01);
        let run = play(spec, 240);
        assert!(run.accused().is_empty(), "timings {timings}, from {onset_s} s");
        assert_eq!(run.last().findings[0].host, "host-2");
    }
}

#[test]
fn the_first_gpu_is_not_named_for_logging_when_evaluations_come_too() {
    let look_alikes = vec![
        LookAlike::Logging { every: 1, with_gradients: false, pause_s: 0.12 },
        LookAlike::Evaluation { every: 200, batches: 46 },
    ];
    let spec = sized(4, Shape::Fsdp(Sharding::new(6)), 0.9, 0.59);
    let run = play(Spec { timings: false, gpus_per_host: 1, look_alikes, ..spec }, 900);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
}
