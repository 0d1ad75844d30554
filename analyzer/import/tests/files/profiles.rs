//! What a set of profiler traces says of who waited for whom, and why.

use crate::support::*;
use laggard_detect::result::{Cause, JobResult, Verdict};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

const RANKS: usize = 8;
/// Of a sound step, in microseconds: in the data loader, with an idle GPU, and in kernels.
const PARTS_US: [f64; 3] = [10e3, 20e3, 400e3];
const TRANSFER_US: f64 = 70e3;
const LOADER: usize = 0;
const IDLE: usize = 1;
const KERNELS: usize = 2;

/// Each step's events on each rank of a data-parallel job. The `slow` ranks spend 100 ms more on
/// one part of it.
fn run(steps: u64, slow: &[usize], part: usize) -> Vec<Vec<Vec<Value>>> {
    let (mut random, mut now_us) = (StdRng::seed_from_u64(3), 0.0);
    let step = |number: u64| {
        let parts = |rank| {
            let mut parts_us = PARTS_US.map(|us| us * random.random_range(0.995..1.005));
            parts_us[part] += if slow.contains(&rank) { 100e3 } else { 0.0 };
            parts_us
        };
        let parts: Vec<_> = (0..RANKS).map(parts).collect();
        let length_us = parts.iter().map(|it| it.iter().sum()).fold(0.0, f64::max) + TRANSFER_US;
        let from_us = now_us;
        now_us += length_us;
        let events = |parts_us: &[f64; 3]| {
            let [loader_us, idle_us, kernels_us] = *parts_us;
            let own_us = loader_us + idle_us + kernels_us;
            let event = |kind: &str, name: &str, after_us: f64, dur: f64, args: Value| json!({"cat": kind, "name": name, "pid": 7, "ts": from_us + after_us, "dur": dur, "args": args});
            let call = json!({
                "correlation": number, "stream": 20, "Collective name": "allreduce",
                "Process Group Name": "0", "Process Group Description": "default_pg",
            });
            let loader = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__";
            vec![
                event(
                    "user_annotation",
                    &format!("ProfilerStep#{number}"),
                    0.0,
                    length_us,
                    json!({}),
                ),
                event("user_annotation", loader, 0.0, loader_us, json!({})),
                event("kernel", "gemm", loader_us + idle_us, kernels_us, json!({"stream": 7})),
                event(
                    "cuda_driver",
                    "cuLaunchKernelEx",
                    loader_us,
                    9.0,
                    json!({"correlation": number}),
                ),
                event("kernel", "ncclDevKernel_Generic(x)", own_us, length_us - own_us, call),
            ]
        };
        parts.iter().map(events).collect()
    };
    (0..steps).map(step).collect()
}

fn trace(steps: &[Vec<Vec<Value>>], rank: usize) -> String {
    let events: Vec<_> = steps.iter().flat_map(|step| &step[rank]).collect();
    let about = json!({"rank": rank, "world_size": RANKS});
    json!({"distributedInfo": about, "host_name": format!("n{rank}"), "traceEvents": events})
        .to_string()
}

fn with(folder: Folder, prefix: &str, trace: impl Fn(usize) -> String) -> Folder {
    (0..RANKS)
        .fold(folder, |folder, rank| folder.with(&format!("{prefix}{rank}.json"), trace(rank)))
}

fn judge(trace: impl Fn(usize) -> String) -> JobResult {
    with(Folder::new(), "", trace).judge()
}

fn says(job: &JobResult, words: &str) -> bool {
    job.warnings.iter().any(|warning| warning.contains(words))
}

