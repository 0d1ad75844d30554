//! The real program and the real plugin, against stand-ins on loopback.

mod analyzer;
mod gpu;
mod harness;
mod lookups;
mod nccl;
mod nccl_traps;
mod program;
mod push;
