//! From files to verdicts, through the real summariser and detector.

use crate::plugins::{comma, each_rank, inspector};
use crate::support::*;
use laggard_detect::result::{JobResult, Verdict};
use laggard_import::{Progress, load};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

#[track_caller]
fn assert_names(job: &JobResult, host: &str) {
    assert_eq!((job.verdict, suspects(job)), (Verdict::Straggler, vec![host]), "{}", job.summary);
}

#[test]
fn the_example_names_its_straggler() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/slow-gpu");
    assert_names(&only_job(&load(&[example.into()], Progress::Hidden).unwrap()), "node-5");
}

#[test]
fn lost_and_shuffled_rows_and_a_wrong_clock_change_no_verdict() {
    for slow in [Some(2), None] {
        let mut random = StdRng::seed_from_u64(3);
        let mut rows = job(150, slow);
        rows.retain(|_| random.random_bool(0.95));
        rows.shuffle(&mut random);
        rows.iter_mut().filter(|row| row.rank == 4).for_each(|row| row.start_s -= 3600.0);
        let job = Folder::of(timings(&rows)).judge();
        match slow {
            Some(_) => assert_names(&job, "n2"),
            None => assert_eq!(job.verdict, Verdict::Healthy, "{}", job.summary),
        }
        assert_eq!(job.hosts_without_data, [""; 0]);
    }
}

#[test]
fn every_plugins_files_name_the_straggler() {
    let rows = job(150, Some(2));
    assert_names(&each_rank("#", |rank| inspector(&rows, rank, true, Row::end_s)).judge(), "n2");
    assert_names(&each_rank("n#/7", |rank| comma(&rows, rank)).judge(), "n2");
    assert_names(&each_rank("#", |rank| crate::traces::nccl(&rows, rank)).judge(), "rank-2");
}

#[test]
fn durations_alone_name_the_straggler_although_calls_are_skipped() {
    let mut random = StdRng::seed_from_u64(4);
    let mut rows = job(300, Some(2));
    rows.retain(|_| random.random_bool(0.7));
    assert_names(&each_rank("#", |rank| inspector(&rows, rank, false, Row::end_s)).judge(), "n2");
}

#[test]
fn durations_that_were_all_written_at_teardown_name_the_straggler_and_no_other() {
    let judge = |rows: Vec<Row>| {
        each_rank("#", |rank| inspector(&rows, rank, false, |_| EPOCH_S + 999.0)).judge()
    };
    assert_names(&judge(job(300, Some(2))), "n2");
    assert_eq!(judge(job(300, None)).suspects, []);
}

#[test]
fn a_profile_of_a_few_seconds_names_the_slow_rank() {
    let outcome = crate::traces::gloo().replay(&Default::default(), Progress::Hidden);
    assert!(outcome.warnings.concat().contains("spans only 5 s"), "{:?}", outcome.warnings);
    let job = &outcome.document.jobs[0];
    assert!(outcome.warnings.iter().all(|it| job.warnings.contains(it)), "{:?}", job.warnings);
    assert_eq!(job.verdict, Verdict::Straggler, "{}", job.summary);
    assert_eq!(job.suspects.iter().map(|suspect| &suspect.ranks[..]).collect::<Vec<_>>(), [[2]]);
}

/// Nothing but the `step` column shows that three calls of half a second make one step.
#[test]
fn the_step_column_of_a_table_or_of_json_lines_sets_the_step() {
    let rows = job(300, None);
    let cells = |&Row { rank, seq, start_s, duration_s }: &Row| {
        format!(
            "n{rank},{rank},dp,{seq},all_reduce,65536,{start_s:.6},{duration_s:.6},{}\n",
            seq / 3
        )
    };
    let object = |&Row { rank, seq, start_s, duration_s }: &Row| {
        format!(
            r#"{{"host":"n{rank}","rank":{rank},"group":"dp","seq":{seq},"op":"all_reduce","bytes":65536,"start_s":{start_s},"duration_s":{duration_s},"step":{}}}"#,
            seq / 3
        ) + "\n"
    };
    let table = format!("{TIMINGS},step\n{}", rows.iter().map(cells).collect::<String>());
    let ignored = timings(&rows).replace('\n', ",-1\n").replacen("-1", "step", 1);
    for (text, step_s) in [(table, 1.5), (rows.iter().map(object).collect(), 1.5), (ignored, 0.5)] {
        let found_s = Folder::of(text).judge().step_time_s.unwrap();
        assert!((found_s / step_s - 1.0).abs() < 0.02, "{found_s} s for {step_s} s");
    }
}

