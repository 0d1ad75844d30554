//! Lines up the ranks' steps, and joins them into one unbroken run for the detector.
//!
//! Most traces have no sequence numbers, so calls are matched by their order. That holds only over
//! steps that every rank has, whole. Other steps are cut out, as is the time between the profiler's
//! windows.

use super::events::Arguments;
use super::steps::{Step, TracedCall};
use crate::error::{Warnings, some_of};
use crate::recording::{Builder, Job, Stream};
use crate::supplement::ENOUGH_STEPS;
use crate::waits::{Waits, median};
use foldhash::{HashMap, HashSet};
use laggard_telemetry::sample::{Op, ProcessId, Timing, group_id};
use std::collections::BTreeMap;

/// So many of a rank's first sends and receives tell its stage from the others.
const TELLING_EXCHANGES: usize = 64;
/// Less time than this between two steps is the profiler's own, and not worth a warning.
const NOTABLE_GAP_S: f64 = 0.1;

struct Rank {
    number: u32,
    host: String,
    steps: Vec<Step>,
}

pub struct Timeline {
    /// All have equally many steps.
    ranks: Vec<Rank>,
    /// Whether the ranks' calls are sure to be the same ones.
    pub is_matched: bool,
    pub lacks_stages: bool,
}

/// How many calls of each kind a step has.
fn census(step: &Step) -> BTreeMap<Op, usize> {
    let mut counts = BTreeMap::new();
    for call in &step.calls {
        *counts.entry(call.op).or_default() += 1;
    }
    counts
}

impl Rank {
    /// Equal for ranks that make the same calls. It goes by the commonest step, since any one may
    /// have lost an event.
    fn role(&self) -> u64 {
        let mut roles: BTreeMap<u64, usize> = BTreeMap::new();
        for step in self.steps.iter().filter(|step| !step.calls.is_empty()) {
            let exchanges =
                step.calls.iter().map(|call| call.op).filter(|op| op.is_point_to_point());
            let exchanges: Vec<_> = exchanges.take(TELLING_EXCHANGES).collect();
            // A trace with no marks may begin and end anywhere.
            let counts = step.number.map(|_| census(step));
            *roles.entry(group_id(&format!("{exchanges:?} {counts:?}"))).or_default() += 1;
        }
        roles.into_iter().max_by_key(|&(_, steps)| steps).map_or(0, |(role, _)| role)
    }

    /// The streams of calls that name no group, in the order of their first use. Ids differ
    /// between ranks, and that order does not.
    fn lanes(&self) -> HashMap<Option<u64>, usize> {
        let mut lanes = HashMap::default();
        let calls = self.steps.iter().flat_map(|step| &step.calls);
        for call in calls.filter(|call| call.arguments.group.is_none()) {
            let next = lanes.len();
            lanes.entry(call.lane).or_insert(next);
        }
        lanes
    }

    /// Whether PyTorch's own numbers serve. They run over all of a group's calls, and several
    /// kernels may share one.
    fn is_numbered(&self) -> bool {
        let mut latest = HashMap::default();
        let [Step { number: None, calls, .. }] = &self.steps[..] else { return false };
        calls.iter().filter(|call| !call.op.is_point_to_point()).all(|call| {
            let Arguments { group, seq, .. } = call.arguments;
            seq.is_some() && latest.insert((group, call.op), seq).is_none_or(|last| last < seq)
        })
    }
}

fn end_s(call: &TracedCall) -> f64 {
    call.start_s + call.duration_s
}

impl Timeline {
    /// Takes each rank's number, host and steps. There is at least one rank.
    pub fn new(
        ranks: impl Iterator<Item = (u32, String, Vec<Step>)>,
        warnings: &mut Warnings,
    ) -> Timeline {
        let ranks = ranks.map(|(number, host, steps)| Rank { number, host, steps }).collect();
        let mut timeline = Timeline { ranks, is_matched: true, lacks_stages: false };
        timeline.keep_shared_steps(warnings);
        timeline.lacks_stages = timeline.lacks_stages();
        timeline.group_by_role();
        timeline.keep_whole_steps(warnings);
        timeline.close_gaps(warnings);
        match timeline.marked_steps() {
            None => warnings.add(
                "the traces have no ProfilerStep marks, so lateness may be that of a whole trace; \
                 give the profiler a schedule, and call its step()",
            ),
            Some(steps @ ..ENOUGH_STEPS) => warnings.add(format!(
                "the traces hold only {steps} step(s); profile {ENOUGH_STEPS} or more, with \
                 schedule(active=30)"
            )),
            Some(_) => {}
        }
        timeline
    }

