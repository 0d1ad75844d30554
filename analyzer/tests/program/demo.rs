use crate::harness::{Serving, folder, laggard, output, wait_for};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::path::Path;

const HOT_HOST: &str = "sim-node-13";
const WEAK_HOST: &str = "sim-node-26";

/// A host's case, once `reached`. The deadline is in simulated time, which a busy machine slows.
#[track_caller]
fn case_of(demo: &Serving, host: &str, within_s: f64, reached: fn(&Value) -> bool) -> Value {
    let now_s = || demo.json("/api/v1/fleet")["now_s"].as_f64().unwrap();
    let deadline_s = now_s() + within_s;
    loop {
        let seen_s = now_s();
        let case = demo.json(&format!("/api/v1/cases?all=true&host={host}"))["cases"][0].clone();
        if reached(&case) {
            return case;
        }
        assert!(seen_s < deadline_s, "the case of {host} got no further than {case:#}");
        wait_for("time to pass", || (now_s() > seen_s).then_some(()));
    }
}

#[test]
fn it_plays_from_a_straggler_to_a_dry_run_report_and_leaves_a_case_to_the_reader() {
    let arguments = ["demo", "--listen=127.0.0.1:0", "--speed=10000", "--json"];
    let mut demo = Serving::run(folder(&[]), &arguments);
    let token_file = demo.logged("listening")["operator_token_file"].as_str().unwrap().to_string();
    // At the usual speed, this is under 15 s from the start.
    case_of(&demo, HOT_HOST, 400.0, Value::is_object);
    let case = case_of(&demo, HOT_HOST, 1000.0, |case| case["probes"][0].is_object());
    let finding = case["probes"][0]["findings"][0].as_str().unwrap();
    assert!(finding.starts_with("The matrix product on GPU 5 is 3"), "{finding}");
    assert_eq!(
        (&case["state"], &case["report"]["status"]),
        (&json!("confirmed"), &json!("dry_run"))
    );
    assert_eq!((&case["suspect"]["cause"], &case["suspect"]["gpus"]), (&json!("gpu"), &json!([5])));
    let told = demo.logged("dry-run report");
    assert_eq!(told["request"], case["report"]["request"]);
    assert_eq!(told["request"]["body"]["faultReasons"][0]["description"], "straggler node");

    let report = demo.json("/api/v1/report?since_s=0");
    let listed = |list: &str, key: &str| {
        Vec::from_iter(report[list].as_array().unwrap().iter().map(|it| it[key].clone()))
    };
    assert_eq!(listed("slow_gpus", "host"), ["sim-node-43"]);
    assert_eq!(listed("slower_runs", "id"), ["nightly-eval-7"]);
    assert_eq!(
        report["slower_runs"][0]["rerun"]["new_hosts"],
        json!(["sim-node-52", "sim-node-53"])
    );
    assert_eq!(
        (&report["hosts"][0]["host"], &report["hosts"][0]["jobs"]),
        (&json!(HOT_HOST), &json!(3))
    );
    for cause in ["straggler", "network", "hung", "workload"] {
        assert!(report["lost_gpu_hours"][cause].as_f64() > Some(1.0), "{report:#}");
    }
    assert_eq!(
        demo.json("/api/v1/history/job?id=llm-pretrain&attempt=0")["moved_by_case"],
        case["id"]
    );

    let other = case_of(&demo, WEAK_HOST, 60.0, Value::is_object);
    assert_eq!(other["state"], "suspected");
    let id = other["id"].to_string();
    output(&mut laggard(&[
        "cases",
        "test",
        &id,
        "--analyzer",
        &demo.url,
        "--token-file",
        &token_file,
    ]));
    case_of(&demo, WEAK_HOST, 600.0, |case| case["state"] == "confirmed");

    assert_eq!(demo.json("/api/v1/cases?all=true")["cases"].as_array().unwrap().len(), 2);
    assert_eq!(demo.json("/api/v1/fleet")["hosts_without_data"], json!([]));
    assert!(output(&mut laggard(&["status", "--analyzer", &demo.url])).contains("simulated"));
    assert!(demo.log().iter().all(|entry| entry["simulated"] == true));

    demo.signal(Signal::INT);
    assert!(wait_for("the end", || demo.process.try_wait().unwrap()).success());
    assert!(!Path::new(&token_file).exists());
}
