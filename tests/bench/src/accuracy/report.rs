//! The benchmark's figures, as JSON or as tables.

use super::fault_free::FaultFree;
use super::score::{self, Score, laggard_said, share};
use super::trial::{EachMode, MODES, Trial};
use laggard_simulator::{Course, Fault, FaultKind, Spec};
use serde::Serialize;
use std::collections::BTreeMap;

/// Of the faults in one class that cost the job 5%, how many Laggard named in each mode.
#[derive(Default, Serialize)]
struct Found {
    faults: usize,
    #[serde(flatten)]
    named: ByMode<usize>,
}

/// How the step time from counters compares with that from timings, at the end of each job.
#[derive(Serialize)]
struct StepTimes {
    given: Option<f64>,
    within_5_percent: Option<f64>,
}

/// Storms of errors or congestion that were there from the start and cost the job 5%.
#[derive(Serialize)]
struct Storms {
    faults: usize,
    /// Those that Laggard named as suspects, and of the rest those that it gave as findings.
    named: usize,
    findings: usize,
}

/// Jobs without a fault: those of the separate run, if there is one.
#[derive(Serialize)]
struct Calm {
    host_days: f64,
    /// Those of them in FSDP or hybrid jobs, or in jobs with uneven batches.
    sharded_or_uneven_host_days: f64,
    /// The share of evaluations that gave each verdict.
    verdicts: ByMode<BTreeMap<&'static str, f64>>,
}

/// A figure for each mode that was judged.
type ByMode<T> = BTreeMap<&'static str, T>;

#[derive(Serialize)]
pub struct Report {
    /// Each detector's score. A mode that was not judged has none.
    #[serde(flatten)]
    scores: ByMode<BTreeMap<String, Score>>,
    recall_by: BTreeMap<&'static str, BTreeMap<String, Found>>,
    /// The share of rightly named hosts whose `cause` is right, in each mode.
    right_cause: ByMode<Option<f64>>,
    step_time_from_counters: StepTimes,
    /// Laggard's score on each shape of job.
    by_shape: BTreeMap<&'static str, ByMode<Score>>,
    storms_from_the_start: ByMode<Storms>,
    fault_free: Calm,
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

fn true_cause(kind: FaultKind) -> &'static str {
    use FaultKind::*;
    match kind {
        PlainSlow => "compute",
        CpuContention => "cpu",
        StarvedInput => "input",
        LinkRate | LinkErrors | Congestion | DeadPort | SilentLink => "network",
        Thermal | PowerBrake | PowerDelivery | EccStorm | PcieDowngrade | NvlinkErrors => "gpu",
    }
}

fn by_mode<T>(judged: EachMode<bool>, figure: impl Fn(usize) -> T) -> ByMode<T> {
    (0..MODES.len()).filter(|&mode| judged[mode]).map(|mode| (MODES[mode], figure(mode))).collect()
}

fn storms(trials: &[Trial], mode: usize) -> Storms {
    let mut storms = Storms { faults: 0, named: 0, findings: 0 };
    for (trial, outcome) in trials.iter().map(|trial| (trial, &trial.outcomes[mode])) {
        for faulty in trial.faulty.iter().filter(|it| it.is_standing_storm && it.is_costly()) {
            let is_named = outcome.named.contains_key(&faulty.host);
            storms.faults += 1;
            storms.named += usize::from(is_named);
            storms.findings += usize::from(!is_named && outcome.findings.contains(&faulty.host));
        }
    }
    storms
}

fn calm(run: &FaultFree, judged: EachMode<bool>) -> Calm {
    let shares = |mode: usize| {
        let all: usize = run.verdicts[mode].values().sum();
        let counts = run.verdicts[mode].iter();
        counts.map(|(verdict, &count)| (verdict.name(), count as f64 / all as f64)).collect()
    };
    Calm {
        host_days: run.host_days,
        sharded_or_uneven_host_days: run.sharded_or_uneven_host_days,
        verdicts: by_mode(judged, shares),
    }
}

fn right_cause(trials: &[Trial], mode: usize) -> Option<f64> {
    let right = |trial: &Trial, fault: &Fault| {
        Some(trial.outcomes[mode].named.get(&fault.host)?.cause.name() == true_cause(fault.kind))
    };
    let named =
        || trials.iter().flat_map(|t| t.spec.faults.iter().filter_map(|fault| right(t, fault)));
    share(named().filter(|&right| right).count(), named().count())
}

