//! Where transfers run behind the work, peers wait for a late rank in each of several calls, but
//! the job loses that time only once. The GPUs' own activity shows by how much timings overstate it.

use super::peers::{Cohort, Seat};
use crate::measure::gpu_time::own_share::busy_share;
use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use crate::window::devices::gpu;
use crate::window::series::bucket_at;

/// A waiting GPU looks partly busy, so counters show at least this much of a difference in work.
const LEAST_SHOWN: f32 = 0.62;
const COUNTER_NOISE: f32 = 0.005;
/// So that a large fault is named even where the counters miss it.
const MOST: f32 = 6.0;

/// How many times the lateness of `seat` since `onset_s` is counted. `own` and `peers` are the
/// shares of that time which it and its peers spent outside calls.
pub fn magnification(
    snapshot: &Snapshot,
    (cohort, seat): (&Cohort, &Seat),
    onset_s: f64,
    (own, peers): (f32, f32),
) -> f32 {
    let since = (bucket_at(onset_s) + 1).max(snapshot.buckets.start)..snapshot.buckets.end;
    let busy = |seat: &Seat| {
        let device = snapshot.job.members[seat.member].gpu(seat.rank.gpu?)?;
        let has_activity = mean(device.series.column(&since, gpu::SM_ACTIVE)) > 0.0;
        has_activity.then(|| busy_share(device, &since))
    };
    let peers_busy = median(stats::spread_over(&cohort.seats, 31).filter_map(busy));
    // A reading that never moves shows nothing.
    let works_in_calls = (peers + 0.45 * (1.0 - peers)..0.985).contains(&peers_busy);
    busy(seat).filter(|_| works_in_calls).map_or(1.0, |busy| {
        let most = (busy - peers_busy).max(0.0) / LEAST_SHOWN + COUNTER_NOISE;
        ((own - peers) / most).clamp(1.0, MOST)
    })
}
