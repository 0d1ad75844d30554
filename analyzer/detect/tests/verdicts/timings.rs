use crate::{job, play};
use laggard_detect::result::{Cause, Verdict};
use laggard_simulator::{Course, Fault, FaultKind, LookAlike, Shape, Spec};

fn slow(host: usize, size: f64, onset_s: f64) -> Fault {
    Fault::new(host, FaultKind::PlainSlow, size, onset_s)
}

#[test]
fn a_fault_of_thirty_minutes_keeps_its_verdict_and_is_then_cleared() {
    let run = play(job(6, &[Fault { end_s: 2200.0, ..slow(4, 0.15, 400.0) }]), 2400);
    run.keeps(Verdict::Healthy, 30.0, 400.0);
    run.keeps(Verdict::Straggler, 430.0, 2200.0);
    run.keeps(Verdict::Healthy, 2260.0, 2400.0);
    assert_eq!(run.accused(), ["node-4"]);
    let (_, late) = run.results.iter().find(|(time_s, _)| *time_s == 2190.0).unwrap();
    assert!((late.suspects[0].job_slowdown.unwrap() - 0.11).abs() < 0.02, "{late:#?}");
}

#[test]
fn a_slowdown_of_all_ranks_never_becomes_normal() {
    let look_alikes = vec![LookAlike::AllSlow { onset_s: 100.0, size: 0.2 }];
    let run = play(Spec { look_alikes, ..job(4, &[]) }, 1900);
    run.keeps(Verdict::Widespread, 140.0, 1900.0);
}

#[test]
fn the_culprit_is_named_and_its_victims_are_not_in_any_shape() {
    let shapes = [
        Shape::Data,
        Shape::Overlap,
        Shape::Tensor { width: 4 },
        Shape::Pipeline { stages: 3 },
        Shape::Expert { width: 4 },
    ];
    for (seed, shape) in (0..).zip(shapes) {
        let run = play(Spec { shape, seed, ..job(12, &[slow(7, 0.3, 60.0)]) }, 120);
        assert_eq!(run.accused(), ["node-7"], "{shape:?}");
        run.keeps(Verdict::Straggler, 90.0, 120.0);
    }
}

#[test]
fn slow_stages_of_two_pipelines_do_not_hide_each_other() {
    let faults = [slow(0, 0.4, 60.0), slow(3, 0.45, 60.0)];
    let run = play(Spec { shape: Shape::Pipeline { stages: 2 }, ..job(6, &faults) }, 120);
    assert_eq!(run.accused(), ["node-0", "node-3"]);
}

#[test]
fn one_of_three_hosts_is_named_without_a_healthy_past() {
    let run = play(Spec { gpus_per_host: 1, ..job(3, &[slow(1, 0.15, 0.0)]) }, 40);
    assert_eq!(run.accused(), ["node-1"]);
}

#[test]
fn a_fault_that_hits_some_steps_does_not_flap() {
    let fault = Fault { course: Course::SomeSteps(0.3), ..slow(2, 0.5, 60.0) };
    play(job(8, &[fault]), 500).keeps(Verdict::Straggler, 130.0, 500.0);
}

#[test]
fn the_jobs_own_shape_is_a_workload_verdict() {
    let cases = [
        (Shape::Data, LookAlike::SequenceLengths(0.12)),
        (Shape::Data, LookAlike::GarbageCollection { chance: 0.03, pause_s: 0.4 }),
        (Shape::Data, LookAlike::Checkpoints { every: 60, stall_s: 16.0 }),
        (Shape::Pipeline { stages: 4 }, LookAlike::HeavyLastStage(2.07, 1.41)),
    ];
    for (shape, look_alike) in cases {
        let run = play(Spec { shape, look_alikes: vec![look_alike], ..job(8, &[]) }, 300);
        assert_eq!(
            (run.last().verdict, run.accused()),
            (Verdict::Workload, vec![]),
            "{look_alike:?}"
        );
    }
}

#[test]
fn the_buckets_of_a_long_backward_pass_are_not_taken_for_steps() {
    for seed in 0..6 {
        let run = play(Spec { shape: Shape::Overlap, step_s: 9.0, seed, ..job(8, &[]) }, 400);
        let step_s = run.last().step_time_s.unwrap();
        assert!((step_s / 9.0 - 1.0).abs() < 0.05 && run.accused().is_empty(), "{seed}: {step_s}");
    }
}

#[test]
fn hosts_under_one_switch_are_one_incident() {
    let faults = [slow(2, 0.3, 60.0), slow(3, 0.3, 60.0)];
    let together = play(Spec { hosts_per_switch: 2, ..job(12, &faults) }, 150);
    together.keeps(Verdict::Widespread, 90.0, 150.0);
    assert!(together.accused().is_empty() && together.last().summary.contains("switch 4711-1"));
    assert_eq!(play(job(12, &faults), 150).accused(), ["node-2", "node-3"]);
}

#[test]
fn a_busy_switch_accuses_nobody_even_once_its_onset_has_left_the_window() {
    let look_alikes = vec![LookAlike::BusySwitch { onset_s: 80.0, size: 0.3 }];
    let run = play(Spec { hosts_per_switch: 4, look_alikes, ..job(12, &[]) }, 800);
    run.keeps(Verdict::Network, 130.0, 800.0);
}

#[test]
fn a_throttled_stage_that_costs_nothing_is_a_finding() {
    let spec = Spec {
        shape: Shape::Pipeline { stages: 4 },
        look_alikes: vec![LookAlike::HeavyLastStage(2.07, 2.0)],
        ..job(12, &[Fault::new(1, FaultKind::Thermal, 0.1, 60.0)])
    };
    let run = play(spec, 800);
    assert!(run.accused().is_empty());
    assert!(run.last().findings.iter().any(|f| f.host == "node-1" && f.cause == Cause::Gpu));
}
