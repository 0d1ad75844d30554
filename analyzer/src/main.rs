//! `laggard`: the analyzer, and the commands that talk to it.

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

/// Reports are many small allocations, and glibc's allocator doubles what ingest costs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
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
