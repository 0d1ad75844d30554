//! One process's timings over the window.

use super::rows::{Row, Rows};
use laggard_telemetry::report::{Durations, Neighbour, Position, Rank, Track};
use laggard_telemetry::sample::ProcessId;
use laggard_telemetry::wire::MAX_STREAMS;
use std::collections::VecDeque;

/// Rows that are kept however old they are, so that a job with long steps can be judged.
pub const MIN_ROWS: usize = 24;
const MAX_ROWS: usize = 4096;
const MAX_TRACKS: usize = 8;
/// The most calls without start times that are kept for one process.
const MAX_DURATIONS: usize = 4096;

#[derive(Clone, Default)]
pub struct TrackWindow {
    /// The latest track's description, without its rows.
    pub group: u64,
    pub op: i32,
    pub group_size: Option<u32>,
    pub seqs_per_step: u32,
    pub stride: u32,
    pub base_seq: u64,
    /// When the last row ended.
    pub end_s: f64,
    pub rows: Rows,
    wall_s: f64,
}

impl TrackWindow {
    pub fn last_seq(&self) -> i64 {
        (self.base_seq as i64).wrapping_add(self.rows.back().map_or(0, |row| i64::from(row.seq)))
    }

    fn add(&mut self, track: &Track, report_end_s: f64) {
        let end_s = report_end_s - f64::from(track.age_s);
        let last_seq =
            track.spans.iter().fold(track.from_seq, |seq, &span| seq.wrapping_add(span.into()));
        let ahead = (last_seq as i64).wrapping_sub(self.last_seq());
        let from_base = last_seq.wrapping_sub(self.base_seq) as i64;
        let is_newest = self.rows.is_empty() || end_s > self.end_s;
        if is_newest {
            if self.rows.is_empty() || ahead < 0 || from_base.unsigned_abs() > 1 << 30 {
                // The numbering has started again.
                *self = TrackWindow {
                    group: track.group,
                    op: track.op,
                    base_seq: track.from_seq,
                    ..Self::default()
                };
            }
            (self.group_size, self.seqs_per_step) = (track.group_size, track.seqs_per_step);
            (self.stride, self.end_s) = (track.stride.clamp(1, u16::MAX.into()), end_s);
        } else if ahead > 0 {
            return;
        }
        self.rows.make_room(track.spans.len().min(MAX_ROWS));
        let mut seq = track.from_seq;
        for (index, &span) in track.spans.iter().enumerate() {
            seq = seq.wrapping_add(span.into());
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
            }
        }
    }

    fn drop_oldest(&mut self) {
        self.wall_s -= self.rows.pop_front().map_or(0.0, |row| f64::from(row.wall_s()));
    }

    pub fn keep_last(&mut self, rows: usize) {
        while self.rows.len() > rows {
            self.drop_oldest();
        }
        self.rows.shrink();
    }

    fn drop_before(&mut self, time_s: f64) {
        while self.rows.len() > MIN_ROWS && self.end_s - self.wall_s < time_s {
            self.drop_oldest();
        }
    }

    /// The rows as messages, one for each unbroken run, oldest first.
    pub fn tracks(&self, report_end_s: f64) -> Vec<Track> {
        let rows: Vec<Row> = self.rows.iter().collect();
        let us = |seconds: f32| (seconds * 1e6).round() as u64;
        let track = |run: &[Row]| Track {
            group: self.group,
            op: self.op,
            group_size: self.group_size,
            seqs_per_step: self.seqs_per_step,
            stride: self.stride,
            from_seq: self
                .base_seq
                .wrapping_add_signed(i64::from(run[0].seq) - i64::from(run[0].span)),
            age_s: (report_end_s - self.end_s).max(0.0) as f32,
            spans: run.iter().map(|row| row.span.into()).collect(),
            own_us: run.iter().map(|row| us(row.own_s())).collect(),
            collective_us: run.iter().map(|row| us(row.wall_s() - row.ready_s())).collect(),
            exchange_us: run.iter().map(|row| us(row.ready_s() - row.own_s())).collect(),
            calls: run.iter().map(|row| row.calls().into()).collect(),
            ..Track::default()
        };
        rows.chunk_by(|a, b| i64::from(b.seq) - i64::from(a.seq) == i64::from(b.span))
            .map(track)
            .collect()
    }
}

/// A call whose start is not known.
#[derive(Clone, Copy)]
pub struct Timed {
    pub group: u64,
    pub op: i32,
    pub peer: Option<u32>,
    pub seq: u64,
    pub duration_s: f32,
    pub seen_s: f64,
}

