//! Flight Recorder dumps. The made-up ones follow PyTorch's source; the gloo ones are real.

use crate::support::*;
use laggard_detect::result::{JobResult, Verdict};
use laggard_import::{Progress, load};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};
use std::io::Read;

const GLOO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gloo-dumps");
const RANKS: usize = 8;
/// The calls of a step, each in a rank's pair and then in its group of replicas.
const CALLS: usize = 2;

fn groups(rank: usize) -> [(String, Vec<usize>); CALLS] {
    let pair = (format!("tp{}", rank / 2), vec![rank & !1, rank | 1]);
    [pair, (format!("dp{}", rank % 2), (rank % 2..RANKS).step_by(2).collect())]
}

/// The completed calls of a job with tensor and data parallelism, whose steps take a second. A
/// `slow` rank keeps its partner waiting, and both keep their replicas waiting.
fn run(steps: usize, slow: Option<usize>) -> Vec<Vec<Value>> {
    let mut random = StdRng::seed_from_u64(5);
    let mut entry = |rank: usize, at: usize| {
        let (step, place) = (at / CALLS, at % CALLS);
        let waits = |slow: usize| if place == 0 { rank == slow ^ 1 } else { rank / 2 != slow / 2 };
        let wait_ms = if slow.is_some_and(waits) { 150.0 } else { 0.0 };
        json!({
            "process_group": [groups(rank)[place].0, "undefined"], "pg_id": place + 1,
            "collective_seq_id": step + 1, "p2p_seq_id": 0, "is_p2p": false,
            "profiling_name": "nccl:all_reduce", "state": "completed", "retired": true,
            "input_sizes": [[4096]], "output_sizes": [[4096]], "input_dtypes": ["Float"],
            "time_created_ns": ((EPOCH_S + at as f64 / 2.0) * 1e9) as u64,
            "duration_ms": 50.0 + wait_ms + random.random_range(0.0..4.0),
        })
    };
    (0..RANKS).map(|rank| (0..steps * CALLS).map(|at| entry(rank, at)).collect()).collect()
}

fn open(entry: &mut Value, state: &str) {
    (entry["state"], entry["retired"], entry["duration_ms"]) =
        (json!(state), json!(false), json!(null));
}

/// A job whose `frozen` rank has not begun the last step. Every other rank has enqueued it all.
fn frozen(frozen: usize) -> Vec<Vec<Value>> {
    let mut ranks = run(4, None);
    for (rank, entries) in ranks.iter_mut().enumerate() {
        let waits_in = if rank == frozen ^ 1 { 2 } else { 1 };
        entries.iter_mut().rev().take(waits_in).for_each(|entry| open(entry, "scheduled"));
    }
    ranks[frozen].truncate(3 * CALLS);
    ranks
}

fn dump(rank: usize, entries: &[Value]) -> String {
    let all = groups(rank).into_iter().chain([("0".into(), (0..RANKS).collect())]);
    let config = all.map(|(name, ranks)| (name, json!({"ranks": format!("{ranks:?}")})));
    json!({"entries": entries, "pg_config": config.collect::<Value>(), "version": "2.10"})
        .to_string()
}

fn folder(ranks: &[Vec<Value>], without: &[usize]) -> Folder {
    let kept = ranks.iter().enumerate().filter(|(rank, _)| !without.contains(rank));
    kept.fold(Folder::new(), |it, (rank, entries)| {
        it.with(&format!("trace_{rank}"), dump(rank, entries))
    })
}

fn hang(folder: &Folder, words: &str) -> Vec<u32> {
    let job = folder.judge();
    assert_eq!((job.verdict, job.suspects.len()), (Verdict::Hung, 0), "{}", job.summary);
    assert!(job.summary.contains(words), "{}", job.summary);
    job.missing_ranks.iter().filter_map(|missing| missing.rank).collect()
}

#[test]
fn the_root_of_a_hang_is_named_and_not_the_partner_that_is_absent_from_another_group() {
    for rank in 0..RANKS {
        let mut ranks = frozen(rank);
        assert_eq!(hang(&folder(&ranks, &[]), "never arrived"), [rank as u32]);
        // The same, where the partner's CPU waits too.
        ranks[rank ^ 1].pop();
        assert_eq!(hang(&folder(&ranks, &[]), "never arrived"), [rank as u32]);
    }
}

