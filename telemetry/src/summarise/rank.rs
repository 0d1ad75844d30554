//! Puts one process's calls in order, finds where its steps end, and says what it waits in.

use super::durations::DurationSampler;
use super::numbering::{self, MAX_OVERTAKEN};
use super::rows::{Lane, Rows};
use super::step::StepCall;
use super::stream::{Finished, Stream};
use super::untimed::UntimedCalls;
use super::{marker, partners};
use crate::report::{Hook, Position, Rank, Untimed};
use crate::sample::{Call, Op, ProcessId, Timing};
use crate::wire::MAX_STREAMS;

/// Calls are held and sorted by their ends, at most this many at a time.
const MAX_PENDING: usize = 4096;
/// The most calls in one step, or in the first three: a thousand a second in a step of two minutes.
const MAX_STEP_CALLS: usize = 1 << 17;
const MAX_OPEN: usize = 64;
/// Sends and receives leave this share of the streams and open calls to collectives.
const FOR_COLLECTIVES: f64 = 0.25;
/// A rank that has finished no call for this long says where it is.
const QUIET_S: f64 = 10.0;
/// A stream that has been unused for this long is forgotten, and so is a loss.
const FORGET_AFTER_S: f64 = 600.0;
/// A stream is in use until it has been silent for this many of its cycles.
const SILENT_CYCLES: f64 = 3.0;
const MAX_DURATION_S: f64 = 86_400.0;

struct Pending {
    call: Call,
    start_s: f64,
    end_s: f64,
    step: Option<u64>,
}

/// A call that has been entered.
struct Open {
    position: Position,
    peer: Option<u32>,
    bytes: Option<u64>,
    start_s: f64,
}

#[derive(Default)]
pub struct RankState {
    pub ended: bool,
    pending: Vec<Pending>,
    open: Vec<Open>,
    streams: Vec<Stream>,
    /// Groups in which sends and receives make up all-to-all exchanges.
    exchange_groups: Vec<u64>,
    /// The calls since the end of the latest step, in the order of their ends.
    calls: Vec<StepCall>,
    large_calls: u64,
    /// The stream that ended the latest step, and its `count` then.
    step_end: Option<(usize, u64)>,
    /// The latest step that the source has named.
    step: Option<u64>,
    rows: Rows,
    lost_s: Option<f64>,
    durations: DurationSampler,
    last_seen_s: Option<f64>,
    /// A `last_seen_s` that lay ahead of the clock, and the first cut that found it.
    ahead: Option<(f64, f64)>,
    untimed: Option<UntimedCalls>,
    /// What the PyTorch hook has noted since the last cut.
    hook: Option<Box<Hook>>,
}

/// How many of `most` places sends and receives may take.
fn for_peers(most: usize) -> usize {
    most - (FOR_COLLECTIVES * most as f64) as usize
}

impl RankState {
    /// Whether the call could be taken.
    pub fn push(&mut self, call: &Call, step: Option<u64>) -> bool {
        let call = Call { peer: call.peer.filter(|_| call.op.is_point_to_point()), ..*call };
        let sound = |duration_s: f64| (0.0..=MAX_DURATION_S).contains(&duration_s);
        let known_at_s = call.timing.known_at_s();
        if !known_at_s.is_finite() {
            return false;
        }
        if self.untimed.is_some_and(|untimed| untimed.holds_at(known_at_s)) {
            return true;
        }
        match call.timing {
            Timing::Entered { start_s } => return self.enter(call, start_s),
            Timing::Finished { start_s, duration_s } if sound(duration_s) => {
                self.hold(Pending { call, start_s, end_s: known_at_s, step });
            }
            Timing::DurationOnly { duration_s, .. } if sound(duration_s) => {
                self.durations.push(&call, duration_s)
            }
            _ => return false,
        }
        self.last_seen_s = Some(self.last_seen_s.map_or(known_at_s, |s| s.max(known_at_s)));
        true
    }

    /// Whether the time is sound, as for [`Self::break_off`].
    pub fn note(&mut self, news: &Hook, now_s: f64) -> bool {
        let known = self.hook.get_or_insert_default();
        **known = Hook {
            steps: known.steps + news.steps,
            loader_s: known.loader_s + news.loader_s,
            collection_s: known.collection_s + news.collection_s,
            checkpoint_s: known.checkpoint_s + news.checkpoint_s,
            ..news.clone()
        };
        // A rank that never makes a call has been quiet since it began.
        self.last_seen_s = self.last_seen_s.or(now_s.is_finite().then_some(now_s));
        now_s.is_finite()
    }

