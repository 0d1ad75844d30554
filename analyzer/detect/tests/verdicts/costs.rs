//! What a suspect is said to cost, against what the same job takes without its fault.

use crate::{job, play};
use laggard_simulator::{
    Course, Fault, FaultKind, LookAlike, Shape, Sharding, Spec, true_slowdown,
};

const FSDP: Shape = Shape::Fsdp(Sharding { layers: 8, accumulation: 1, clips_gradients: true });
const DDP: Shape = Shape::Ddp { buckets: 20, equal_buckets: true, accumulation: 1 };

/// Plays a job with one fault, and checks its host's last `job_slowdown` to within 3 points.
#[track_caller]
fn is_priced(spec: Spec, for_s: u32) {
    let Fault { host, onset_s, .. } = spec.faults[0];
    let run = play(spec.clone(), for_s);
    let named = run.results.iter().rfind(|(_, job)| !job.suspects.is_empty());
    let (time_s, job) = named.unwrap_or_else(|| panic!("{:#?}", run.last()));
    let (said, cost) =
        (job.suspects[0].job_slowdown.unwrap(), true_slowdown(&spec, host, onset_s, *time_s));
    assert_eq!(run.accused(), [&spec.hosts[host]]);
    assert!((said - cost).abs() < 0.03, "{said} for {cost} at {time_s} s in {spec:#?}");
}

#[test]
fn a_fault_that_grew_or_came_and_went_costs_its_mean_since_it_began() {
    let growing =
        Fault { course: Course::Ramp(300.0), ..Fault::new(3, FaultKind::PlainSlow, 0.5, 80.0) };
    is_priced(job(6, &[growing]), 1000);
    let flapping = Fault {
        course: Course::OnAndOff(120.0, 60.0),
        ..Fault::new(3, FaultKind::LinkRate, 0.2, 80.0)
    };
    is_priced(job(6, &[flapping]), 1000);
}

#[test]
fn a_link_is_not_charged_with_work_that_the_job_takes_on_later() {
    let link = Fault::new(3, FaultKind::LinkErrors, 0.3, 100.0);
    for later in [
        LookAlike::AllSlow { onset_s: 200.0, size: 0.2 },
        LookAlike::GrowingBatch { every_s: 250.0, by: 0.25 },
    ] {
        for (shape, timings) in [(Shape::Data, true), (Shape::Data, false), (DDP, true)] {
            let look_alikes = vec![later];
            is_priced(
                Spec { shape, timings, look_alikes, transfer_share: 0.35, ..job(6, &[link]) },
                480,
            );
        }
    }
}

#[test]
fn a_link_does_not_lengthen_checkpoints() {
    let look_alikes = vec![LookAlike::Checkpoints { every: 80, stall_s: 30.0 }];
    is_priced(
        Spec { look_alikes, ..job(6, &[Fault::new(3, FaultKind::LinkErrors, 0.4, 60.0)]) },
        600,
    );
}

#[test]
fn a_port_that_is_dead_from_the_start_costs_what_compute_does_not_hide() {
    let dead = Fault::new(3, FaultKind::DeadPort, 0.1, 0.0);
    for (seed, shape) in (0..6).zip([Shape::Data, Shape::Tensor { width: 2 }].into_iter().cycle()) {
        is_priced(Spec { shape, seed, step_s: 3.0, transfer_share: 0.3, ..job(6, &[dead]) }, 200);
    }
    let hidden = Spec { shape: DDP, step_s: 3.0, transfer_share: 0.12, ..job(6, &[dead]) };
    assert_eq!(play(hidden, 200).accused(), [""; 0]);
}

#[test]
fn a_host_of_slow_gpus_is_charged_for_one_delay() {
    let slow = Fault::new(3, FaultKind::PlainSlow, 0.4, 0.0);
    for shape in [FSDP, DDP] {
        is_priced(
            Spec { shape, step_s: 2.0, gpus_per_host: 8, transfer_share: 0.25, ..job(6, &[slow]) },
            150,
        );
    }
}

#[test]
fn a_delay_that_passes_while_rank_0_logs_costs_nothing() {
    let look_alikes = vec![LookAlike::Logging { every: 1, with_gradients: false, pause_s: 0.2 }];
    let with = |size| Spec {
        look_alikes: look_alikes.clone(),
        ..job(6, &[Fault::new(3, FaultKind::EccStorm, size, 0.0)])
    };
    assert_eq!(play(with(0.2), 200).accused(), [""; 0]);
    is_priced(with(0.5), 200);
}

#[test]
fn a_link_that_fails_in_a_job_of_long_steps_is_named() {
    let dead = Fault::new(3, FaultKind::DeadPort, 0.1, 600.0);
    is_priced(Spec { step_s: 40.0, ..job(6, &[dead]) }, 1500);
}
