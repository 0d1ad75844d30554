//! Reads files of every kind as users have them, and replays them.

mod archives;
mod clocks;
mod damage;
mod dumps;
mod folders;
mod jobs;
mod metrics;
mod plugins;
mod profiles;
mod recordings;
mod smi;
mod support;
mod tables;
mod traces;
mod verdicts;
