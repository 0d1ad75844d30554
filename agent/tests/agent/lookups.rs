//! The metadata service and the Kubernetes API, as mocks on loopback.

use crate::analyzer::{Analyzer, serve};
use crate::harness::{Host, wait_for};
use crate::push::{certificate, tls};
use axum::Router;
use axum::http::{HeaderMap, StatusCode, Uri};
use serde_json::json;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

#[test]
fn identity_and_topology_come_from_the_metadata_service_and_flags_win() {
    let answer = async |headers: HeaderMap, uri: Uri| match uri
        .path()
        .strip_prefix("/computeMetadata/v1/")
    {
        _ if headers["metadata-flavor"] != "Google" => Err(StatusCode::FORBIDDEN),
        Some("instance/id") => Ok("8107252634571111111"),
        Some("project/project-id") => Ok("training"),
        Some("instance/zone") => Ok("projects/42/zones/us-east4-b"),
        Some("instance/attributes/physical_host_topology") => {
            Ok(r#"{"block":"b1","subBlock":"s2","host":"h3"}"#)
        }
        _ => Err(StatusCode::NOT_FOUND),
    };
    let (url, _server) = serve(Router::new().fallback(answer), None);
    let (host, analyzer) = (Host::new(""), Analyzer::start(None));
    let metadata = format!("--google-metadata={url}");
    let _agent = host.start(&[
        "--analyzer",
        &analyzer.url,
        &metadata,
        "--topology=block=mine",
        "--cluster=east",
    ]);
    let known = wait_for("the identity", || {
        analyzer
            .state()
            .batches
            .pop()
            .map(|(batch, _)| batch.host)
            .filter(|host| !host.zone.is_empty())
    });
    let names = [known.cluster, known.instance_id, known.project, known.zone, known.physical_host];
    assert_eq!(names, ["east", "8107252634571111111", "training", "us-east4-b", "h3"]);
    assert_eq!(json!(known.topology), json!({"block": "mine", "subblock": "s2"}));
}

#[test]
fn a_pod_that_starts_later_gets_its_job_from_an_api_server_that_failed_at_first() {
    const POD: &str = "0a1b2c3d-1111-2222-3333-444455556666";
    let listings = Arc::new(AtomicU32::new(0));
    let list = async move |headers: HeaderMap, uri: Uri| {
        assert_eq!(headers["authorization"], "Bearer account");
        assert!(uri.query().unwrap().contains("fieldSelector=spec.nodeName%3Dnode-1"));
        let labels = json!({"jobset.sigs.k8s.io/jobset-name": "llm", "jobset.sigs.k8s.io/restart-attempt": "2"});
        let pod = json!({"metadata": {"uid": POD, "namespace": "ml", "labels": labels}});
        match listings.fetch_add(1, Ordering::Relaxed) {
            0 => Err(StatusCode::INTERNAL_SERVER_ERROR),
            1 => Ok(json!({"items": null}).to_string()),
            _ => Ok(json!({"items": [pod]}).to_string()),
        }
    };
    let (url, _server) =
        serve(Router::new().route("/api/v1/pods", axum::routing::get(list)), tls());
    let host = Host::new("0 pids 5");
    host.write("proc/5/stat", &format!("5 (python) S {}", "1 ".repeat(30)));
    host.write("proc/5/status", "Uid:\t0\t0\t0\t0");
    host.write("proc/5/cgroup", &format!("0::/kubepods/pod{POD}/abc"));
    host.write("account/token", "account");
    host.write("account/ca.crt", &certificate());
    let path = |flag: &str, name| format!("--{flag}={}", host.path(name).display());
    let flags = [
        format!("--kubernetes={url}"),
        path("procfs", "proc"),
        path("kubernetes-credentials", "account"),
    ];
    let agent = host.start(&flags.each_ref().map(String::as_str));
    agent.await_value("gpu_job_info job_id=ml/jobset/llm attempt=2");
}