    fn steps(&self) -> impl Iterator<Item = &Step> {
        self.ranks.iter().flat_map(|rank| &rank.steps)
    }

    /// Every rank's step at one place.
    fn across(&self, at: usize) -> impl Iterator<Item = &Step> {
        self.ranks.iter().map(move |rank| &rank.steps[at])
    }

    /// The places of the steps in which any rank communicates. The others only gather gradients.
    fn with_calls(&self) -> Vec<usize> {
        let has_calls = |&at: &usize| self.across(at).any(|step| !step.calls.is_empty());
        (0..self.ranks[0].steps.len()).filter(has_calls).collect()
    }

    pub fn marked_steps(&self) -> Option<usize> {
        self.steps().all(|step| step.number.is_some()).then(|| self.with_calls().len())
    }

    /// The median of the steps that the profiler marked.
    pub fn step_s(&self) -> Option<f64> {
        let marked = self.steps().filter(|step| step.number.is_some() && !step.calls.is_empty());
        median(marked.map(|step| step.length_s)).filter(|seconds| seconds.is_normal())
    }

    /// The median length of traces that mark no steps.
    pub fn unmarked_s(&self) -> Option<f64> {
        median(self.steps().filter(|step| step.number.is_none()).map(|step| step.length_s))
    }

    /// Whether ranks are grouped by their calls alone, in a pipeline whose inner stages all make the
    /// same ones. Two stages that are seen to send and to receive have no inner one.
    fn lacks_stages(&self) -> bool {
        let calls = || self.steps().flat_map(|step| &step.calls);
        let has = |op| calls().any(|call| call.op == op);
        let is_unnamed =
            |call: &TracedCall| !call.op.is_point_to_point() && call.arguments.group.is_none();
        let roles: HashSet<u64> = self.ranks.iter().map(Rank::role).collect();
        has(Op::Send) && calls().any(is_unnamed) && (roles.len() > 2 || !has(Op::Recv))
    }

    pub fn has_kernels(&self) -> bool {
        self.steps().all(|step| step.spent.kernels_s.is_some())
    }

    fn keep_shared_steps(&mut self, warnings: &mut Warnings) {
        let mut holders: HashMap<u64, usize> = HashMap::default();
        for number in self.steps().filter_map(|step| step.number) {
            *holders.entry(number).or_default() += 1;
        }
        let all = self.ranks.len();
        let shared = holders.values().filter(|&&ranks| ranks == all).count();
        if shared > 0 {
            for rank in &mut self.ranks {
                rank.steps.retain(|step| step.number.is_some_and(|it| holders[&it] == all));
            }
            if shared < holders.len() {
                let unshared = holders.len() - shared;
                warnings.add(format!("left out {unshared} step(s) that some ranks' traces lack"));
            }
        } else if !holders.is_empty() {
            warnings.add("the traces share no step; profile the same steps on every rank");
            self.is_matched = false;
        }
        let fewest = self.ranks.iter().map(|rank| rank.steps.len()).min().unwrap_or(0);
        self.ranks.iter_mut().for_each(|rank| rank.steps.truncate(fewest));
    }

    /// Gives a group to calls that name none: the ranks of one role, and one of their streams.
    fn group_by_role(&mut self) {
        let ranks: Vec<_> = self.ranks.iter().map(|rank| (rank.role(), rank.lanes())).collect();
        let mut lane_counts: HashMap<u64, HashSet<usize>> = HashMap::default();
        for (role, lanes) in &ranks {
            lane_counts.entry(*role).or_default().insert(lanes.len());
        }
        for (rank, (role, lanes)) in self.ranks.iter_mut().zip(&ranks) {
            let lanes_agree = lane_counts[role].len() == 1;
            for call in rank.steps.iter_mut().flat_map(|step| &mut step.calls) {
                let lane = lanes.get(&call.lane).filter(|_| lanes_agree).map_or(0, |&it| it as u64);
                call.arguments.group.get_or_insert(role.wrapping_add(lane));
            }
        }
    }

