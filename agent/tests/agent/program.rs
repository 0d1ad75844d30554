//! The command line, the socket and `/metrics`.

use crate::analyzer::Analyzer;
use crate::harness::Host;
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

#[test]
fn without_a_gpu_timings_on_any_clock_become_rows_under_a_job_name_that_stays_text() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url, "--nvml-library", "/absent.so"]);
    let job = "a\"} 1\n\\";
    let line = |seq: u32| {
        let start_s = 500.0 + f64::from(seq) / 2.0;
        let call = serde_json::json!({"job": job, "rank": 2, "group": "dp", "seq": seq, "op": "all_reduce", "start_s": start_s, "duration_s": 0.125});
        format!("{call}\n")
    };
    let text: String = (0..8).map(line).collect();
    let socket = UnixDatagram::unbound().unwrap();
    socket.send_to(text.as_bytes(), host.path("run/socket")).unwrap();
    let share = crate::harness::wait_for("rows", || {
        analyzer.reports().into_iter().find_map(|mut r| r.jobs.pop())
    });
    let track = &share.ranks[0].tracks[0];
    assert_eq!((&*share.id, &*track.own_us), (job, &[375_000; 7][..]));
    assert!(track.age_s < 60.0);
    assert_eq!(agent.await_value("processes"), 1.0);
    assert!(agent.get("/metrics").contains(r#"job_id="a\"} 1\n\\"} 1"#));
    agent.await_value("missing source=nvml reason=no_library");
}

#[test]
fn idle_clients_do_not_keep_a_scrape_waiting() {
    let host = Host::new("");
    let agent = host.start(&[]);
    let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(&agent.address).unwrap()).collect();
    assert!(agent.get("/healthz").starts_with("HTTP/1.1 200"));
    assert!(agent.get("/").starts_with("HTTP/1.1 404"));
}

#[test]
fn check_says_what_is_seen_and_the_remedy_for_what_is_not() {
    let (host, analyzer) =
        (Host::new("* count 3; 1 gpm 0; 2 handle error 4"), Analyzer::start(None));
    let output = host.command(&["check", "--analyzer", &analyzer.url]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success() && !host.path("run").exists(), "{text}");
    for expected in [
        "ok    analyzer http://127.0.0.1",
        "ok    gpu 0 GPU-fake-0",
        "unsupported: gpu_sm_active_ratio, gpu_tensor_active_ratio",
        "BLIND gpu 2: no_permission",
        "Run as root",
        "ok    port mlx5_0:1: 3 of 3 values",
    ] {
        assert!(text.contains(expected), "{expected} is not in {text}");
    }
}

#[test]
fn a_bad_setting_ends_the_start_with_its_cause_and_a_dead_agents_socket_is_reused() {
    let host = Host::new("");
    let running = host.start(&[]);
    let empty = host.write("empty", "\n");
    for (flags, cause) in [
        (&[][..], "another agent is using it"),
        (&["--listen", &running.address], "give another --listen"),
        (&["--timings-socket", &empty], "other than a socket"),
        (&["--token-file", &empty], "one token"),
        (&["--analyzer", "https://127.0.0.1:1", "--ca-file", &empty], "no PEM certificate"),
        (&["--analyzer", "127.0.0.1:1"], "write it as http://"),
        (&["--analyzer", "http://127.0.0.1:1", "--join-token", "x"], "needs --token-file"),
        (&["--topology", "leaf"], "KEY=VALUE"),
        (&["--report-interval", "NaN"], "from 0.2 to 10"),
    ] {
        let output = host.command(flags).output().unwrap();
        let text = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && text.contains(cause), "{flags:?}: {text}");
    }
    drop(running);
    assert_eq!(host.start(&[]).await_value("source_up source=socket"), 1.0);
}
