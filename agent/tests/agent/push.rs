//! Delivery, through restarts, outages and refusals.

use crate::analyzer::{Analyzer, State};
use crate::harness::{Host, now_s, wait_for};
use axum::http::StatusCode;
use rustls::pki_types::PrivateKeyDer;
use std::sync::{Arc, LazyLock};

static LOOPBACK: LazyLock<rcgen::CertifiedKey<rcgen::KeyPair>> =
    LazyLock::new(|| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());

pub fn tls() -> Option<tokio_rustls::TlsAcceptor> {
    #[expect(deprecated, reason = "ring is the one provider that is linked")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let chain = vec![LOOPBACK.cert.der().clone()];
    let config = (rustls::ServerConfig::builder_with_provider(provider))
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::Pkcs8(LOOPBACK.signing_key.serialize_der().into()));
    Some(Arc::new(config.unwrap()).into())
}

pub fn certificate() -> String {
    LOOPBACK.cert.pem()
}

fn await_count(analyzer: &Analyzer, count: usize) {
    wait_for("reports", || (analyzer.reports().len() >= count).then_some(()));
}

#[test]
fn a_restarted_analyzer_gets_every_report_again_and_its_replica_gets_each_once() {
    let (host, [restarts, replica]) = (Host::new(""), [(); 2].map(|()| Analyzer::start(None)));
    let _agent = host.start(&["--analyzer", &restarts.url, "--analyzer", &replica.url]);
    await_count(&restarts, 3);
    let before = restarts.reports();
    let mut state = restarts.state();
    (state.epoch, state.batches) = (1, Vec::new());
    drop(state);
    wait_for("the old reports", || {
        before.iter().all(|old| restarts.reports().contains(old)).then_some(())
    });
    await_count(&replica, 5);
    assert!(replica.reports().is_sorted_by(|a, b| a.end_s == b.start_s));
}

#[test]
fn after_an_outage_and_a_restart_each_report_comes_once_and_in_order() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let _agent = host.start(&["--analyzer", &analyzer.url]);
    await_count(&analyzer, 2);
    analyzer.state().refusal = Some(StatusCode::BAD_GATEWAY);
    wait_for("two tries", || (analyzer.state().refused_at_s.len() >= 2).then_some(()));
    let before = analyzer.reports();
    *analyzer.state() = State { epoch: 1, ..State::default() };
    await_count(&analyzer, before.len() + 4);
    let after = analyzer.reports();
    assert!(after.starts_with(&before) && after.is_sorted_by(|a, b| a.end_s == b.start_s));
}

#[test]
fn a_batch_that_is_refused_as_invalid_is_counted_and_holds_up_no_other() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    analyzer.state().refusal = Some(StatusCode::BAD_REQUEST);
    let agent = host.start(&["--analyzer", &analyzer.url]);
    assert!(agent.await_value("dropped_total source=push reason=refused") >= 1.0);
    analyzer.state().refusal = None;
    await_count(&analyzer, 1);
}

#[test]
fn an_overloaded_analyzer_is_left_alone_as_it_asks_and_misses_nothing() {
    let (host, [busy, replica]) = (Host::new(""), [(); 2].map(|()| Analyzer::start(None)));
    busy.state().refusal = Some(StatusCode::TOO_MANY_REQUESTS);
    let _agent = host.start(&["--analyzer", &format!("{},{}/", busy.url, replica.url)]);
    await_count(&replica, 3);
    busy.state().refusal = Some(StatusCode::SERVICE_UNAVAILABLE);
    wait_for("three tries", || (busy.state().refused_at_s.len() >= 3).then_some(()));
    busy.state().refusal = None;
    let all = replica.reports();
    await_count(&busy, all.len());
    assert_eq!(busy.reports()[..all.len()], all);
    assert!(busy.state().refused_at_s.is_sorted_by(|a, b| b - a >= 1.0));
}

#[test]
fn over_tls_a_new_token_is_picked_up_with_no_report_lost_and_is_never_shown() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(tls()));
    analyzer.state().token = Some("secret-new");
    let (token, ca) = (host.write("token", "secret-old\n"), host.write("ca", &certificate()));
    let agent =
        host.start(&["--analyzer", &analyzer.url, "--token-file", &token, "--ca-file", &ca]);
    agent.await_value("missing source=analyzer reason=refused");
    let refused_s = analyzer.state().refused_at_s[0];
    host.write("token", "\u{feff}secret-new\r\n");
    await_count(&analyzer, 1);
    assert!(analyzer.reports()[0].end_s <= refused_s + 0.01);
    assert!(!(host.log() + &agent.get("/metrics")).contains("secret"));
}

#[test]
fn a_host_joins_once_it_may_with_no_report_lost_and_keeps_its_token_when_the_join_token_expires() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    analyzer.state().token = Some("secret-own");
    let file = host.path("token").display().to_string();
    let flags = ["--analyzer", &analyzer.url, "--token-file", &file, "--join-token", "secret-join"];
    let agent = host.start(&flags);
    agent.await_value("missing source=analyzer reason=refused");
    let refused_s = now_s();
    analyzer.state().join_token = Some("secret-join");
    await_count(&analyzer, 1);
    assert!(analyzer.reports()[0].end_s <= refused_s);
    assert!(agent.terminate().success() && !host.log().contains("secret"));

    analyzer.state().join_token = None;
    let _agent = host.start(&flags);
    wait_for("the refusal", || host.log().contains("keeping the token").then_some(()));
    analyzer.await_report("a report after the restart", |_| Some(()));
}

#[test]
fn a_host_with_an_old_token_joins_at_the_replica_that_takes_its_join_token() {
    let (host, replicas) = (Host::new(""), [Analyzer::start(None), Analyzer::start(None)]);
    replicas[1].state().token = Some("secret-own");
    replicas[1].state().join_token = Some("secret-join");
    std::fs::write(host.path("token"), "of-another-host").unwrap();
    let (file, urls) = (
        host.path("token").display().to_string(),
        format!("{},{}", replicas[0].url, replicas[1].url),
    );
    let _agent =
        host.start(&["--analyzer", &urls, "--token-file", &file, "--join-token", "secret-join"]);
    await_count(&replicas[1], 1);
}

#[test]
fn an_analyzer_with_an_unknown_certificate_is_sent_nothing() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(tls()));
    let output = host.command(&["check", "--analyzer", &analyzer.url]).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(!output.status.success() && text.contains("certificate"), "{text}");
    assert!(analyzer.state().batches.is_empty());
}

#[test]
fn sigterm_sends_a_last_report_and_removes_the_socket() {
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let agent = host.start(&["--analyzer", &analyzer.url, "--report-interval", "10", "--job", "j"]);
    let (address, asked_s) = (agent.address.clone(), now_s());
    assert!(agent.terminate().success() && !host.path("run/socket").exists());
    let (batch, _) = analyzer.state().batches.pop().unwrap();
    let last = batch.reports.last().unwrap();
    assert!(last.end_s >= asked_s - 0.01 && last.jobs[0].id == "j");
    assert_eq!((&*batch.host.name, batch.host.metrics_address), ("node-1", address));
}
