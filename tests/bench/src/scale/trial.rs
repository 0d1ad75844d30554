//! One fleet against one fresh `laggard serve`.

use super::agents::Agents;
use super::fleet::{Fleet, host_name};
use super::http::{get, metric};
use super::process::Server;
use super::readers;
use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;
use std::collections::HashSet;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tokio::time::{Instant, sleep, sleep_until};

/// Half the time between evaluations, so that each one's duration shows by itself.
const SCRAPE_EVERY: Duration = Duration::from_secs(5);
/// Two evaluations: how long stragglers may go unnamed once everything has been resent.
const NAMING: Duration = Duration::from_secs(25);
const LONGEST_RESEND: Duration = Duration::from_secs(1800);

#[derive(Clone, Serialize)]
pub struct Figures {
    pub cores: f64,
    pub rss_mib: f64,
    pub evaluation_p99_s: f64,
    /// The longest before that, in which stragglers are named for the first time.
    pub resend_evaluation_s: f64,
    pub reports_dropped: u64,
    pub stragglers_planted: usize,
    /// The fewest that were named at any look.
    pub stragglers_named: usize,
    pub healthy_hosts_named: usize,
    pub batches_retried: u64,
    /// From the analyzer's start until it named every straggler, from resent reports.
    pub suspects_back_s: Option<f64>,
    /// The processor time that the analyzer spent until the whole window had been resent.
    pub resend_cpu_s: f64,
    pub evaluations_s: Vec<f64>,
    /// With no page open.
    pub longest_push_s: f64,
    pub with_readers: Option<readers::Figures>,
}

impl Figures {
    /// The worse of each figure.
    pub fn worse(self, other: &Figures) -> Figures {
        Figures {
            cores: self.cores.max(other.cores),
            rss_mib: self.rss_mib.max(other.rss_mib),
            evaluation_p99_s: self.evaluation_p99_s.max(other.evaluation_p99_s),
            resend_evaluation_s: self.resend_evaluation_s.max(other.resend_evaluation_s),
            reports_dropped: self.reports_dropped.max(other.reports_dropped),
            stragglers_planted: self.stragglers_planted,
            stragglers_named: self.stragglers_named.min(other.stragglers_named),
            healthy_hosts_named: self.healthy_hosts_named.max(other.healthy_hosts_named),
            batches_retried: self.batches_retried.max(other.batches_retried),
            suspects_back_s: self.suspects_back_s.zip(other.suspects_back_s).map(|(a, b)| a.max(b)),
            resend_cpu_s: self.resend_cpu_s.max(other.resend_cpu_s),
            evaluations_s: [self.evaluations_s, other.evaluations_s.clone()].concat(),
            longest_push_s: self.longest_push_s.max(other.longest_push_s),
            with_readers: (self.with_readers.into_iter().chain(other.with_readers.clone()))
                .max_by(|a, b| a.longest_push_s.total_cmp(&b.longest_push_s)),
        }
    }
}

/// With the store in `folder`, and its `laggard.toml` if it has one.
pub async fn serve_in(laggard: &Path, folder: tempfile::TempDir) -> Result<(Server, SocketAddr)> {
    let mut command = Command::new(laggard);
    command.args(["serve", "--listen", "127.0.0.1:0", "--data-dir", "data"]);
    command.args(folder.path().join("laggard.toml").exists().then_some("--config=laggard.toml"));
    command.env_remove("LAGGARD_CONFIG").env_remove("LAGGARD_LOG_LEVEL");
    let mut server = Server::start(&mut command, folder)?;
    let address = |line: &str| {
        let entry: Value = serde_json::from_str(line).ok()?;
        entry["url"].as_str()?.strip_prefix("http://")?.parse().ok()
    };
    for _ in 0..600 {
        server.check_running()?;
        if let Some(address) = server.log()?.lines().find_map(address) {
            return Ok((server, address));
        }
        sleep(Duration::from_millis(50)).await;
    }
    anyhow::bail!("the analyzer did not say where it listens:\n{}", server.log()?)
}

async fn suspects(address: SocketAddr) -> Result<HashSet<String>> {
    let document: Value = serde_json::from_str(&get(address, "/api/v1/jobs").await?)?;
    let jobs = document["jobs"].as_array().context("the result has no jobs")?;
    let suspects = jobs.iter().filter_map(|job| job["suspects"].as_array()).flatten();
    Ok(suspects.filter_map(|suspect| Some(suspect["host"].as_str()?.into())).collect())
}

