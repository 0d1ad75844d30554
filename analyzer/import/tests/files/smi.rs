use crate::support::*;
use laggard_import::{Recording, Sample};
use laggard_telemetry::sample::GpuSample;

/// 2027-01-15 08:00:00 UTC is the tests' epoch.
pub const LOG: &str = "\
timestamp, index, name, utilization.gpu [%], power.draw [W], clocks.current.sm [MHz], clocks_throttle_reasons.active
2027/01/15 08:00:00.250, 0, NVIDIA H100, 50 %, 612.50 W, 1980 MHz, 0x0000000000000020
2027/01/15 08:00:00.500, 1, NVIDIA H100, [N/A], [Not Supported], 345 MHz, [N/A]
";

fn readings(recording: &Recording) -> Vec<(u32, GpuSample)> {
    let readings = recording.samples().filter_map(|event| match event.sample {
        Sample::Gpu(index, sample) => Some((index, sample)),
        _ => None,
    });
    readings.collect()
}

#[test]
fn a_log_reads_the_same_with_or_without_units() {
    let busy = GpuSample {
        time_s: EPOCH_S + 0.25,
        power_w: Some(612.5),
        sm_clock_mhz: Some(1980.0),
        utilization: Some(0.5),
        throttle_reasons: Some(0x20),
        ..GpuSample::default()
    };
    let blind =
        GpuSample { time_s: EPOCH_S + 0.5, sm_clock_mhz: Some(345.0), ..Default::default() };
    let bare = LOG.replace(" %,", ",").replace(" W,", ",").replace(" MHz,", ",");
    for log in [LOG, &bare, &LOG.replace("2027/01/15 ", "2027-01-15T"), &LOG.repeat(2)] {
        let recording = Folder::new().with("n7.csv", log).load();
        assert_eq!(recording.hosts().join(" "), "n7");
        assert_eq!(readings(&recording), [(0, busy), (1, blind)]);
    }
}

#[test]
fn reasons_may_come_as_words() {
    let log = "timestamp, clocks.sm, clocks_event_reasons.hw_slowdown, clocks_event_reasons.sw_power_cap\n\
               2027/01/15 08:00:00, 900, Active, Not Active\n";
    assert_eq!(readings(&Folder::of(log).load())[0].1.throttle_reasons, Some(0x8));
}

#[test]
fn a_log_in_local_time_joins_its_hosts_timings() {
    let log = LOG.replace("08:00:00", "00:00:05");
    let recording = Folder::of(timings(&job(30, None))).with("gpus_n3_run7.csv", log).load();
    assert_eq!(recording.hosts().len(), 6);
    assert!((readings(&recording)[0].1.time_s - EPOCH_S - 5.25).abs() < 0.01);
}

#[test]
fn a_drivers_message_among_the_rows_is_a_warning() {
    let message = "Unable to determine the device handle for GPU2: Unknown Error\n";
    let recording = Folder::of(format!("{LOG}{message}")).load();
    assert!(warned(&recording, "line 4: skipped nvidia-smi's message \"Unable to"));
}

#[test]
fn what_is_ambiguous_is_refused() {
    assert!(Folder::of(LOG.replace("2027/01/15", "01/02/2027")).fault().contains("year first"));
    let log = "timestamp, power.draw\n2027/01/15 08:00:00.001, 70\n2027/01/15 08:00:00.002, 500\n";
    assert!(Folder::of(log).fault().contains("several GPUs and no `index`"));
}

#[test]
fn real_queries_of_every_field_are_read() {
    let Some(folder) = shared("samples/nvsmi-formats") else { return };
    for name in
        ["h100-80gb-hbm3__590.48.01", "h100-mig__590.48.01", "h200__590.48.01", "l40s__595.80"]
    {
        let capture = std::fs::read_to_string(folder.join(format!("{name}.txt"))).unwrap();
        let queries =
            capture.split("\ntimestamp, ").filter(|text| text.starts_with("driver_version"));
        let table = |query: &str| format!("timestamp, {}\n", query.split("\n\n").next().unwrap());
        let readings = readings(&Folder::of(queries.map(table).collect::<String>()).load());
        assert!(readings.len() >= 2, "{name}");
        for (_, sample) in readings {
            assert!((20.0..800.0).contains(&sample.power_w.unwrap()), "{name}");
            assert!(sample.sm_clock_mhz.is_some() && sample.throttle_reasons.is_some(), "{name}");
        }
    }
}

/// Two minutes of a host whose four GPUs are alike.
fn sound_log() -> Vec<String> {
    let row = |(second, gpu)| {
        format!(
            "2027/01/15 08:{:02}:{:02}.000, {gpu}, H100, 100 %, 612.50 W, 1980 MHz, 0x0\n",
            second / 60,
            second % 60
        )
    };
    let rows = (0..120).flat_map(|second| (0..4).map(move |gpu| (second, gpu))).map(row);
    LOG.split_inclusive('\n').take(1).map(Into::into).chain(rows).collect()
}

#[test]
fn torn_lines_are_skipped_and_counted_unless_they_are_many() {
    let mut lines = sound_log();
    lines[50].drain(..40);
    lines[90].drain(..9);
    lines[130].truncate(30);
    let recording = Folder::of(lines.concat()).load();
    assert_eq!(readings(&recording).len(), 480 - 4);
    assert!(warned(&recording, "line 51: skipped 3 torn line(s)"), "{:?}", recording.warnings());
    lines[200..260].iter_mut().for_each(|line| drop(line.drain(..40)));
    assert!(Folder::of(lines.concat()).fault().starts_with("data, line 51: "));
}

#[test]
fn one_hosts_log_says_that_its_gpus_were_compared() {
    let job = Folder::of(sound_log().concat()).judge();
    assert!(job.summary.contains("4 GPUs were compared"), "{}", job.summary);
}
