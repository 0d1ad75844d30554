//! Simulated training jobs and faults, emitted as raw samples.
//!
//! A [`Job`] plays out each step rank by rank, so that waiting spreads as it does in a real job,
//! and reads it through sensors with real ones' flaws. It knows nothing of detection.

mod draw;
mod fault;
mod job;
mod noise;
mod sensors;
mod spec;
mod step;
mod timeline;

pub use draw::{Draw, draw};
pub use fault::{Course, Fault, FaultKind};
pub use job::Job;
pub use spec::{LookAlike, Sensors, Shape, Spec};
pub use step::true_slowdown;
