//! The real nvml-wrapper path, on the fake library.

use crate::analyzer::Analyzer;
use crate::harness::{FAKE_NVML, Host, Process, wait_for};
use std::process::Command;

#[test]
fn a_throttled_gpu_is_reported_with_its_job_and_exported_in_base_units() {
    let environment = [("SLURM_JOB_ID", "7"), ("SLURM_RESTART_COUNT", "1"), ("SLURM_PROCID", "3")];
    let job = Process::start(Command::new("sleep").arg("600").envs(environment));
    let script = format!("* count 2; 1 throttle 0x220; 1 clock 900; 1 pids {}", job.0.id());
    let (host, analyzer) = (
        Host::new(&(script + "; 1 field_3 rate 1000; 1 field_138 5000000000")),
        Analyzer::start(None),
    );
    let agent = host.start(&["--analyzer", &analyzer.url]);
    let (gpus, share) = analyzer.await_report("a job with a waveform", |mut report| {
        let job = report.jobs.pop().filter(|job| job.gpu_wave.is_some())?;
        report.gpus[1].ecc_errors_per_s.and(report.gpus[1].sm_active).map(|_| (report.gpus, job))
    });
    assert_eq!((&*share.id, share.attempt, &*share.gpus), ("7", 1, &[1][..]));
    let [healthy, slow] = &gpus[..] else { panic!("{gpus:?}") };
    assert_eq!((healthy.thermal_throttle, healthy.loaded_clock_mhz), (Some(0.0), Some(1980.0)));
    assert_eq!(
        (&*slow.uuid, slow.loaded_clock_mhz, slow.power_w),
        ("GPU-fake-1", Some(900.0), Some(550.0))
    );
    assert!(
        slow.thermal_throttle.unwrap() >= 1.0 && slow.ecc_errors_per_s.unwrap() > 100.0,
        "{slow:?}"
    );
    for (query, value) in [
        ("gpu_job_info gpu=1 job_id=7 attempt=1 host=node-1", 1.0),
        ("gpu_sm_clock_hertz gpu=1", 9e8),
        ("gpu_tensor_active_ratio gpu=1", 0.5),
        ("gpu_throttle_reasons gpu=1", f64::from(0x220)),
        ("gpu_nvlink_bytes_total gpu=1 direction=tx", 5e9 * 1024.0),
    ] {
        assert_eq!(agent.await_value(query), value, "{query}");
    }
    drop(job);
    analyzer.await_report("the job to end", |report| report.jobs.is_empty().then_some(()));
    assert!(agent.values("gpu_job_info").is_empty());
}

#[test]
fn time_throttled_is_found_on_drivers_before_and_after_the_renumbering() {
    for driver in ["575.57.08", "580.65.06", "580.82.07"] {
        let host = Host::new(&format!("* driver {driver}; * throttle 0x80"));
        let agent = host.start(&[]);
        let seconds = |reason: &str| {
            agent.await_value(&format!("gpu_throttled_seconds_total reason={reason}"))
        };
        wait_for("time under the brake", || (seconds("power_brake") > 0.0).then_some(()));
        assert_eq!(seconds("hw_thermal"), 0.0);
    }
}

#[test]
fn drivers_before_575_give_thermal_time_alone_and_their_power_smoothing_is_no_throttling() {
    for driver in ["550.127.05", "570.148.08"] {
        let script = format!("* count 2; * driver {driver}; 1 throttle 0x20");
        let (host, analyzer) = (Host::new(&script), Analyzer::start(None));
        let agent = host.start(&["--analyzer", &analyzer.url]);
        let heat = || agent.await_value("gpu_throttled_seconds_total gpu=1 reason=sw_thermal");
        wait_for("time under heat", || (heat() > 1.0).then_some(()));
        assert_eq!(agent.values("gpu_throttled_seconds_total gpu=0"), [0.0, 0.0]);
        let gpu = analyzer.await_report("a GPU", |report| report.gpus.into_iter().next());
        assert_eq!((gpu.thermal_throttle, gpu.power_brake), (Some(0.0), Some(0.0)));
    }
}

