//! Splits one process's time into its own and its calls', and chooses the streams that give rows.

use super::durations::DurationSampler;
use super::stream::{Clocks, Stream};
use crate::report::{Neighbour, Position, Rank};
use crate::sample::{Call, Op, ProcessId, Timing};
use crate::wire::MAX_STREAMS;

/// Calls are held and sorted by their ends, at most this many at a time.
const MAX_PENDING: usize = 4096;
const MAX_OPEN: usize = 64;
/// The groups that give rows. The analyzer picks the one that holds the rank's peers.
const MAX_TRACKS: usize = 5;
/// A rank that has finished no call for this long says where it is.
const QUIET_S: f64 = 10.0;
/// A stream that has been unused for this long is forgotten.
const FORGET_AFTER_S: f64 = 600.0;
/// Smaller messages carry a loss or a flag, often at a longer interval than the step.
const MIN_STEP_BYTES: u64 = 1024;
const MAX_DURATION_S: f64 = 86_400.0;
/// How far back overlapping calls are remembered, in separate busy stretches.
const MAX_STRETCHES: usize = 256;

#[derive(Default)]
pub struct RankState {
    pub ended: bool,
    /// Finished calls with their starts and durations.
    pending: Vec<(Call, f64, f64)>,
    open: Vec<(Position, Option<u32>, f64)>,
    streams: Vec<Stream>,
    clocks: Option<Clocks>,
    /// The latest stretches of time outside any call, for calls that turn out to span them.
    gaps: Vec<(f64, f64)>,
    lossy: bool,
    durations: DurationSampler,
    last_seen_s: Option<f64>,
}

impl RankState {
    /// Whether the call could be taken.
    pub fn push(&mut self, call: &Call) -> bool {
        let call = &Call { peer: call.peer.filter(|_| call.op.is_point_to_point()), ..*call };
        let sound = |duration_s: f64| (0.0..=MAX_DURATION_S).contains(&duration_s);
        if !call.timing.known_at_s().is_finite() {
            return false;
        }
        match call.timing {
            Timing::Entered { start_s } => return self.enter(call, start_s),
            Timing::Finished { start_s, duration_s } if sound(duration_s) => {
                self.pending.push((*call, start_s, duration_s));
                if self.pending.len() >= MAX_PENDING {
                    self.settle();
                }
            }
            Timing::DurationOnly { duration_s, .. } if sound(duration_s) => {
                self.durations.push(call, duration_s)
            }
            _ => return false,
        }
        let known_at_s = call.timing.known_at_s();
        self.last_seen_s =
            Some(self.last_seen_s.map_or(known_at_s, |last_s| last_s.max(known_at_s)));
        true
    }

    fn stream(&mut self, call: &Call) -> Option<usize> {
        self.streams.iter().position(|stream| stream.holds(call)).or_else(|| {
            (self.streams.len() < MAX_STREAMS).then(|| {
                self.streams.push(Stream::new(call));
                self.streams.len() - 1
            })
        })
    }

    fn enter(&mut self, call: &Call, start_s: f64) -> bool {
        if self.open.len() >= MAX_OPEN {
            self.settle();
        }
        let Some(index) = self.stream(call).filter(|_| self.open.len() < MAX_OPEN) else {
            return false;
        };
        self.streams[index].reached = self.streams[index].reached.max(call.seq);
        self.open.push((
            Position { group: call.group, op: call.op.into(), seq: call.seq },
            call.peer,
            start_s,
        ));
        self.last_seen_s.get_or_insert(start_s);
        true
    }

    /// Plays the pending calls in the order of their ends.
    fn settle(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.sort_by(|a, b| (a.1 + a.2).total_cmp(&(b.1 + b.2)).then(a.0.seq.cmp(&b.0.seq)));
        for (call, start_s, duration_s) in &pending {
            self.finish(call, *start_s, *duration_s);
        }
        let streams = &self.streams;
        self.open.retain(|(call, peer, _)| {
            let stream = streams
                .iter()
                .find(|s| (s.group, s.op.into(), s.peer) == (call.group, call.op, *peer));
            stream.is_some_and(|stream| stream.last_seq().is_none_or(|last| last < call.seq))
        });
    }

