//! `laggard-bench`: the benchmarks behind the manual's figures.

mod accuracy;
mod history;
mod scale;
mod slow_gpus;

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
    /// Fill a store with months of jobs, and measure its size and how long a real analyzer takes to answer
    History(history::Args),
    /// Measure how often a GPU that is a little slow in many jobs is listed, and a sound one
    SlowGpus(slow_gpus::Args),
}

fn main() -> anyhow::Result<()> {
    match Command::parse() {
        Command::Accuracy(args) => accuracy::run(args),
        Command::Sensitivity(args) => accuracy::sensitivity::run(args),
        Command::Recordings(args) => accuracy::recordings::run(args),
        Command::Calibration(args) => accuracy::calibration::run(args),
        Command::Scale(args) => scale::run(args),
        Command::History(args) => history::run(args),
        Command::SlowGpus(args) => slow_gpus::run(args),
    }
}