#[test]
fn a_missing_dump_is_a_clue_only_where_nobody_else_explains_the_wait() {
    let ranks = frozen(5);
    assert_eq!(hang(&folder(&ranks, &[5]), "rank 5 left no dump"), [5]);
    assert_eq!(hang(&folder(&ranks, &[3]), "rank 5 never arrived"), [5]);
    assert_eq!(folder(&ranks, &[3]).judge().hosts_without_data, ["rank-3"]);
    assert_eq!(hang(&folder(&ranks, &[1, 2, 3, 4, 5, 6, 7]), "whose dump is here"), [0; 0]);

    let whole = dump(5, &ranks[5]);
    assert_eq!(hang(&folder(&ranks, &[5]).with("trace_5", &whole[..900]), "left no dump"), [5]);
    let mut yesterdays = run(50, None).remove(5);
    for entry in &mut yesterdays {
        entry["time_created_ns"] = json!(((EPOCH_S - 86_400.0) * 1e9) as u64);
    }
    assert_eq!(hang(&folder(&ranks, &[5]).with("trace_5", dump(5, &yesterdays)), "no dump"), [5]);
}

/// Every rank waits in its replicas' call of the last step.
fn all_arrived(state: &str) -> Vec<Vec<Value>> {
    let mut ranks = run(4, None);
    ranks.iter_mut().for_each(|entries| open(&mut entries[4 * CALLS - 1], state));
    ranks
}

#[test]
fn a_mismatch_of_operation_size_or_type_is_told_for_what_it_is() {
    for (key, value, words) in [
        (
            "profiling_name",
            json!("nccl:broadcast"),
            "operation: rank 6 called broadcast, where ranks 0, 2, 4 called all_reduce",
        ),
        ("input_sizes", json!([[4095]]), "size: rank 6 called all_reduce of 4095 Float"),
        ("input_dtypes", json!(["Half"]), "type: rank 6 called all_reduce of 4096 Half"),
    ] {
        let mut ranks = all_arrived("scheduled");
        ranks[6][4 * CALLS - 1][key] = value;
        assert_eq!(hang(&folder(&ranks, &[]), words), [6]);
    }
}

#[test]
fn an_all_to_all_may_differ_in_size_and_a_call_that_all_have_made_blames_no_rank() {
    let mut ranks = all_arrived("started");
    for (rank, entries) in ranks.iter_mut().enumerate() {
        let last = entries.last_mut().unwrap();
        (last["profiling_name"], last["input_sizes"]) = (json!("nccl:all_to_all"), json!([[rank]]));
    }
    assert_eq!(hang(&folder(&ranks, &[]), "every member has made that call"), [0; 0]);
}

#[test]
fn a_gpu_that_never_started_the_call_is_the_root() {
    let mut ranks = all_arrived("started");
    ranks[3][4 * CALLS - 1]["state"] = json!("scheduled");
    assert_eq!(hang(&folder(&ranks, &[]), "its GPU never started it"), [3]);
}

#[test]
fn a_rank_that_calls_its_groups_in_another_order_closes_a_circle() {
    let mut ranks = all_arrived("scheduled");
    for (rank, entries) in ranks.iter_mut().enumerate() {
        let mut of_all = entries[4 * CALLS - 1].clone();
        (of_all["process_group"][0], of_all["collective_seq_id"]) = (json!("0"), json!(1));
        entries.insert(4 * CALLS - usize::from(rank == 5), of_all);
        // The other group of replicas has nothing to wait for.
        if rank % 2 == 0 {
            entries[4 * CALLS - 1]["state"] = json!("completed");
        }
    }
    assert_eq!(hang(&folder(&ranks, &[]), "each call wait for the other"), [5]);
}

