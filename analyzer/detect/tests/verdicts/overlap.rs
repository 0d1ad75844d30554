//! Jobs whose transfers run behind their compute, where own time overstates every delay.

use crate::{job, play, slow_gpu, timings_only};
use laggard_detect::result::{Cause, Verdict};
use laggard_simulator::{
    Course, Fault, FaultKind, LookAlike, Shape, Sharding, Spec, true_slowdown,
};

const SHARDING: Sharding = Sharding { layers: 12, accumulation: 1, clips_gradients: true };
const DDP: Shape = Shape::Ddp { buckets: 20, equal_buckets: true, accumulation: 1 };

fn fsdp(faults: &[Fault]) -> Spec {
    Spec { shape: Shape::Fsdp(SHARDING), transfer_share: 0.3, ..job(8, faults) }
}

#[test]
fn a_slow_gpu_is_sized_and_priced_from_the_start_and_from_its_onset() {
    let hybrid = Shape::Hybrid { shard_hosts: 2, sharding: SHARDING };
    for shape in [Shape::Fsdp(SHARDING), hybrid, DDP] {
        for onset_s in [0.0, 60.0] {
            let spec = Spec { shape, ..fsdp(&[slow_gpu(3, 0.2, onset_s)]) };
            let cost = true_slowdown(&spec, 3, onset_s, 150.0);
            let run = timings_only(spec, 150);
            let (job, suspect) = (run.last(), &run.last().suspects[0]);
            assert_eq!(
                (run.accused(), suspect.cause),
                (vec!["node-3"], Cause::Compute),
                "{job:#?}"
            );
            assert!((suspect.job_slowdown.unwrap() - cost).abs() < 0.03, "{cost}: {job:#?}");
            assert!(
                (18..=22).any(|x| job.summary.contains(&format!("computes {x}% longer"))),
                "{job:#?}"
            );
            assert_eq!(
                (job.late_ranks[0].rank, job.late_ranks[0].last_share > 0.9),
                (Some(7), true)
            );
        }
    }
}

#[test]
fn a_gpu_that_is_two_percent_slower_is_no_straggler_however_much_own_time_it_has() {
    for shape in [Shape::Fsdp(SHARDING), DDP, Shape::RingAttention { width: 8, layers: 4 }] {
        for transfer_share in [0.1, 0.3, 0.5] {
            let run = timings_only(
                Spec { shape, transfer_share, ..job(8, &[slow_gpu(3, 0.025, 0.0)]) },
                200,
            );
            assert_eq!(run.accused(), [""; 0], "{shape:?} {transfer_share}");
        }
    }
}

#[test]
fn a_slow_loader_has_cause_input() {
    let starved = Fault { kind: FaultKind::StarvedInput, ..slow_gpu(3, 0.2, 60.0) };
    for shape in [Shape::Fsdp(SHARDING), Shape::Tensor { width: 2 }, DDP] {
        let spec = Spec { shape, ..fsdp(&[starved]) };
        let cost = true_slowdown(&spec, 3, 60.0, 150.0);
        let run = timings_only(spec, 150);
        let (job, suspect) = (run.last(), &run.last().suspects[0]);
        assert_eq!(suspect.cause, Cause::Input, "{job:#?}");
        assert!((suspect.job_slowdown.unwrap() - cost).abs() < 0.03, "{cost}: {job:#?}");
        assert!(job.next_step.contains("data loader"));
    }
}

#[test]
fn rank_0_that_logs_between_steps_is_the_workloads_and_says_so() {
    let logging = LookAlike::Logging { every: 1, with_gradients: false, pause_s: 0.15 };
    let hybrid = Shape::Hybrid { shard_hosts: 2, sharding: SHARDING };
    for shape in [Shape::Fsdp(SHARDING), hybrid, Shape::Tensor { width: 2 }, DDP] {
        let run = timings_only(Spec { shape, look_alikes: vec![logging], ..fsdp(&[]) }, 150);
        run.keeps(Verdict::Workload, 40.0, 150.0);
        assert_eq!((run.accused(), &*run.last().why("node-0").rule), (vec![], "first_rank_logs"));
    }
}

