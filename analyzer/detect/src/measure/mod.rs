//! Measurements. None of them prices, vetoes or writes English.

pub mod activity;
mod change;
pub mod hang;
pub mod idle;
mod level;
mod noise;
pub mod pace;
mod rate;
pub mod symptoms;
pub mod waveform;
