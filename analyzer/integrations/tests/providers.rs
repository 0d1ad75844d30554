//! Compute Engine and the webhook, against loopback servers that answer from a script.

mod common;

use common::{Heard, assert_says, scripted};
use laggard_cases_core::Provider;
use laggard_cases_core::case::{Case, Report};
use laggard_cases_core::outside::{ActionError, Filing, Instance, Progress};
use laggard_integrations::{Config, ConfigError};
use serde_json::{Value, json};
use std::sync::Arc;

fn provider(settings: Value) -> Result<Arc<dyn Provider>, ConfigError> {
    let mut config = Config::default();
    config.cases = serde_json::from_value(settings).unwrap();
    config.build().map(|outside| outside.provider.unwrap())
}

async fn compute(answers: Vec<(u16, Value)>) -> (Arc<dyn Provider>, Heard) {
    assert_eq!(std::env::var_os("GCE_METADATA_HOST"), None, "it would replace the loopback server");
    let (url, heard) = scripted(answers).await;
    let settings = json!({"project": "p", "zones": ["a", "b"], "endpoint": url, "credentials": {"metadata-server": url}});
    (provider(json!({"compute_engine": settings})).unwrap(), heard)
}

fn report(provider: &dyn Provider) -> Report {
    let instance =
        Instance { resource: "projects/p/zones/b/instances/n1".into(), ..Instance::default() };
    let case = Case { host: "n1".into(), ..Case::default() };
    let request = provider.request(Filing { request_id: "r-1", instance: &instance, case: &case });
    Report {
        request_id: "r-1".into(),
        instance,
        request,
        sent_s: Some(1000.5),
        ..Report::default()
    }
}

#[tokio::test]
async fn an_instance_is_found_by_a_name_that_exactly_one_zone_has() {
    let (none, one) = ((404, json!({})), (200, json!({"id": "18446744073709551615"})));
    let (compute, heard) =
        compute(vec![none.clone(), one.clone(), one.clone(), one, none.clone(), none]).await;
    let instance = compute.look_up("n1.b.c.p.internal").await.unwrap();
    assert_eq!(
        (&*instance.id, &*instance.resource),
        ("18446744073709551615", "projects/p/zones/b/instances/n1")
    );
    assert_says(compute.look_up("n1").await.unwrap_err(), "has 2 instances called n1");
    assert_says(compute.look_up("n1").await.unwrap_err(), "has 0 instances called n1");
    assert_says(compute.look_up("../n2").await.unwrap_err(), "not a plain name");
    assert_eq!(heard.lock().unwrap().len(), 6);
}

#[tokio::test]
async fn a_vm_that_google_may_turn_down_is_warned_of() {
    let consumed = json!({"reservationConsumptionInfo": {"consumedReservation": "r"}});
    let sound = json!({"status": "RUNNING", "machineType": "zones/b/machineTypes/a3-highgpu-8g", "resourceStatus": consumed});
    for (change, warning) in [
        (json!({}), None),
        (
            json!({"resourceStatus": {}, "scheduling": {"provisioningModel": "RESERVATION_BOUND"}}),
            None,
        ),
        (
            json!({"resourceStatus": {}, "reservationAffinity": {"consumeReservationType": "SPECIFIC_RESERVATION"}}),
            None,
        ),
        (json!({"status": "TERMINATED"}), Some("is TERMINATED")),
        (json!({"machineType": "machineTypes/a3-highgpu-4g"}), Some("type a3-highgpu-4g")),
        (json!({"resourceStatus": {}}), Some("no reservation")),
        (json!({"resourceStatus": {}, "scheduling": {"provisioningModel": "SPOT"}}), Some("Spot")),
    ] {
        let mut vm = sound.clone();
        vm.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let (compute, _) = compute(vec![(200, vm)]).await;
        let obstacles = compute.obstacles(&report(&*compute).instance).await.unwrap();
        assert_eq!(obstacles.len(), warning.iter().len(), "{change}: {obstacles:?}");
        assert_says(obstacles.concat(), warning.unwrap_or_default());
    }
}

#[tokio::test]
async fn the_report_is_googles_prescribed_one() {
    let (compute, heard) = compute(vec![(200, json!({"name": "op", "status": "RUNNING"}))]).await;
    assert_eq!(compute.send(&report(&*compute)).await, Ok(Progress::Pending("op".into())));
    let (uri, headers, body) = heard.lock().unwrap().remove(0);
    assert_eq!(uri, "/compute/v1/projects/p/zones/b/instances/n1/reportHostAsFaulty?requestId=r-1");
    assert_eq!(headers["authorization"], "Bearer token");
    let reasons = json!([{"behavior": "PERFORMANCE", "description": "straggler node"}]);
    assert_eq!(
        body.parse::<Value>().unwrap(),
        json!({"disruptionSchedule": "IMMEDIATE", "faultReasons": reasons})
    );
}

