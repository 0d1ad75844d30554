//! How often Laggard and the published rules name the right host.

pub mod calibration;
pub mod recordings;
mod report;
mod rivals;
mod score;
pub mod sensitivity;
mod trial;

use laggard_simulator::{Draw, Spec, draw};
use rayon::iter::{IntoParallelIterator, ParallelBridge, ParallelIterator};
use report::Report;
use trial::{Plan, Trial};

/// Long enough for the rules that wait ten minutes to see a fault that starts late.
const RUN_S: f64 = 900.0;
/// Jobs over this size take most of the time, so they run no longer than they must.
const LARGE_HOSTS: usize = 128;
const DAY_S: f64 = 86_400.0;

/// Scores Laggard and the published rules on simulated jobs.
#[derive(clap::Args)]
pub struct Args {
    /// Draws the jobs. The same seed gives the same figures.
    #[arg(long, default_value_t = 1)]
    seed: u32,
    /// How many jobs to draw. Every other one has a fault.
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(..=100_000))]
    jobs: u32,
    /// The size of the largest job.
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(4..=16_384))]
    most_hosts: u32,
    /// Add a separate fault-free run of this length, from which Laggard's false accusations are then counted.
    #[arg(long, default_value_t = 0, value_parser = clap::value_parser!(u32).range(..=100_000))]
    host_days: u32,
    /// List each of Laggard's misses and false accusations, on standard error.
    #[arg(long)]
    failures: bool,
    /// Play only this job from the list of failures, and print each change of its verdict.
    #[arg(long, value_name = "NUMBER")]
    only: Option<u32>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Jobs from number `jobs` on belong to the fault-free run.
    fn spec(&self, number: u32) -> Spec {
        let spec = draw(Draw {
            seed: u64::from(self.seed) << 32 | u64::from(number),
            most_hosts: self.most_hosts as usize,
            fault_sizes: (number < self.jobs && number.is_multiple_of(2)).then_some((0.02, 0.5)),
        });
        Spec { id: number.to_string(), ..spec }
    }

    fn report(&self) -> Report {
        let with_rivals = Plan { run_s: RUN_S, rivals: true, narrate: false };
        let alone = Plan { rivals: false, ..with_rivals };
        let mut plans: Vec<_> = (0..self.jobs)
            .map(|n| self.spec(n))
            .map(|spec| {
                let run_s = run_s(&spec);
                (spec, Plan { run_s, ..with_rivals })
            })
            .collect();
        let mut host_days = 0.0;
        for spec in (self.jobs..).map(|number| self.spec(number)) {
            if host_days >= f64::from(self.host_days) {
                break;
            }
            host_days += spec.hosts.len() as f64 * RUN_S / DAY_S;
            plans.push((spec, alone));
        }
        // The largest first, so that no core is left to finish one alone.
        plans.sort_by_key(|(spec, _)| std::cmp::Reverse(spec.ranks()));
        let trials: Vec<(Trial, bool)> = plans
            .into_iter()
            .par_bridge()
            .map(|(spec, plan)| (Trial::run(spec, plan), plan.rivals))
            .inspect(|(trial, _)| {
                if self.failures {
                    report::print_failures(trial)
                }
            })
            .collect();
        let (mut mixed, mut fault_free) = (Vec::new(), Vec::new());
        for (trial, with_rivals) in trials {
            if with_rivals { &mut mixed } else { &mut fault_free }.push(trial);
        }
        mixed.sort_by_key(|trial| trial.spec.seed);

        Report::new(&mixed, &fault_free)
    }
}

fn run_s(spec: &Spec) -> f64 {
    match spec.faults.first() {
        _ if spec.hosts.len() <= LARGE_HOSTS => RUN_S,
        Some(fault) => (fault.onset_s / 10.0).ceil() * 10.0 + 620.0,
        None => RUN_S / 2.0,
    }
}

/// Laggard alone, on jobs that `spec` makes from their numbers.
fn trials(jobs: u32, spec: impl Fn(u32) -> Spec + Sync) -> Vec<Trial> {
    let plan = Plan { run_s: RUN_S, rivals: false, narrate: false };
    (0..jobs).into_par_iter().map(|number| Trial::run(spec(number), plan)).collect()
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(number) = args.only {
        let spec = args.spec(number);
        println!("{}", report::describe(&spec));
        let run_s = if number < args.jobs { run_s(&spec) } else { RUN_S };
        Trial::run(spec, Plan { run_s, rivals: false, narrate: true });
    } else if args.json {
        println!("{}", serde_json::to_string_pretty(&args.report())?);
    } else {
        args.report().print();
    }
    Ok(())
}