#[test]
fn long_steps_with_uneven_batches_accuse_nobody_and_cost_what_they_do() {
    for (seed, shape) in (0..6).zip([DDP, Shape::Fsdp(SHARDING)].into_iter().cycle()) {
        let even = Spec { shape, seed, step_s: 12.0, transfer_share: 0.15, ..job(8, &[]) };
        let run = timings_only(
            Spec { look_alikes: vec![LookAlike::UnevenBatches(0.3)], ..even.clone() },
            600,
        );
        assert_eq!((run.accused(), run.last().verdict), (vec![], Verdict::Workload), "{shape:?}");
        let steps = run.engine.steps(&run.last().key);
        let mean_s = steps.iter().map(|step| step.step_s).sum::<f64>() / steps.len() as f64;
        let cost = mean_s / timings_only(even, 200).last().step_time_s.unwrap() - 1.0;
        assert!(
            (run.last().slowdown.unwrap() / cost - 1.0).abs() < 0.3,
            "{cost}: {:#?}",
            run.last()
        );
    }
}

#[test]
fn rank_0s_logging_is_not_blamed_for_a_link_that_fails_later() {
    let look_alikes = vec![LookAlike::Logging { every: 1, with_gradients: false, pause_s: 0.1 }];
    let link = Fault::new(5, FaultKind::SilentLink, 0.3, 100.0);
    let run = timings_only(Spec { shape: DDP, look_alikes, ..fsdp(&[link]) }, 300);
    assert_eq!((run.accused(), run.last().verdict), (vec![], Verdict::Network));
}

#[test]
fn pauses_among_the_latest_steps_make_no_slightly_slow_gpu_a_straggler() {
    let ring = Shape::RingAttention { width: 16, layers: 2 };
    let pauses = LookAlike::GarbageCollection { chance: 0.004, pause_s: 0.35 };
    for (seed, shape) in (0..6).zip([DDP, ring].into_iter().cycle()) {
        let spec = Spec {
            shape,
            seed,
            look_alikes: vec![pauses],
            transfer_share: 0.27,
            gpus_per_host: 4,
            ..job(8, &[])
        };
        assert_eq!(timings_only(spec, 600).accused(), [""; 0], "{shape:?}");
    }
}

#[test]
fn rank_0_that_logs_is_named_once_its_gpu_slows_too() {
    let look_alikes = vec![LookAlike::Logging { every: 1, with_gradients: false, pause_s: 0.4 }];
    let slow = Fault { gpu: Some(0), ..slow_gpu(0, 0.25, 150.0) };
    for shape in [Shape::Data, Shape::Fsdp(SHARDING), DDP] {
        let spec = Spec { shape, look_alikes: look_alikes.clone(), ..fsdp(&[slow]) };
        let cost = true_slowdown(&spec, 0, 150.0, 300.0);
        let run = timings_only(spec, 300);
        run.keeps(Verdict::Workload, 40.0, 150.0);
        run.keeps(Verdict::Straggler, 220.0, 300.0);
        let said = run.last().suspects[0].job_slowdown.unwrap();
        assert!((said - cost).abs() < 0.03, "{shape:?}: {said} for {cost}");
    }
}

#[test]
fn rank_0_that_logs_every_tenth_step_among_noise_is_not_named() {
    let sharding = Sharding { layers: 32, ..SHARDING };
    for seed in 0..4 {
        let spec = Spec {
            shape: Shape::Hybrid { shard_hosts: 4, sharding },
            look_alikes: vec![LookAlike::Logging { every: 10, with_gradients: true, pause_s: 0.9 }],
            step_s: 4.7,
            transfer_share: 0.54,
            gpus_per_host: 8,
            seed,
            ..job(8, &[])
        };
        assert_eq!(timings_only(spec, 900).accused(), [""; 0]);
    }
}

#[test]
fn a_pause_every_fifth_step_does_not_add_to_a_gpu_that_is_barely_slow() {
    let pausing = |size, onset_s, seed| Spec {
        shape: Shape::Ddp { buckets: 11, equal_buckets: false, accumulation: 1 },
        look_alikes: vec![LookAlike::Logging { every: 5, with_gradients: false, pause_s: 1.0 }],
        step_s: 17.0,
        transfer_share: 0.23,
        seed,
        gpus_per_host: 8,
        ..job(16, &[Fault { gpu: Some(0), ..slow_gpu(0, size, onset_s) }])
    };
    for seed in 0..12 {
        assert_eq!(timings_only(pausing(0.01, 0.0, seed), 1200).accused(), [""; 0], "seed {seed}");
    }
    assert_eq!(timings_only(pausing(0.15, 400.0, 0), 1000).accused(), ["node-0"]);
}

