//! Lines a peer group's steps up by sequence number, and finds what is usual in each.
//!
//! A rank's times are taken as shares of its own step, so the rate of its clock does not matter.

use super::peers::{Peer, PeerGroup};
use super::{bucket_rows, quantiles};
use crate::stats::{self, median, quantile};
use crate::window::rows::Stretch;
use crate::window::track::TrackWindow;
use std::ops::Range;

/// What is usual is taken from this many ranks at most.
const SAMPLE: usize = 63;
/// A step is as long on every rank, so fewer tell its length.
const WALL_SAMPLE: usize = 15;
/// A column counts once a third of the sample has it.
const QUORUM: usize = 3;
/// A step this many times longer than the five on each side of it is a stall, such as a checkpoint.
/// The worst straggler on record, in ByteDance's traces, made steps 1.97 times longer.
const STALL_RATIO: f32 = 2.2;
const STALL_NEIGHBOURS: usize = 5;
/// A stall with this many times the usual calls has passes of its own: one forward pass adds a third.
const MORE_CALLS: f32 = 1.3;
/// A rank may put twice as many short steps in a row as its peers do. Longer rows are not used.
const MAX_ROW_RATIO: f32 = 2.5;
/// A rank's rows must cover this much of a column.
const MIN_COVERED: f32 = 0.9;
/// Beyond this ratio to the column's length, a rank's row is of other steps. Chrony slews by 8.3%.
const MAX_WALL_RATIO: f32 = 1.3;
/// A rank that loses calls has all of them in this quantile of its rows, if in any.
const WHOLE_ROW_QUANTILE: f32 = 0.75;

/// One rank's steps in a table's columns. NaN is a step that was not seen whole.
#[derive(Clone, Default)]
pub struct RankSteps {
    /// The share of the step that it spent outside any call.
    pub own: Vec<f32>,
    /// The share until it was ready for its peers: its own, and its exchanges with other roles.
    pub ready: Vec<f32>,
    wall_s: Vec<f32>,
    calls: Vec<f32>,
}

impl RankSteps {
    fn parts(&mut self) -> [&mut Vec<f32>; 4] {
        [&mut self.own, &mut self.ready, &mut self.wall_s, &mut self.calls]
    }

    /// Takes rows that are one column each, as nearly all are.
    fn copy(&mut self, from: usize, stretch: Stretch) {
        stretch.read(self.parts().map(|part| &mut part[from..]));
    }
}

/// A peer group's steps, oldest first. A column is one step, or several of under 0.2 s.
#[derive(Default)]
pub struct StepTable {
    /// The sequence numbers after which each column starts, and with which it ends.
    seqs: Vec<Range<i64>>,
    /// For each column, the first of the even and unbroken run that it is in.
    run_from: Vec<usize>,
    /// How far `seq` rises in one step. Zero until that is known.
    pub seqs_per_step: u32,
    pub end_s: Vec<f64>,
    pub wall_s: Vec<f32>,
    /// The part of each column that was a stall.
    pub stall_s: Vec<f32>,
    /// The peers' medians of [`RankSteps`]. NaN in a stall, and where too few were seen.
    pub own: Vec<f32>,
    pub ready: Vec<f32>,
    calls: Vec<f32>,
    /// A few ranks spread over the group, by their places in it.
    pub sample: Vec<(usize, RankSteps)>,
    /// Whether its columns may be only parts of steps: layers of ring attention before the first
    /// collective has come round, or buckets from an agent of release 0.1.0.
    pub may_be_parts: bool,
}

impl StepTable {
    pub fn new(group: &PeerGroup) -> StepTable {
        let tracks: Vec<_> =
            stats::spread_over(&group.peers, SAMPLE).map(|peer| peer.track).collect();
        let (reference, seqs) = columns(&tracks);
        let per_step =
            stats::mode(tracks.iter().map(|track| track.seqs_per_step).filter(|&n| n > 0));
        let table = StepTable::over(group, reference, seqs, per_step.unwrap_or(0));
        if reference.is_of_sends() {
            return StepTable { may_be_parts: true, ..table };
        }
        if tracks.iter().any(|track| track.layout != 0) {
            return table;
        }
        match bucket_rows::find_steps(&table.seqs, &table.wall_s, &table.shared_stalls_s()) {
            bucket_rows::Steps::AsSent => table,
            bucket_rows::Steps::NotYetKnown => StepTable { may_be_parts: true, ..table },
            bucket_rows::Steps::Joined(seqs, per_step) => {
                StepTable::over(group, reference, seqs, per_step)
            }
        }
    }