#[test]
fn a_receive_waits_for_its_sender_and_the_parts_of_a_finished_batch_wait_for_nobody() {
    let mut ranks = run(4, None);
    let exchange = |name: &str, seq: u32| {
        let mut entry = ranks[4][0].clone();
        (entry["profiling_name"], entry["is_p2p"]) = (json!(name), json!(true));
        (entry["p2p_seq_id"], entry["time_created_ns"]) =
            (json!(seq), json!((EPOCH_S * 1e9) as u64));
        entry
    };
    let (mut part, batch, mut receive) = (
        exchange("nccl:send 0->1", 1),
        exchange("nccl:coalesced", 1),
        exchange("nccl:recv 0<-1", 2),
    );
    open(&mut part, "scheduled");
    open(&mut receive, "scheduled");
    ranks[4].extend([part, batch]);
    assert_ne!(folder(&ranks, &[]).judge().verdict, Verdict::Hung);
    ranks[4].push(receive);
    assert_eq!(hang(&folder(&ranks, &[]), "Rank 4 waits in recv"), [5]);
}

#[test]
fn dumps_of_a_running_job_from_different_moments_are_no_hang() {
    let mut ranks = run(60, None);
    ranks[2].truncate(57 * CALLS);
    open(&mut ranks[2][57 * CALLS - 1], "started");
    let job = folder(&ranks, &[]).judge();
    assert!(job.verdict != Verdict::Hung && job.suspects.is_empty(), "{job:?}");
    assert!(job.warnings.iter().any(|it| it.contains("not of one moment")), "{:?}", job.warnings);
}

#[test]
fn durations_name_the_straggler_and_not_its_partner_although_the_last_calls_are_open() {
    let mut ranks = run(100, Some(5));
    ranks.iter_mut().for_each(|entries| open(entries.last_mut().unwrap(), "started"));
    let job = folder(&ranks, &[]).judge();
    assert_eq!((suspects(&job), job.late_ranks[0].rank), (vec!["rank-5"], Some(5)));
    assert!((job.late_ranks[0].late_s - 0.15).abs() < 0.01, "{:?}", job.late_ranks);
    assert!((job.step_time_s.unwrap() - 1.0).abs() < 0.01, "{:?}", job.step_time_s);
    assert_eq!(suspects(&folder(&run(100, None), &[]).judge()), [""; 0]);
}

#[test]
fn dumps_with_no_hang_and_no_durations_say_what_to_turn_on() {
    let mut ranks = run(4, None);
    ranks.iter_mut().flatten().for_each(|entry| entry["duration_ms"] = json!(null));
    let JobResult { verdict, next_step, .. } = folder(&ranks, &[]).judge();
    assert!(verdict == Verdict::Unknown && next_step.contains("TORCH_NCCL_ENABLE_TIMING"));
    assert!(Folder::of(dump(0, &ranks[0])).fault().contains("its name must end with its rank"));
}

#[test]
fn real_pickles_give_the_lines_of_code_at_which_the_ranks_parted() {
    let job = only_job(&load(&[GLOO.into()], Progress::Hidden).unwrap());
    let made = "rank 1 called broadcast at lg.py:26, from train.py:74, where ranks 0, 2, 3 called \
                all_reduce at lg.py:19, from train.py:70.";
    assert!(job.summary.ends_with(made), "{}", job.summary);
    assert_eq!(job.stuck_in[0].source.as_deref(), Some("lg.py:19, from train.py:70"));
}

#[test]
fn a_real_job_with_nested_groups_has_the_same_roots_without_any_one_dump() {
    let Some(dumps) = shared("hard-cases/files/public-flight-recorder") else { return };
    for without in 0..16 {
        let path = |rank| dumps.join(format!("_dump_{rank}"));
        let paths: Vec<_> = (0..16).filter(|&rank| rank != without).map(path).collect();
        let job = only_job(&load(&paths, Progress::Hidden).unwrap());
        let roots: Vec<_> = job.missing_ranks.iter().filter_map(|it| it.rank).collect();
        assert_eq!(roots, [9, 14], "without {without}: {}", job.summary);
    }
}

#[test]
fn a_pickle_that_builds_objects_or_is_made_to_exhaust_the_reader_is_refused() {
    let doubling = (0..14u8)
        .flat_map(|n| [vec![b']', b'q', n + 1, b'('], [b'h', n].repeat(50), vec![b'e']].concat());
    for (body, cause) in [
        (b"cos\nsystem\nX\x02\0\0\0id\x85R".to_vec(), "more than plain data"),
        ([b"]".repeat(100_000), b"a".repeat(99_999)].concat(), "nested over 16 deep"),
        (b"(".repeat(100_000), "nested over 16 deep"),
        ([b"]q\0".to_vec(), doubling.collect()].concat(), "expands to over"),
        (b"]q\0h\0a".to_vec(), "refers to itself"),
        (b"X\xff\xff\xff\xff".to_vec(), "cut short"),
    ] {
        let pickle = [b"\x80\x02}(X\x09\0\0\0pg_config", &body[..], b"u."].concat();
        let fault = Folder::new().with("trace_0", pickle).fault();
        assert!(fault.contains(cause), "{cause}: {fault}");
    }
}