#[test]
fn a_slow_gpu_among_rollouts_is_named_by_the_training_that_follows_them() {
    for seed in 0..6 {
        let spec = Spec {
            shape: Shape::Rollouts { tail: 0.35 },
            step_s: 9.0,
            transfer_share: 0.1,
            seed,
            ..job(8, &[slow_gpu(5, 0.3, 100.0)])
        };
        assert_eq!(timings_only(spec, 600).accused(), ["node-5"], "seed {seed}");
    }
}

#[test]
fn passes_over_one_uneven_batch_are_one_observation() {
    let shape = Shape::Fsdp(Sharding { layers: 8, accumulation: 4, clips_gradients: false });
    let look_alikes = vec![LookAlike::UnevenBatches(0.35)];
    for seed in 0..20 {
        let spec = Spec {
            shape,
            seed,
            step_s: 3.3,
            look_alikes: look_alikes.clone(),
            gpus_per_host: 1,
            ..fsdp(&[])
        };
        let run = timings_only(spec, 600);
        let doubted = run.results.iter().flat_map(|(_, job)| &job.not_named).count();
        assert_eq!(run.accused(), [""; 0]);
        assert!(doubted < 10, "seed {seed} had a host under suspicion {doubted} times");
    }
}

#[test]
fn the_sound_stages_of_an_interleaved_pipeline_are_not_named_with_the_slow_one() {
    let shape = Shape::Interleaved { stages: 4, chunks: 2, microbatches: 4 };
    for (seed, host) in (0..8).zip([1, 2].into_iter().cycle()) {
        let slow = Fault::new(host, FaultKind::PlainSlow, 0.4, 140.0);
        let look_alikes = vec![LookAlike::UnevenBatches(0.35)];
        let spec =
            Spec { shape, seed, step_s: 1.5, look_alikes, gpus_per_host: 1, ..job(4, &[slow]) };
        assert_eq!(timings_only(spec, 500).accused(), [format!("node-{host}")], "seed {seed}");
    }
}

#[test]
fn a_growing_batch_makes_no_stage_slower_than_it_was() {
    let shape = Shape::Interleaved { stages: 4, chunks: 1, microbatches: 16 };
    for seed in 0..12 {
        let look_alikes = vec![LookAlike::GrowingBatch { every_s: 175.0 + seed as f64, by: 0.5 }];
        let spec = Spec { shape, seed, step_s: 2.5, look_alikes, gpus_per_host: 4, ..job(4, &[]) };
        assert_eq!(timings_only(spec, 820).accused(), [""; 0], "seed {seed}");
    }
}

#[test]
fn a_port_that_comes_and_goes_makes_no_suspect_of_the_other_stages() {
    let shape = Shape::Interleaved { stages: 16, chunks: 2, microbatches: 16 };
    for (seed, host) in (0..4).zip([0, 0, 5, 15]) {
        let course = Course::OnAndOff(130.0, 45.0);
        let flapping = Fault { course, ..Fault::new(host, FaultKind::DeadPort, 0.3, 200.0) };
        let spec = Spec { shape, seed, step_s: 3.5, gpus_per_host: 1, ..job(16, &[flapping]) };
        let run = play(Spec { transfer_share: 0.35, ..spec }, 750);
        let faulty = format!("node-{host}");
        assert!(run.accused().iter().all(|name| *name == faulty), "{seed}: {:?}", run.accused());
        assert!(host != 0 || !run.accused().is_empty(), "seed {seed}");
    }
}

#[test]
fn of_two_stages_under_a_busy_switch_neither_is_named_for_its_compute() {
    let shape = Shape::Interleaved { stages: 4, chunks: 2, microbatches: 16 };
    for seed in 0..8 {
        let spec = Spec {
            look_alikes: vec![LookAlike::BusySwitch { onset_s: 170.0, size: 0.3 }],
            gpus_per_host: 1,
            hosts_per_switch: 2,
            step_s: 5.8,
            transfer_share: 0.13,
            ..Spec { shape, seed, ..job(4, &[]) }
        };
        assert_eq!(play(spec, 750).accused(), [""; 0], "seed {seed}");
    }
}
