use super::*;
use crate::sample::{Timing, group_id};
use proptest::prelude::*;

const SOCKET: &str = r#"{"job":4711,"attempt":1,"rank":5,"group":"dp","seq":9.0,"op":"all_reduce","bytes":"64","peer":null,"start_s":10.5,"duration_s":0.25,"extra":[1]}"#;
const HEAD: &str = r#""header":{"id":"0xab","rank":2,"n_ranks":8},"metadata":{"dump_timestamp_us":9000000,"hostname":"a","pid":77}"#;
const PERF: &str =
    r#""coll":"AllReduce","coll_sn":7,"coll_msg_size_bytes":4096,"coll_exec_time_us":500000"#;
const COMMA: &str = r#"{"ph":"X","cat":"COLL","name":"all_gather","ts":1000000,"dur":750000,"child_dur":250000,"comm_hash":"0x00000000000000ab","rank":3,"seq_num":4,"args":{"size":1024}}"#;

fn parse_all(lines: &[&str]) -> Vec<Record> {
    let mut parser = Parser::default();
    lines.iter().filter_map(|line| parser.parse(line.as_bytes()).unwrap()).collect()
}

fn fault(line: &str) -> String {
    parse_timings(line.as_bytes()).unwrap_err().to_string()
}

#[test]
fn a_socket_line_may_spell_numbers_and_names_either_way() {
    let record = parse_timings(SOCKET.as_bytes()).unwrap();
    assert_eq!((record.job.as_deref(), record.attempt), (Some("4711"), Some(1)));
    assert_eq!(record.process_id(), Some(ProcessId::Rank(5)));
    let call = record.call;
    assert_eq!((call.group, call.op, call.seq), (group_id("dp"), Op::AllReduce, 9));
    assert_eq!((call.bytes, call.peer), (Some(64), None));
    assert_eq!(call.timing, Timing::Finished { start_s: 10.5, duration_s: 0.25 });
}

#[test]
fn a_line_gives_its_step_where_that_is_a_count_and_its_groups_name() {
    for (written, step) in [("7", Some(7)), ("\"7\"", Some(7)), ("-1", None), ("\"eval\"", None)] {
        let line = SOCKET.replacen('{', &format!("{{\"step\":{written},"), 1);
        let parsed = parse_timings_annotated(line.as_bytes()).unwrap();
        assert_eq!((parsed.step, parsed.group_name.as_deref()), (step, Some("dp")), "{written}");
        assert_eq!(Parser::default().parse_annotated(line.as_bytes()).unwrap(), Some(parsed));
    }
}

#[test]
fn a_socket_line_without_a_duration_is_entered() {
    let record = parse_timings(SOCKET.replace("0.25", "null").as_bytes()).unwrap();
    assert_eq!(record.call.timing, Timing::Entered { start_s: 10.5 });
}

#[test]
fn a_bad_socket_line_is_told_its_fault() {
    assert_eq!(fault(&SOCKET.replace("\"seq\"", "\"sq\"")), "`seq` is missing");
    assert_eq!(fault(&SOCKET.replace("0.25", "-1")), "`duration_s` must be zero or more");
    assert_eq!(fault(&SOCKET.replace("10.5", "\"NaN\"")), "`start_s` must be a finite number");
    assert!(fault(&SOCKET.replace("4711", &format!("{:?}", "j".repeat(256)))).contains("255"));
    assert!(fault(&SOCKET[..40]).starts_with("bad JSON at column 40"));
    assert_eq!(fault("[1]"), "`the line` must be a JSON object");
}