#[tokio::test]
async fn each_documented_error_is_explained_in_a_reply_and_in_an_operation() {
    for (code, status, kind, remedy) in [
        ("INSTANCE_SHOULD_BE_RUNNING", 400, "Refused", "start it"),
        ("MACHINE_TYPE_NOT_SUPPORTED", 400, "Refused", "machine type"),
        ("INSTANCES_WITHOUT_RESERVATION_NOT_SUPPORTED", 400, "Refused", "no reservation"),
        ("FAULT_REASONS_EMPTY_SHOULD_BE_SPECIFIED", 400, "Refused", "without its reasons"),
        ("FAILED_WITH_UNEXPECTED_STATUS", 409, "Refused", "another report"),
        ("RATE_LIMIT_EXCEEDED", 403, "Busy", "try later"),
        ("INTERNAL_ERROR", 500, "Unavailable", "deleted"),
    ] {
        let error = json!({"errors": [{"code": code, "message": "no"}]});
        let failed = json!({"name": "op", "status": "DONE", "error": error});
        let (compute, _) = compute(vec![(status, json!({"error": error})), (200, failed)]).await;
        let report = report(&*compute);
        let refusal = format!("{:?}", compute.send(&report).await.unwrap_err());
        assert!(refusal.starts_with(kind) && refusal.contains(remedy), "{refusal}");
        let ending = compute.follow(&report, "op").await.unwrap();
        assert!(matches!(&ending, Progress::Failed(text) if text.contains(remedy)), "{ending:?}");
    }
}

#[tokio::test]
async fn an_earlier_report_is_found_by_its_request_id_on_any_page() {
    let operation = |id: &str| json!({"name": id, "status": "RUNNING", "clientOperationId": id});
    let first = json!({"items": [operation("other")], "nextPageToken": "next"});
    let (compute, heard) =
        compute(vec![(200, first), (200, json!({"items": [operation("r-1")]})), (200, json!({}))])
            .await;
    assert_eq!(compute.find(&report(&*compute)).await, Ok(Some(Progress::Pending("r-1".into()))));
    assert_eq!(compute.find(&report(&*compute)).await, Ok(None));
    let query = "filter=clientOperationId+%3D+%22r-1%22&pageToken=next";
    assert_eq!(
        heard.lock().unwrap()[1].0,
        *format!("/compute/v1/projects/p/zones/b/operations?{query}")
    );
}

#[tokio::test]
async fn a_webhook_is_signed_and_its_key_is_not_shown() {
    let (url, heard) = scripted(vec![(200, json!({})), (503, json!("later"))]).await;
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "sixteen bytes or more\n").unwrap();
    let settings = json!({"url": format!("{url}/in?key=hidden"), "secret_file": secret.path()});
    let webhook = provider(json!({"webhook": settings})).unwrap();
    let report = report(&*webhook);
    assert_eq!(report.request.url, format!("{url}/in"));
    assert_eq!(webhook.send(&report).await, Ok(Progress::Done));

    let (uri, headers, body) = heard.lock().unwrap().remove(0);
    let hex = headers["laggard-signature"].to_str().unwrap().strip_prefix("sha256=").unwrap();
    let tag: Vec<_> =
        (0..32).map(|n| u8::from_str_radix(&hex[2 * n..2 * n + 2], 16).unwrap()).collect();
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, b"sixteen bytes or more");
    ring::hmac::verify(&key, format!("1000.{body}").as_bytes(), &tag).unwrap();
    assert_eq!(
        (uri.query(), headers["laggard-timestamp"].as_bytes()),
        (Some("key=hidden"), &b"1000"[..])
    );
    assert_eq!(body.parse::<Value>().unwrap()["host"], "n1");

    assert!(matches!(webhook.send(&report).await, Err(ActionError::Unavailable(_))));
    assert!(matches!(webhook.find(&report).await, Err(ActionError::Manual { .. })));
}

#[test]
fn a_token_is_never_sent_in_the_clear_beyond_loopback() {
    let settings = json!({"project": "p", "zones": ["a"], "endpoint": "http://compute.invalid", "credentials": "application-default"});
    assert_says(
        provider(json!({"compute_engine": settings})).err().unwrap(),
        "must be an https URL",
    );
}

#[test]
fn a_failed_probes_figures_go_into_a_report_that_takes_text() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "0123456789abcdef").unwrap();
    let webhook = json!({"webhook": {"url": "http://127.0.0.1:1", "secret_file": secret.path()}});
    let mut providers = vec![provider(webhook).unwrap()];
    if cfg!(feature = "aws") {
        let aws = json!({"endpoint": "http://127.0.0.1:1", "region": "us-east-1", "credentials": "environment", "ec2": {}});
        providers.extend(common::build(json!({}), json!({"aws": aws})).provider);
    }
    let probe =
        json!({"result": "slow", "slow_tests": ["matmul"], "findings": ["It has 512 TFLOP/s."]});
    let case: Case = serde_json::from_value(json!({"probes": [probe]})).unwrap();
    for provider in providers {
        let filing = Filing { request_id: "r-1", instance: &Instance::default(), case: &case };
        assert_says(provider.request(filing).body, "512");
    }
}