#[test]
fn one_step_shows_who_waited_for_whom_and_why_and_accuses_nobody() {
    for (part, why) in [(LOADER, "data loader"), (IDLE, "its CPU"), (KERNELS, "kernels")] {
        let steps = run(1, &[5], part);
        let job = judge(|rank| trace(&steps, rank));
        assert_eq!((job.verdict, job.suspects.len()), (Verdict::Unknown, 0));
        assert!(job.summary.contains("rank 5") && job.summary.contains(why), "{}", job.summary);
        assert!(job.next_step.starts_with("Profile 20 or more steps"), "{}", job.next_step);

        let late = &job.late_ranks[0];
        let (split, call) = (late.split.unwrap(), &late.waited_in[0]);
        assert_eq!((late.rank, late.last_share), (Some(5), 1.0));
        assert_eq!((&*call.op, call.group.as_deref()), ("all_reduce", Some("0 (default_pg)")));
        assert_eq!(call.ranks, [0, 1, 2, 3, 4, 6, 7]);
        let parts = [split.data_loader_s, split.idle_gpu_s.unwrap(), split.kernels_s.unwrap()];
        let tenths = |seconds: f64| (seconds * 100.0).round() as i32;
        assert_eq!([late.late_s, call.wait_s].map(tenths), [10, 10]);
        assert_eq!(parts.map(tenths), [0, 1, 2].map(|at| if at == part { 10 } else { 0 }));
    }
}

#[test]
fn with_enough_steps_the_host_is_named_for_the_cause_that_its_trace_shows() {
    for (part, cause) in [(LOADER, Cause::Input), (IDLE, Cause::Cpu), (KERNELS, Cause::Gpu)] {
        let steps = run(30, &[5], part);
        let job = judge(|rank| trace(&steps, rank));
        assert_eq!((suspects(&job), job.suspects[0].cause), (vec!["n5"], cause));
        assert_eq!(job.summary.contains("computes"), cause == Cause::Gpu, "{}", job.summary);
        assert_eq!(job.next_step.contains("migration"), cause != Cause::Input);
    }
    let steps = run(30, &[], KERNELS);
    assert_eq!(judge(|rank| trace(&steps, rank)).verdict, Verdict::Healthy);
}

#[test]
fn no_number_of_steps_calls_a_plain_straggler_healthy_or_says_to_wait() {
    for count in 1..24 {
        let steps = run(count, &[2], KERNELS);
        let job = judge(|rank| trace(&steps, rank));
        assert!(matches!(job.verdict, Verdict::Unknown | Verdict::Straggler), "{count}: {job:?}");
        assert!(!job.next_step.to_lowercase().contains("wait"), "{}", job.next_step);
        assert_eq!(job.late_ranks[0].rank, Some(2));
        assert!((job.step_time_s.unwrap() - 0.6).abs() < 0.01, "{count}: {:?}", job.step_time_s);
    }
}

#[test]
fn windows_with_gaps_between_them_are_not_one_long_step() {
    let steps = run(3000, &[5], KERNELS);
    let window =
        |folder, at: usize| with(folder, &format!("{at}/"), |rank| trace(&steps[at..=at], rank));
    let job = (0..3000).step_by(100).fold(Folder::new(), window).judge();
    assert_eq!(suspects(&job), ["n5"]);
    assert!((job.step_time_s.unwrap() - 0.6).abs() < 0.01, "{:?}", job.step_time_s);
    assert!((job.suspects[0].job_slowdown.unwrap() - 0.2).abs() < 0.03, "{:?}", job.suspects);
}

#[test]
fn a_call_counts_in_the_step_that_launched_it_however_far_the_gpu_lags() {
    let mut steps = run(30, &[5], KERNELS);
    // The CPU of every other rank is a step ahead, so that its marks hold the step before's kernels.
    for events in steps.iter_mut().flat_map(|step| step.iter_mut().step_by(2)) {
        for event in events.iter_mut().filter(|event| event["cat"] != "kernel") {
            event["ts"] = json!(event["ts"].as_f64().unwrap() - 600e3);
        }
    }
    let job = judge(|rank| trace(&steps, rank));
    assert_eq!((suspects(&job), says(&job, "left out")), (vec!["n5"], false));
}

