//! Each GPU's *own share*: the part of the time in which it is not waiting in a collective.
//!
//! All of a job's GPUs have the same step, so own shares are in proportion to own times. The GPU
//! that the others wait for has the largest, whether it computes or sits idle.

use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use crate::window::devices::{GpuWindow, gpu};
use std::ops::Range;

/// The share of a GPU's SMs that a waiting NCCL kernel keeps active (NVIDIA/nccl issue 1432).
const WAITING_ACTIVITY: f32 = 0.15;
/// Activity tells work from waiting only where work keeps twice as many SMs active.
const LEAST_WORKING_ACTIVITY: f32 = 2.0 * WAITING_ACTIVITY;
/// A GPU whose utilisation is mostly under this is not part of the training. A margin: one that
/// trains or waits reads 100%, and one that its host holds up for good reads 2-6%.
const AT_WORK: f32 = 0.3;
/// Idling for longer than this share of a step at a time is a stall, such as a checkpoint, and not
/// lateness. A margin: a loader would have to slow the job by 150% to reach it.
const STALL_STEPS: f32 = 0.6;
/// The same where the step is short or unknown: a few readings of utilisation.
const LEAST_STALL_S: f32 = 0.4;
/// A stall that takes this share of a bucket spoils it for all GPUs, and its neighbours too,
/// because hosts report at different moments. A margin.
const LONG_STALL: f32 = 0.25;
/// Power that is averaged over a second shows next to no waits, so fewer than this say nothing.
const LEAST_WAITING_BY_POWER: f32 = 0.01;
/// The most GPUs from which a median over the job is taken.
pub const SAMPLED_GPUS: usize = 31;

/// One working GPU.
pub struct OwnShare<'a> {
    pub member: usize,
    pub gpu: &'a GpuWindow,
    /// In each bucket. NaN in a stall.
    pub own: Vec<f32>,
}

/// The job's working GPUs, and the share of time in which the job stood still for one GPU's sake.
pub fn of_gpus<'a>(
    snapshot: &Snapshot<'a>,
    buckets: &Range<i64>,
    step_s: Option<f64>,
) -> (Vec<OwnShare<'a>>, f32) {
    let count = buckets.clone().count();
    let works = |(_, gpu): &(usize, &GpuWindow)| {
        let idle = gpu.series.column(buckets, gpu::UTILIZATION).filter(|&used| used < AT_WORK);
        2 * idle.count() * snapshot.buckets_apart as usize <= count
    };
    let gpus: Vec<_> = snapshot.gpus().filter(works).collect();
    let at_work = |gpu: &GpuWindow| {
        let column = |column| gpu.series.column(buckets, column);
        median(
            column(gpu::SM_ACTIVE)
                .zip(column(gpu::COMPUTING))
                .map(|(active, share)| active / share),
        )
    };
    // One level for the whole job: each GPU's own peak is too coarse to compare GPUs by.
    let working = median(stats::spread_over(&gpus, SAMPLED_GPUS).map(|(_, gpu)| at_work(gpu)));
    let working = (working >= LEAST_WORKING_ACTIVITY).then_some(working);
    let stall_s = (STALL_STEPS * step_s.unwrap_or(0.0) as f32).max(LEAST_STALL_S);

    let mut stalled = vec![0.0_f32; count];
    let mut own = |gpu: &GpuWindow, place: usize, bucket: i64| {
        let read = |column| gpu.series.reading(bucket, column);
        let used = read(gpu::UTILIZATION).map_or(1.0, |used| used.min(1.0));
        let by_activity = |used: f32| {
            let (active, working) = read(gpu::SM_ACTIVE).zip(working)?;
            Some((active - WAITING_ACTIVITY * used) / (working - WAITING_ACTIVITY))
        };
        // Of sparse readings only the activity is a mean. The rest are of one moment in a step.
        if snapshot.is_sparse() {
            return by_activity(1.0).filter(|_| used >= AT_WORK);
        }
        if read(gpu::LONGEST_IDLE).is_some_and(|idle_s| idle_s > stall_s) {
            stalled[place] = stalled[place].max(1.0 - used);
            return None;
        }
        Some(by_activity(used).or_else(|| read(gpu::COMPUTING))? + 1.0 - used)
    };
    let share = |(member, gpu)| {
        let own = buckets.clone().enumerate().map(|(place, bucket)| own(gpu, place, bucket));
        OwnShare { member, gpu, own: own.map(|own| own.unwrap_or(f32::NAN)).collect() }
    };
    let mut shares: Vec<OwnShare> = gpus.into_iter().map(share).collect();
    for place in (0..count).filter(|&place| stalled[place] >= LONG_STALL) {
        let around = place.saturating_sub(1)..=(place + 1).min(count - 1);
        shares.iter_mut().for_each(|share| share.own[around.clone()].fill(f32::NAN));
    }
    (shares, mean(stalled).max(0.0))
}

/// The tensor cycles that a GPU completes in a second. They are the same for each step of a role,
/// however slow the GPU, so they give both its role and the job's pace.
pub fn work(gpu: &GpuWindow, bucket: i64) -> f32 {
    gpu.series.get(bucket, gpu::TENSOR_ACTIVE)
        * gpu.series.reading(bucket, gpu::CLOCK).unwrap_or(1.0)
}

/// The share of some buckets in which a GPU does not wait, by its own peak of activity. That is
/// coarser than its own share, but comparable between GPUs that work at different levels.
pub fn busy_share(gpu: &GpuWindow, buckets: &Range<i64>) -> f32 {
    let column = |column| gpu.series.column(buckets, column);
    mean(
        column(gpu::COMPUTING)
            .zip(column(gpu::UTILIZATION))
            .map(|(busy, used)| busy + 1.0 - used.min(1.0)),
    )
}

/// The share of some buckets for which a GPU waits. `None` where its readings do not show that.
pub fn waiting(gpu: &GpuWindow, buckets: &Range<i64>) -> Option<f32> {
    let column = |column| gpu.series.column(buckets, column);
    let shown = stats::known(1.0 - busy_share(gpu, buckets))?;
    match stats::known(mean(column(gpu::SM_ACTIVE)) / mean(column(gpu::COMPUTING))) {
        // Its busy share counts a waiting kernel's activity as that much work.
        Some(at_work) => {
            (at_work >= LEAST_WORKING_ACTIVITY).then(|| shown / (1.0 - WAITING_ACTIVITY / at_work))
        }
        None => (shown >= LEAST_WAITING_BY_POWER).then_some(shown),
    }
}
