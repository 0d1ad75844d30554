//! Rows as they are held in memory, and how a series of them is put in order.

use laggard_telemetry::sample::{Call, GpuHealth, GpuSample, Op, PortSample, Timing};
use std::sync::Arc;

/// A row this far, and ten times the series' length, from all the others has a wrong time.
const STRAY_AFTER_S: f64 = 3600.0;

/// As much of a job's name as a row gives.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Job {
    pub id: Option<Arc<str>>,
    pub attempt: Option<u32>,
}

/// What many calls have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stream {
    pub group: u64,
    pub op: Op,
    pub peer: Option<u32>,
    pub group_rank: Option<u32>,
    pub group_size: Option<u32>,
    pub has_starts: bool,
    /// Whether the PyTorch hook timed them.
    pub is_from_hook: bool,
}

/// A call in 40 bytes.
#[derive(Clone, Copy)]
pub struct CallRow {
    pub known_s: f64,
    pub seq: u64,
    /// Both are `u64::MAX` where unknown.
    bytes: u64,
    step: u64,
    /// Negative for a call that has only been entered.
    duration_s: f32,
    pub stream: u32,
}

impl CallRow {
    pub fn new(
        stream: u32,
        seq: u64,
        bytes: Option<u64>,
        step: Option<u64>,
        timing: Timing,
    ) -> Self {
        let duration_s = match timing {
            Timing::Entered { .. } => -1.0,
            Timing::Finished { duration_s, .. } | Timing::DurationOnly { duration_s, .. } => {
                duration_s
            }
        };
        let [bytes, step] = [bytes, step].map(|known| known.unwrap_or(u64::MAX));
        CallRow {
            known_s: timing.known_at_s(),
            seq,
            bytes,
            step,
            duration_s: duration_s as f32,
            stream,
        }
    }

    pub fn duration_s(&self) -> Option<f64> {
        (self.duration_s >= 0.0).then_some(self.duration_s.into())
    }

    pub fn step(&self) -> Option<u64> {
        Some(self.step).filter(|&step| step != u64::MAX)
    }

    /// The same call as it was when it began.
    pub fn entered(&self) -> CallRow {
        let known_s = self.known_s - self.duration_s().unwrap_or(0.0);
        CallRow { known_s, duration_s: -1.0, ..*self }
    }

    pub fn call(&self, streams: &[Stream]) -> Call {
        let Stream { group, op, peer, group_rank, group_size, has_starts, .. } =
            streams[self.stream as usize];
        let timing = match self.duration_s() {
            None => Timing::Entered { start_s: self.known_s },
            Some(duration_s) if has_starts => {
                Timing::Finished { start_s: self.known_s - duration_s, duration_s }
            }
            Some(duration_s) => Timing::DurationOnly { seen_s: self.known_s, duration_s },
        };
        let bytes = Some(self.bytes).filter(|&bytes| bytes != u64::MAX);
        Call { group, op, seq: self.seq, bytes, peer, group_rank, group_size, timing }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct GpuRow {
    pub sample: GpuSample,
    pub temperature_c: Option<f32>,
    /// The link's generation and width.
    pub pcie: [Option<u8>; 2],
}

impl GpuRow {
    pub fn health(&self) -> Option<GpuHealth> {
        let [pcie_generation, pcie_width] = self.pcie.map(|number| number.map(u32::from));
        let blank = GpuHealth { time_s: self.sample.time_s, ..GpuHealth::default() };
        let health =
            GpuHealth { temperature_c: self.temperature_c, pcie_generation, pcie_width, ..blank };
        (health != blank).then_some(health)
    }
}

pub trait Timed {
    fn time_s(&self) -> f64;
    fn shift(&mut self, by_s: f64);
}

macro_rules! timed {
    ($($row:ty => $($field:tt).+,)*) => {$(
        impl Timed for $row {
            fn time_s(&self) -> f64 {
                self.$($field).+
            }

            fn shift(&mut self, by_s: f64) {
                self.$($field).+ += by_s;
            }
        }
    )*};
}

timed! {
    CallRow => known_s,
    PortSample => time_s,
    GpuRow => sample.time_s,
    GpuHealth => time_s,
    (f64, usize) => 0,
    (f64,) => 0,
    (f64, laggard_telemetry::sample::JobRef) => 0,
    (f64, laggard_telemetry::sample::GpuIdentity) => 0,
}

pub fn shift(rows: &mut [impl Timed], by_s: f64) {
    rows.iter_mut().for_each(|row| row.shift(by_s));
}

pub fn sort_calls(rows: &mut Vec<CallRow>) {
    let identity = |row: &CallRow| (row.seq, row.stream, row.duration_s.to_bits());
    rows.sort_unstable_by(|a, b| {
        a.known_s.total_cmp(&b.known_s).then_with(|| identity(a).cmp(&identity(b)))
    });
    rows.dedup_by(|a, b| a.known_s == b.known_s && identity(a) == identity(b));
}

pub fn sort_samples<T: Timed + PartialEq>(rows: &mut Vec<T>) {
    rows.sort_by(|a, b| a.time_s().total_cmp(&b.time_s()));
    rows.dedup();
}

/// Removes the few sorted rows whose times are nowhere near the rest, and counts them.
pub fn drop_strays(rows: &mut Vec<impl Timed>) -> usize {
    let (count, few) = (rows.len(), rows.len() / 100 + 1);
    if count < 10 {
        return 0;
    }
    let (from_s, to_s) = (rows[few].time_s(), rows[count - 1 - few].time_s());
    let reach_s = STRAY_AFTER_S.max(10.0 * (to_s - from_s));
    rows.truncate(rows.partition_point(|row| row.time_s() <= to_s + reach_s));
    rows.drain(..rows.partition_point(|row| row.time_s() < from_s - reach_s));
    count - rows.len()
}
