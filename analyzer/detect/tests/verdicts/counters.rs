use crate::{Run, job, judge, judge_with, play};
use laggard_detect::Config;
use laggard_detect::result::{Cause, Verdict};
use laggard_simulator::{Fault, FaultKind, Job, LookAlike, Sensors, Shape, Spec};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::{Batch, Host};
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
