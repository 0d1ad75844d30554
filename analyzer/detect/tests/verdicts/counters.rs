use crate::{Run, job, judge, judge_with, play};
use laggard_detect::result::{Cause, Document, Verdict};
use laggard_detect::{Config, Replay};
use laggard_simulator::{
    Fault, FaultKind, Job, LookAlike, Sensors, Shape, Sharding, Spec, true_slowdown,
};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host, Report};
use laggard_telemetry::sample::{GpuSample, JobRef, throttle};

fn without_timings(spec: Spec, for_s: u32) -> Run {
    play(Spec { timings: false, ..spec }, for_s)
}

#[test]
fn every_kind_of_fault_is_named_with_its_cause() {
    use FaultKind::*;
    for kind in FaultKind::ALL {
        let run = without_timings(job(8, &[Fault::new(5, kind, 0.25, 90.0)]), 220);
        let cause = match kind {
            PlainSlow => Cause::Compute,
            CpuContention => Cause::Cpu,
            StarvedInput => Cause::Input,
            LinkRate | LinkErrors | Congestion | DeadPort => Cause::Network,
            _ => Cause::Gpu,
        };
        assert_eq!(run.accused(), ["node-5"], "{kind:?}");
        let suspect = &run.last().suspects[0];
        let physical = !matches!(kind, PlainSlow | StarvedInput);
        assert_eq!((suspect.cause, suspect.physical_evidence), (cause, physical), "{kind:?}");
    }
}

#[test]
fn a_fault_of_thirty_minutes_keeps_its_verdict() {
    for kind in [FaultKind::PlainSlow, FaultKind::LinkErrors] {
        let fault = Fault { end_s: 1900.0, ..Fault::new(2, kind, 0.2, 100.0) };
        let run = without_timings(job(6, &[fault]), 2100);
        run.keeps(Verdict::Straggler, 200.0, 1900.0);
        run.keeps(Verdict::Healthy, 2040.0, 2100.0);
    }
}

#[test]
fn harmless_wear_is_a_finding() {
    let run =
        without_timings(Spec { look_alikes: vec![LookAlike::HarmlessWear], ..job(6, &[]) }, 700);
    run.keeps(Verdict::Healthy, 60.0, 700.0);
    assert!(run.last().findings.iter().any(|finding| finding.host == "node-5"));
}

#[test]
fn averaged_power_does_not_pass_for_health() {
    let spec = Spec { sensors: Sensors::AveragedPower, ..job(6, &[]) };
    without_timings(spec, 200).keeps(Verdict::Unknown, 10.0, 200.0);
}

/// Eight GPUs a host, which `read` gives by host, index and time.
fn sampled(hosts: usize, read: impl Fn(usize, u32, f64) -> GpuSample) -> Run {
    let mut agents: Vec<Summariser> = (0..hosts).map(|_| Summariser::default()).collect();
    judge(400, |now_s| {
        let batch = |(host, agent): (usize, &mut Summariser)| {
            agent.set_host_job(Some(JobRef { id: "4711".into(), attempt: 0 }));
            for time_s in (1..=50).map(|tenth| now_s - 5.0 + f64::from(tenth) / 10.0) {
                (0..8).for_each(|gpu| {
                    agent.gpu(gpu, &GpuSample { time_s, ..read(host, gpu, time_s) })
                });
            }
            let host = Host { name: format!("node-{host}"), ..Host::default() };
            Batch { host, sent_s: now_s, reports: vec![agent.cut(now_s)] }
        };
        agents.iter_mut().enumerate().map(batch).collect()
    })
}

