//! What the agent and the plugin cost: `cargo bench -p laggard-agent [-- PART...]`.
//!
//! The parts are `callbacks`, `counters`, `timings` and `jobs`. It exits 1 if a target is missed.

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/agent/analyzer.rs"]
mod analyzer;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/agent/harness.rs"]
mod harness;

use analyzer::Analyzer;
use harness::{Agent, FAKE_NCCL, Host, Process, now_s, wait_for};
use std::collections::HashSet;
use std::fs::{File, read_to_string};
use std::os::unix::fs::FileExt;
use std::process::ExitCode;
use std::time::Duration;

const WARM_UP: Duration = Duration::from_secs(10);
const SCRAPE_EVERY: Duration = Duration::from_secs(15);
const SCRAPES: u32 = 4;

/// A figure's name, value and the most that it may be.
type Figure = (String, f64, f64);

/// A host with 8 busy GPUs and 8 ports, with all their counters.
fn full_host() -> Host {
    let host = Host::new(
        "* count 8; * power wave 610000 150000 1.013 0.8; * sm wave 83 15 1.013 0.8; \
         * tensor wave 57 1 1.013 0.8",
    );
    for port in 0..8 {
        host.add_port(&format!("mlx5_{port}"));
        let standard = "symbol_error port_rcv_errors port_rcv_remote_physical_errors link_downed \
                        link_error_recovery local_link_integrity_errors port_xmit_wait \
                        excessive_buffer_overrun_errors port_xmit_discards";
        let vendor =
            "packet_seq_err local_ack_timeout_err rx_icrc_encapsulated np_cnp_sent rp_cnp_handled";
        for (folder, names) in [("counters", standard), ("hw_counters", vendor)] {
            for name in names.split(' ') {
                host.write(
                    &format!("sys/class/infiniband/mlx5_{port}/ports/1/{folder}/{name}"),
                    "1",
                );
            }
        }
    }
    host
}

