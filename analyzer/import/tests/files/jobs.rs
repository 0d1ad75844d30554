use crate::support::*;
use laggard_import::{Recording, Sample};
use laggard_telemetry::sample::Timing;

/// The changes of job, and the exits, with their times.
fn story(recording: &Recording) -> Vec<String> {
    let told = recording.samples().filter_map(|event| match event.sample {
        Sample::HostJob(job) => Some(format!("{} starts {}/{}", event.time_s, job.id, job.attempt)),
        Sample::ProcessEnded(ended) => {
            Some(format!("{} ends {}/{}", event.time_s, ended.job.id, ended.job.attempt))
        }
        _ => None,
    });
    told.collect()
}

const NAMED: &str = "job,attempt,host,rank,group,seq,op,start_s,duration_s";

#[test]
fn counters_that_name_no_job_belong_to_the_one_that_makes_calls() {
    let calls = format!("{NAMED}\nj,0,n0,0,g,0,send,4,1\nj,1,n0,0,g,0,send,19,1\n");
    let recording = Folder::of(calls).with("nic", nic(0..1, 0.0, 30)).load();
    assert_eq!(story(&recording), ["0 starts j/0", "5 ends j/0", "20 starts j/1", "20 ends j/1"]);
}

#[test]
fn counters_that_stay_busy_after_the_last_call_stay_with_the_job() {
    let freed_s = |busy_s: u32| {
        let rows = (0..200).map(|s| format!("n0,0,{s},{}\n", u8::from(s <= busy_s)));
        let gpus = format!("host,gpu,time_s,utilization\n{}", rows.collect::<String>());
        let recording =
            Folder::of(gpus).with("t", format!("{TIMINGS}\nn0,0,g,0,send,,1,1\n")).load();
        recording.samples().find(|event| event.sample == Sample::HostFree).map(|event| event.time_s)
    };
    assert_eq!([0, 120, 200].map(freed_s), [Some(2.0), Some(120.0), None]);
}

#[test]
fn counters_follow_their_own_job_column() {
    let table = format!("job,{NIC}\nb,n0,ib0,9,1,1\na,n0,ib0,2,0,0\na,n0,ib0,1,0,0\n");
    assert_eq!(story(&Folder::of(table).load()), ["1 starts a/0", "9 starts b/0"]);
}

#[test]
fn files_without_a_job_join_the_only_one_that_is_named() {
    let counters = format!("job,attempt,{NIC}\nj,3,n0,ib0,1,0,0\n");
    let recording =
        Folder::of(format!("{TIMINGS}\nn0,0,g,0,send,,1,1\n")).with("nic", counters).load();
    assert_eq!(story(&recording), ["1 starts j/3", "2 ends j/3"]);
}

#[test]
fn a_job_left_inside_a_call_lives_until_it_is_replaced() {
    let stuck = format!("{NAMED}\nj,0,n0,0,g,0,barrier,1,1\nj,0,n0,0,g,1,barrier,3,\n");
    let recording = Folder::of(&stuck).load();
    assert_eq!(story(&recording), [""; 0]);
    assert!(warned(&recording, "job j ends with processes inside a call"));
    let replaced = Folder::of(stuck + "k,0,n0,0,g,0,barrier,50,1\n").load();
    assert_eq!(story(&replaced), ["51 ends j/0", "51 ends k/0"]);
}

#[test]
fn a_call_that_another_member_finished_holds_nobody() {
    let table = format!("{NAMED}\nj,0,n0,0,g,0,barrier,1,\nj,0,n0,1,g,0,barrier,1,1\n");
    assert_eq!(story(&Folder::of(table).load()), ["1 ends j/0", "2 ends j/0"]);
}

#[test]
fn a_long_call_shows_when_it_begins() {
    let recording = Folder::of(format!("{TIMINGS}\nn0,0,g,0,barrier,,1,200\n")).load();
    let timings: Vec<_> = calls(&recording).iter().map(|(.., call)| call.timing).collect();
    let finished = Timing::Finished { start_s: 1.0, duration_s: 200.0 };
    assert_eq!(timings, [Timing::Entered { start_s: 1.0 }, finished]);
}

#[test]
fn several_runs_under_one_name_are_refused() {
    let first = timings(&job(40, None));
    let mut rows = job(40, Some(2));
    rows.iter_mut().for_each(|row| row.start_s += 500.0);
    let second = timings(&rows);
    let fault = Folder::of(&first).with("second", &second).fault();
    assert!(fault.contains("`seq` starts again for rank 0 on n0"), "{fault}");
    let fault = Folder::of(&first).with("second", second.replace("\nn", "\nm")).fault();
    assert!(fault.contains("rank 0 makes the same calls on m0 and on n0"), "{fault}");

    let attempt = |table: &str, n| {
        table.trim_end().replace('\n', &format!("\n{n},")).replacen("host", "attempt,host", 1)
            + "\n"
    };
    let told_apart = Folder::of(attempt(&first, 0)).with("second", attempt(&second, 1));
    assert_eq!(calls(&told_apart.load()).len(), 2 * rows.len());
}

#[test]
fn copies_calls_that_finish_out_of_order_and_a_rank_that_moves_are_one_run() {
    let mut rows = job(40, None);
    rows.iter_mut().filter(|row| row.seq % 2 == 0).for_each(|row| row.duration_s += 0.7);
    let (early, late) = rows.split_at(rows.len() / 2);
    let moved = timings(late).replace("\nn3,", "\nspare,");
    let folder = Folder::of(timings(early)).with("copy", timings(early)).with("late", moved);
    assert_eq!(calls(&folder.load()).len(), rows.len());
}
