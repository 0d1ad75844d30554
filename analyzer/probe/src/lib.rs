//! What a probe runs next, and what its readings show. It reads no clock, file or socket.
//!
//! Each host keeps a [`HostLog`]. [`next_step`] and [`judge`] are functions of all hosts' logs and
//! of nothing else, so any host can take over from the one that leads a run.

mod compare;
mod judge;
mod links;
mod loads;
mod log;
mod pairing;
mod plan;
mod result;
mod words;

pub use judge::judge;
pub use log::{Device, Earlier, HostLog, MAX_EARLIER, Rate, Reading, Setup, Test, Trouble};
pub use plan::{Step, next_step};
pub use result::{HostResult, Measurement, Outcome};
