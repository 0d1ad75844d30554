//! What the unit tests share.

use crate::Agent;
use crate::args::Args;
use clap::Parser;
use laggard_telemetry::report::Report;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

/// A folder that stands for sysfs or procfs.
pub struct Tree(tempfile::TempDir);

impl Tree {
    pub fn new() -> Self {
        Tree(tempfile::tempdir().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    pub fn write(&self, file: impl AsRef<Path>, content: impl AsRef<[u8]>) {
        let path = self.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    }

    /// Adds a process, whose variables are separated by spaces.
    pub fn process(&self, pid: u32, uid: u32, cgroup: &str, environment: &str) {
        let stat = format!("{pid} (a) Z (b) S {}{} 0", "0 ".repeat(18), rand::random::<u64>());
        self.write(format!("{pid}/stat"), stat);
        self.write(format!("{pid}/status"), format!("Name:\tx\nUid:\t{uid}\t0\t0\t0\n"));
        self.write(format!("{pid}/cgroup"), cgroup);
        self.write(format!("{pid}/environ"), environment.replace(' ', "\0"));
    }

    pub fn end_process(&self, pid: u32) {
        std::fs::remove_dir_all(self.path().join(pid.to_string())).unwrap();
    }

    /// An agent with this as its procfs, and nothing running.
    pub fn agent(&self, flags: &[&str]) -> Arc<Agent> {
        let fixed = ["agent", "--host", "node-1", "--procfs", self.path().to_str().unwrap()];
        Agent::new(Args::parse_from(fixed.iter().chain(flags)))
    }
}

impl Agent {
    /// Sweeps and cuts, and gives the report.
    pub fn report(&self, now_s: f64) -> Report {
        self.sweep(now_s);
        self.cut(now_s);
        let history = crate::lock(&self.history);
        history.batch(history.held().end - 1).remove(0)
    }

    /// The sum of the series whose lines hold `text`.
    pub fn total(&self, text: &str) -> f64 {
        let exposition = self.board.exposition("h", crate::clock::now_s()).unwrap();
        let lines = exposition.lines().filter(|line| !line.starts_with('#') && line.contains(text));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

thread_local! {
    /// The bytes that this thread has allocated and not freed.
    pub static ALLOCATED: Cell<isize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static COUNTING: Counting = Counting;

// SAFETY: the system's allocator does the work, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        ALLOCATED.set(ALLOCATED.get() - layout.size() as isize);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}
