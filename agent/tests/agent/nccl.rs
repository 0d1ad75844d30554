//! The plugin through its C interface, alone and behind real agents.

use crate::analyzer::Analyzer;
use crate::harness::{FAKE_NCCL, Host, Process, cannot_run, now_s, plugin, succeed, wait_for};
use laggard_ring::Record;
use std::collections::BTreeMap;
use std::process::Command;

const INSIST: &str = "LAGGARD_NCCL_KERNEL_EVENTS";

/// What the stand-in leaves in its ring, and how much was lost.
fn play(arguments: &str) -> (Vec<Record>, u64) {
    let host = Host::new("");
    let (mut rings, _) = host.rings_of(host.nccl(&*FAKE_NCCL, arguments).env(INSIST, "1"));
    assert_eq!(rings.len(), 1, "it must offer once");
    let mut records = Vec::new();
    let lost = rings[0].drain(&mut records);
    (records, lost)
}

#[test]
fn every_order_of_events_gives_the_right_span_or_none() {
    for version in [4, 5] {
        let (records, lost) = play(&format!("{version} orders"));
        assert!(lost == 0 && records.iter().all(|r| (r.group_rank, r.group_size) == (2, 4)));
        assert_eq!(records.iter().filter(|record| record.group == 2).count(), 3);
        let last_words: BTreeMap<_, _> = records
            .iter()
            .map(|r| ((r.group, r.function.name(), r.peer, r.seq), (r.bytes, r.start_ns, r.end_ns)))
            .collect();
        let whole = (4 << 20, 100, Some(200));
        let expected = [
            ((1, "ReduceScatter", 0, 7), (8 << 20, 100, Some(200))),
            ((1, "", 0, 8), (1 << 20, 300, Some(400))),
            ((2, "AllReduce", 0, 0), (4 << 20, 100, Some(231))),
            ((3, "Send", 3, 0), (200, 100, Some(200))),
            ((3, "Send", 3, 1), (200, 100, Some(200))),
            ((3, "Recv", 3, 0), (200, 100, Some(200))),
            ((3, "Send", 1, 0), (200, 100, Some(200))),
            ((4, "AllReduce", 0, 1), whole),
            ((4, "AllReduce", 0, 2), (4 << 20, 300, None)),
            ((5, "AllReduce", 0, 0), whole),
            ((6, "AllReduce", 0, 0), (4 << 20, 50, None)),
            ((6, "AllReduce", 0, 32_768), whole),
            ((7, "AllReduce", 0, 0), whole),
            ((8, "AllReduce", 0, 0), whole),
            ((9, "AllReduce", 0, 0), whole),
        ];
        assert_eq!(last_words, expected.into());
    }
}

#[test]
fn callbacks_from_eight_threads_make_no_system_call_and_allocate_nothing() {
    for version in [4, 5] {
        let (records, lost) = play(&format!("{version} sealed 1000"));
        let spans = records.iter().filter_map(|record| Some(record.end_ns? - record.start_ns));
        assert_eq!((Vec::from_iter(spans), lost), (vec![500; 4000], 0));
    }
}

#[test]
fn with_no_agent_or_a_stalled_one_the_job_runs_on_and_the_loss_is_counted() {
    let host = Host::new("");
    succeed(&mut host.nccl(&*FAKE_NCCL, "5 sealed 4000"));
    let (records, lost) = play("5 sealed 4000");
    // A writer that was overtaken by a whole lap spoils one record.
    assert!(lost >= 32_000 - laggard_ring::CAPACITY && records.len() as u64 + lost <= 32_000);
}

#[test]
fn valgrind_finds_no_fault() {
    if Command::new("valgrind").arg("--version").output().is_err() {
        return cannot_run("valgrind is not installed");
    }
    let host = Host::new("");
    for arguments in ["4 orders", "5 threads 200"] {
        let options = "-q --error-exitcode=9 --leak-check=full --errors-for-leak-kinds=definite";
        let mut valgrind = host.nccl("valgrind", options);
        succeed(valgrind.env(INSIST, "1").arg(&*FAKE_NCCL).args(arguments.split(' ')));
    }
}

#[test]
fn a_rank_in_a_container_is_tied_to_its_gpu_and_job_by_a_late_agent_and_others_are_kept_out() {
    let contained = |uid| format!("--pid --net --ipc --mount-proc --kill-child -S {uid} -G {uid}");
    let host = Host::new("");
    if !host.nccl("unshare", &contained(1)).arg("true").output().is_ok_and(|o| o.status.success()) {
        return cannot_run("making namespaces needs root and unshare");
    }
    std::fs::copy(&*FAKE_NCCL, host.path("nccl")).unwrap();
    std::fs::copy(plugin(), host.path("plugin.so")).unwrap();
    let start = |uid: u32, rank: u32| {
        let mut command = host.nccl("unshare", &contained(uid));
        command
            .arg(host.path("nccl"))
            .args(format!("5 rank {rank} 2 -1 {} 600 -1", now_s()).split(' '));
        command.env("NCCL_PROFILER_PLUGIN", host.path("plugin.so"));
        Process::start(command.env("SLURM_JOB_ID", "7").env("RANK", rank.to_string()))
    };
    let job = start(61_001, 1);
    let pid: u32 = wait_for("the rank's PID", || {
        let children = std::fs::read_dir("/proc").unwrap().flatten().filter_map(|entry| {
            let status = std::fs::read_to_string(entry.path().join("status")).ok()?;
            status.contains(&format!("PPid:\t{}\n", job.0.id())).then(|| entry.file_name())
        });
        children.last()?.to_str()?.parse().ok()
    });
    host.script(&format!("* count 2; 1 pids {pid}"));
    for _restart in 0..2 {
        let analyzer = Analyzer::start(None);
        let agent = host.start(&["--analyzer", &analyzer.url]);
        let share = analyzer.await_report("the rank", |mut report| {
            report
                .jobs
                .pop()
                .filter(|job| job.ranks.iter().any(|r| r.gpu.is_some() && !r.tracks.is_empty()))
        });
        assert_eq!((&*share.id, share.ranks[0].number, share.ranks[0].gpu), ("7", 1, Some(1)));
        let _other_user = start(61_002, 0);
        agent.await_value("dropped_total source=nccl reason=another_users_job");
        assert_eq!(agent.values("processes"), [1.0]);
    }
}
