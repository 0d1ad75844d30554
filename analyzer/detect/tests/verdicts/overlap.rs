//! Jobs whose transfers run behind their compute, where own time overstates every delay.

use crate::{job, slow_gpu, timings_only};
use laggard_detect::result::{Cause, Verdict};
use laggard_simulator::{Fault, FaultKind, LookAlike, Shape, Sharding, Spec, true_slowdown};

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
fn a_slow_loader_has_cause_input_and_no_report() {
    let starved = Fault { kind: FaultKind::StarvedInput, ..slow_gpu(3, 0.2, 60.0) };
    for shape in [Shape::Fsdp(SHARDING), Shape::Tensor { width: 2 }, DDP] {
        let spec = Spec { shape, ..fsdp(&[starved]) };
        let cost = true_slowdown(&spec, 3, 60.0, 150.0);
        let run = timings_only(spec, 150);
        let (job, suspect) = (run.last(), &run.last().suspects[0]);
        assert_eq!((suspect.cause, &suspect.proposed_report), (Cause::Input, &None), "{job:#?}");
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
