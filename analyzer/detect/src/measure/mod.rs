//! Measurements. None of them prices, vetoes or writes English.

pub mod durations;
mod episodes;
pub mod gpu_time;
pub mod hang;
pub mod idle;
pub mod lateness;
pub mod pace;
mod parts;
pub mod phases;
pub mod places;
pub mod ports;
pub mod ranks;
pub mod symptoms;
pub mod transfers;
pub mod waveform;
pub mod workload;
