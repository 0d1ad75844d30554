//! One process's timings over the window.

use super::MICROSECOND_S;
use super::hook::HookWindow;
use super::series::bucket_at;
use super::track::{MIN_ROWS, TrackWindow};
use super::transfers::TransferWindow;
use crate::stats;
use laggard_telemetry::report::{Durations, Hook, Neighbour, Position, Rank, Transfer, Untimed};
use laggard_telemetry::sample::ProcessId;
use laggard_telemetry::wire::MAX_STREAMS;
use std::collections::VecDeque;

/// Agents send five tracks and twelve transfers at most. The rest is room for those that change.
const MAX_TRACKS: usize = 8;
const MAX_TRANSFERS: usize = 16;
/// The most calls without start times that are kept for one process.
const MAX_DURATIONS: usize = 4096;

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
    pub stuck_in_group: Box<str>,
    pub reached: Vec<Position>,
    pub lossy: bool,
    /// An [`Untimed`], or a reason of a later release.
    pub untimed: i32,
    pub pattern: u32,
    pub tracks: Vec<TrackWindow>,
    pub transfers: Vec<TransferWindow>,
    pub durations: VecDeque<Timed>,
    pub hook: Option<Box<HookWindow>>,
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
            stuck_in_group: Box::default(),
            reached: Vec::new(),
            lossy: false,
            untimed: Untimed::No.into(),
            pattern: 0,
            tracks: Vec::new(),
            transfers: Vec::new(),
            durations: VecDeque::new(),
            hook: None,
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

    pub fn is_untimed(&self) -> bool {
        self.untimed != i32::from(Untimed::No)
    }

    /// What the PyTorch hook last said, if that is the source of its calls.
    pub fn hook(&self) -> Option<&Hook> {
        self.hook.as_ref().map(|hook| &hook.latest)
    }

    /// Keeps who it is, and drops all that it has said of its calls.
    pub fn forget_calls(&mut self) {
        let RankWindow { id, gpu, reported_s, untimed, .. } = *self;
        *self = RankWindow { gpu, reported_s, untimed, ..RankWindow::new(id) };
    }

    /// The share of its latest steps that it has spent outside any call.
    pub fn own_share(&self) -> Option<f32> {
        let rows = &self.tracks.iter().max_by(|a, b| a.end_s.total_cmp(&b.end_s))?.rows;
        let latest = rows.iter().skip(rows.len().saturating_sub(MIN_ROWS));
        stats::known(stats::median(latest.map(|row| row.own_share())))
    }

    pub fn add(&mut self, rank: &Rank, end_s: f64) {
        if let Some(hook) = &rank.hook {
            self.hook.get_or_insert_default().add(hook, bucket_at(end_s), end_s >= self.reported_s);
        }
        if end_s >= self.reported_s {
            (self.gpu, self.reported_s, self.quiet_s) =
                (rank.gpu.or(self.gpu), end_s, rank.quiet_s);
            (self.stuck_in, self.lossy, self.pattern) = (rank.stuck_in, rank.lossy, rank.pattern);
            self.untimed = rank.untimed;
            self.neighbours.clone_from(&rank.neighbours);
            self.all_to_all_groups.clone_from(&rank.all_to_all_groups);
            self.reached.clone_from(&rank.reached);
            self.stuck_in_group = rank.stuck_in_group.as_str().into();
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
        rank.transfers.iter().for_each(|transfer| self.add_transfer(transfer, bucket_at(end_s)));
        for stream in &rank.durations {
            let (group, op, peer) = (stream.group, stream.op, stream.peer);
            let timed = |(&seq, &us)| Timed {
                group,
                op,
                peer,
                seq,
                duration_s: us as f32 * MICROSECOND_S,
                seen_s: end_s,
            };
            self.durations.extend(stream.seqs.iter().zip(&stream.durations_us).map(timed));
        }
        if !rank.durations.is_empty() {
            self.durations.make_contiguous().sort_by(|a, b| a.seen_s.total_cmp(&b.seen_s));
            self.durations.drain(..self.durations.len().saturating_sub(MAX_DURATIONS));
        }
    }

    fn add_transfer(&mut self, transfer: &Transfer, bucket: i64) {
        if self.transfers.len() < MAX_TRANSFERS
            && self.transfers.iter().all(|it| it.latest.link() != transfer.link())
        {
            self.transfers.reserve_exact(1);
            self.transfers.push(TransferWindow::new(transfer, bucket));
        }
        let mut same = self.transfers.iter_mut().filter(|it| it.latest.link() == transfer.link());
        same.next().into_iter().for_each(|known| known.add(transfer, bucket));
    }

    /// Its best rates in one bucket, as messages.
    pub fn transfers_in(&self, bucket: i64) -> Vec<Transfer> {
        let message = |known: &TransferWindow| {
            Some(Transfer { bytes_per_s: known.best(bucket..bucket + 1)?, ..known.latest })
        };
        self.transfers.iter().filter_map(message).collect()
    }

    pub fn drop_before(&mut self, time_s: f64) {
        self.transfers.retain_mut(|known| known.drop_before(bucket_at(time_s) + 1));
        self.tracks.iter_mut().for_each(|track| track.drop_before(time_s));
        self.hook.iter_mut().for_each(|hook| hook.drop_before(bucket_at(time_s) + 1));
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
            stuck_in_group: self.stuck_in_group.to_string(),
            reached: self.reached.clone(),
            lossy: self.lossy,
            untimed: self.untimed,
            pattern: self.pattern,
            hook: self.hook().cloned().map(Box::new),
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
            durations_us: calls
                .iter()
                .map(|call| (call.duration_s / MICROSECOND_S).round() as u64)
                .collect(),
        };
        let report = |calls: &[Timed]| {
            let streams = calls.chunk_by(|a, b| (a.group, a.op, a.peer) == (b.group, b.op, b.peer));
            (calls[0].seen_s, streams.take(MAX_STREAMS).map(stream).collect())
        };
        calls.chunk_by(|a, b| a.seen_s == b.seen_s).map(report).collect()
    }
}
