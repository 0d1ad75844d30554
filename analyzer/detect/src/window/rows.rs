//! A track's rows in order of sequence number, at four to eight bytes each: they are most of a window.

use super::columns::Columns;
use super::packed::Packed;
use multiversion::multiversion;
use smallvec::SmallVec;
use std::ops::Range;

const SHARE: f32 = u16::MAX as f32;

/// The columns. Only pipelines and experts have exchanges.
const WALL: usize = 0;
const CALLS: usize = 1;
const OWN: usize = 2;
const EXCHANGE: usize = 3;
const COUNT: usize = 4;

/// From 15 microseconds to 18 hours, within 0.025%.
type Seconds = Packed<11, 16>;

/// The time from the end of one call to the end of a later one in the same stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Row {
    /// The later call, counted from the track's `base_seq`.
    pub seq: i32,
    pub span: u16,
    cells: [u16; COUNT],
}

impl Row {
    pub fn new(seq: i32, span: u16, calls: u16, [own_us, exchange_us, other_us]: [f32; 3]) -> Row {
        let wall_us = (own_us + exchange_us + other_us).max(1.0);
        // `round` is a call into libm on x86-64.
        let share = |us: f32| (f64::from(us / wall_us * SHARE) + 0.5) as u16;
        let (own, ready) = (share(own_us), share(own_us + exchange_us));
        let wall = Seconds::new(wall_us * super::MICROSECOND_S);
        Row { seq, span, cells: [wall.0, calls, own, ready.saturating_sub(own)] }
    }

    pub fn wall_s(&self) -> f32 {
        seconds(self.cells[WALL])
    }

    pub fn calls(&self) -> u16 {
        self.cells[CALLS]
    }

    /// The share of its time outside any call.
    pub fn own_share(&self) -> f32 {
        share(self.cells[OWN].into())
    }

    /// The same with the time in sends, receives and all-to-all exchanges.
    pub fn ready_share(&self) -> f32 {
        share(f32::from(self.cells[OWN]) + f32::from(self.cells[EXCHANGE]))
    }
}

fn seconds(cell: u16) -> f32 {
    Seconds::get(Packed(cell))
}

fn share(cells: f32) -> f32 {
    cells * (1.0 / SHARE)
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
    cells: Columns<COUNT>,
    runs: SmallVec<[Run; 2]>,
}

impl Rows {
    pub fn len(&self) -> usize {
        self.cells.len()
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn front(&self) -> Option<Row> {
        let run = self.runs.first()?;
        Some(Row { seq: run.first_seq, span: run.span, cells: self.cells.row(0) })
    }

    pub fn last_seq(&self) -> Option<i32> {
        self.runs.last().map(|run| run.last_seq())
    }

    pub fn back(&self) -> Option<Row> {
        let run = self.runs.last()?;
        Some(Row { seq: run.last_seq(), span: run.span, cells: self.cells.row(self.len() - 1) })
    }

    /// All rows, in a few stretches. Those can be read much faster than single rows.
    pub fn stretches(&self) -> impl Iterator<Item = Stretch<'_>> {
        self.runs.iter().scan(0, |end, &Run { first_seq, span, rows }| {
            let start = std::mem::replace(end, *end + usize::from(rows));
            Some(Stretch { first_seq, span, cells: &self.cells, start, end: *end })
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = Row> {
        self.stretches().flat_map(Stretch::rows)
    }

    /// Those of `rows` for which there is room.
    pub fn prefetch(&self, rows: Range<usize>) {
        self.cells.prefetch(rows);
    }

    /// Gives back the memory of rows that have been dropped, if that is most of it.
    pub fn shrink(&mut self) {
        self.cells.shrink();
        self.runs.shrink_to_fit();
    }

    /// False if there is a row with its `seq` already.
    pub fn insert(&mut self, row: Row) -> bool {
        let Row { seq, span, cells } = row;
        let new = Run { first_seq: seq, span, rows: 1 };
        if let Some(last) = self.runs.last_mut().filter(|last| last.goes_on_in(new)) {
            last.rows += 1;
            self.cells.insert(self.cells.len(), 1, cells);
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
        self.cells.insert(self.cells.len() - later, 1, cells);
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
        self.cells.drop_front(1);
        self.runs[0] = self.runs[0].after(1);
        if self.runs[0].rows == 0 {
            self.runs.remove(0);
        }
        Some(row)
    }
}

/// A run, or the later part of one.
#[derive(Clone, Copy)]
pub struct Stretch<'a> {
    pub first_seq: i32,
    pub span: u16,
    cells: &'a Columns<COUNT>,
    start: usize,
    end: usize,
}

impl Stretch<'_> {
    fn places(self) -> Range<usize> {
        self.start..self.end
    }

    fn seq(self, row: usize) -> i32 {
        self.first_seq.wrapping_add((row * usize::from(self.span)) as i32)
    }

    /// Each row's [`Row::seq`].
    pub fn seqs(self) -> impl Iterator<Item = i32> {
        (0..self.places().len()).map(move |row| self.seq(row))
    }

    pub fn rows(self) -> impl ExactSizeIterator<Item = Row> {
        let row = move |(row, place)| Row {
            seq: self.seq(row),
            span: self.span,
            cells: self.cells.row(place),
        };
        self.places().enumerate().map(row)
    }

    /// Puts each row's [`Row::own_share`], [`Row::ready_share`], [`Row::wall_s`] and [`Row::calls`]
    /// into four lists, as far as they go.
    pub fn read(self, lists: [&mut [f32]; 4]) {
        let [own, ready, wall_s, calls] = lists.map(|list| {
            let rows = list.len().min(self.places().len());
            &mut list[..rows]
        });
        unpack(self.cells, self.start, [own, ready, wall_s, calls]);
    }

    /// What is left without the first `rows`.
    pub fn after(self, rows: usize) -> Self {
        let rows = rows.min(self.places().len());
        Stretch { first_seq: self.seq(rows), start: self.start + rows, ..self }
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn unpack(cells: &Columns<COUNT>, first: usize, lists: [&mut [f32]; 4]) {
    let [own, ready, wall_s, calls] = lists;
    cells.read(OWN, first, own, |value, cell| *value = share(cell.into()));
    cells.read(OWN, first, ready, |value, cell| *value = cell.into());
    cells.read(EXCHANGE, first, ready, |value, cell| *value = share(*value + f32::from(cell)));
    cells.read(WALL, first, wall_s, |value, cell| *value = seconds(cell));
    cells.read(CALLS, first, calls, |value, cell| *value = cell.into());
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
                for stretch in rows.stretches().map(|stretch| stretch.after(1)) {
                    let mut lists = [[f32::NAN; 41]; 4];
                    stretch.read(lists.each_mut().map(|list| &mut list[..]));
                    for (at, row) in stretch.rows().enumerate() {
                        let parts = [row.own_share(), row.ready_share(), row.wall_s(), row.calls().into()];
                        prop_assert_eq!(lists.map(|list| list[at]), parts);
                    }
                    prop_assert!(lists.iter().all(|list| list[stretch.rows().len()].is_nan()));
                }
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
        assert_eq!((rows.len(), rows.runs.len()), (600, 1));
    }

    #[test]
    fn seconds_keep_their_precision_and_saturate() {
        for seconds in [2e-5, 0.0381, 0.9999, 5.9, 108.0, 60_000.0] {
            assert!((Seconds::new(seconds).get() / seconds - 1.0).abs() < 2.5e-4, "{seconds}");
        }
        assert_eq!([1e-6, 1e13].map(Seconds::new), [Packed(0), Packed(u16::MAX)]);
    }
}