    fn over(
        group: &PeerGroup,
        reference: &TrackWindow,
        seqs: Vec<Range<i64>>,
        seqs_per_step: u32,
    ) -> Self {
        let mut run_from = vec![0; seqs.len()];
        for (at, pair) in (1..).zip(seqs.windows(2)) {
            let goes_on = pair[0].end == pair[1].start && span(&pair[0]) == span(&pair[1]);
            run_from[at] = if goes_on { run_from[at - 1] } else { at };
        }
        let mut table = StepTable { seqs, run_from, seqs_per_step, ..StepTable::default() };
        let numbers: Vec<usize> = (0..group.peers.len()).collect();
        let lay_out = |&number: &usize| {
            let mut steps = RankSteps::default();
            group.peers[number].track.prefetch();
            table.lay_out(group.peers[number].track, &mut steps);
            (number, steps)
        };
        let mut sample: Vec<_> = stats::spread_over(&numbers, SAMPLE).map(lay_out).collect();
        table.wall_s = medians(stats::spread_over(&sample, WALL_SAMPLE), |steps| &steps.wall_s, 1);
        if group.peers.iter().any(|peer| peer.rank.lossy) {
            table.calls = medians(&sample, |steps| &steps.calls, 1);
        }
        sample
            .iter_mut()
            .for_each(|(number, steps)| table.drop_unsure(&group.peers[*number], steps));
        let quorum = sample.len().min(2).max(sample.len() / QUORUM);
        table.own = medians(&sample, |steps| &steps.own, quorum);
        let exchanges = |(_, steps): &(usize, RankSteps)| {
            steps.ready.iter().zip(&steps.own).fold(false, |any, (ready, own)| any | (ready > own))
        };
        table.ready = if sample.iter().any(exchanges) {
            medians(&sample, |steps| &steps.ready, quorum)
        } else {
            table.own.clone()
        };
        table.sample = sample;
        table.find_stalls();
        table.date(reference);
        table
    }

    /// Frees what only the comparison of ranks needs, so that the next group's table is made in
    /// memory that is still in the processor's cache. The first rank stays whole.
    pub fn trim_sample(&mut self) {
        for (_, steps) in self.sample.iter_mut().skip(1) {
            *steps = RankSteps { own: std::mem::take(&mut steps.own), ..RankSteps::default() };
        }
    }

    pub fn columns(&self) -> usize {
        self.seqs.len()
    }

    /// The steps in a column, taken as one until that is known.
    pub fn steps(&self, column: usize) -> f32 {
        if self.seqs_per_step == 0 {
            return 1.0;
        }
        let steps = span(&self.seqs[column]) as f32 / self.seqs_per_step as f32;
        // An occasional small call may take a sequence number.
        // Exactly one step, as in most columns, skips `round`, which is a call into libm on x86-64.
        if steps > 1.0 { steps.round() } else { steps }
    }

    /// The length of one step in a column.
    pub fn step_s(&self, column: usize) -> f32 {
        self.wall_s[column] / self.steps(column)
    }

    pub fn start_s(&self, column: usize) -> f64 {
        self.end_s[column] - f64::from(self.wall_s[column].max(0.0))
    }

    /// The share of the time in stalls.
    pub fn stalled_share(&self) -> f32 {
        (self.stall_s.iter().sum::<f32>() / self.seen_s()).max(0.0)
    }

    /// The same for stalls with no more calls than a step has, which a slow link does not lengthen.
    /// An evaluation of a sharded model has many.
    pub fn silent_share(&self) -> f32 {
        let Some((_, RankSteps { calls, .. })) = self.sample.first() else { return 0.0 };
        let most = MORE_CALLS * median(calls.iter().copied());
        let silent = self.stall_s.iter().zip(calls).filter(|(_, calls)| **calls <= most);
        (silent.map(|(stall_s, _)| stall_s).sum::<f32>() / self.seen_s()).max(0.0)
    }

    /// The length of all the steps that were seen.
    pub fn seen_s(&self) -> f32 {
        self.wall_s.iter().filter(|wall_s| !wall_s.is_nan()).sum()
    }

    /// The column that ends with a sequence number.
    pub fn column_of(&self, seq: i64) -> Option<usize> {
        self.seqs.binary_search_by_key(&seq, |seqs| seqs.end).ok()
    }

