//! The rules of cases, and their store.
//!
//! [`Cases`] takes the detector's evaluations, applies the pure rules in `rules/` inside the
//! store's transactions, and then does the steps that the rules stored, through a [`Scheduler`]
//! and a [`Provider`]. Each case is a state machine, in `machine/`; [`case::Case`] is the view of it.

mod actor;
pub mod bundle;
pub mod case;
pub mod config;
mod error;
mod handle;
mod hardware;
#[doc(hidden)]
pub mod history;
mod log;
mod machine;
#[doc(hidden)]
pub mod notices;
mod observation;
mod orders;
pub mod outside;
pub mod preview;
pub mod probe;
mod record;
mod rules;
pub mod status;
mod store;
#[cfg(test)]
mod stories;
mod worker;

pub use config::{Config, ConfigError};
pub use error::Error;
pub use handle::{Cases, Setup};
pub use hardware::Hardware;
pub use log::{LogEntry, LogFilter, timestamp};
pub use outside::{Provider, Scheduler};
pub use status::Status;
pub use store::{Location, copy as copy_store};

/// The code of an `async fn` is compiled in each crate that awaits it. Behind this it is compiled
/// once, here, where a release build optimises less.
type Boxed<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;