/// A job whose rank 3 never enters the call that the others are left in.
fn stuck_job() -> String {
    let rows = job(100, None);
    let start_s = rows.last().unwrap().end_s() + 0.4;
    let entered = [0, 1, 2, 4, 5].map(|r| format!("n{r},{r},dp,100,all_reduce,65536,{start_s},\n"));
    timings(&rows) + &entered.concat()
}

#[test]
fn a_hang_names_the_rank_that_never_arrived() {
    let job = Folder::of(stuck_job()).with("nic", nic(0..6, EPOCH_S, 400)).judge();
    assert_eq!((job.verdict, suspects(&job)), (Verdict::Hung, vec![]), "{}", job.summary);
    assert_eq!(job.missing_ranks.iter().map(|missing| missing.rank).collect::<Vec<_>>(), [Some(3)]);
}

#[test]
fn a_job_that_finished_is_not_hung() {
    let job = Folder::of(timings(&job(100, None))).with("nic", nic(0..6, EPOCH_S, 400)).judge();
    assert_eq!(job.verdict, Verdict::Healthy, "{}", job.summary);
}

#[test]
fn a_job_that_is_cut_off_in_a_call_is_neither_hung_nor_healthy() {
    let with_counters = Folder::of(stuck_job()).with("nic", nic(0..6, EPOCH_S, 52));
    for folder in [Folder::of(stuck_job()), with_counters] {
        let job = folder.judge();
        assert_eq!(job.verdict, Verdict::Unknown, "{}", job.summary);
        assert!(["dp", "all_reduce", "100"].iter().all(|it| job.summary.contains(it)), "{job:?}");
        assert!(job.warnings.concat().contains("all but rank 3 on n3"), "{:?}", job.warnings);
    }
}

#[test]
fn a_job_that_ends_in_different_calls_names_the_rank_that_differs() {
    let start_s = job(100, None).last().unwrap().end_s() + 0.4;
    let job = Folder::of(stuck_job() + &format!("n3,3,dp,100,broadcast,4,{start_s},\n")).judge();
    assert!(["broadcast", "all_reduce"].iter().all(|it| job.summary.contains(it)), "{job:?}");
    assert_eq!(job.missing_ranks.iter().map(|missing| missing.rank).collect::<Vec<_>>(), [Some(3)]);
}

#[test]
fn a_finished_job_keeps_its_verdict_while_its_hosts_idle() {
    let mut counters = nic(0..6, EPOCH_S, 51);
    for (host, s) in (0..6).flat_map(|host| (51..900).map(move |s| (host, s))) {
        counters += &format!("n{host},ib0,{},{},50000\n", EPOCH_S + f64::from(s), 50_000 + s);
    }
    let job = Folder::of(timings(&job(100, None))).with("nic", counters).judge();
    assert_eq!(job.verdict, Verdict::Healthy, "{}", job.summary);
    assert!((job.step_time_s.unwrap() - 0.5).abs() < 0.01);
}

#[test]
fn a_host_whose_rows_stop_is_without_data_and_not_accused() {
    let mut rows = job(300, None);
    rows.retain(|row| row.rank != 1 || row.seq < 100);
    let job = Folder::of(timings(&rows)).judge();
    assert_eq!((suspects(&job), job.hosts_without_data.join(" ")), (vec![], "n1".into()));
}

#[test]
fn nvidia_smi_logs_name_a_throttled_gpu() {
    let log = |host| {
        let row = |n: u32| {
            let (second, gpu) = (n / 2, n % 2);
            let (mhz, reasons) = if (host, gpu) == (2, 1) { (1200, 0x20) } else { (1980, 0) };
            let time = format!("2027/01/15 08:{:02}:{:02}.000", second / 60, second % 60);
            format!("{time}, {gpu}, NVIDIA H100, 100 %, 600.00 W, {mhz} MHz, {reasons:#018x}\n")
        };
        let header = crate::smi::LOG.lines().next().unwrap();
        format!("{header}\n{}", (0..400).map(row).collect::<String>())
    };
    assert_names(&each_rank("n#.csv", log).judge(), "n2");
}

#[test]
fn timings_that_end_inside_a_call_are_not_healthy_and_their_reader_is_not_told_to_wait() {
    let rows = job(120, None);
    for waiting in [1, 5, 6] {
        let start_s = rows[rows.len() - 1].end_s() + 0.4;
        let entered =
            (0..waiting).map(|rank| format!("n{rank},{rank},dp,120,all_reduce,65536,{start_s},\n"));
        let job = Folder::of(timings(&rows) + &entered.collect::<String>()).judge();
        assert_eq!(job.verdict, Verdict::Unknown, "{waiting}: {}", job.summary);
        assert!(job.next_step.starts_with("If the job hung there"), "{}", job.next_step);
    }
}
