//! The memory of past jobs: what is taken from the detector for it, and how it is served.

pub mod api;
mod csv;
pub mod file;
mod recorder;
mod schedule;

pub use recorder::{Recorder, update_of};
pub use schedule::Tracked;
