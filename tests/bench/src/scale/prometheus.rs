//! What a user would run instead: Prometheus, scraping GPU gauges and comparing them by z-score.

use super::fleet::host_name;
use super::http::{get, metric, read_head};
use super::process::Server;
use super::template::{DEVICES, WINDOW_S};
use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::sleep;

const GAUGES: usize = 20;
const RULES: usize = 4;

#[derive(Serialize)]
pub struct Figures {
    pub cores: f64,
    pub rss_mib: f64,
    pub series: f64,
    pub samples_per_s: f64,
    pub missed_evaluations: f64,
}

/// One scrape. Half of the gauges move, and half stand still as clocks and error counts do.
fn exposition(host: usize) -> Result<String> {
    let mut text = String::new();
    for gauge in 0..GAUGES {
        writeln!(text, "# TYPE gpu_gauge_{gauge} gauge")?;
        for gpu in 0..DEVICES {
            let value = if gauge < GAUGES / 2 { rand::random_range(500..600) } else { 0 };
            writeln!(
                text,
                "gpu_gauge_{gauge}{{gpu=\"{gpu}\",uuid=\"GPU-{host:032x}{gpu}\"}} {value}"
            )?;
        }
    }
    Ok(text)
}

async fn export(listener: TcpListener, host: usize) -> Result<()> {
    loop {
        let (mut stream, _) = listener.accept().await?;
        while read_head(&mut stream).await.is_ok() {
            let text = exposition(host)?;
            let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{text}", text.len());
            if stream.write_all(reply.as_bytes()).await.is_err() {
                break;
            }
        }
    }
}

fn rule(gauge: usize) -> Value {
    let level = format!("avg_over_time(gpu_gauge_{gauge}[10m])");
    let over_job = |function| format!("on (job_id) group_left {function} by (job_id) ({level})");
    let z_score = format!("({level} - {}) / {}", over_job("avg"), over_job("stddev"));
    json!({"alert": format!("Outlier{gauge}"), "expr": format!("abs({z_score}) > 5")})
}

/// Scrapes for ten minutes, then measures for `length`.
pub async fn run(program: &Path, hosts: usize, length: Duration) -> Result<Figures> {
    let (mut exporters, mut targets) = (JoinSet::new(), Vec::new());
    for host in 0..hosts {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let labels = json!({"host": host_name(host), "job_id": "100000"});
        targets.push(json!({"targets": [listener.local_addr()?], "labels": labels}));
        exporters.spawn_local(export(listener, host));
    }
    // JSON is YAML.
    let config = json!({
        "global": {"scrape_interval": "10s", "evaluation_interval": "10s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "gpus", "static_configs": targets}],
    });
    let rules: Vec<Value> = (0..RULES).map(rule).collect();
    let rules = json!({"groups": [{"name": "outliers", "rules": rules}]});
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("config.yml"), config.to_string())?;
    std::fs::write(folder.path().join("rules.yml"), rules.to_string())?;
    let address = TcpListener::bind("127.0.0.1:0").await?.local_addr()?;
    let mut command = Command::new(program);
    command.args(["--config.file=config.yml", "--storage.tsdb.path=data"]);
    let mut server = Server::start(command.arg(format!("--web.listen-address={address}")), folder)?;

    // Scraping begins some seconds after the start.
    for _ in 0..WINDOW_S as u32 + 20 {
        sleep(Duration::from_secs(1)).await;
        server.check_running()?;
    }
    let (before, first) = (get(address, "/metrics").await?, server.read_cpu()?);
    sleep(length).await;
    let (last, after) = (server.read_cpu()?, get(address, "/metrics").await?);
    let rise = |name| anyhow::Ok(metric(&after, name)? - metric(&before, name)?);
    ensure!(
        rise("prometheus_rule_evaluations_total")? > 0.0
            && rise("prometheus_rule_evaluation_failures_total")? == 0.0,
        "Prometheus did not evaluate its rules:\n{}",
        server.log()?
    );
    Ok(Figures {
        cores: last.cores_since(&first),
        rss_mib: server.peak_rss_mib()?,
        series: metric(&after, "prometheus_tsdb_head_series")?,
        samples_per_s: rise("prometheus_tsdb_head_samples_appended_total")? / length.as_secs_f64(),
        missed_evaluations: rise("prometheus_rule_group_iterations_missed_total")?,
    })
}