#[test]
fn a_damaged_pickle_gives_an_answer_or_an_error() {
    let (mut whole, mut random) = (Vec::new(), StdRng::seed_from_u64(1));
    let file = std::fs::File::open(format!("{GLOO}/trace_1.gz")).unwrap();
    flate2::read::GzDecoder::new(file).read_to_end(&mut whole).unwrap();
    let mut is_read = || {
        let mut bytes = whole.clone();
        bytes[random.random_range(0..whole.len())] = random.random();
        Folder::new().with("trace_1", bytes).try_load().map(|it| only_job(&it)).is_ok()
    };
    let read = (0..200).filter(|_| is_read()).count();
    assert!((1..200).contains(&read), "{read}");
}

#[test]
fn neither_an_aborted_call_nor_the_dump_of_an_earlier_attempt_hides_a_hang() {
    let mut ranks = frozen(5);
    ranks[3][4 * CALLS - 1]["state"] = json!("completed");
    assert_eq!(hang(&folder(&ranks, &[]), "never arrived"), [5]);
    for steps in [2, 50] {
        let mut ranks = frozen(5);
        ranks[5] = run(steps, None).remove(5);
        let earlier = json!(((EPOCH_S - 900.0) * 1e9) as u64);
        ranks[5].iter_mut().for_each(|entry| entry["time_created_ns"] = earlier.clone());
        assert_eq!(hang(&folder(&ranks, &[]), "left no dump"), [5]);
    }
}

#[test]
fn a_send_and_its_receive_must_agree_in_size() {
    let mut ranks = run(4, None);
    for (rank, name, size) in [(4, "nccl:send 0->1", 8), (5, "nccl:recv 1<-0", 9)] {
        let mut entry = ranks[rank][3 * CALLS].clone();
        (entry["profiling_name"], entry["input_sizes"]) = (json!(name), json!([[size]]));
        entry["p2p_seq_id"] = json!(9);
        open(&mut entry, "started");
        ranks[rank].push(entry);
    }
    assert_eq!(hang(&folder(&ranks, &[]), "differs in size"), [4, 5]);
}

#[test]
fn one_barrier_of_all_ranks_does_not_keep_their_durations_from_being_compared() {
    let mut ranks = run(100, Some(5));
    for entries in &mut ranks {
        entries.insert(0, entries[0].clone());
        entries[0]["process_group"][0] = json!("0");
    }
    assert_eq!(suspects(&folder(&ranks, &[]).judge()), ["rank-5"]);
}

#[test]
fn a_dumps_rank_is_the_number_that_ends_its_name() {
    let ranks = frozen(5);
    for name in ["node_rank0_trace_#", "trace_#.json.gz", "dump.#", "rank#_fr.pkl", "rank_#/dump"] {
        let with = |it: Folder, rank: usize| {
            it.with(&name.replace('#', &rank.to_string()), dump(rank, &ranks[rank]))
        };
        assert_eq!(hang(&(0..RANKS).fold(Folder::new(), with), "never arrived"), [5], "{name}");
    }
}

#[test]
fn a_stragglers_cost_does_not_grow_with_the_kinds_of_call_in_a_group() {
    let cost = |ops: [&str; 2]| {
        let mut ranks = run(200, Some(5));
        for (at, entry) in ranks.iter_mut().flat_map(|entries| entries.iter_mut().enumerate()) {
            entry["profiling_name"] = json!(ops[at / CALLS % 2]);
        }
        folder(&ranks, &[]).judge().suspects[0].job_slowdown.unwrap()
    };
    let (one, two) = (cost(["nccl:all_reduce"; 2]), cost(["nccl:all_reduce", "nccl:all_gather"]));
    assert!((one - two).abs() < 0.02, "{one} and {two}");
}
