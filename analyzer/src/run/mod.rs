//! `laggard run`: judges one PyTorch job, with nothing set up.
//!
//! The process that the user starts only runs the job and passes signals on. All else happens in a
//! watcher process, whose failure cannot touch the job. The watcher of rank 0 judges; each node has
//! one agent, which pushes to it.

mod agent;
mod folder;
mod judge;
mod last_calls;
mod launch;
mod link;
mod watch;

use crate::config::Config;
use crate::report;
use anyhow::Result;
#[cfg(test)]
pub use folder::assert_carries;
pub(crate) use folder::python_files;
use std::ffi::OsString;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The job, such as `torchrun --nproc-per-node 8 train.py`
    #[arg(required = true, trailing_var_arg = true, value_name = "COMMAND")]
    command: Vec<OsString>,
    /// Where to write the report [default: laggard-DATE-TIME.html]
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The TOML configuration, of which [detect] is used
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

/// Marks the watcher, which has the same arguments, and names its folder.
const WATCHER_VARIABLE: &str = "LAGGARD_RUN_WATCHER";

/// A job's owner is watching, and its ranks say whether they are saving or at work.
const INTERVAL_S: f64 = 2.0;
const HANG_AFTER_S: f64 = 30.0;

/// Returns only if the job could not be started, or in the watcher.
pub fn run(args: Args, json: bool) -> Result<()> {
    let mut detect = Config::load(args.config.as_deref())?.detect;
    let usual = laggard_detect::Config::default();
    if detect.interval_s == usual.interval_s {
        detect.interval_s = INTERVAL_S;
    }
    if detect.hang_after_s == usual.hang_after_s {
        detect.hang_after_s = HANG_AFTER_S;
    }
    args.html.as_deref().map_or(Ok(()), report::check_target)?;
    match std::env::var_os(WATCHER_VARIABLE) {
        Some(folder) => watch::run(folder::Folder(folder.into()), detect, args.html, json),
        None => launch::run(&args.command),
    }
}

/// Writes to standard error in one piece, so that the job's lines do not cut it. That may be closed.
pub fn say(text: &str) {
    use std::io::Write;
    let _ = std::io::stderr().write_all(format!("laggard: {text}\n").as_bytes());
}
