use crate::harness::{Serving, batch, complaint, folder, laggard, output, status, wait_for};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs;
use std::os::unix::fs::PermissionsExt;

const ANY_AGENT: &str = "any-agent-0123456789";
const AGENT_OF_A: &str = "agent-of-a-0123456789";
const READER: &str = "reader-0123456789";

fn with_tokens() -> Serving {
    Serving::start_in(folder(&[
        ("laggard.toml", "[access]\nagent_tokens_file = 'agents'\nreader_tokens_file = 'readers'"),
        (
            "agents",
            &format!("\u{feff}# The fleet\r\n{ANY_AGENT}\r\n\r\n{AGENT_OF_A}\ta # bound\r\n"),
        ),
        ("readers", READER),
    ]))
}

#[test]
fn each_token_serves_its_own_role_and_is_never_logged() {
    let server = with_tokens();
    let operator = server.read("data/operator.token");
    let wrong = "wrong-0123456789abcdef";
    for (token, push, read) in
        [(wrong, 401, 401), (ANY_AGENT, 204, 403), (READER, 403, 200), (operator.trim(), 403, 200)]
    {
        assert_eq!(status(server.pushing(&batch("b")).bearer_auth(token)), push);
        for path in ["/api/v1/jobs", "/metrics"] {
            assert_eq!(status(server.get(path).bearer_auth(token)), read);
        }
    }
    assert_eq!(status(server.get("/api/v1/jobs")), 401);
    assert_eq!(server.push(&batch("b")).status(), 401);
    assert_eq!(status(server.get("/healthz")), 200);
    server.logged("refused a batch");
    let log = server.read("log");
    assert!([wrong, ANY_AGENT, READER, operator.trim()].iter().all(|token| !log.contains(token)));
}

#[test]
fn a_bound_token_speaks_for_its_host_alone() {
    let server = with_tokens();
    let mut namesake = batch("a");
    namesake.host.cluster = "other".into();
    for (batch, expected) in [(batch("a"), 204), (batch("b"), 403), (namesake, 403)] {
        assert_eq!(status(server.pushing(&batch).bearer_auth(AGENT_OF_A)), expected);
    }
}

#[test]
fn a_probes_result_needs_a_token_that_speaks_for_its_host() {
    let server = with_tokens();
    let sending = |host: &str, cluster: &str| {
        let result = json!({"run": "1", "host": host, "cluster": cluster, "result": "slow"});
        server.post("/api/v1/probes").json(&result)
    };
    assert_eq!(status(sending("a", "default")), 401);
    for (token, host, cluster, expected) in [
        (READER, "b", "default", 403),
        (AGENT_OF_A, "b", "default", 403),
        (AGENT_OF_A, "a", "other", 403),
        (AGENT_OF_A, "a", "default", 204),
        (ANY_AGENT, "c", "default", 204),
        (ANY_AGENT, "", "default", 400),
    ] {
        assert_eq!(status(sending(host, cluster).bearer_auth(token)), expected, "{token} {host}");
    }
    let reading =
        |host, token| server.get(&format!("/api/v1/probes?host={host}")).bearer_auth(token);
    let count = |request: reqwest::blocking::RequestBuilder| {
        request.send().unwrap().json::<Value>().unwrap()["probes"].as_array().map(Vec::len)
    };
    let counts = [("a", AGENT_OF_A), ("b", READER), ("c", READER), ("c", AGENT_OF_A)];
    assert_eq!(
        counts.map(|(host, token)| count(reading(host, token))),
        [Some(1), Some(0), Some(1), None]
    );
}

#[test]
fn sighup_replaces_tokens_and_a_broken_file_changes_nothing() {
    let server = with_tokens();
    let reads = |token| status(server.get("/metrics").bearer_auth(token)) == 200;
    fs::write(server.dir.path().join("readers"), "too-short").unwrap();
    server.signal(Signal::HUP);
    assert!(!server.logged("line 1").to_string().contains("too-short"));
    assert!(reads(READER));

    fs::write(server.dir.path().join("readers"), "new-reader-0123456789").unwrap();
    server.signal(Signal::HUP);
    wait_for("the new token", || reads("new-reader-0123456789").then_some(()));
    assert!(!reads(READER));
}