    /// Leaves out steps in which the members of a group have different numbers of its collectives.
    /// The profiler drops events when its buffers fill, and a lost call's time passes for compute.
    fn keep_whole_steps(&mut self, warnings: &mut Warnings) {
        if self.marked_steps().is_none() {
            return;
        }
        let stream = |call: &TracedCall| {
            let is_collective = !call.op.is_point_to_point() && call.op != Op::Other;
            is_collective.then_some((call.arguments.group, call.op))
        };
        let places = self.ranks[0].steps.len();
        let (mut first_counts, mut is_broken) = (HashMap::default(), vec![false; places]);
        for rank in &self.ranks {
            let mut counts: HashMap<_, BTreeMap<usize, usize>> = HashMap::default();
            for (at, step) in rank.steps.iter().enumerate() {
                for stream in step.calls.iter().filter_map(stream) {
                    *counts.entry(stream).or_default().entry(at).or_default() += 1;
                }
            }
            for (stream, own) in counts {
                let first = first_counts.entry(stream).or_insert_with(|| own.clone());
                for &at in own.keys().chain(first.keys()) {
                    is_broken[at] |= own.get(&at) != first.get(&at);
                }
            }
        }
        let broken = (0..places).filter(|&at| is_broken[at]);
        let numbers = some_of(broken.filter_map(|at| self.ranks[0].steps[at].number));
        let why =
            "the ranks' traces hold different numbers of calls, as when the profiler loses some";
        if numbers.is_empty() {
            return;
        }
        if self.with_calls().iter().all(|&at| is_broken[at]) {
            warnings.add(format!("in every step {why}"));
            self.is_matched = false;
        } else {
            warnings.add(format!("left out step {numbers}, in which {why}"));
            for rank in &mut self.ranks {
                let mut is_broken = is_broken.iter();
                rank.steps.retain(|_| is_broken.next() == Some(&false));
            }
        }
    }

    /// Moves each step up to the one before. All ranks move by the same time, so that who arrives
    /// last, and by how much, stays as it was.
    fn close_gaps(&mut self, warnings: &mut Warnings) {
        let gap_s = |at: usize| {
            let pairs = || self.across(at - 1).zip(self.across(at));
            let between_marks_s = median(pairs().map(|(last, next)| next.from_s - last.to_s));
            let between_calls_s = |(last, next): (&Step, &Step)| {
                let start_s = next.calls.iter().map(|call| call.start_s).reduce(f64::min)?;
                Some(start_s - last.calls.iter().map(end_s).reduce(f64::max)?)
            };
            let most_s = pairs().filter_map(between_calls_s).fold(f64::MAX, f64::min);
            between_marks_s.unwrap_or(0.0).min(most_s).max(0.0)
        };
        let gaps_s: Vec<f64> = (1..self.ranks[0].steps.len()).map(gap_s).collect();
        for rank in &mut self.ranks {
            let mut by_s = 0.0;
            for (step, gap_s) in rank.steps.iter_mut().skip(1).zip(&gaps_s) {
                by_s += gap_s;
                step.calls.iter_mut().for_each(|call| call.start_s -= by_s);
            }
        }
        let cut_s: f64 = gaps_s.iter().filter(|&&gap_s| gap_s >= NOTABLE_GAP_S).sum();
        if cut_s > 0.0 {
            warnings.add(format!(
                "cut out {cut_s:.1} s between the profiled steps, so times count those steps only"
            ));
        }
    }

    /// Numbers the calls, hands them to the recording, and says who waited in them.
    pub fn store(&self, builder: &mut Builder) -> Result<Waits, String> {
        let (places, is_marked) = (self.with_calls(), self.marked_steps().is_some());
        let mut waits = Waits::default();
        for rank in &self.ranks {
            let spent = places.iter().map(|&at| rank.steps[at].spent).collect();
            waits.add_rank(rank.number, &rank.host, rank.role(), spent);
            let (is_numbered, mut counts) = (rank.is_numbered(), HashMap::default());
            for (step, &at) in (0..).zip(&places) {
                for call in &rank.steps[at].calls {
                    let Arguments { group, group_size, group_rank, peer, seq, bytes, .. } =
                        call.arguments;
                    let (group, op) = (group.unwrap_or_default(), call.op);
                    let count =
                        counts.entry((group, op, peer)).and_modify(|n| *n += 1).or_insert(0);
                    let seq =
                        seq.filter(|_| is_numbered && !op.is_point_to_point()).unwrap_or(*count);
                    let stream = Stream {
                        group,
                        op,
                        peer,
                        group_rank,
                        group_size,
                        has_starts: true,
                        is_from_hook: false,
                    };
                    waits.add_call(&stream, seq, call.duration_s);
                    let id = ProcessId::Rank(rank.number);
                    let place = builder.stream(&rank.host, Job::default(), id, stream)?;
                    let TracedCall { start_s, duration_s, .. } = *call;
                    let timing = Timing::Finished { start_s, duration_s };
                    builder.call(place, seq, bytes, is_marked.then_some(step), timing)?;
                }
            }
        }
        Ok(waits)
    }
}
