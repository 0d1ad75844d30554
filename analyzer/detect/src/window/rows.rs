//! A track's rows in order of sequence number, at eight bytes each: they are most of a window.

use super::packed::Packed;
use std::collections::VecDeque;

const SHARE: f32 = u16::MAX as f32;
/// Memory is given back once there is this many times as much as the rows need.
const SPARE_RATIO: usize = 3;

/// From 15 microseconds to 18 hours, within 0.025%.
type Seconds = Packed<11, 16>;

/// The time from the end of one call to the end of a later one in the same stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    /// The later call, counted from the track's `base_seq`.
    pub seq: i32,
    pub span: u16,
    cell: Cell,
}

impl Row {
    pub fn new(seq: i32, span: u16, calls: u16, [own_us, exchange_us, other_us]: [f32; 3]) -> Row {
        let wall_us = (own_us + exchange_us + other_us).max(1.0);
        let share = |us: f32| (us / wall_us * SHARE).round() as u16;
        let (own, ready) = (share(own_us), share(own_us + exchange_us));
        Row {
            seq,
            span,
            cell: Cell { wall: Seconds::new(wall_us * super::MICROSECOND_S), calls, own, ready },
        }
    }

    pub fn wall_s(&self) -> f32 {
        self.cell.wall.get()
    }

    pub fn calls(&self) -> u16 {
        self.cell.calls
    }

    /// The share of its time outside any call.
    pub fn own_share(&self) -> f32 {
        f32::from(self.cell.own) * (1.0 / SHARE)
    }

    /// The same with the time in sends, receives and all-to-all exchanges.
    pub fn ready_share(&self) -> f32 {
        f32::from(self.cell.ready) * (1.0 / SHARE)
    }
}

/// What differs from row to row.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(8))]
struct Cell {
    wall: Seconds,
    calls: u16,
    own: u16,
    ready: u16,
}

impl Cell {
    fn row(self, seq: i32, span: u16) -> Row {
        Row { seq, span, cell: self }
    }
}

/// Rows of one span that follow each other with no gap. A track is usually one run.
#[derive(Clone, Copy, Default)]
struct Run {
    first_seq: i32,
    span: u16,
    rows: u16,
}

impl Run {
    fn seq(self, row: u16) -> i64 {
        i64::from(self.first_seq) + i64::from(row) * i64::from(self.span)
    }

    fn last_seq(self) -> i32 {
        self.seq(self.rows - 1) as i32
    }

    fn goes_on_in(self, next: Run) -> bool {
        self.span == next.span && self.seq(self.rows) == i64::from(next.first_seq)
    }

    /// What is left without the first `rows`.
    fn after(self, rows: u16) -> Run {
        Run { first_seq: self.seq(rows) as i32, span: self.span, rows: self.rows - rows }
    }
}

/// The caller keeps fewer than 65,535 rows, and gives none a span of zero.
#[derive(Clone, Default)]
pub struct Rows {
    cells: VecDeque<Cell>,
    runs: Vec<Run>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    pub fn front(&self) -> Option<Row> {
        let run = self.runs.first()?;
        Some(self.cells.front()?.row(run.first_seq, run.span))
    }

    pub fn back(&self) -> Option<Row> {
        let run = self.runs.last()?;
        Some(self.cells.back()?.row(run.last_seq(), run.span))
    }

    /// All rows, in a few stretches. Those can be read much faster than single rows.
    pub fn stretches(&self) -> Vec<Stretch<'_>> {
        let ((mut cells, mut wrapped), mut stretches) = (self.cells.as_slices(), Vec::new());
        for mut run in self.runs.iter().copied() {
            while run.rows > 0 {
                if cells.is_empty() {
                    cells = std::mem::take(&mut wrapped);
                }
                let (own, later) = cells.split_at(cells.len().min(run.rows.into()));
                stretches.push(Stretch { first_seq: run.first_seq, span: run.span, cells: own });
                (run, cells) = (run.after(own.len() as u16), later);
            }
        }
        stretches
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = Row> {
        self.stretches().into_iter().flat_map(Stretch::rows)
    }

    pub fn make_room(&mut self, rows: usize) {
        super::make_room(&mut self.cells, rows);
    }

    /// Gives back the memory of rows that have been dropped, if that is most of it.
    pub fn shrink(&mut self) {
        if self.cells.capacity() > SPARE_RATIO * self.cells.len() {
            // A new allocation leaves the old one whole, for the next track of that length.
            self.cells = self.cells.iter().copied().collect();
            self.runs.shrink_to_fit();
        }
    }

