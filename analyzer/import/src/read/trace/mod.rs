//! PyTorch profiler traces. Most have no sequence numbers, so calls are numbered by their order,
//! once every rank's traces have been read.

mod events;

use crate::error::{Fault, Warnings};
use crate::recording::{Builder, Job, Stream};
use events::{Arguments, Trace};
use foldhash::HashMap;
use laggard_telemetry::sample::{Op, ProcessId, Timing, group_id};
use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_CALLS: usize = 20_000_000;
/// With fewer steps than this, not even a rank that is always last stands out from chance.
const FEW_STEPS: usize = 10;

#[derive(Default)]
pub struct Traces {
    ranks: BTreeMap<u32, Rank>,
    calls: usize,
}

#[derive(Default)]
struct Rank {
    host: String,
    calls: Vec<TracedCall>,
    /// Each step's number, start and end.
    steps: Vec<(u64, f64, f64)>,
    files: Vec<PathBuf>,
}

struct TracedCall {
    start_s: f64,
    duration_s: f64,
    op: Op,
    lane: Option<u64>,
    arguments: Arguments,
}

impl Traces {
    /// Takes one file, and gives the number of its calls.
    pub fn read(&mut self, reader: impl Read, path: &Path) -> Result<u64, Fault> {
        let mut trace = Trace::read(reader)?;
        if trace.spans.is_empty() {
            return Ok(0);
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let number = trace.rank.or_else(|| rank_in(&name)).ok_or_else(|| {
            "the trace has no `distributedInfo.rank`; start the profiler after init_process_group, \
             or name the files rank0.json, rank1.json, …"
                .to_owned()
        })?;
        let host = trace.host.take().filter(|host| !host.is_empty()).or_else(|| host_in(&name));
        let host = host.unwrap_or_else(|| format!("rank-{number}"));
        let rank = self.ranks.entry(number).or_default();
        if let Some(other) = rank.files.first().filter(|_| rank.host != host) {
            let other = other.display();
            return Err(format!("rank {number} is on another host in {other}; give one run").into());
        }
        rank.host = host;
        rank.files.push(path.into());
        let count = rank.add(trace);
        self.calls += count;
        if self.calls > MAX_CALLS {
            return Err(format!("the traces hold over {MAX_CALLS} calls; give fewer").into());
        }
        Ok(count as u64)
    }

    /// The median of the steps that the profiler marked.
    pub fn step_s(&self) -> Option<f64> {
        let steps = self.ranks.values().flat_map(|rank| &rank.steps);
        let mut seconds: Vec<_> = steps.map(|(_, from_s, to_s)| to_s - from_s).collect();
        seconds.sort_by(f64::total_cmp);
        seconds.get(seconds.len() / 2).copied().filter(|seconds| seconds.is_normal())
    }

    pub fn store(mut self, builder: &mut Builder, warnings: &mut Warnings) -> Result<(), String> {
        let steps = self.ranks.values().map(|rank| rank.steps.len()).max();
        if let Some(steps @ 1..FEW_STEPS) = steps {
            warnings.add(format!(
                "the traces hold only {steps} step(s); profile 20 or more, with schedule(active=30)"
            ));
        }
        self.keep_shared_steps(warnings);
        for (number, mut rank) in self.ranks {
            rank.calls.sort_by(|a, b| a.start_s.total_cmp(&b.start_s));
            rank.calls.dedup_by(|a, b| (a.start_s, a.op, a.lane) == (b.start_s, b.op, b.lane));
            let stored = rank.store(number, builder);
            stored.map_err(|cause| format!("{}: {cause}", rank.files[0].display()))?;
        }
        Ok(())
    }

    /// Calls match by order only if every rank's start with the same step.
    fn keep_shared_steps(&mut self, warnings: &mut Warnings) {
        let numbers = |rank: &Rank| rank.steps.iter().map(|step| step.0).collect::<Vec<_>>();
        let spans = self
            .ranks
            .values()
            .map(numbers)
            .filter_map(|numbers| Some((*numbers.iter().min()?, *numbers.iter().max()?)));
        let Some((first, last)) = spans.reduce(|a, b| (a.0.max(b.0), a.1.min(b.1))) else { return };
        if first > last {
            return warnings.add("the traces share no step; profile the same steps on every rank");
        }
        for rank in self.ranks.values_mut() {
            let earlier = rank.steps.iter().filter(|step| step.0 < first);
            let from_s = earlier.map(|step| step.2).fold(f64::MIN, f64::max);
            rank.calls.retain(|call| call.start_s >= from_s);
        }
    }
}

impl Rank {
    fn add(&mut self, mut trace: Trace) -> usize {
        let base_s = trace.base_ns / 1e9;
        let seconds = |us: f64| base_s + us / 1e6;
        let steps = trace.steps.iter().map(|&(step, from, to)| (step, seconds(from), seconds(to)));
        self.steps.extend(steps);
        // gloo in an NCCL job carries control messages, on the CPU, which runs ahead of the GPU.
        if trace.spans.iter().any(|span| span.lane.is_some()) {
            trace.spans.retain(|span| span.lane.is_some());
        }
        trace.spans.sort_by(|a, b| a.start_us.total_cmp(&b.start_us));
        let enqueued = |id: Option<u64>| trace.enqueued.get(&id?).copied();
        // Kernels that were enqueued before the trace began are in some ranks' traces only.
        let first = trace.spans.iter().position(|span| enqueued(span.external_id).is_some());
        let spans = &trace.spans[first.unwrap_or(0)..];
        self.calls.extend(spans.iter().map(|span| {
            let own = Some(span.arguments).filter(|own| own.op.is_some() || own.group.is_some());
            let arguments = own.or(enqueued(span.external_id)).unwrap_or(span.arguments);
            TracedCall {
                start_s: seconds(span.start_us),
                duration_s: span.duration_us / 1e6,
                op: arguments.op.unwrap_or(span.op),
                lane: span.lane,
                arguments,
            }
        }));
        spans.len()
    }

