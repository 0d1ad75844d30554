//! One process's steps over the window, as one of its groups numbers them.

use super::MICROSECOND_S;
use super::prefetch::{REPORT_ROWS, prefetch};
use super::rows::{Row, Rows};
use laggard_telemetry::report::{Places, Track};
use laggard_telemetry::sample::Op;
use std::collections::VecDeque;

/// Rows that are kept however old they are, so that a job with long steps can be judged.
pub const MIN_ROWS: usize = 24;
const MAX_ROWS: usize = 4096;
/// The latest rows whose places are kept. They take 36 bytes each, where a row takes 8 at most.
const MAX_PLACE_ROWS: usize = 32;
/// Rows are numbered in 32 bits from a base, which moves before they run out.
const MAX_FROM_BASE: u64 = 1 << 30;
/// An occasional small call changes a step's count of calls by less than this ratio. A new batch
/// size, or a better idea of where steps end, changes it by more.
const SAME_STEP_RATIO: f32 = 1.2;
/// Calls that end near the end of a step fall on either side of it, which changes its count by less.
const SAME_CALLS_RATIO: f32 = 1.08;

#[derive(Clone, Default)]
pub struct TrackWindow {
    /// The latest track's description, without its rows.
    pub group: u64,
    pub op: i32,
    pub group_size: Option<u32>,
    pub seqs_per_step: u32,
    pub stride: u32,
    /// Zero where the agent sends no places.
    pub layout: u32,
    base_seq: u64,
    /// When the last row ended.
    pub end_s: f64,
    pub rows: Rows,
    /// In order, each with its row's [`Row::seq`].
    pub places: VecDeque<(i32, Places)>,
    /// Whether it was not needed at the last look, so that its places are not kept.
    pub is_spare: bool,
    wall_s: f64,
}

fn last_seq(track: &Track) -> u64 {
    track.spans.iter().fold(track.from_seq, |seq, &span| seq.wrapping_add(span.into()))
}

impl TrackWindow {
    /// The sequence number that a row's `seq` stands for.
    pub fn seq_of(&self, row_seq: i32) -> i64 {
        (self.base_seq as i64).wrapping_add(row_seq.into())
    }

    pub fn last_seq(&self) -> i64 {
        self.seq_of(self.rows.last_seq().unwrap_or(0))
    }

    /// Whether its rows end with sends or receives, of which a step may have many.
    pub fn is_of_sends(&self) -> bool {
        Op::try_from(self.op).is_ok_and(Op::is_point_to_point)
    }

    /// Whether `track` is of the same group, and its numbering has not started again.
    pub fn goes_on_in(&self, track: &Track) -> bool {
        self.group == track.group
            && (self.op != track.op || last_seq(track) as i64 >= self.last_seq())
    }

    fn has_same_steps(&self, track: &Track) -> bool {
        let differ = |known: f32, new: f32, ratio: f32| {
            known.min(new) > 0.0 && known.max(new) > ratio * known.min(new)
        };
        let calls_per_seq = |calls: u32, span: u32| calls.min(u16::MAX.into()) as f32 / span as f32;
        let known = || {
            self.rows.front().map_or(0.0, |row| calls_per_seq(row.calls().into(), row.span.into()))
        };
        let new = track.place_rows.last().map_or(0.0, |&row| {
            calls_per_seq(track.calls[row as usize], track.spans[row as usize])
        });
        let has_other_calls = track.layout != self.layout && differ(known(), new, SAME_CALLS_RATIO);
        // Agents that send no places go on changing their minds, and their rows stay comparable.
        self.layout == 0
            || !(has_other_calls
                || differ(self.seqs_per_step as f32, track.seqs_per_step as f32, SAME_STEP_RATIO))
    }

