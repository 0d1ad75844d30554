//! HTCondor's command-line tools.

use crate::command::{self, Command, Output};
use laggard_cases_core::outside::ActionError;
use serde::de::DeserializeOwned;
use std::path::PathBuf;
use std::time::Duration;

/// All that a tool says when a daemon will not let it in.
const CUT_OFF: [&str; 2] = ["Can't send end of message", "Can't receive reply from"];
const CUT_OFF_HINT: &str = "(The daemon may have refused the analyzer: check its IDTOKEN and its rights, as in docs/htcondor.md.)";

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
        let mut output = command::run(&mut command, self.timeout).await?;
        let is_said = |words| output.stderr.contains(words) || output.stdout.contains(words);
        if !output.success && CUT_OFF.into_iter().any(is_said) {
            let said = [output.stdout.trim(), output.stderr.trim()].join(" ");
            output.stderr = format!("{:.300} {CUT_OFF_HINT}", said.trim());
        }
        Ok(output)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_tool_that_is_cut_off_points_at_authentication_and_no_other_does() {
        let tools = Tools { bin_dir: "/bin".into(), timeout: Duration::from_secs(20) };
        for (said, is_hinted) in [("Can't receive reply from startd", true), ("No such job", false)]
        {
            let output = tools.order("sh", &["-c", "echo \"$0\" >&2; exit 1", said]).await.unwrap();
            assert!(output.stderr.starts_with(said));
            assert_eq!(output.checked().unwrap_err().to_string().contains("IDTOKEN"), is_hinted);
        }
    }
}
