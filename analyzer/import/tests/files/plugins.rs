use crate::support::*;
use laggard_telemetry::sample::{ProcessId, Timing};

/// One rank's Inspector file. `written_s` says when each call's line was written.
pub fn inspector(
    rows: &[Row],
    rank: u32,
    verbose: bool,
    written_s: impl Fn(&Row) -> f64,
) -> String {
    let line = |row: &Row| {
        let (start_us, duration_us) = ((row.start_s * 1e6) as u64, (row.duration_s * 1e6) as u64);
        let mut line = serde_json::json!({
            "header": {"id": "0x7f8c49", "rank": rank, "n_ranks": 6, "nnodes": 6},
            "metadata": {
                "dump_timestamp_us": (written_s(row) * 1e6) as u64,
                "hostname": format!("n{rank}"),
                "pid": 4000,
            },
            "coll_perf": {
                "coll": "AllReduce",
                "coll_sn": row.seq,
                "coll_msg_size_bytes": 65536,
                "coll_exec_time_us": duration_us,
                "coll_timing_source": "kernel_gpu",
            },
        });
        if verbose {
            let channel = serde_json::json!({"channel_id": 0, "kernel_start_ts": start_us});
            line["coll_perf"]["event_trace_ts"]["kernel_events"] = vec![channel].into();
        }
        format!("{line}\n")
    };
    rows.iter().filter(|row| row.rank == rank).map(line).collect()
}

/// One rank's CoMMA file. The CPU enqueues each call 0.3 s before the GPU comes to it.
pub fn comma(rows: &[Row], rank: u32) -> String {
    let line = |row: &Row| {
        let (start_us, duration_us) = ((row.start_s * 1e6) as u64, (row.duration_s * 1e6) as u64);
        let line = serde_json::json!({
            "ph": "X", "cat": "COLL", "name": "all_reduce", "comm_hash": "0x00000000007f8c49",
            "ts": start_us - 300_000, "dur": duration_us + 300_000, "child_dur": duration_us,
            "rank": rank, "seq_num": row.seq, "args": {"size": 65536},
        });
        format!("{line}\n")
    };
    rows.iter().filter(|row| row.rank == rank).map(line).collect()
}

pub fn each_rank(name: &str, content: impl Fn(u32) -> String) -> Folder {
    let add = |folder: Folder, rank: u32| {
        folder.with(&name.replace('#', &rank.to_string()), content(rank))
    };
    (0..6).fold(Folder::new(), add)
}

#[test]
fn inspector_names_the_process_and_its_folder_the_job() {
    let rows = job(4, None);
    let file = |rank| inspector(&rows, rank, false, Row::end_s);
    let recording = each_rank("nccl-inspector-4711/#.log", file).load();
    let calls = calls(&recording);
    assert_eq!((calls.len(), recording.hosts().len()), (24, 6));
    assert_eq!((&*calls[0].1.job.id, calls[0].1.id), ("4711", ProcessId::Pid(4000)));
    assert!(matches!(calls[0].2.timing, Timing::DurationOnly { .. }));
}

#[test]
fn comma_files_take_host_and_pid_from_their_paths() {
    let rows = job(4, None);
    for name in ["n#/latency-77.txt", "comma-n#-pid77.json"] {
        let recording = each_rank(name, |rank| comma(&rows, rank)).load();
        assert_eq!(recording.hosts().join(" "), "n0 n1 n2 n3 n4 n5");
        assert!(calls(&recording).iter().all(|call| call.1.id == ProcessId::Pid(77)));
    }
    let recording = each_rank("latency-7#.txt", |rank| comma(&rows, rank)).load();
    assert!(warned(&recording, "CoMMA's files name no host"));
}

#[test]
fn a_comma_file_with_a_tenth_of_its_receives_is_refused_with_the_setting_to_change() {
    let line = |step: u64| {
        let line = serde_json::json!({
            "ph": "X", "cat": "P2P", "name": if step.is_multiple_of(11) { "Recv" } else { "Send" },
            "comm_hash": "0x1f", "ts": step * 1000, "dur": 900, "rank": 0, "peer": 1,
        });
        format!("{line}\n")
    };
    let fault = Folder::of(String::from_iter((0..200).map(line))).fault();
    assert!(fault.contains("NCCL_PROFILER_P2P_RECV_SAMPLE_RATE=1"), "{fault}");
}

#[test]
fn only_the_first_and_last_lines_may_be_half_written() {
    let file = inspector(&job(4, None), 0, true, Row::end_s);
    let recording = Folder::of(&file[9..file.len() - 9]).load();
    assert_eq!(calls(&recording).len(), 2);
    assert!(warned(&recording, "line 1: skipped") && warned(&recording, "line 4: skipped"));
    let fault = Folder::of(format!("{}\n{file}", &file[..file.len() - 9])).fault();
    assert!(fault.starts_with("data, line 4: bad JSON"), "{fault}");
}

#[test]
fn a_torn_line_among_json_lines_is_skipped_and_counted() {
    let mut lines: Vec<_> =
        comma(&job(60, None), 0).split_inclusive('\n').map(String::from).collect();
    lines[20].drain(..15);
    let recording = Folder::new().with("n0-7.json", lines.concat()).load();
    assert_eq!(calls(&recording).len(), lines.len() - 1);
    assert!(warned(&recording, "line 21: skipped 1 torn line"), "{:?}", recording.warnings());
}
