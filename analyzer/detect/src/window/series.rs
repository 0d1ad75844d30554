//! Counters over the window, as means in ten-second buckets of two bytes a value.

use super::packed::Packed;
use std::collections::VecDeque;
use std::ops::Range;

pub const BUCKET_S: f64 = 10.0;

/// The bucket that holds the moment just before `time_s`.
pub fn bucket_at(time_s: f64) -> i64 {
    ((time_s / BUCKET_S).ceil() as i64).saturating_sub(1)
}

/// A value from 2^-20 to 2^44 within 0.05%, or zero, or none.
#[derive(Clone, Copy, Default)]
struct Value(Packed<10, 20>);

impl Value {
    fn new(value: f32) -> Self {
        Value(Packed(Packed::<10, 20>::new(value).0.max(1)))
    }

    fn get(self) -> f32 {
        match self.0 {
            Packed(0) => f32::NAN,
            Packed(1) => 0.0,
            packed => packed.get(),
        }
    }
}

#[derive(Clone, Copy)]
struct Bucket<const N: usize> {
    reports: u16,
    values: [Value; N],
}

/// `N` counters of one device.
#[derive(Clone, Default)]
pub struct Series<const N: usize> {
    first: i64,
    buckets: VecDeque<Bucket<N>>,
}

impl<const N: usize> Series<N> {
    /// Adds a report's values. The caller keeps `bucket` within the window.
    pub fn add(&mut self, bucket: i64, values: [Option<f32>; N]) {
        let empty = Bucket { reports: 0, values: [Value::default(); N] };
        if self.buckets.is_empty() {
            self.first = bucket;
        }
        super::make_room(&mut self.buckets, 1);
        while bucket < self.first {
            self.buckets.push_front(empty);
            self.first -= 1;
        }
        let index = (bucket - self.first) as usize;
        self.buckets.resize(self.buckets.len().max(index + 1), empty);
        let Bucket { reports, values: means } = &mut self.buckets[index];
        *reports = reports.saturating_add(1);
        for (mean, value) in means.iter_mut().zip(values) {
            if let Some(value) = value {
                let old = mean.get();
                *mean = Value::new(if old.is_nan() {
                    value
                } else {
                    old + (value - old) / f32::from(*reports)
                });
            }
        }
    }

    pub fn drop_before(&mut self, bucket: i64) {
        let old = usize::try_from(bucket - self.first).unwrap_or(0).min(self.buckets.len());
        self.buckets.drain(..old);
        self.first += old as i64;
    }

    pub fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    /// The buckets that have a report, oldest first.
    pub fn filled(&self) -> impl DoubleEndedIterator<Item = i64> + Clone {
        let places = (0..self.buckets.len()).filter(|&place| self.buckets[place].reports > 0);
        places.map(|place| self.first + place as i64)
    }

    /// One counter in one bucket, or NaN.
    pub fn get(&self, bucket: i64, column: usize) -> f32 {
        let held =
            usize::try_from(bucket - self.first).ok().and_then(|index| self.buckets.get(index));
        held.map_or(f32::NAN, |bucket| bucket.values[column].get())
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
            assert!((Value::new(value).get() / value - 1.0).abs() < 5e-4);
        }
        let mut series = Series::<2>::default();
        series.add(7, [Some(0.0), None]);
        series.add(5, [Some(1.0), Some(2.0)]);
        series.add(5, [Some(3.0), None]);
        assert_eq!(series.values(7), Some([Some(0.0), None]));
        assert_eq!(series.values(6), None);
        assert_eq!(series.values(5), Some([Some(2.0), Some(2.0)]));
    }
}
