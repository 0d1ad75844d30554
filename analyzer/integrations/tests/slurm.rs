//! What the real Slurm of the service tests is too old to show, against commands that answer as
//! Slurm's source has them.

mod common;

use common::{Commands, assert_says, build, plan, scripted};
use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::{ActionError, Migration, NodeState};
use laggard_detect::result::JobKey;
use serde_json::json;
use std::sync::Arc;

const MARKED: &str =
    "State=IDLE+DRAIN\n   Reason=straggler: laggard case 1 [root@2026-01-01T00:00:00]";
const BLOCKS: &str = "BlockName=a BlockIndex=0 Nodes=n[1-3,5] BlockSize=4\n\
                      BlockName=b BlockIndex=1 Nodes=n4 BlockSize=4\n";

/// Job 7 runs on `n[1-3]`, and `n[4-5]` are idle.
struct Cluster {
    commands: Commands,
    slurm: Arc<dyn Scheduler>,
}

impl Cluster {
    fn new() -> Self {
        let commands = Commands::new(&["scontrol", "squeue", "sinfo"]);
        let settings = json!({"slurm": {"bin_dir": commands.0.path()}});
        let slurm = build(settings, json!({})).scheduler.unwrap();
        for phrase in ["show topology", "show reservations", "--states=PENDING", "%N|%n"] {
            commands.answer(phrase, "");
        }
        commands.answer("%A|%x|%f", "7||(null)");
        commands.answer("show partition", "PartitionName=p State=UP SuspendTime=GLOBAL");
        let cluster = Cluster { commands, slurm };
        cluster.job("RUNNING|0", "(null)|n[1-3]||None");
        cluster.idle_nodes("n4|idle|8|100|gpu:8(S:1)|a|none\nn5|idle|8|100|gpu:8|a|none");
        cluster.power_saving("INFINITE", "(null)", "25.05.1");
        cluster
    }

    /// Takes `STATE|RESTARTS` and `RESERVATION|NODES|REQUIRED|REASON`.
    fn job(&self, state: &str, place: &str) {
        let line =
            format!("7|7|N/A|N/A|{state}|1|1|N/A|1000|2026-01-02T00:00:00|1-00:00:00|p|{place}");
        self.commands.answer("ArrayJobID", &line);
    }

    fn idle_nodes(&self, lines: &str) {
        let busy = (1..=3).map(|n| format!("n{n}|allocated|8|100|gpu:8(S:0-1)|a,b|none\n"));
        self.commands.answer("%N|%T", &(String::from_iter(busy) + lines));
    }

    fn power_saving(&self, time: &str, excluded: &str, version: &str) {
        let config = format!(
            "SLURM_VERSION   = {version}\nSuspendExcNodes = {excluded}\nSuspendProgram  = /s\n\
             SuspendTime     = {time}\nSuspendTimeout  = 30 sec\n"
        );
        self.commands.answer("show config", &config);
    }

    fn node(&self, lines: &str) {
        self.commands.answer(
            "show node n2",
            &format!("NodeName=n2 CoresPerSocket=1\n   {lines}\n   State=IDLE\n"),
        );
    }

    async fn plan(&self) -> Result<Migration, ActionError> {
        plan(&*self.slurm, "7").await
    }
}

#[tokio::test]
async fn a_plan_changes_nothing_and_names_a_spare_that_the_job_can_use() {
    let cluster = Cluster::new();
    cluster.commands.answer("%A|%x|%f", "7|n9|a&(b|c)");
    for unfit in [
        "n4|idle|8|100|gpu:4|a,b|none",
        "n4|idle|4|100|gpu:8|a,b|none",
        "n4|idle|8|50|gpu:8|a,b|none",
        "n4|idle|8|100|gpu:8|a|none",
        "n4|idle%|8|100|gpu:8|a,b|none",
        "n4|idle~|8|100|gpu:8|a,b|none",
        "n9|idle|8|100|gpu:8|a,b|none",
    ] {
        cluster.idle_nodes(&format!("{unfit}\nn99|planned|8|100|gpu:8|b,a|an old drain"));
        let words = cluster.slurm.describe(&cluster.plan().await.unwrap());
        assert_eq!((words.spares, words.needs_consent), (vec!["n99".into()], None), "{unfit}");
        assert_says(&words.steps[0], "Reserve n1,n3,n99 for job 7");
    }
    assert_eq!(cluster.commands.others(), [""; 0]);
}

