//! The command line.

mod serve;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Finds the machine that slows a distributed training job.
#[derive(Parser)]
#[command(name = "laggard", version)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run the analyzer: take agents' reports, judge jobs, serve the page and the API
    Serve(serve::Args),
}

impl Cli {
    pub fn run(self) -> Result<()> {
        match self.command {
            Command::Serve(args) => block_on(serve::run(args)),
        }
    }
}

/// One thread serves all connections, which costs less than handing them between several.
fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    outcome
}
