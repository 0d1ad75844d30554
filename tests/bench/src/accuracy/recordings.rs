//! Scores every detector on real recordings with known answers.

use super::rivals::{HOLDS, Peaks, RULES, Watch};
use super::trial::REPORT_S;
use anyhow::Context;
use laggard_detect::Config;
use laggard_import::{Progress, Recording};
use laggard_telemetry::Summariser;
use laggard_telemetry::report::Report;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// Scores Laggard and the published rules on real recordings.
#[derive(clap::Args)]
pub struct Args {
    /// Folders with an `expected.json` and a folder for each job.
    #[arg(default_value = "tests/recordings")]
    folders: Vec<PathBuf>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

#[derive(Deserialize)]
struct Expected {
    suspects: Vec<String>,
    #[serde(default)]
    may_suspect: Vec<String>,
}

struct Job {
    hosts: Vec<String>,
    expected: Expected,
    laggard: Vec<String>,
    rivals: Vec<Peaks>,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    /// The jobs in which it named every straggler and no other host.
    jobs_right: usize,
    jobs: usize,
    stragglers_named: usize,
    stragglers: usize,
    false_accusations: usize,
}

/// What the hosts' agents would have reported, with the seconds since the start.
pub fn reports(recording: &Recording) -> Vec<(f64, Vec<Report>)> {
    let mut agents: Vec<_> = recording.hosts().iter().map(|_| Summariser::default()).collect();
    let mut samples = recording.samples().peekable();
    let start_s = samples.peek().map_or(0.0, |event| event.time_s);
    let mut reports = Vec::new();
    while samples.peek().is_some() {
        let elapsed_s = (reports.len() + 1) as f64 * REPORT_S;
        while let Some(event) = samples.next_if(|event| event.time_s <= start_s + elapsed_s) {
            event.sample.feed(&mut agents[event.host]);
        }
        reports.push((
            elapsed_s,
            agents.iter_mut().map(|agent| agent.cut(start_s + elapsed_s)).collect(),
        ));
    }
    reports
}

fn play(folder: &Path, expected: Expected) -> anyhow::Result<Job> {
    let recording = laggard_import::load(&[folder.into()], Progress::Hidden)?;
    let mut watch = Watch::new(recording.hosts().len(), &[], Vec::new());
    for (tick, (now_s, reports)) in reports(&recording).into_iter().enumerate() {
        reports.iter().enumerate().for_each(|(host, report)| watch.take(host, report, now_s));
        if tick % 2 == 1 {
            watch.evaluate(now_s);
        }
    }
    let jobs = recording.replay(&Config::default(), Progress::Hidden).document.jobs;
    Ok(Job {
        hosts: recording.hosts().iter().map(ToString::to_string).collect(),
        expected,
        laggard: jobs
            .into_iter()
            .flat_map(|job| job.suspects)
            .map(|suspect| suspect.host)
            .collect(),
        rivals: watch.finish(),
    })
}

fn tally(jobs: &[Job], accuses: impl Fn(&Job, usize) -> bool) -> Tally {
    let mut tally = Tally { jobs: jobs.len(), ..Tally::default() };
    for job in jobs {
        let Expected { suspects, may_suspect } = &job.expected;
        let accused =
            || (0..job.hosts.len()).filter(|&host| accuses(job, host)).map(|host| &job.hosts[host]);
        let named = accused().filter(|host| suspects.contains(host)).count();
        let wrong = accused().filter(|host| !may_suspect.contains(host)).count() - named;
        tally.jobs_right += usize::from(named == suspects.len() && wrong == 0);
        tally.stragglers_named += named;
        tally.stragglers += suspects.len();
        tally.false_accusations += wrong;
    }
    tally
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let mut jobs = Vec::new();
    for folder in &args.folders {
        let path = folder.join("expected.json");
        let text =
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        for (name, expected) in serde_json::from_slice::<BTreeMap<String, Expected>>(&text)? {
            jobs.push(play(&folder.join(name), expected)?);
        }
    }
    let ours = tally(&jobs, |job, host| job.laggard.contains(&job.hosts[host]));
    let mut tallies = BTreeMap::from([("laggard".to_string(), ours)]);
    for (number, rule) in RULES.iter().enumerate() {
        let at = |variant: usize, threshold: f32| {
            tally(&jobs, |job, host| job.rivals[variant].healthy[host] >= threshold)
        };
        let tuned = (number * HOLDS..(number + 1) * HOLDS).flat_map(|variant| {
            let thresholds = jobs.iter().flat_map(move |job| &job.rivals[variant].healthy);
            thresholds.chain([&f32::INFINITY]).map(move |&threshold| at(variant, threshold))
        });
        let best = tuned.max_by_key(|tally| (tally.jobs_right, tally.stragglers_named));
        tallies.insert(rule.name.into(), at(number * HOLDS, rule.threshold));
        tallies.insert(format!("{}_tuned", rule.name), best.unwrap_or_default());
    }
    if args.json {
        println!("{}", serde_json::to_string_pretty(&tallies)?);
        return Ok(());
    }
    println!(
        "| Detector | Jobs right, of {} | Stragglers named, of {} | Healthy hosts accused |",
        ours.jobs, ours.stragglers
    );
    println!("|---|---|---|---|");
    let mut rows: Vec<_> = tallies.into_iter().collect();
    rows.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.jobs_right));
    for (name, Tally { jobs_right, stragglers_named, false_accusations, .. }) in rows {
        println!("| {name} | {jobs_right} | {stragglers_named} | {false_accusations} |");
    }
    Ok(())
}