#[test]
fn it_will_not_listen_off_loopback_without_tokens() {
    let dir =
        folder(&[("half.toml", "[access]\nreader_tokens_file = 'readers'"), ("readers", READER)]);
    for more in ["--json", "--config=half.toml"] {
        let said = complaint(laggard(&["serve", "--listen=0.0.0.0:0", more]).current_dir(&dir));
        assert!(said.contains("--allow-anonymous"), "{said}");
    }
}

#[test]
fn the_first_start_makes_an_operator_token_that_only_its_owner_reads() {
    let first = Serving::start("");
    let (data, token) = (first.dir.path().join("data"), first.read("data/operator.token"));
    assert_eq!(
        fs::metadata(data.join("operator.token")).unwrap().permissions().mode() & 0o777,
        0o600
    );
    let _second = Serving::run(
        folder(&[]),
        &["serve", "--listen=127.0.0.1:0", "--data-dir", data.to_str().unwrap()],
    );
    assert_eq!(first.read("data/operator.token"), token);
    assert_ne!(Serving::start("").read("data/operator.token"), token);
}

#[test]
fn deleting_the_operator_token_replaces_it() {
    let server = Serving::start("");
    let (path, old) =
        (server.dir.path().join("data/operator.token"), server.read("data/operator.token"));
    let pause =
        |token: &str| status(server.post("/api/v1/automation/pause").bearer_auth(token.trim()));
    fs::remove_file(&path).unwrap();
    server.signal(Signal::HUP);
    let new = wait_for("a new token", || fs::read_to_string(&path).ok());
    assert_eq!((pause(&old), pause(&new)), (401, 200));
}

#[test]
fn other_origins_and_rebound_names_are_refused_on_loopback() {
    let server = Serving::start("[access]\nserver_names = ['laggard.test']");
    let push = |name: &str, value: &str| status(server.pushing(&batch("a")).header(name, value));
    assert_eq!(push("origin", "http://elsewhere.test"), 403);
    assert_eq!(push("origin", "null"), 403);
    assert_eq!(push("sec-fetch-site", "same-site"), 403);
    assert_eq!(push("origin", &server.url), 204);
    assert_eq!(push("host", "rebound.test:9470"), 403);
    for (host, expected) in [("localhost.test", 403), ("Laggard.test:80", 200), ("[::1]:1", 200)] {
        assert_eq!(status(server.get("/api/v1/jobs").header("host", host)), expected);
    }
}

#[test]
fn an_action_needs_an_operators_token_on_loopback_too() {
    let server = Serving::start("");
    let token = server.read("data/operator.token");
    let paths = [
        "automation/pause",
        "automation/resume",
        "holds",
        "holds/release",
        "cases/1/test",
        "cases/1/approve",
        "cases/1/dismiss",
    ];
    for path in paths.map(|path| format!("/api/v1/{path}")) {
        assert_eq!(status(server.post(&path)), 401);
        let foreign =
            server.post(&path).bearer_auth(token.trim()).header("origin", "http://a.test");
        assert_eq!(status(foreign), 403);
    }
    assert_eq!(server.json("/api/v1/automation")["paused"], Value::Null);
    assert_eq!(status(with_tokens().post("/api/v1/automation/pause").bearer_auth(READER)), 403);

    let pause = || laggard(&["pause", "--analyzer", &server.url]);
    let refusal = complaint(&mut pause());
    assert!(refusal.contains("operator's token") && refusal.contains("--token-file"), "{refusal}");
    output(pause().arg("--token-file=data/operator.token").current_dir(&server.dir));
    assert!(server.json("/api/v1/automation")["paused"].is_object());
}

#[test]
fn a_named_operator_cannot_sign_as_another() {
    let server = Serving::start_in(folder(&[
        ("laggard.toml", "[access]\noperator_tokens_file = 'operators'"),
        ("operators", "operator-0123456789 night-shift"),
    ]));
    let pause = || server.post("/api/v1/automation/pause").bearer_auth("operator-0123456789");
    assert_eq!(status(pause().json(&json!({"reason": "x".repeat(17_000)}))), 400);
    assert_eq!(status(pause().json(&json!({"by": "day-shift"}))), 200);
    assert_eq!(server.json("/api/v1/automation")["paused"]["by"], "night-shift");
}