#[test]
fn inspector_gives_a_start_only_when_verbose() {
    let trace = r#""event_trace_ts":{"coll_start_ts":1,"kernel_events":[{"kernel_start_ts":2500000},{"kernel_start_ts":2000000},{"kernel_start_ts":0}]}"#;
    let records = parse_all(&[
        &format!(r#"{{{HEAD},"coll_perf":{{{PERF}}}}}"#),
        &format!(r#"{{{HEAD},"coll_perf":{{{PERF},{trace}}}}}"#),
        &format!(r#"{{{HEAD},"coll_perf":{{{PERF},"coll_timing_source":"collective_cpu"}}}}"#),
    ]);
    let [plain, verbose] = &records[..] else { panic!("{records:?}") };
    assert_eq!((plain.host.as_deref(), plain.process_id()), (Some("a"), Some(ProcessId::Pid(77))));
    assert_eq!((plain.call.group, plain.call.group_rank, plain.call.seq), (0xab, Some(2), 7));
    assert_eq!(plain.call.timing, Timing::DurationOnly { seen_s: 9.0, duration_s: 0.5 });
    assert_eq!(verbose.call.timing, Timing::Finished { start_s: 2.0, duration_s: 0.5 });
}

#[test]
fn inspector_calls_belong_to_the_marker_above_them_unless_it_is_broken() {
    let marker = format!(r#"{{{HEAD},"dump_stats":{{"coll_records":1}}}}"#);
    let call = format!(r#"{{"coll_perf":{{{PERF}}}}}"#);
    let whole = format!(r#"{{{HEAD},"coll_perf":{{{PERF}}}}}"#);
    assert_eq!(parse_all(&[&marker, r#"{"proxy_trace":{}}"#, &call]), parse_all(&[&whole]));

    let mut parser = Parser::default();
    parser.parse(marker.as_bytes()).unwrap();
    parser.parse(&marker.as_bytes()[..30]).unwrap_err();
    assert!(matches!(parser.parse(call.as_bytes()), Err(LineError::Missing("header"))));
}

#[test]
fn sends_and_receives_are_counted_for_each_peer_and_direction() {
    let line = |op: &str, sn: u32, peer: u32| {
        let perf = format!(r#""p2p":"{op}","p2p_sn":{sn},"p2p_peer":{peer},"p2p_exec_time_us":5"#);
        format!(r#"{{{HEAD},"p2p_perf":{{{perf}}}}}"#)
    };
    let lines = [line("Send", 0, 1), line("Recv", 1, 1), line("Send", 2, 3), line("Send", 3, 1)];
    let records = parse_all(&lines.each_ref().map(String::as_str));
    assert_eq!(records.iter().map(|record| record.call.seq).collect::<Vec<_>>(), [0, 0, 0, 1]);
}

#[test]
fn comma_calls_start_when_their_transfers_do() {
    let group = r#"{"ph":"X","cat":"GROUP","name":"Group","ts":1,"dur":2}"#;
    let enqueued = COMMA.replace(r#""dur":750000,"child_dur":250000"#, r#""dur":9"#);
    let stuck = COMMA.replace(r#""child_dur":250000"#, r#""reclaimed":true"#);
    let records = parse_all(&[group, COMMA, group, &enqueued, &stuck]);
    let [done, stuck] = &records[..] else { panic!("{records:?}") };
    assert_eq!((done.call.group, done.call.op, done.call.seq), (0xab, Op::AllGather, 4));
    assert_eq!(done.call.timing, Timing::Finished { start_s: 1.5, duration_s: 0.25 });
    assert_eq!(stuck.call.timing, Timing::Entered { start_s: 1.0 });
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        cases: 2000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_line_gives_an_error_or_a_finite_time(
        which in 0..3usize,
        edits in prop::collection::vec((any::<usize>(), prop::sample::select(&b"\"\\{}[]:,-.e09 \xff"[..])), 1..4),
    ) {
        let inspector = format!(r#"{{{HEAD},"coll_perf":{{{PERF}}}}}"#);
        let mut line = [SOCKET, &inspector, COMMA][which].as_bytes().to_vec();
        let mut parser = Parser::default();
        prop_assert!(parser.parse(&line).unwrap().is_some());
        for (at, byte) in edits {
            let at = at % line.len();
            line[at] = byte;
        }
        if let Ok(Some(record)) = parser.parse(&line) {
            prop_assert!(record.call.timing.known_at_s().is_finite());
        }
    }
}
