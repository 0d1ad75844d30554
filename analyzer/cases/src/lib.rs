//! Cases, the migration test, schedulers and filing.
//!
//! [`Cases`] takes the detector's evaluations, applies the pure rules in `rules/` inside the
//! store's transactions, and then does the steps that the rules stored, through a [`Scheduler`]
//! and a [`Provider`].

mod actor;
pub mod api;
mod bundle;
pub mod case;
pub mod cli;
pub mod command;
mod compute_engine;
pub mod config;
mod error;
mod handle;
mod hardware;
pub mod http;
mod log;
mod observation;
pub mod outside;
mod rules;
mod slurm;
pub mod status;
mod store;
#[cfg(test)]
mod stories;
mod webhook;
mod worker;

pub use config::{Config, ConfigError};
pub use error::Error;
pub use handle::{Cases, Setup};
pub use hardware::Hardware;
pub use log::{LogEntry, LogFilter};
pub use outside::{Provider, Scheduler};
pub use status::Status;
pub use store::Location;
