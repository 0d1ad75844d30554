//! Runs the real `laggard` program, as its users do.

mod access;
mod harness;
mod ingest;