    /// Whether the time is sound, as for [`Self::break_off`].
    pub fn lose_time(&mut self, why: Untimed, now_s: f64) -> bool {
        if now_s.is_finite() && why != Untimed::No {
            let untimed = Some(UntimedCalls::extend(self.untimed, why, now_s));
            *self = RankState { untimed, ended: self.ended, ..RankState::default() };
        }
        now_s.is_finite()
    }

    /// Forgets the times so far, so that no step is made of two clocks. Whether `now_s` is sound.
    pub fn break_off(&mut self, now_s: f64) -> bool {
        if now_s.is_finite() {
            self.start_again();
            (self.pending, self.open) = Default::default();
            self.last_seen_s = Some(now_s);
        }
        now_s.is_finite()
    }

    fn as_exchange(&self, call: Call) -> Call {
        if call.op.is_point_to_point() && self.exchange_groups.contains(&call.group) {
            Call { op: Op::AllToAll, peer: None, ..call }
        } else {
            call
        }
    }

    /// Keeps a call for the next sorting. The parts of an all-to-all become one call.
    fn hold(&mut self, mut next: Pending) {
        let op = next.call.op;
        next.call = self.as_exchange(next.call);
        if next.call.op != op {
            next.call.bytes = next.call.bytes.map(|bytes| if op == Op::Send { bytes } else { 0 });
            let is_whole = |whole: &&mut Pending| {
                (whole.call.group, whole.call.op) == (next.call.group, Op::AllToAll)
                    && (whole.call.seq == next.call.seq
                        || (next.start_s < whole.end_s && whole.start_s < next.end_s))
            };
            if let Some(whole) = self.pending.last_mut().filter(is_whole) {
                whole.start_s = whole.start_s.min(next.start_s);
                whole.end_s = whole.end_s.max(next.end_s);
                whole.call.seq = whole.call.seq.max(next.call.seq);
                whole.call.bytes =
                    whole.call.bytes.zip(next.call.bytes).map(|(a, b)| a.saturating_add(b));
                return;
            }
        }
        self.pending.push(next);
        if self.pending.len() >= MAX_PENDING {
            self.settle();
        }
    }

    /// The index of the call's stream, if there is room for it.
    fn stream(&mut self, call: &Call) -> Option<usize> {
        if let Some(index) = self.streams.iter().position(|stream| stream.holds(call)) {
            return Some(index);
        }
        let with_peers = self.streams.iter().filter(|stream| stream.op.is_point_to_point());
        let is_crowded =
            call.op.is_point_to_point() && with_peers.count() >= for_peers(MAX_STREAMS);
        if self.streams.len() < MAX_STREAMS && !is_crowded {
            self.streams.push(Stream::new(call));
            return Some(self.streams.len() - 1);
        }
        let can_go = |stream: &Stream| {
            self.is_forgotten(stream) && (!is_crowded || stream.op.is_point_to_point())
        };
        let index = self.streams.iter().position(can_go)?;
        self.streams[index] = Stream::new(call);
        self.rows.lanes.iter_mut().skip(index).take(1).for_each(|lane| *lane = Lane::default());
        Some(index)
    }

    fn is_forgotten(&self, stream: &Stream) -> bool {
        let silent_s = self.last_seen_s.zip(stream.last_end_s()).map(|(now_s, s)| now_s - s);
        silent_s > Some(FORGET_AFTER_S)
    }

    fn enter(&mut self, call: Call, start_s: f64) -> bool {
        let most = if call.op.is_point_to_point() { for_peers(MAX_OPEN) } else { MAX_OPEN };
        if self.open.len() >= most {
            self.settle();
        }
        let call = self.as_exchange(call);
        let Some(index) = self.stream(&call).filter(|_| self.open.len() < most) else {
            return false;
        };
        self.streams[index].reached = self.streams[index].reached.max(call.seq);
        let position = Position { group: call.group, op: call.op.into(), seq: call.seq };
        if !self.open.iter().any(|open| (open.position, open.peer) == (position, call.peer)) {
            self.open.push(Open { position, peer: call.peer, bytes: call.bytes, start_s });
        }
        self.last_seen_s.get_or_insert(start_s);
        true
    }

