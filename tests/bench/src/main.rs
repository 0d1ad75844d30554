//! `laggard-bench`: the benchmarks behind the manual's figures.

mod accuracy;
mod scale;

use clap::Parser;

/// The simulator makes billions of small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures how accurate Laggard is, and what it costs to run.
#[derive(Parser)]
enum Command {
    Accuracy(accuracy::Args),
    Sensitivity(accuracy::sensitivity::Args),
    Recordings(accuracy::recordings::Args),
    Calibration(accuracy::calibration::Args),
    /// Load a real analyzer with a fleet's reports, and measure what that costs it
    Scale(scale::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Accuracy(args) => accuracy::run(args),
        Command::Sensitivity(args) => accuracy::sensitivity::run(args),
        Command::Recordings(args) => accuracy::recordings::run(args),
        Command::Calibration(args) => accuracy::calibration::run(args),
        Command::Scale(args) => scale::run(args),
    }
}
