//! Lines a cohort's rows up by sequence number, and finds what is usual in each.

use super::peers::{Cohort, Seat};
use crate::stats::{self, median, quantile};
use crate::window::rows::{Row, Stretch};

const MAX_COLUMNS: i64 = 4096;
/// What is usual is taken from this many ranks at most.
const SAMPLE: usize = 63;
/// A column is as long on every rank, so fewer tell its length.
const WALL_SAMPLE: usize = 15;
/// A row this many times longer than those on both sides of it is a stall, such as a checkpoint.
const STALL_RATIO: f32 = 2.2;
/// A rank that cuts longer rows than its peers is spread over this many columns at most.
const MAX_SPREAD: i64 = 4;
/// Pauses of all ranks that lie further apart than this are evaluations, not forward passes.
const MAX_HIDDEN_STEP_S: f32 = 40.0;

/// One rank's rows in a grid's columns. NaN is a row that was not seen whole.
#[derive(Clone, Default)]
pub struct Line {
    pub own_s: Vec<f32>,
    pub ready_s: Vec<f32>,
    wall_s: Vec<f32>,
    calls: Vec<f32>,
}

impl Line {
    /// Whether any of its time went to exchanges with other roles.
    fn exchanges(&self) -> bool {
        self.ready_s.iter().zip(&self.own_s).fold(false, |any, (ready, own)| any | (ready > own))
    }

    fn put(&mut self, column: usize, [own_s, ready_s, wall_s, calls]: [f32; 4]) {
        if column < self.own_s.len() {
            (self.own_s[column], self.ready_s[column]) = (own_s, ready_s);
            (self.wall_s[column], self.calls[column]) = (wall_s, calls);
        }
    }

    /// Takes rows that are one column each, as nearly all are. Some may lie outside the grid.
    fn copy(&mut self, first_column: i64, stretch: Stretch) {
        let from = (first_column.max(0) as usize).min(self.own_s.len());
        let stretch = stretch.after(first_column.min(0).unsigned_abs() as usize);
        stretch.read(&mut self.own_s[from..], Row::own_s);
        stretch.read(&mut self.ready_s[from..], Row::ready_s);
        stretch.read(&mut self.wall_s[from..], Row::wall_s);
        stretch.read(&mut self.calls[from..], |row| row.calls().into());
    }
}

/// Columns of one step or a few, oldest first.
#[derive(Default)]
pub struct Grid {
    last_seq: i64,
    stride: i64,
    /// Zero until the period is known.
    pub steps_per_column: f32,
    /// When each column ended.
    pub end_s: Vec<f64>,
    pub wall_s: Vec<f32>,
    /// The part of each column that was a stall.
    pub stall_s: Vec<f32>,
    /// The stalls in which most ranks worked, rather than waited for one.
    shared_stalls: Vec<usize>,
    /// The peers' own time. NaN in a stall, and where too few were seen.
    pub own_s: Vec<f32>,
    pub ready_s: Vec<f32>,
    /// The calls in a column from which none is missing.
    whole_calls: f32,
    /// The lines of a few ranks spread over the cohort.
    pub sample: Vec<(usize, Line)>,
}

impl Grid {
    pub fn new(cohort: &Cohort) -> Grid {
        let grid = Grid::of_runs(cohort, (1, 0));
        grid.true_steps().map_or(grid, |runs| Grid::of_runs(cohort, runs))
    }

