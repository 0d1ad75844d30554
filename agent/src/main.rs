//! `laggard-agent`: samples one host, exports what it sees and pushes reports to the analyzer.
//!
//! Whatever can block has a thread of its own, and feeds the [`Agent`]. One more thread cuts
//! reports, pushes them and answers scrapes, and touches no device.

mod args;
mod board;
mod check;
mod client;
mod clock;
#[cfg(test)]
mod fixture;
mod google;
mod history;
mod http;
mod job;
mod join;
#[cfg(test)]
mod manual;
mod metrics;
mod push;
mod reason;
mod sampler;
mod timings;

use anyhow::{Context, anyhow, bail, ensure};
use args::{Args, Command};
use clap::Parser;
use laggard_telemetry::report::Host;
use laggard_telemetry::sample::JobRef;
use laggard_telemetry::{Summariser, wire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use tokio::signal::unix::{SignalKind, signal};

/// How long the last report may hold up an exit.
const FLUSH_TIME: Duration = Duration::from_secs(2);

/// What the threads share. No lock is held across a read that can block.
struct Agent {
    args: Args,
    name: String,
    board: board::Board,
    host: Mutex<Host>,
    jobs: job::Jobs,
    summariser: Mutex<Summariser>,
    history: Mutex<history::History>,
}

impl Agent {
    fn new(args: Args) -> Arc<Self> {
        let name = args.host();
        let host = Host {
            name: name.clone(),
            cluster: args.cluster.clone(),
            topology: args.topology.iter().cloned().collect(),
            ..Host::default()
        };
        let job = args.job.as_deref().map(|id| JobRef { id: id.into(), attempt: args.attempt });
        let mut summariser = Summariser::default();
        summariser.set_host_job(job.clone());
        summariser.cut(clock::now_s());
        let board = board::Board::default();
        board.set(&metrics::INFO, &[&args.cluster, env!("CARGO_PKG_VERSION")], 1.0);
        Arc::new(Agent {
            jobs: job::Jobs::new(&args, job, &board),
            args,
            name,
            board,
            host: host.into(),
            summariser: summariser.into(),
            history: Mutex::default(),
        })
    }

    /// Runs `work` on a thread of its own.
    fn spawn(
        self: &Arc<Self>,
        name: &str,
        work: impl FnOnce(&Agent) + Send + 'static,
    ) -> anyhow::Result<()> {
        let agent = self.clone();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || work(&agent));
        thread.map(drop).with_context(|| format!("cannot start the {name} thread"))
    }

    /// Starts all that only reads, and gives a pusher for each analyzer.
    fn start(self: &Arc<Self>) -> anyhow::Result<Vec<push::Pusher>> {
        let args = &self.args;
        let most = wire::MAX_LABELS;
        ensure!(args.topology.len() <= most, "--topology takes at most {most} labels");
        if let (Some(path), None) = (&args.token_file, args.join_token()) {
            client::bearer(path).map_err(|fault| anyhow!(fault.detail))?;
        }
        let pushers = args.analyzer.iter().map(|url| push::Pusher::new(self, url));
        let pushers = pushers.collect::<anyhow::Result<_>>()?;
        if let Some(url) = &args.google_metadata {
            tokio::spawn(google::Metadata::new(self, url)?.run());
        }
        if let Some(url) = &args.kubernetes {
            tokio::spawn(job::kubernetes::Lister::new(self, url)?.run());
        }
        sampler::start(self)?;
        self.spawn("processes", |agent| {
            let mut schedule =
                clock::Schedule::new(agent.args.slow_period_s(), 0.0, clock::now_s());
            loop {
                agent.sweep(clock::now_s());
                schedule.wait();
            }
        })?;
        Ok(pushers)
    }

    fn sweep(&self, now_s: f64) {
        for process in self.jobs.sweep(now_s) {
            lock(&self.summariser).end_process(&process);
        }
    }

    fn cut(&self, now_s: f64) {
        let mut summariser = lock(&self.summariser);
        let (report, dropped) = (summariser.cut(now_s), summariser.dropped());
        drop(summariser);
        self.board.set(&metrics::DROPPED, &["summariser", "invalid_or_over_limit"], dropped as f64);
        let kept = lock(&self.history).push(&report);
        self.board.count_dropped("push", "too_large", usize::from(!kept));
    }
}

/// One source's panic must not stop the others.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

async fn listen(agent: &Agent) -> anyhow::Result<tokio::net::TcpListener> {
    let args = &agent.args;
    let listener = tokio::net::TcpListener::bind(args.listen)
        .await
        .with_context(|| format!("cannot listen on {}; give another --listen", args.listen))?;
    let address = listener.local_addr()?;
    lock(&agent.host).metrics_address = match &args.metrics_address {
        Some(given) => given.clone(),
        None if address.ip().is_unspecified() => format!("{}:{}", agent.name, address.port()),
        None => address.to_string(),
    };
    Ok(listener)
}

async fn run(agent: Arc<Agent>) -> anyhow::Result<()> {
    let args = &agent.args;
    // Reporting a failed write to a closed log would panic.
    let log = tracing_subscriber::fmt().with_writer(std::io::stderr).log_internal_errors(false);
    log.json().flatten_event(true).init();
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = if args.no_metrics { None } else { Some(listen(&agent).await?) };
    let pushers = agent.start()?;
    if let Some(joiner) = join::Joiner::new(&agent)? {
        tokio::spawn(joiner.run());
    }
    let _socket = timings::start(&agent)?;
    if let Some(listener) = listener {
        let address = listener.local_addr()?;
        tokio::spawn(http::serve(listener, agent.clone()));
        tracing::info!(host = agent.name, %address, "listening");
    }
    if pushers.is_empty() {
        tracing::warn!("no --analyzer was given, so nothing is pushed");
    }

    let (cuts, watcher) = tokio::sync::watch::channel(());
    let pushing: tokio::task::JoinSet<()> =
        pushers.into_iter().map(|pusher| pusher.run(watcher.clone())).collect();
    // A fleet that starts together must not push together.
    let interval = Duration::from_secs_f64(args.report_interval);
    let first = tokio::time::Instant::now() + interval.mul_f64(rand::random_range(0.2..1.2));
    let mut ticks = tokio::time::interval_at(first, interval);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Skip);
    let patience_s = args.exit_without_gpus.map_or(f64::INFINITY, f64::from);
    let mut out_of_reach =
        std::pin::pin!(sampler::late_driver::is_out_of_reach(&agent, patience_s));
    let mut running = true;
    while running {
        running = tokio::select! {
            _ = ticks.tick() => true,
            _ = terminate.recv() => false,
            _ = interrupt.recv() => false,
            () = &mut out_of_reach, if patience_s.is_finite() => {
                bail!("the driver is loaded and no GPU is in reach, so --exit-without-gpus applies")
            }
        };
        agent.cut(clock::now_s());
        cuts.send_replace(());
    }
    drop(cuts);
    let flushed = tokio::time::timeout(FLUSH_TIME, pushing.join_all()).await.is_ok();
    tracing::info!(flushed, "stopping");
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let agent = Agent::new(Args::parse());
    let outcome = match agent.args.command {
        Some(Command::Check) => check::run(agent).await,
        None => run(agent).await,
    };
    if let Err(error) = &outcome {
        eprintln!("laggard-agent: {error:#}");
    }
    // SAFETY: `_exit` has no precondition, and all output has been written. It skips the driver's
    // exit handlers, which could wait for a call that hangs.
    unsafe { libc::_exit(i32::from(outcome.is_err())) }
}
