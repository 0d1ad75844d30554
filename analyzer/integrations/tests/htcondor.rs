//! HTCondor's plans and absent machines, against commands that answer from a script.

mod common;

use common::{Commands, assert_says, build, plan};
use laggard_cases_core::Scheduler;
use laggard_cases_core::outside::ActionError;
use serde_json::json;
use std::sync::Arc;

/// A job runs on `n2`, and `n3` has room for it.
fn pool(gone_after_s: u32) -> (Commands, Arc<dyn Scheduler>) {
    let commands = Commands::new(&["condor_q", "condor_status", "condor_config_val"]);
    commands.answer("condor_config_val -name", "Not defined");
    commands.answer("JobStatus,", r#"[{"JobStatus": 2, "RemoteHost": "slot1@n2"}]"#);
    commands.answer("RequestCpus", "1 1 0");
    commands.answer(
        "MyAddress",
        r#"[{"MyAddress": "a", "Start": "/Expr(LaggardCase =?= undefined)/"}]"#,
    );
    commands.answer("-af Machine", "n2 site\nn3 site\n");
    let settings = json!({"bin_dir": commands.0.path(), "gone_after_s": gone_after_s});
    (commands, build(json!({}), json!({"htcondor": settings})).scheduler.unwrap())
}

#[tokio::test]
async fn a_job_is_vacated_only_if_its_checkpoints_outlive_that() {
    let (commands, condor) = pool(0);
    commands.answer("-constraint true", "n2 site\nn3 site\nn4 away\n");
    let (yes, evict) = ("YES", "ON_EXIT_OR_EVICT");
    for (transfer, mut ad, expected) in [
        ("NO", json!({}), Ok(None)),
        (yes, json!({"WhenToTransferOutput": evict}), Ok(None)),
        (yes, json!({"SuccessCheckpointExitCode": 85}), Ok(None)),
        (yes, json!({"WhenToTransferOutput": evict, "TransferOutput": "a"}), Ok(Some("holds"))),
        ("IF_NEEDED", json!({"FileSystemDomain": "site"}), Ok(Some("FileSystemDomain"))),
        ("IF_NEEDED", json!({"FileSystemDomain": "away"}), Err("sandbox would be lost")),
        (yes, json!({"WhenToTransferOutput": "ON_EXIT"}), Err("sandbox would be lost")),
    ] {
        ad["ShouldTransferFiles"] = transfer.into();
        commands.answer("ShouldTransferFiles", &json!([ad]).to_string());
        match (plan(&*condor, "s#1.0").await, expected) {
            (Err(ActionError::Manual { reason, .. }), Err(phrase)) => assert_says(reason, phrase),
            (migration, expected) => {
                let (words, consent) = (condor.describe(&migration.unwrap()), expected.unwrap());
                assert_eq!(words.spares, ["n3"]);
                assert_eq!(words.needs_consent.is_some(), consent.is_some(), "{ad}");
                assert_says(words.needs_consent.unwrap_or_default(), consent.unwrap_or_default());
            }
        }
    }
    assert_eq!(commands.others(), [""; 0]);
}

#[tokio::test]
async fn a_machine_that_is_absent_keeps_its_cordon_until_it_counts_as_gone() {
    let (commands, condor) = pool(3600);
    commands.answer("MyAddress", "");
    let state = condor.inspect("n2").await.unwrap();
    assert!(!state.is_gone);
    assert_says(state.remaining_steps.concat(), "Start its startd");
    assert!(matches!(condor.uncordon("n2").await, Err(ActionError::Busy(_))));

    let (commands, condor) = pool(0);
    assert!(!condor.inspect("n2").await.unwrap().is_gone);
    commands.on("MyAddress", "false");
    assert!(condor.inspect("n2").await.is_err(), "a collector that is down proves nothing");
    commands.answer("MyAddress", "");
    assert!(condor.inspect("n2").await.unwrap().is_gone);
    assert_eq!(condor.uncordon("n2").await, Ok(false));
}
