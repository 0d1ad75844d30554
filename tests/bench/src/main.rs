//! `laggard-bench`: the benchmarks behind the manual's figures.

mod scale;

use clap::Parser;

/// Measures Laggard on simulated fleets.
#[derive(Parser)]
enum Command {
    /// Load a real analyzer with a fleet's reports, and measure what that costs it
    Scale(scale::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Scale(args) => scale::run(args),
    }
}