    /// Each column is `run` of the ranks' rows, and the newest `spare` rows are left out.
    fn of_runs(cohort: &Cohort, (run, spare): (usize, usize)) -> Grid {
        let numbers: Vec<usize> = (0..cohort.seats.len()).collect();
        let sampled =
            || stats::spread_over(&numbers, SAMPLE).map(|&number| (number, cohort.seats[number]));
        let tracks = || sampled().map(|(_, seat)| seat.track);
        let stride = stats::mode(tracks().map(|track| track.stride)).unwrap_or(1);
        let per_step =
            stats::mode(tracks().map(|track| track.seqs_per_step).filter(|&seqs| seqs > 0));
        let mut ends: Vec<_> = tracks().filter(|track| track.stride == stride).collect();
        ends.sort_by_key(|track| track.last_seq());
        // The newest column is one that most ranks have reported.
        let pace_setter = ends[(ends.len() - 1) / 3];
        let last_seq = pace_setter.last_seq().wrapping_sub(spare as i64 * i64::from(stride));
        let stride = i64::from(stride) * run as i64;
        let per_step = if run > 1 { u32::try_from(stride).ok() } else { per_step };
        let spare_s = spare as f32 * pace_setter.rows.back().map_or(0.0, |row| row.wall_s());
        let reach = |track: &crate::window::rank::TrackWindow| {
            let first =
                track.rows.front().map_or(0, |row| i64::from(row.seq) - i64::from(row.span));
            last_seq.wrapping_sub((track.base_seq as i64).wrapping_add(first)) / stride
        };
        let columns = tracks().map(reach).max().unwrap_or(0).clamp(0, MAX_COLUMNS) as usize;
        let mut grid = Grid {
            last_seq,
            stride,
            steps_per_column: per_step.map_or(0.0, |seqs| stride as f32 / seqs as f32),
            end_s: vec![0.0; columns],
            ..Grid::default()
        };

        let mut sample: Vec<_> = sampled().map(|(number, _)| (number, Line::default())).collect();
        sample.iter_mut().for_each(|(number, line)| grid.lay_out(&cohort.seats[*number], line));
        grid.wall_s = across(stats::spread_over(&sample, WALL_SAMPLE), |line| &line.wall_s, 1, 0.5);
        if cohort.seats.iter().any(|seat| seat.rank.lossy) {
            grid.whole_calls = quantile(across(&sample, |line| &line.calls, 1, 0.9), 0.75);
            sample.iter_mut().for_each(|(number, line)| grid.mend(&cohort.seats[*number], line));
        }
        let quorum = sample.len().min(2).max(sample.len() / 3);
        grid.own_s = across(&sample, |line| &line.own_s, quorum, 0.5);
        grid.ready_s = if sample.iter().any(|(_, line)| line.exchanges()) {
            across(&sample, |line| &line.ready_s, quorum, 0.5)
        } else {
            grid.own_s.clone()
        };
        grid.sample = sample;
        grid.find_stalls();

        let (mut time_s, typical_s) =
            (pace_setter.end_s - f64::from(spare_s), median(grid.wall_s.iter().copied()));
        for (end_s, wall_s) in grid.end_s.iter_mut().zip(&grid.wall_s).rev() {
            *end_s = time_s;
            time_s -= f64::from(if wall_s.is_nan() { typical_s.max(0.0) } else { *wall_s });
        }
        grid
    }

    /// How far `seq` rises in one step, or zero.
    pub fn seqs_per_step(&self) -> u64 {
        if self.steps_per_column > 0.0 {
            (self.stride as f32 / self.steps_per_column).round() as u64
        } else {
            0
        }
    }

    /// The steps in a column, taken as one until the period is known.
    pub fn steps(&self) -> f32 {
        if self.steps_per_column > 0.0 { self.steps_per_column } else { 1.0 }
    }

    /// The time between stalls that all ranks share, if those take so much of it that they may be
    /// forward passes, and the columns only the parts of a backward pass.
    fn forward_passes_apart_s(&self) -> Option<f32> {
        let wall_s: f32 = self.wall_s.iter().filter(|wall_s| !wall_s.is_nan()).sum();
        let stalled_s: f32 = self.shared_stalls.iter().map(|&column| self.stall_s[column]).sum();
        Some(wall_s / self.shared_stalls.len() as f32).filter(|_| stalled_s >= 0.15 * wall_s)
    }

    /// The columns in a step, and those after the last whole one, where a step is longer than the
    /// ranks could tell by themselves.
    fn true_steps(&self) -> Option<(usize, usize)> {
        let gaps = || self.shared_stalls.windows(2).map(|pair| pair[1] - pair[0]);
        let run = stats::mode(gaps()).filter(|&run| run > 1 && gaps().count() >= 2)?;
        let regular = 5 * gaps().filter(|&gap| gap == run).count() >= 4 * gaps().count();
        let spare = (self.columns() - self.shared_stalls.last()?) % run;
        (regular && self.forward_passes_apart_s()? <= MAX_HIDDEN_STEP_S).then_some((run, spare))
    }

    /// Whether such a step has yet to come round often enough to tell.
    pub fn may_be_within_steps(&self) -> bool {
        let apart_s = self.forward_passes_apart_s();
        self.shared_stalls.len() < 4 && apart_s.is_some_and(|apart_s| apart_s <= MAX_HIDDEN_STEP_S)
    }

