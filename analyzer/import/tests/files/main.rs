//! Reads files of every kind as users have them, and replays them.

mod clocks;
mod damage;
mod folders;
mod jobs;
mod plugins;
mod recordings;
mod smi;
mod support;
mod tables;
mod traces;
mod verdicts;