#[test]
fn a_rank_whose_profiler_lost_calls_is_not_taken_for_slow() {
    let mut steps = run(60, &[], KERNELS);
    steps[25..].iter_mut().for_each(|step| drop(step[3].pop()));
    let job = judge(|rank| trace(&steps, rank));
    assert_eq!((suspects(&job), job.late_ranks.len()), (vec![], 0));
    assert!(says(&job, "left out step 25, 26"), "{:?}", job.warnings);
}

#[test]
fn calls_that_name_no_group_match_whatever_their_streams_ids() {
    let steps = run(30, &[1], KERNELS);
    let unnamed = |rank| {
        let stream = format!("\"stream\":{}", 20 + rank);
        trace(&steps, rank).replace("Process Group", "x").replace("\"stream\":20", &stream)
    };
    assert_eq!(suspects(&judge(unnamed)), ["n1"]);
}

#[test]
fn longer_kernels_on_rank_0_are_not_put_down_to_its_logging() {
    for (part, verdict) in [(KERNELS, Verdict::Unknown), (IDLE, Verdict::Workload)] {
        let steps = run(30, &[0], part);
        let job = judge(|rank| trace(&steps, rank));
        assert_eq!((job.verdict, job.summary.contains("slow GPU")), (verdict, part == KERNELS));
    }
    let steps = run(30, &[0], LOADER);
    assert!(judge(|rank| trace(&steps, rank)).summary.contains("data loader"));
}

#[test]
fn ranks_that_are_late_together_on_unknown_hosts_may_be_one_machine() {
    let steps = run(30, &[4, 5, 6], KERNELS);
    let job = judge(|rank| trace(&steps, rank).replace("host_name", "x"));
    assert_eq!(job.verdict, Verdict::Unknown);
    assert!(job.summary.starts_with("Ranks 4 to 6 are late together"), "{}", job.summary);
}

#[test]
fn traces_of_some_ranks_only_are_never_healthy() {
    let steps = run(30, &[5], KERNELS);
    let with_rank = |folder: Folder, rank| folder.with(&format!("{rank}"), trace(&steps, rank));
    let job = (0..4).fold(Folder::new(), with_rank).judge();
    assert_eq!((job.verdict, says(&job, "4 of the job's 8 ranks")), (Verdict::Unknown, true));
}

#[test]
fn two_runs_in_one_folder_are_refused_and_two_copies_of_one_are_not() {
    let (first, second) = (run(30, &[5], KERNELS), run(30, &[], KERNELS));
    let folder = || with(Folder::new(), "a", |rank| trace(&first, rank));
    for (other, cause) in [
        (trace(&second, 0), "rank 0 counts its steps from the start again"),
        (trace(&first, 0).replace("\"pid\":7", "\"pid\":8"), "rank 0 is another process"),
        (trace(&first, 0).replace("n0", "m0"), "rank 0 is on another host"),
        (trace(&first, 0).replace("\"world_size\":8", "\"world_size\":9"), "one has 9 ranks"),
    ] {
        let fault = folder().with("b0.json", other).fault();
        assert!(fault.contains(&format!("a0.json are of two runs: {cause}")), "{fault}");
    }
    assert_eq!(suspects(&with(folder(), "b", |rank| trace(&first, rank)).judge()), ["n5"]);
}

#[test]
fn kernels_that_are_not_nccls_are_told_of_and_the_profiler_is_not_blamed() {
    let steps = run(3, &[5], KERNELS);
    let renamed = |rank, name| trace(&steps, rank).replace("ncclDevKernel_Generic", name);
    let job = judge(|rank| renamed(rank, "void deep_ep::internode::dispatch<8>"));
    assert_eq!((job.late_ranks[0].rank, says(&job, "DeepEP")), (Some(5), true));
    let fault = Folder::of(renamed(0, "our_own_exchange")).fault();
    assert!(fault.contains("kernels of its own") && !fault.contains("activities"), "{fault}");
}

