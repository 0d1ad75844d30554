//! What the history is told of a job: its work, and each GPU beside its peers.

use super::*;
use laggard_detect::view::Standing;
use laggard_simulator::{LookAlike, Shape};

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
        let look_alikes = vec![LookAlike::HeavyLastStage(1.2, 1.2)];
        let run =
            play(Spec { shape, timings, look_alikes, ..job(8, &[slow_gpu(2, 0.02, 0.0)]) }, 300);
        assert_eq!(run.accused(), [""; 0]);
        let standings = run.engine.standings(&run.last().key);
        let slow = &run.engine.host("default", "node-2").unwrap().gpu_uuids[1];
        // The simulated GPUs differ by 0.3% anyway, and counters are only samples.
        let tolerance = if timings { 0.009 } else { 0.02 };
        let error = |it: &Standing| it.slower - if it.gpu_uuid == *slow { 0.02 } else { 0.0 };
        let seen = format!("{shape:?} {timings}: {standings:?}");
        assert!(
            standings.len() >= 15 && standings.iter().all(|it| error(it).abs() < tolerance),
            "{seen}"
        );
        assert!(standings.iter().any(|it| it.gpu_uuid == *slow && it.slower > 0.01), "{seen}");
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
