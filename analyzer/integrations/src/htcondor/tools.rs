//! HTCondor's command-line tools.

use crate::command::{self, Command, Output};
use laggard_cases_core::outside::ActionError;
use serde::de::DeserializeOwned;
use std::path::PathBuf;
use std::time::Duration;

pub struct Tools {
    pub bin_dir: PathBuf,
    pub timeout: Duration,
}

impl Tools {
    fn command(&self, tool: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.bin_dir.join(tool));
        command.args(arguments);
        command
    }

    pub async fn ask(&self, tool: &str, arguments: &[&str]) -> Result<String, ActionError> {
        command::run(&mut self.command(tool, arguments), self.timeout).await?.checked()
    }

    /// The ads that `condor_q` or `condor_status` lists, cut down to `attributes`.
    pub async fn ads<T: DeserializeOwned>(
        &self,
        tool: &str,
        arguments: &[&str],
        attributes: &str,
    ) -> Result<Vec<T>, ActionError> {
        let text =
            self.ask(tool, &[arguments, &["-json", "-attributes", attributes]].concat()).await?;
        // With no match the tools print nothing at all.
        if text.trim().is_empty() {
            return Ok(Vec::new());
        }
        serde_json::from_str(&text).map_err(|error| unreadable(tool, error))
    }

    /// Runs a tool that changes something. It has to ask for authentication: a daemon that does not
    /// insist takes the caller for nobody, and refuses.
    pub async fn order(&self, tool: &str, arguments: &[&str]) -> Result<Output, ActionError> {
        let mut command = self.command(tool, arguments);
        command.env("_CONDOR_SEC_CLIENT_AUTHENTICATION", "REQUIRED");
        command::run(&mut command, self.timeout).await
    }
}

pub fn unreadable(tool: &str, fault: impl std::fmt::Display) -> ActionError {
    ActionError::Unavailable(format!(
        "the answer of {tool} cannot be read: {:.300}",
        fault.to_string()
    ))
}

/// The text of an attribute that `-json` gives as `/Expr(TEXT)/`, or of a plain value.
pub fn expression(value: &serde_json::Value) -> String {
    let text = value.as_str().and_then(|text| text.strip_prefix("/Expr(")?.strip_suffix(")/"));
    text.map_or_else(|| value.to_string(), String::from)
}
