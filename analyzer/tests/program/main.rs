//! Runs the real `laggard` program, as its users do.

mod access;
mod commands;
mod harness;
mod ingest;