/// Rank 1 waits 204 ms for its batches. Its peers' calls stay open through their backward pass too.
#[test]
fn on_the_cpu_work_behind_an_open_call_is_no_wait() {
    let Some(traces) = shared("hard-cases/files/real-ddp-slow-loader-5-steps") else { return };
    let job = only_job(&laggard_import::load(&[traces], laggard_import::Progress::Hidden).unwrap());
    let late = &job.late_ranks[0];
    assert!((late.late_s - late.split.unwrap().data_loader_s).abs() < 0.02, "{late:?}");
}

#[test]
fn a_victim_that_waits_in_an_unknown_kernel_is_not_accused() {
    let mut steps = run(30, &[4, 5], KERNELS);
    for (rank, events) in steps.iter_mut().flat_map(|step| step.iter_mut().enumerate()) {
        let (mut exchange, dur) = (events[2].clone(), if rank == 4 { 105e3 } else { 5e3 });
        let computing_us = events[2]["dur"].as_f64().unwrap() - dur;
        exchange["ts"] = json!(events[2]["ts"].as_f64().unwrap() + computing_us);
        (exchange["name"], exchange["dur"]) = (json!("moe_dispatch"), json!(dur));
        events[2]["dur"] = json!(computing_us);
        events.push(exchange);
    }
    let job = judge(|rank| trace(&steps, rank));
    assert_eq!((job.verdict, says(&job, "\"moe_dispatch\"")), (Verdict::Unknown, true));
}

#[test]
fn a_pipeline_whose_stages_cannot_be_told_apart_accuses_nobody() {
    let mut steps = run(30, &[5], KERNELS);
    for events in steps.iter_mut().flatten() {
        let ts = events[4]["ts"].as_f64().unwrap() - 1e3;
        events.push(
            json!({"cat": "kernel", "name": "ncclDevKernel_SendRecv(x)", "ts": ts, "dur": 9}),
        );
    }
    let job = judge(|rank| trace(&steps, rank));
    assert_eq!(suspects(&job), ["n5"], "{}", job.summary);
    let job = judge(|rank| trace(&steps, rank).replace("Process Group", "x"));
    assert_eq!(
        (job.verdict, job.summary.contains("a stage with more work")),
        (Verdict::Unknown, true)
    );
}

#[test]
fn a_rank_whose_only_trace_is_of_another_run_is_refused_and_a_wrong_clock_is_not() {
    let (ours, other) = (run(30, &[5], KERNELS), run(30, &[], KERNELS));
    let with_rank_3_of = |steps| {
        let a_day_later = trace(steps, 3).replacen('{', r#"{"baseTimeNanoseconds": 86400e9,"#, 1);
        with(Folder::new(), "", |rank| trace(&ours, rank)).with("3.json", a_day_later)
    };
    assert!(with_rank_3_of(&other).fault().contains("3.json and 0.json are of two runs"));
    assert_eq!(suspects(&with_rank_3_of(&ours).judge()), ["n5"]);
}

#[test]
fn lateness_is_for_one_step_although_the_trace_marks_none() {
    let steps = run(60, &[5], KERNELS);
    let job = judge(|rank| trace(&steps, rank).replace("ProfilerStep", "x"));
    let late = &job.late_ranks[0];
    let errors = [late.late_s, late.split.unwrap().kernels_s.unwrap()].map(|it| (it - 0.1).abs());
    assert!(errors.iter().all(|&error| error < 0.01), "{late:?}");
}

#[test]
fn where_most_ranks_are_late_the_summary_does_not_say_that_none_is() {
    let steps = run(3, &[0, 1, 2, 3, 4, 5], KERNELS);
    let summary = judge(|rank| trace(&steps, rank)).summary;
    assert!(summary.starts_with("Most ranks are late together"), "{summary}");
}
