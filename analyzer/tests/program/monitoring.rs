use crate::harness::{Serving, batch, laggard, output, slow_job, wait_for};
use serde_json::{Value, json};

#[test]
fn a_straggler_shows_in_the_metrics_the_log_the_store_and_the_status() {
    let server = Serving::start("[detect]\ninterval_s = 0.2\nstale_after_s = 300");
    for mut batch in slow_job(90.0) {
        batch.host.instance_id = batch.host.name.replace("node-", "123456789");
        server.push(&batch);
    }
    server.wait_for_suspect("node-2");
    for (number, expected) in [(1, 0.0), (2, 1.0)] {
        let labels =
            format!(r#"cluster="default",host="node-{number}",instance_id="123456789{number}""#);
        assert_eq!(server.metric(&format!("laggard_host_straggler{{{labels}}}")), Some(expected));
    }

    let detection = &server.logged("Suspected stragglers: 1")["suspectedStragglersDetection"];
    assert_eq!(detection["numNodes"], 1);
    assert_eq!(detection["nodes"][0]["instanceId"], "1234567892");
    assert!(detection["nodes"][0]["latencyMs"].as_i64().unwrap() > 100);

    let manual = include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/logs.md"));
    let queries: Vec<_> = manual.lines().filter_map(|line| line.strip_prefix("laggard ")).collect();
    assert_eq!(queries.len(), 3);
    for query in queries {
        let query = query.replace("node-5", "node-2").replace("1234567890", "1234567892");
        let mut command = laggard(&query.split(' ').collect::<Vec<_>>());
        command.args(["--json", "--analyzer", &server.url]);
        wait_for(&query, || output(&mut command).contains("node-2").then_some(()));
    }
    let text = output(&mut laggard(&["status", "--analyzer", &server.url]));
    let row = text.lines().find(|line| line.starts_with("4711 ")).unwrap();
    assert!(row.contains("straggler") && row.ends_with("node-2"), "{text}");
}

#[test]
fn series_vanish_with_their_hosts_and_jobs() {
    let server = Serving::start("[detect]\ninterval_s = 0.2\nwindow_s = 30");
    for mut batch in slow_job(10.0) {
        batch.sent_s += 15.0;
        server.push(&batch);
    }
    let named = || {
        let text = server.get("/metrics").send().unwrap().text().unwrap();
        ["host=", "job_id="].map(|label| text.contains(label))
    };
    wait_for("the series", || (named() == [true, true]).then_some(()));
    wait_for("no series", || (named() == [false, false]).then_some(()));
    assert_eq!(server.logged("The job has ended")["verdict"], Value::Null);
}

#[test]
fn discovery_lists_the_agents_that_can_be_scraped() {
    let server = Serving::start("[detect]\ninterval_s = 0.2");
    for (host, address) in [("a", "0.0.0.0:9471"), ("b", ""), ("c", "c/path?x"), ("d", "d:1")] {
        let mut batch = batch(host);
        batch.host.metrics_address = address.into();
        server.push(&batch);
    }
    wait_for("the hosts", || (server.json("/api/v1/fleet")["host_count"] == 4).then_some(()));
    let groups = server.json("/api/v1/targets");
    let targets: Vec<_> = groups.as_array().unwrap().iter().map(|it| &it["targets"]).collect();
    assert_eq!(targets, [&json!(["127.0.0.1:9471"]), &json!(["d:1"])]);
}
