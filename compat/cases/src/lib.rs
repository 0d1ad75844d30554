//! The released paths under `laggard_cases`. New code uses the crates that they lead to.

pub mod config;

pub use config::{Config, ConfigError};
pub use laggard::cases::{api, cli};
pub use laggard_cases_core::{
    Cases, Error, Hardware, Location, LogEntry, LogFilter, Provider, Scheduler, Status, case,
    outside, status,
};
pub use laggard_integrations::{command, http};

/// All that [`Cases`] is made from.
pub type Setup = laggard_cases_core::Setup<Config>;
