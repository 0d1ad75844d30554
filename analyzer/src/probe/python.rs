//! The Python process that has PyTorch. `python/laggard_probe/__main__.py` is the other end.

use super::wire::{self, Order};
use anyhow::{Context, Result};
use laggard_probe::Setup;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::io::BufReader;
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

/// The program carries them, since the Python with PyTorch may not be the one that has the wheel.
const FILES: &[(&str, &str)] = crate::run::python_files!(
    "laggard_probe": "__init__.py" "__main__.py" "bench.py" "devices.py" "groups.py" "host.py" "timing.py" "worker.py"
);
/// How long Python has, past a call's own limit, to say which devices passed that.
const GRACE_S: f64 = 1.5;

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    Done(T),
    Failed(String),
    Hung,
}

#[derive(Deserialize)]
pub struct Description {
    pub is_gpu: bool,
    pub model: String,
    pub pytorch: String,
    /// Of each device. Empty where it is not known.
    pub uuids: Vec<String>,
}

#[derive(Deserialize)]
pub struct Opened {
    /// The port on which it listens.
    pub store: Reply<u16>,
    /// The name of each one's network port.
    pub devices: Vec<Reply<Option<String>>>,
}

#[derive(Default, Deserialize)]
pub struct Slices {
    pub rates: Vec<f64>,
    pub wrong: u32,
}

/// It and its workers end when this is dropped, or when this process does.
pub struct Python {
    _child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    /// Holds the files until they have been loaded, so that a probe that is killed leaves none.
    folder: Option<tempfile::TempDir>,
}

/// The Python of the virtual or conda environment that this program is in, or else the `PATH`'s.
fn usual_python() -> PathBuf {
    let own = std::env::current_exe().unwrap_or_default();
    let is_environment =
        |root: &Path| ["pyvenv.cfg", "conda-meta"].iter().any(|it| root.join(it).exists());
    if own.ancestors().nth(2).is_some_and(is_environment) {
        own.with_file_name("python3")
    } else {
        "python3".into()
    }
}

impl Python {
    pub fn start(python: Option<&Path>) -> Result<Python> {
        let folder = tempfile::Builder::new().prefix("laggard-probe-").tempdir()?;
        fs::create_dir(folder.path().join("laggard_probe"))?;
        for (name, text) in FILES {
            fs::write(folder.path().join("laggard_probe").join(name), text)?;
        }
        fs::write(folder.path().join("__main__.py"), "import laggard_probe.__main__\n")?;
        let python = python.map_or_else(usual_python, Into::into);
        let mut command = Command::new(&python);
        // An agent must not take the loads for a job, nor get their timings.
        command
            .env("LAGGARD_IN_PROBE", "1")
            .env_remove("LAGGARD_HOOK")
            .env_remove("NCCL_PROFILER_PLUGIN");
        if std::env::var_os("TORCH_CPP_LOG_LEVEL").is_none() {
            command.env("TORCH_CPP_LOG_LEVEL", "ERROR");
        }
        // SAFETY: it is a plain system call, which allocates nothing.
        unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        command.arg(folder.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
        let mut child =
            command.spawn().with_context(|| format!("cannot run {}", python.display()))?;
        let (input, output) =
            child.stdin.take().zip(child.stdout.take()).context("it has no pipes")?;
        Ok(Python { _child: child, input, output: BufReader::new(output), folder: Some(folder) })
    }

    async fn call<T: DeserializeOwned>(
        &mut self,
        method: &str,
        mut arguments: Value,
        timeout_s: f64,
    ) -> Reply<T> {
        arguments["timeout_s"] = timeout_s.into();
        let exchange = async {
            // One that has ended may have said why.
            let _ = wire::send(&mut self.input, &json!({method: arguments})).await;
            wire::receive(&mut self.output).await
        };
        let limit = Duration::try_from_secs_f64(timeout_s + GRACE_S).unwrap_or_default();
        let reply = tokio::time::timeout(limit, exchange).await;
        self.folder = None;
        match reply {
            Ok(reply) => {
                reply.unwrap_or_else(|error| Reply::Failed(format!("Python failed: {error:#}")))
            }
            Err(_) => Reply::Hung,
        }
    }

    pub async fn describe(&mut self, use_cpu: bool, limit: Duration) -> Reply<Description> {
        self.call("describe", json!({"use_cpu": use_cpu}), limit.as_secs_f64()).await
    }

    pub async fn open(&mut self, setup: &Setup, limit: Duration) -> Reply<Opened> {
        let arguments = json!({"is_gpu": setup.is_gpu, "count": setup.device_count});
        self.call("open", arguments, limit.as_secs_f64()).await
    }

    pub async fn measure(&mut self, order: &Order) -> Reply<Vec<Reply<Slices>>> {
        let arguments = json!({"test": order.test, "seconds": order.seconds, "group": order.group});
        self.call("measure", arguments, order.timeout_s).await
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_program_carries_every_file_of_the_probe() {
        crate::run::assert_carries("laggard_probe", super::FILES);
    }
}
