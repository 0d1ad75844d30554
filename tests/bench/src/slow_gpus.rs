//! Plays healthy jobs of every shape on the same hosts, with one GPU that is a little slow in all.

use anyhow::Result;
use laggard_detect::{Config, Engine};
use laggard_history::slow_gpus::{counts, judge};
use laggard_simulator::{Draw, Fault, FaultKind, Job, Spec, draw};
use rayon::prelude::*;
use std::collections::BTreeMap;

/// The host and the GPU that are slow.
const PLANTED: (usize, usize) = (2, 0);
const JOBS_JUDGED: usize = 20;
const MOST_HOSTS: usize = 12;
/// As when an analyzer first surveys a job.
const PLAYED_S: u32 = 540;

#[derive(clap::Args)]
pub struct Args {
    #[arg(long, default_value_t = 1)]
    seed: u64,
    #[arg(long, default_value_t = 2000)]
    jobs: u64,
    /// How much longer the GPU's work takes
    #[arg(long, default_value_t = 0.02)]
    size: f64,
}

/// Each GPU's standing, by its host's place in the job and its own index, if the job counts.
fn standings(spec: Spec) -> Result<Vec<((usize, usize), f64)>> {
    let (hosts, mut job, mut engine) =
        (spec.hosts.clone(), Job::new(spec), Engine::new(Config::default()));
    for now_s in (5..=PLAYED_S).step_by(5).map(f64::from) {
        job.advance(now_s).iter().try_for_each(|batch| engine.ingest(batch, now_s))?;
    }
    let jobs = engine.evaluate(PLAYED_S.into()).jobs;
    let all = jobs.iter().flat_map(|job| engine.standings(&job.key)).filter_map(|it| {
        let gpu = engine
            .host("default", &it.host)?
            .gpu_uuids
            .iter()
            .position(|uuid| *uuid == it.gpu_uuid)?;
        Some(((hosts.iter().position(|host| *host == it.host)?, gpu), it.slower.into()))
    });
    let all: Vec<(_, f64)> = all.collect();
    Ok(if counts(all.iter().map(|it| it.1)) { all } else { Vec::new() })
}

pub fn run(args: Args) -> Result<()> {
    println!("{} simulated jobs, judged {JOBS_JUDGED} at a time", args.jobs);
    println!("signals   jobs that count for it  slow GPU listed  other GPUs listed");
    for (signals, timings) in [("timings", true), ("counters", false)] {
        let play = |number| {
            let spec = draw(Draw {
                seed: args.seed << 32 | number,
                most_hosts: MOST_HOSTS,
                fault_sizes: None,
            });
            let fault = Fault {
                gpu: Some(PLANTED.1),
                ..Fault::new(PLANTED.0, FaultKind::PlainSlow, args.size, 0.0)
            };
            standings(Spec { timings, faults: vec![fault], ..spec })
        };
        let mut by_gpu = BTreeMap::<_, Vec<f64>>::new();
        for (gpu, slower) in
            (0..args.jobs).into_par_iter().map(play).collect::<Result<Vec<_>>>()?.concat()
        {
            by_gpu.entry(gpu).or_default().push(slower);
        }
        let slow = by_gpu.remove(&PLANTED).unwrap_or_default();
        let listed = |gpus: &[&Vec<f64>]| {
            let records = gpus.iter().flat_map(|jobs| jobs.chunks_exact(JOBS_JUDGED));
            format!(
                "{} of {}",
                records.clone().filter_map(|jobs| judge("", jobs)).count(),
                records.count()
            )
        };
        let sound = listed(&Vec::from_iter(by_gpu.values()));
        println!("{signals:9} {:22} {:>16} {sound:>18}", slow.len(), listed(&[&slow]));
    }
    Ok(())
}
