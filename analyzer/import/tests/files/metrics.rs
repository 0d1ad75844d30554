//! dcgm-exporter's and node_exporter's metrics, as replies of Prometheus and as CSV.

use crate::support::*;
use laggard_detect::Config;
use laggard_detect::result::{JobResult, Verdict};
use laggard_import::{Progress, Sample};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

const CLOCK: &str = "DCGM_FI_DEV_SM_CLOCK";

/// Twenty minutes of four hosts with two GPUs, read every 30 s and scraped every 15 s, each at its
/// own moment. GPU 1 of n2 runs at 1,200 MHz in the readings for which `is_slow` holds.
fn series(is_slow: impl Fn(u32) -> bool) -> Vec<Value> {
    let (mut all, mut random) = (Vec::new(), StdRng::seed_from_u64(2));
    for (host, gpu) in (0..4).flat_map(|host| [(host, 0), (host, 1)]) {
        for (name, sound, slow, noise) in [
            (CLOCK, 1950.0, 1200.0, 0.0),
            ("DCGM_FI_DEV_POWER_USAGE", 650.0, 480.0, 9.0),
            ("DCGM_FI_DEV_GPU_UTIL", 100.0, 100.0, 0.0),
        ] {
            let stored = |reading: u32| {
                let level = if (host, gpu) == (2, 1) && is_slow(reading) { slow } else { sound };
                let value: f64 = level + noise * random.random::<f64>();
                [0, 15].map(|s| {
                    json!([EPOCH_S + f64::from(30 * reading + 4 * host + s), value.to_string()])
                })
            };
            let labels = json!({
                "__name__": name, "Hostname": format!("n{host}"), "gpu": gpu.to_string(),
                "UUID": format!("GPU-{host}-{gpu}"), "instance": format!("10.0.0.{host}:9400"),
                "job": "dcgm",
            });
            all.push(
                json!({"metric": labels, "values": (0..40).flat_map(stored).collect::<Value>()}),
            );
        }
    }
    all
}

fn reply(series: &[Value]) -> String {
    json!({"status": "success", "data": {"resultType": "matrix", "result": series}}).to_string()
}

fn jobs(folder: &Folder) -> Vec<JobResult> {
    folder.load().replay(&Config::default(), Progress::Hidden).document.jobs
}

#[test]
fn the_default_fields_name_a_throttled_gpu_and_say_what_they_cannot_show() {
    let job = Folder::of(reply(&series(|reading| reading >= 20))).judge();
    assert_eq!((suspects(&job), &job.suspects[0].gpus[..]), (vec!["n2"], &[1][..]));

    let job = Folder::of(reply(&series(|_| false))).judge();
    assert_eq!(
        (job.verdict, job.step_time_s, job.hosts_without_data.len()),
        (Verdict::Unknown, None, 0)
    );
    let warnings = job.warnings.concat();
    assert!(
        warnings.contains("read seldom") && warnings.contains("turn on DCGM_FI_PROF_SM_ACTIVE")
    );
}

#[test]
fn two_odd_readings_are_not_four_for_being_stored_twice() {
    assert_eq!(suspects(&Folder::of(reply(&series(|it| it == 20 || it == 21))).judge()), [""; 0]);
}

