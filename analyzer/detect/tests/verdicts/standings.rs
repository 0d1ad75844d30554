//! What the history is told of a job: its work, and each GPU beside its peers.

use super::*;
use laggard_detect::view::Standing;
use laggard_simulator::{LookAlike, Shape};
use std::collections::BTreeMap;

#[test]
fn a_gpu_that_is_too_little_slower_to_be_named_is_measured() {
    let stages = Shape::Pipeline { stages: 2 };
    for (shape, timings) in [
        (Shape::Data, true),
        (Shape::Data, false),
        (Shape::Overlap, true),
        (stages, true),
        (stages, false),
    ] {
        // Counters are only samples, so one job can be 2% off, or leave a GPU out. Several even out.
        let mut errors = BTreeMap::<String, Vec<f32>>::new();
        for seed in 1..=8 {
            let look_alikes = vec![LookAlike::HeavyLastStage(1.2, 1.2)];
            let faulty = job(8, &[slow_gpu(2, 0.02, 0.0)]);
            let run = play(Spec { shape, timings, look_alikes, seed, ..faulty }, 300);
            assert_eq!(run.accused(), [""; 0]);
            let slow = &run.engine.host("default", "node-2").unwrap().gpu_uuids[1];
            errors.entry(slow.clone()).or_default();
            for Standing { gpu_uuid, slower, .. } in run.engine.standings(&run.last().key) {
                let planted = if gpu_uuid == *slow { 0.02 } else { 0.0 };
                errors.entry(gpu_uuid).or_default().push(slower - planted);
            }
        }
        // The simulated GPUs differ by 0.3% anyway.
        let is_right = |errors: &Vec<f32>| {
            errors.len() >= 4 && (errors.iter().sum::<f32>() / errors.len() as f32).abs() < 0.009
        };
        assert!(
            errors.len() >= 15 && errors.values().all(is_right),
            "{shape:?} {timings}: {errors:?}"
        );
    }
}

#[test]
fn a_slow_job_does_the_same_work_in_a_step_and_a_larger_batch_more() {
    for timings in [true, false] {
        let profile = |look_alikes, faults: &[Fault]| {
            let run = play(Spec { timings, look_alikes, ..job(4, faults) }, 400);
            run.engine.profile(&run.last().key).unwrap()
        };
        let usual = profile(vec![], &[]);
        let slow = profile(
            vec![],
            &[0, 1, 2, 3].map(|host| Fault::new(host, FaultKind::PlainSlow, 0.3, 0.0)),
        );
        let larger = profile(vec![LookAlike::GrowingBatch { every_s: 1.0, by: 0.5 }], &[]);
        let ratio = |of: Option<f64>, to: Option<f64>| of.unwrap() / to.unwrap();
        assert!(
            (ratio(slow.step_cycles, usual.step_cycles) - 1.0).abs() < 0.03,
            "{slow:?} {usual:?}"
        );
        assert!(
            (ratio(slow.step_bytes, usual.step_bytes) - 1.0).abs() < 0.03,
            "{slow:?} {usual:?}"
        );
        assert!(ratio(slow.compute_s, usual.compute_s) > 1.2, "{slow:?} {usual:?}");
        assert!(ratio(larger.step_cycles, usual.step_cycles) > 1.5, "{larger:?} {usual:?}");
        assert_eq!((slow.calls, slow.calls != 0), (usual.calls, timings));
    }
}
