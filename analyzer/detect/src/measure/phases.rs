//! How long ranks wait for batches, collect garbage and write checkpoints, as the PyTorch hook sees.

use crate::model::Snapshot;
use crate::model::peers::PeerGroup;
use crate::result::{PhaseTime, rounded};
use crate::stats::{self, median};
pub use crate::window::hook::Phase;
use crate::window::rank::RankWindow;
use crate::window::series::bucket_at;

/// The peers from which the usual time is taken.
const SAMPLE: usize = 15;

/// One rank's seconds in a phase of the mean step, and the median of its peers'.
#[derive(Clone, Copy, Debug)]
pub struct PhaseGap {
    pub phase: Phase,
    pub own_s: f32,
    pub peers_s: f32,
}

impl PhaseGap {
    /// Since `from_s`, for the rank at `peer`. The bucket of that moment has earlier steps too.
    pub fn new(group: &PeerGroup, peer: usize, phase: Phase, from_s: f64) -> Option<PhaseGap> {
        let step_s = |rank: &RankWindow| {
            let (hook, bucket) = (rank.hook.as_ref()?, bucket_at(from_s));
            hook.step_s(phase, bucket + 1).or_else(|| hook.step_s(phase, bucket))
        };
        let own = group.peers[peer].rank;
        let own_s = step_s(own)?;
        let others = stats::spread_over(&group.peers, SAMPLE).map(|other| other.rank);
        let others = others.filter(|other| !std::ptr::eq(*other, own));
        Some(PhaseGap { phase, own_s, peers_s: stats::known(median(others.filter_map(step_s)))? })
    }

    pub fn extra_s(self) -> f32 {
        self.own_s - self.peers_s
    }
}

/// Each phase over the window and the whole job. Empty without the hook.
pub fn of_job(snapshot: &Snapshot) -> Vec<PhaseTime> {
    let describe = |phase: Phase| {
        let step_s = |(.., rank): (_, _, &RankWindow)| {
            Some((rank.hook.as_ref()?.step_s(phase, i64::MIN)?, rank.number()))
        };
        let all = || snapshot.ranks().filter_map(step_s);
        let (most_s, rank) = all().max_by(|a, b| a.0.total_cmp(&b.0))?;
        let name = match phase {
            Phase::Loader => "data_loader",
            Phase::Collection => "garbage_collection",
            Phase::Checkpoint => "checkpoint",
        };
        let median_s = rounded(median(all().map(|(seconds, _)| seconds)))?;
        Some(PhaseTime { phase: name.into(), median_s, most_s: rounded(most_s)?, rank })
    };
    Phase::ALL.into_iter().filter_map(describe).collect()
}
