//! How much a job computes in each step, by its GPUs' counters.
//!
//! A slow GPU or link leaves that as it is. A larger batch or a heavier model raises it.

use super::gpu_time::own_share::{self, SAMPLED_GPUS};
use super::pace::{Pace, Point};
use super::ports::TrainingPorts;
use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use crate::window::devices::{GpuWindow, gpu};
use crate::window::series::{BUCKET_S, bucket_at};
use std::ops::Range;

/// Points that lie this many of their lengths apart have a stall between them: one step and the stall's 2.2.
const STALL_SPANS: f64 = 3.0;
/// One for each bucket of a window.
const MAX_STALLS: usize = 60;

/// Each series has a value for each of the snapshot's buckets.
pub struct Workload {
    first_bucket: i64,
    /// A typical GPU's tensor cycles a second or, where it has only power, its share of time at work.
    compute: Vec<f32>,
    /// A typical host's bytes a second.
    bytes: Vec<f32>,
    /// The share of the time for which a typical GPU does not wait.
    pub busy: f32,
}

impl Workload {
    pub fn of(snapshot: &Snapshot) -> Workload {
        let hosts = || {
            stats::spread_over(&snapshot.live, SAMPLED_GPUS).map(|&at| &snapshot.job.members[at])
        };
        let gpus = || hosts().filter_map(|host| host.gpus.last());
        let power_shows_waits = snapshot.memory.rhythm.is_some_and(|rhythm| !rhythm.blurred);
        let compute = |gpu: &GpuWindow, bucket| match gpu.series.reading(bucket, gpu::SM_ACTIVE) {
            Some(_) => own_share::work(gpu, bucket),
            None if power_shows_waits => gpu.series.get(bucket, gpu::COMPUTING),
            None => f32::NAN,
        };
        let (ports, buckets) = (TrainingPorts::of(snapshot), || snapshot.buckets.clone());
        Workload {
            first_bucket: snapshot.buckets.start,
            compute: buckets()
                .map(|at| stats::midmean(gpus().map(|gpu| compute(gpu, at))))
                .collect(),
            bytes: buckets()
                .map(|at| mean(hosts().filter_map(|host| ports.sent(host, at))))
                .collect(),
            busy: 1.0 - median(gpus().filter_map(|gpu| own_share::waiting(gpu, &snapshot.buckets))),
        }
    }

    /// Whether counters give the compute. Otherwise own time stands in for it, which overlap distorts.
    pub fn is_counted(&self) -> bool {
        self.compute.iter().any(|compute| !compute.is_nan())
    }

    /// The compute in a step over some time. Without timings, steps are counted by their bytes.
    pub fn per_step(&self, pace: &Pace, time_s: Range<f64>) -> Option<f32> {
        let over = |series: &[f32], time_s: Range<f64>| {
            let place =
                |time_s: f64| usize::try_from(bucket_at(time_s) - self.first_bucket).unwrap_or(0);
            let buckets = series.iter().take(place(time_s.end) + 1).skip(place(time_s.start));
            mean(buckets.copied())
        };
        let work = if pace.in_seconds {
            // The buckets of a step beside a stall hold some of that too.
            let gaps = pace.points.windows(2).map(|pair| pair[0].end_s..pair[1].end_s);
            let stalls: Vec<_> = gaps
                .filter(|gap| gap.end - gap.start > STALL_SPANS * pace.span_s)
                .take(MAX_STALLS)
                .collect();
            let is_clear = |end_s: f64| {
                stalls.iter().all(|it| end_s + BUCKET_S < it.start || it.end + BUCKET_S < end_s)
            };
            let points =
                pace.points.iter().filter(|it| time_s.contains(&it.end_s) && is_clear(it.end_s));
            let of_point =
                |it: &Point| it.step * over(&self.compute, it.end_s - pace.span_s..it.end_s);
            if self.is_counted() {
                mean(points.map(of_point))
            } else {
                mean(points.map(|it| it.own))
            }
        } else {
            over(&self.compute, time_s.clone()) / over(&self.bytes, time_s)
        };
        stats::known(work).filter(|&work| work > 0.0)
    }
}