#[derive(Clone)]
pub struct RankWindow {
    pub id: ProcessId,
    pub gpu: Option<u32>,
    /// The end of the latest report that listed it, from which the next fields come.
    pub reported_s: f64,
    pub neighbours: Vec<Neighbour>,
    pub all_to_all_groups: Vec<u64>,
    pub quiet_s: f32,
    pub stuck_in: Option<Position>,
    pub reached: Vec<Position>,
    pub lossy: bool,
    pub pattern: u32,
    pub tracks: Vec<TrackWindow>,
    pub durations: VecDeque<Timed>,
}

impl RankWindow {
    pub fn new(id: ProcessId) -> Self {
        RankWindow {
            id,
            gpu: None,
            reported_s: f64::NEG_INFINITY,
            neighbours: Vec::new(),
            all_to_all_groups: Vec::new(),
            quiet_s: 0.0,
            stuck_in: None,
            reached: Vec::new(),
            lossy: false,
            pattern: 0,
            tracks: Vec::new(),
            durations: VecDeque::new(),
        }
    }

    /// The rank within the job, if that is known.
    pub fn job_rank(&self) -> Option<u32> {
        match self.id {
            ProcessId::Rank(rank) => Some(rank),
            ProcessId::Pid(_) => None,
        }
    }

    /// The rank within the job, or the PID.
    pub fn number(&self) -> u32 {
        let (ProcessId::Rank(number) | ProcessId::Pid(number)) = self.id;
        number
    }

    pub fn add(&mut self, rank: &Rank, end_s: f64) {
        if end_s >= self.reported_s {
            (self.gpu, self.reported_s, self.quiet_s) =
                (rank.gpu.or(self.gpu), end_s, rank.quiet_s);
            (self.stuck_in, self.lossy, self.pattern) = (rank.stuck_in, rank.lossy, rank.pattern);
            self.neighbours.clone_from(&rank.neighbours);
            self.all_to_all_groups.clone_from(&rank.all_to_all_groups);
            self.reached.clone_from(&rank.reached);
        }
        for track in rank.tracks.iter().filter(|track| !track.spans.is_empty()) {
            let known = self
                .tracks
                .iter()
                .position(|known| (known.group, known.op) == (track.group, track.op));
            let index = known.unwrap_or_else(|| {
                if self.tracks.len() >= MAX_TRACKS {
                    self.tracks.sort_by(|a, b| b.end_s.total_cmp(&a.end_s));
                    self.tracks.pop();
                }
                self.tracks.reserve_exact(1);
                self.tracks.push(TrackWindow::default());
                self.tracks.len() - 1
            });
            self.tracks[index].add(track, end_s);
        }
        for stream in &rank.durations {
            let (group, op, peer) = (stream.group, stream.op, stream.peer);
            let timed = |(&seq, &us)| Timed {
                group,
                op,
                peer,
                seq,
                duration_s: us as f32 * 1e-6,
                seen_s: end_s,
            };
            self.durations.extend(stream.seqs.iter().zip(&stream.durations_us).map(timed));
        }
        if !rank.durations.is_empty() {
            self.durations.make_contiguous().sort_by(|a, b| a.seen_s.total_cmp(&b.seen_s));
            self.durations.drain(..self.durations.len().saturating_sub(MAX_DURATIONS));
        }
    }

    pub fn drop_before(&mut self, time_s: f64) {
        self.tracks.iter_mut().for_each(|track| track.drop_before(time_s));
        self.durations.retain(|call| call.seen_s >= time_s);
    }

    /// Its latest state as a message, without rows or durations.
    pub fn message(&self) -> Rank {
        Rank {
            number: self.number(),
            is_pid: self.job_rank().is_none(),
            gpu: self.gpu,
            neighbours: self.neighbours.clone(),
            all_to_all_groups: self.all_to_all_groups.clone(),
            quiet_s: self.quiet_s,
            stuck_in: self.stuck_in,
            reached: self.reached.clone(),
            lossy: self.lossy,
            pattern: self.pattern,
            ..Rank::default()
        }
    }

    /// Its durations as messages, with the end of the report that brought them.
    pub fn duration_messages(&self) -> Vec<(f64, Vec<Durations>)> {
        let calls: Vec<Timed> = self.durations.iter().copied().collect();
        let stream = |calls: &[Timed]| Durations {
            group: calls[0].group,
            op: calls[0].op,
            peer: calls[0].peer,
            seqs: calls.iter().map(|call| call.seq).collect(),
            durations_us: calls.iter().map(|call| (call.duration_s * 1e6).round() as u64).collect(),
        };
        let report = |calls: &[Timed]| {
            let streams = calls.chunk_by(|a, b| (a.group, a.op, a.peer) == (b.group, b.op, b.peer));
            (calls[0].seen_s, streams.take(MAX_STREAMS).map(stream).collect())
        };
        calls.chunk_by(|a, b| a.seen_s == b.seen_s).map(report).collect()
    }
}
