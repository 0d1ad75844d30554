//! Slurm's command-line tools.

use crate::command::{self, Command, Output};
use laggard_cases_core::outside::ActionError;
use std::path::PathBuf;
use std::time::Duration;

/// Variables that change the form of what every tool prints.
const FORMAT_VARIABLES: [&str; 4] =
    ["SLURM_TIME_FORMAT", "SLURM_TOPO_LEN", "SLURM_JSON", "SLURM_YAML"];
/// What `sbatch`, and the job that it submits, need to find Slurm and their user's files.
const JOB_VARIABLES: [&str; 6] =
    ["PATH", "LD_LIBRARY_PATH", "HOME", "USER", "SLURM_CONF", "SLURM_CONF_SERVER"];

pub(super) struct Tools {
    pub bin_dir: PathBuf,
    pub timeout: Duration,
}

impl Tools {
    pub async fn run(&self, program: &str, arguments: &[&str]) -> Result<Output, ActionError> {
        let mut command = Command::new(self.bin_dir.join(program));
        // A tool's own variables filter what it lists.
        let own = format!("{}_", program.to_uppercase());
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with(&own) || FORMAT_VARIABLES.contains(&&*text) {
                command.env_remove(name);
            }
        }
        command::run(command.args(arguments), self.timeout).await
    }

    /// What a command that must succeed prints.
    pub async fn ask(&self, program: &str, arguments: &[&str]) -> Result<String, ActionError> {
        self.run(program, arguments).await?.checked()
    }

    /// A job inherits the environment, and the analyzer's may hold its credentials.
    pub async fn sbatch<'a>(
        &self,
        arguments: impl Iterator<Item = &'a str>,
    ) -> Result<String, ActionError> {
        let kept =
            std::env::vars_os().filter(|(name, _)| JOB_VARIABLES.iter().any(|kept| name == kept));
        let mut command = Command::new(self.bin_dir.join("sbatch"));
        command::run(command.env_clear().envs(kept).args(arguments), self.timeout).await?.checked()
    }

    pub async fn scontrol(&self, arguments: &[&str]) -> Result<(), ActionError> {
        self.ask("scontrol", arguments).await.map(drop)
    }
}

/// The first `KEY=VALUE` in what `scontrol show` prints, unless it is unset.
pub(super) fn field<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    let mut words = record.split_whitespace();
    words.find_map(|word| word.strip_prefix(key)?.strip_prefix('=')).and_then(set)
}

/// A value, unless it is one of the ways in which the tools write that there is none.
pub(super) fn set(value: &str) -> Option<&str> {
    Some(value.trim()).filter(|value| !matches!(*value, "" | "(null)" | "N/A"))
}

pub(super) fn unreadable(program: &str, text: &str) -> ActionError {
    ActionError::Unavailable(format!("{program}'s answer cannot be read: {text:.300}"))
}
