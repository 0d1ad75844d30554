//! The GPUs' own shares side by side, in blocks of time that each hold a whole step or more.

use super::own_share::OwnShare;
use crate::model::Snapshot;
use crate::stats::{self, mean, median, quantile};
use crate::window::devices::GpuWindow;
use crate::window::series::BUCKET_S;
use std::ops::Range;

/// The most GPUs from which the job's own share is taken.
pub const REFERENCE_GPUS: usize = 255;
/// The job's level is the mean of this share of its GPUs, the least busy. A margin, which leaves
/// room for two slow hosts in five.
const SOUND_SHARE: f32 = 0.6;
/// Under this an own share is mostly the error of the waiting level, and has no useful logarithm.
const LEAST_OWN_SHARE: f32 = 0.08;

/// Runs of equally many buckets, of which the last ends with the job's last whole bucket.
#[derive(Clone, Copy, Default)]
pub struct Blocks {
    first_bucket: i64,
    buckets_each: usize,
    /// How many of a block's buckets should have a reading.
    readings_each: usize,
    pub count: usize,
}

impl Blocks {
    pub fn new(snapshot: &Snapshot, step_s: Option<f64>) -> Blocks {
        /// A report that ends this little before a bucket does has filled it.
        const ROUNDING_S: f64 = 0.01;
        let end = ((snapshot.job.last_data_s + ROUNDING_S) / BUCKET_S).floor() as i64;
        let whole = snapshot.buckets.start..snapshot.buckets.end.min(end);
        let buckets_each = step_s.map_or(1, |step_s| (step_s / BUCKET_S).round() as usize).max(1);
        let apart = snapshot.buckets_apart as usize;
        let (buckets_each, readings_each) =
            (buckets_each.max(apart), (buckets_each / apart).max(1));
        let count = whole.clone().count() / buckets_each;
        let first_bucket = whole.end - (count * buckets_each) as i64;
        Blocks { first_bucket, buckets_each, readings_each, count }
    }

    /// The buckets from the start of `block` to the end of the last.
    pub fn since(self, block: usize) -> Range<i64> {
        let start = |block: usize| self.first_bucket + (block * self.buckets_each) as i64;
        start(block)..start(self.count)
    }

    /// The buckets of one block.
    pub fn buckets(self, block: usize) -> Range<i64> {
        self.since(block).start..self.since(block + 1).start
    }

    pub fn length_s(self) -> f64 {
        self.buckets_each as f64 * BUCKET_S
    }

    pub fn start_s(self, block: usize) -> f64 {
        self.since(block).start as f64 * BUCKET_S
    }

    /// The block whose start is nearest to `time_s`.
    pub fn at(self, time_s: f64) -> usize {
        (((time_s - self.start_s(0)) / self.length_s()).round() as usize).min(self.count)
    }

    /// The mean of each block, from a value for each of their buckets. NaN where most are missing.
    pub fn means(self, by_bucket: Vec<f32>) -> Vec<f32> {
        if self.buckets_each <= 1 {
            return by_bucket;
        }
        let of_block = |block: &[f32]| {
            let read = block.iter().filter(|value| !value.is_nan()).count();
            if 2 * read > self.readings_each { mean(block.iter().copied()) } else { f32::NAN }
        };
        by_bucket.chunks(self.buckets_each).map(of_block).collect()
    }
}

/// One GPU, with a value for each block.
pub struct Row<'a> {
    pub member: usize,
    pub gpu: &'a GpuWindow,
    pub own: Vec<f32>,
    /// The logarithm of its own share, less the job's.
    pub excess: Vec<f32>,
}

#[derive(Default)]
pub struct Table<'a> {
    pub blocks: Blocks,
    pub rows: Vec<Row<'a>>,
    /// The logarithm of the job's own share in each block.
    pub common: Vec<f32>,
}

impl<'a> Table<'a> {
    /// `shares` are over the buckets of `blocks`.
    pub fn new(blocks: Blocks, shares: Vec<OwnShare<'a>>) -> Self {
        let row = |OwnShare { member, gpu, own }: OwnShare<'a>| {
            let mut own = blocks.means(own);
            own.iter_mut().filter(|own| **own < LEAST_OWN_SHARE).for_each(|own| *own = f32::NAN);
            Row { member, gpu, excess: own.iter().map(|own| own.ln()).collect(), own }
        };
        let mut rows: Vec<Row> = shares.into_iter().map(row).collect();

        // Each GPU counts by how far it is from its own level, so that roles may differ.
        let sample = stats::spread_over(&rows, REFERENCE_GPUS);
        let sample: Vec<_> =
            sample.map(|row| (&row.excess, median(row.excess.iter().copied()))).collect();
        let levels = || sample.iter().map(|(_, level)| *level);
        let cutoff = quantile(levels(), SOUND_SHARE);
        let job_level = mean(levels().filter(|&level| level <= cutoff));
        let common =
            |block: usize| job_level + median(sample.iter().map(|(own, level)| own[block] - level));
        let common: Vec<f32> = (0..blocks.count).map(common).collect();
        for row in &mut rows {
            row.excess.iter_mut().zip(&common).for_each(|(excess, common)| *excess -= common);
        }
        Table { blocks, rows, common }
    }

    /// At most `most` of the GPUs that are not on the host of `member`.
    pub fn elsewhere(&self, member: usize, most: usize) -> impl Iterator<Item = &Row<'a>> + Clone {
        stats::spread_over(&self.rows, most).filter(move |row| row.member != member)
    }
}
