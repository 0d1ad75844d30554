use crate::harness::{Serving, batch, folder, slow_job, status, wait_for};
use laggard_telemetry::report::Job;

use serde_json::Value;

const QUICK: &str = "[detect]\ninterval_s = 0.2\nstale_after_s = 300\n";

#[test]
fn five_minutes_that_come_late_twice_and_backwards_name_the_same_host() {
    let server = Serving::start(QUICK);
    let mut batches = slow_job(300.0);
    batches.iter_mut().for_each(|batch| batch.reports.reverse());
    for batch in batches.iter().rev().chain(&batches) {
        assert_eq!(server.push(batch).status(), 204);
    }
    server.wait_for_suspect("node-2");
}

#[test]
fn a_corrupt_store_is_named_and_left_alone_and_detection_goes_on() {
    let (dir, damage) = (folder(&[("laggard.toml", QUICK)]), "not a database\n".repeat(1000));
    std::fs::create_dir(dir.path().join("data")).unwrap();
    std::fs::write(dir.path().join("data/laggard.db"), &damage).unwrap();
    let server = Serving::start_in(dir);
    let fault = server.logged("the store cannot be used")["fault"].to_string();
    assert!(fault.contains("laggard.db") && fault.contains("not a database"), "{fault}");

    slow_job(90.0).iter().for_each(|batch| drop(server.push(batch)));
    server.wait_for_suspect("node-2");
    assert_eq!(status(server.get("/healthz")), 200);
    assert_eq!(server.metric("laggard_store_up"), Some(0.0));
    let token = server.read("data/operator.token");
    let approval = server.post("/api/v1/cases/1/approve").bearer_auth(token.trim());
    assert_eq!(status(approval), 503);
    assert_eq!(server.read("data/laggard.db"), damage);
}

#[test]
fn floods_of_new_names_are_shed_under_a_memory_cap_and_a_known_job_is_still_judged() {
    let server = Serving::start(&format!("{QUICK}max_hosts = 64\nmax_jobs = 64"));
    let known = slow_job(90.0);
    for batch in &known {
        let mut first = batch.clone();
        first.reports.truncate(1);
        assert_eq!(server.push(&first).status(), 204);
    }

    // These names alone would fill the cap.
    for number in 0..2048 {
        let mut flood = batch(&format!("{:0250}", if number % 4 == 0 { number } else { 0 }));
        flood.reports[0].end_s += f64::from(number) / 1e3;
        let stem = format!("{number:0245}");
        let job = |index| Job { id: format!("{stem}-{index}"), ..Job::default() };
        flood.reports[0].jobs = (0..220).map(job).collect();
        assert_eq!(server.push(&flood).status(), 429);
    }
    let shed = server.metric("laggard_ingest_refused_batches_total{reason=\"over_limit\"}");
    assert_eq!(shed, Some(2048.0));

    known.iter().for_each(|batch| assert_eq!(server.push(batch).status(), 204));
    server.wait_for_suspect("node-2");
    let fleet = wait_for("all hosts", || {
        Some(server.json("/api/v1/fleet")).filter(|fleet| fleet["host_count"] == 64)
    });
    assert!(fleet["job_count"].as_u64().unwrap() <= 64);
    let is_refusal = |entry: &&Value| entry["reason"] == "over_limit";
    assert_eq!(server.log().iter().filter(is_refusal).count(), 12);

    // The allocator reserves far more than it touches, so the cap is on what was ever resident.
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let peak =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
    assert!(peak.trim().parse::<u64>().unwrap() <= 96 << 10, "{peak} KiB");
}
