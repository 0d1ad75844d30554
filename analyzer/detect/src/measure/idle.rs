//! How long GPUs have no kernel to run, against their peers.

use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use crate::window::devices::{GpuWindow, gpu};
use crate::window::series::bucket_at;
use std::ops::Range;

/// Idling accounts for a delay if it covers half of it, which is more than anything else can.
const MOST_OF_IT: f32 = 0.5;
/// The most other hosts whose GPUs are taken as peers.
const SAMPLED_HOSTS: usize = 7;

/// Whether `gpus` of a host have sat idle since `since_s` for about `share` of the time more than
/// their peers. No `gpus` stands for all of the host's. False where utilisation is unknown.
pub fn sat_idle(
    snapshot: &Snapshot,
    member: usize,
    gpus: &[u32],
    since_s: f64,
    share: f32,
) -> bool {
    let since = bucket_at(since_s).max(snapshot.buckets.start)..snapshot.buckets.end;
    excess(snapshot, member, gpus, &since).is_some_and(|idle| idle >= MOST_OF_IT * share)
}

/// The share of some buckets for which those GPUs sat idle, less that of their peers.
pub fn excess(
    snapshot: &Snapshot,
    member: usize,
    gpus: &[u32],
    buckets: &Range<i64>,
) -> Option<f32> {
    let idle = |gpu: &GpuWindow| 1.0 - mean(gpu.series.column(buckets, gpu::UTILIZATION));
    let is_own = |gpu: &GpuWindow| gpus.is_empty() || gpus.contains(&gpu.index);
    let gpus_of = |member: usize| snapshot.job.members[member].gpus.iter();
    // On a job's only host, the peers are that host's other GPUs.
    let elsewhere =
        stats::spread_over(&snapshot.live, SAMPLED_HOSTS).filter(|&&other| other != member);
    let peers = elsewhere
        .flat_map(|&other| gpus_of(other))
        .chain(gpus_of(member).filter(|gpu| !is_own(gpu)));
    let own = gpus_of(member).filter(|gpu| is_own(gpu));
    stats::known(median(own.map(idle)) - median(peers.map(idle)))
}
