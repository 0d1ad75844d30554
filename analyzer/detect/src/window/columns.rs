//! A queue of rows of two-byte numbers, in which a column that does not vary takes no memory.
//!
//! These are most of the analyzer's memory, and much in them stands still: a healthy GPU's error
//! rates and PCIe width, a port's link rate, and often the calls in a step.

use std::array::from_fn;
use std::ops::Range;

const LEAST_ROWS: usize = 32;
/// New memory leaves room for at least this fraction more rows, so that they are seldom moved.
const SPARE_FRACTION: usize = 32;
/// Memory is given back once there is this many times as much as the rows need.
const WASTE_RATIO: usize = 3;
/// Allocators such as mimalloc have four sizes for each doubling, and round up to the next.
const SIZES_PER_DOUBLING: usize = 4;

/// `N` columns. The caller keeps far fewer than 2^32 rows.
#[derive(Clone)]
pub struct Columns<const N: usize> {
    /// The columns that vary, each in a lane of `capacity` cells. The rows are from `start` on.
    cells: Box<[u16]>,
    capacity: u32,
    start: u32,
    len: u32,
    places: [Place; N],
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Steady(u16),
    Lane(u8),
}

/// One column over some rows.
#[derive(Clone, Copy)]
pub enum Column<'a> {
    Steady(u16),
    Varied(&'a [u16]),
}

impl<const N: usize> Default for Columns<N> {
    fn default() -> Self {
        let places = [Place::Steady(0); N];
        Columns { cells: Box::default(), capacity: 0, start: 0, len: 0, places }
    }
}

impl<const N: usize> Columns<N> {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    fn cell(&self, lane: u8, row: usize) -> usize {
        usize::from(lane) * self.capacity as usize + self.start as usize + row
    }

    /// `row` is less than [`Self::len`], here and below.
    pub fn get(&self, row: usize, column: usize) -> u16 {
        match self.places[column] {
            Place::Steady(value) => value,
            Place::Lane(lane) => self.cells[self.cell(lane, row)],
        }
    }

    pub fn row(&self, row: usize) -> [u16; N] {
        from_fn(|column| self.get(row, column))
    }

    pub fn column(&self, column: usize, rows: Range<usize>) -> Column<'_> {
        match self.places[column] {
            Place::Steady(value) => Column::Steady(value),
            Place::Lane(lane) => {
                Column::Varied(&self.cells[self.cell(lane, rows.start)..][..rows.len()])
            }
        }
    }

    pub fn set(&mut self, row: usize, values: [u16; N]) {
        self.make_room(0, values);
        for (place, value) in self.places.into_iter().zip(values) {
            if let Place::Lane(lane) = place {
                self.cells[self.cell(lane, row)] = value;
            }
        }
    }

    /// Puts `count` rows of `values` before `row`, which may be [`Self::len`].
    #[inline]
    pub fn insert(&mut self, row: usize, count: usize, values: [u16; N]) {
        self.make_room(count, values);
        for (place, value) in self.places.into_iter().zip(values) {
            if let Place::Lane(lane) = place {
                let later = self.cell(lane, row)..self.cell(lane, self.len());
                if !later.is_empty() {
                    self.cells.copy_within(later.clone(), later.start + count);
                }
                self.cells[later.start..][..count].fill(value);
            }
        }
        self.len += count as u32;
    }

    pub fn drop_front(&mut self, count: usize) {
        let count = count.min(self.len()) as u32;
        (self.start, self.len) = (self.start + count, self.len - count);
    }

    /// Gives back the memory of rows that have been dropped, if that is most of it.
    pub fn shrink(&mut self) {
        if self.capacity as usize > WASTE_RATIO * self.len().max(LEAST_ROWS) {
            self.lay_out(0, if self.len == 0 { [0; N] } else { self.row(0) });
        }
    }

    /// For `count` more rows, and for `values` in any row.
    #[inline]
    fn make_room(&mut self, count: usize, values: [u16; N]) {
        let holds = |(place, value): (&Place, u16)| match *place {
            Place::Steady(steady) => steady == value,
            Place::Lane(_) => true,
        };
        let fits = self.start as usize + self.len() + count <= self.capacity as usize;
        if !(fits && self.places.iter().zip(values).all(holds)) {
            self.lay_out(count, values);
        }
    }

    /// Moves the rows to the start of their lanes, in new memory if need be. A column that has
    /// stopped varying loses its lane here.
    #[cold]
    fn lay_out(&mut self, count: usize, values: [u16; N]) {
        let (len, mut lanes) = (self.len(), 0);
        let old: [Column; N] = from_fn(|column| self.column(column, 0..len));
        let places = from_fn(|column| {
            let is_steady = match old[column] {
                Column::Steady(value) => len == 0 || value == values[column],
                Column::Varied(cells) => cells.iter().all(|&cell| cell == values[column]),
            };
            lanes += u8::from(!is_steady);
            if is_steady { Place::Steady(values[column]) } else { Place::Lane(lanes - 1) }
        });
        let wanted = (len + count + len / SPARE_FRACTION).max(LEAST_ROWS);
        let capacity = rows_in_allocation(wanted, lanes.into());
        if (places, capacity) == (self.places, self.capacity as usize) {
            let start = std::mem::take(&mut self.start) as usize;
            let lanes = self.cells.chunks_mut(capacity);
            return lanes.for_each(|lane| lane.copy_within(start..start + len, 0));
        }
        let mut cells = Vec::with_capacity(usize::from(lanes) * capacity);
        for (place, old) in places.iter().zip(old) {
            let end = cells.len() + capacity;
            match (place, old) {
                (Place::Steady(_), _) => continue,
                (_, Column::Steady(value)) => cells.resize(end, value),
                (_, Column::Varied(old)) => cells.extend_from_slice(old),
            }
            cells.resize(end, 0);
        }
        let (cells, capacity) = (cells.into(), capacity as u32);
        *self = Columns { cells, capacity, start: 0, len: self.len, places };
    }
}

