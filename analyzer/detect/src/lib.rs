//! Judges training jobs from their agents' reports.
//!
//! An [`Engine`] takes agents' batches and judges every job on request. Time is always an
//! argument, so live operation, file replay and simulation run the same code.
//!
//! A job goes through these stages, each of which imports only from those to its left:
//!
//! ```text
//! window -> model -> measure -> impact -> decision -> hysteresis -> words
//! ```
//!
//! `pipeline` runs them in order. `config`, `memory`, `result` and `stats` serve all of them.

mod charts;
mod config;
mod cores;
mod decision;
mod engine;
mod evidence;
mod hosts;
mod hysteresis;
mod impact;
mod job;
mod lost_time;
mod measure;
mod memory;
mod model;
mod namesakes;
mod pipeline;
mod profile;
mod replay;
pub mod result;
mod standings;
mod stats;
pub mod view;
mod window;
mod words;

pub use config::{Config, ConfigError};
pub use engine::Engine;
pub use evidence::{Evidence, Memory};
pub use namesakes::shared_name;
pub use replay::Replay;
pub use window::Refusal;
