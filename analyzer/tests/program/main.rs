//! Runs the real `laggard` program, as its users do.

mod access;
mod commands;
mod demo;
mod faults;
mod harness;
mod history;
mod ingest;
mod monitoring;
mod orders;
mod probe;
