//! Whether a job's checkpoints outlive a vacate, from the file-transfer chapter of HTCondor's manual.

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub const ATTRIBUTES: &str = "ShouldTransferFiles,WhenToTransferOutput,TransferOutput,\
                              SuccessCheckpointExitCode,FileSystemDomain";

/// A job's settings of file transfer.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Transfer {
    should_transfer_files: String,
    when_to_transfer_output: String,
    transfer_output: String,
    /// The submit command `checkpoint_exit_code`.
    success_checkpoint_exit_code: Option<IgnoredAny>,
    file_system_domain: String,
}

/// How the files in a job's working directory reach its next run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sandbox {
    /// They are on a shared file system.
    Shared,
    /// The same, but only on machines of its `FileSystemDomain`.
    SharedInDomain,
    /// They are spooled whenever it exits with its `checkpoint_exit_code`.
    Checkpointed,
    /// They are spooled when it is vacated.
    Spooled,
    /// Those in `transfer_output_files` are, and it is held if one is missing.
    SpooledByList,
}

impl Transfer {
    /// `None` if a vacate loses the files. `domains` are those of the machines that it runs on.
    pub fn sandbox<'a>(&self, domains: impl Iterator<Item = &'a str>) -> Option<Sandbox> {
        let transfers = |value: &str| self.should_transfer_files.eq_ignore_ascii_case(value);
        if transfers("NO") {
            Some(Sandbox::Shared)
        } else if transfers("IF_NEEDED") && self.is_shared_by(domains) {
            Some(Sandbox::SharedInDomain)
        } else if self.when_to_transfer_output.eq_ignore_ascii_case("ON_EXIT_OR_EVICT") {
            let is_listed = !self.transfer_output.is_empty();
            Some(if is_listed { Sandbox::SpooledByList } else { Sandbox::Spooled })
        } else {
            self.success_checkpoint_exit_code.map(|_| Sandbox::Checkpointed)
        }
    }

    /// Whether every one of these machines has its file system.
    pub fn is_shared_by<'a>(&self, mut domains: impl Iterator<Item = &'a str>) -> bool {
        domains.all(|domain| domain.eq_ignore_ascii_case(&self.file_system_domain))
    }
}
