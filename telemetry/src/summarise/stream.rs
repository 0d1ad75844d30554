//! One process's calls of one kind in one group: their rhythm and their speed.

use super::cycle::{self, Beat, Cycle, Mark};
use crate::report::Position;
use crate::sample::{Call, Op};

/// Room for four steps of a thousand buckets.
const MAX_BEATS: usize = 4096;
/// The least history that is kept, and all that is of sends and receives.
const MIN_BEATS: usize = 256;
/// Once the cycle is known, this many are kept to find it again from.
const KEPT_CYCLES: usize = 10;
/// Smaller messages carry a loss or a flag, often at a longer interval than the step.
const MIN_LARGE_BYTES: u64 = 1024;
/// So do those this many times smaller than their stream's largest: 12 KiB beside DDP's 25 MiB.
const SMALL_RATIO: u64 = 2048;
/// A cycle that holds is checked at doubling intervals, up to this.
const MAX_REVIEW_S: f64 = 120.0;
/// One that is not known yet is sought each time the history has grown by this fraction.
const SEARCH_GROWTH: u64 = 8;
/// A pause of under this share of the history is none of the first few forward passes.
const LEAST_PAUSE_SHARE: f32 = 0.01;
/// Twice NVLink 5's 1.8 TB/s. A quicker call is a receive that found its data there already.
const MAX_BYTES_PER_S: f32 = 3.6e12;

/// A finished call, as a stream takes it.
pub struct Finished {
    pub seq: u64,
    pub start_s: f64,
    pub end_s: f64,
    pub bytes: Option<u64>,
    /// The calls that went unseen just before it.
    pub lost: u64,
    /// How many large calls the rank made before it, in all streams.
    pub rank_calls: u64,
}

pub struct Stream {
    pub group: u64,
    pub op: Op,
    pub peer: Option<u32>,
    pub group_rank: Option<u32>,
    pub group_size: Option<u32>,
    /// Whether the group's other kinds of call are known to be numbered apart.
    pub has_own_numbers: bool,
    /// The latest call entered.
    pub reached: u64,
    /// The number and the end of the latest finished call.
    last: Option<(u64, f64)>,
    pub largest_bytes: Option<u64>,
    /// The calls that have a beat: the large ones, or all where none is. Lost ones count.
    pub count: u64,
    /// When the first and the latest of them ended.
    pub ends_s: Option<[f64; 2]>,
    pub shortest_s: f32,
    rank_calls: u64,
    beats: Vec<Beat>,
    /// With the remainder, by its length, of the `count` at which a step's last call comes.
    cycle: Option<(Cycle, u64)>,
    /// The `count` at which a step did not begin where it should.
    broken_at: Option<u64>,
    search_at: u64,
    /// Whether a call has come that does not fit the cycle.
    is_in_doubt: bool,
    /// The bytes and seconds of its quickest large call since the last report. Of receives it is of
    /// all, because one that is posted while its data arrives is shorter than the transfer.
    quickest: (f32, f32),
}

impl Stream {
    pub fn new(call: &Call) -> Self {
        Stream {
            group: call.group,
            op: call.op,
            peer: call.peer,
            group_rank: call.group_rank,
            group_size: call.group_size,
            has_own_numbers: false,
            reached: call.seq,
            last: None,
            largest_bytes: None,
            count: 0,
            ends_s: None,
            shortest_s: f32::INFINITY,
            rank_calls: 0,
            beats: Vec::new(),
            cycle: None,
            broken_at: None,
            search_at: 0,
            is_in_doubt: false,
            quickest: (0.0, 0.0),
        }
    }

    pub fn holds(&self, call: &Call) -> bool {
        self.group == call.group && self.op == call.op && self.peer == call.peer
    }

    /// Whether it is another kind of collective than `op` in `group`.
    pub fn shares_group(&self, group: u64, op: Op) -> bool {
        self.group == group && self.op != op && !self.op.is_point_to_point()
    }

    pub fn last_seq(&self) -> Option<u64> {
        self.last.map(|(seq, _)| seq)
    }

    pub fn last_end_s(&self) -> Option<f64> {
        self.last.map(|(_, end_s)| end_s)
    }

    pub fn position(&self) -> Position {
        Position { group: self.group, op: self.op.into(), seq: self.reached }
    }

    /// Whether a call of this size carries gradients, weights or activations.
    pub fn is_large(&self, bytes: Option<u64>) -> bool {
        let least = MIN_LARGE_BYTES.max(self.largest_bytes.unwrap_or(0) / SMALL_RATIO);
        self.op != Op::Barrier && bytes.is_none_or(|bytes| bytes >= least)
    }

    pub fn has_large_calls(&self) -> bool {
        self.is_large(self.largest_bytes)
    }

    /// The mean time from one beat to the next.
    pub fn call_s(&self) -> Option<f64> {
        let [first_s, last_s] = self.ends_s?;
        (self.count > 1).then(|| (last_s - first_s) / (self.count - 1) as f64)
    }

    pub fn cycle(&self) -> Option<Cycle> {
        self.cycle.map(|(cycle, _)| cycle)
    }

    pub fn cycle_s(&self) -> Option<f64> {
        Some(self.call_s()? * self.cycle()?.calls as f64)
    }

    /// Whether the call that brought `count` is the last of a step.
    pub fn ends_step(&self, count: u64) -> bool {
        self.broken_at.is_none_or(|broken_at| count < broken_at)
            && self.cycle.is_some_and(|(cycle, last)| count % cycle.calls as u64 == last)
    }