#[tokio::test]
async fn a_job_with_a_deadline_is_not_requeued() {
    let cluster = Cluster::new();
    let line = "7|7|N/A|N/A|RUNNING|0|1|1|2026-01-03T00:00:00|0|NONE|0:01|p|(null)|n[1-3]||None";
    cluster.commands.answer("ArrayJobID", line);
    assert_says(cluster.plan().await.unwrap_err(), "--deadline");
}

#[tokio::test]
async fn a_spare_that_was_taken_since_the_plan_stops_the_move_before_the_requeue() {
    let cluster = Cluster::new();
    let migration = cluster.plan().await.unwrap();
    cluster.idle_nodes("n4|allocated|8|100|gpu:8|a|none");
    assert_says(cluster.slurm.migrate(&migration).await.unwrap_err(), "n4 was taken");
    assert!(!cluster.commands.others().concat().contains("requeue"));
}

#[tokio::test]
async fn under_the_block_topology_the_spare_is_of_the_suspects_block() {
    let cluster = Cluster::new();
    cluster.commands.answer("show partition", "PartitionName=p Topology=racks");
    cluster.commands.answer("show topology racks", BLOCKS);
    assert_eq!(cluster.slurm.describe(&cluster.plan().await.unwrap()).spares, ["n5"]);
    cluster.idle_nodes("n4|idle|8|100|gpu:8|a|none");
    assert_says(cluster.plan().await.unwrap_err(), "no idle node like n2 in the same block");
    cluster.commands.on("show topology", "echo slurm_load_topo error >&2");
    assert!(matches!(cluster.plan().await, Err(ActionError::Unavailable(_))));
}

#[tokio::test]
async fn a_job_that_may_have_several_segments_is_given_no_required_nodes() {
    let cluster = Cluster::new();
    cluster.commands.answer("show topology", BLOCKS);
    let team = "ReservationName=team StartTime=2025-01-01T00:00:00 Nodes=n[1-5] Flags=SPEC_NODES";
    cluster.commands.answer("show reservations", team);
    for (segment_size, is_pinned) in [
        ("echo \"7|N/A\"", true),
        ("echo \"7|1\"", false),
        ("echo Invalid job format specification >&2", false),
    ] {
        cluster.commands.on("SegmentSize", segment_size);
        cluster.job("RUNNING|0", "team|n[1-3]||None");
        let migration = cluster.plan().await.unwrap();
        cluster.job("PENDING|1", "team|||Resources");
        cluster.slurm.migrate(&migration).await.unwrap();
        let changes = cluster.commands.others().concat();
        assert_eq!(changes.contains("ReqNodeList=n1,n3,n5"), is_pinned, "{changes}");
        assert_says(changes, "StartTime=now");
    }
}

#[tokio::test]
async fn nodes_are_kept_powered_for_the_move_and_the_suspect_while_it_is_drained() {
    let cluster = Cluster::new();
    cluster.power_saving("300 sec", "n1", "25.05.1");
    let migration = cluster.plan().await.unwrap();
    // The stand-in never requeues the job.
    assert_says(cluster.slurm.migrate(&migration).await.unwrap_err(), "still RUNNING");
    assert_eq!(cluster.commands.others()[0], "scontrol update SuspendExcNodes+=n[2-4]");

    cluster.job("RUNNING|1", "(null)|n[1,3-4]||None");
    cluster.power_saving("300 sec", "n[1-4]", "25.05.1");
    cluster.node(MARKED);
    assert_eq!(cluster.slurm.unpin(&migration).await, Ok(false));
    assert_eq!(cluster.commands.others(), ["scontrol update SuspendExcNodes-=n[3-4]"]);
    cluster.power_saving("300 sec", "n[1-2]", "25.05.1");
    // As Slurm 24.11 shows a node that has been resumed.
    cluster.node(&MARKED.replace("+DRAIN", ""));
    assert_eq!(cluster.slurm.unpin(&migration).await, Ok(true));
    assert_eq!(cluster.commands.others(), ["scontrol update SuspendExcNodes-=n2"]);
}

