//! The median of each column of a table. With many small jobs this is most of an evaluation, so
//! many columns are sorted at once, by a fixed network of comparisons that the compiler vectorises.

use std::array::from_fn;

const LANES: usize = 16;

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

/// NaN where fewer than `quorum` rows have a value. Of two middle values it is the lower.
pub fn column_medians(rows: &[&[f32]], quorum: usize) -> Vec<f32> {
    let (columns, network) = (rows.first().map_or(0, |row| row.len()), sorting_network(rows.len()));
    let (mut quantiles, mut block) = (Vec::with_capacity(columns), vec![[0.0; LANES]; rows.len()]);
    for start in (0..columns).step_by(LANES) {
        let mut counts = [0_u32; LANES];
        for (lanes, row) in block.iter_mut().zip(rows) {
            let padded = || from_fn(|lane| row.get(start + lane).copied().unwrap_or(f32::NAN));
            let values: [f32; LANES] = row[start..].first_chunk().copied().unwrap_or_else(padded);
            counts = from_fn(|lane| counts[lane] + u32::from(!values[lane].is_nan()));
            *lanes = values.map(|x| if x < f32::INFINITY { x } else { f32::INFINITY });
        }
        for &(low, high) in &network {
            let (a, b) = (block[low], block[high]);
            block[low] = from_fn(|lane| if a[lane] < b[lane] { a[lane] } else { b[lane] });
            block[high] = from_fn(|lane| if a[lane] > b[lane] { a[lane] } else { b[lane] });
        }
        let quantile = |lane: usize| {
            if (counts[lane] as usize) < quorum.max(1) {
                return f32::NAN;
            }
            block[(counts[lane] as usize - 1) / 2][lane]
        };
        quantiles.extend((0..LANES.min(columns - start)).map(quantile));
    }
    quantiles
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
