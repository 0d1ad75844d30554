//! Simulated training jobs and faults, emitted as raw samples.
//!
//! A [`Job`] plays out each step rank by rank, so that waiting spreads as it does in a real job,
//! and reads it through sensors with real ones' flaws. It knows nothing of detection.
//!
//! Each rank has a compute stream, and one stream for each communicator. A call starts when its
//! input is ready and its stream is free, and ends on every member once the last has started and
//! the bytes have moved.

mod agent;
mod draw;
mod exporter;
mod fault;
mod job;
mod look_alike;
mod model;
mod noise;
mod sensors;
mod shape;
mod shapes;
mod spec;
mod step;
mod timeline;
mod transfer;
mod truth;

pub use draw::{Draw, draw};
#[doc(hidden)]
pub use exporter::Scraped;
pub use fault::{Course, Fault, FaultKind};
pub use job::Job;
pub use look_alike::LookAlike;
pub use shape::{Shape, Sharding};
pub use spec::{Sensors, Spec};
pub use truth::true_slowdown;