/// Sends uneven traffic through every port for `time`, so that reports compress as real ones do.
fn carry_traffic(host: &Host, time: Duration) {
    let open = |index: u32| {
        let name = ["port_xmit_data", "port_rcv_data"][index as usize % 2];
        let path = format!("sys/class/infiniband/mlx5_{}/ports/1/counters/{name}", index / 2);
        File::options().write(true).open(host.path(&path)).unwrap()
    };
    let (files, until_s) = (Vec::from_iter((0..16).map(open)), now_s() + time.as_secs_f64());
    while now_s() < until_s {
        for file in &files {
            let words = (now_s() * 1e6) as u64 * 100 + rand::random_range(0..4_000_000);
            file.write_all_at(words.to_string().as_bytes(), 0).unwrap();
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn cpu_s(agent: &Agent) -> f64 {
    let threads = std::fs::read_dir(format!("/proc/{}/task", agent.process.0.id())).unwrap();
    let times =
        threads.map(|thread| read_to_string(thread.unwrap().path().join("schedstat")).unwrap());
    times.map(|text| text.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e9).sum()
}

fn peak_mib(agent: &Agent) -> f64 {
    let status = read_to_string(format!("/proc/{}/status", agent.process.0.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Percent of a core, peak MiB and KiB sent a second, with `ranks` making `per_s` calls each.
fn measure(ranks: u32, per_s: u32) -> [f64; 3] {
    let (host, analyzer) = (full_host(), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url, "--report-interval", "5", "--job", "j"]);
    let start =
        |rank| Process::start(&mut host.nccl(&*FAKE_NCCL, &format!("5 load {rank} {per_s} 200")));
    let _ranks: Vec<_> = (0..ranks).map(start).collect();
    carry_traffic(&host, WARM_UP);
    let totals = || {
        let sum = |query| agent.values(query).iter().sum::<f64>();
        [sum("pushed_bytes_total"), sum("calls_total"), now_s(), cpu_s(&agent)]
    };
    let before = totals();
    for _ in 0..SCRAPES {
        carry_traffic(&host, SCRAPE_EVERY);
        agent.get("/metrics");
    }
    let after = totals();
    let [bytes, calls, seconds, cpu_s] = std::array::from_fn(|index| after[index] - before[index]);
    assert!(calls >= 0.98 * f64::from(ranks * per_s) * seconds, "only {calls} calls were taken");
    assert_eq!(agent.values("dropped_total").iter().sum::<f64>(), 0.0);
    let last = analyzer.reports().pop().unwrap();
    assert_eq!(
        (last.gpus.len(), last.ports.len(), last.jobs[0].ranks.len()),
        (8, 8, ranks as usize)
    );
    [100.0 * cpu_s / seconds, peak_mib(&agent), bytes / seconds / 1024.0]
}

fn callbacks() -> Vec<Figure> {
    let host = Host::new("");
    let figure = |channels| {
        let run =
            || host.nccl(&*FAKE_NCCL, &format!("5 bench {channels}")).output().unwrap().stdout;
        let mut runs =
            [(); 5].map(|()| String::from_utf8(run()).unwrap().trim().parse::<f64>().unwrap());
        runs.sort_by(f64::total_cmp);
        (format!("ns a callback, {channels} channels"), runs[2], 100.0)
    };
    [1, 16].map(figure).into()
}

fn counters() -> Vec<Figure> {
    let [cpu, mib, _] = measure(0, 0);
    vec![("% of a core, counters only".into(), cpu, 0.5), ("MiB, counters only".into(), mib, 25.0)]
}

fn timings() -> Vec<Figure> {
    let [cpu, mib, kib] = measure(8, 2000);
    let load = "8 ranks of 2,000 calls a second";
    vec![
        (format!("% of a core, {load}"), cpu, 3.0),
        (format!("MiB, {load}"), mib, f64::INFINITY),
        (format!("KiB/s sent, {load}"), kib, 2.0),
    ]
}

/// Each job is a real process with the plugin in it.
fn jobs() -> Vec<Figure> {
    const JOBS: u32 = 10_000;
    const AT_ONCE: u32 = 50;
    let (host, analyzer) = (full_host(), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url, "--report-interval", "1"]);
    let (mut levels, mut seen) = (Vec::new(), HashSet::new());
    for first in (0..JOBS).step_by(AT_ONCE as usize) {
        let start = |job: u32| {
            let mut command = host.nccl(&*FAKE_NCCL, &format!("5 rank 0 1 -1 {} 60 -1", now_s()));
            Process::start(command.env("SLURM_JOB_ID", job.to_string()))
        };
        let running: Vec<_> = (first..first + AT_ONCE).map(start).collect();
        wait_for("every job to be reported", || {
            let reports = std::mem::take(&mut analyzer.state().batches).into_iter();
            let jobs = reports.flat_map(|(batch, _)| batch.reports).flat_map(|report| report.jobs);
            seen.extend(jobs.map(|job| job.id));
            (seen.len() == (first + AT_ONCE) as usize).then_some(())
        });
        drop(running);
        if [JOBS / 10, JOBS].contains(&(first + AT_ONCE)) {
            wait_for("the jobs to end", || agent.values("processes").is_empty().then_some(()));
            levels.push((peak_mib(&agent), agent.get("/metrics").lines().count() as f64));
        }
    }
    vec![
        ("MiB after 1,000 jobs".into(), levels[0].0, 25.0),
        ("MiB after 10,000 jobs".into(), levels[1].0, 25.0),
        ("series after 10,000 jobs, over after 1,000".into(), levels[1].1 / levels[0].1, 1.1),
    ]
}

fn main() -> ExitCode {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let parts: [(_, fn() -> _); 4] =
        [("callbacks", callbacks), ("counters", counters), ("timings", timings), ("jobs", jobs)];
    let chosen =
        parts.iter().filter(|(name, _)| wanted.is_empty() || wanted.contains(&name.to_string()));
    let mut status = ExitCode::SUCCESS;
    for (name, value, most) in chosen.flat_map(|(_, part)| part()) {
        let missed = value > most;
        println!(
            "{value:8.2}  {name}{}",
            if missed { format!("  MISSED: at most {most}") } else { String::new() }
        );
        if missed {
            status = ExitCode::FAILURE;
        }
    }
    status
}
