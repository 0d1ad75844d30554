//! Runs a scheduler's commands, with no shell, a time limit and a limit on their output.

use laggard_cases_core::outside::ActionError;
use std::process::Stdio;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncReadExt};
pub use tokio::process::Command;

/// The most that a command may print on each stream.
pub const MAX_OUTPUT_BYTES: u64 = 16 << 20;

/// What a command that ran to its end printed.
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The command line, for messages.
    pub line: String,
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// The standard output, or [`ActionError::Unavailable`] if the command failed.
    pub fn checked(self) -> Result<String, ActionError> {
        if self.success {
            return Ok(self.stdout);
        }
        let said = if self.stderr.trim().is_empty() { &self.stdout } else { &self.stderr };
        Err(ActionError::Unavailable(format!("`{}` failed: {:.500}", self.line, said.trim())))
    }
}

/// Runs a command. It is killed when it passes a limit, or when the future is dropped.
pub async fn run(command: &mut Command, timeout: Duration) -> Result<Output, ActionError> {
    let words = std::iter::once(command.as_std().get_program()).chain(command.as_std().get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    let line = format!("{:.200}", words.join(" "));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let finished = async {
        let mut child = command.spawn()?;
        let (stdout, stderr) =
            tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
        Ok::<_, std::io::Error>((child.wait().await?.success(), stdout, stderr))
    };
    match tokio::time::timeout(timeout, finished).await {
        Ok(Ok((success, stdout, stderr))) => Ok(Output { line, success, stdout, stderr }),
        Ok(Err(error)) => Err(ActionError::Unavailable(format!("cannot run `{line}`: {error}"))),
        Err(_) => Err(ActionError::Unavailable(format!("`{line}` took over {timeout:?}"))),
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> std::io::Result<String> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        stream.take(MAX_OUTPUT_BYTES + 1).read_to_end(&mut bytes).await?;
    }
    if bytes.len() as u64 > MAX_OUTPUT_BYTES {
        return Err(std::io::Error::other(format!("it printed over {MAX_OUTPUT_BYTES} bytes")));
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Passes a name that can be nothing but one name, in a command or a URL: letters, digits, `.`,
/// `_` and `-`, starting with a letter or digit.
pub fn plain_name(name: &str) -> Result<&str, ActionError> {
    let plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    plain
        .then_some(name)
        .ok_or_else(|| ActionError::Refused(format!("{name:?} is not a plain name")))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, timeout_ms: u64) -> Result<Output, ActionError> {
        run(Command::new("sh").args(["-c", script]), Duration::from_millis(timeout_ms)).await
    }

    #[tokio::test]
    async fn a_failure_carries_what_the_command_said() {
        assert_eq!(shell("echo fine", 20_000).await.unwrap().checked().unwrap(), "fine\n");
        let failed = shell("echo $((6 * 7)) >&2; exit 1", 20_000).await.unwrap().checked();
        assert!(failed.unwrap_err().to_string().ends_with("failed: 42"));
    }

    #[tokio::test]
    async fn a_slow_or_endless_command_is_cut_short() {
        assert!(shell("exec sleep 60", 50).await.unwrap_err().to_string().contains("took over"));
        let endless = shell("exec cat /dev/zero", 60_000).await;
        assert!(endless.unwrap_err().to_string().contains("printed over"));
    }

    #[test]
    fn lists_options_and_paths_are_not_names() {
        assert!(plain_name("a3-node_7.c.internal").is_ok());
        for name in ["", "-w", "a,b", "a[1-9]", "a b", "../a", "a/b", "a=b", "a\n"] {
            assert!(plain_name(name).is_err(), "{name:?}");
        }
    }
}
