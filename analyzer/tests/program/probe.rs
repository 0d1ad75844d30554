//! How the hosts of a probe work together. A script stands in for PyTorch, and answers at once.

use crate::harness::{Serving, folder, laggard, wait_for};
use serde_json::{Value, json};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};
use tempfile::TempDir;

/// One device, whose every rate is `$RATE`. It does not start before the file `$AFTER` exists.
const PYTHON: &str = r#"#!/bin/sh
until [ -e "$AFTER" ]; do sleep 0.1; done
while read -r line; do case $line in
  *describe*) echo '{"done": {"is_gpu": false, "model": "m", "pytorch": "2", "uuids": [""]}}' ;;
  *open*) echo '{"done": {"store": {"done": 1}, "devices": [{"done": null}]}}' ;;
  *link*) echo '{"done": [{"done": {"rates": [9, 9, 9], "wrong": 0}}]}' ;;
  *) echo '{"done": [{"done": {"rates": ['"$RATE, $RATE, $RATE"'], "wrong": 0}}]}' ;;
esac; done
"#;

struct Run {
    dir: TempDir,
    flags: Vec<String>,
}

impl Run {
    fn new(hosts: usize, flags: &[&str]) -> Run {
        let dir = folder(&[("python", PYTHON), ("now", "")]);
        std::fs::set_permissions(dir.path().join("python"), PermissionsExt::from_mode(0o755))
            .unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let hosts =
            Vec::from_iter((0..hosts).map(|number| format!("n{number}=127.0.0.1"))).join(",");
        let own = [
            "--json",
            "--python=./python",
            "--history=history",
            &format!("--port={port}"),
            &format!("--hosts={hosts}"),
        ];
        Run { flags: own.iter().chain(flags).map(ToString::to_string).collect(), dir }
    }

    fn start_after(&self, file: &str, number: usize, rate: u32) -> Child {
        let mut command = laggard(&["probe", &format!("--host=n{number}")]);
        command
            .args(&self.flags)
            .current_dir(&self.dir)
            .env("RATE", rate.to_string())
            .env("AFTER", file);
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }

    fn start(&self, number: usize, rate: u32) -> Child {
        self.start_after("now", number, rate)
    }
}

/// Each one's exit code, and what it printed.
fn finish(hosts: Vec<Child>) -> Vec<(i32, Value)> {
    let finish = |host: Child| {
        let output = host.wait_with_output().unwrap();
        (output.status.code().unwrap(), serde_json::from_slice(&output.stdout).unwrap_or_default())
    };
    hosts.into_iter().map(finish).collect()
}

#[test]
fn only_the_leading_host_prints_and_each_sends_its_own_result() {
    let server = Serving::start("");
    let run = Run::new(24, &["--analyzer", &format!("127.0.0.1:1,{}", server.url)]);
    let ends = finish((0..24).map(|it| run.start(it, if it == 17 { 70 } else { 100 })).collect());
    assert_eq!((ends[0].0, &ends[0].1["exclude"]), (3, &json!("n17")));
    assert!(ends[1..].iter().all(|end| *end == (0, Value::Null)));
    for (host, result) in [("n0", "pass"), ("n17", "slow"), ("n23", "pass")] {
        assert_eq!(
            server.json(&format!("/api/v1/probes?host={host}"))["probes"][0]["result"],
            result
        );
    }
    assert!(!run.dir.path().join("history").exists());
}

#[test]
fn a_lone_host_is_judged_by_the_results_that_the_analyzer_has() {
    let server = Serving::start("");
    let run = Run::new(1, &["--analyzer", &server.url]);
    assert_eq!([100, 100, 70].map(|rate| finish(vec![run.start(0, rate)])[0].0), [4, 0, 3]);
}

#[test]
fn the_second_host_leads_if_the_first_never_starts() {
    let run = Run::new(5, &["--join-timeout=3"]);
    let ends = finish((1..5).map(|number| run.start(number, 100)).collect());
    assert_eq!((ends[0].0, &ends[0].1["exclude"]), (3, &json!("n0")));
    assert!(ends[0].1["hosts"].as_array().unwrap()[1..].iter().all(|it| it["result"] == "pass"));
}

#[test]
fn a_host_that_comes_too_late_is_named_and_starts_no_run_of_its_own() {
    let run = Run::new(4, &["--join-timeout=3"]);
    let hosts = [0, 2, 3].map(|number| run.start_after("later", number, 100));
    std::thread::sleep(std::time::Duration::from_secs(5));
    let mut late = run.start(1, 100);
    wait_for("the late host to give up", || late.try_wait().unwrap());
    std::fs::write(run.dir.path().join("later"), "").unwrap();
    assert_eq!(finish(vec![late]), [(0, Value::Null)]);
    assert_eq!(finish(hosts.into())[0].1["exclude"], "n1");
}
