//! What Laggard needs from a GPU vendor's library. It knows nothing of jobs or metrics.

use crate::reason::{Fault, Reason};
use laggard_telemetry::sample::Throttling;

/// In base units, or why there is none. A vendor gives only values that can be true.
pub type Value = Result<f64, Reason>;

/// A library that has started, and found its driver.
pub trait Library: Sync {
    fn gpu_count(&self) -> Result<u32, Fault>;

    fn driver_version(&self) -> &str;

    /// Whether it gives PIDs in its caller's namespace, rather than in the host's.
    fn translates_pids(&self) -> bool;

    fn open(&self, index: u32) -> Result<Box<dyn Handle + '_>, Fault>;
}

/// One GPU, for as long as it works. Any call may hang.
pub trait Handle: Send {
    fn uuid(&self) -> &str;

    fn model(&self) -> Option<String>;

    /// Asked about eight times a second.
    fn fast(&mut self) -> Fast;

    /// Asked every few seconds.
    fn slow(&mut self) -> Vec<(Quantity, Value)>;

    /// The codes of the driver's errors since the last call, such as XIDs.
    fn errors(&mut self) -> Result<Vec<u32>, Reason>;

    /// The PIDs of the processes that compute on it, with the bytes that each holds there.
    fn processes(&self) -> Result<Vec<(u32, u64)>, Reason>;
}

pub struct Fast {
    pub power_w: Value,
    pub utilization: Value,
    pub clock_hz: Value,
    pub throttling: Option<Throttling>,
    /// The vendor's own code for why the clock is held down. It is exported, and never judged.
    pub throttle_code: Value,
    /// The activity of the SMs and of the tensor cores, since the last call that gave any.
    /// `None` if that was too short a time ago.
    pub activity: Option<[Value; 2]>,
}

/// A slow reading. Counts and times are cumulative, and a text is the kind of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quantity {
    Temperature,
    PcieGeneration,
    PcieWidth,
    PcieReplays,
    PowerCapTime,
    ThermalTime(&'static str),
    PowerBrakeTime,
    /// Over all links between GPUs, like the next.
    LinkErrors(&'static str),
    LinkBytes(&'static str),
    MemoryErrors(&'static str),
    RemappedRows(&'static str),
}