    /// The pairs of this table's and `other`'s columns that have the same numbers.
    pub fn same_columns<'a>(
        &'a self,
        other: &'a StepTable,
    ) -> impl Iterator<Item = (usize, usize)> + 'a {
        let mut theirs = other.seqs.iter().enumerate().peekable();
        self.seqs.iter().enumerate().filter_map(move |(own, seqs)| {
            while theirs.next_if(|(_, other)| other.end < seqs.end).is_some() {}
            Some((own, theirs.next_if(|(_, other)| *other == seqs)?.0))
        })
    }

    /// Puts a rank's rows into `steps`.
    pub fn fill(&self, peer: &Peer, steps: &mut RankSteps) {
        self.lay_out(peer.track, steps);
        self.drop_unsure(peer, steps);
    }

    fn lay_out(&self, track: &TrackWindow, steps: &mut RankSteps) {
        for part in steps.parts() {
            part.clear();
            part.resize(self.columns(), f32::NAN);
        }
        // For columns that rows do not match: the seconds of each part, and the share that is covered.
        let mut sums: Vec<[f32; 5]> = Vec::new();
        for stretch in track.rows.stretches() {
            let unmatched = self.copy_matching(track, stretch, steps);
            for row in unmatched.rows() {
                let end = track.seq_of(row.seq);
                let seqs = end.saturating_sub(row.span.into())..end;
                let first = self.seqs.partition_point(|column| column.end <= seqs.start);
                for (at, column) in
                    self.seqs.iter().enumerate().skip(first).take_while(|(_, c)| c.start < end)
                {
                    if f32::from(row.span) <= MAX_ROW_RATIO * span(column) as f32 {
                        let shared =
                            span(&(seqs.start.max(column.start)..end.min(column.end))) as f32;
                        let part = shared / f32::from(row.span);
                        let wall_s = part * row.wall_s();
                        let (own_s, ready_s) =
                            (wall_s * row.own_share(), wall_s * row.ready_share());
                        let more = [
                            own_s,
                            ready_s,
                            wall_s,
                            part * f32::from(row.calls()),
                            shared / span(column) as f32,
                        ];
                        sums.resize(self.columns(), [0.0; 5]);
                        sums[at] = std::array::from_fn(|part| sums[at][part] + more[part]);
                    }
                }
            }
        }
        for (at, [own_s, ready_s, wall_s, calls, covered]) in sums.into_iter().enumerate() {
            if covered >= MIN_COVERED {
                let values = [own_s / wall_s, ready_s / wall_s, wall_s / covered, calls / covered];
                steps.parts().into_iter().zip(values).for_each(|(part, value)| part[at] = value);
            }
        }
    }

    /// Copies `stretch` if its rows are the table's columns, and else gives it back.
    fn copy_matching<'a>(
        &self,
        track: &TrackWindow,
        stretch: Stretch<'a>,
        steps: &mut RankSteps,
    ) -> Stretch<'a> {
        let (Some(oldest), Some(newest)) = (self.seqs.first(), self.seqs.last()) else {
            return stretch;
        };
        let row_span = i64::from(stretch.span);
        let too_old = oldest.end.saturating_sub(track.seq_of(stretch.first_seq)).max(0) / row_span;
        let within = stretch.after(too_old as usize);
        let Some(first) = self.column_of(track.seq_of(within.first_seq)) else { return stretch };
        let last = (first + within.rows().len()).min(self.columns()).saturating_sub(1).max(first);
        let matches = span(&self.seqs[first]) == row_span && self.run_from[last] <= first;
        if !matches || (too_old > 0 && span(oldest) != row_span) || newest.end < self.seqs[last].end
        {
            return stretch;
        }
        steps.copy(first, within);
        within.after(usize::MAX)
    }

    /// Leaves out rows that are not of the column's steps, and those with fewer calls than there
    /// should be: a lost call's time would pass for the rank's own.
    fn drop_unsure(&self, peer: &Peer, steps: &mut RankSteps) {
        for ((own, wall_s), usual_s) in steps.own.iter_mut().zip(&steps.wall_s).zip(&self.wall_s) {
            let fits =
                (*wall_s <= MAX_WALL_RATIO * usual_s) & (MAX_WALL_RATIO * wall_s >= *usual_s);
            *own = if fits { *own } else { f32::NAN };
        }
        if peer.rank.lossy {
            let in_step = |column: usize| steps.calls[column] / self.steps(column);
            let whole = quantile((0..self.columns()).map(in_step), WHOLE_ROW_QUANTILE).floor();
            for (column, &usual) in self.calls.iter().enumerate() {
                if in_step(column) < whole || steps.calls[column].round() < usual.floor() {
                    steps.own[column] = f32::NAN;
                }
            }
        }
        for (ready, own) in steps.ready.iter_mut().zip(&steps.own) {
            *ready = if own.is_nan() { f32::NAN } else { *ready };
        }
    }

    fn find_stalls(&mut self) {
        let step_s: Vec<f32> = (0..self.columns()).map(|column| self.step_s(column)).collect();
        let shortest_s = step_s.iter().copied().fold(f32::INFINITY, f32::min);
        let stall_s = |column: usize| {
            if step_s[column] <= STALL_RATIO * shortest_s {
                return 0.0;
            }
            let before =
                median(step_s[column.saturating_sub(STALL_NEIGHBOURS)..column].iter().copied());
            let usual_s =
                before.max(median(step_s.iter().skip(column + 1).take(STALL_NEIGHBOURS).copied()));
            let is_stall = step_s[column] > STALL_RATIO * usual_s;
            if is_stall { (step_s[column] - usual_s) * self.steps(column) } else { 0.0 }
        };
        self.stall_s = (0..self.columns()).map(stall_s).collect();
        for column in (0..self.seqs.len()).filter(|&column| self.stall_s[column] > 0.0) {
            (self.own[column], self.ready[column]) = (f32::NAN, f32::NAN);
        }
    }

    /// The stalls in which most ranks worked, rather than waited for one. Zero for other columns.
    fn shared_stalls_s(&self) -> Vec<f32> {
        let shared_s = |(column, &stall_s): (usize, &f32)| {
            let own = || median(self.sample.iter().map(|(_, steps)| steps.own[column]));
            let is_shared = stall_s > 0.0 && 2.0 * own() * self.wall_s[column] >= stall_s;
            if is_shared { stall_s } else { 0.0 }
        };
        self.stall_s.iter().enumerate().map(shared_s).collect()
    }

    /// Counts back from the end of the reference's last row. Unseen steps are of the usual length.
    fn date(&mut self, reference: &TrackWindow) {
        let per_seq_s = |(wall_s, seqs): (&f32, &Range<i64>)| wall_s / span(seqs) as f32;
        let seq_s = f64::from(median(self.wall_s.iter().zip(&self.seqs).map(per_seq_s)).max(0.0));
        let (mut time_s, mut seq) = (reference.end_s, reference.last_seq());
        self.end_s = vec![0.0; self.columns()];
        for (column, seqs) in self.seqs.iter().enumerate().rev() {
            self.end_s[column] = time_s - seq_s * span(&(seqs.end..seq)) as f64;
            (time_s, seq) = (self.start_s(column), seqs.start);
        }
    }
}

