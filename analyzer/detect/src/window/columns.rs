//! A queue of rows of two-byte numbers, in which a column that does not vary takes no memory.
//!
//! These are most of the analyzer's memory, and much in them stands still: a healthy GPU's error
//! rates and PCIe width, a port's link rate, and often the calls in a step.

use super::prefetch::prefetch;
use std::array::from_fn;
use std::ops::{BitOr, Range};

const LEAST_ROWS: usize = 32;
/// New memory leaves room for at least this fraction more rows, so that they are seldom moved.
const SPARE_FRACTION: usize = 32;
/// Memory is given back once there is this many times as much as the rows need.
const WASTE_RATIO: usize = 3;
/// Allocators such as mimalloc have four sizes for each doubling, and round up to the next.
const SIZES_PER_DOUBLING: usize = 4;

/// `N` columns, up to 16. The caller keeps far fewer than 2^32 rows.
#[derive(Clone)]
pub struct Columns<const N: usize> {
    /// Room for `capacity` rows of the `width` columns that vary. The rows are from `start` on.
    /// Each lies in one place, so that a report adds it without waiting for memory more than once.
    cells: Box<[u16]>,
    capacity: u32,
    start: u32,
    len: u32,
    width: u8,
    /// The columns that vary, as bits.
    varied: u16,
    /// For one that varies, its place in a row of `cells`. For another, its value.
    columns: [u16; N],
}

impl<const N: usize> Default for Columns<N> {
    fn default() -> Self {
        const { assert!(N <= u16::BITS as usize) };
        let (cells, columns) = (Box::default(), [0; N]);
        Columns { cells, capacity: 0, start: 0, len: 0, width: 0, varied: 0, columns }
    }
}

impl<const N: usize> Columns<N> {
    pub fn len(&self) -> usize {
        self.len as usize
    }

    fn varies(&self, column: usize) -> bool {
        self.varied & (1 << column) != 0
    }

    /// Where a row begins in `cells`.
    fn cell(&self, row: usize) -> usize {
        (self.start as usize + row) * usize::from(self.width)
    }

    /// `row` is less than [`Self::len`], here and below.
    pub fn get(&self, row: usize, column: usize) -> u16 {
        let held = self.columns[column];
        if self.varies(column) { self.cells[self.cell(row) + usize::from(held)] } else { held }
    }

    pub fn row(&self, row: usize) -> [u16; N] {
        from_fn(|column| self.get(row, column))
    }

    /// Calls `take` with each of `values` and the column's cell in its row, from `first` on.
    #[inline(always)]
    pub fn read(
        &self,
        column: usize,
        first: usize,
        values: &mut [f32],
        take: impl Fn(&mut f32, u16),
    ) {
        let held = self.columns[column];
        if !self.varies(column) {
            return values.iter_mut().for_each(|value| take(value, held));
        }
        let (cells, at) = (&self.cells[self.cell(first)..], usize::from(held));
        // Most tracks have two that vary. Their rows are read whole, in a loop that is vectorised.
        if self.width == 2 {
            for (value, &[low, high]) in values.iter_mut().zip(cells.as_chunks().0) {
                let row = u32::from(low) | u32::from(high) << u16::BITS;
                take(value, (row >> (u32::from(held) * u16::BITS)) as u16);
            }
        } else {
            let rows = cells.chunks_exact(self.width.into());
            values.iter_mut().zip(rows).for_each(|(value, row)| take(value, row[at]));
        }
    }

    /// Those of `rows` for which there is room.
    pub fn prefetch(&self, rows: Range<usize>) {
        prefetch(&self.cells[self.cell(rows.start)..self.cell(rows.end).min(self.cells.len())]);
    }

    pub fn set(&mut self, row: usize, values: [u16; N]) {
        self.make_room(0, values);
        self.write(row, values);
    }

    fn write(&mut self, row: usize, values: [u16; N]) {
        let (first, mut varied) = (self.cell(row), self.varied);
        for cell in &mut self.cells[first..][..self.width.into()] {
            *cell = values[varied.trailing_zeros() as usize];
            varied &= varied - 1;
        }
    }

    /// Puts `count` rows of `values` before `row`, which may be [`Self::len`].
    #[inline]
    pub fn insert(&mut self, row: usize, count: usize, values: [u16; N]) {
        self.make_room(count, values);
        if row < self.len() {
            let (later, to) = (self.cell(row)..self.cell(self.len()), self.cell(row + count));
            self.cells.copy_within(later, to);
        }
        (row..row + count).for_each(|row| self.write(row, values));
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
        let differs = |column: usize| u16::from(self.columns[column] != values[column]) << column;
        let is_steady = (0..N).map(differs).fold(0, BitOr::bitor) & !self.varied == 0;
        if !is_steady || self.start as usize + self.len() + count > self.capacity as usize {
            self.lay_out(count, values);
        }
    }

    /// Moves the rows to the start of their memory, which is new if need be. A column that has
    /// stopped varying loses its cells here.
    #[cold]
    fn lay_out(&mut self, count: usize, values: [u16; N]) {
        let (len, mut new) =
            (self.len(), Columns { len: self.len, columns: values, ..Self::default() });
        let will_vary = |&column: &usize| {
            let rows = if self.varies(column) { len } else { len.min(1) };
            (0..rows).any(|row| self.get(row, column) != values[column])
        };
        for column in (0..N).filter(will_vary) {
            new.columns[column] = new.width.into();
            (new.varied, new.width) = (new.varied | 1 << column, new.width + 1);
        }
        let wanted = (len + count + len / SPARE_FRACTION).max(LEAST_ROWS);
        new.capacity = rows_in_allocation(wanted, new.width.into()) as u32;
        let (size, rows) = (new.cell(new.capacity as usize), self.cell(0)..self.cell(len));
        if new.varied != self.varied {
            new.cells = vec![0; size].into();
            (0..len).for_each(|row| new.write(row, self.row(row)));
        } else if size != self.cells.len() {
            new.cells = vec![0; size].into();
            new.cells[..rows.len()].copy_from_slice(&self.cells[rows]);
        } else {
            new.cells = std::mem::take(&mut self.cells);
            new.cells.copy_within(rows, 0);
        }
        *self = new;
    }
}

/// How many rows fit in the memory that an allocator would give for `wanted`.
fn rows_in_allocation(wanted: usize, width: usize) -> usize {
    let cells = wanted * width.max(1);
    cells.next_multiple_of((1 << cells.ilog2()) / SIZES_PER_DOUBLING) / width.max(1)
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
                for column in 0..3 {
                    let first = at.min(model.len());
                    let mut read = vec![f32::NAN; model.len() - first];
                    columns.read(column, first, &mut read, |value, cell| *value = cell.into());
                    prop_assert!(read.into_iter().eq(model[first..].iter().map(|row| f32::from(row[column]))));
                }
                columns.prefetch(model.len()..model.len() + count);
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
