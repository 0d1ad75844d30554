//! The median of each column of a table. With many small jobs this is most of an evaluation, so
//! many columns are sorted at once, by a fixed network of comparisons that the compiler vectorises.

use crate::stats::{from_sort_key, sort_key};
use multiversion::multiversion;

/// The columns that are sorted at once. For 63 rows they fit the processor's nearest cache.
const LANES: usize = 128;
/// What one turn of a vectorised loop takes. It is quicker to sort a few more than to end unevenly.
const LANES_IN_TURN: usize = 32;

/// A part of one row, as sort keys. It begins where a line of that cache does.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Lanes([i32; LANES]);

/// Pairs of places that sort any `count` values when each is put in order: Batcher's merge exchange.
fn sorting_network(count: usize) -> Vec<(usize, usize)> {
    let mut pairs = Vec::new();
    let top = count.next_power_of_two() / 2;
    let mut bit = top;
    while bit > 0 {
        let (mut reach, mut side, mut distance) = (top, 0, bit);
        while distance > 0 {
            let lower = (0..count.saturating_sub(distance)).filter(|place| place & bit == side);
            pairs.extend(lower.map(|place| (place, place + distance)));
            (distance, reach, side) = (reach.saturating_sub(bit), reach / 2, bit);
        }
        bit /= 2;
    }
    pairs
}

/// For rows of equal length. NaN where fewer than `quorum` have a value. Of two middle values it is
/// the lower.
#[multiversion(targets("x86_64+avx2"))]
pub fn column_medians(rows: &[&[f32]], quorum: usize) -> Vec<f32> {
    let (columns, network) = (rows.first().map_or(0, |row| row.len()), sorting_network(rows.len()));
    let (mut medians, mut block) =
        (Vec::with_capacity(columns), vec![Lanes([0; LANES]); rows.len()]);
    for start in (0..columns).step_by(LANES) {
        let counts = &mut [0_u32; LANES][..LANES.min(columns - start)];
        for (lanes, row) in block.iter_mut().zip(rows) {
            for ((key, count), &x) in lanes.0.iter_mut().zip(&mut *counts).zip(&row[start..]) {
                *count += u32::from(!x.is_nan());
                *key = if x.is_nan() { i32::MAX } else { sort_key(x) };
            }
        }
        let width = counts.len().next_multiple_of(LANES_IN_TURN);
        for &(low, high) in &network {
            let Ok([lesser, greater]) = block.get_disjoint_mut([low, high]) else { continue };
            for (a, b) in lesser.0[..width].iter_mut().zip(&mut greater.0) {
                (*a, *b) = (i32::min(*a, *b), i32::max(*a, *b));
            }
        }
        for (lane, count) in counts.iter().map(|&count| count as usize).enumerate() {
            let is_known = count >= quorum.max(1);
            medians.push(if is_known {
                from_sort_key(block[(count - 1) / 2].0[lane])
            } else {
                f32::NAN
            });
        }
    }
    medians
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stats::median;
    use proptest::collection::vec;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn each_column_has_the_median_that_it_has_alone(
            table in vec(vec(prop_oneof![4 => -1.0..9.0_f32, 1 => Just(f32::NAN)], LANES + 3), 1..70),
        ) {
            let rows: Vec<&[f32]> = table.iter().map(Vec::as_slice).collect();
            let alone = (0..LANES + 3).map(|column| median(rows.iter().map(|row| row[column])));
            prop_assert!(column_medians(&rows, 1).into_iter().map(f32::to_bits).eq(alone.map(f32::to_bits)));
        }
    }
}