    fn store(&self, number: u32, builder: &mut Builder) -> Result<(), String> {
        // Without groups' names, only the order of sends and receives tells stages apart.
        let exchanges = self.calls.iter().filter(|call| call.op.is_point_to_point());
        let stage: String = exchanges.take(64).map(|call| call.op.name()).collect();
        // PyTorch's numbers run over all of a group's calls, and several kernels may share one.
        let mut latest = HashMap::default();
        let numbered = self.calls.iter().filter(|call| !call.op.is_point_to_point()).all(|call| {
            let Arguments { group, seq, .. } = call.arguments;
            seq.is_some() && latest.insert((group, call.op), seq).is_none_or(|last| last < seq)
        });
        let mut counts = HashMap::default();
        for call in &self.calls {
            let Arguments { group, group_size, group_rank, peer, seq, bytes, .. } = call.arguments;
            let group = group.unwrap_or_else(|| group_id(&format!("{:?} {stage}", call.lane)));
            let op = call.op;
            let count = *counts.entry((group, op, peer)).and_modify(|n| *n += 1).or_insert(0);
            let seq = seq.filter(|_| numbered && !op.is_point_to_point()).unwrap_or(count);
            let stream = Stream { group, op, peer, group_rank, group_size, has_starts: true };
            let stream =
                builder.stream(&self.host, Job::default(), ProcessId::Rank(number), stream)?;
            let timing = Timing::Finished { start_s: call.start_s, duration_s: call.duration_s };
            builder.call(stream, seq, bytes, None, timing)?;
        }
        Ok(())
    }
}

/// The number in `rank3.json` or `trace_rank-3.json`.
fn rank_in(name: &str) -> Option<u32> {
    let after = name.to_ascii_lowercase().rsplit_once("rank")?.1.to_owned();
    after.trim_start_matches(['-', '_']).split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}

/// The host in `HOST_PID.TIME.pt.trace.json`, as PyTorch's TensorBoard handler names its files.
fn host_in(name: &str) -> Option<String> {
    let (worker, _time) = name.split_once(".pt.trace.json")?.0.rsplit_once('.')?;
    let (host, pid) = worker.rsplit_once('_')?;
    (pid.parse::<u32>().is_ok() && !host.is_empty() && !host.ends_with("rank")).then(|| host.into())
}