    fn finish(&mut self, call: &Call, start_s: f64, duration_s: f64) {
        let Some(index) = self.stream(call) else { return self.advance(call, start_s, duration_s) };
        let end_s = start_s + duration_s;
        match self.streams[index].ends {
            // A repeated row, or a call that overtook the one before it.
            Some([_, (last, _)]) if call.seq <= last && (last - call.seq < 64 && call.seq > 0) => {
                return self.advance(call, start_s, duration_s);
            }
            Some([_, (last, last_s)]) if call.seq <= last => {
                if end_s <= last_s {
                    return;
                }
                self.streams[index] = Stream::new(call);
            }
            Some([_, (last, _)]) if call.seq > last + 1 => {
                // Some libraries number all of a group's collectives together.
                let numbers_before = |other: &Stream| {
                    other.group == call.group
                        && other.op != call.op
                        && other.last_seq() == Some(call.seq - 1)
                };
                self.lossy |=
                    call.op.is_point_to_point() || !self.streams.iter().any(numbers_before);
            }
            _ => {}
        }
        self.advance(call, start_s, duration_s);
        if let Some(clocks) = &self.clocks {
            self.streams[index].finish(call, start_s, duration_s, clocks);
        }
    }

    /// Moves the clocks to the call's end. Time that several calls cover counts once.
    fn advance(&mut self, call: &Call, start_s: f64, duration_s: f64) {
        let end_s = start_s + duration_s;
        let clocks = self.clocks.get_or_insert(Clocks { now_s: start_s, ..Clocks::default() });
        let mut busy_s = (end_s - clocks.now_s.max(start_s)).max(0.0);
        if start_s > clocks.now_s {
            clocks.own_s += start_s - clocks.now_s;
            if self.gaps.len() >= MAX_STRETCHES {
                self.gaps.drain(..MAX_STRETCHES / 2);
            }
            self.gaps.push((clocks.now_s, start_s));
        } else if end_s >= clocks.now_s {
            while let Some((from_s, to_s)) = self.gaps.pop_if(|gap| gap.1 > start_s) {
                let covered_s = to_s - from_s.max(start_s);
                clocks.own_s -= covered_s;
                busy_s += covered_s;
                if from_s < start_s {
                    self.gaps.push((from_s, start_s));
                }
            }
        }
        let exchanges = call.op.is_point_to_point() || call.op == Op::AllToAll;
        *(if exchanges { &mut clocks.exchange_s } else { &mut clocks.collective_s }) += busy_s;
        clocks.calls += u64::from(end_s > clocks.now_s || duration_s > 0.0);
        clocks.now_s = clocks.now_s.max(end_s);
    }

    /// The streams that can mark steps, by index, with their periods in seconds.
    fn step_markers(&self) -> Vec<(usize, f64)> {
        let busy_s: f64 = self.streams.iter().map(|stream| stream.busy_s).sum();
        let collective =
            |stream: &Stream| !stream.op.is_point_to_point() && stream.op != Op::Barrier;
        let weighty = |stream: &Stream| {
            let large = stream.largest_bytes.is_none_or(|bytes| bytes >= MIN_STEP_BYTES);
            collective(stream) && large && stream.count >= 3 && stream.busy_s >= 0.002 * busy_s
        };
        let tests: [&dyn Fn(&Stream) -> bool; 3] = [&weighty, &collective, &|_| true];
        let passing = |test: &dyn Fn(&Stream) -> bool| -> Vec<_> {
            let streams = self
                .streams
                .iter()
                .enumerate()
                .filter(|(_, stream)| test(stream) && self.in_use(stream));
            streams.filter_map(|(index, stream)| Some((index, stream.period_s()?))).collect()
        };
        tests.into_iter().map(passing).find(|markers| !markers.is_empty()).unwrap_or_default()
    }

    /// Whether the stream has kept up with the others: start-up broadcasts do not.
    fn in_use(&self, stream: &Stream) -> bool {
        let Some((clocks, [(_, first_s), (_, last_s)])) = self.clocks.zip(stream.ends) else {
            return false;
        };
        clocks.now_s - last_s <= (last_s - first_s).max(stream.period_s().unwrap_or(0.0) * 3.0)
    }