#[tokio::test]
async fn power_saving_that_cannot_be_held_off_needs_consent_or_stops_the_move() {
    let cluster = Cluster::new();
    for (excluded, version, why) in
        [("(null)", "22.05.8", "23.02"), ("n[1-5]:2", "25.05.1", "count")]
    {
        cluster.power_saving("300 sec", excluded, version);
        let words = cluster.slurm.describe(&cluster.plan().await.unwrap());
        assert_says(words.needs_consent.unwrap(), why);
    }
    cluster.power_saving("300 sec", "n[1-5]", "22.05.8");
    assert_eq!(cluster.slurm.describe(&cluster.plan().await.unwrap()).needs_consent, None);
    cluster.commands.answer("show partition", "PartitionName=p PowerDownOnIdle=YES");
    let refusal = cluster.plan().await.unwrap_err();
    assert!(
        matches!(refusal, ActionError::Manual { reason, .. } if reason.contains("PowerDownOnIdle"))
    );
}

#[tokio::test]
async fn only_the_hold_of_the_last_releases_own_requeue_is_released() {
    let cluster = Cluster::new();
    let current = cluster.plan().await.unwrap();
    let plan = json!({"required": "", "excluded": "", "keep": "n1,n3", "kept": null});
    let old = Migration { plan, ..current.clone() };
    for (migration, state, reason, is_released) in [
        (&old, "REQUEUE_HOLD|1", "job requeued in held state", true),
        (&old, "REQUEUE_HOLD|2", "job requeued in held state", false),
        (&old, "PENDING|1", "JobHeldUser", false),
        (&current, "REQUEUE_HOLD|1", "job requeued in held state", false),
    ] {
        cluster.job(state, &format!("(null)|||{reason}"));
        cluster.slurm.restore(migration).await.unwrap();
        let changes = cluster.commands.others();
        assert_eq!(changes.contains(&"scontrol release 7".into()), is_released, "{state} {reason}");
    }
}

#[tokio::test]
async fn the_node_lists_of_the_last_release_are_taken_back_by_unpin_or_by_the_next_move() {
    let cluster = Cluster::new();
    let plan = json!({"required": "n1", "excluded": "", "keep": "n[1-2]", "kept": null});
    let job = JobKey { id: "7".into(), attempt: 1, ..JobKey::default() };
    let old = Migration { job, hosts: vec!["n2".into()], plan };
    cluster.commands.answer("%A|%x|%f", "7|n4|(null)");
    cluster.job("RUNNING|1", "(null)|n[1-3]|n[1-2]|None");
    assert_eq!(cluster.slurm.unpin(&old).await, Ok(false));
    let next = Migration { plan: cluster.slurm.plan_again(&old).await.unwrap(), ..old.clone() };

    cluster.job("PENDING|2", "(null)||n[1-2]|Resources");
    let owners = "scontrol update JobId=7 ReqNodeList=n1 ExcNodeList= StartTime=now";
    assert_eq!(cluster.slurm.unpin(&old).await, Ok(true));
    assert_eq!(cluster.commands.others()[1], owners);
    cluster.slurm.migrate(&next).await.unwrap();
    assert_eq!(cluster.commands.others()[1], owners);
}

