//! The benchmark's figures, as JSON or as tables.

use super::score::{self, Score, laggard_said, share};
use super::trial::{MODES, Trial};
use laggard_detect::result::Cause;
use laggard_simulator::{Course, Fault, FaultKind, Spec};
use serde::Serialize;
use std::collections::BTreeMap;

/// Of the faults in one class that cost the job 5%, how many Laggard named in each mode.
#[derive(Default, Serialize)]
struct Found {
    faults: usize,
    timings: usize,
    counters: usize,
}

/// How the step time from counters compares with that from timings, at the end of each job.
#[derive(Serialize)]
struct StepTimes {
    given: Option<f64>,
    within_5_percent: Option<f64>,
}

#[derive(Serialize)]
pub struct Report {
    pub timings: BTreeMap<String, Score>,
    pub counters: BTreeMap<String, Score>,
    recall_by: BTreeMap<&'static str, BTreeMap<String, Found>>,
    /// The share of rightly named hosts whose `cause` is right, in each mode.
    right_cause: BTreeMap<&'static str, Option<f64>>,
    step_time_from_counters: StepTimes,
}

fn classes(spec: &Spec, fault: &Fault) -> [(&'static str, String); 4] {
    let course = match fault.course {
        _ if spec.faults.len() > 1 => "several hosts",
        Course::Steady if fault.onset_s == 0.0 => "from the start",
        Course::Steady => "sudden",
        Course::Ramp(_) => "ramp",
        Course::OnAndOff(..) | Course::SomeSteps(_) => "comes and goes",
    };
    let size = 4_usize.pow(spec.hosts.len().min(1023).ilog(4));
    [
        ("kind", format!("{:?}", fault.kind)),
        ("course", course.into()),
        ("hosts", format!("{size:3} to {}", 4 * size - usize::from(size < 256))),
        ("sensors", format!("{:?}", spec.sensors)),
    ]
}

fn true_cause(kind: FaultKind) -> Cause {
    use FaultKind::*;
    match kind {
        PlainSlow => Cause::Compute,
        CpuContention | StarvedInput => Cause::Cpu,
        LinkRate | LinkErrors | Congestion | DeadPort => Cause::Network,
        _ => Cause::Gpu,
    }
}

fn right_cause(trials: &[Trial], mode: usize) -> Option<f64> {
    let right = |trial: &Trial, fault: &Fault| {
        Some(trial.outcomes[mode].named.get(&fault.host)?.cause == true_cause(fault.kind))
    };
    let named =
        || trials.iter().flat_map(|t| t.spec.faults.iter().filter_map(|fault| right(t, fault)));
    share(named().filter(|&right| right).count(), named().count())
}

impl Report {
    pub fn new(mixed: &[Trial], fault_free: &[Trial]) -> Report {
        let [timings, counters] = [0, 1].map(|mode| {
            let ours = ("laggard".to_string(), score::laggard(mixed, fault_free, mode));
            score::rivals(mixed, mode).into_iter().chain([ours]).collect()
        });
        let mut recall_by: BTreeMap<_, BTreeMap<_, Found>> = BTreeMap::new();
        for trial in mixed {
            let named = [0, 1].map(|mode| laggard_said(trial, mode).named_s);
            for (at, fault) in trial.spec.faults.iter().enumerate() {
                for (by, class) in classes(&trial.spec, fault) {
                    if trial.faulty[at].must_be_found() {
                        let found = recall_by.entry(by).or_default().entry(class).or_default();
                        found.faults += 1;
                        found.timings += usize::from(named[0][at].is_some());
                        found.counters += usize::from(named[1][at].is_some());
                    }
                }
            }
        }
        let ratios =
            || mixed.iter().filter_map(|t| Some(t.outcomes[1].step_s? / t.outcomes[0].step_s?));
        Report {
            timings,
            counters,
            recall_by,
            right_cause: (0..2).map(|mode| (MODES[mode], right_cause(mixed, mode))).collect(),
            step_time_from_counters: StepTimes {
                given: share(ratios().count(), mixed.len()),
                within_5_percent: share(
                    ratios().filter(|ratio| (ratio - 1.0).abs() <= 0.05).count(),
                    ratios().count(),
                ),
            },
        }
    }

    /// As Markdown.
    pub fn print(&self) {
        println!("All figures are from simulated jobs.");
        for (mode, scores) in MODES.iter().zip([&self.timings, &self.counters]) {
            println!(
                "\n| With {mode} | Precision | Recall | F1 | Median delay, s | False accusations | Host-days | Setting |"
            );
            println!("|---|---|---|---|---|---|---|---|");
            let mut scores: Vec<_> = scores.iter().collect();
            scores.sort_by(|a, b| b.1.f1.total_cmp(&a.1.f1));
            for (name, score) in scores {
                println!(
                    "| {name} | {} | {} | {:.3} | {} | {} | {:.0} | {} |",
                    figure(score.precision, 3),
                    figure(score.recall, 3),
                    score.f1,
                    figure(score.median_delay_s, 0),
                    score.false_accusations,
                    score.host_days,
                    score.setting.as_deref().unwrap_or("default"),
                );
            }
        }
        for (by, classes) in &self.recall_by {
            println!(
                "\n| By {by} | Faults that cost 5% | Named with timings | Named from counters |\n|---|---|---|---|"
            );
            for (class, Found { faults, timings, counters }) in classes {
                println!("| {} | {faults} | {timings} | {counters} |", class.trim());
            }
        }
        println!();
        for (mode, ours) in MODES.iter().zip([&self.timings["laggard"], &self.counters["laggard"]])
        {
            println!(
                "With {mode}: at most {} false accusations in 1,000 host-days (95%); median error of job_slowdown {} points; cause right {}.",
                figure(ours.false_accusations_bound, 1),
                figure(ours.median_slowdown_error.map(|error| 100.0 * error), 1),
                figure(self.right_cause[mode], 3),
            );
        }
        let StepTimes { given, within_5_percent } = self.step_time_from_counters;
        println!(
            "Step time from counters: given {}; of those, within 5% {}.",
            figure(given, 3),
            figure(within_5_percent, 3)
        );
    }
}

fn figure(value: Option<f64>, decimals: usize) -> String {
    value.map_or("none".into(), |value| format!("{value:.decimals$}"))
}

pub fn describe(spec: &Spec) -> String {
    let Spec { id, gpus_per_host, shape, step_s, transfer_share, sensors, look_alikes, .. } = spec;
    let fault = |Fault { host, gpu, kind, size, onset_s, course, .. }: &Fault| {
        format!(", {kind:?} {size:.2} on {host} GPU {gpu:?} from {onset_s:.0} s {course:.2?}")
    };
    format!(
        "job {id}: {}x{gpus_per_host} {shape:?}, step {step_s:.1} s, transfers {transfer_share:.2}, {sensors:?} {look_alikes:.2?}{}",
        spec.hosts.len(),
        spec.faults.iter().map(fault).collect::<String>(),
    )
}

pub fn print_failures(trial: &Trial) {
    let mut lines = Vec::new();
    for (mode, outcome) in MODES.iter().zip(&trial.outcomes) {
        for faulty in trial.faulty.iter().filter(|faulty| faulty.must_be_found()) {
            let (host, cost) = (faulty.host, faulty.slowdown);
            let sudden = trial.spec.faults[0].course == Course::Steady;
            let in_time_s =
                if *mode == "timings" { 40.0 } else { 120.0 } + 10.0 * trial.spec.step_s;
            match outcome.named.get(&host).map(|named| named.first_s - faulty.onset_s) {
                None => lines.push(format!("{mode} missed {host}, which costs {cost:.3}")),
                Some(delay_s) if sudden && delay_s > in_time_s => lines.push(format!(
                    "{mode} took {delay_s:.0} s to name {host}, which costs {cost:.3}"
                )),
                Some(_) => {}
            }
        }
        for (&host, named) in &outcome.named {
            let faulty = trial.faulty.iter().find(|faulty| faulty.host == host);
            if !faulty.is_some_and(|faulty| faulty.costs && named.first_s > faulty.onset_s) {
                lines.push(format!(
                    "{mode} ACCUSED {host} from {} to {} s, for {:?} where it costs {:.3}: {:?}",
                    named.first_s,
                    named.last_s,
                    named.slowdown,
                    faulty.map_or(0.0, |faulty| faulty.slowdown),
                    named.evidence
                ));
            }
        }
    }
    if !lines.is_empty() {
        lines.truncate(6);
        eprintln!("{}\n    {}", describe(&trial.spec), lines.join("\n    "));
    }
}