impl Report {
    /// `judged` says which of the [`MODES`] the trials have.
    pub fn new(mixed: &[Trial], fault_free: Option<FaultFree>, judged: EachMode<bool>) -> Report {
        let all: Vec<&Trial> = mixed.iter().collect();
        let scores = |mode| {
            let ours = ("laggard".to_string(), score::laggard(&all, fault_free.as_ref(), mode));
            score::rivals(mixed, mode).into_iter().chain([ours]).collect()
        };
        let every_mode = [true; MODES.len()];
        let scores =
            by_mode(every_mode, |it| if judged[it] { scores(it) } else { BTreeMap::new() });
        let mut shapes: BTreeMap<_, Vec<&Trial>> = BTreeMap::new();
        mixed
            .iter()
            .for_each(|trial| shapes.entry(trial.spec.shape_name()).or_default().push(trial));
        let of_shape =
            |trials: &[&Trial]| by_mode(judged, |mode| score::laggard(trials, None, mode));
        let fault_free = fault_free.unwrap_or_else(|| {
            let healthy = mixed.iter().filter(|trial| trial.faulty.is_empty());
            healthy.map(FaultFree::of).fold(FaultFree::default(), FaultFree::and)
        });
        let mut recall_by: BTreeMap<_, BTreeMap<_, Found>> = BTreeMap::new();
        for trial in mixed {
            let named = by_mode(every_mode, |mode| laggard_said(trial, mode).named_s);
            for (at, fault) in trial.spec.faults.iter().enumerate() {
                for (by, class) in classes(&trial.spec, fault) {
                    if trial.faulty[at].must_be_found() {
                        let found = recall_by.entry(by).or_default().entry(class).or_default();
                        found.faults += 1;
                        for (mode, named) in &named {
                            *found.named.entry(mode).or_default() +=
                                usize::from(named[at].is_some());
                        }
                    }
                }
            }
        }
        let ratios =
            || mixed.iter().filter_map(|t| Some(t.outcomes[1].step_s? / t.outcomes[0].step_s?));
        Report {
            scores,
            recall_by,
            right_cause: by_mode(judged, |mode| right_cause(mixed, mode)),
            by_shape: shapes.iter().map(|(name, trials)| (*name, of_shape(trials))).collect(),
            storms_from_the_start: by_mode(judged, |mode| storms(mixed, mode)),
            fault_free: calm(&fault_free, judged),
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
        self.print_detectors();
        self.print_shapes();
        self.print_classes();
        self.print_totals();
    }

    fn scores(&self) -> impl Iterator<Item = (&'static str, &BTreeMap<String, Score>)> {
        let all = MODES.into_iter().map(|mode| (mode, &self.scores[mode]));
        all.filter(|(_, scores)| !scores.is_empty())
    }

    fn print_detectors(&self) {
        for (mode, scores) in self.scores() {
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
    }

    fn print_shapes(&self) {
        for (mode, _) in self.scores() {
            println!(
                "\n| Shape, with {mode} | Hosts named | Precision | Faults that cost 5% | Recall | Costs within 3 points |"
            );
            println!("|---|---|---|---|---|---|");
            for (shape, score) in self.by_shape.iter().map(|(shape, by)| (shape, &by[mode])) {
                println!(
                    "| {shape} | {} | {} | {} | {} | {} |",
                    score.hosts_named,
                    figure(score.precision, 2),
                    score.hosts_due,
                    figure(score.recall, 2),
                    figure(score.costs_within_3_points, 2),
                );
            }
        }
    }

    fn print_classes(&self) {
        for (by, classes) in &self.recall_by {
            let headings = MODES.map(|mode| format!(" Named with {mode} |")).concat();
            println!("\n| By {by} | Faults that cost 5% |{headings}");
            println!("|---|---|{}", "---|".repeat(MODES.len()));
            for (class, Found { faults, named }) in classes {
                let cells = MODES.map(|mode| format!(" {} |", named[mode])).concat();
                println!("| {} | {faults} |{cells}", class.trim());
            }
        }
    }

    fn print_totals(&self) {
        let Calm { host_days, sharded_or_uneven_host_days, verdicts } = &self.fault_free;
        println!(
            "\nOf {host_days:.0} fault-free host-days, {sharded_or_uneven_host_days:.0} were sharded or had uneven batches."
        );
        for (mode, ours) in self.scores().map(|(mode, scores)| (mode, &scores["laggard"])) {
            println!(
                "With {mode}: at most {} false accusations in 1,000 host-days (95%); median error of job_slowdown {} points, and {} within 3; cause right {}.",
                figure(ours.false_accusations_bound, 1),
                figure(ours.median_slowdown_error.map(|error| 100.0 * error), 1),
                figure(ours.costs_within_3_points, 3),
                figure(self.right_cause[mode], 3),
            );
            let Storms { faults, named, findings } = self.storms_from_the_start[mode];
            println!(
                "  Of {faults} storms from the start that cost 5%, {named} were named and {findings} more were findings."
            );
            let shares = verdicts[mode].iter().map(|(name, share)| format!("{name} {share:.3}"));
            println!("  Verdicts without a fault: {}.", shares.collect::<Vec<_>>().join(", "));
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
