//! Reads what a job does as a host's counters would show it.

mod gpu;
mod host;

pub use gpu::GpuSensor;
pub use host::{HostSensor, LINK_BYTES_PER_S, ports};

/// A host's faults that are active, with their sizes.
pub type Active<'a> = [(&'a crate::Fault, f64)];
