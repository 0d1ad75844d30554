//! Reads recordings, and replays them through the summariser and the detector.
//!
//! [`load`] reads files of every known kind into a [`Recording`], whose hosts' clocks are aligned.
//! [`Recording::replay`] then does what the agents and the analyzer would have done at the time.

mod archive;
mod error;
#[doc(hidden)]
pub mod exporters;
mod files;
mod load;
mod names;
mod progress;
mod read;
mod recording;
mod replay;
mod supplement;
mod waits;

pub use error::Error;
pub use load::load;
#[doc(hidden)]
pub use load::load_with_metrics;
pub use progress::Progress;
pub use recording::{Event, Recording, Sample};
pub use replay::Outcome;

use laggard_detect::Config;
use std::path::PathBuf;

/// Loads files, and the files in folders, and replays them. `config` must have passed its check.
pub fn replay(paths: &[PathBuf], config: &Config, progress: Progress) -> Result<Outcome, Error> {
    Ok(load(paths, progress)?.replay(config, progress))
}
