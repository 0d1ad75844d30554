//! What GPU, port and processor counters say, with timings or without.

pub mod activity;
mod level;
pub mod signs;
pub mod transfers;
pub mod waveform;