    pub fn columns(&self) -> usize {
        self.end_s.len()
    }

    /// When a column began.
    pub fn start_s(&self, column: usize) -> f64 {
        self.end_s[column] - f64::from(self.wall_s[column].max(0.0))
    }

    /// Puts a rank's rows into `line`.
    pub fn fill(&self, seat: &Seat, line: &mut Line) {
        self.lay_out(seat, line);
        self.mend(seat, line);
    }

    fn lay_out(&self, seat: &Seat, line: &mut Line) {
        let columns = self.columns();
        for values in [&mut line.own_s, &mut line.ready_s, &mut line.wall_s, &mut line.calls] {
            values.clear();
            values.resize(columns, f32::NAN);
        }
        let origin = self
            .last_seq
            .wrapping_sub(seat.track.base_seq as i64)
            .wrapping_sub(columns as i64 * self.stride);
        // Rows are gathered until they end on a column's edge.
        let (mut sums, mut from, mut to) = ([0.0; 4], i64::MIN, i64::MIN);
        for stretch in seat.track.rows.stretches() {
            let first_end = i64::from(stretch.first_seq).wrapping_sub(origin);
            if i64::from(stretch.span) == self.stride && first_end % self.stride == 0 {
                line.copy((first_end / self.stride).saturating_sub(1), stretch);
                from = to;
                continue;
            }
            for row in stretch.rows() {
                let end = i64::from(row.seq).wrapping_sub(origin);
                let start = end.wrapping_sub(row.span.into());
                if from == to || start != to || start % self.stride == 0 {
                    (sums, from) = ([0.0; 4], start);
                }
                let values = [row.own_s(), row.ready_s(), row.wall_s(), f32::from(row.calls())];
                (sums, to) = (std::array::from_fn(|i| sums[i] + values[i]), end);
                if end % self.stride == 0 {
                    let covered = to.wrapping_sub(from) / self.stride;
                    if from % self.stride == 0 && (1..=MAX_SPREAD).contains(&covered) {
                        for back in 1..=covered {
                            let column = (end / self.stride).wrapping_sub(back) as usize;
                            line.put(column, sums.map(|sum| sum / covered as f32));
                        }
                    }
                    from = to;
                }
            }
        }
    }

    /// A lost call's time would pass for the rank's own. A few among many are made up for at the
    /// mean length of a call; otherwise the row is left out.
    fn mend(&self, seat: &Seat, line: &mut Line) {
        if !seat.rank.lossy {
            return;
        }
        for column in 0..self.columns() {
            let (seen, lost) = (line.calls[column], self.whole_calls - line.calls[column]);
            if lost > 0.0 {
                let per_call_s = (line.wall_s[column] - line.own_s[column]) / seen;
                line.own_s[column] -=
                    if seen >= 40.0 && lost < 0.15 * seen { lost * per_call_s } else { f32::NAN };
                if line.own_s[column].is_nan() {
                    line.ready_s[column] = f32::NAN;
                }
            }
        }
    }

    fn find_stalls(&mut self) {
        let wall_s = &self.wall_s;
        let shortest_s = quantile(wall_s.iter().copied(), 0.1);
        let stall = |column: usize| {
            if wall_s[column] > STALL_RATIO * shortest_s {
                let before = median(wall_s[column.saturating_sub(5)..column].iter().copied());
                let usual_s = before.max(median(wall_s.iter().skip(column + 1).take(5).copied()));
                if wall_s[column] > STALL_RATIO * usual_s {
                    return wall_s[column] - usual_s;
                }
            }
            0.0
        };
        self.stall_s = (0..wall_s.len()).map(stall).collect();
        for column in (0..self.stall_s.len()).filter(|&column| self.stall_s[column] > 0.0) {
            if self.own_s[column] >= 0.7 * self.stall_s[column] {
                self.shared_stalls.push(column);
            }
            (self.own_s[column], self.ready_s[column]) = (f32::NAN, f32::NAN);
        }
    }
}

/// A quantile of each column, where at least `quorum` lines have it.
fn across<'a>(
    lines: impl IntoIterator<Item = &'a (usize, Line)>,
    part: impl Fn(&Line) -> &Vec<f32>,
    quorum: usize,
    share: f32,
) -> Vec<f32> {
    let parts: Vec<&[f32]> = lines.into_iter().map(|(_, line)| part(line).as_slice()).collect();
    super::quantiles::of_columns(&parts, quorum, share)
}
