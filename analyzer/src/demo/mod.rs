//! The real analyzer on a simulated cluster, whose time runs fast.

mod cluster;
mod narrator;
mod past;
mod probe;
mod script;

use crate::analyzer::{Analyzer, Surroundings};
use crate::clock;
use crate::server::{OPERATOR_TOKEN_FILE, Server};
use anyhow::{Context, Result};
use cluster::Cluster;
use laggard_cases_core::Location;
use narrator::Narrator;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::task::spawn_blocking;
use tokio::time::MissedTickBehavior;

/// The time between two reports of a simulated agent.
const TICK_S: f64 = 5.0;

/// Plays until SIGTERM or SIGINT, at up to `speed` simulated seconds in a real one.
pub async fn run(listen: SocketAddr, speed: u16, json: bool) -> Result<()> {
    let folder = tempfile::Builder::new().prefix("laggard-demo-").tempdir();
    let folder = folder.context("cannot make a folder for the operator's token")?;
    let mut config = script::config();
    (config.server.listen, config.server.data_dir) = (listen, folder.path().into());

    let start_s = clock::time_of_day_s().floor() - script::CALM_S;
    let cluster = Arc::new(Cluster::new(script::jobs(), start_s));
    let narrator = Narrator { start_s, json };
    let timed = cluster.clone();
    let surroundings = Surroundings {
        clock: Arc::new(move || timed.now_s()),
        store: Location::Memory,
        scheduler: Some(cluster.clone()),
        provider: None,
        on_entry: Arc::new(move |entry| narrator.tell(entry)),
        simulated: true,
    };
    let analyzer = Analyzer::new(config, surroundings);
    let server = Server::bind(&analyzer).await?;
    past::remember(&analyzer, start_s).await?;
    let (url, token_file) = (server.url().to_string(), folder.path().join(OPERATOR_TOKEN_FILE));
    narrator.introduce(&url, &token_file, speed);

    let play = async {
        let mut ticks = tokio::time::interval(Duration::from_secs_f64(TICK_S / f64::from(speed)));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut told = BTreeSet::new();
        loop {
            if cluster.now_s() - start_s >= script::CALM_S {
                ticks.tick().await;
            }
            tick(&analyzer, &cluster, start_s).await?;
            narrator.conclude(&analyzer.cases, (&url, &token_file), &mut told).await?;
        }
    };
    tokio::select! {
        () = server.run() => Ok(()),
        failure = play => failure,
    }
}

async fn tick(analyzer: &Arc<Analyzer>, cluster: &Arc<Cluster>, start_s: f64) -> Result<()> {
    let running = cluster.clone();
    let batches = spawn_blocking(move || running.advance(TICK_S)).await?;
    let now_s = cluster.now_s();
    analyzer.counters.batches_accepted.inc_by(batches.len() as u64);
    analyzer.counters.reports_accepted.inc_by(batches.len() as u64);
    analyzer
        .with_engine(move |engine| batches.iter().try_for_each(|it| engine.ingest(it, now_s)))
        .await??;
    if (now_s - start_s) % analyzer.config.detect.interval_s == 0.0 {
        analyzer.evaluate().await;
        analyzer.record().await?;
    }
    for result in cluster.probe_results() {
        analyzer.cases.take_probe(result).await?;
    }
    analyzer.cases.step().await;
    Ok(())
}