/// As seen on real H100 hosts: two stages 15% apart in power and 13% in activity, local rank 0 less
/// active, the power cap throughout, and checkpoints in which all but one GPU spin at 150 W.
fn healthy_h100(host: usize, gpu: u32, time_s: f64) -> GpuSample {
    let saving = time_s % 150.0 > 130.0;
    let working = !saving && time_s % 3.6 > 0.25;
    let (power, activity) = if host % 2 == 1 { (0.85, 0.87) } else { (1.0, 1.0) };
    let activity = activity * if gpu == 0 { 0.89 + 0.05 * (host % 3) as f32 / 2.0 } else { 1.0 };
    let dropout = ((time_s * 10.0) as u32 + 7 * gpu).is_multiple_of(53);
    GpuSample {
        time_s,
        power_w: Some(if saving { 150.0 } else { 550.0 * power }),
        sm_clock_mhz: Some(1900.0 - 8.0 * gpu as f32),
        utilization: Some(if saving && (host, gpu) == (0, 0) { 0.04 } else { 1.0 }),
        sm_active: Some(if working { 0.85 * activity } else { 0.12 }),
        tensor_active: Some(if working && !dropout { 0.5 * activity } else { 0.01 }),
        throttle_reasons: Some(throttle::SOFTWARE_POWER_CAP),
    }
}

#[test]
fn what_healthy_h100_hosts_do_raises_no_suspect() {
    for hosts in [1, 2, 3, 4, 8] {
        let run = sampled(hosts, healthy_h100);
        assert!(run.accused().is_empty(), "{hosts} hosts: {:?}", run.accused());
        let step_s = run.last().step_time_s.unwrap();
        assert!((step_s / 3.6 - 1.0).abs() < 0.05, "{step_s}");
    }
}

#[test]
fn a_lone_host_is_unknown_unless_its_own_gpus_show_a_fault() {
    sampled(1, healthy_h100).keeps(Verdict::Unknown, 10.0, 400.0);
    let throttled = |host, gpu, time_s| {
        let hot = GpuSample {
            sm_clock_mhz: Some(1380.0),
            throttle_reasons: Some(throttle::SOFTWARE_THERMAL),
            ..healthy_h100(host, gpu, time_s)
        };
        if gpu == 3 { hot } else { healthy_h100(host, gpu, time_s) }
    };
    let run = sampled(1, throttled);
    assert_eq!(
        (run.last().suspects[0].cause, &run.last().suspects[0].gpus[..]),
        (Cause::Gpu, &[3][..])
    );
}

#[test]
fn a_clock_that_falls_is_named_where_the_samples_show_no_steps() {
    let flat = |host, gpu, time_s| {
        let hot = (host, gpu) == (2, 5) && time_s > 100.0;
        GpuSample {
            sm_clock_mhz: Some(if hot { 1380.0 } else { 1930.0 }),
            throttle_reasons: Some(if hot { throttle::SOFTWARE_THERMAL } else { 0 }),
            ..healthy_h100(0, 1, 1.0)
        }
    };
    let run = sampled(4, flat);
    run.keeps(Verdict::Straggler, 130.0, 400.0);
    assert_eq!(run.accused(), ["node-2"]);
}

#[test]
fn the_two_replicas_of_a_heavy_stage_are_not_accused() {
    for seed in 0..6 {
        let (shape, look_alikes) =
            (Shape::Pipeline { stages: 8 }, vec![LookAlike::HeavyLastStage(1.8, 1.3)]);
        let spec =
            Spec { shape, look_alikes, seed, step_s: 1.5 + 1.5 * seed as f64, ..job(16, &[]) };
        assert!(without_timings(spec, 200).accused().is_empty(), "{seed}");
    }
    // Its steps are so short that power readings miss most of the waits within them.
    let spec = Spec {
        shape: Shape::Pipeline { stages: 4 },
        look_alikes: vec![LookAlike::HeavyLastStage(1.89, 1.341)],
        sensors: Sensors::Power,
        step_s: 1.413,
        transfer_share: 0.323,
        hosts_per_switch: 4,
        ..Spec::new("4711", "node", 8)
    };
    assert!(without_timings(spec, 300).accused().is_empty());
}

#[test]
fn a_link_that_is_slow_from_the_start_is_named_within_a_short_window() {
    let spec = job(8, &[Fault::new(5, FaultKind::LinkRate, 0.25, 0.0)]);
    let mut job = Job::new(Spec { timings: false, ..spec });
    let config = Config { window_s: 40.0, recovery_s: 20.0, ..Config::default() };
    config.check().unwrap();
    assert_eq!(judge_with(config, 150, |now_s| job.advance(now_s)).accused(), ["node-5"]);
}

