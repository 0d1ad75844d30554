//! What GPU, port and processor counters say, with timings or without.

pub mod activity;
mod change;
pub mod cost;
mod doubts;
mod level;
mod links;
mod noise;
mod rate;
pub mod signs;

pub mod waveform;