    /// Gives rows to one stream in each of the groups with the longest periods. Returns the step.
    fn choose_tracks(&mut self, mut markers: Vec<(usize, f64)>) -> f64 {
        let Some(step_s) = markers.iter().map(|marker| marker.1).reduce(f64::max) else {
            return 0.0;
        };
        // Ranks must choose alike, so periods are compared coarsely and ties go by kind and size.
        markers.sort_by_key(|&(index, period_s)| {
            let stream = &self.streams[index];
            (
                (step_s / period_s).log2().round() as i32,
                stream.op,
                std::cmp::Reverse(stream.largest_bytes),
            )
        });
        let mut chosen: Vec<usize> = Vec::new();
        for (index, _) in markers {
            let is_new =
                chosen.iter().all(|&other| self.streams[other].group != self.streams[index].group);
            if is_new && chosen.len() < MAX_TRACKS {
                chosen.push(index);
            }
        }
        for (index, stream) in self.streams.iter_mut().enumerate() {
            let too_young_to_tell = stream.count < 3 && !stream.op.is_point_to_point();
            stream.set_rows((chosen.contains(&index) || too_young_to_tell).then_some(step_s));
        }
        step_s
    }

    /// The rank's pipeline neighbours, and the groups in which it exchanges with everyone.
    fn partners(&self) -> (Vec<Neighbour>, Vec<u64>) {
        let in_use = |op: Op| {
            self.streams.iter().filter(move |stream| stream.op == op && self.in_use(stream))
        };
        let mut all_to_all: Vec<u64> = in_use(Op::AllToAll).map(|stream| stream.group).collect();
        let mut neighbours = Vec::new();
        for send in in_use(Op::Send) {
            if in_use(Op::Send).filter(|other| other.group == send.group).count() > 2 {
                all_to_all.push(send.group);
            } else if let Some(peer) =
                send.peer.filter(|_| in_use(Op::Recv).any(|recv| recv.peer == send.peer))
            {
                neighbours.push(Neighbour { group: send.group, peer, group_rank: send.group_rank });
            }
        }
        all_to_all.sort_unstable();
        all_to_all.dedup();
        (neighbours, all_to_all)
    }

    /// A hash of the kinds and rough sizes of the calls that mark steps.
    fn pattern(&self, markers: &[(usize, f64)]) -> u32 {
        let part = |&(index, _): &(usize, f64)| {
            let stream = &self.streams[index];
            let size = stream.largest_bytes.and_then(u64::checked_ilog2).unwrap_or(0);
            let bits = (stream.op as u64) << 8 | u64::from(size);
            (bits.pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
        };
        markers.iter().map(part).fold(0, u32::wrapping_add)
    }

    pub fn cut(&mut self, id: ProcessId, gpu: Option<u32>, now_s: f64) -> Rank {
        self.settle();
        if let Some(clocks) = self.clocks {
            let recent = |[_, (_, last_s)]: [(u64, f64); 2]| clocks.now_s - last_s < FORGET_AFTER_S;
            self.streams.retain(|stream| stream.ends.is_none_or(recent));
        }
        self.streams.iter_mut().for_each(Stream::review_period);
        let markers = self.step_markers();
        let pattern = self.pattern(&markers);
        let step_s = self.choose_tracks(markers);
        let (neighbours, all_to_all_groups) = self.partners();
        let quiet_s = self.last_seen_s.map_or(0.0, |last_s| (now_s - last_s).clamp(0.0, 1e9));
        let quiet = quiet_s >= QUIET_S && !self.ended;
        let oldest_open = self.open.iter().min_by(|a, b| a.2.total_cmp(&b.2));
        let (ProcessId::Rank(number) | ProcessId::Pid(number)) = id;
        Rank {
            number,
            is_pid: matches!(id, ProcessId::Pid(_)),
            gpu,
            neighbours,
            all_to_all_groups,
            quiet_s: quiet_s as f32,
            stuck_in: oldest_open.filter(|_| quiet).map(|open| open.0),
            reached: self.streams.iter().filter(|_| quiet).map(Stream::position).collect(),
            lossy: self.lossy,
            pattern,
            durations: self.durations.cut(),
            tracks: self
                .streams
                .iter_mut()
                .filter_map(|stream| stream.cut(step_s, now_s))
                .collect(),
        }
    }
}
