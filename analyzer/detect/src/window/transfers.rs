//! The best rate that one process saw in one group, or with one peer, in each ten-second bucket.

use super::packed::Packed;
use super::prefetch::prefetch;
use laggard_telemetry::report::Transfer;
use std::collections::VecDeque;
use std::ops::Range;

/// From one byte a second to 2^64, within 0.05%. Zero is none.
type Rate = Packed<10, 0>;

#[derive(Clone)]
pub struct TransferWindow {
    /// The latest description.
    pub latest: Transfer,
    first: i64,
    rates: VecDeque<Rate>,
}

impl TransferWindow {
    pub fn new(transfer: &Transfer, bucket: i64) -> Self {
        TransferWindow { latest: *transfer, first: bucket, rates: VecDeque::new() }
    }

    /// The caller keeps `bucket` within the window.
    pub fn add(&mut self, transfer: &Transfer, bucket: i64) {
        let is_newest = bucket >= self.buckets().end - 1;
        // Rates of calls of another kind, or of under half or over twice the size, do not compare.
        let (known, new) = (self.latest.call_bytes, transfer.call_bytes);
        if transfer.op != self.latest.op || known > 2.0 * new || new > 2.0 * known {
            if !is_newest {
                return;
            }
            self.rates.clear();
        }
        if is_newest {
            self.latest = *transfer;
        }
        if self.rates.is_empty() {
            self.first = bucket;
        }
        while bucket < self.first {
            self.rates.push_front(Rate::default());
            self.first -= 1;
        }
        let index = (bucket - self.first) as usize;
        self.rates.resize(self.rates.len().max(index + 1), Rate::default());
        self.rates[index].0 = self.rates[index].0.max(Rate::new(transfer.bytes_per_s).0);
    }

    pub fn prefetch_latest(&self) {
        prefetch(self.rates.back().map_or(&[], std::slice::from_ref));
    }

    pub fn buckets(&self) -> Range<i64> {
        self.first..self.first + self.rates.len() as i64
    }

    /// The best bytes a second in some buckets.
    pub fn best(&self, buckets: Range<i64>) -> Option<f32> {
        let index =
            |bucket: i64| (bucket.saturating_sub(self.first).max(0) as usize).min(self.rates.len());
        let rates = self.rates.range(index(buckets.start)..index(buckets.end.max(buckets.start)));
        let best = rates.map(|rate| rate.0).fold(0, u16::max);
        (best > 0).then(|| Rate::get(Packed(best)))
    }

    /// False if nothing is left.
    pub fn drop_before(&mut self, bucket: i64) -> bool {
        let old = usize::try_from(bucket - self.first).unwrap_or(0).min(self.rates.len());
        self.rates.drain(..old);
        self.first += old as i64;
        !self.rates.is_empty()
    }
}
