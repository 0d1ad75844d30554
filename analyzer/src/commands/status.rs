//! `laggard status`.

use super::remote::Remote;
use crate::text::{count, job_name, list, plain};
use crate::views::Fleet;
use anyhow::{Context, Result, bail};
use laggard_detect::result::{JobResult, Verdict};
use serde_json::Value;
use std::fmt::{self, Write};

const MAX_ROWS: usize = 30;

pub async fn run(remote: &Remote, json: bool) -> Result<()> {
    let (client, url) = remote.connect()?;
    let reply = client.get(url.join("api/v1/fleet")?).send().await;
    let reply =
        reply.with_context(|| format!("no analyzer answers at {url}; name one with --analyzer"))?;
    let status = reply.status();
    let bytes = reply.bytes().await.with_context(|| format!("the answer of {url} broke off"))?;
    let body: Value = serde_json::from_slice(&bytes)
        .with_context(|| format!("{url} is no analyzer: it answered {status}"))?;
    if !status.is_success() {
        let hint = if status == 401 && !remote.has_token() { "; pass --token-file" } else { "" };
        bail!("{}{hint}", plain(body["error"].as_str().unwrap_or(status.as_str())));
    }
    if json {
        return super::print_json(&body);
    }
    let mut out = String::new();
    describe(&mut out, &serde_json::from_slice(&bytes)?)?;
    super::print(&out)
}

fn describe(out: &mut String, fleet: &Fleet) -> fmt::Result {
    let automation = &fleet.automation;
    if fleet.simulated {
        writeln!(out, "This fleet is simulated.")?;
    }
    writeln!(
        out,
        "Detection {}. {} on {}, losing {:.1} GPU-hours an hour. Mode: {}.",
        if fleet.detecting { "is running" } else { "HAS STOPPED" },
        count(fleet.job_count, "job"),
        count(fleet.host_count, "host"),
        fleet.gpus_lost,
        automation.mode.name()
    )?;
    if let Some(error) = &fleet.prometheus_error {
        writeln!(out, "Hosts without an agent may not be seen: {}", plain(error))?;
    }
    if let Some(error) = &automation.store_error {
        writeln!(out, "The store cannot be used, so nothing is acted on: {}", plain(error))?;
    }
    for stop in &automation.pauses {
        writeln!(out, "Automation was paused by {}. {}", plain(&stop.by), plain(&stop.reason))?;
    }
    for (cluster, stop) in &automation.breakers {
        writeln!(
            out,
            "The breaker has stopped automation in {}: {}",
            plain(cluster),
            plain(&stop.reason)
        )?;
    }
    if !fleet.jobs.is_empty() {
        jobs(out, fleet)?;
    }
    if !fleet.hosts_without_data.is_empty() {
        writeln!(
            out,
            "\nNo data from {}.",
            list(fleet.hosts_without_data.iter().map(|it| &it.host))
        )?;
    }
    let open = automation.cases.iter().filter(|&(state, &number)| state.is_open() && number > 0);
    match list(open.map(|(state, number)| format!("{number} {}", state.name()))) {
        open if open.is_empty() => Ok(()),
        open => writeln!(out, "\nOpen cases: {open}. See `laggard cases list`."),
    }
}

fn jobs(out: &mut String, fleet: &Fleet) -> fmt::Result {
    let shown = &fleet.jobs[..fleet.jobs.len().min(MAX_ROWS)];
    let width = shown.iter().map(|job| job_name(&job.result).chars().count()).fold(3, usize::max);
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    writeln!(out, "\n{:width$}  VERDICT     SLOWDOWN       STEP  HOSTS  GPU-H/H  SUSPECTS", "JOB")?;
    for (job, lost) in shown.iter().map(|job| (&job.result, job.gpus_lost)) {
        let row = format!(
            "{:width$}  {:10}  {:>8}  {:>9}  {:>5}  {lost:>7.1}  {}",
            job_name(job),
            job.verdict.name(),
            or_dash(job.slowdown.map(|share| format!("{:.0}%", share * 100.0))),
            or_dash(job.step_time_s.map(|step_s| format!("{step_s:.3} s"))),
            job.host_count,
            list(job.suspects.iter().map(|suspect| &suspect.host))
        );
        writeln!(out, "{}", row.trim_end())?;
    }
    if fleet.job_count > shown.len() {
        writeln!(out, "and {} more that lose less.", fleet.job_count - shown.len())?;
    }
    advice(out, shown.iter().map(|job| &job.result))?;
    for (job, rerun) in fleet.jobs.iter().filter_map(|job| Some((&job.result, job.rerun.as_ref()?)))
    {
        writeln!(out, "\n{}: {}", job_name(job), plain(&rerun.text))?;
    }
    Ok(())
}

/// What is the matter with each job that is not healthy. Jobs that are told the same share it.
fn advice<'a>(out: &mut String, jobs: impl Iterator<Item = &'a JobResult>) -> fmt::Result {
    let words = |job: &'a JobResult| (&job.summary, &job.next_step);
    let mut left = Vec::from_iter(jobs.filter(|job| job.verdict != Verdict::Healthy));
    while let Some(&first) = left.first() {
        let alike =
            Vec::from_iter(left.extract_if(.., |job| words(job) == words(first)).map(job_name));
        let (summary, next_step) = (plain(&first.summary), plain(&first.next_step));
        writeln!(out, "\n{}: {summary}\n  Next step: {next_step}", alike.join(", "))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jobs_that_are_told_the_same_share_a_paragraph() {
        let job = |(id, summary): (&str, &str)| {
            let mut job = JobResult {
                summary: summary.into(),
                next_step: "Look.".into(),
                ..Default::default()
            };
            (job.key.id, job.key.cluster) = (id.into(), "default".into());
            job
        };
        let mut out = String::new();
        advice(&mut out, [("1", "Unseen."), ("2", "Slow."), ("3", "Unseen.")].map(job).iter())
            .unwrap();
        assert_eq!(out, "\n1, 3: Unseen.\n  Next step: Look.\n\n2: Slow.\n  Next step: Look.\n");
    }
}
