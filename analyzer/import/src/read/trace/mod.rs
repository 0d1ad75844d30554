//! PyTorch profiler traces: whose each is, and whether they are all of one run.

mod events;
mod kernels;
mod runs;
mod steps;
mod timeline;
mod uneven;

pub use events::{element_bytes, group_label};

use crate::error::{Fault, Warnings, some_of};
use crate::recording::Builder;
use crate::supplement::{Profile, Supplement};
use events::Events;
use foldhash::HashMap;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use steps::Step;
use timeline::Timeline;

const MAX_CALLS: usize = 20_000_000;
/// Two files that have a step begin this close together are copies.
const SAME_MOMENT_S: f64 = 1e-4;

/// Where a trace's host name comes from.
#[derive(Clone, Copy, Default, PartialEq)]
enum Naming {
    Trace,
    FileName,
    /// The rank stands in for its host.
    #[default]
    Rank,
}

/// One file.
pub struct Trace {
    rank: u32,
    host: (String, Naming),
    pid: Option<u64>,
    world_size: Option<u32>,
    steps: Vec<Step>,
    unfamiliar_us: HashMap<String, f64>,
    group_names: HashMap<u64, String>,
    libraries: BTreeSet<&'static str>,
}

impl Trace {
    /// The inner error says why a sound trace gives nothing.
    pub fn read(reader: impl Read, path: &Path) -> Result<Result<Trace, String>, Fault> {
        let mut events = Events::read(reader)?;
        if events.spans.is_empty() {
            return Ok(Err(why_no_calls(&events).into()));
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let rank = events.rank.or_else(|| rank_in(&name)).ok_or_else(|| {
            "the trace has no `distributedInfo.rank`; start the profiler after init_process_group, \
             or name the files rank0.json, rank1.json, …"
                .to_owned()
        })?;
        let own = events.host.take().filter(|host| !host.is_empty());
        let host = (own.map(|host| (host, Naming::Trace)))
            .or_else(|| Some((host_in(&name)?, Naming::FileName)))
            .unwrap_or_else(|| (format!("rank-{rank}"), Naming::Rank));
        let steps = steps::of(&mut events);
        let Events { pid, world_size, unfamiliar_us, group_names, libraries, .. } = events;
        Ok(Ok(Trace { rank, host, pid, world_size, steps, unfamiliar_us, group_names, libraries }))
    }
}

fn why_no_calls(events: &Events) -> &'static str {
    if events.gpu_work.is_empty() {
        "the trace has no NCCL kernel and no gloo call; profile steps of a distributed job, with \
         activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
    } else {
        "the trace has GPU kernels, but none of NCCL, RCCL or another library that is known to \
         communicate. Either the job is not distributed, or it communicates in kernels of its own, \
         whose waiting cannot be told from compute"
    }
}

#[derive(Default)]
pub struct Traces {
    ranks: BTreeMap<u32, Rank>,
    calls: usize,
    /// With the file that first gave it.
    world_size: Option<(u32, PathBuf)>,
    group_names: HashMap<u64, String>,
    libraries: BTreeSet<&'static str>,
}

#[derive(Default)]
struct Rank {
    host: (String, Naming),
    pid: Option<u64>,
    first_file: PathBuf,
    /// In order of time.
    steps: Vec<Step>,
    /// The share of its first trace's time that each kernel of no known library takes.
    unfamiliar: HashMap<String, f64>,
}

impl Rank {
    /// Takes the steps of another file, or says how that shows it to be of another run.
    fn extend(&mut self, steps: Vec<Step>) -> Result<(), String> {
        for step in steps {
            let at = self.steps.partition_point(|it| it.from_s < step.from_s - SAME_MOMENT_S);
            let (before, after) = (self.steps[..at].last(), self.steps.get(at));
            if after.is_some_and(|it| it.from_s <= step.from_s + SAME_MOMENT_S) {
                continue;
            }
            let rises = |a: &Step, b: &Step| a.number < b.number || a.number.or(b.number).is_none();
            if !before.is_none_or(|it| rises(it, &step)) || !after.is_none_or(|it| rises(&step, it))
            {
                return Err("counts its steps from the start again".into());
            }
            self.steps.insert(at, step);
        }
        Ok(())
    }
}

