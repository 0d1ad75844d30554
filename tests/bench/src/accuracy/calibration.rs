//! Sets the simulator beside real recordings of planted faults.
//!
//! One number is fitted, on the steps before the fault: the share of the step in transfers. What
//! the fault then does to the step, and to who waits, is the simulator's own prediction.

use super::trial::REPORT_S;
use laggard_import::Progress;
use laggard_simulator::{Course, Fault, FaultKind, Job, LookAlike, Shape, Spec};
use laggard_telemetry::report::Report;
use std::ops::Range;
use std::path::PathBuf;

/// In every recording, the job is healthy for the first of these times and faulty in the second.
const HEALTHY_S: Range<f64> = 6.0..16.0;
const FAULTY_S: Range<f64> = 31.0..f64::INFINITY;
const SIMULATED_S: f64 = 300.0;

/// Compares the simulator with real recordings of planted faults.
#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds `dp-slow-gpu` and the other reference recordings.
    folder: PathBuf,
}

/// What was planted in each recording. The first fault's host is the culprit.
fn planted() -> Vec<(&'static str, Spec)> {
    let slow = |host, size| Fault::new(host, FaultKind::PlainSlow, size, 20.0);
    let job = |shape, hosts, faults| Spec {
        shape,
        faults,
        gpus_per_host: 1,
        step_s: 0.38,
        ..Spec::new("1", "node", hosts)
    };
    let some_steps = Fault { course: Course::SomeSteps(0.25), ..slow(6, 0.6) };
    let half_rate = Fault { kind: FaultKind::LinkRate, ..slow(2, 0.01) };
    let pipeline = job(Shape::Pipeline { stages: 3 }, 12, vec![slow(4, 0.6)]);
    vec![
        ("dp-slow-gpu", job(Shape::Data, 8, vec![slow(5, 0.15)])),
        ("dp-intermittent", job(Shape::Data, 8, vec![some_steps])),
        ("dp-slow-link", job(Shape::Data, 8, vec![half_rate])),
        ("grid-slow-gpu", job(Shape::Tensor { width: 2 }, 8, vec![slow(3, 0.2)])),
        ("overlap-slow-gpu", job(Shape::Overlap, 8, vec![slow(6, 0.15)])),
        (
            "pipeline-slow-gpu",
            Spec { look_alikes: vec![LookAlike::HeavyLastStage(1.25, 1.25)], ..pipeline },
        ),
    ]
}

/// The mean step, and the share of it that some hosts spend in calls.
fn measure(
    run: &[(f64, Vec<Report>)],
    during: &Range<f64>,
    hosts: impl Fn(usize) -> bool,
) -> (f64, f64) {
    let (mut steps, mut own_us, mut calls_us) = (0.0, 0, 0);
    for (_, reports) in run.iter().filter(|(time_s, _)| during.contains(time_s)) {
        let chosen = reports.iter().enumerate().filter(|(host, _)| hosts(*host));
        let ranks = chosen.flat_map(|(_, report)| &report.jobs).flat_map(|job| &job.ranks);
        for track in ranks.flat_map(|rank| &rank.tracks).filter(|track| track.seqs_per_step > 0) {
            steps += f64::from(track.spans.iter().sum::<u32>()) / f64::from(track.seqs_per_step);
            own_us += track.own_us.iter().sum::<u64>();
            calls_us += track.collective_us.iter().chain(&track.exchange_us).sum::<u64>();
        }
    }
    let all_us = (own_us + calls_us) as f64;
    (all_us * 1e-6 / steps, calls_us as f64 / all_us)
}

fn simulate(spec: Spec, for_s: f64) -> Vec<(f64, Vec<Report>)> {
    let mut job = Job::new(spec);
    let times = (1..=(for_s / REPORT_S) as u32).map(|tick| f64::from(tick) * REPORT_S);
    times
        .map(|now_s| {
            (now_s, job.advance(now_s).into_iter().flat_map(|batch| batch.reports).collect())
        })
        .collect()
}

/// The job's slowdown, and the shares of the step that the culprit and the others then wait.
fn effects(run: &[(f64, Vec<Report>)], culprit: usize) -> [f64; 3] {
    let (before_s, _) = measure(run, &HEALTHY_S, |_| true);
    let (after_s, others) = measure(run, &FAULTY_S, |host| host != culprit);
    [after_s / before_s - 1.0, measure(run, &FAULTY_S, |host| host == culprit).1, others]
}

pub fn run(args: Args) -> anyhow::Result<()> {
    println!("| Recording | Job slowdown | The culprit waits | The others wait |");
    println!("|---|---|---|---|");
    for (name, mut spec) in planted() {
        let recording = laggard_import::load(&[args.folder.join(name)], Progress::Hidden)?;
        let real = super::recordings::reports(&recording);
        let (_, waiting) = measure(&real, &HEALTHY_S, |_| true);
        let mut between = 0.0..0.85;
        for _ in 0..12 {
            spec.transfer_share = f64::midpoint(between.start, between.end);
            let (_, simulated) =
                measure(&simulate(spec.clone(), HEALTHY_S.end), &HEALTHY_S, |_| true);
            *(if simulated < waiting { &mut between.start } else { &mut between.end }) =
                spec.transfer_share;
        }
        let culprit = spec.faults[0].host;
        let recorded = recording.hosts().iter().position(|host| **host == spec.hosts[culprit]);
        let recorded = recorded
            .ok_or_else(|| anyhow::anyhow!("{name} has no host {}", spec.hosts[culprit]))?;
        let pairs = effects(&real, recorded)
            .into_iter()
            .zip(effects(&simulate(spec, SIMULATED_S), culprit));
        let cell = |(real, simulated): (f64, f64)| {
            format!(" {:.0}% real, {:.0}% simulated |", 100.0 * real, 100.0 * simulated)
        };
        println!("| `{name}` |{}", pairs.map(cell).collect::<String>());
    }
    Ok(())
}
