//! How often Laggard and the published rules name the right host.

pub mod calibration;
mod failures;
mod fault_free;
pub mod recordings;
mod report;
mod rivals;
mod score;
mod scraper;
pub mod sensitivity;
mod trial;

use clap::builder::PossibleValuesParser;
use fault_free::FaultFree;
use laggard_simulator::{Draw, Spec, draw};
use rayon::iter::{IntoParallelIterator, ParallelBridge, ParallelIterator};
use report::Report;
use trial::{EachMode, INTERVAL_S, MODES, Plan, Trial};

/// Long enough for the rules that wait ten minutes to see a fault that starts late.
const RUN_S: f64 = 900.0;
/// Jobs over this size take most of the time, so they run no longer than they must.
const LARGE_HOSTS: usize = 128;
/// Those rules' ten minutes, and two looks more.
const AFTER_ONSET_S: f64 = 620.0;
/// However long its steps, a job makes this many after its fault begins.
const STEPS_AFTER_ONSET: f64 = 40.0;
/// One with no fault makes this many, since a look-alike may begin as late as its 40th.
const FAULT_FREE_STEPS: f64 = 60.0;
const FAULT_SIZES: (f64, f64) = (0.02, 0.5);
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
    /// Draw only jobs of this shape.
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(Spec::SHAPE_NAMES))]
    shape: Option<String>,
    /// Judge only with one kind of data.
    #[arg(long, value_parser = PossibleValuesParser::new(MODES))]
    mode: Option<String>,
    /// Score Laggard alone.
    #[arg(long)]
    no_rivals: bool,
    /// List each of Laggard's misses, false accusations and wrong costs, on standard error.
    #[arg(long)]
    failures: bool,
    /// Play only this job from the list of failures, and print each change of its verdict.
    /// Give the same --seed, --jobs, --most-hosts and --shape.
    #[arg(long, value_name = "NUMBER")]
    only: Option<u32>,
    /// Print JSON.
    #[arg(long)]
    json: bool,
}

impl Args {
    /// Jobs from number `jobs` on belong to the fault-free run. There, those with even numbers are
    /// of the kinds that most easily pass for a fault, and those with odd numbers are not.
    fn spec(&self, number: u32) -> Spec {
        let (is_mixed, is_even) = (number < self.jobs, number.is_multiple_of(2));
        let is_wanted = |spec: &Spec| match &self.shape {
            Some(name) => spec.shape_name() == name,
            None => is_mixed || fault_free::is_sharded_or_uneven(spec) == is_even,
        };
        let mut seed = u64::from(self.seed) << 32 | u64::from(number);
        loop {
            let fault_sizes = (is_mixed && is_even).then_some(FAULT_SIZES);
            let spec = draw(Draw { seed, most_hosts: self.most_hosts as usize, fault_sizes });
            if is_wanted(&spec) {
                return Spec { id: number.to_string(), ..spec };
            }
            // Any large odd number leads far from the seeds of the other jobs.
            seed = seed.wrapping_add(0x9e37_79b9_7f4a_7c15);
        }
    }

    fn modes(&self) -> EachMode<bool> {
        MODES.map(|mode| self.mode.as_ref().is_none_or(|only| only == mode))
    }

    fn trial(&self, number: u32, rivals: bool) -> Trial {
        let spec = self.spec(number);
        let plan = Plan {
            modes: self.modes(),
            rivals,
            narrate: self.only.is_some(),
            ..Plan::laggard_alone(run_s(&spec))
        };
        let trial = Trial::run(spec, plan);
        if self.failures {
            failures::print(&trial);
        }
        trial
    }

    /// The largest first, so that no core is left to finish one alone.
    fn by_size(&self, mut numbers: Vec<u32>) -> impl ParallelIterator<Item = u32> {
        numbers.sort_by_cached_key(|&number| std::cmp::Reverse(self.spec(number).ranks()));
        numbers.into_iter().par_bridge()
    }

