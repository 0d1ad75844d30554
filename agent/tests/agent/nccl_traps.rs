//! The plugin where real NCCL harms a job or misleads a plugin.

use crate::analyzer::Analyzer;
use crate::harness::{FAKE_CUDA, Host, NCCL_TRAPS, Process, cannot_run, plugin, succeed};
use laggard_ring::{Gap, Off, Reader, Record};
use laggard_telemetry::report::Untimed;
use std::process::Command;

fn play(arguments: &str) -> (Reader, String) {
    let host = Host::new("");
    let (mut rings, log) = host.rings_of(&mut host.nccl(&*NCCL_TRAPS, arguments));
    (rings.remove(0), log)
}

/// The finished calls of a ring that has lost none.
fn spans(ring: &mut Reader) -> Vec<Record> {
    let mut records = Vec::new();
    assert_eq!(ring.drain(&mut records), 0);
    records.retain(|record| record.end_ns.is_some());
    records
}

/// How many there are of the communicator with the trap, and of the sound one.
fn span_counts(ring: &mut Reader) -> [usize; 2] {
    let spans = spans(ring);
    [1, 2].map(|group| spans.iter().filter(|span| span.group == group).count())
}

#[test]
fn nccl_2_27_is_asked_for_nothing_unless_the_user_insists() {
    let (mut ring, log) = play("4 uneven");
    assert_eq!((ring.off(), spans(&mut ring)), (Some(Off::OldNccl), vec![]));
    assert!(log.contains("2.27") && log.contains("LAGGARD_NCCL_KERNEL_EVENTS=1"), "{log}");
    assert_eq!(play("4 pools 5").1.lines().count(), 1);

    let mut insisting = Host::new("").nccl(&*NCCL_TRAPS, "4 uneven");
    let output = insisting.env("LAGGARD_NCCL_KERNEL_EVENTS", "1").output().unwrap();
    assert_eq!(output.stderr, b"Proxy append mismatch\n");
    let (mut ring, log) = play("5 uneven");
    assert_eq!((ring.off(), spans(&mut ring).len(), &*log), (None, 1, ""));
}

#[test]
fn the_agent_says_why_the_plugin_is_off() {
    let host = Host::new("");
    let agent = host.start(&[]);
    let _job = Process::start(&mut host.nccl(&*NCCL_TRAPS, "4 uneven 600"));
    agent.await_value("missing source=nccl reason=plugin_off");
    assert!(agent.get("/healthz").contains("nccl") && host.log().contains("NCCL 2.27"));
    assert!(agent.values("processes").is_empty(), "another source may speak for the rank");
}

#[test]
fn a_job_with_little_shared_memory_runs_on_without_the_plugin() {
    if !Command::new("unshare").args(["--mount", "true"]).output().is_ok_and(|o| o.status.success())
    {
        return cannot_run("a /dev/shm of its own needs root and unshare");
    }
    for (size, communicators, off) in
        [("64m", 3, Some(Off::SharedMemory)), ("1g", 40, Some(Off::SharedMemory)), ("1g", 3, None)]
    {
        let host = Host::new("");
        let script = format!("mount -t tmpfs -o size={size} shm /dev/shm && exec \"$@\"");
        let mut job = host.nccl("unshare", "--mount sh -c");
        job.args([&script, "sh"]).arg(&*NCCL_TRAPS).args(["5", "pools"]);
        let (rings, log) = host.rings_of(job.arg(communicators.to_string()));
        assert_eq!((rings[0].off(), log.matches("/dev/shm").count()), (off, off.iter().count()));
    }
}

#[test]
fn rccl_is_refused_with_a_reason() {
    let host = Host::new("");
    std::fs::copy(&*FAKE_CUDA, host.path("librccl.so.1")).unwrap();
    let mut job = host.nccl(&*NCCL_TRAPS, "5 uneven");
    let (mut rings, log) = host.rings_of(job.env("LD_PRELOAD", host.path("librccl.so.1")));
    assert_eq!((rings[0].off(), spans(&mut rings[0])), (Some(Off::Rccl), vec![]));
    assert!(log.contains("RCCL"), "{log}");
}

#[test]
fn no_time_is_given_after_a_send_to_oneself_but_other_communicators_go_on() {
    let (mut ring, _) = play("5 self_send");
    assert_eq!(span_counts(&mut ring), [1, 9]);
    assert_eq!(Gap::ALL.map(|gap| ring.gaps(gap)), [11, 0]);
}