impl Traces {
    pub fn add(&mut self, trace: Trace, path: &Path) -> Result<(), String> {
        let two_runs = |other: &Path, how: String| runs::refusal("this", other, &how);
        if let Some(size) = trace.world_size {
            let (known, other) = self.world_size.get_or_insert_with(|| (size, path.into()));
            if *known != size {
                return Err(two_runs(other, format!("one has {size} ranks and one {known}")));
            }
        }
        self.calls += trace.steps.iter().map(|step| step.calls.len() + 1).sum::<usize>();
        if self.calls > MAX_CALLS {
            return Err(format!("the traces hold over {MAX_CALLS} calls; give fewer"));
        }
        self.group_names.extend(trace.group_names);
        self.libraries.extend(trace.libraries);
        let Trace { rank: number, host, pid, steps, unfamiliar_us, .. } = trace;
        let length_us = 1e6 * steps.iter().map(|step| step.length_s).sum::<f64>();
        let rank = self.ranks.entry(number).or_insert_with(|| Rank {
            host: host.clone(),
            pid,
            first_file: path.into(),
            steps: Vec::new(),
            unfamiliar: uneven::shares(unfamiliar_us, length_us),
        });
        let taken = if rank.host.0 != host.0 {
            Err("is on another host".into())
        } else if rank.pid.zip(pid).is_some_and(|(known, pid)| known != pid) {
            Err("is another process".into())
        } else {
            rank.extend(steps)
        };
        taken.map_err(|how: String| two_runs(&rank.first_file, format!("rank {number} {how}")))
    }

    pub fn store(
        self,
        builder: &mut Builder,
        supplement: &mut Supplement,
        warnings: &mut Warnings,
    ) -> Result<(), String> {
        if self.ranks.is_empty() {
            return Ok(());
        }
        runs::check(&self.ranks)?;
        let named_by = |naming| self.ranks.values().filter(move |rank| rank.host.1 == naming);
        let guessed = named_by(Naming::FileName).chain(named_by(Naming::Rank));
        supplement.guessed_hosts.extend(guessed.map(|rank| rank.host.0.clone()));
        let lacks_hosts = named_by(Naming::Rank).next().is_some();
        if lacks_hosts {
            warnings.add("the traces name no host, so each rank stands for one, as rank-N");
        }
        let world_size = self.world_size.map_or(0, |(size, _)| size as usize);
        let lacks_ranks = self.ranks.len() < world_size;
        if lacks_ranks {
            warnings.add(format!(
                "the traces are of {} of the job's {world_size} ranks, and these may all have been \
                 waiting for one of the others",
                self.ranks.len()
            ));
        }
        if !self.libraries.is_empty() {
            warnings.add(format!(
                "the job communicates in kernels of {}, which are not NCCL's. Their time counts as \
                 waiting, but they name no group, so they are matched by their order alone",
                some_of(&self.libraries)
            ));
        }
        let uneven_kernel = uneven::find(&self.ranks, warnings);
        let ranks = self.ranks.into_iter().map(|(number, rank)| (number, rank.host.0, rank.steps));
        let timeline = Timeline::new(ranks, warnings);
        let waits = timeline.store(builder)?;
        let length_s = timeline.step_s().or(timeline.unmarked_s());
        supplement.profile = Some(Profile {
            lateness: waits.lateness(length_s.unwrap_or(0.0), &self.group_names),
            unmarked_s: timeline.unmarked_s(),
            uneven_kernel,
            lacks_stages: timeline.lacks_stages,
            steps: timeline.marked_steps(),
            step_s: timeline.step_s(),
            has_kernels: timeline.has_kernels(),
            is_unmatched: !timeline.is_matched,
            lacks_hosts,
            lacks_ranks,
        });
        Ok(())
    }
}

/// The number in `rank3.json` or `trace_rank-3.json`.
pub fn rank_in(name: &str) -> Option<u32> {
    let after = name.to_ascii_lowercase().rsplit_once("rank")?.1.to_owned();
    after.trim_start_matches(['-', '_']).split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The host in `HOST_PID.TIME.pt.trace.json`, as PyTorch's TensorBoard handler names its files.
fn host_in(name: &str) -> Option<String> {
    let (worker, _time) = name.split_once(".pt.trace.json")?.0.rsplit_once('.')?;
    let (host, pid) = worker.rsplit_once('_')?;
    (pid.parse::<u32>().is_ok() && !host.is_empty() && !host.ends_with("rank")).then(|| host.into())
}