fn span(seqs: &Range<i64>) -> i64 {
    seqs.end.saturating_sub(seqs.start)
}

/// The rows of the rank that has most of them, up to the newest that most ranks have reported.
fn columns<'a>(tracks: &[&'a TrackWindow]) -> (&'a TrackWindow, Vec<Range<i64>>) {
    let kind = |track: &TrackWindow| (track.stride, track.layout == 0);
    let usual = stats::mode(tracks.iter().map(|track| kind(track)));
    let mut alike: Vec<_> = tracks.iter().filter(|track| Some(kind(track)) == usual).collect();
    alike.sort_by_key(|track| track.last_seq());
    let newest = &alike[(alike.len() - 1) / QUORUM..];
    let reference = newest.iter().rev().max_by_key(|track| track.rows.len()).unwrap_or(&newest[0]);
    let mut seqs = Vec::with_capacity(reference.rows.len());
    for stretch in reference.rows.stretches() {
        let ends = stretch.seqs().map(|seq| reference.seq_of(seq));
        seqs.extend(ends.map(|end| end.saturating_sub(stretch.span.into())..end));
    }
    let last_seq = newest[0].last_seq();
    seqs.retain(|seqs| span(seqs) > 0 && seqs.end <= last_seq);
    // Rows overlap only in damaged reports.
    seqs.dedup_by(|later, earlier| later.start < earlier.end);
    (reference, seqs)
}

/// The median of each column, where at least `quorum` ranks have it.
fn medians<'a>(
    ranks: impl IntoIterator<Item = &'a (usize, RankSteps)>,
    part: impl Fn(&RankSteps) -> &Vec<f32>,
    quorum: usize,
) -> Vec<f32> {
    let parts: Vec<&[f32]> = ranks.into_iter().map(|(_, steps)| part(steps).as_slice()).collect();
    quantiles::column_medians(&parts, quorum)
}