#[test]
fn replays_of_a_graph_are_timed_until_their_timers_repeat() {
    let (mut ring, _) = play("5 graph 0");
    assert_eq!((span_counts(&mut ring), Gap::ALL.map(|gap| ring.gaps(gap))), ([10, 0], [0, 0]));
    let (mut ring, _) = play("5 graph 1");
    assert_eq!((span_counts(&mut ring), ring.gaps(Gap::Untrusted)), ([1, 0], 10));
}

#[test]
fn an_all_to_all_is_one_call_however_wide() {
    for peers in [3, 64, 1000] {
        let (mut ring, _) = play(&format!("5 wide {peers}"));
        let (exchanges, others): (Vec<_>, Vec<_>) =
            spans(&mut ring).into_iter().partition(|span| span.group == 1);
        let describe =
            |it: &Record| (it.function.name(), it.seq, it.bytes, it.end_ns.unwrap() - it.start_ns);
        let width = |seq| if seq < 9 { peers } else { 1 };
        let expected = (0..10).map(|seq| ("AlltoAll", seq, 200 * width(seq), 2 * width(seq)));
        assert_eq!(Vec::from_iter(exchanges.iter().map(describe)), Vec::from_iter(expected));
        assert_eq!(others.len(), 10);
    }
}

#[test]
fn a_stage_keeps_its_neighbours_and_is_trusted_whatever_order_the_proxy_polls_in() {
    let (mut ring, _) = play("5 pipeline");
    let spans = spans(&mut ring);
    assert!(spans.iter().all(|span| ["Send", "Recv"].contains(&span.function.name())));
    assert_eq!((spans.len(), Gap::ALL.map(|gap| ring.gaps(gap))), (40, [0, 0]));
}

#[test]
fn a_rank_with_unseen_collectives_reports_that_and_no_time() {
    let (mut ring, _) = play("5 symmetric 0");
    assert_eq!((span_counts(&mut ring), ring.gaps(Gap::Unseen)), ([0, 10], 9));

    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url]);
    let log = succeed(&mut host.nccl(&*NCCL_TRAPS, "5 symmetric 3"));
    assert_eq!(log.matches("symmetric memory").count(), 1, "{log}");
    assert!(agent.await_value("dropped_total source=nccl reason=unseen") > 10.0);
    let jobs = analyzer.reports().into_iter().flat_map(|report| report.jobs);
    let ranks: Vec<_> = jobs.flat_map(|job| job.ranks).collect();
    assert!(ranks.iter().any(|rank| rank.untimed() == Untimed::UnseenCalls));
    assert!(ranks.iter().all(|rank| rank.tracks.is_empty()));
}

#[test]
fn each_gpu_of_a_process_has_a_ring_with_or_without_the_drivers_word() {
    for driver in [None, Some(("LD_PRELOAD", &*FAKE_CUDA))] {
        let host = Host::new("");
        let (rings, _) = host.rings_of(host.nccl(&*NCCL_TRAPS, "5 gpus 8").envs(driver));
        assert_eq!(rings.len(), 8);
        for (gpu, mut ring) in (0..).zip(rings) {
            let spans = spans(&mut ring);
            assert!(spans.len() == 20 && spans.iter().all(|span| span.group_rank == gpu));
            assert_eq!(ring.lane().gpu.is_some(), driver.is_some());
        }
    }
}

#[test]
fn each_gpu_of_a_process_is_a_rank_on_that_gpu() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let mut job = host.nccl(&*NCCL_TRAPS, "5 gpus 4 600");
    let job = Process::start(job.env("LD_PRELOAD", &*FAKE_CUDA).env("SLURM_JOB_ID", "7"));
    let uuid = "GPU-abababab-abab-abab-abab-abababababa";
    host.script(&format!("* count 4; * uuid {uuid}; * pids {}", job.0.id()));
    let _agent = host.start(&["--analyzer", &analyzer.url]);
    analyzer.await_report("a rank with steps on each GPU", |mut report| {
        let ranks = report.jobs.pop()?.ranks.into_iter().filter(|rank| !rank.tracks.is_empty());
        let mut gpus: Vec<_> = ranks.filter_map(|rank| Some((rank.number, rank.gpu?))).collect();
        gpus.sort_unstable();
        gpus.into_iter().map(|(_, gpu)| gpu).eq(0..4).then_some(())
    });
}

#[test]
fn the_plugin_needs_no_newer_glibc_than_libnccl() {
    let output = Command::new("objdump").arg("-p").arg(plugin()).output().expect("no objdump");
    let headers = String::from_utf8(output.stdout).unwrap();
    let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.split('.').next()?.parse::<u32>().ok();
    assert!(matches!(headers.split_whitespace().filter_map(minor).max(), Some(..=17)), "{headers}");
}