#[test]
fn nvlink_errors_are_summed_over_the_links_of_hopper_and_blackwell() {
    let hopper = "0 field_163.3 5; 0 field_163.17 7; 0 field_161.9 rate 100; 0 field_162.1 2";
    let absent = [38, 45, 52, 59, 161, 162, 163].map(|id| format!("1 field_{id} error 3"));
    let blackwell = "1 field_213.4 3; 1 field_214.4 1; 1 field_215.4 4; 1 field_219.11 rate 100";
    let script = format!("* count 2; {hopper}; {}; {blackwell}", absent.join("; "));
    let (host, analyzer) = (Host::new(&script), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url]);
    let errors = |labels: &str| agent.await_value(&format!("gpu_nvlink_errors_total {labels}"));
    let counts = ["gpu=0 kind=crc_flit", "gpu=0 kind=recovery", "gpu=1 kind=recovery"].map(errors);
    assert_eq!(counts, [12.0, 2.0, 4.0]);
    analyzer.await_report("both rates", |report| {
        let rates = report.gpus.iter().filter_map(|gpu| gpu.nvlink_errors_per_s);
        (rates.filter(|&rate| rate > 50.0).count() == 2).then_some(())
    });

    // A link that stops answering keeps its count.
    host.script(&format!("{script}; 0 field_163.17 error 999; 0 field_163.3 6"));
    wait_for("one more", || (errors("gpu=0 kind=crc_flit") == 13.0).then_some(()));
}

#[test]
fn unsupported_and_impossible_values_are_absent_and_say_why() {
    let script = "* temperature 644245923; * utilization 4294967295; * field_3 9223372036854775792; \
                  * sm nan; * clock error 3; * power error 3; * xids error 4";
    let (host, analyzer) = (Host::new(script), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url]);
    for (name, reason) in [
        ("gpu_sm_active_ratio", "implausible"),
        ("gpu_temperature_celsius", "implausible"),
        ("gpu_utilization_ratio", "implausible"),
        ("gpu_sm_clock_hertz", "unsupported"),
        ("gpu_xid_errors_total", "no_permission"),
    ] {
        agent.await_value(&format!("missing device=0 signal={name} reason={reason}"));
        assert!(agent.values(name).is_empty());
    }
    assert!(agent.values("gpu_ecc_errors_total kind=corrected").is_empty());
    let gpu = analyzer.await_report("a GPU", |mut report| report.gpus.pop());
    assert_eq!(
        [gpu.temperature_c, gpu.utilization, gpu.sm_active, gpu.ecc_errors_per_s],
        [None; 4]
    );
    assert_eq!(gpu.power_w, Some(500.0));
}

#[test]
fn a_counter_reset_makes_no_spike_and_xids_are_counted_once() {
    let (host, analyzer) = (Host::new("* field_94 1000000; * xids 31"), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url]);
    analyzer.await_report("a rate", |report| report.gpus.first()?.pcie_replays_per_s);
    host.script("* field_94 0; * xids 31 31 48");
    analyzer.await_report("an XID", |report| report.gpus.first()?.xids.contains(&48).then_some(()));
    analyzer.await_report("a rate", |report| report.gpus.first()?.pcie_replays_per_s);
    let gpus = analyzer.reports().into_iter().flat_map(|report| report.gpus);
    assert!(gpus.filter_map(|gpu| gpu.pcie_replays_per_s).all(|rate| rate == 0.0));
    assert_eq!(agent.values("gpu_xid_errors_total"), [2.0, 1.0]);
}

