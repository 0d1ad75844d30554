//! What a job looks like: which hosts, ranks and GPUs are live, and over what time.

pub mod coverage;
mod snapshot;

pub use snapshot::Snapshot;
