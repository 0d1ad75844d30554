//! The routes and the commands of cases. Their public paths are under `laggard::cases`.
//!
//! They are a crate of their own so that they can be compiled with less optimisation than ingest.

pub mod api;
pub mod cli;
