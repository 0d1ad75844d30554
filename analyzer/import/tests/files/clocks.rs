use crate::support::*;
use laggard_import::{Recording, Sample};

/// When each host's first sample of some kind comes, from the epoch.
fn firsts(recording: &Recording, wanted: fn(&Sample) -> bool) -> Vec<f64> {
    let first = |host| recording.samples().find(|e| e.host == host && wanted(&e.sample));
    let firsts = (0..recording.hosts().len()).filter_map(first);
    firsts.map(|event| ((event.time_s - EPOCH_S) * 100.0).round() / 100.0).collect()
}

fn is_port(sample: &Sample) -> bool {
    matches!(sample, Sample::Port(..))
}

#[test]
fn offsets_pass_along_chains_of_groups_and_move_counters_too() {
    // n0 and n1 share a group, n1 and n2 another, and n2 only sends to n3.
    let mut table = String::from("host,rank,group,seq,op,peer,start_s,duration_s\n");
    let errors_s = [0.0, 3600.0, -7.0, 0.0];
    let members = [
        (0, "a,{},all_reduce,"),
        (1, "a,{},all_reduce,"),
        (1, "b,{},all_reduce,"),
        (2, "b,{},all_reduce,"),
        (2, "c,{},send,3"),
        (3, "c,{},recv,2"),
    ];
    for seq in 0..500 {
        for (rank, call) in members {
            let (call, start_s) = (call.replace("{}", &seq.to_string()), EPOCH_S + f64::from(seq));
            table += &format!("n{rank},{rank},{call},{},0.5\n", start_s + errors_s[rank]);
        }
    }
    let recording = Folder::of(table).with("nic", nic(1..2, EPOCH_S + 3602.0, 9)).load();
    assert_eq!(firsts(&recording, |sample| matches!(sample, Sample::Call(..))), [0.5; 4]);
    assert_eq!(firsts(&recording, is_port), [2.0]);
    assert_eq!(recording.warnings(), ["corrected the clock of n1 by -3600 s"]);
}

#[test]
fn without_calls_hosts_are_laid_over_one_another_unless_they_overlap() {
    let recording = Folder::of(nic(0..3, EPOCH_S, 100))
        .with("an hour ahead", nic(3..4, EPOCH_S + 3601.0, 100))
        .with("from boot", nic(4..5, 77.0, 100))
        .with("joined late", nic(5..6, EPOCH_S + 60.0, 40))
        .load();
    assert_eq!(firsts(&recording, is_port), [0.0, 0.0, 0.0, 1.0, 0.0, 60.0]);
}

#[test]
fn samples_come_in_order_of_time() {
    let recording = Folder::of(timings(&job(40, None))).with("nic", nic(0..6, EPOCH_S, 30)).load();
    assert!(recording.samples().is_sorted_by(|a, b| a.time_s <= b.time_s));
    assert_eq!(recording.samples().filter(|event| is_port(&event.sample)).count(), 180);
}

#[test]
fn a_row_with_a_wild_time_is_skipped_with_a_warning() {
    let mut rows = job(20, None);
    (rows[30].start_s, rows[50].start_s) = (0.0, 9e9);
    let recording = Folder::of(timings(&rows)).load();
    assert!(warned(&recording, "skipped 2 row(s)"));
    assert!(recording.samples().all(|event| (event.time_s - EPOCH_S).abs() < 20.0));
}

#[test]
fn empty_years_take_few_evaluations() {
    let late = nic(0..2, EPOCH_S + 3e8, 50);
    let recording = Folder::of(nic(0..2, EPOCH_S, 50)).with("late", late).load();
    let mut evaluations = 0;
    let hidden = laggard_import::Progress::Hidden;
    recording.replay_watched(&Default::default(), hidden, |_, _| evaluations += 1);
    assert!((10..100).contains(&evaluations), "{evaluations}");
}
