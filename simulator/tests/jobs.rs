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
    assert!(share(&|job| job.hosts.len() >= 64) > 0.3);
    assert!((share(&|job| job.faults[0].size < 0.1) - 0.5).abs() < 0.03);
    assert!(jobs.iter().all(|job| (0.04..=100.0).contains(&job.step_s)));
    assert!(share(&|job| job.step_s < 0.1) > 0.005 && share(&|job| job.step_s > 50.0) > 0.01);
    assert!(jobs.iter().any(|job| matches!(job.shape, Shape::Ddp { buckets: 1000, .. })));
    assert!(jobs.iter().any(|job| job.shape == Shape::AllToAll { width: 256 }));
    for name in Spec::SHAPE_NAMES {
        assert!(share(&|job| job.shape_name() == name) > 0.05, "{name}");
    }
    let look_alikes = jobs.iter().flat_map(|job| &job.look_alikes).map(|like| like.name());
    assert_eq!(look_alikes.collect::<std::collections::BTreeSet<_>>().len(), 18);
    for kind in FaultKind::ALL {
        assert!((share(&|job| job.faults[0].kind == kind) - 1.0 / 13.0).abs() < 0.015, "{kind:?}");
    }
}

fn like(look_alike: LookAlike) -> Spec {
    Spec { look_alikes: vec![look_alike], ..Spec::new("1", "node", 4) }
}

#[test]
fn an_elastic_restart_leaves_the_departed_hosts_without_the_job() {
    let batches =
        at_a_minute(like(LookAlike::ElasticRestart { at_s: 10.0, hosts: 2, keeps_batch: true }));
    let ranks = |batch: &Batch| batch.reports[0].jobs.iter().map(|job| job.ranks.len()).sum();
    assert_eq!(batches.iter().map(ranks).collect::<Vec<usize>>(), [8, 8, 0, 0]);
    assert!(batches[3].reports[0].jobs.is_empty());
    assert_eq!(batches[0].reports[0].jobs[0].attempt, 0);
}

#[test]
fn a_busy_management_port_carries_a_tenth_of_a_training_port() {
    let batches = at_a_minute(like(LookAlike::ManagementPort { busy_host: Some(1) }));
    let share = |host: usize| {
        let ports = &batches[host].reports[0].ports;
        let sent = |name| ports.iter().find(|port| port.name == name).unwrap().tx_bytes_per_s;
        sent("eth0").unwrap() / sent("mlx5_0").unwrap()
    };
    assert!(share(0) < 0.001 && (0.07..0.13).contains(&share(1)), "{}", share(1));
}

#[test]
fn a_fast_clock_stretches_its_own_hosts_reports() {
    let batches = at_a_minute(like(LookAlike::ClockRate { host: 1, rate: 1.08 }));
    let length_s = |host: usize| batches[host].reports[0].end_s - batches[host].reports[0].start_s;
    assert!((length_s(0) - 5.0).abs() < 1e-6 && (length_s(1) - 5.4).abs() < 1e-6);
}

#[test]
fn a_silent_link_costs_time_and_moves_no_counter() {
    let spec = with(Fault::new(1, FaultKind::SilentLink, 0.2, 0.0), Shape::Data);
    assert!((true_slowdown(&spec, 1, 0.0, 100.0) - 0.2).abs() < 0.02);
    let port = &at_a_minute(spec)[1].reports[0].ports[0];
    assert_eq!((port.link_rate_bps, port.errors_per_s), (Some(400e9), Some(0.0)));
}
