//! One process's calls of one kind in one group: their rhythm, and the rows cut at their ends.

use super::period::{self, Beat};
use crate::report::{Position, Track};
use crate::sample::{Call, Op};

/// Room for three steps of 680 calls.
const MAX_BEATS: usize = 2048;
/// The history that is enough once the period is known.
const SETTLED_BEATS: usize = 192;
/// Rows last at least this long, which bounds a report however fast the calls come.
const MIN_ROW_S: f64 = 0.2;
const MAX_ROWS: usize = 128;

/// A process's running totals at one moment.
#[derive(Clone, Copy, Default)]
pub struct Clocks {
    pub now_s: f64,
    pub own_s: f64,
    pub collective_s: f64,
    pub exchange_s: f64,
    pub calls: u64,
}

pub struct Stream {
    pub group: u64,
    pub op: Op,
    pub peer: Option<u32>,
    pub group_rank: Option<u32>,
    group_size: Option<u32>,
    /// The latest call entered.
    pub reached: u64,
    /// The sequence number and end of the first and of the latest finished call.
    pub ends: Option<[(u64, f64); 2]>,
    pub count: u64,
    pub busy_s: f64,
    pub largest_bytes: Option<u64>,
    beats: Vec<Beat>,
    search_at: u64,
    /// How far `seq` rises before the stream repeats itself.
    pub period: Option<u64>,
    /// The remainder, by the period, of the calls that rows end on.
    phase: u64,
    /// How far `seq` rises in one row. Zero for a stream that gives no rows.
    stride: u64,
    row_start: Option<(u64, Clocks)>,
    rows: Track,
}

impl Stream {
    pub fn new(call: &Call) -> Self {
        Stream {
            group: call.group,
            op: call.op,
            peer: call.peer,
            group_rank: call.group_rank,
            group_size: call.group_size,
            reached: call.seq,
            ends: None,
            count: 0,
            busy_s: 0.0,
            largest_bytes: None,
            beats: Vec::new(),
            search_at: 4,
            period: None,
            phase: 0,
            stride: 1,
            row_start: None,
            rows: Track::default(),
        }
    }

    pub fn holds(&self, call: &Call) -> bool {
        self.group == call.group && self.op == call.op && self.peer == call.peer
    }

    pub fn last_seq(&self) -> Option<u64> {
        self.ends.map(|[_, (seq, _)]| seq)
    }

    pub fn position(&self) -> Position {
        Position { group: self.group, op: self.op.into(), seq: self.reached }
    }

    /// Seconds for each rise of `seq`.
    fn seq_s(&self) -> Option<f64> {
        let [(first, first_s), (last, last_s)] = self.ends?;
        (last > first).then(|| (last_s - first_s) / (last - first) as f64)
    }

    /// How long one repetition takes.
    pub fn period_s(&self) -> Option<f64> {
        Some(self.seq_s()? * self.period.unwrap_or(1) as f64)
    }

    /// Takes a finished call with a higher `seq` than the last. `clocks` stand at its end.
    pub fn finish(&mut self, call: &Call, start_s: f64, duration_s: f64, clocks: &Clocks) {
        let end = (call.seq, start_s + duration_s);
        if let Some([_, (last, last_s)]) = self.ends.filter(|_| !self.op.is_point_to_point()) {
            let absent = (call.seq - last - 1).min(MAX_BEATS as u64) as usize;
            self.beats.extend(std::iter::repeat_n(Beat::ABSENT, absent));
            self.beats.push(Beat {
                gap_s: (start_s - last_s).max(0.0) as f32,
                bytes: call.bytes.unwrap_or(0) as u32,
            });
            let keep = self
                .period
                .map_or(MAX_BEATS, |period| (6 * period as usize).clamp(SETTLED_BEATS, MAX_BEATS));
            let is_over = |keep: usize| self.beats.len() >= keep + keep / 4;
            if is_over(keep) {
                let settled = self.period_s().is_some_and(|s| s >= MIN_ROW_S / 2.0);
                let keep = if settled { keep } else { MAX_BEATS };
                if is_over(keep) {
                    self.beats.drain(..self.beats.len() - keep);
                }
            }
        }
        self.ends = Some([self.ends.map_or(end, |[first, _]| first), end]);
        self.reached = self.reached.max(call.seq);
        self.count += 1;
        self.busy_s += duration_s;
        self.largest_bytes = self.largest_bytes.max(call.bytes);
        if self.stride > 0 && call.seq.abs_diff(self.phase).is_multiple_of(self.stride) {
            self.end_row(call.seq, clocks);
        }
    }

    fn end_row(&mut self, seq: u64, clocks: &Clocks) {
        let Some((from_seq, from)) = self.row_start else {
            return self.row_start = Some((seq, *clocks));
        };
        if self.rows.spans.len() >= MAX_ROWS {
            return;
        }
        if self.rows.spans.is_empty() {
            self.rows.from_seq = from_seq;
        }
        let us = |seconds: f64| (seconds * 1e6) as u64;
        self.rows.spans.push(u32::try_from(seq - from_seq).unwrap_or(u32::MAX));
        self.rows.own_us.push(us(clocks.own_s - from.own_s));
        self.rows.collective_us.push(us(clocks.collective_s - from.collective_s));
        self.rows.exchange_us.push(us(clocks.exchange_s - from.exchange_s));
        self.rows.calls.push((clocks.calls - from.calls) as u32);
        self.row_start = Some((seq, *clocks));
    }

    /// Looks for the period again, at ever longer intervals.
    pub fn review_period(&mut self) {
        let Some((seq_s, last)) = self.seq_s().zip(self.last_seq()) else { return };
        if self.count < self.search_at || self.op.is_point_to_point() {
            return;
        }
        self.search_at = self.count + self.count.min((120.0 / seq_s) as u64).max(4);
        if let Some(period) = period::find(&self.beats, seq_s as f32) {
            let seen = (0..=last)
                .rev()
                .zip(self.beats.iter().rev())
                .filter(|(_, beat)| !beat.gap_s.is_nan());
            self.phase = seen.map(|(seq, _)| seq % period as u64).min().unwrap_or(0);
            self.period = Some(period as u64);
        }
    }

    /// Chooses rows of a whole number of periods, near one step, or none when `step_s` is `None`.
    pub fn set_rows(&mut self, step_s: Option<f64>) {
        let Some(step_s) = step_s else {
            (self.stride, self.row_start, self.rows) = (0, None, Track::default());
            return;
        };
        let Some(period_s) = self.period_s() else { return self.stride = 1 };
        let periods = ((0.7 * step_s).max(MIN_ROW_S) / period_s).ceil().clamp(1.0, 16384.0) as u64;
        self.stride = self.period.unwrap_or(1) * periods.next_power_of_two();
    }

    /// The rows finished since the last cut.
    pub fn cut(&mut self, step_s: f64, now_s: f64) -> Option<Track> {
        let (_, row_start) = self.row_start.filter(|_| !self.rows.spans.is_empty())?;
        let per_step = self
            .period
            .zip(self.period_s())
            .map(|(period, s)| period as f64 * (step_s / s).round().max(1.0));
        Some(Track {
            group: self.group,
            op: self.op.into(),
            group_size: self.group_size,
            seqs_per_step: per_step.unwrap_or(0.0) as u32,
            stride: self.stride as u32,
            age_s: (now_s - row_start.now_s).clamp(0.0, 1e9) as f32,
            ..std::mem::take(&mut self.rows)
        })
    }
}
