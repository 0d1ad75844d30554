use super::*;
use crate::fixture::{ALLOCATED, Tree};
use laggard_ring::{Function, Writer};
use laggard_telemetry::report::{Batch, Rank};
use laggard_telemetry::wire;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;

const SENDER: Sender = Sender { pid: 1, uid: 1000 };

fn line(job: &str, seq: u64, start_s: f64) -> String {
    format!(
        r#"{{"job":"{job}","attempt":0,"rank":3,"group":"{job}","seq":{seq},"op":"all_reduce","bytes":4096,"peer":1,"group_size":8,"start_s":{start_s},"duration_s":0.1}}"#
    ) + "\n"
}

/// The seeds of the mutation tests. Set `FUZZ_SEEDS` for a longer search.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("FUZZ_SEEDS").map_or(40, |count| count.parse().unwrap())
}

fn host(environment: &str) -> (Tree, Arc<Agent>) {
    let procfs = Tree::new();
    procfs.process(SENDER.pid, SENDER.uid, "", environment);
    let agent = procfs.agent(&[]);
    (procfs, agent)
}

/// Cuts a report, which the analyzer must accept, and gives its ranks.
fn ranks(agent: &Agent, now_s: f64) -> Vec<Rank> {
    let batch = Batch {
        host: lock(&agent.host).clone(),
        sent_s: now_s,
        reports: vec![agent.report(now_s)],
    };
    let mut batch = wire::decode(&wire::encode(&batch).unwrap()).unwrap();
    batch.reports.remove(0).jobs.into_iter().flat_map(|job| job.ranks).collect()
}

#[test]
fn a_bad_line_costs_only_itself() {
    let (_procfs, agent) = host("");
    let text = [
        line("j", 0, 1.0),
        "{\"op\":\r\n\r\n".into(),
        line("j", 1, 2.0),
        line("j", 2, 9e9),
        line("j", 3, 3.0),
    ];
    assert!(take_lines(&agent, SENDER, text.concat().as_bytes(), 4.0).is_err());
    let totals = ["calls_total", "bad_line", "implausible_time"].map(|text| agent.total(text));
    assert_eq!(totals, [3.0, 1.0, 1.0]);
}