    /// The jobs of the fault-free run. At least half of its host-days are of even numbers.
    fn fault_free_numbers(&self) -> Vec<u32> {
        let mut numbers = Vec::new();
        let (first_even, first_odd) = (self.jobs.next_multiple_of(2), self.jobs | 1);
        let mut fill = |first: u32, wanted: f64| {
            let (mut host_days, mut number) = (0.0, first);
            while host_days < wanted {
                let spec = self.spec(number);
                host_days += trial::host_days(&spec, run_s(&spec));
                numbers.push(number);
                number += 2;
            }
            host_days
        };
        let others = fill(first_odd, f64::from(self.host_days) / 2.0);
        fill(first_even, others);
        numbers
    }

    fn report(&self) -> Report {
        let numbers = self.by_size((0..self.jobs).collect());
        let mut mixed: Vec<_> = numbers.map(|number| self.trial(number, !self.no_rivals)).collect();
        mixed.sort_by_key(|trial| trial.spec.seed);
        let fault_free = self
            .by_size(self.fault_free_numbers())
            .map(|number| FaultFree::of(&self.trial(number, false)))
            .reduce_with(FaultFree::and);
        Report::new(&mixed, fault_free, self.modes())
    }
}

fn run_s(spec: &Spec) -> f64 {
    let is_large = spec.hosts.len() > LARGE_HOSTS;
    let needed_s = match spec.faults.first() {
        Some(fault) => fault.onset_s + (STEPS_AFTER_ONSET * spec.step_s).max(AFTER_ONSET_S),
        None => (FAULT_FREE_STEPS * spec.step_s).max(RUN_S / 2.0),
    };
    let run_s = if is_large { needed_s } else { needed_s.max(RUN_S) };
    (run_s / INTERVAL_S).ceil() * INTERVAL_S
}

/// Laggard alone, on jobs that `spec` makes from their numbers.
fn trials(jobs: u32, spec: impl Fn(u32) -> Spec + Sync) -> Vec<Trial> {
    let trial = |spec: Spec| {
        let plan = Plan::laggard_alone(run_s(&spec));
        Trial::run(spec, plan)
    };
    (0..jobs).into_par_iter().map(|number| trial(spec(number))).collect()
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(number) = args.only {
        println!("{}", failures::describe(&args.spec(number)));
        for faulty in args.trial(number, false).faulty {
            println!("Host {} truly costs {:.3}.", faulty.host, faulty.slowdown);
        }
    } else if args.json {
        println!("{}", serde_json::to_string_pretty(&args.report())?);
    } else {
        args.report().print();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    fn args(line: &str) -> Args {
        #[derive(Parser)]
        struct Command {
            #[command(flatten)]
            args: Args,
        }
        Command::parse_from(["accuracy"].into_iter().chain(line.split(' '))).args
    }

    #[test]
    fn half_of_the_fault_free_run_is_sharded_or_has_uneven_batches() {
        let args = args("--jobs 7 --host-days 300 --most-hosts 64");
        let (mut all, mut hard) = (0.0, 0.0);
        for spec in args.fault_free_numbers().into_iter().map(|number| args.spec(number)) {
            assert!(spec.faults.is_empty());
            let host_days = trial::host_days(&spec, run_s(&spec));
            all += host_days;
            hard += host_days * f64::from(fault_free::is_sharded_or_uneven(&spec));
        }
        assert!(all >= 300.0 && (0.5..0.52).contains(&(hard / all)), "{hard} of {all}");
    }

    #[test]
    fn every_shape_can_be_drawn_alone_at_the_smallest_size() {
        for name in Spec::SHAPE_NAMES {
            let args = args(&format!("--most-hosts 4 --shape {name}"));
            assert!((0..8).all(|number| args.spec(number).shape_name() == name), "{name}");
        }
    }

    #[test]
    fn a_job_with_long_steps_makes_forty_after_its_fault_begins() {
        use laggard_simulator::{Fault, FaultKind};
        let faults = vec![Fault::new(0, FaultKind::PlainSlow, 0.2, 1000.0)];
        assert_eq!(run_s(&Spec { step_s: 100.0, faults, ..Spec::new("1", "host", 4) }), 5000.0);
    }
}
