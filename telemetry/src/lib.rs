//! What a host measures, how that is summarised, and how summaries travel.
//!
//! Agents, file replay and the simulator all feed [`sample`]s to a [`Summariser`], which cuts them
//! into bounded [`report::Report`]s. Nothing here reads a clock, a file or a socket.

pub mod lines;
#[doc(hidden)]
pub mod pod;
pub mod report;
pub mod sample;
mod summarise;
#[doc(hidden)]
pub mod text;
pub mod wire;

pub use summarise::Summariser;
