use crate::support::*;
use laggard_import::{Progress, Recording, load};
use laggard_telemetry::sample::{Op, ProcessId, Timing, group_id};
use serde_json::{Value, json};

/// Real gloo traces of 20 steps on four ranks of one machine. Rank 2 computes 30% longer.
pub fn gloo() -> Recording {
    load(&[concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gloo-traces").into()], Progress::Hidden)
        .unwrap()
}

/// One rank's NCCL trace, latest event first. The CPU enqueues each call 0.3 s early.
pub fn nccl(rows: &[Row], rank: u32) -> String {
    let events = |row: &Row| {
        let (us, dur) = ((row.start_s - EPOCH_S) * 1e6, row.duration_s * 1e6);
        let args = json!({
            "External id": row.seq, "Collective name": "allreduce", "Process Group Name": "0",
            "Group size": 6, "In msg nelems": 1024, "dtype": "BFloat16",
        });
        let step = format!("ProfilerStep#{}", row.seq);
        let kernel = "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)";
        [
            json!({"cat": "user_annotation", "name": step, "ts": us - 4e5, "dur": 4e5 + dur}),
            json!({"cat": "cpu_op", "name": "record_param_comms", "ts": us - 3e5, "dur": 9, "args": args}),
            json!({"cat": "gpu_user_annotation", "name": "nccl:all_reduce", "ts": us, "dur": dur}),
            json!({"cat": "kernel", "name": kernel, "ts": us, "dur": dur, "args": {"External id": row.seq}}),
            json!({"cat": "kernel", "name": "gemm", "ts": us - 2e5, "dur": 1e5}),
        ]
    };
    let events: Vec<Value> =
        rows.iter().rev().filter(|row| row.rank == rank).flat_map(events).collect();
    let about = json!({"backend": "nccl", "rank": rank});
    let base = (EPOCH_S * 1e9) as u64;
    json!({"traceEvents": events, "distributedInfo": about, "baseTimeNanoseconds": base})
        .to_string()
}

#[test]
fn an_nccl_kernel_is_one_call_with_the_arguments_of_its_enqueueing() {
    let rows = job(3, None);
    let recording = Folder::new().with("n4_99.1800.pt.trace.json.gz", gzip(nccl(&rows, 4))).load();
    let [(host, process, first), _, (.., last)] = calls(&recording)[..] else { panic!() };
    assert_eq!((host, process.id), ("n4", ProcessId::Rank(4)));
    assert_eq!((first.group, first.op, first.seq, last.seq), (group_id("0"), Op::AllReduce, 0, 2));
    assert_eq!((first.bytes, first.group_size), (Some(2048), Some(6)));
    let Timing::Finished { start_s, duration_s } = first.timing else { panic!() };
    assert!((start_s - rows[4].start_s).abs() + (duration_s - rows[4].duration_s).abs() < 1e-5);
}

#[test]
fn calls_match_although_traces_start_at_different_steps_or_come_in_parts() {
    let rows = job(9, None);
    let recording = Folder::new()
        .with("a", nccl(&rows[30..], 0))
        .with("b", nccl(&rows[..30], 0))
        .with("c", nccl(&rows[12..], 1))
        .load();
    let calls = calls(&recording);
    assert_eq!(calls.len(), 14);
    assert!(calls.chunks(2).all(|pair| pair[0].2.seq == pair[1].2.seq && pair[0].0 != pair[1].0));
}

#[test]
fn a_trace_that_is_cut_short_or_names_no_rank_says_so() {
    let trace = nccl(&job(3, None), 0);
    assert!(Folder::of(&trace[..trace.len() - 9]).fault().contains("the trace is cut short"));
    let anonymous = trace.replace("distributedInfo", "other");
    assert!(Folder::of(&anonymous).fault().contains("no `distributedInfo.rank`"));
    assert_eq!(Folder::new().with("t_rank-3.json", anonymous).load().hosts().join(""), "rank-3");
}

#[test]
fn real_gloo_traces_give_one_call_a_step() {
    let recording = gloo();
    let calls = calls(&recording);
    assert_eq!(calls.len(), 80);
    assert!(calls.iter().all(|(.., call)| call.op == Op::AllReduce && call.seq < 20));
}

#[test]
fn real_nccl_traces_give_their_kernels_time() {
    let Some(folder) = shared("samples/hta-kineto-2rank") else { return };
    let recording = load(&[folder], Progress::Hidden).unwrap();
    let mut busy_ms = [0.0; 2];
    for (_, process, call) in calls(&recording) {
        let ProcessId::Rank(rank) = process.id else { panic!() };
        let Timing::Finished { duration_s, .. } = call.timing else { panic!() };
        busy_ms[rank as usize] += duration_s * 1e3;
    }
    assert_eq!(busy_ms.map(f64::round), [396.0, 379.0]);
    assert!(warned(&recording, "only 2 step(s)"), "{:?}", recording.warnings());
    let job = only_job(&recording);
    assert_eq!(suspects(&job), [""; 0]);
    assert!((job.step_time_s.unwrap() - 0.61).abs() < 0.02, "{:?}", job.step_time_s);
}
