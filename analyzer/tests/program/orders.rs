//! The routes and the commands of cases.

use crate::harness::*;
use serde_json::{Value, json};
use std::process::Command;

/// An analyzer with a case about `node-2`.
fn with_a_case(cases: &str) -> Serving {
    let serving = Serving::start(&format!("[detect]\ninterval_s = 0.2\n{cases}"));
    slow_job(120.0).iter().for_each(|batch| assert!(serving.push(batch).status().is_success()));
    wait_for("the case", || (status(serving.get("/api/v1/cases/1")) == 200).then_some(()));
    serving
}

fn command(serving: &Serving, words: &str) -> Command {
    let mut command = laggard(&["--analyzer", &serving.url, "--token-file=data/operator.token"]);
    command.args(words.split(' ')).current_dir(&serving.dir);
    command
}

#[test]
fn a_bad_request_is_refused_with_its_cause() {
    let serving = with_a_case("");
    let token = serving.read("data/operator.token");
    for (path, body, status, cause) in [
        ("cases/9", None, 404, "there is no case 9"),
        ("cases/x", None, 400, "`x`"),
        ("cases?hots=n1", None, 400, "hots"),
        ("cases/1/preview?action=burn", None, 400, "burn"),
        ("cases/1/approve", Some(String::new()), 409, "no test has confirmed it"),
        ("cases/1/dismiss", Some("[".into()), 400, "not a JSON object"),
        ("cases/1/dismiss", Some(json!({"by": "x".repeat(300)}).to_string()), 400, "255 bytes"),
        ("cases/1/dismiss", Some(json!({"version": 0}).to_string()), 409, "node-2 holds up job"),
        ("cases/1/dismiss", Some(json!({"version": 99}).to_string()), 409, "not 99"),
        ("cases/1/dismiss", Some(json!({"mode": "auto"}).to_string()), 409, "is now dry-run"),
        ("holds", Some("{}".into()), 400, "missing field `host`"),
        ("holds/release", Some(json!({"host": "n1"}).to_string()), 409, "n1 is not held"),
    ] {
        let path = format!("/api/v1/{path}");
        let request = body.map_or(serving.get(&path), |body| serving.post(&path).body(body));
        let reply = request.bearer_auth(token.trim()).send().unwrap();
        assert_eq!(reply.status(), status, "{path}");
        let error = reply.json::<Value>().unwrap()["error"].to_string();
        assert!(error.contains(cause), "{path}: {error}");
    }
    assert_eq!(serving.json("/api/v1/cases/1")["state"], "suspected");
}

#[test]
fn every_documented_route_of_cases_answers_its_own_method_alone() {
    let serving = with_a_case("");
    let token = serving.read("data/operator.token");
    for (path, item) in laggard::cases::api::openapi().paths.paths {
        let path = path.replace("{id}", "1");
        let mut requests = [serving.get(&path), serving.post(&path).json(&json!({"host": "x"}))];
        requests.rotate_left(usize::from(item.post.is_some()));
        let [right, wrong] = requests.map(|request| status(request.bearer_auth(token.trim())));
        assert!(matches!((right, wrong), (200 | 409, 405)), "{path}: {right}, {wrong}");
    }
}

#[test]
fn the_command_that_a_plan_prints_is_refused_once_the_case_has_changed() {
    let serving = with_a_case("");
    let plan = |words: &str| {
        let plan = output(&mut command(&serving, &format!("{words} --plan")));
        plan.lines().last().unwrap().trim().strip_prefix("laggard ").unwrap().to_owned()
    };
    let dismissal = plan("cases dismiss 1");
    let preview = serving.json("/api/v1/cases/1/preview?action=dismiss");
    let digest = preview["seen"]["digest"].as_str().unwrap();
    assert_eq!(
        dismissal,
        format!("cases dismiss 1 --if-version 1 --if-mode dry-run --if-digest {digest}")
    );
    let approved =
        output(&mut command(&serving, &(plan("cases approve 1 --unconfirmed") + " --by ana")));
    assert!(approved.contains("nothing is sent"), "{approved}");
    let refusal = complaint(&mut command(&serving, &dismissal));
    assert!(refusal.contains("ana: Approved a report"), "{refusal}");
    let refusal = complaint(&mut command(&serving, "cases test 1 --plan"));
    assert!(refusal.contains("no scheduler is configured"), "{refusal}");
    assert!(output(&mut command(&serving, "cases dismiss 1")).contains("dismissed"));
}

#[test]
fn the_flags_that_a_plan_prints_refuse_an_order_that_would_do_something_else() {
    let serving = Serving::start("");
    let flags = || {
        let plan = output(&mut command(&serving, "resume --by ana --plan"));
        plan[plan.find("--if-mode").unwrap()..].trim().to_owned()
    };
    output(&mut command(&serving, "pause --by ana"));
    let stale = format!("resume --by ana {}", flags());
    output(&mut command(&serving, "pause --by ben"));
    assert!(complaint(&mut command(&serving, &stale)).contains("Another pause stays"));
    output(&mut command(&serving, &format!("resume --by ana {}", flags())));
}

#[test]
fn a_host_is_free_only_once_each_hold_on_it_is_released() {
    let serving = Serving::start("");
    for name in ["ana", "ben", "cy"] {
        output(&mut command(&serving, &format!("hold n1 --by {name}")));
    }
    assert!(complaint(&mut command(&serving, "release n1 --by dan")).contains("--id"));
    output(&mut command(&serving, "release n1 --by dan --id 3"));
    let left = output(&mut command(&serving, "release n1 --by ben"));
    assert!(left.contains("n1 in default held by ana") && !left.contains("held by ben"), "{left}");
}

#[test]
fn only_compute_engine_brings_talk_of_gcloud_or_of_an_ssd() {
    let google = "[cases.compute_engine]\nproject = 'p'\nzones = ['z']\nendpoint = 'http://127.0.0.1:1'\n\
                  credentials = { metadata-server = 'http://127.0.0.1:1' }";
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/slow-gpu");
    for (table, speaks) in [("", false), (google, true)] {
        let serving = with_a_case(&format!("[cases]\nmode = 'approve'\n{table}"));
        let approval = serving.json("/api/v1/cases/1/preview?action=approve").to_string();
        let analysis = output(
            laggard(&["analyze", example, "--config=laggard.toml"]).current_dir(&serving.dir),
        );
        let job = serving.json("/api/v1/job?id=4711").to_string();
        let found = [
            approval.contains("SSD"),
            analysis.contains("gcloud compute instances report-host-as-faulty node-5 "),
            job.contains("gcloud"),
        ];
        assert_eq!(found, [speaks; 3]);
        assert_eq!(analysis.contains("gcloud") || analysis.contains("SSD"), speaks);
    }
}