    /// Plays the pending calls in the order of their ends.
    fn settle(&mut self) {
        let mut pending = std::mem::take(&mut self.pending);
        let groups =
            partners::new_exchange_groups(&self.streams, pending.iter().map(|it| &it.call));
        if !groups.is_empty() && self.exchange_groups.len() < MAX_STREAMS {
            self.exchange_groups.extend(groups);
            self.start_again();
            pending.drain(..).for_each(|part| self.hold(part));
            pending = std::mem::take(&mut self.pending);
        }
        pending.sort_by(|a, b| a.end_s.total_cmp(&b.end_s).then(a.call.seq.cmp(&b.call.seq)));
        pending.drain(..).for_each(|next| self.finish(&next));
        self.pending = pending;
        let streams = &self.streams;
        self.open.retain(|Open { position: call, peer, .. }| {
            let stream = streams
                .iter()
                .find(|s| (s.group, s.op.into(), s.peer) == (call.group, call.op, *peer));
            stream.is_some_and(|stream| stream.last_seq().is_none_or(|last| last < call.seq))
        });
    }

    /// Forgets the rhythm of calls, which no longer holds.
    fn start_again(&mut self) {
        (self.streams, self.calls, self.rows) = Default::default();
        (self.step_end, self.step) = (None, None);
    }

    fn finish(&mut self, next: &Pending) {
        let &Pending { ref call, start_s, end_s, step } = next;
        let Some(index) = self.stream(call) else { return };
        let is_exchange = call.op == Op::AllToAll && self.exchange_groups.contains(&call.group);
        let lost = match self.streams[index].last_seq() {
            Some(last) if call.seq <= last => {
                let is_later = Some(start_s) >= self.streams[index].last_end_s();
                if is_later && (last - call.seq >= MAX_OVERTAKEN || (call.seq == 0 && last > 0)) {
                    self.start_again();
                    return self.finish(next);
                }
                let was_awaited = self.found_again(call);
                if !was_awaited && !is_later && !is_exchange {
                    // A repeated row.
                    return;
                }
                0
            }
            // Peers that have nothing to exchange are skipped, so their numbers drift apart.
            _ if is_exchange => 0,
            _ => numbering::lost_before(&mut self.streams, index, call.seq),
        };
        if lost > 0 {
            self.lost_s = Some(end_s);
        }
        let (seq, bytes, rank_calls) = (call.seq, call.bytes, self.large_calls);
        let stream = &mut self.streams[index];
        let has_beat = stream.finish(&Finished { seq, start_s, end_s, bytes, lost, rank_calls });
        let is_large = stream.is_large(bytes);
        self.large_calls += u64::from(is_large);

        if step > self.step {
            let ended = std::mem::replace(&mut self.step, step);
            self.calls.iter_mut().rev().take(1).for_each(|last| last.ends_step = ended);
        }
        if self.calls.len() >= MAX_STEP_CALLS {
            self.calls.drain(..MAX_STEP_CALLS / 2);
            self.step_end = None;
        }
        self.calls.push(StepCall {
            start_s,
            end_s,
            seq,
            count: if has_beat { stream.count } else { 0 },
            bytes: bytes.unwrap_or(0) as f32,
            lost: lost.min(MAX_OVERTAKEN) as u16,
            stream: index as u8,
            op: call.op,
            is_large,
            ends_step: None,
        });
    }

    /// Whether the call had been taken for lost when a later one overtook it.
    fn found_again(&mut self, call: &Call) -> bool {
        let streams = &mut self.streams;
        let mut latest = self.calls.iter_mut().rev().take(MAX_OVERTAKEN as usize);
        let skipped_it = |later: &&mut StepCall| {
            streams[usize::from(later.stream)].holds(call)
                && (later.seq.saturating_sub(later.lost.into())..later.seq).contains(&call.seq)
        };
        let Some(later) = latest.find(skipped_it) else { return false };
        (later.lost, later.count) = (later.lost - 1, later.count.saturating_sub(1));
        streams[usize::from(later.stream)].found_again();
        self.lost_s = None;
        true
    }

    /// The indices of the streams that have kept up with the others: start-up broadcasts do not.
    fn in_use(&self) -> Vec<usize> {
        let goes_on = |stream: &Stream| {
            let (now_s, [first_s, last_s]) = self.last_seen_s.zip(stream.ends_s)?;
            let cycles_s = SILENT_CYCLES * stream.cycle_s().or(stream.call_s())?;
            Some(now_s - last_s <= (last_s - first_s).min(FORGET_AFTER_S).max(cycles_s))
        };
        (0..self.streams.len()).filter(|&at| goes_on(&self.streams[at]) == Some(true)).collect()
    }

