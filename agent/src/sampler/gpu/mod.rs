//! The host's GPUs, through their vendor's library.
//!
//! One thread reads all the GPUs in turn. A call that hangs cannot be cancelled, so that thread is
//! left holding its GPU and another takes over the rest: there is at most one for each GPU.

mod device;
pub mod late_driver;
mod nvml;
mod slow;
mod vendor;

use crate::board::{Panel, Reading};
use crate::clock::{self, Schedule};
use crate::reason::{Fault, Reason};
use crate::{Agent, lock, metrics};
use device::Gpu;
use laggard_telemetry::wire::MAX_GPUS;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use vendor::Library;

/// GPM needs over 100 ms between samples, which these always leave.
const PERIOD_S: f64 = 0.12;
const JITTER_S: f64 = 0.009;
const WATCH: Duration = Duration::from_secs(1);
/// Without persistence mode, starting NVML on eight GPUs takes several seconds.
const START_S: f64 = 10.0;

pub fn run(agent: &Agent) {
    follow(agent, "nvml", || nvml::start(&agent.args.nvml_library, &agent.args.driver_root));
}

/// Samples the GPUs of one vendor, whose driver may come, go and come again.
fn follow(
    agent: &Agent,
    source: &'static str,
    start: impl Fn() -> Result<Box<dyn Library>, Fault>,
) {
    let retry_s = agent.args.report_interval * 2.0;
    let panel = agent.board.panel(source, "", retry_s + START_S);
    loop {
        match start().and_then(|library| Ok((library.gpu_count()?, library))) {
            Ok((0, _)) => panel.fail(Fault::new(Reason::NoDevice, "the driver lists no GPU")),
            Ok((count, library)) => panel.fail(supervise(agent, &*library, count, &panel)),
            Err(fault) => panel.fail(fault),
        }
        std::thread::sleep(Duration::from_secs_f64(retry_s));
    }
}

struct Crew<'a> {
    gpus: Vec<Mutex<Gpu<'a>>>,
    /// Which thread is on duty.
    shift: AtomicU64,
    /// Rises with each GPU that is read.
    progress: AtomicU64,
}

impl Crew<'_> {
    fn work(&self, shift: u64) {
        let mut schedule = Schedule::new(PERIOD_S, JITTER_S, clock::now_s());
        loop {
            for gpu in &self.gpus {
                if self.shift.load(Relaxed) != shift {
                    return;
                }
                if let Ok(mut gpu) = gpu.try_lock() {
                    gpu.read();
                }
                self.progress.fetch_add(1, Relaxed);
            }
            schedule.wait();
        }
    }

    /// The first GPU's fault, if every one has a fault.
    fn total_fault(&self) -> Option<Fault> {
        let fault = |gpu: &Mutex<Gpu>| gpu.try_lock().ok()?.fault.clone();
        self.gpus.iter().map(fault).collect::<Option<Vec<_>>>()?.into_iter().next()
    }
}

/// Keeps the GPUs sampled until all have failed, when only a fresh start can help.
fn supervise(agent: &Agent, library: &dyn Library, count: u32, panel: &Panel) -> Fault {
    let gpus = (0..count.min(MAX_GPUS as u32)).map(|index| Gpu::new(agent, library, index).into());
    let crew = &Crew { gpus: gpus.collect(), shift: 0.into(), progress: 0.into() };
    let fault = std::thread::scope(|scope| {
        let mut progress = 0;
        loop {
            panel.show([Reading::new(&metrics::GPUS, "", Ok(count.into()))]);
            if let Some(fault) = crew.total_fault() {
                crew.shift.fetch_add(1, Relaxed);
                return fault;
            }
            if std::mem::replace(&mut progress, crew.progress.load(Relaxed)) == progress {
                let shift = crew.shift.fetch_add(1, Relaxed) + 1;
                let thread = std::thread::Builder::new().name("gpus".into());
                if let Err(error) = thread.spawn_scoped(scope, move || crew.work(shift)) {
                    return Fault::new(Reason::Failed, error);
                }
            }
            std::thread::sleep(WATCH);
        }
    });
    crew.gpus.iter().for_each(|gpu| lock(gpu).release());
    fault
}