#[test]
fn every_spelling_and_form_gives_the_same_samples() {
    let all = series(|reading| reading >= 20);
    let (whole, expected) = (reply(&all), content(&Folder::of(reply(&all)).load()));
    let renamed = (whole.replace("Hostname", "hostname").replace("UUID", "uuid"))
        .replace("POWER_USAGE", "BOARD_POWER_WATTS")
        .replace("GPU_UTIL", "GPU_UTIL_RATIO");
    let (clocks, others): (Vec<_>, Vec<_>) =
        all.iter().cloned().partition(|series| series["metric"]["__name__"] == CLOCK);
    let table = |header: &str, time: fn(f64) -> String| {
        let mut rows = vec![header.to_owned()];
        for series in all.iter().rev() {
            let label = |name| series["metric"][name].as_str().unwrap();
            let labels = ["__name__", "gpu", "Hostname", "UUID"].map(label).join(",");
            for value in series["values"].as_array().unwrap() {
                let (time_s, value) = (value[0].as_f64().unwrap(), value[1].as_str().unwrap());
                rows.push(format!("{},{labels},{value}", time(time_s)));
            }
        }
        rows.join("\n") + "\n"
    };
    let dated = |time_s: f64| jiff::Timestamp::from_second(time_s as i64).unwrap().to_string();
    for folder in [
        Folder::of(renamed),
        Folder::of(reply(&clocks)).with("more", gzip(reply(&others))),
        Folder::of(format!("{}\n{}\n", reply(&clocks), reply(&others))),
        Folder::of(table("timestamp,metric_name,gpu_id,Hostname,UUID,value", dated)),
        Folder::of(table("Time,__name__,gpu,host,uuid,Value", |time_s| (time_s * 1e3).to_string())),
    ] {
        assert!(content(&folder.load()) == expected);
    }
}

#[test]
fn dcgms_blanks_are_missing_values() {
    for blank in ["2147483634", "140737488355328", "9223372036854775794", "NaN"] {
        let recording =
            Folder::of(reply(&series(|_| true)).replace("\"1200\"", &format!("\"{blank}\"")))
                .load();
        let clocks = recording.samples().filter_map(|event| match event.sample {
            Sample::Gpu(_, sample) => sample.sm_clock_mhz,
            _ => None,
        });
        assert_eq!(clocks.fold(0.0, f32::max), 1950.0, "{blank}");
    }
}

#[test]
fn labels_tell_jobs_apart_and_a_gpu_with_none_is_in_no_job() {
    let mut all = series(|_| true);
    for labels in all.iter_mut().map(|series| &mut series["metric"]) {
        match labels["Hostname"].as_str().unwrap() {
            "n0" => labels["hpc_job"] = json!("4711"),
            host @ ("n1" | "n2") => {
                labels["exported_pod"] = json!(format!("llama-worker-{}", &host[1..]))
            }
            _ => {}
        }
    }
    let jobs = jobs(&Folder::of(reply(&all)));
    let found: Vec<_> =
        jobs.iter().map(|job| (&*job.key.id, job.host_count, suspects(job))).collect();
    assert_eq!(found, [("4711", 1, vec![]), ("default/pods/llama", 2, vec!["n2"])]);
}

#[test]
fn a_host_whose_series_end_is_without_data_and_its_clock_is_not_corrected() {
    let mut all = series(|_| false);
    all[..6].iter_mut().for_each(|series| series["values"].as_array_mut().unwrap().truncate(50));
    let job = Folder::of(reply(&all)).judge();
    assert_eq!(job.hosts_without_data, ["n0"]);
    assert!(!job.warnings.concat().contains("corrected the clock"), "{:?}", job.warnings);
}

#[test]
fn node_exporters_ports_join_the_host_that_has_their_address() {
    let mut all = series(|_| false);
    for host in 0..5 {
        let rate = if host == 1 { 12.5e9 } else { 50e9 };
        for (name, at_first, rise) in
            [("rate_bytes_per_second", rate, 0.0), ("port_data_transmitted_bytes_total", 0.0, 9e10)]
        {
            let labels = json!({
                "__name__": format!("node_infiniband_{name}"), "device": "mlx5_0", "port": "1",
                "instance": format!("10.0.0.{host}:9100"),
            });
            let value =
                |n: u32| json!([EPOCH_S + f64::from(15 * n), at_first + rise * f64::from(n)]);
            all.push(json!({"metric": labels, "values": (0..80).map(value).collect::<Value>()}));
        }
    }
    let job = Folder::of(reply(&all)).judge();
    let [finding] = &job.findings[..] else { panic!("{job:?}") };
    assert!(finding.host == "n1" && finding.text.contains("mlx5_0:1"), "{finding:?}");
    assert!(job.host_count == 4 && job.warnings.concat().contains("the ports of 10.0.0.4"));
}

