//! `laggard serve`.

use crate::analyzer::{Analyzer, Surroundings};
use crate::config::Config;
use crate::notify::Chat;
use crate::server::Server;
use crate::{clock, journal, logging, scraped};
use anyhow::Result;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;

const CLOSING_TIME: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Args {
    /// The TOML configuration; flags win over it
    #[arg(long, value_name = "FILE", env = "LAGGARD_CONFIG")]
    config: Option<PathBuf>,
    /// Where to listen [default: 127.0.0.1:9470]
    #[arg(long, value_name = "ADDR", value_parser = address)]
    listen: Option<SocketAddr>,
    /// Where cases, history, logs and the operator token are kept [default: laggard-data]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Listen off loopback although agents or readers have no tokens
    #[arg(long)]
    allow_anonymous: bool,
    /// Read the configuration and the files that it names, and exit
    #[arg(long)]
    check: bool,
    /// The least level that is logged: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info", env = "LAGGARD_LOG_LEVEL")]
    log_level: tracing::Level,
    #[command(flatten)]
    prometheus: scraped::Flags,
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
    args.prometheus.apply(&mut config.prometheus)?;

    let outside = config.schedulers.build()?;
    let surroundings = Surroundings {
        clock: clock::steady(),
        store: config.cases.location(&config.server.data_dir)?,
        scheduler: outside.scheduler.clone(),
        provider: outside.provider,
        on_entry: Arc::new(journal::print),
        simulated: false,
    };
    let chat = Chat::new(&config.notify)?;
    if args.check {
        Server::check(&config)?;
        scraped::check(&config.prometheus)?;
        tracing::info!("the configuration can be used");
        return Ok(());
    }
    let analyzer = Analyzer::new(config, surroundings);
    let server = Server::bind(&analyzer).await?;
    scraped::follow(&analyzer, outside.scheduler)?;
    tokio::select! {
        () = server.run() => {}
        () = analyzer.keep_evaluating() => {}
        () = keep_running(|| analyzer.cases.clone().run()) => {}
        () = keep_running(|| analyzer.clone().keep_recording()) => {}
        () = keep_running(|| tell(chat.clone(), analyzer.clone())), if chat.is_some() => {}
    }
    if !matches!(tokio::time::timeout(CLOSING_TIME, analyzer.store_jobs(0.0)).await, Ok(Ok(()))) {
        tracing::warn!("the last minute of history was not stored");
    }
    if tokio::time::timeout(CLOSING_TIME, analyzer.cases.close()).await.is_err() {
        tracing::warn!("the store did not close in time");
    }
    tracing::info!("stopped");
    Ok(())
}

async fn tell(chat: Option<Arc<Chat>>, analyzer: Arc<Analyzer>) {
    if let Some(chat) = chat {
        chat.keep_telling(analyzer).await;
    }
}

/// A bug in other work must end neither detection nor, for good, that work.
async fn keep_running<F: Future<Output = ()> + Send + 'static>(work: impl Fn() -> F) {
    loop {
        // Unlike a lone task, a set ends with this future.
        let mut task = JoinSet::new();
        task.spawn(work());
        task.join_next().await;
        tokio::time::sleep(Duration::from_secs(10)).await;
    }
}