/// Plays a job, and lets `edit` change each report, given the number of its host and the time.
fn edited(spec: Spec, for_s: u32, edit: impl Fn(usize, f64, &mut Report)) -> Run {
    let mut job = Job::new(spec);
    judge(for_s, |now_s| {
        let mut batches = job.advance(now_s);
        for (host, batch) in batches.iter_mut().enumerate() {
            batch.reports.iter_mut().for_each(|report| edit(host, now_s, report));
        }
        batches
    })
}

#[test]
fn a_host_that_also_sends_logs_over_a_slower_port_is_healthy() {
    for timings in [true, false] {
        let look_alikes = vec![LookAlike::ManagementPort { busy_host: Some(3) }];
        let run = play(Spec { timings, look_alikes, ..job(6, &[]) }, 200);
        run.keeps(Verdict::Healthy, 80.0, 200.0);
        assert_eq!(run.last().findings, []);
    }
}

#[test]
fn errors_on_a_management_port_are_no_symptom() {
    let look_alikes = vec![LookAlike::ManagementPort { busy_host: Some(3) }];
    let spec = Spec { timings: false, look_alikes, ..job(6, &[]) };
    let run = edited(spec, 100, |host, _, report| {
        let management = report.ports.iter_mut().filter(|port| host == 3 && port.name == "eth0");
        management.for_each(|port| port.errors_per_s = Some(500.0));
    });
    assert_eq!(run.last().findings, []);
}

#[test]
fn the_host_that_waits_to_send_to_a_slow_link_is_only_a_finding() {
    let spec = Spec { timings: false, ..job(6, &[Fault::new(4, FaultKind::LinkRate, 0.25, 90.0)]) };
    let run = edited(spec, 220, |host, now_s, report| {
        let ticks = if host == 3 && now_s > 90.0 { 4e7 } else { 2e3 };
        report.ports.iter_mut().for_each(|port| port.transmit_wait_per_s = Some(ticks));
    });
    assert_eq!(run.accused(), ["node-4"]);
    let [finding] = &run.last().findings[..] else { panic!("{:?}", run.last().findings) };
    assert!(finding.host == "node-3" && finding.text.contains("waits to send"), "{finding:?}");
}

#[test]
fn a_thermal_flag_at_a_normal_clock_is_no_evidence_against_a_starved_gpu() {
    for timings in [true, false] {
        let spec =
            Spec { timings, ..job(6, &[Fault::new(4, FaultKind::StarvedInput, 0.25, 90.0)]) };
        let run = edited(spec, 220, |host, _, report| {
            let warm = report.gpus.iter_mut().filter(|_| host == 4);
            warm.for_each(|gpu| gpu.thermal_throttle = Some(0.2));
        });
        let suspect = &run.last().suspects[0];
        assert_eq!((suspect.cause, suspect.physical_evidence), (Cause::Input, false));
        assert!(suspect.evidence.iter().any(|line| line.contains("thermally")), "{suspect:?}");
    }
}

#[test]
fn a_throttle_flag_with_no_clock_and_no_slowdown_is_only_a_finding() {
    let flagged = |host, gpu, time_s| GpuSample {
        sm_clock_mhz: None,
        throttle_reasons: Some(if (host, gpu) == (2, 5) { throttle::SOFTWARE_THERMAL } else { 0 }),
        ..healthy_h100(host, gpu, time_s)
    };
    let run = sampled(4, flagged);
    assert!(run.accused().is_empty(), "{:?}", run.accused());
    assert_eq!(run.last().findings[0].host, "node-2");
}

#[test]
fn a_gpu_that_has_always_idled_is_named_unless_it_is_the_jobs_first() {
    let starved = |host| {
        let fault = Fault { gpu: Some(0), ..Fault::new(host, FaultKind::StarvedInput, 0.25, 0.0) };
        without_timings(job(6, &[fault]), 200)
    };
    let first = starved(0);
    assert!(first.accused().is_empty(), "{:?}", first.accused());
    assert_eq!(first.last().verdict, Verdict::Workload);
    assert_eq!(first.last().why("node-0").rule, "first_rank_logs");
    assert_eq!(starved(3).accused(), ["node-3"]);
}

