//! The history and the chat webhook, through the real program.

use crate::harness::*;
use rustix::process::Signal;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc::{Receiver, channel};

const QUICK: &str = "[detect]\ninterval_s = 0.2\n";

impl Serving {
    fn ask(&self, arguments: &[&str]) -> String {
        output(laggard(arguments).args(["--analyzer", &self.url]).current_dir(&self.dir))
    }

    fn restart(mut self) -> Serving {
        self.signal(Signal::TERM);
        assert!(self.process.wait().unwrap().success());
        Serving::start_in(std::mem::replace(&mut self.dir, folder(&[])))
    }

    /// The agents send their last two minutes, as they do to an analyzer that has just started.
    fn hear_slow_job(&self) {
        slow_job(120.0).iter().for_each(|batch| assert_eq!(self.push(batch).status(), 204));
        self.wait_for_suspect("node-2");
    }

    fn lost_gpu_hours(&self) -> f64 {
        self.json("/api/v1/report")["lost_gpu_hours"]["straggler"].as_f64().unwrap()
    }

    fn pass_evaluations(&self, count: f64) {
        let done = || self.metric("laggard_evaluation_duration_seconds_count").unwrap();
        let until = done() + count;
        wait_for("evaluations", || (done() >= until).then_some(()));
    }
}

/// The JSON that a saved page draws.
fn drawn(page: &str) -> Value {
    let data = page.split_once(r#"type="application/json">"#).unwrap().1;
    serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap()
}

#[test]
fn a_job_outlives_the_analyzer_that_saw_it() {
    let serving = Serving::start(QUICK);
    assert_eq!(serving.json("/api/v1/fleet")["last_heard"], Value::Null);
    assert!(serving.ask(&["report"]).contains("no job ran"));
    serving.hear_slow_job();
    let live = serving.json("/api/v1/job?id=4711");
    wait_for("the evidence", || (status(serving.get("/api/v1/cases/1/view")) == 200).then_some(()));
    let view_is_kept = || {
        serving.get("/api/v1/history/job?id=4711").send().unwrap().json::<Value>().unwrap()["view"]
            ["job"]["verdict"]
            == "straggler"
    };
    wait_for("the incident", || view_is_kept().then_some(()));

    let serving = serving.restart();
    let counted = wait_for("the counter", || {
        serving.metric(r#"laggard_lost_gpu_seconds_total{cause="straggler",cluster="default"}"#)
    });
    let (lost, rate) = (serving.lost_gpu_hours(), live["gpus_lost"].as_f64().unwrap());
    // The fault began 20 s into the job's 120.
    assert!(
        (lost * 3600.0 - counted).abs() < 1e-6 && (counted / rate - 100.0).abs() < 5.0,
        "{counted} {rate}"
    );
    let fleet = serving.json("/api/v1/fleet");
    assert_eq!((&fleet["job_count"], &fleet["last_heard"]["host_count"]), (&json!(0), &json!(6)));

    let report: Value =
        serde_json::from_str(&serving.ask(&["report", "--since", "7d", "--json"])).unwrap();
    assert_eq!(
        (&report["hosts"][0]["host"], &report["jobs"][0]["id"]),
        (&json!("node-2"), &json!("4711"))
    );
    assert!(
        serving.ask(&["report"]).contains("node-2")
            && serving.ask(&["report", "--csv"]).contains("\nhost,,,default,,,node-2,,1,")
    );
    assert!(serving.ask(&["history", "list", "NODE-2"]).contains("straggler"));
    assert!(serving.ask(&["history", "job", "4711"]).contains("node-2 computes"));
    let host = serving.ask(&["history", "host", "node-2"]);
    assert!(host.contains("Suspected.") && host.contains("Cases:"), "{host}");

    serving.ask(&["history", "job", "4711", "--html", "job.html"]);
    serving.ask(&["cases", "export", "1", "--output", "case.json"]);
    output(
        laggard(&["history", "bundle", "case.json", "--html", "case.html"])
            .current_dir(&serving.dir),
    );
    for page in ["job.html", "case.html"].map(|name| drawn(&serving.read(name))) {
        assert_eq!(page[0]["job"]["suspects"][0]["host"], "node-2");
        assert_eq!(page[0]["heat_map"]["rows"].as_array().unwrap().len(), 6);
        assert!(!page[0]["hosts"][0]["comparisons"].as_array().unwrap().is_empty());
    }
    let overwrite = ["history", "bundle", "case.json", "--html", "case.json"];
    assert!(complaint(laggard(&overwrite).current_dir(&serving.dir)).contains("would overwrite"));

    for (path, code) in [
        ("report?since_s=9&until_s=1", 400),
        ("report?since_s=NaN", 400),
        ("history/job", 400),
        ("history/job?run=9", 404),
        ("history/host?host=x", 404),
        ("report?since_s=-9e10", 200),
    ] {
        assert_eq!(status(serving.get(&format!("/api/v1/{path}"))), code, "{path}");
    }
}

#[test]
fn one_readers_host_does_not_show_in_the_view_that_readers_share() {
    let serving = Serving::start(QUICK);
    serving.hear_slow_job();
    let described = |query: &str| {
        let view = serving.json(&format!("/api/v1/job?id=4711{query}"));
        let hosts = view["hosts"].as_array().unwrap().iter().map(|it| it["host"].as_str().unwrap());
        (Vec::from_iter(hosts).join(" "), view["why"]["rule"].clone())
    };
    assert_eq!(described("&host=node-4"), ("node-4 node-2".into(), json!("like_its_peers")));
    assert_eq!(described("&host=node-2"), ("node-2".into(), json!("suspect")));
    assert_eq!(described(""), ("node-2".into(), Value::Null));
}

/// A webhook on loopback that takes only JSON with a `text`, as Slack's does.
fn chat() -> (String, Receiver<String>) {
    let (listener, (texts, received)) = (TcpListener::bind("127.0.0.1:0").unwrap(), channel());
    let url = format!("http://{}/services/secret", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            let mut request = BufReader::new(stream.unwrap());
            let head = Vec::from_iter(
                (&mut request).lines().map(Result::unwrap).take_while(|line| !line.is_empty()),
            );
            assert!(
                head[0].starts_with("POST /services/secret ")
                    && head.contains(&"content-type: application/json".into())
            );
            let length =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
            let body: Value =
                serde_json::from_reader((&mut request).take(length.parse().unwrap())).unwrap();
            request.get_mut().write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nok").unwrap();
            drop(request);
            texts.send(body["text"].as_str().unwrap().to_string()).unwrap();
        }
    });
    (url, received)
}

