//! How long a GPU has no kernel to run, against its peers.

use crate::model::Snapshot;
use crate::stats::median;
use crate::window::devices::{GpuWindow, gpu};
use crate::window::series::bucket_at;

/// Whether `gpus` of a host have sat idle since `since_s` for about `share` of the time more than
/// other hosts' GPUs. No `gpus` stands for all of the host's. False where utilisation is unknown.
pub fn sat_idle(
    snapshot: &Snapshot,
    member: usize,
    gpus: &[u32],
    since_s: f64,
    share: f32,
) -> bool {
    let since = bucket_at(since_s).max(snapshot.buckets.start)..snapshot.buckets.end;
    let idle = |gpu: &GpuWindow| 1.0 - median(gpu.series.column(&since, gpu::UTILIZATION));
    let own = snapshot.job.members[member]
        .gpus
        .iter()
        .filter(|gpu| gpus.is_empty() || gpus.contains(&gpu.index));
    let peers = snapshot.gpus().filter(|(other, _)| *other != member).take(31);
    median(own.map(idle)) - median(peers.map(|(_, gpu)| idle(gpu))) >= 0.5 * share
}
