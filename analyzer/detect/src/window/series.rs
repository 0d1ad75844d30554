//! Counters over the window, as means in ten-second buckets of two bytes a value.

use super::columns::Columns;
use super::packed::Packed;
use smallvec::SmallVec;
use std::ops::Range;

pub const BUCKET_S: f64 = 10.0;
/// Those of the default window, and of the reports that come until the next evaluation.
const USUAL_BUCKETS: usize = 64;

/// The bucket that holds the moment just before `time_s`.
pub fn bucket_at(time_s: f64) -> i64 {
    ((time_s / BUCKET_S).ceil() as i64).saturating_sub(1)
}

/// A value from 2^-20 to 2^44 within 0.05%. Its two least codes are taken for these.
type Value = Packed<10, 20>;
const NONE: u16 = 0;
const ZERO: u16 = 1;

fn pack(value: f32) -> u16 {
    Value::new(value).0.max(ZERO)
}

fn unpack(cell: u16) -> f32 {
    match cell {
        NONE => f32::NAN,
        ZERO => 0.0,
        _ => Packed::<10, 20>(cell).get(),
    }
}

/// `N` counters of one device.
#[derive(Clone, Default)]
pub struct Series<const N: usize> {
    first: i64,
    /// How many each bucket has had, up to 255. Later ones all weigh as the last of those does.
    reports: SmallVec<[u8; USUAL_BUCKETS]>,
    /// A bucket with no report repeats another, so that a gap does not make a steady column vary.
    means: Columns<N>,
}

impl<const N: usize> Series<N> {
    /// Adds a report's values. The caller keeps `bucket` within the window.
    pub fn add(&mut self, bucket: i64, values: [Option<f32>; N]) {
        if self.is_empty() {
            self.first = bucket;
        }
        if let Some(index) = self.index(bucket) {
            let reports = self.reports[index].saturating_add(1);
            let mut means = self.means.row(index);
            for (mean, value) in means.iter_mut().zip(values) {
                let Some(value) = value else { continue };
                let old = if *mean == NONE { value } else { unpack(*mean) };
                *mean = pack(old + (value - old) / f32::from(reports));
            }
            self.reports[index] = reports;
            return self.means.set(index, means);
        }
        let means = values.map(|value| value.map_or(NONE, pack));
        if bucket < self.first {
            let count = (self.first - bucket) as usize;
            self.reports.insert_many(0, std::iter::repeat_n(0, count));
            self.means.insert(0, count, means);
            self.first = bucket;
        }
        let (index, len) = ((bucket - self.first) as usize, self.reports.len());
        if index < len {
            self.means.set(index, means);
        } else {
            self.reports.resize(index + 1, 0);
            self.means.insert(len, index + 1 - len, means);
        }
        self.reports[index] = 1;
    }

    pub fn drop_before(&mut self, bucket: i64) {
        let old = usize::try_from(bucket - self.first).unwrap_or(0).min(self.reports.len());
        self.reports.drain(..old);
        self.means.drop_front(old);
        self.first += old as i64;
    }

    pub fn prefetch_latest(&self) {
        self.means.prefetch(self.means.len().saturating_sub(2)..self.means.len() + 1);
    }

    pub fn is_empty(&self) -> bool {
        self.reports.is_empty()
    }

    /// The buckets that have a report, oldest first.
    pub fn filled(&self) -> impl DoubleEndedIterator<Item = i64> + Clone {
        let places = (0..self.reports.len()).filter(|&place| self.reports[place] > 0);
        places.map(|place| self.first + place as i64)
    }

    /// Where a bucket is kept, if it has a report.
    fn index(&self, bucket: i64) -> Option<usize> {
        let index = usize::try_from(bucket - self.first).ok()?;
        (*self.reports.get(index)? > 0).then_some(index)
    }

    /// One counter in one bucket, or NaN.
    pub fn get(&self, bucket: i64, column: usize) -> f32 {
        self.index(bucket).map_or(f32::NAN, |index| unpack(self.means.get(index, column)))
    }

    /// One counter in one bucket.
    pub fn reading(&self, bucket: i64, column: usize) -> Option<f32> {
        Some(self.get(bucket, column)).filter(|value| !value.is_nan())
    }

    pub fn column(
        &self,
        buckets: &Range<i64>,
        column: usize,
    ) -> impl Iterator<Item = f32> + Clone + use<'_, N> {
        buckets.clone().map(move |bucket| self.get(bucket, column))
    }

    /// Every counter in one bucket, if it has any.
    pub fn values(&self, bucket: i64) -> Option<[Option<f32>; N]> {
        let values =
            std::array::from_fn(|column| Some(self.get(bucket, column)).filter(|x| !x.is_nan()));
        values.iter().any(Option::is_some).then_some(values)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_their_precision_and_zero_is_not_missing() {
        for value in [1e-5, 0.8137, 1980.0, 4e11] {
            assert!((unpack(pack(value)) / value - 1.0).abs() < 5e-4);
        }
        let mut series = Series::<2>::default();
        series.add(7, [Some(0.0), None]);
        series.add(5, [Some(1.0), Some(2.0)]);
        series.add(5, [Some(3.0), None]);
        assert_eq!(series.values(7), Some([Some(0.0), None]));
        assert_eq!(series.values(6), None);
        assert_eq!(series.values(5), Some([Some(2.0), Some(2.0)]));
        series.add(6, [None, Some(4.0)]);
        series.add(9, [Some(5.0), None]);
        let second = series.column(&(4..11), 1).map(|value| value.max(-1.0));
        assert!(second.eq([-1.0, 2.0, 4.0, -1.0, -1.0, -1.0, -1.0]));
        assert!(series.filled().eq([5, 6, 7, 9]));
    }
}
