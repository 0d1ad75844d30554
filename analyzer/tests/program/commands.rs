use crate::harness::{Serving, complaint, folder, laggard, output, slow_job};
use serde_json::Value;
use std::process::Command;

fn json(command: &mut Command) -> Value {
    serde_json::from_str(&output(command.arg("--json"))).unwrap()
}

#[test]
fn a_bad_file_is_named_and_the_exit_is_not_zero() {
    let dir = folder(&[("notes.csv", "colour,size\nred,3\n")]);
    for name in ["notes.csv", "absent.csv"] {
        assert!(complaint(laggard(&["analyze", name]).current_dir(&dir)).contains(name));
    }
}

#[test]
fn completions_know_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(output(&mut laggard(&["completions", shell])).contains("analyze"));
    }
}

#[test]
fn status_gives_the_fleet_or_the_analyzers_refusal() {
    let server = Serving::start("");
    assert_eq!(json(&mut laggard(&["status", "--analyzer", &server.url]))["detecting"], true);
    let url = format!("{}/elsewhere", server.url);
    assert!(complaint(&mut laggard(&["status", "--analyzer", &url])).contains("no such route"));
}

#[test]
fn the_example_gives_one_answer_as_text_as_json_and_as_a_page() {
    let (dir, example) =
        (folder(&[]), concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/slow-gpu"));
    let job = &json(&mut laggard(&["analyze", example]))["jobs"][0];
    assert_eq!(job["verdict"], "straggler");
    let host = job["suspects"][0]["host"].as_str().unwrap();
    assert_eq!(job["suspects"][0]["proposed_report"]["disruptionSchedule"], "IMMEDIATE");
    let text = output(laggard(&["analyze", example, "--html=job.html"]).current_dir(&dir));
    assert!(text.contains(&format!("Suspect {host};")), "{text}");
    let page = std::fs::read_to_string(dir.path().join("job.html")).unwrap();
    assert!(page.contains(&job["summary"].to_string()));
}

#[test]
fn analyze_says_why_a_host_is_not_named_and_refuses_one_that_the_files_lack() {
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/slow-gpu");
    let asking = |host| laggard(&["analyze", example, "--why", host]);
    for (host, rule) in [("node-1", "like_its_peers"), ("node-5", "suspect")] {
        let why = &json(&mut asking(host))["jobs"][0]["why"];
        assert_eq!((&why["host"], &why["rule"]), (&host.into(), &rule.into()));
        assert!(output(&mut asking(host)).contains(why["text"].as_str().unwrap()));
    }
    assert!(complaint(&mut asking("node-99")).contains("no host node-99; they have node-0, "));
    assert_eq!(json(&mut laggard(&["analyze", example]))["jobs"][0].get("why"), None);
}

#[test]
fn the_api_says_why_a_host_is_not_named() {
    let server = Serving::start("[detect]\ninterval_s = 0.2\nstale_after_s = 300\n");
    slow_job(90.0).iter().for_each(|batch| drop(server.push(batch)));
    server.wait_for_suspect("node-2");
    for (host, rule) in [("node-1", "like_its_peers"), ("node-2", "suspect"), ("x", "not_in_job")] {
        assert_eq!(server.json(&format!("/api/v1/job?id=4711&host={host}"))["why"]["rule"], rule);
    }
    assert_eq!(server.json("/api/v1/job?id=4711")["why"], Value::Null);
}

#[test]
fn help_shows_how_to_reach_an_analyzer_only_where_one_is_reached() {
    for (command, reaches) in
        [("status", true), ("logs", true), ("analyze", false), ("demo", false)]
    {
        let help = output(&mut laggard(&[command, "--help"]));
        assert!(help.contains("--json"));
        assert_eq!(help.contains("--token-file"), reaches, "{help}");
    }
}

#[test]
fn the_page_replaces_an_older_page_and_never_anyones_data() {
    let table = "host,rank,group,seq,op,start_s,duration_s\nn0,0,dp,0,all_reduce,1,1\n";
    let dir = folder(&[("a.csv", table), ("b.csv", table)]);
    let analyze = |page| laggard(&["analyze", "--html", page, "b.csv"]);
    for page in ["a.csv", "b.csv"] {
        assert!(complaint(analyze(page).current_dir(&dir)).contains("would overwrite"));
        assert_eq!(std::fs::read_to_string(dir.path().join(page)).unwrap(), table);
    }
    for _ in 0..2 {
        output(analyze("job.html").current_dir(&dir));
    }
}

#[test]
fn no_command_is_made_from_a_files_name() {
    let log = |host: Option<&str>, clock: u32| {
        let (column, cell) = host.map_or(("", String::new()), |it| ("host, ", format!("{it}, ")));
        let row = |n: u32| {
            let (time, clock) = (
                format!("08:{:02}:{:02}", n / 240, n / 4 % 60),
                if n % 4 == 1 { clock } else { 1980 },
            );
            format!("{cell}2027/01/15 {time}, {}, 100, {clock}\n", n % 4)
        };
        format!(
            "{column}timestamp, index, utilization.gpu, clocks.sm\n{}",
            (0..720).map(row).collect::<String>()
        )
    };
    for is_named in [false, true] {
        let [a, b] =
            [("a", 1980), ("b", 1200)].map(|(host, clock)| log(is_named.then_some(host), clock));
        let config = "[cases.compute_engine]\nproject = 'p'\nzones = ['z']\ncredentials = 'application-default'\n";
        let dir = folder(&[("a.csv", &a), ("b.csv", &b), ("laggard.toml", config)]);
        let arguments = ["analyze", "a.csv", "b.csv", "--config=laggard.toml", "--html=job.html"];
        let text = output(laggard(&arguments).current_dir(&dir));
        let page = std::fs::read_to_string(dir.path().join("job.html")).unwrap();
        assert!(text.contains("Suspect b;"), "{text}");
        assert_eq!([text, page].map(|it| it.contains("report-host-as-faulty b")), [is_named; 2]);
    }
}