/// How many rows fit in the memory that an allocator would give for `wanted`.
fn rows_in_allocation(wanted: usize, lanes: usize) -> usize {
    let cells = wanted * lanes.max(1);
    cells.next_multiple_of((1 << cells.ilog2()) / SIZES_PER_DOUBLING) / lanes.max(1)
}

impl Column<'_> {
    /// Calls `take` with each of `values` and its row's cell, in a loop that the compiler vectorises.
    pub fn read(self, values: &mut [f32], take: impl Fn(&mut f32, u16)) {
        match self {
            Column::Steady(cell) => values.iter_mut().for_each(|value| take(value, cell)),
            Column::Varied(cells) => {
                values.iter_mut().zip(cells).for_each(|(value, &cell)| take(value, cell))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn columns_behave_as_a_list_of_rows(
            changes in prop::collection::vec((0..8, 0..200_usize, 0..40_usize, any::<u16>()), 0..200),
        ) {
            let (mut columns, mut model) = (Columns::<3>::default(), Vec::new());
            for (change, at, count, value) in changes {
                let values = [value, u16::from(value % 16 == 0), 7];
                match (change, model.len()) {
                    (0..4, len) => {
                        columns.insert(at.min(len), count, values);
                        model.splice(at.min(len)..at.min(len), vec![values; count]);
                    }
                    (4..6, len @ 1..) => {
                        columns.set(at % len, values);
                        model[at % len] = values;
                    }
                    (_, len) => {
                        columns.drop_front(at);
                        columns.shrink();
                        model.drain(..at.min(len));
                    }
                }
                prop_assert_eq!(&Vec::from_iter((0..columns.len()).map(|at| columns.row(at))), &model);
            }
        }
    }

    #[test]
    fn a_column_takes_memory_only_while_it_varies_within_the_window() {
        let (mut columns, mut sizes) = (Columns::<3>::default(), Vec::new());
        for step in 0..3000 {
            columns.insert(columns.len(), 1, [step, u16::from(step == 1000), 7]);
            columns.drop_front(columns.len().saturating_sub(600));
            sizes.push(columns.cells.len());
        }
        assert_eq!([sizes[999], sizes[1000], sizes[1599], sizes[1700]], [640, 1280, 1280, 640]);
    }
}
