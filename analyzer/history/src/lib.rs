//! What is remembered of past jobs and hardware, and what that shows. It reads no clock and no store.
//!
//! A *run* is one attempt of one job. Its [`Life`] is made of [`Sighting`]s, one for each evaluation,
//! and its [`Roster`] of [`Survey`]s, one for each window. The store keeps both as JSON, so a new
//! field needs a default.
//!
//! This crate serves Laggard's own programs. What other programs may rely on is the HTTP API.

mod life;
mod loss;
pub mod rerun;
mod roster;
mod sighting;
pub mod slow_gpus;

pub use life::{LAST_VIEW, Life, LossRate, Spell};
pub use loss::{Loss, LossCause, Move, gpus_lost};
pub use roster::{Member, Roster, Survey, Surveyed};
pub use sighting::Sighting;

/// The lower of the two middle values.
fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values = Vec::from_iter(values);
    let middle = values.len().checked_sub(1)? / 2;
    Some(*values.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// To four significant digits, which is all that was measured and takes a third of the room.
fn rounded(value: f64) -> f64 {
    format!("{value:.3e}").parse().unwrap_or(value)
}
