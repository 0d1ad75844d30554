//! What a job looks like: which hosts, ranks and GPUs are live, and over what time.

mod bucket_rows;
pub mod coverage;
pub mod peers;
mod quantiles;
mod snapshot;
pub mod steps;

pub use snapshot::{KEPT_SHARE, Snapshot};
