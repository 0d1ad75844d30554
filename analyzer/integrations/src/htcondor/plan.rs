//! The stored plan of a move, and the same in words.

use super::sandbox::Sandbox;
use laggard_cases_core::outside::MovePlan;
use serde::{Deserialize, Serialize};

/// Only the words need it, so a move goes ahead with the empty plan of Laggard 0.1.0 too.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub spares: Vec<String>,
    pub sandbox: Sandbox,
    pub is_parallel: bool,
    pub pool_has_other_domains: bool,
}

impl Plan {
    pub fn describe(self, job: &str) -> MovePlan {
        let sandbox_loss = match self.sandbox {
            Sandbox::Shared | Sandbox::SharedInDomain => None,
            Sandbox::Checkpointed => Some(
                "It loses the files written since it last exited with its checkpoint_exit_code.",
            ),
            Sandbox::Spooled | Sandbox::SpooledByList => {
                Some("It loses its sandbox if it does not exit within the machine's vacate time.")
            }
        };
        let needs_consent = match self.sandbox {
            Sandbox::Shared => None,
            Sandbox::SharedInDomain => self.pool_has_other_domains.then_some(
                "it may restart outside its FileSystemDomain, where it lacks its checkpoints",
            ),
            Sandbox::SpooledByList => Some(
                "HTCondor holds the job if a file in its transfer_output_files does not exist yet",
            ),
            Sandbox::Checkpointed | Sandbox::Spooled => self.is_parallel.then_some(
                "Laggard cannot tell that each node of a parallel job gets its own sandbox back",
            ),
        };
        let losses = ["Its slots are not kept for it, so another job can take them."];
        MovePlan {
            steps: vec![
                format!("Vacate job {job}, which stops it on all its machines and makes it idle."),
                "HTCondor matches it again, and may change its healthy machines too.".into(),
            ],
            spares: self.spares,
            losses: losses.into_iter().chain(sandbox_loss).map(Into::into).collect(),
            needs_consent: needs_consent.map(Into::into),
        }
    }
}
