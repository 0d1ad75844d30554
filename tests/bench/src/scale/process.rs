//! A server under measurement, as the kernel accounts for it.

use anyhow::{Context, Result, bail};
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Instant;
use tempfile::TempDir;

/// Killed when dropped.
pub struct Server {
    child: Child,
    log: PathBuf,
    _folder: TempDir,
}

/// The processor time that a process had used at one moment.
pub struct Reading {
    pub at: Instant,
    pub cpu_s: f64,
}

impl Reading {
    pub fn cores_since(&self, before: &Reading) -> f64 {
        (self.cpu_s - before.cpu_s) / (self.at - before.at).as_secs_f64()
    }
}

impl Server {
    /// Runs `command` in `folder`.
    pub fn start(command: &mut Command, folder: TempDir) -> Result<Server> {
        let log = folder.path().join("log");
        command.current_dir(&folder).stdout(Stdio::null()).stderr(File::create(&log)?);
        let child = command.spawn().with_context(|| format!("cannot run {command:?}"))?;
        Ok(Server { child, log, _folder: folder })
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.log)?)
    }

    pub fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            Some(status) => bail!("the server ended ({status}):\n{}", self.log()?),
            None => Ok(()),
        }
    }

    fn file(&self, name: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/proc/{}/{name}", self.child.id()))?)
    }

    /// User and system time, over all threads.
    pub fn read_cpu(&self) -> Result<Reading> {
        let stat = self.file("stat")?;
        let fields = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<_, _>>()?;
        let cpu_s = ticks / rustix::param::clock_ticks_per_second() as f64;
        Ok(Reading { at: Instant::now(), cpu_s })
    }

    /// The most that has been resident since the process began.
    pub fn peak_rss_mib(&self) -> Result<f64> {
        let status = self.file("status")?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        let kib: f64 = line.context("no VmHWM")?.trim_end_matches("kB").trim().parse()?;
        Ok(kib / 1024.0)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // Fails only for a process that has ended already.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
