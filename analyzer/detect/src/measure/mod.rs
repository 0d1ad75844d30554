//! Measurements. None of them prices, vetoes or writes English.

pub mod gpu_time;
pub mod hang;
pub mod idle;

pub mod pace;
pub mod ports;
pub mod symptoms;
pub mod waveform;
