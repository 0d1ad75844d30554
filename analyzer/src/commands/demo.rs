//! `laggard demo`.

use crate::config::DEFAULT_ADDRESS;
use anyhow::Result;
use std::net::SocketAddr;

#[derive(clap::Args)]
pub struct Args {
    /// Where to serve the page and the API
    #[arg(long, value_name = "ADDR", value_parser = super::serve::address)]
    #[arg(default_value_t = DEFAULT_ADDRESS)]
    listen: SocketAddr,
    /// The most simulated seconds in a real one
    #[arg(long, value_name = "N", default_value_t = 20)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=10_000))]
    speed: u16,
}

pub async fn run(args: Args, json: bool) -> Result<()> {
    crate::logging::start(tracing::Level::ERROR);
    crate::demo::run(args.listen, args.speed, json).await
}