#[test]
fn the_step_of_each_line_reaches_the_report() {
    let (_procfs, agent) = host("");
    for seq in 0..60 {
        let text =
            line("j", seq, seq as f64).replacen('{', &format!(r#"{{"step":{},"#, seq / 3), 1);
        take_lines(&agent, SENDER, text.as_bytes(), seq as f64 + 0.5).unwrap();
    }
    assert_eq!(ranks(&agent, 60.0)[0].tracks[0].seqs_per_step, 3);
}

#[test]
fn a_rank_that_is_stuck_is_reported_with_the_name_of_its_group() {
    let (_procfs, agent) = host("");
    let text = line("tp-3", 0, 1.0) + &line("tp-3", 1, 2.0).replace("0.1}", "null}");
    take_lines(&agent, SENDER, text.as_bytes(), 2.0).unwrap();
    assert_eq!(ranks(&agent, 30.0)[0].stuck_in_group, "tp-3");
}

/// A rank with one-second steps, whose clock steps at 100 s. Gives its report at each fifth second.
fn with_a_clock_step(step_s: f64, hangs_s: f64) -> Vec<(f64, Rank)> {
    let (_procfs, agent) = host("");
    let mut reports = Vec::new();
    for seq in 0..400 {
        let now_s = seq as f64 + 0.2;
        let start_s = seq as f64 + if seq >= 100 { step_s } else { 0.0 };
        if now_s < hangs_s {
            take_lines(&agent, SENDER, line("j", seq, start_s).as_bytes(), now_s).unwrap();
        }
        reports.extend((seq % 5 == 4).then(|| (now_s, ranks(&agent, now_s).remove(0))));
    }
    assert_eq!(agent.total("clock_steps_total"), 1.0, "a step of {step_s} s");
    reports
}

#[test]
fn a_step_of_the_jobs_clock_makes_no_silence_and_no_long_step() {
    for step_s in [-7200.0, -150.0, -20.0, 20.0, 300.0, 7200.0] {
        let reports = with_a_clock_step(step_s, f64::INFINITY);
        for (now_s, rank) in &reports {
            assert!(rank.quiet_s < 10.0, "{step_s}: quiet for {} s at {now_s}", rank.quiet_s);
            let mut own_us = rank.tracks.iter().flat_map(|track| &track.own_us);
            assert!(own_us.all(|&us| us < 1_000_000), "{step_s}: {rank:?}");
        }
        assert!(reports[25..].iter().all(|(_, rank)| !rank.tracks.is_empty()), "{step_s}");
    }
}

#[test]
fn a_hang_soon_after_a_step_of_the_clock_shows_on_time() {
    for (step_s, hangs_s) in [(300.0, 101.0), (300.0, 130.0), (-150.0, 130.0)] {
        for (now_s, rank) in with_a_clock_step(step_s, hangs_s) {
            let error_s = f64::from(rank.quiet_s) - (now_s - hangs_s);
            assert!(now_s < hangs_s || error_s.abs() < 2.0, "{step_s}: {error_s} at {now_s}");
        }
    }
}

#[test]
fn a_recording_that_is_played_fast_or_sent_in_batches_has_no_clock_step() {
    let fast: fn(u64) -> f64 = |seq| seq as f64 / 100.0;
    for arrives_s in [fast, |seq| (seq / 20 * 20 + 19) as f64 + 0.2] {
        let (_procfs, agent) = host("");
        for seq in 0..400 {
            let text = line("j", seq, seq as f64);
            take_lines(&agent, SENDER, text.as_bytes(), arrives_s(seq)).unwrap();
        }
        assert_eq!((agent.total("calls_total"), agent.total("clock_steps_total")), (400.0, 0.0));
    }
}

#[test]
fn collectives_have_room_however_many_peers_there_are() {
    for (ops, peers) in [(&["send", "recv"][..], 64), (&["send", "recv"], 500), (&["recv"], 500)] {
        let (_procfs, agent) = host("");
        let mut last = Vec::new();
        for seq in 0..30 {
            let start_s = seq as f64;
            let part = |op, peer| {
                let text = line("j", seq, start_s).replace("all_reduce", op);
                text.replace(r#""peer":1"#, &format!(r#""peer":{peer}"#))
            };
            let parts = (0..peers).flat_map(|peer| ops.iter().map(move |op| part(op, peer)));
            let gradients =
                line("j", seq, start_s + 0.5).replace(r#""group":"j""#, r#""group":"dp""#);
            let text = String::from_iter(parts) + &gradients;
            let entered = text.replace(r#","duration_s":0.1"#, "");
            take_lines(&agent, SENDER, (entered + &text).as_bytes(), start_s + 0.7).unwrap();
            last = ranks(&agent, start_s + 0.8);
        }
        let group = laggard_telemetry::sample::group_id("dp");
        assert!(last[0].tracks.iter().any(|track| track.group == group), "{ops:?} {peers}");
    }
}

#[test]
fn mutated_datagrams_never_spoil_a_report() {
    let extremes = [
        "0",
        "-1",
        "1e308",
        "-1e308",
        "1e-320",
        "4294967295",
        "18446744073709551615",
        "9223372036854775807",
        "null",
        "\"\"",
        "\"send\"",
        "\"recv\"",
        "[]",
    ];
    for seed in seeds() {
        let (random, (_procfs, agent)) = (&mut StdRng::seed_from_u64(seed), host(""));
        for seq in 0..400 {
            let now_s = seq as f64 / 4.0;
            let sound = line("j", seq, now_s);
            let mut fields: Vec<String> =
                sound.trim_matches(['{', '}', '\n']).split(',').map(Into::into).collect();
            for _ in 0..random.random_range(0..3) {
                let field = &mut fields[random.random_range(0..11)];
                *field = format!(
                    "{}:{}",
                    field.split(':').next().unwrap(),
                    extremes.choose(random).unwrap()
                );
            }
            let mut text = format!("{{{}}}", fields.join(",")).into_bytes();
            let at = random.random_range(0..text.len());
            match random.random_range(0..12) {
                0 => text[at] = random.random(),
                1 => text.truncate(at),
                2 => text.extend_from_within(at..),
                _ => {}
            }
            let _ = take_lines(&agent, SENDER, &text, now_s);
            if seq % 20 == 19 {
                assert!(!ranks(&agent, now_s).is_empty(), "seed {seed}");
            }
        }
        assert!(
            agent.total("calls_total") > 100.0 && agent.total("bad_line") > 50.0,
            "seed {seed}"
        );
    }
}

fn ring(agent: &Agent) -> (Writer, rings::Rings) {
    let (writer, mut rings) = (Writer::create().unwrap(), rings::Rings::default());
    for _ in 0..2 {
        rings.accept(agent, (SENDER, writer.as_fd().try_clone_to_owned().unwrap())).unwrap();
    }
    (writer, rings)
}

fn record(seq: u64, start_s: f64, end_s: Option<f64>) -> laggard_ring::Record {
    let (function, ns) = (Function::named(b"AllReduce"), |seconds| (seconds * 1e9) as u64);
    laggard_ring::Record {
        function,
        seq,
        start_ns: ns(start_s),
        end_ns: end_s.map(ns),
        ..Default::default()
    }
}

#[test]
fn a_ring_gives_each_call_once_and_shows_the_one_that_is_stuck() {
    let (_procfs, agent) = host("RANK=4");
    let (writer, mut rings) = ring(&agent);
    let sound = [(0, 1.0, None), (0, 1.0, Some(1.1)), (0, 1.0, Some(1.2))];
    let unsound = [(1, 0.0, Some(2.0)), (2, 3.0, Some(2.5)), (3, 3.0, Some(900.0))];
    for (seq, start_s, end_s) in sound.into_iter().chain(unsound).chain([(4, 4.0, None)]) {
        writer.push(&record(seq, start_s, end_s));
    }
    rings.drain(&agent, 4.0);
    assert_eq!(["calls_total", "implausible_time"].map(|text| agent.total(text)), [2.0, 3.0]);
    let rank = ranks(&agent, 60.0).remove(0);
    assert_eq!((rank.number, rank.stuck_in.map(|call| call.seq)), (4, Some(4)));
}

#[test]
fn records_with_any_contents_never_spoil_a_report() {
    for seed in seeds() {
        let (random, (_procfs, agent)) = (&mut StdRng::seed_from_u64(seed), host(""));
        let (writer, mut rings) = ring(&agent);
        for seq in 0..400 {
            let now_s = 1.0 + seq as f64 / 4.0;
            let mut record = record(seq, now_s - 0.1, Some(now_s));
            let wild = *[0, 1, u64::MAX, u64::MAX - 1, 1 << 63, 1 << 32, random.random()]
                .choose(random)
                .unwrap();
            match random.random_range(0..20) {
                0 => record.group = wild,
                1 => record.seq = wild,
                2 => record.bytes = wild,
                3 => record.start_ns = wild,
                4 => record.end_ns = Some(wild),
                5 => (record.end_ns, record.seq) = (None, wild),
                6 => {
                    (record.function, record.peer) =
                        (Function(random.random_range(0..14)), wild as u32)
                }
                7 => (record.group_rank, record.group_size) = (random.random(), wild as u32),
                _ => {}
            }
            writer.push(&record);
            rings.drain(&agent, now_s);
            if seq % 20 == 19 {
                ranks(&agent, now_s);
            }
        }
        assert!(agent.total("calls_total") > 200.0, "seed {seed}");
    }
}

#[test]
fn memory_and_series_stay_flat_through_ten_thousand_jobs() {
    let (_procfs, agent) = host("");
    let mut levels = Vec::new();
    for job in 0..10_000 {
        // One sender that moves on from job to job, among others that have exited.
        let sender = if job % 2 == 0 { SENDER } else { Sender { pid: job + 1, uid: job } };
        let now_s = f64::from(job);
        take_lines(&agent, sender, line(&format!("{job:05}"), 0, now_s).as_bytes(), now_s).unwrap();
        if job % 5 == 4 {
            assert!(agent.report(now_s).jobs.len() >= 5);
        }
        if job % 2000 == 1999 {
            let series = agent.board.exposition("h", now_s).unwrap().lines().count();
            levels.push((series, ALLOCATED.get()));
        }
    }
    let (series, bytes) = levels[0];
    assert!(levels.iter().all(|level| level.0 == series && level.1 < bytes + 20_000), "{levels:?}");
}

fn inspector_line(seq: u64, now_s: f64) -> String {
    let (header, written_us) = (r#"{"id":"0x1f","rank":0,"n_ranks":8}"#, now_s * 1e6);
    let metadata = format!(r#"{{"hostname":"pod","pid":77,"dump_timestamp_us":{written_us}}}"#);
    let perf = format!(r#"{{"coll":"AllReduce","coll_sn":{seq},"coll_exec_time_us":900}}"#);
    format!("{{\"header\":{header},\"metadata\":{metadata},\"coll_perf\":{perf}}}\n")
}

/// An agent that follows a folder, and a way to let it look and count its calls.
fn following(folder: &Tree, procfs: &Path) -> (Arc<Agent>, impl FnMut() -> f64 + use<>) {
    let (folder, procfs) = (folder.path().to_str().unwrap(), procfs.to_str().unwrap());
    let flags = ["agent", "--host", "node-1", "--job", "j", "--follow", folder, "--procfs", procfs];
    let agent = Agent::new(clap::Parser::parse_from(flags));
    let mut follower = follow::Follower::new(&agent);
    (agent.clone(), move || {
        follower.search(&agent, 100.0);
        follower.read(&agent, 100.0);
        agent.total("calls_total")
    })
}

#[test]
fn a_file_is_followed_through_half_lines_renaming_and_truncation() {
    let folder = Tree::new();
    let path = folder.path().join("pod-pid77.log");
    let create = || File::options().create(true).append(true).open(&path).unwrap();
    let write = |mut file: &File, text: &str| file.write_all(text.as_bytes()).unwrap();
    let [old, first, second] = [0, 1, 2].map(|seq| inspector_line(seq, 100.0));
    let file = create();
    write(&file, &(old.clone() + &old[..9]));
    let (agent, mut calls) = following(&folder, Path::new("/proc"));
    assert_eq!(calls(), 0.0, "what was there at the start is skipped");
    write(&file, &[&old[9..], &first, &second[..30]].concat());
    assert_eq!(calls(), 1.0);

    std::fs::rename(&path, path.with_extension("log.1")).unwrap();
    write(&file, &second[30..]);
    let file = create();
    write(&file, &(inspector_line(3, 100.0) + &inspector_line(4, 100.0)));
    assert_eq!(calls(), 4.0);

    std::fs::copy(&path, path.with_extension("log.2")).unwrap();
    file.set_len(0).unwrap();
    write(&file, &inspector_line(5, 100.0));
    assert_eq!((calls(), agent.total("bad_line")), (5.0, 0.0));

    write(&file, &("x".repeat(lines::MAX_LINE_BYTES + 9) + "\n" + &inspector_line(6, 100.0)));
    assert_eq!((calls(), calls(), agent.total("bad_line")), (5.0, 6.0, 1.0));
    assert!(!ranks(&agent, 100.0)[0].durations.is_empty());
}

#[test]
fn comma_is_tied_to_the_process_that_has_its_file_open() {
    let folder = Tree::new();
    let (agent, mut calls) = following(&folder, Path::new("/proc"));
    calls();
    let line = r#"{"name":"AllReduce","cat":"COLL","ph":"X","ts":99000000,"dur":900,"comm_hash":"0x1f","rank":0,"seq_num":1}"#;
    let mut file = File::create(folder.path().join("latency.txt")).unwrap();
    writeln!(file, "{line}").unwrap();
    assert_eq!(calls(), 1.0);
    assert_eq!(
        agent.jobs.gpu_user(std::process::id(), None, 100.0).unwrap().1.unwrap(),
        ranks(&agent, 100.0)[0].id()
    );
}

#[test]
fn a_rank_is_untimed_when_comma_keeps_a_tenth_of_its_receives() {
    for (every, untimed) in [(1, Untimed::No), (10, Untimed::UnseenCalls)] {
        let folder = Tree::new();
        let (agent, mut calls) = following(&folder, Path::new("/proc"));
        calls();
        let mut file = File::create(folder.path().join("latency.txt")).unwrap();
        for step in 0..200 {
            for name in ["Send"].into_iter().chain((step % every == 0).then_some("Recv")) {
                let rest = r#""cat":"P2P","ph":"X","dur":900,"comm_hash":"0x1f","rank":0,"peer":1"#;
                writeln!(file, r#"{{"name":"{name}","ts":{},{rest}}}"#, 99_000_000 + 1000 * step)
                    .unwrap();
            }
        }
        calls();
        assert_eq!(ranks(&agent, 100.0)[0].untimed(), untimed);
    }
}

#[test]
fn a_closed_file_counts_only_if_it_names_this_host_and_a_process_of_its_owner() {
    let (folder, procfs) = (Tree::new(), Tree::new());
    let uid = rustix::process::geteuid().as_raw();
    procfs.process(5, uid, "", "");
    procfs.process(6, uid + 1, "", "");
    let (agent, mut calls) = following(&folder, procfs.path());
    calls();
    for name in ["job/node-1-pid5.log", "job/node-2-pid5.log", "node-1-pid6.log", "node-1-pid7.log"]
    {
        folder.write(name, inspector_line(0, 100.0));
    }
    assert_eq!(calls(), 1.0);
    assert_eq!(ranks(&agent, 100.0)[0].id(), laggard_telemetry::sample::ProcessId::Pid(5));
}
