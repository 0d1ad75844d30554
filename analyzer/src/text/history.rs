//! The history and the report, as lines for a terminal. Whoever prints them makes them plain.

use super::{count, key_name, list};
use crate::cases::cli::columns;
use laggard_cases_core::history::{Found, HostRecord, LossReport, PastRun, Run};
use laggard_cases_core::timestamp;
use laggard_history::LossCause;

/// The most rows of each of the report's lists. JSON and CSV have all.
const MAX_ROWS: usize = 10;

/// Nothing if there are no rows.
fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Vec<String> {
    let rows = Vec::from_iter([header.map(String::from)].into_iter().chain(rows).map(Vec::from));
    if rows.len() > 1 { [vec![String::new()], columns(&rows)].concat() } else { Vec::new() }
}

/// Nothing if there are no lines.
fn section(title: &str, lines: impl Iterator<Item = String>) -> Vec<String> {
    let lines = Vec::from_iter(lines.map(|line| format!("  {line}")));
    if lines.is_empty() { lines } else { [vec![String::new(), title.into()], lines].concat() }
}

fn hours(gpu_hours: f64) -> String {
    format!("{gpu_hours:.1}")
}

fn length(start_s: f64, end_s: f64) -> String {
    match end_s - start_s {
        seconds @ ..120.0 => format!("{seconds:.0} s"),
        seconds @ ..7200.0 => format!("{:.0} min", seconds / 60.0),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}

fn cause_name(cause: LossCause) -> &'static str {
    match cause {
        LossCause::Straggler => "stragglers",
        LossCause::Widespread => "many slow hosts",
        LossCause::Network => "the network",
        LossCause::Hung => "hangs",
        LossCause::Workload => "the jobs' own shape",
    }
}

pub fn report(report: LossReport) -> Vec<String> {
    let LossReport { gpu_hours, total_lost_gpu_hours: lost, .. } = report;
    let time = format!("From {} to {}", timestamp(report.since_s), timestamp(report.until_s));
    if gpu_hours == 0.0 {
        return vec![format!("{time}, no job ran.")];
    }
    let headline = vec![
        format!(
            "{time}, jobs lost {} of {} GPU-hours ({:.1}%).",
            hours(lost),
            hours(gpu_hours),
            100.0 * lost / gpu_hours
        ),
        format!(
            "Won back by {}: {} GPU-hours.",
            count(report.moves as usize, "move"),
            hours(report.won_back_gpu_hours)
        ),
    ];
    let causes =
        report.lost_gpu_hours.iter().map(|(&cause, &lost)| [cause_name(cause).into(), hours(lost)]);
    let jobs = report.jobs.iter().take(MAX_ROWS).map(|job| {
        let most = job.lost_gpu_hours.iter().max_by(|a, b| a.1.total_cmp(b.1));
        [
            key_name(&job.key),
            hours(job.total_lost_gpu_hours),
            most.map_or("", |it| cause_name(*it.0)).into(),
        ]
    });
    let hosts = report.hosts.iter().take(MAX_ROWS);
    let hosts = hosts.map(|it| {
        [it.host.clone(), it.cluster.clone(), it.jobs.to_string(), hours(it.lost_gpu_hours)]
    });
    let slow_gpus =
        report.slow_gpus.iter().take(MAX_ROWS).map(|it| format!("{}: {}", it.host, it.text));
    let slower = |run: &Run| Some(format!("{}: {}", key_name(&run.key), run.rerun.as_ref()?.text));
    [
        headline,
        table(["LOST TO", "GPU-HOURS"], causes),
        table(["JOB", "GPU-HOURS", "MOSTLY TO"], jobs),
        table(["HOST", "CLUSTER", "JOBS SLOWED", "GPU-HOURS"], hosts),
        section("A little slow in job after job:", slow_gpus),
        section(
            "Slower than earlier runs:",
            report.slower_runs.iter().take(MAX_ROWS).filter_map(slower),
        ),
    ]
    .concat()
}

pub fn found(found: Found) -> Vec<String> {
    let row = |run: &Run| {
        let (name, start, ran) =
            (key_name(&run.key), timestamp(run.start_s), length(run.start_s, run.end_s));
        [
            run.run.to_string(),
            name,
            start,
            ran,
            run.host_count.to_string(),
            run.verdict.name().into(),
            hours(run.lost_gpu_hours),
        ]
    };
    let headline = match found.more {
        true => format!("The latest {} jobs. Narrow the time to see others.", found.runs.len()),
        false => format!("{} ran in that time.", count(found.runs.len(), "job")),
    };
    [
        vec![headline],
        table(
            ["RUN", "JOB", "START", "FOR", "HOSTS", "VERDICT", "GPU-HOURS LOST"],
            found.runs.iter().map(row),
        ),
        section(
            "Hosts:",
            found
                .hosts
                .iter()
                .map(|it| format!("{} {}", it.host, it.instance_id).trim_end().into()),
        ),
        section(
            "Cases:",
            found.cases.iter().map(|it| format!("{}, {}: {}", it.id, it.host, it.state.name())),
        ),
    ]
    .concat()
}

pub fn run(PastRun { run, hosts, .. }: PastRun) -> Vec<String> {
    let mut lines = vec![
        format!("Job {}: {}. {}", key_name(&run.key), run.verdict.name(), run.summary),
        format!(
            "It ran for {} from {}, on {}.",
            length(run.start_s, run.end_s),
            timestamp(run.start_s),
            list(&hosts)
        ),
        format!("It lost {} GPU-hours.", hours(run.lost_gpu_hours)),
    ];
    lines.extend(run.rerun.map(|rerun| rerun.text));
    lines.extend(run.moved_by_case.map(|case| format!("Laggard moved it, for case {case}.")));
    let spells = run.spells.iter();
    let spells = spells.map(|it| {
        [
            timestamp(it.start_s),
            length(it.start_s, it.end_s),
            it.verdict.name().into(),
            it.summary.clone(),
        ]
    });
    [lines, table(["FROM", "FOR", "VERDICT", "WHAT LAGGARD SAW"], spells)].concat()
}

pub fn host(host: HostRecord) -> Vec<String> {
    let mut lines = vec![format!(
        "Host {}. As a suspect it has cost {} GPU-hours.",
        host.host,
        hours(host.lost_gpu_hours)
    )];
    let former =
        Vec::from_iter(host.names.iter().map(|it| &it.host).filter(|&name| *name != host.host));
    lines
        .extend((!former.is_empty()).then(|| format!("It has also been called {}.", list(former))));
    lines.extend(host.slow_gpus.into_iter().map(|gpu| gpu.text));
    let jobs = host.jobs.iter().map(|job| {
        let slower = job.slower.map_or("-".into(), |share| format!("{:+.1}%", share * 100.0));
        let notes = job
            .suspected
            .then_some("Suspected.")
            .into_iter()
            .chain(job.findings.iter().map(String::as_str));
        [key_name(&job.key), timestamp(job.start_s), slower, Vec::from_iter(notes).join(" ")]
    });
    let probes = host.probes.iter().map(|it| &it.result);
    [
        lines,
        section(
            "Cases:",
            host.cases.iter().map(|it| format!("{}, {}: {}", it.id, it.state.name(), it.summary)),
        ),
        section(
            "Probes:",
            probes.map(|it| {
                format!("{} {} {}", timestamp(it.time_s), it.result.name(), it.findings.join(" "))
            }),
        ),
        table(["JOB", "START", "SLOWEST GPU", "NOTED"], jobs),
    ]
    .concat()
}