    pub fn add(&mut self, track: &Track, report_end_s: f64) {
        let end_s = report_end_s - f64::from(track.age_s);
        let ahead = (last_seq(track) as i64).wrapping_sub(self.last_seq());
        let from_base = (last_seq(track).wrapping_sub(self.base_seq) as i64).unsigned_abs();
        let is_newest = self.rows.is_empty() || end_s > self.end_s;
        if is_newest {
            if self.rows.is_empty()
                || ahead < 0
                || from_base > MAX_FROM_BASE
                || !self.has_same_steps(track)
            {
                let (group, op, base_seq) = (track.group, track.op, track.from_seq);
                *self = TrackWindow { group, op, base_seq, ..Self::default() };
            }
            (self.group_size, self.seqs_per_step) = (track.group_size, track.seqs_per_step);
            (self.stride, self.end_s) = (track.stride.clamp(1, u16::MAX.into()), end_s);
        } else if ahead > 0 || !self.has_same_steps(track) {
            return;
        }
        let is_news = match self.layout {
            ..=Places::NO_LAYOUT => track.layout > self.layout,
            known => is_newest && track.layout > Places::NO_LAYOUT && track.layout != known,
        };
        if is_news {
            self.layout = track.layout;
            self.places.clear();
        }

        let mut places = track.place_rows.iter().zip(track.places.as_chunks().0).peekable();
        let mut seq = track.from_seq;
        for (index, &span) in track.spans.iter().enumerate() {
            seq = seq.wrapping_add(span.into());
            let places = places.next_if(|(row, _)| **row as usize == index);
            let (Ok(seq), Ok(span @ 1..)) =
                (i32::try_from(seq.wrapping_sub(self.base_seq) as i64), span.try_into())
            else {
                continue;
            };
            let parts_us = [&track.own_us, &track.exchange_us, &track.collective_us];
            let calls = track.calls[index].try_into().unwrap_or(u16::MAX);
            let row = Row::new(seq, span, calls, parts_us.map(|us| us[index] as f32));
            if self.rows.insert(row) {
                self.wall_s += f64::from(row.wall_s());
                if self.rows.len() > MAX_ROWS {
                    self.drop_oldest();
                }
                if let Some((_, bytes)) =
                    places.filter(|_| track.layout == self.layout && !self.is_spare)
                {
                    self.add_places(seq, bytes);
                }
            }
        }
    }

    fn add_places(&mut self, seq: i32, bytes: &[u8; Places::BYTES]) {
        if self.places.len() >= MAX_PLACE_ROWS
            && self.places.pop_front_if(|oldest| oldest.0 < seq).is_none()
        {
            return;
        }
        let later = self.places.iter().rev().take_while(|(known, _)| *known >= seq).count();
        self.places.insert(self.places.len() - later, (seq, Places::from_bytes(bytes)));
    }

    /// What the next report reads or writes: the first row, the last, and the places that give way.
    pub fn prefetch_latest(&self) {
        self.rows.prefetch(0..1);
        self.rows.prefetch(self.rows.len()..self.rows.len() + REPORT_ROWS);
        let places = self.places.iter().take(REPORT_ROWS).chain(self.places.back());
        places.for_each(|places| prefetch(std::slice::from_ref(places)));
    }

    /// All that it is compared by.
    pub fn prefetch(&self) {
        self.rows.prefetch(0..self.rows.len());
        self.prefetch_places();
    }

    pub fn prefetch_places(&self) {
        let (older, newer) = self.places.as_slices();
        [older, newer].into_iter().for_each(prefetch);
    }

    fn drop_oldest(&mut self) {
        self.wall_s -= self.rows.pop_front().map_or(0.0, |row| f64::from(row.wall_s()));
    }

    /// Keeps just enough to take over if the choice of peers changes.
    pub fn keep_spare(&mut self) {
        while self.rows.len() > MIN_ROWS {
            self.drop_oldest();
        }
        self.rows.shrink();
        self.places = VecDeque::new();
        self.is_spare = true;
    }

    pub fn drop_before(&mut self, time_s: f64) {
        while self.rows.len() > MIN_ROWS && self.end_s - self.wall_s < time_s {
            self.drop_oldest();
        }
    }

    /// The rows as messages, one for each unbroken run.
    pub fn tracks(&self, report_end_s: f64) -> Vec<Track> {
        let rows: Vec<Row> = self.rows.iter().collect();
        let us = |run: &[Row], share: fn(&Row) -> f32| {
            run.iter()
                .map(|row| (share(row) * row.wall_s() / MICROSECOND_S).round() as u64)
                .collect()
        };
        let track = |run: &[Row]| {
            let in_run = |(seq, places): &(i32, Places)| {
                Some((run.binary_search_by_key(seq, |row| row.seq).ok()? as u32, *places))
            };
            let places = || self.places.iter().filter_map(in_run);
            Track {
                group: self.group,
                op: self.op,
                group_size: self.group_size,
                seqs_per_step: self.seqs_per_step,
                stride: self.stride,
                from_seq: self.seq_of(run[0].seq).wrapping_sub(run[0].span.into()) as u64,
                age_s: (report_end_s - self.end_s).max(0.0) as f32,
                spans: run.iter().map(|row| row.span.into()).collect(),
                own_us: us(run, Row::own_share),
                collective_us: us(run, |row| 1.0 - row.ready_share()),
                exchange_us: us(run, |row| row.ready_share() - row.own_share()),
                calls: run.iter().map(|row| row.calls().into()).collect(),
                place_rows: places().map(|(row, _)| row).collect(),
                places: places().flat_map(|(_, places)| places.to_bytes()).collect(),
                layout: self.layout,
            }
        };
        let runs = rows.chunk_by(|a, b| i64::from(b.seq) - i64::from(a.seq) == i64::from(b.span));
        // The newest comes first: all are dated alike, and only older rows may follow the first.
        runs.rev().map(track).collect()
    }
}