#[tokio::test]
async fn a_cordoned_node_shows_what_it_still_needs_or_that_it_is_gone() {
    let cluster = Cluster::new();
    cluster.node(MARKED);
    assert_eq!(cluster.slurm.inspect("n2").await, Ok(NodeState::default()));
    for (record, step) in [
        (
            "State=DOWN\n   Reason=Instance terminated [slurm@2026-01-01T00:00:00]",
            "start it and run `scontrol",
        ),
        ("State=IDLE+DRAIN\n   Reason=a fan [root@2026-01-01T00:00:00]", "\"a fan\""),
        (&format!("State=DOWN+DRAIN+NOT_RESPONDING\n   {MARKED}"), "does not answer"),
    ] {
        cluster.node(record);
        assert_says(cluster.slurm.inspect("n2").await.unwrap().remaining_steps.concat(), step);
    }
    cluster.commands.on("show node", "echo Unable to contact slurm controller >&2; false");
    assert!(cluster.slurm.inspect("n2").await.is_err());
    cluster.commands.on("show node", "echo Node n2 not found; false");
    assert!(cluster.slurm.inspect("n2").await.unwrap().is_gone);
    assert_eq!(cluster.slurm.uncordon("n2").await, Ok(false));
    assert_eq!(cluster.commands.others(), [""; 0]);
}

#[tokio::test]
async fn a_node_names_its_machine_unless_its_names_conflict() {
    let cluster = Cluster::new();
    cluster.commands.answer("%N|%n", "n1|shared\nn2|shared\n");
    for (record, expected) in [
        ("NodeAddr=127.0.0.1 NodeHostName=localhost", Ok(None)),
        ("NodeAddr=n2-ib NodeHostName=n2.example.com", Ok(None)),
        ("NodeAddr=n2 NodeHostName=n2\n   Comment=was InstanceId=i-1", Ok(None)),
        ("NodeAddr=10.0.0.2 NodeHostName=vm\n   InstanceId=i-1 InstanceType=t", Ok(Some("i-1"))),
        ("NodeAddr=vm-ib NodeHostName=vm", Ok(Some("vm"))),
        ("NodeAddr=n20 NodeHostName=n2", Ok(Some("n20"))),
        ("NodeAddr=10.0.0.2 NodeHostName=n2", Ok(Some("10.0.0.2"))),
        ("NodeAddr=other NodeHostName=vm", Err("at the address other")),
        ("NodeAddr=10.0.0.2 NodeHostName=shared", Err("both n2 and n1")),
    ] {
        cluster.node(record);
        match (cluster.slurm.instance_name("n2").await, expected) {
            (Err(ActionError::Refused(text)), Err(phrase)) => assert_says(text, phrase),
            (name, expected) => {
                assert_eq!(name, Ok(expected.unwrap().map(String::from)), "{record}")
            }
        }
    }
}

#[tokio::test]
async fn compute_engine_takes_the_vm_that_slurm_names_and_never_its_namesake() {
    assert_eq!(std::env::var_os("GCE_METADATA_HOST"), None, "it would replace the loopback server");
    let cluster = Cluster::new();
    let vm = |name, id| {
        (200, json!({"name": name, "id": id, "networkInterfaces": [{"networkIP": "10.0.0.2"}]}))
    };
    let none = || (404, json!({}));
    for (record, answers, expected) in [
        ("NodeHostName=vm", vec![vm("vm", "1"), none()], Ok("vm")),
        ("InstanceId=1", vec![vm("n2", "1"), vm("n2", "1")], Ok("n2")),
        ("NodeAddr=10.0.0.2", vec![vm("n2", "2")], Ok("n2")),
        ("NodeHostName=vm", vec![vm("vm", "1"), vm("n2", "2")], Err("but n2 is the name of")),
        ("NodeHostName=vm", vec![none(), vm("n2", "2")], Err("0 instances called vm")),
        ("NodeAddr=10.0.0.3", vec![vm("n2", "2")], Err("at 10.0.0.3")),
        ("InstanceId=../n2", vec![], Err("not a plain name")),
    ] {
        cluster.node(record);
        let (url, _) = scripted(answers).await;
        let google = json!({"project": "p", "zones": ["a"], "endpoint": url, "credentials": {"metadata-server": url}});
        let cases =
            json!({"slurm": {"bin_dir": cluster.commands.0.path()}, "compute_engine": google});
        match (build(cases, json!({})).provider.unwrap().look_up("n2").await, expected) {
            (Ok(found), Ok(name)) => {
                assert_eq!(found.resource, format!("projects/p/zones/a/instances/{name}"))
            }
            (found, expected) => assert_says(found.unwrap_err(), expected.unwrap_err()),
        }
    }
}
