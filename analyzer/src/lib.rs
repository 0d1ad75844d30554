//! The routes and the commands of cases, for programs that embed them.
//!
//! The rest of the `laggard` program is here too, in private. Cargo starts on a library while the
//! crates that it needs are still being optimised, and on a program only after that.

mod analyzer;
mod clock;
mod commands;
mod config;
mod demo;
mod history;
mod journal;
mod logging;
#[cfg(test)]
mod manual;
mod metrics;
mod notify;
mod page;
mod probe;
mod proposal;
mod readers;
mod report;
mod run;
mod scraped;
mod server;
mod snapshot;
mod text;
mod views;

use std::process::ExitCode;

pub mod cases {
    pub use laggard_cases_front::{api, cli};
}

/// The `laggard` program.
#[doc(hidden)]
pub fn main() -> ExitCode {
    laggard_http::install_tls();
    let outcome = commands::Cli::read().run();
    logging::flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("laggard: {error:#}");
            ExitCode::FAILURE
        }
    }
}
