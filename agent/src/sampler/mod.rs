//! The counters of the host's hardware. A read can block, so each sampler has a thread.

mod cpu;
mod gpu;
mod port;

use crate::Agent;
pub use gpu::late_driver;
use std::sync::Arc;

/// A fast sampler that has been silent for this long is hung, and its values are withdrawn.
const HUNG_AFTER_S: f64 = 3.0;

pub fn start(agent: &Arc<Agent>) -> anyhow::Result<()> {
    agent.spawn("nvml", gpu::run)?;
    agent.spawn("ports", port::run)?;
    agent.spawn("cpu", cpu::run)
}
