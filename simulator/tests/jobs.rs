use laggard_simulator::*;
use laggard_telemetry::report::{Batch, Gpu};

fn at_a_minute(spec: Spec) -> Vec<Batch> {
    let mut job = Job::new(spec);
    (1..=12).map(|tick| job.advance(f64::from(tick) * 5.0)).last().unwrap()
}

fn with(fault: Fault, shape: Shape) -> Spec {
    Spec { shape, faults: vec![fault], ..Spec::new("1", "node", 8) }
}

#[test]
fn a_seed_gives_the_same_job_and_another_seed_does_not() {
    let run = |seed| at_a_minute(draw(Draw { seed, most_hosts: 8, fault_sizes: Some((0.1, 0.5)) }));
    assert_eq!(run(1), run(1));
    assert_ne!(run(1), run(2));
}

#[test]
fn waiting_gpus_read_fully_used_and_the_straggler_waits_least() {
    let batches = at_a_minute(with(Fault::new(3, FaultKind::PlainSlow, 0.5, 0.0), Shape::Data));
    let gpu = |host: usize| -> &Gpu { &batches[host].reports[0].gpus[1] };
    let waits_us =
        |host: usize| batches[host].reports[0].jobs[0].ranks[1].tracks[0].collective_us[0];
    assert!(gpu(0).utilization.unwrap() > 0.99);
    assert!(gpu(3).sm_active > gpu(0).sm_active && gpu(3).power_w > gpu(0).power_w);
    assert!(2 * waits_us(3) < waits_us(0));
}

#[test]
fn a_fault_costs_what_the_step_cannot_absorb() {
    let cost = |spec: Spec| true_slowdown(&spec, 1, 0.0, 100.0);
    let fault = Fault::new(1, FaultKind::PlainSlow, 0.2, 0.0);
    assert!((cost(with(fault, Shape::Data)) - 0.2 * 0.8).abs() < 0.02);
    let look_alikes = vec![LookAlike::HeavyLastStage(2.0, 2.0)];
    assert!(cost(Spec { look_alikes, ..with(fault, Shape::Pipeline { stages: 4 }) }) < 0.03);
    let half_rate = Fault::new(1, FaultKind::LinkRate, 0.02, 0.0);
    assert!((cost(with(half_rate, Shape::Data)) - 0.2).abs() < 0.02);
}

#[test]
fn jobs_are_drawn_as_the_benchmark_states() {
    let jobs: Vec<Spec> = (0..3000)
        .map(|seed| draw(Draw { seed, most_hosts: 1024, fault_sizes: Some((0.02, 0.5)) }))
        .collect();
    let share =
        |test: &dyn Fn(&Spec) -> bool| jobs.iter().filter(|job| test(job)).count() as f64 / 3000.0;
    assert!(jobs.iter().all(|job| (4..=1024).contains(&job.hosts.len())));
    assert!((share(&|job| job.hosts.len() < 64) - 0.5).abs() < 0.03);
    assert!((share(&|job| job.faults[0].size < 0.1) - 0.5).abs() < 0.03);
    assert!((share(&|job| !job.look_alikes.is_empty()) - 1.0 / 3.0).abs() < 0.03);
    for kind in FaultKind::ALL {
        assert!((share(&|job| job.faults[0].kind == kind) - 1.0 / 13.0).abs() < 0.015, "{kind:?}");
    }
}
