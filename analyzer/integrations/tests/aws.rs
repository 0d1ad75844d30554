//! AWS Batch, EC2 and HyperPod, against a loopback server that answers from a script.

#![cfg(feature = "aws")]

mod common;

use common::{Commands, Heard, assert_says, build, scripted};
use laggard_cases_core::case::Report;
use laggard_cases_core::outside::{ActionError, Instance, Migration, Progress};
use laggard_integrations::Outside;
use serde_json::{Value, json};
use std::sync::Once;

const OLD: &str = "i-0123456789abcdef0";
const NEW: &str = "i-0fedcba9876543210";

/// `node` is Slurm's record of the node `ip-10-0-0-2`, if Slurm is to be configured.
async fn aws(table: &str, node: Option<&str>, answers: Vec<Value>) -> (Outside, Heard, Commands) {
    static KEYS: Once = Once::new();
    // SAFETY: every test waits here before it reads the environment or starts a process.
    KEYS.call_once(|| unsafe {
        std::env::set_var("AWS_ACCESS_KEY_ID", "made-up");
        std::env::set_var("AWS_SECRET_ACCESS_KEY", "made-up");
    });
    let (url, heard) = scripted(answers.into_iter().map(|body| (200, body)).collect()).await;
    let mut aws = json!({"region": "us-east-1", "credentials": "environment", "endpoint": url});
    aws[table] = if table == "hyperpod" { json!({"cluster": "c"}) } else { json!({}) };
    let commands = Commands::new(&["scontrol"]);
    commands.answer(
        "show node",
        &format!("NodeName=ip-10-0-0-2 State=IDLE {}", node.unwrap_or_default()),
    );
    let slurm = node.map(|_| json!({"bin_dir": commands.0.path()}));
    (build(json!({"slurm": slurm}), json!({"aws": aws})), heard, commands)
}

fn nodes(nodes: &[(&str, u8, &str)]) -> Value {
    let node = |(id, host, status): &(&str, u8, &str)| {
        let name = format!("ip-10-0-0-{host}.ec2.internal");
        json!({"InstanceId": id, "PrivateDnsHostname": name, "InstanceStatus": {"Status": status}})
    };
    json!({"ClusterNodeSummaries": Vec::from_iter(nodes.iter().map(node))})
}

fn report() -> Report {
    let instance = Instance { id: OLD.into(), resource: format!("c/{OLD}"), ..Instance::default() };
    Report { instance, ..Report::default() }
}

#[tokio::test]
async fn ec2_takes_the_instance_that_slurm_names_and_never_its_namesake() {
    let described = |id: Option<&str>| {
        let item =
            id.map(|id| format!("<item><instanceId>{id}</instanceId></item>")).unwrap_or_default();
        json!(format!(
            "<R><reservationSet><item><instancesSet>{item}</instancesSet></item></reservationSet></R>"
        ))
    };
    for (node, filter) in [
        (&*format!("InstanceId={OLD}"), "instance-id"),
        ("NodeAddr=10.0.0.9", "private-ip-address"),
    ] {
        let answers = [Some(OLD), None, Some(OLD), Some(NEW)].map(described).into();
        let (outside, heard, _slurm) = aws("ec2", Some(node), answers).await;
        let ec2 = outside.provider.unwrap();
        assert_eq!(ec2.look_up("ip-10-0-0-2").await.unwrap().id, OLD);
        assert_says(&heard.lock().unwrap()[0].2, filter);
        assert_says(
            ec2.look_up("ip-10-0-0-2").await.unwrap_err(),
            &format!("is the name of {NEW}"),
        );
    }
}

