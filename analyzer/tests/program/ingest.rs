use crate::harness::{Serving, batch, client, folder, last_words, status, wait_for};
use laggard_telemetry::report::{Batch, Job, Report, Wave};
use laggard_telemetry::wire::{self, MAX_BODY_BYTES};
use rustix::process::Signal;
use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, TcpStream};

fn head(length: usize) -> Vec<u8> {
    format!("POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n", wire::PATH)
        .into()
}

fn refused(server: &Serving, reason: &str) -> f64 {
    server.metric(&format!("laggard_ingest_refused_batches_total{{reason=\"{reason}\"}}")).unwrap()
}

#[test]
fn every_reply_carries_an_epoch_that_is_new_at_each_start() {
    let (first, second) = (Serving::start(""), Serving::start(""));
    let (taken, bad) = (first.push(&batch("a")), first.push(&batch("")));
    assert_eq!((taken.status().as_u16(), bad.status().as_u16()), (204, 400));
    assert_eq!(taken.headers()["laggard-epoch"], bad.headers()["laggard-epoch"]);
    assert_ne!(
        taken.headers()["laggard-epoch"],
        second.push(&batch("a")).headers()["laggard-epoch"]
    );
    assert_eq!(first.metric("laggard_ingest_reports_total"), Some(1.0));
}

#[test]
fn bad_bodies_are_refused_with_their_cause_and_counted() {
    let server = Serving::start("");
    let whole = wire::encode(&batch("a")).unwrap();
    let bomb = batch(&"a".repeat(50 << 20));
    let mut not_a_number = batch("a");
    not_a_number.reports[0].cpu_steal = Some(f32::NAN);
    for (body, cause) in [
        (whole[..whole.len() - 3].to_vec(), "cut short"),
        (b"{}".to_vec(), "not zstd"),
        (wire::encode(&bomb).unwrap(), "unpacks to over"),
        (wire::encode(&not_a_number).unwrap(), "not finite"),
    ] {
        let reply = server.post(wire::PATH).body(body).send().unwrap();
        assert_eq!(reply.status(), 400);
        assert!(reply.text().unwrap().contains(cause));
    }
    let cut_off = server.raw(&[&head(whole.len()), &whole[..5]].concat());
    cut_off.shutdown(Shutdown::Write).unwrap();
    assert!(last_words(cut_off).contains("cut short"));
    assert_eq!(refused(&server, "invalid"), 5.0);
    assert_eq!(server.metric("laggard_ingest_queue_bytes"), Some(0.0));
}

#[test]
fn an_oversized_body_is_refused_whether_or_not_its_length_is_declared() {
    let server = Serving::start("");
    assert!(last_words(server.raw(&head(1 << 30))).starts_with("HTTP/1.1 413"));
    let chunked = format!(
        "POST {} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nfffffff\r\n{}",
        wire::PATH,
        "x".repeat(MAX_BODY_BYTES + 1)
    );
    assert!(last_words(server.raw(chunked.as_bytes())).starts_with("HTTP/1.1 413"));
    assert_eq!(refused(&server, "too_large"), 2.0);
}

#[test]
fn slow_clients_are_dropped() {
    let server = Serving::start("[server]\nclient_timeout_s = 1");
    let [silent, half_head, half_body] =
        [&[][..], b"GET /metr", &head(100)].map(|it| server.raw(it));
    assert_eq!(last_words(silent), "");
    assert_eq!(last_words(half_head), "");
    assert!(last_words(half_body).starts_with("HTTP/1.1 408"));
}

fn push_request() -> Vec<u8> {
    let body = wire::encode(&batch("a")).unwrap();
    [head(body.len()), body].concat()
}

/// Reads a reply that has no body, and gives its first line.
fn reply(stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().remove(0)
}

#[test]
fn a_whole_fleet_keeps_its_connections_from_batch_to_batch() {
    let server = Serving::start("");
    let mut agents: Vec<TcpStream> = (0..300).map(|_| server.raw(b"")).collect();
    for _ in 0..3 {
        agents.iter_mut().for_each(|agent| agent.write_all(&push_request()).unwrap());
        agents.iter().for_each(|agent| assert_eq!(reply(agent), "HTTP/1.1 204 No Content"));
    }
    assert_eq!(server.metric("laggard_ingest_reports_total"), Some(900.0));
}