/// The lengths of evaluations, from how the analyzer's own count and sum grow between looks.
#[derive(Default)]
struct Evaluations {
    count: f64,
    sum_s: f64,
    each_s: Vec<f64>,
}

impl Evaluations {
    async fn look(&mut self, address: SocketAddr) -> Result<()> {
        let text = get(address, "/metrics").await?;
        let part = |name| metric(&text, &format!("laggard_evaluation_duration_seconds_{name}"));
        let (count, sum_s) = (part("count")?, part("sum")?);
        if count > self.count {
            // Were two to fall between looks, their sum would stand for one: too high, never too low.
            self.each_s.push(sum_s - self.sum_s);
        }
        (self.count, self.sum_s) = (count, sum_s);
        Ok(())
    }
}

/// Fills the window by resending it, then measures for `length` in real time.
pub async fn run(laggard: &Path, fleet: Fleet, length: Duration, pages: u32) -> Result<Figures> {
    let planted: HashSet<String> =
        (0..fleet.hosts).filter(|&host| fleet.is_straggler(host)).map(host_name).collect();
    let (mut server, address) = serve_in(laggard, tempfile::tempdir()?).await?;
    let started = Instant::now();
    let (agents, mut tasks) = Agents::start(fleet, address);

    let (mut suspects_back_s, mut accused, mut resent) = (None, HashSet::new(), None);
    let (mut evaluations, mut looked) = (Evaluations::default(), started);
    let resend_cpu_s = loop {
        sleep(Duration::from_secs(1)).await;
        server.check_running()?;
        tasks.try_join_next().transpose()?.transpose()?;
        anyhow::ensure!(started.elapsed() < LONGEST_RESEND, "the window was not resent in time");
        if looked.elapsed() >= SCRAPE_EVERY {
            looked = Instant::now();
            evaluations.look(address).await?;
        }
        let named = suspects(address).await?;
        accused.extend(named.difference(&planted).cloned());
        if named.is_superset(&planted) {
            suspects_back_s.get_or_insert(started.elapsed().as_secs_f64());
        }
        if agents.have_resent() {
            let full = resent.take().map_or_else(|| server.read_cpu(), Ok)?;
            if suspects_back_s.is_some() || full.at.elapsed() > NAMING {
                break full.cpu_s;
            }
            resent = Some(full);
        }
    };
    eprintln!("  the window is full after {:.0} s", started.elapsed().as_secs_f64());

    let mut stragglers_named = planted.len();
    evaluations.look(address).await?;
    let resend_evaluation_s = evaluations.each_s.drain(..).fold(0.0, f64::max);
    agents.longest_push_s.take();
    let (first, from) = (server.read_cpu()?, Instant::now());
    for look in 1..=length.div_duration_f64(SCRAPE_EVERY).ceil() as u32 {
        sleep_until(from + look * SCRAPE_EVERY).await;
        server.check_running()?;
        evaluations.look(address).await?;
        let named = suspects(address).await?;
        accused.extend(named.difference(&planted).cloned());
        stragglers_named = stragglers_named.min(named.intersection(&planted).count());
    }
    let cores = server.read_cpu()?.cores_since(&first);
    let (rss_mib, longest_push_s) = (server.peak_rss_mib()?, agents.longest_push_s.take());
    let with_readers = match pages {
        0 => None,
        _ => Some(readers::run(address, &agents, pages, length).await?),
    };

    let (acknowledged, undelivered) = (agents.accepted.get(), agents.dropped());
    let counted = metric(&get(address, "/metrics").await?, "laggard_ingest_reports_total")?;
    let mut sorted = evaluations.each_s.clone();
    sorted.sort_by(f64::total_cmp);
    let p99 = sorted.get((sorted.len() * 99).div_ceil(100).saturating_sub(1));
    Ok(Figures {
        cores,
        rss_mib,
        evaluation_p99_s: *p99.context("no evaluation finished while it was measured")?,
        resend_evaluation_s,
        reports_dropped: undelivered + acknowledged.saturating_sub(counted as u64),
        stragglers_planted: planted.len(),
        stragglers_named,
        healthy_hosts_named: accused.len(),
        batches_retried: agents.retried.get(),
        suspects_back_s,
        resend_cpu_s,
        evaluations_s: evaluations.each_s,
        longest_push_s,
        with_readers,
    })
}
