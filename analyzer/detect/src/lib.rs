//! Windows, peers, statistics and verdicts.
//!
//! An [`Engine`] takes agents' batches and judges every job on request. Time is always an
//! argument, so live operation, file replay and simulation run the same code.

mod config;
mod engine;
mod replay;
pub mod result;
pub mod view;

pub use config::{Config, ConfigError};
pub use engine::{Engine, Evidence, Memory, Refusal};
pub use replay::Replay;