#[test]
fn a_replay_dates_a_host_that_was_named_twice_from_its_first_spell() {
    let twice = |_, gpu, time_s| {
        let is_low = gpu == 0 && !(100.0..300.0).contains(&time_s);
        let healthy = healthy_h100(0, 1, 1.0);
        if is_low { GpuSample { sm_clock_mhz: Some(1380.0), ..healthy } } else { healthy }
    };
    let run = sampled(1, twice);
    run.keeps(Verdict::Unknown, 200.0, 290.0);
    assert!(run.last().suspects[0].onset_after_s >= 290.0);
    let mut replay = Replay::default();
    run.results.into_iter().for_each(|(_, job)| replay.record(Document { jobs: vec![job] }));
    let suspect = replay.finish().jobs.remove(0).suspects.remove(0);
    assert!(suspect.onset_after_s <= suspect.flagged_after_s && suspect.flagged_after_s < 100.0);
}

#[test]
fn counters_too_noisy_to_show_a_straggler_of_ten_percent_do_not_pass_for_health() {
    let look_alikes = vec![LookAlike::UnevenBatches(0.4)];
    let spec = Spec { step_s: 9.0, look_alikes, ..job(6, &[]) };
    without_timings(spec, 300).keeps(Verdict::Unknown, 10.0, 300.0);
}

#[test]
fn a_slow_gpu_is_priced_under_overlap_and_in_long_steps() {
    for (shape, step_s) in [(Shape::Fsdp(Sharding::new(8)), 2.0), (Shape::Data, 30.0)] {
        let fault = Fault { gpu: Some(1), ..Fault::new(4, FaultKind::Thermal, 0.25, 250.0) };
        let spec = Spec { shape, step_s, ..job(6, &[fault]) };
        let cost = true_slowdown(&spec, 4, 250.0, 800.0);
        let run = without_timings(spec, 800);
        assert_eq!(run.accused(), ["node-4"], "{shape:?}");
        let said = run.last().suspects[0].job_slowdown.unwrap();
        assert!((said - cost).abs() < 0.03, "{shape:?}: {said} for {cost}");
    }
}

#[test]
fn a_low_clock_shows_in_readings_that_are_half_a_minute_apart() {
    let spec = Spec { timings: false, ..job(4, &[Fault::new(2, FaultKind::Thermal, 0.3, 0.0)]) };
    let run = edited(spec, 200, |_, now_s, report| {
        report.jobs.iter_mut().for_each(|share| share.gpu_wave = None);
        (report.ports, report.port_wave) = (Vec::new(), None);
        report.gpus.retain(|_| now_s % 30.0 == 0.0);
    });
    run.keeps(Verdict::Straggler, 70.0, 200.0);
    assert_eq!(run.accused(), ["node-2"]);
}

#[test]
fn the_busiest_of_eight_experts_with_no_replicas_is_not_accused() {
    for seed in 0..24 {
        let (shape, look_alikes) = (Shape::AllToAll { width: 8 }, vec![LookAlike::HotExperts(0.4)]);
        let spec = Spec { shape, look_alikes, seed, gpus_per_host: 1, step_s: 1.4, ..job(8, &[]) };
        assert!(without_timings(spec, 150).accused().is_empty(), "{seed}");
    }
}

#[test]
fn a_gpu_that_has_always_computed_longest_is_named_in_a_data_parallel_job() {
    // Whether the extra time shows as tensor cycles or not differs from job to job.
    for seed in 0..6 {
        let fault = Fault { gpu: Some(1), ..Fault::new(5, FaultKind::PlainSlow, 0.15, 0.0) };
        let spec = Spec { seed, step_s: 2.0, ..job(8, &[fault]) };
        assert_eq!(without_timings(spec, 150).accused(), ["node-5"], "{seed}");
    }
}
