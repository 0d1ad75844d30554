//! Runs the job as if nothing stood between it and whoever started it.
//!
//! The job keeps our streams, terminal and process group. Signals are blocked here and taken one
//! at a time, so the only thread never runs a handler.

use super::folder::Folder;
use super::{WATCHER_VARIABLE, say};
use anyhow::Result;
use libc::{SIGALRM, SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, c_int, sigset_t};
use rustix::process::{Resource, Rlimit, Signal, set_parent_process_death_signal, setrlimit};
use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

/// What users and schedulers send to a job. Any other signal that ends this process ends the job too.
const PASSED_ON: [c_int; 7] = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM];
/// A process that has been sent a fatal signal is gone within this time, even on a busy machine.
const DYING_TIME: Duration = Duration::from_millis(100);
/// The longest that the summary may hold up the exit.
const SUMMARY_TIME: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(5);

/// Ends the process as the job ended.
pub fn run(command: &[OsString]) -> Result<()> {
    let awaited = set_of(PASSED_ON.into_iter().chain([SIGCHLD]));
    let inherited = set_mask(libc::SIG_BLOCK, &awaited);
    // SAFETY: no handler is installed. If SIGCHLD stayed ignored, the job's status would be lost.
    unsafe { libc::signal(SIGCHLD, libc::SIG_DFL) };

    let mut job = Command::new(&command[0]);
    job.args(&command[1..]);
    let watching = start_watcher()
        .inspect(|(folder, _)| _ = job.envs(folder.environment()))
        .inspect_err(|error| say(&format!("the job runs unwatched: {error:#}")));
    // SAFETY: both are plain system calls, which allocate nothing.
    unsafe {
        job.pre_exec(move || {
            set_mask(libc::SIG_SETMASK, &inherited);
            Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
        })
    };
    let mut witness = Witness::start();
    let status = match job.spawn() {
        Ok(mut job) => loop {
            match next_signal(&awaited) {
                SIGCHLD => {}
                _ if witness.got_it_too() => {}
                // SAFETY: the job has not been waited for, so the PID is still its own.
                signal => _ = unsafe { libc::kill(job.id() as i32, signal) },
            }
            if let Some(status) = job.try_wait()? {
                break status;
            }
        },
        Err(error) => {
            say(&format!("cannot run {}: {error}", command[0].display()));
            // The codes that a shell gives.
            ExitStatus::from_raw(if error.kind() == ErrorKind::NotFound { 127 } else { 126 } << 8)
        }
    };
    drop(witness);
    if let Ok((folder, watcher)) = watching {
        end(watcher, SUMMARY_TIME);
        folder.remove();
    }
    exit_as(status)
}

/// The watcher learns that the job has ended when its input closes. It inherits the blocked signals.
fn start_watcher() -> Result<(Folder, Child)> {
    let folder = Folder::create()?;
    let mut watcher = Command::new(std::env::current_exe()?);
    watcher.args(std::env::args_os().skip(1)).env(WATCHER_VARIABLE, &folder.0);
    // SAFETY: these are plain system calls, which allocate nothing.
    unsafe {
        watcher.pre_exec(|| {
            set_mask(libc::SIG_BLOCK, &set_of(PASSED_ON));
            Ok(rustix::process::setsid().map(drop)?)
        })
    };
    let watcher = watcher.stdin(Stdio::piped()).spawn().inspect_err(|_| folder.remove())?;
    Ok((folder, watcher))
}

/// Closes a child's input, and kills it if it has not exited in time.
fn end(mut child: Child, patience: Duration) {
    drop(child.stdin.take());
    if !exits_within(&mut child, patience) && child.kill().is_ok() {
        let _ = child.wait();
    }
}

fn exits_within(child: &mut Child, patience: Duration) -> bool {
    let until = Instant::now() + patience;
    while matches!(child.try_wait(), Ok(None)) {
        if Instant::now() >= until {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

/// An idle process in our group. A signal that kills it went to the whole group, as Ctrl-C does, so
/// the job has had it. A second one would cut the job's own handler short.
struct Witness(Option<Child>);

impl Witness {
    fn start() -> Witness {
        let mut idle = Command::new("cat");
        idle.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        // SAFETY: these are plain system calls, which allocate nothing.
        unsafe {
            idle.pre_exec(|| {
                PASSED_ON.iter().for_each(|&signal| _ = libc::signal(signal, libc::SIG_DFL));
                set_mask(libc::SIG_SETMASK, &set_of([]));
                Ok(dump_no_core()?)
            })
        };
        Witness(idle.spawn().ok())
    }

    fn got_it_too(&mut self) -> bool {
        let has_died = self.0.as_mut().is_some_and(|idle| exits_within(idle, DYING_TIME));
        if has_died {
            *self = Witness::start();
        }
        has_died
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|idle| end(idle, Duration::ZERO));
    }
}

fn exit_as(status: ExitStatus) -> ! {
    if let Some(signal) = status.signal() {
        // The job has left its own.
        let _ = dump_no_core();
        // SAFETY: the default action needs no handler, and nothing is left to do in this process.
        unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
        set_mask(libc::SIG_UNBLOCK, &set_of([signal]));
    }
    std::process::exit(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1))
}

fn dump_no_core() -> rustix::io::Result<()> {
    setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })
}

pub(super) fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: a set is plain bits, and `sigemptyset` makes it valid before it is added to.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(&mut set, signal));
        set
    }
}

/// Gives the mask as it was.
pub(super) fn set_mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut before = set_of([]);
    // SAFETY: both sets are valid.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

fn next_signal(set: &sigset_t) -> c_int {
    let mut signal = SIGCHLD;
    // SAFETY: both pointers are valid. It fails only for an invalid set.
    unsafe { libc::sigwait(set, &mut signal) };
    signal
}