#[test]
fn a_suspect_is_told_to_the_chat_once_with_a_link_even_across_a_restart() {
    let (url, texts) = chat();
    let config = format!(
        "{QUICK}[notify]\nwebhook_url_file = 'url'\npage_url = 'https://ops.example/laggard'\n"
    );
    let serving = Serving::start_in(folder(&[("laggard.toml", &config), ("url", &url)]));
    serving.hear_slow_job();
    let text = texts.recv_timeout(PATIENCE).unwrap();
    assert!(text.starts_with("*Suspected straggler:* `node-2` slows job `4711` by 2"), "{text}");
    assert!(text.ends_with(
        "<https://ops.example/laggard/#job?cluster=default&amp;id=4711&amp;attempt=0|Open the job>"
    ));
    serving.pass_evaluations(5.0);

    let serving = serving.restart();
    serving.hear_slow_job();
    serving.pass_evaluations(5.0);
    assert_eq!(texts.try_recv().ok(), None);
    assert!(!serving.read("log").contains("secret"));
}

#[test]
fn a_chat_that_is_down_is_counted_and_its_address_stays_out_of_the_log() {
    let closed = format!(
        "http://{}/secret",
        TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
    );
    let config = format!("{QUICK}[notify]\nwebhook_url_file = 'url'\n");
    let dir = folder(&[("laggard.toml", &config), ("url", &closed)]);
    assert!(
        complaint(laggard(&["serve", "--check", "--config=laggard.toml"]).current_dir(&dir))
            .contains("notify.page_url")
    );
    let serving = Serving::start_in(folder(&[
        ("laggard.toml", &(config + "page_url = 'http://ops'")),
        ("url", &closed),
    ]));
    serving.hear_slow_job();
    serving.logged("will be tried again");
    assert!(serving.metric("laggard_failed_notifications_total") >= Some(1.0));
    assert!(!serving.read("log").contains("secret"));
}