#[test]
fn a_lost_or_hung_gpu_is_withdrawn_and_everything_else_goes_on() {
    let (host, analyzer) = (Host::new("* count 4"), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url]);
    agent.await_value("gpu_power_watts gpu=3");
    let threads =
        || std::fs::read_dir(format!("/proc/{}/task", agent.process.0.id())).unwrap().count();
    let before = threads();
    let await_gpus = |expected: &[u32]| {
        analyzer.await_report("the working GPUs", |report| {
            let listed = report.gpus.iter().map(|gpu| gpu.index).eq(expected.iter().copied());
            (listed && report.ports.len() == 1).then_some(report.gpus)
        })
    };
    host.script("* count 4; 1 clock hang; 2 all error 15");
    agent.await_value("missing source=gpu device=1 reason=hung");
    agent.await_value("missing source=gpu device=2 reason=gpu_lost");
    assert_eq!(await_gpus(&[0, 3])[1].uuid, "GPU-fake-3");
    assert_eq!(
        (agent.values("gpu_temperature_celsius").len(), agent.values("gpus")),
        (2, vec![4.0])
    );
    assert!(agent.get("/healthz").contains("gpu 1: hung"));
    wait_for("one more thread, and no pile", || (threads() == before + 1).then_some(()));

    host.script("* count 4");
    await_gpus(&[0, 1, 2, 3]);
    wait_for("the spare thread to end", || (threads() == before).then_some(()));
}

#[test]
fn a_driver_that_comes_goes_and_hangs_is_followed_and_never_holds_up_an_exit() {
    let host = Host::new("* init error 18");
    let agent = host.start(&[]);
    agent.await_value("missing source=nvml reason=driver_mismatch");
    host.script("");
    agent.await_value("gpu_power_watts");
    host.script("0 all error 9; * init error 9");
    agent.await_value("missing source=nvml reason=no_driver");
    host.script("* uuid GPU-new");
    agent.await_value("gpu_power_watts uuid=GPU-new-0");
    assert!(agent.values("gpu_info uuid=GPU-fake-0").is_empty());
    assert!(agent.terminate().success());

    host.script("* init hang");
    let agent = host.start(&[]);
    assert_eq!(agent.await_value("port_bytes_total direction=tx"), 100.0);
    assert_eq!(agent.values("source_up source=nvml"), [0.0]);
    assert!(agent.terminate().success());
}

#[test]
fn a_library_that_comes_late_under_a_driver_root_is_found() {
    let host = Host::new("");
    let root = host.path("driver");
    let agent =
        host.start(&["--nvml-library", "absent.so", "--driver-root", root.to_str().unwrap()]);
    agent.await_value("missing source=nvml reason=no_library");
    std::fs::create_dir_all(root.join("usr/lib64")).unwrap();
    std::os::unix::fs::symlink(&*FAKE_NVML, root.join("usr/lib64/libnvidia-ml.so.1")).unwrap();
    agent.await_value("gpu_power_watts");
}

#[test]
fn an_agent_that_cannot_reach_a_loaded_driver_exits_to_be_made_again_and_no_other_does() {
    let [blind, seeing] = ["* init error 9", ""].map(Host::new);
    let start = |host: &Host| {
        let procfs = host.path("proc");
        host.start(&["--exit-without-gpus", "1", "--procfs", procfs.to_str().unwrap()])
    };
    seeing.write("proc/driver/nvidia/version", "");
    let (mut agent, mut other) = (start(&blind), start(&seeing));
    std::thread::sleep(std::time::Duration::from_secs(4));
    assert_eq!(agent.process.0.try_wait().unwrap(), None, "there is no driver yet");
    blind.write("proc/driver/nvidia/version", "");
    assert_eq!(wait_for("an exit", || agent.process.0.try_wait().unwrap()).code(), Some(1));
    assert!(blind.log().contains("--exit-without-gpus"));
    assert_eq!(other.process.0.try_wait().unwrap(), None);
}

#[test]
fn pids_from_another_namespace_are_given_no_job() {
    let host = Host::new("* driver 535.104.05; * pids 1");
    host.write("proc/1/ns/net", "");
    std::os::unix::fs::symlink("pid:[4026532999]", host.path("proc/1/ns/pid")).unwrap();
    let agent = host.start(&["--procfs", host.path("proc").to_str().unwrap()]);
    agent.await_value("missing signal=gpu_processes reason=other_pid_namespace");
}
