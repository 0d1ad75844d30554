//! The history's rules, on made-up sightings.

mod life;
mod reruns;
mod roster;
mod slow_gpus;
