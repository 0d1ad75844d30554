//! Cases, the migration test, schedulers and filing.

pub mod case;
pub mod command;
pub mod config;
#[allow(dead_code)]
mod hardware;
pub mod http;
#[allow(dead_code)]
mod log;
pub mod outside;
pub mod status;

pub use config::{Config, ConfigError};
pub use hardware::Hardware;
pub use log::{LogEntry, LogFilter};
pub use outside::{Provider, Scheduler};
pub use status::Status;