    /// Takes a call. Returns whether it has a beat.
    pub fn finish(&mut self, call: &Finished) -> bool {
        let had_large_calls = self.has_large_calls();
        self.largest_bytes = self.largest_bytes.max(call.bytes);
        self.last = Some((call.seq.max(self.last_seq().unwrap_or(0)), call.end_s));
        self.reached = self.reached.max(call.seq);
        if self.has_large_calls() && !had_large_calls {
            (self.ends_s, self.count, self.cycle, self.search_at) = (None, 0, None, 0);
            self.beats.clear();
        }
        let has_beat = self.is_large(call.bytes) || !self.has_large_calls();
        if has_beat {
            self.beat(call);
            let duration_s = (call.end_s - call.start_s) as f32;
            self.shortest_s = self.shortest_s.min(duration_s);
            // Smaller calls spend more of their time on latency.
            let sized =
                call.bytes.filter(|&bytes| Some(bytes.saturating_mul(2)) >= self.largest_bytes);
            if let Some(bytes) = sized
                .map(|bytes| bytes as f32)
                .filter(|&bytes| bytes < MAX_BYTES_PER_S * duration_s)
            {
                let (known, known_s) = self.quickest;
                if self.op == Op::Recv {
                    self.quickest = (known + bytes, known_s + duration_s);
                } else if bytes * known_s >= known * duration_s {
                    self.quickest = (bytes, duration_s);
                }
            }
        }
        has_beat
    }

    /// Its best rate since this was last asked, or zero.
    pub fn take_bytes_per_s(&mut self) -> f32 {
        let (bytes, seconds) = std::mem::take(&mut self.quickest);
        Some(bytes / seconds).filter(|rate| rate.is_finite()).unwrap_or(0.0)
    }

    /// Forgets one call that was taken for lost and has only been overtaken.
    pub fn found_again(&mut self) {
        self.count = self.count.saturating_sub(1);
        if let Some(lost) = self.beats.iter().rposition(|beat| beat.bytes == 0) {
            self.beats.remove(lost);
        }
    }

    fn beat(&mut self, call: &Finished) {
        let others = call.rank_calls
            - std::mem::replace(&mut self.rank_calls, call.rank_calls + 1).min(call.rank_calls);
        let Some([first_s, last_s]) = self.ends_s else {
            (self.ends_s, self.count) = (Some([call.end_s; 2]), 1);
            return;
        };
        self.ends_s = Some([first_s, call.end_s]);
        let lost = call.lost.min(MAX_BEATS as u64);
        let share = 1.0 / (lost + 1) as f32;
        let beat = Beat {
            interval_s: (call.end_s - last_s) as f32 * share,
            gap_s: (call.start_s - last_s).max(0.0) as f32 * share,
            bytes: call.bytes.map_or(0, |bytes| (bytes ^ (bytes >> 32)) as u32),
            others: others.try_into().unwrap_or(u16::MAX),
        };
        self.beats.extend(std::iter::repeat_n(Beat { bytes: 0, ..beat }, lost as usize));
        self.beats.push(beat);
        self.count += lost + 1;
        self.check_cycle(beat, lost);

        let keep = match self.cycle() {
            _ if self.op.is_point_to_point() => MIN_BEATS,
            Some(Cycle { calls: calls @ 2.., .. }) => {
                (KEPT_CYCLES * calls).clamp(MIN_BEATS, MAX_BEATS)
            }
            _ => MAX_BEATS,
        };
        if self.beats.len() > keep + MIN_BEATS / 2 {
            self.beats.drain(..self.beats.len() - keep);
        }
    }

    fn check_cycle(&mut self, beat: Beat, lost: u64) {
        let Some(cycle) = self.cycle().filter(|_| lost == 0) else { return };
        if cycle.mark == Mark::EveryCall {
            let usual_s = self.call_s().unwrap_or(0.0) as f32;
            self.is_in_doubt |= beat.interval_s > cycle::LONG_PAUSE_RATIO * usual_s
                && beat.interval_s > LEAST_PAUSE_SHARE * self.beats.len() as f32 * usual_s;
        } else if self.ends_step(self.count - 1) && !cycle.begins_at(&self.beats) {
            (self.broken_at, self.is_in_doubt) = (Some(self.count), true);
        }
    }

    /// Looks for the cycle again, if that is due. Only a stream that `may_end_steps` is in a hurry.
    pub fn review(&mut self, may_end_steps: bool) {
        let is_due = self.count >= self.search_at || (may_end_steps && self.is_in_doubt);
        let Some(call_s) = self.call_s().filter(|_| is_due) else { return };
        let found = cycle::find(&self.beats).map(|cycle| {
            let after_last = (self.beats.len() - cycle.first) as u64;
            (cycle, self.count.saturating_sub(after_last) % cycle.calls as u64)
        });
        // A mark that has held so far is not given up for the lack of one, until long after it broke.
        let has_mark = |cycle: Option<(Cycle, u64)>| cycle.is_some_and(|(c, _)| c.calls > 1);
        let patience = self.cycle().map_or(0, |cycle| (KEPT_CYCLES * cycle.calls) as u64);
        let given_up = self.broken_at.is_some_and(|count| self.count > count + patience);
        if has_mark(found) || !has_mark(self.cycle) || given_up {
            (self.cycle, self.broken_at) = (found, None);
        }
        self.is_in_doubt = self.broken_at.is_some();
        let is_sought =
            self.cycle.is_none() || (self.beats.len() < MIN_BEATS && !has_mark(self.cycle));
        let wait = if is_sought && may_end_steps {
            self.beats.len() as u64 / SEARCH_GROWTH
        } else {
            self.count
        };
        self.search_at = self.count + wait.min((MAX_REVIEW_S / call_s) as u64).max(1);
    }
}
