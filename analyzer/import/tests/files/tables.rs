use crate::support::*;
use laggard_import::Sample;
use laggard_telemetry::sample::{Call, Op, ProcessId, Timing, group_id};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};

fn each_line(text: &str, change: impl Fn(&str) -> String) -> String {
    text.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn a_timings_row_becomes_a_call() {
    let table = "note,duration_s,start_s,peer,op,seq,group,pid,host,group_size,job,attempt\n\
                 \"a, \"\"b\"\"\nc\",0.25,10,3,Send,7,pp,99,a,4,j,2\n,,11,,all_gather,8,dp,99,a,,j,2\n";
    let recording = Folder::of(table).load();
    let [(host, process, send), (.., entered)] = calls(&recording)[..] else { panic!() };
    assert_eq!((host, &*process.job.id, process.job.attempt), ("a", "j", 2));
    assert_eq!(process.id, ProcessId::Pid(99));
    let timing = Timing::Finished { start_s: 10.0, duration_s: 0.25 };
    let (group, peer, group_size) = (group_id("pp"), Some(3), Some(4));
    let (bytes, group_rank) = (None, None);
    assert_eq!(
        send,
        Call { group, op: Op::Send, seq: 7, bytes, peer, group_rank, group_size, timing }
    );
    assert_eq!(entered.timing, Timing::Entered { start_s: 11.0 });
}

#[test]
fn counter_rows_keep_missing_apart_from_zero() {
    let nic = "host,nic,time_s,tx_bytes,rx_bytes,link_rate_bps,errors\na,ib0,1,0,,4e11,2\n";
    let gpu = "host,gpu,time_s,uuid,power_w,utilization,temperature_c,throttle_reasons\n\
               a,3,2,GPU-x,,0.5,61,0x20\n";
    let recording = Folder::new().with("1", nic).with("2", gpu).load();
    let samples: Vec<_> = recording.samples().map(|event| event.sample).collect();
    let [
        Sample::HostJob(_),
        Sample::Port("ib0", port),
        Sample::GpuIdentity(3, identity),
        Sample::Gpu(3, gpu),
        Sample::GpuHealth(3, health),
    ] = samples[..]
    else {
        panic!("{samples:?}")
    };
    assert_eq!((port.tx_bytes, port.rx_bytes, port.errors), (Some(0), None, Some(2)));
    assert_eq!((port.link_rate_bps, port.congestion_events), (Some(4e11), None));
    assert_eq!(identity.uuid.as_deref(), Some("GPU-x"));
    assert_eq!((gpu.power_w, gpu.utilization, gpu.throttle_reasons), (None, Some(0.5), Some(0x20)));
    assert_eq!(health.temperature_c, Some(61.0));
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let rows = job(12, None);
    let clean = timings(&rows);
    let (_, body) = clean.split_once('\n').unwrap();
    let mut shuffled = [&rows[..], &rows[5..20]].concat();
    shuffled.shuffle(&mut StdRng::seed_from_u64(1));
    let (early, late) = (timings(&rows[..30]), timings(&rows[30..]));
    let variants: [(&str, Vec<u8>); 17] = [
        ("shuffled and repeated", timings(&shuffled).into()),
        ("gzipped", gzip(&clean)),
        ("joined gzips", [gzip(&early), gzip(&late)].concat()),
        ("Windows", format!("\u{feff}{}", clean.replace('\n', "\r\n")).into()),
        ("old Mac", clean.replace('\n', "\r").into()),
        ("no last line end", clean.trim_end().into()),
        ("tabs", clean.replace(',', "\t").into()),
        ("decimal commas", clean.replace(',', ";").replace('.', ",").into()),
        ("spaces", clean.replace(',', " , ").into()),
        ("quotes", each_line(&clean, |line| format!("\"{}\"", line.replace(',', "\",\""))).into()),
        (
            "reversed",
            each_line(&clean, |line| line.rsplit(',').collect::<Vec<_>>().join(",")).into(),
        ),
        ("title", format!("Run 7, exported\n\n{clean}").into()),
        ("header's case", format!("{}\n{body}", TIMINGS.to_uppercase().replace('_', " ")).into()),
        ("empty rows", clean.replace("\nn3", "\n\n,,,,,,,\n# note\nn3").into()),
        ("whole floats", clean.replace("65536", "65536.0").into()),
        ("thousands", clean.replace("65536", "\"65,536\"").into()),
        ("empty columns", each_line(&clean, |line| format!("{line},,")).into()),
    ];
    let expected = content(&Folder::of(&clean).load());
    assert_eq!(expected.len(), 6 * 13);
    for (name, bytes) in variants {
        let recording = Folder::of(bytes).try_load().unwrap_or_else(|e| panic!("{name}: {e}"));
        assert_eq!(content(&recording), expected, "{name}");
        assert_eq!(recording.warnings(), [""; 0], "{name}");
    }
}

#[test]
fn a_bad_row_is_named_by_file_line_and_cause() {
    let good = "a,0,dp,0,all_reduce,8,1.5,0.1";
    let cases = [
        (
            "a,0,dp,1,all_reduce,8,soon,0.1",
            "`start_s` is \"soon\"; it must be a number, such as 1234.5",
        ),
        ("a,0,dp,1,all_reduce,8,NaN,0.1", "`start_s` is \"NaN\"; it must be a number"),
        (
            "a,0,dp,1,all_reduce,8,2,inf",
            "`duration_s` is \"inf\"; it must be a number, such as 1234.5",
        ),
        ("a,0,dp,1,all_reduce,8,2,-1", "`duration_s` is \"-1\"; it must be zero or more"),
        (
            "a,0,dp,1.5,all_reduce,8,2,1",
            "`seq` is \"1.5\"; it must be a whole number, zero or more",
        ),
        (
            "a,\x1b[2J,dp,1,send,8,2,1",
            "`rank` is \"\\u{1b}[2J\"; it must be a whole number, zero or more",
        ),
        (",0,dp,1,all_reduce,8,2,1", "`host` is empty"),
        ("a,0,dp,1,all_reduce,8,1.8e12,0", "the time 1.8e12 is too large: times are in seconds"),
        ("a,0,dp", "the row has 3 cells, and the header 8"),
        ("a,0,dp,1,all_reduce,8,2,5,0,1", "the row has 10 cells, and the header 8"),
        ("a,0,\"dp,1,all_reduce,8,2,1", "a quote in this row is never closed"),
    ];
    for (bad, cause) in cases {
        for end in ["\n", "\r\n"] {
            let table = [TIMINGS, good, "", bad, good, ""].join(end);
            assert_eq!(Folder::of(table).fault(), format!("data, line 4: {cause}"));
        }
    }
}

#[test]
fn a_clock_may_have_a_mark_between_its_thousands() {
    let table = |mhz| format!("host;gpu;time_s;sm_clock_mhz\n;;s;MHz\na;0;1,5;{mhz}\n");
    let expected = content(&Folder::of(table("1980")).load());
    for mhz in ["1.980", "1,980", "1.980,0", "1 980", "1,980 MHz"] {
        assert_eq!(content(&Folder::of(table(mhz)).load()), expected, "{mhz}");
    }
}

#[test]
fn names_that_look_alike_get_a_warning() {
    let recording = Folder::of(format!("{NIC}\nn1,ib0,1,1,1\nN1.,ib0,2,2,2\n")).load();
    assert!(warned(&recording, "\"N1.\" and \"n1\" count as two hosts"));
}

#[test]
fn percentages_do_not_pass_as_shares() {
    let fault = Folder::of("host,gpu,time_s,utilization\na,0,1,0\na,0,2,97\n").fault();
    assert!(fault.starts_with("data, line 3: `utilization` is \"97\"; it must be from 0 to 1"));
}

#[test]
fn a_half_written_last_line_is_skipped_with_a_warning_wherever_it_was_cut() {
    let rows = job(3, None);
    let (whole, less) = (timings(&rows), timings(&rows[..17]));
    let expected = content(&Folder::of(&less).load());
    for length in less.len() + 1..whole.len() - 1 {
        let recording = Folder::of(&whole[..length]).load();
        assert_eq!(content(&recording), expected);
        assert!(warned(&recording, "line 19: skipped the last line"));
    }
}

#[test]
fn a_missing_or_doubled_column_is_named() {
    let fault = Folder::of("host,rank,group,op,start_s,duration_s\n").fault();
    assert!(fault.contains("lacks `seq`; a timings table has the columns host,rank,"), "{fault}");
    let fault = Folder::of("host,nic,time_s,tx_bytes\n").fault();
    assert!(fault.contains("lacks `rx_bytes`"), "{fault}");
    let fault = Folder::of(format!("{TIMINGS},seq\n")).fault();
    assert!(fault.contains("two columns called `seq`"), "{fault}");
}

#[test]
fn endless_rows_and_names_are_refused() {
    let fault = Folder::of(gzip(format!("{TIMINGS}\n{}", "x".repeat(2 << 20)))).fault();
    assert!(fault.starts_with("data, line 2: the row is over 1 MiB"), "{fault}");
    let fault = Folder::of(format!("{NIC}\n{},ib0,1,1,1\n", "h".repeat(256))).fault();
    assert!(fault.ends_with("…\" is over 255 bytes long"), "{fault}");
}

#[test]
fn a_long_file_is_read_to_its_end_and_its_lines_counted() {
    let table = timings(&job(3000, None)).replace('\n', "\r\n");
    assert_eq!(calls(&Folder::of(gzip(&table)).load()).len(), 18_000);
    assert!(Folder::of(table + "1,2\r\n").fault().starts_with("data, line 18002: "));
}

#[test]
fn a_gzip_that_is_cut_short_is_an_error() {
    let packed = gzip(timings(&job(3000, None)));
    assert!(Folder::of(&packed[..packed.len() / 2]).fault().contains("gzip data is cut short"));
}

#[test]
fn a_row_that_two_writers_tore_is_skipped_and_counted() {
    let table = timings(&job(30, None)).replace("n2,2,dp,9,all_", "");
    let recording = Folder::of(table).load();
    assert_eq!(calls(&recording).len(), 179);
    assert!(warned(&recording, "skipped 1 torn line"), "{:?}", recording.warnings());
}