#[tokio::test]
async fn hyperpod_finds_a_node_by_any_of_its_names_unless_they_conflict() {
    let eks_name = format!("hyperpod-{OLD}");
    for (host, node, expected) in [
        ("ip-10-0-0-2", None, Ok(OLD)),
        (&eks_name, None, Ok(OLD)),
        ("ip-10-0-0-2", Some("NodeAddr=10.0.0.2"), Ok(OLD)),
        ("ip-10-0-0-2", Some("NodeAddr=10.0.0.22"), Err("is the name of")),
        ("ip-10-0-0-2", Some("NodeAddr=10.0.0.3"), Err("0 nodes called 10.0.0.3")),
    ] {
        let listing = nodes(&[(OLD, 2, "Running"), (NEW, 22, "Running")]);
        let (outside, _, _slurm) = aws("hyperpod", node, vec![listing]).await;
        match (outside.provider.unwrap().look_up(host).await, expected) {
            (Ok(instance), Ok(id)) => assert_eq!(instance.id, id),
            (found, expected) => assert_says(found.unwrap_err(), expected.unwrap_err()),
        }
    }
}

#[tokio::test]
async fn a_replacement_is_known_by_what_has_become_of_its_instance() {
    let pending = Progress::Pending(OLD.into());
    for ((id, status), found, followed) in [
        ((OLD, "Running"), None, pending.clone()),
        ((OLD, "ShuttingDown"), Some(pending.clone()), pending.clone()),
        ((NEW, "Running"), Some(Progress::Done), Progress::Done),
    ] {
        let (outside, ..) = aws("hyperpod", None, vec![nodes(&[(id, 2, status)]); 4]).await;
        let hyperpod = outside.provider.unwrap();
        assert_eq!(hyperpod.find(&report()).await, Ok(found.clone()));
        assert_eq!(hyperpod.follow(&report(), OLD).await, Ok(followed));
        let overdue = hyperpod.follow(&Report { sent_s: Some(0.0), ..report() }, OLD).await;
        assert_eq!(matches!(overdue, Ok(Progress::Failed(_))), found.is_none());
        assert_eq!(
            hyperpod.obstacles(&report().instance).await.unwrap().is_empty(),
            found.is_none()
        );
    }
}

#[tokio::test]
async fn hyperpod_reads_the_failure_in_a_successful_reply() {
    let failed = |code| json!({"Failed": [{"NodeId": OLD, "ErrorCode": code, "Message": "no"}]});
    let codes = ["InstanceIdNotFound", "InstanceIdInUse", "InternalServerError"];
    let answers = codes.map(failed).into_iter().chain([json!({"Successful": [OLD]})]).collect();
    let hyperpod = aws("hyperpod", None, answers).await.0.provider.unwrap();
    assert!(matches!(hyperpod.send(&report()).await, Err(ActionError::Refused(_))));
    assert!(matches!(hyperpod.send(&report()).await, Err(ActionError::Busy(_))));
    assert!(matches!(hyperpod.send(&report()).await, Err(ActionError::Unavailable(_))));
    assert_eq!(hyperpod.send(&report()).await, Ok(Progress::Pending(OLD.into())));
    assert_says(
        hyperpod.command(&report()).unwrap(),
        &format!("--cluster-name c --node-ids {OLD}"),
    );
}

#[tokio::test]
async fn a_batch_instance_is_gone_once_no_environment_lists_it() {
    let environments = json!({"computeEnvironments": [{"ecsClusterArn": "arn:cluster/c"}]});
    let listed = json!({"containerInstanceArns": ["arn:container-instance/c/1"]});
    let described = json!({"containerInstances": [{"ec2InstanceId": OLD}]});
    for (answers, is_gone) in [
        (vec![environments.clone(), listed, described], false),
        (vec![environments, json!({})], true),
        (vec![json!({})], false),
    ] {
        let batch =
            aws("batch", None, [&answers[..], &answers].concat()).await.0.scheduler.unwrap();
        assert_eq!(batch.inspect(OLD).await.unwrap().is_gone, is_gone);
        assert_eq!(batch.uncordon(OLD).await, Ok(false));
    }
}

#[tokio::test]
async fn a_move_on_batch_always_needs_consent() {
    let batch = aws("batch", None, Vec::new()).await.0.scheduler.unwrap();
    for (plan, spares) in [
        (json!({"main_task": "t", "spares": [NEW]}), vec![NEW]),
        (json!({"main_task": "t"}), vec![]),
    ] {
        let words = batch.describe(&Migration { plan, ..Migration::default() });
        assert_eq!(words.spares, spares);
        assert_says(words.needs_consent.unwrap(), "exits 0 on SIGTERM");
    }
}