    /// Hands each step that has ended to the rows: as the source names them, else as `marker` does.
    fn end_steps(&mut self, marker: Option<usize>) {
        let mut from = 0;
        for at in 0..self.calls.len() {
            let last = self.calls[at];
            let (index, is_named) = (usize::from(last.stream), self.step.is_some());
            let is_marked = || {
                marker == Some(index) && last.count > 0 && self.streams[index].ends_step(last.count)
            };
            if self.rows.is_full()
                || !(if is_named { last.ends_step.is_some() } else { is_marked() })
            {
                continue;
            }
            let calls = self.streams[index].cycle().map_or(0, |cycle| cycle.calls as u64);
            let before = self.step_end.replace((index, last.count));
            let whole = before.is_some_and(|before| {
                is_named || before == (index, last.count.wrapping_sub(calls))
            });
            self.rows.counts_steps = is_named && self.hook.is_some();
            self.rows.end_step(&self.streams, &mut self.calls[from..=at], last, whole);
            from = at + 1;
        }
        self.calls.drain(..from);
    }

    /// A hash of the kinds and rough sizes of the large collectives in every step.
    fn pattern(&self) -> u32 {
        let in_every_step = |(stream, lane): &(&Stream, &Lane)| {
            !stream.op.is_point_to_point()
                && stream.has_large_calls()
                && lane.is_regular(self.rows.steps)
        };
        let part = |(stream, _): (&Stream, &Lane)| {
            let size = stream.largest_bytes.and_then(u64::checked_ilog2).unwrap_or(0);
            let bits = (stream.op as u64) << 8 | u64::from(size);
            (bits.pow(2).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
        };
        let streams = self.streams.iter().zip(&self.rows.lanes);
        streams.filter(in_every_step).map(part).fold(0, u32::wrapping_add)
    }

    pub fn groups(&self) -> impl Iterator<Item = u64> {
        self.streams.iter().map(|stream| stream.group)
    }

    /// For how long no call has finished. One from the future finished by the time it was given.
    fn quiet_s(&mut self, now_s: f64) -> f64 {
        let Some(last_s) = self.last_seen_s else { return 0.0 };
        let known = self.ahead.filter(|&(ahead_s, _)| ahead_s == last_s);
        self.ahead = known.or((last_s > now_s).then_some((last_s, now_s)));
        (now_s - self.ahead.map_or(last_s, |(_, found_s)| found_s)).clamp(0.0, 1e9)
    }

    pub fn cut(&mut self, id: ProcessId, gpu: Option<u32>, now_s: f64) -> Rank {
        let (ProcessId::Rank(number) | ProcessId::Pid(number)) = id;
        let is_pid = matches!(id, ProcessId::Pid(_));
        if let Some(untimed) = self.untimed.filter(|untimed| untimed.holds_at(now_s)) {
            return Rank { number, is_pid, gpu, untimed: untimed.why.into(), ..Rank::default() };
        }
        self.settle();
        let in_use = self.in_use();
        let used = || in_use.iter().map(|&at| &self.streams[at]);
        let (neighbours, all_to_all_groups) =
            (partners::neighbours(used()), partners::all_to_all_groups(used()));
        let micro_batch_s = partners::micro_batch_s(used(), &neighbours);
        let marker = match self.step {
            None => marker::choose(
                &mut self.streams,
                &in_use,
                micro_batch_s,
                self.step_end.map(|end| end.0),
            ),
            Some(_) => None,
        };
        if let Some(last) = self.calls.last_mut().filter(|_| self.ended) {
            last.ends_step = self.step;
        }
        self.end_steps(marker);

        let quiet_s = self.quiet_s(now_s);
        let quiet = quiet_s >= QUIET_S && !self.ended;
        let oldest_open = self.open.iter().min_by(|a, b| a.start_s.total_cmp(&b.start_s));
        let hook = self.hook.as_mut().map(|known| {
            let (open_call, open_bytes) = oldest_open.map(|it| (it.position, it.bytes)).unzip();
            let sent = Hook { open_call, open_bytes: open_bytes.flatten(), ..(**known).clone() };
            (known.steps, known.loader_s, known.collection_s, known.checkpoint_s) =
                Default::default();
            Box::new(sent)
        });
        let says_where = quiet || (hook.is_some() && oldest_open.is_some());
        let known = self.streams.iter().filter(|stream| says_where && !self.is_forgotten(stream));
        Rank {
            number,
            is_pid,
            untimed: Untimed::No.into(),
            gpu,
            neighbours,
            all_to_all_groups,
            quiet_s: quiet_s as f32,
            stuck_in: oldest_open.filter(|_| quiet).map(|open| open.position),
            stuck_in_group: String::new(),
            reached: known.map(Stream::position).collect(),
            lossy: self.lost_s.is_some_and(|lost_s| now_s - lost_s < FORGET_AFTER_S),
            pattern: self.pattern(),
            durations: self.durations.cut(),
            transfers: partners::transfers(&mut self.streams, &self.rows),
            tracks: self.rows.cut(now_s),
            hook,
        }
    }
}
