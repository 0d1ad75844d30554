//! The agent that a node has for the life of the job.
//!
//! `srun` may start a launcher for each rank. They find one folder by the judge's certificate, and
//! the one that makes it starts the agent.

use super::folder::{self, Folder, SOCKET};
use super::launch::{set_mask, set_of};
use super::link::{Offer, digest_of};
use super::say;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process, set_parent_process_death_signal};
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::{Child, Command};

const PROGRAM: &str = "laggard-agent";
const REPORT_INTERVAL_S: &str = "1";
/// Longer than an agent takes over its last report.
const STOPPING_TIME: Duration = Duration::from_secs(3);
/// An agent's settings that describe the host. Its others are for the host's own agent.
const KEPT_VARIABLES: [&str; 4] =
    ["LAGGARD_HOST", "LAGGARD_PORTS", "LAGGARD_NVML_LIBRARY", "LAGGARD_DRIVER_ROOT"];

pub struct Agent {
    folder: Folder,
    process: Child,
}

impl Agent {
    /// Leads `own`'s socket to the node's agent. `None` if another launcher has started that.
    pub fn start(own: &Folder, offer: &Offer, url: &str, token: &str) -> Result<Option<Agent>> {
        // Nodes may share their temporary folder.
        let host = std::env::var("LAGGARD_HOST")
            .or_else(|_| fs::read_to_string("/proc/sys/kernel/hostname"))?;
        let key = digest_of(&format!("{host} {}", offer.certificate));
        let shared = Folder(folder::temporary().join(format!("laggard-node-{}", &key[..16])));
        let is_first = match DirBuilder::new().mode(0o700).create(&shared.0) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => false,
            made => made.map(|()| true)?,
        };
        let found = fs::symlink_metadata(&shared.0)?;
        ensure!(
            found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0,
            "{} is not this user's alone",
            shared.0.display()
        );
        symlink(shared.file(SOCKET), own.file(SOCKET))?;
        if !is_first {
            return Ok(None);
        }
        let process = spawn(&shared, offer, url, token).inspect_err(|_| shared.remove())?;
        Ok(Some(Agent { folder: shared, process }))
    }

    /// Has it push its last report.
    pub async fn stop(mut self) {
        if let Ok(Some(status)) = self.process.try_wait()
            && !status.success()
        {
            let log = self.folder.read("log").unwrap_or_default();
            let last = crate::text::plain(log.lines().last().unwrap_or_default());
            say(&format!("this node's agent ended early, with {status}: {last}"));
        }
        if let Some(pid) = self.process.id().and_then(|id| Pid::from_raw(id as i32))
            && kill_process(pid, Signal::TERM).is_ok()
        {
            let _ = tokio::time::timeout(STOPPING_TIME, self.process.wait()).await;
        }
        self.folder.remove();
    }
}

fn spawn(folder: &Folder, offer: &Offer, url: &str, token: &str) -> Result<Child> {
    folder.write("token", token)?;
    folder.write("judge.pem", &offer.certificate)?;
    let beside = std::env::current_exe()?.with_file_name(PROGRAM);
    let mut agent = Command::new(if beside.is_file() { beside } else { PROGRAM.into() });
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("LAGGARD_") && !KEPT_VARIABLES.contains(&&*name) {
            agent.env_remove(name);
        }
    }
    agent.args(["--analyzer", url, "--no-metrics", "--report-interval", REPORT_INTERVAL_S]);
    for (flag, name) in
        [("--timings-socket", SOCKET), ("--token-file", "token"), ("--ca-file", "judge.pem")]
    {
        agent.arg(flag).arg(folder.file(name));
    }
    agent.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(folder.file("log"))?);
    // SAFETY: these are plain system calls, which allocate nothing.
    unsafe {
        agent.pre_exec(|| {
            // A scheduler may warn every process of a job, with a signal that the agent must outlive.
            set_mask(libc::SIG_SETMASK, &set_of([libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2]));
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    agent.kill_on_drop(true).spawn().with_context(|| format!("cannot start {PROGRAM}"))
}