#[test]
fn a_partial_reply_is_never_healthy() {
    let mut all = series(|_| false);
    let mut random = StdRng::seed_from_u64(4);
    for mut active in all.clone().into_iter().filter(|it| it["metric"]["__name__"] == CLOCK) {
        active["metric"]["__name__"] = json!("DCGM_FI_PROF_SM_ACTIVE");
        for twice in active["values"].as_array_mut().unwrap().chunks_mut(2) {
            let level = json!(random.random_range(0.79..0.81));
            twice.iter_mut().for_each(|value| value[1] = level.clone());
        }
        all.push(active);
    }
    let whole = reply(&all);
    assert_eq!(Folder::of(&whole).judge().verdict, Verdict::Healthy);
    let job = Folder::of(whole.replacen('{', r#"{"warnings": ["store 3 is down"],"#, 1)).judge();
    assert!(job.verdict == Verdict::Unknown && job.warnings.concat().contains("store 3 is down"));
}

#[test]
fn a_reply_that_is_an_error_cut_short_or_of_other_metrics_says_so() {
    let whole = reply(&series(|_| false));
    let endless = format!(
        r#"{{"data": {{"resultType": "matrix", "result": [{{"metric": {{"a": "{}"#,
        "x".repeat(33 << 20)
    );
    for (content, cause) in [
        (
            r#"{"status": "error", "errorType": "timeout", "error": "timed out"}"#,
            "an error: timed out",
        ),
        (&whole[..whole.len() / 2], "not a whole reply"),
        (&whole.replace("DCGM_FI", "go"), "no metric of dcgm-exporter"),
        (&endless, "over 32 MiB"),
    ] {
        let fault = Folder::of(content).fault();
        assert!(fault.contains(cause), "{fault}");
    }
}

/// These are real H100s: a sound host whose clocks wander at the power cap, and one with a slow GPU.
#[test]
fn real_gpus_that_are_read_every_30_s_get_the_answer_of_their_whole_log() {
    for (case, expected) in [("power-capped", vec![]), ("low-clock", vec!["pod"])] {
        let Some(path) = shared(&format!("hard-cases/files/public-smi-{case}/pod.csv.gz")) else {
            return;
        };
        let log = flate2::read::GzDecoder::new(std::fs::File::open(path).unwrap());
        let log = std::io::read_to_string(log).unwrap();
        let (header, rows) = log.split_once('\n').unwrap();
        let rows: Vec<_> = rows.lines().collect();
        let gpus =
            rows.iter().skip(1).position(|row| row.split(',').nth(1) == Some(" 0")).unwrap() + 1;
        for phase in 0..30 {
            let kept: Vec<_> =
                rows.chunks(gpus).skip(phase).step_by(30).flatten().copied().collect();
            let job =
                Folder::new().with("pod.csv", format!("{header}\n{}\n", kept.join("\n"))).judge();
            assert!(job.warnings.concat().contains("read seldom"), "{:?}", job.warnings);
            assert_eq!(suspects(&job), expected, "{case}, from second {phase}");
        }
    }
}

#[test]
fn a_gpu_with_a_low_clock_and_far_more_work_than_its_peers_is_not_degraded() {
    for (tensor_active, expected) in [(0.9, vec![]), (0.48, vec!["n2"]), (0.02, vec![])] {
        let mut all = series(|_| true);
        for mut tensor in all.clone().into_iter().filter(|it| it["metric"]["__name__"] == CLOCK) {
            tensor["metric"]["__name__"] = json!("DCGM_FI_PROF_PIPE_TENSOR_ACTIVE");
            for value in tensor["values"].as_array_mut().unwrap() {
                value[1] = json!(if value[1] == "1200" { tensor_active } else { 0.3 });
            }
            all.push(tensor);
        }
        assert_eq!(suspects(&Folder::of(reply(&all)).judge()), expected, "{tensor_active}");
    }
}

#[test]
fn two_machines_of_one_name_are_left_out_and_not_mixed() {
    let job = Folder::of(reply(&series(|_| true)).replace("\"n2\"", "\"n1\"")).judge();
    assert_eq!((job.host_count, suspects(&job)), (2, vec![]));
    assert!(
        job.warnings.concat().contains("left out n1, a name that several"),
        "{:?}",
        job.warnings
    );
}