#[test]
fn in_a_whole_fleet_connections_that_close_or_fall_silent_are_let_go() {
    let server = Serving::start("[server]\nclient_timeout_s = 3");
    let mut agents: Vec<TcpStream> = (0..300).map(|_| server.raw(b"")).collect();
    agents.iter_mut().for_each(|agent| agent.write_all(&push_request()).unwrap());
    agents.iter().for_each(|agent| assert_eq!(reply(agent), "HTTP/1.1 204 No Content"));
    agents.truncate(150);
    agents.into_iter().for_each(|agent| assert_eq!(last_words(agent), ""));
    wait_for("only the scrape", || (server.metric("laggard_connections")? == 1.0).then_some(()));
}

#[test]
fn in_a_whole_fleet_a_tls_connection_serves_pushes_and_other_requests() {
    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let server = Serving::start_in(folder(&[
        ("laggard.toml", "[server]\ntls_cert_file = 'cert'\ntls_key_file = 'key'"),
        ("cert", &own.cert.pem()),
        ("key", &own.signing_key.serialize_pem()),
    ]));
    let _others: Vec<TcpStream> = (0..300).map(|_| server.raw(b"")).collect();
    let trusted = reqwest::Certificate::from_der(own.cert.der()).unwrap();
    let agent = client().tls_certs_only([trusted]).build().unwrap();
    for _ in 0..3 {
        let push = agent.post(format!("{}{}", server.url, wire::PATH));
        assert_eq!(status(push.body(wire::encode(&batch("a")).unwrap())), 204);
    }
    let metrics = agent.get(format!("{}/metrics", server.url)).send().unwrap().text().unwrap();
    assert!(metrics.contains("\nlaggard_connections 301\n"), "{metrics}");
}

#[test]
fn batches_that_do_not_wait_for_replies_are_answered_and_the_idle_connection_is_dropped() {
    let server = Serving::start("[server]\nclient_timeout_s = 1");
    let replies = last_words(server.raw(&push_request().repeat(3)));
    assert_eq!(replies.matches("HTTP/1.1 204").count(), 3, "{replies}");
}

#[test]
fn a_full_queue_sheds_with_429_until_it_drains() {
    let server = Serving::start("[server]\ningest_queue_mib = 2");
    let nearly_all = [head(MAX_BODY_BYTES), vec![0; MAX_BODY_BYTES - 1]].concat();
    let hogs = [server.raw(&nearly_all), server.raw(&nearly_all)];
    let queued = || server.metric("laggard_ingest_queue_bytes").unwrap() as usize;
    wait_for("a full queue", || (queued() == 2 * MAX_BODY_BYTES - 2).then_some(()));

    let shed = server.push(&batch("a"));
    assert_eq!(shed.status(), 429);
    assert!(
        shed.headers().contains_key("retry-after") && shed.headers().contains_key("laggard-epoch")
    );
    assert_eq!(refused(&server, "overloaded"), 1.0);

    drop(hogs);
    wait_for("an empty queue", || (queued() == 0).then_some(()));
    assert_eq!(server.push(&batch("a")).status(), 204);
}

#[test]
fn connections_past_the_limit_are_closed_and_counted() {
    let server = Serving::start("[server]\nmax_connections = 2");
    assert_eq!(status(server.get("/healthz")), 200);
    let _second = server.raw(b"");
    assert_eq!(last_words(server.raw(b"")), "");
    assert_eq!(server.metric("laggard_refused_connections_total"), Some(1.0));
}

#[test]
fn sigterm_ends_it_cleanly_with_connections_open() {
    let mut server = Serving::start("");
    assert_eq!(server.push(&batch("a")).status(), 204);
    server.signal(Signal::TERM);
    assert!(wait_for("the end", || server.process.try_wait().unwrap()).success());
    assert_eq!(server.log().last().unwrap()["message"], "stopped");
}

#[test]
fn a_resent_window_is_read_to_its_end_although_a_job_early_in_it_finds_no_room() {
    let server = Serving::start("[detect]\nmax_jobs = 1\ninterval_s = 1");
    // Each report is a piece of its own.
    let report = |(end_s, id): (f64, &str)| {
        let (intervals_ms, levels) = (vec![1; 10_000], vec![1; 10_000]);
        let port_wave = Some(Wave { intervals_ms, levels, ..Wave::default() });
        let jobs = vec![Job { id: id.into(), ..Job::default() }];
        Report { start_s: end_s, end_s, jobs, port_wave, ..Report::default() }
    };
    let reports = [(80.0, "kept"), (90.0, "refused"), (100.0, "kept")].map(report).into();
    assert_eq!(server.push(&Batch { reports, ..batch("a") }).status(), 429);
    let job = wait_for("the job", || server.json("/api/v1/jobs")["jobs"].get(0).cloned());
    let time_s = |key: &str| job[key].as_f64().unwrap();
    assert_eq!((time_s("last_data_s") - time_s("first_data_s")).round(), 20.0);
}
