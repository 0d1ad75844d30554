//! Windows, peers, statistics and verdicts.
//!
//! An [`Engine`] takes agents' batches and judges every job on request. Time is always an
//! argument, so live operation, file replay and simulation run the same code.

mod charts;
mod config;
mod cores;
mod counters;
mod engine;
mod evidence;
mod hosts;
mod job;
mod judge;
mod memory;
mod pace;
mod replay;
pub mod result;
mod scene;
mod stats;
mod timings;
pub mod view;
mod window;
mod wording;

pub use config::{Config, ConfigError};
pub use engine::{Engine, Refusal};
pub use evidence::{Evidence, Memory};
pub use replay::Replay;