    /// False if there is a row with its `seq` already.
    pub fn insert(&mut self, row: Row) -> bool {
        let Row { seq, span, cell } = row;
        let new = Run { first_seq: seq, span, rows: 1 };
        if let Some(last) = self.runs.last_mut().filter(|last| last.goes_on_in(new)) {
            last.rows += 1;
            self.cells.push_back(cell);
            return true;
        }
        let place = self.runs.partition_point(|run| run.first_seq <= seq);
        if let Some(&around) = self.runs[..place].last().filter(|run| run.last_seq() >= seq) {
            let (offset, step) = (seq.abs_diff(around.first_seq), u32::from(around.span));
            if offset.is_multiple_of(step) {
                return false;
            }
            let before = (offset / step) as u16 + 1;
            self.runs[place - 1].rows = before;
            self.runs.insert(place, around.after(before));
        }
        let later: usize = self.runs[place..].iter().map(|run| usize::from(run.rows)).sum();
        self.cells.insert(self.cells.len() - later, cell);
        self.runs.insert(place, new);
        self.join(place + 1);
        self.join(place);
        true
    }

    /// Makes the run at `place` part of the one before it, if it is.
    fn join(&mut self, place: usize) {
        if (1..self.runs.len()).contains(&place)
            && self.runs[place - 1].goes_on_in(self.runs[place])
        {
            self.runs[place - 1].rows += self.runs.remove(place).rows;
        }
    }

    pub fn pop_front(&mut self) -> Option<Row> {
        let row = self.front()?;
        self.cells.pop_front();
        self.runs[0] = self.runs[0].after(1);
        if self.runs[0].rows == 0 {
            self.runs.remove(0);
        }
        Some(row)
    }
}

/// A run, or a part of one, that lies together in memory.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub first_seq: i32,
    pub span: u16,
    cells: &'a [Cell],
}

impl Stretch<'_> {
    pub fn rows(self) -> impl DoubleEndedIterator<Item = Row> + ExactSizeIterator {
        let seq = move |row| self.first_seq.wrapping_add((row * usize::from(self.span)) as i32);
        self.cells.iter().enumerate().map(move |(row, cell)| cell.row(seq(row), self.span))
    }

    /// Puts one `part` of each row into `values`, in a loop that the compiler vectorises.
    pub fn read(self, values: &mut [f32], part: impl Fn(&Row) -> f32) {
        for (value, cell) in values.iter_mut().zip(self.cells) {
            *value = part(&cell.row(self.first_seq, self.span));
        }
    }

    /// What is left without the first `rows`.
    pub fn after(self, rows: usize) -> Self {
        let rows = rows.min(self.cells.len());
        let first_seq = self.first_seq.wrapping_add((rows * usize::from(self.span)) as i32);
        Stretch { first_seq, span: self.span, cells: &self.cells[rows..] }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use std::collections::BTreeMap;

    proptest! {
        #[test]
        fn rows_behave_as_a_sorted_map(
            origin in prop::sample::select(vec![i32::MIN, -20, i32::MAX - 39]),
            changes in prop::collection::vec(prop::option::weighted(0.9, (0..40, 1..4_u16)), 0..120),
        ) {
            let (mut rows, mut model) = (Rows::default(), BTreeMap::new());
            for (calls, change) in (0..).zip(changes) {
                if let Some((offset, span)) = change {
                    let row = Row::new(origin + offset, span, calls, [f32::from(calls), 1.0, 2.0]);
                    prop_assert_eq!(rows.insert(row), !model.contains_key(&row.seq));
                    model.entry(row.seq).or_insert(row);
                } else {
                    prop_assert_eq!(rows.pop_front(), model.pop_first().map(|(_, row)| row));
                    rows.shrink();
                }
                prop_assert!(rows.iter().eq(model.values().copied()));
                prop_assert_eq!(rows.back(), model.values().next_back().copied());
            }
        }
    }

    #[test]
    fn a_window_resent_behind_its_latest_rows_is_one_run() {
        let mut rows = Rows::default();
        for step in (595..600).chain(0..600) {
            rows.insert(Row::new(8 * step, 8, 10, [7e5, 0.0, 3e5]));
        }
        assert_eq!((rows.len(), rows.runs.len(), size_of::<Cell>()), (600, 1, 8));
    }

    #[test]
    fn seconds_keep_their_precision_and_saturate() {
        for seconds in [2e-5, 0.0381, 0.9999, 5.9, 108.0, 60_000.0] {
            assert!((Seconds::new(seconds).get() / seconds - 1.0).abs() < 2.5e-4, "{seconds}");
        }
        assert_eq!([1e-6, 1e13].map(Seconds::new), [Packed(0), Packed(u16::MAX)]);
    }
}
