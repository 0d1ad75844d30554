//! `laggard serve`.

use crate::analyzer::Analyzer;
use crate::config::Config;
use crate::server::Server;
use crate::{clock, logging};
use anyhow::Result;
use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// The TOML configuration; flags win over it
    #[arg(long, value_name = "FILE", env = "LAGGARD_CONFIG")]
    config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:9470]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Where cases, logs and the operator token are kept [default: laggard-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Listen off loopback although agents or readers have no tokens
    #[arg(long)]
    allow_anonymous: bool,
    /// The least level that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "LAGGARD_LOG_LEVEL")]
    log_level: tracing::Level,
}

/// Reads `IP:PORT` or `localhost:PORT`.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    (text.replacen("localhost:", "127.0.0.1:", 1).parse())
        .map_err(|_| "give an address and a port, such as 127.0.0.1:9470 or 0.0.0.0:9470")
}

pub async fn run(args: Args) -> Result<()> {
    logging::start(args.log_level);
    let mut config = Config::load(args.config.as_deref())?;
    config.server.listen = args.listen.unwrap_or(config.server.listen);
    config.server.data_dir = args.data_dir.unwrap_or(config.server.data_dir);
    config.access.allow_anonymous |= args.allow_anonymous;

    let analyzer = Analyzer::new(config, clock::steady());
    let server = Server::bind(&analyzer).await?;
    tracing::info!(url = server.url(), version = env!("CARGO_PKG_VERSION"), "listening");
    tokio::spawn(analyzer.keep_evaluating());
    server.run().await;
    tracing::info!("stopped");
    Ok(())
}