#[test]
fn it_speaks_tls_to_those_who_trust_its_certificate() {
    let [own, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let dir = folder(&[
        ("laggard.toml", "[server]\ntls_cert_file = 'cert'\ntls_key_file = 'key'"),
        ("mismatch.toml", "[server]\ntls_cert_file = 'other'\ntls_key_file = 'key'"),
        ("cert", &own.cert.pem()),
        ("key", &own.signing_key.serialize_pem()),
        ("other", &other.cert.pem()),
    ]);
    let check = |file| laggard(&["serve", "--check", "--config", file]);
    assert!(complaint(check("mismatch.toml").current_dir(&dir)).contains("not a usable pair"));
    output(check("laggard.toml").current_dir(&dir));
    assert!(!dir.path().join("laggard-data").exists());

    let server = Serving::start_in(dir);
    let status = |trusted| laggard(&["status", "--analyzer", &server.url, "--ca-file", trusted]);
    assert!(server.url.starts_with("https://"));
    assert!(output(status("cert").current_dir(&server.dir)).contains("Detection is running"));
    assert!(complaint(status("other").current_dir(&server.dir)).contains("certificate"));
}

#[test]
fn one_join_token_gives_each_host_a_token_for_itself_alone_that_outlives_the_join() {
    const CONFIG: &str = "[access]\njoin_key_file = 'key'\nrevoked_hosts_file = 'revoked'";
    let key = "k".repeat(32);
    let start = || {
        Serving::start_in(folder(&[("laggard.toml", CONFIG), ("key", &key), ("revoked", "# none")]))
    };
    let (server, replica) = (start(), start());
    let make = |flags: &[&str]| {
        let mut command =
            laggard(&["join-token", "https://a:1", "https://b:1", "--config=laggard.toml"]);
        output(command.args(flags).current_dir(&server.dir))
    };
    let settings = make(&[]);
    assert!(settings.contains("\nLAGGARD_ANALYZER=https://a:1,https://b:1\n"), "{settings}");
    let join_token = settings.split_once("LAGGARD_JOIN_TOKEN=").unwrap().1.trim();
    let join = |token: &str, host: &str, cluster: &str| {
        let body = json!({"host": host, "cluster": cluster});
        server.post("/api/v1/join").bearer_auth(token).json(&body)
    };
    let own: Value = join(join_token, "a", "default").send().unwrap().json().unwrap();
    let own = own["token"].as_str().unwrap();
    for (token, host, expected) in [(own, "a", 204), (own, "b", 403), (join_token, "a", 401)] {
        assert_eq!(status(replica.pushing(&batch(host)).bearer_auth(token)), expected);
    }
    assert_eq!(replica.push(&batch("a")).status(), 401);
    assert_eq!(status(join(own, "b", "default")), 401);
    assert_eq!(status(join(join_token, "b", "other")), 403);
    assert_eq!(status(join(join_token, "", "default")), 400);

    let brief: Value = make(&["--valid=1ms", "--json"]).parse().unwrap();
    let brief = brief["token"].as_str().unwrap();
    wait_for("it to expire", || (status(join(brief, "c", "default")) == 401).then_some(()));

    fs::write(server.dir.path().join("revoked"), "a # stolen\n").unwrap();
    server.signal(Signal::HUP);
    let push = || status(server.pushing(&batch("a")).bearer_auth(own));
    wait_for("its revocation", || (push() == 401).then_some(()));
    assert_eq!(status(join(join_token, "a", "default")), 403);
    assert_eq!(server.logged("a host has joined")["host"], "a");
    assert!([own, join_token, &key].iter().all(|secret| !server.read("log").contains(secret)));
}

#[test]
fn a_ca_file_that_holds_no_certificate_is_refused_whatever_the_url() {
    let (server, dir) = (Serving::start(""), folder(&[("ca", "")]));
    let mut status = laggard(&["status", "--analyzer", &server.url, "--ca-file=ca"]);
    assert!(complaint(status.current_dir(&dir)).contains("no PEM certificate"));
}
