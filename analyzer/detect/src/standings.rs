//! How each GPU's work compares with its peers' over the window, however small the difference.
//!
//! One window cannot tell 2% from chance or from the job's own shape. Many jobs together can.

use crate::measure::gpu_time::own_share;
use crate::measure::ranks;
use crate::model::Snapshot;
use crate::model::peers::{self, Work};
use crate::stats::mean;
use crate::view::Standing;
use std::collections::BTreeMap;

/// Of two, either could be the odd one.
const LEAST_PEERS: usize = 3;
/// A GPU must have been seen in this many steps, or buckets of counters.
const LEAST_SEEN: usize = 6;
/// GPUs of one role complete the same tensor work to within this. A margin.
const SAME_WORK: f32 = 0.025;

/// A GPU, or a rank that has none.
struct Level {
    member: usize,
    gpu: Option<u32>,
    rank: Option<u32>,
    /// In proportion to the time that its work takes.
    time: f32,
}

pub fn of_job(snapshot: &Snapshot, step_s: Option<f64>) -> Vec<Standing> {
    let mut sets = from_timings(snapshot);
    if sets.is_empty() {
        sets = from_counters(snapshot, step_s);
    }
    let standings =
        sets.into_iter().filter(|set| set.len() >= LEAST_PEERS).flat_map(beside_the_others);
    // Rank 0 also logs and saves, and a scheduler gives it to the same host again and again.
    let standings = standings.filter(|(slower, it)| slower.is_finite() && it.rank != Some(0));
    let describe = |(slower, Level { member, gpu, .. })| {
        let gpu = gpu.and_then(|index| snapshot.job.members[member].gpu(index));
        let gpu_uuid = gpu.map(|gpu| gpu.uuid.clone()).unwrap_or_default();
        Standing { host: snapshot.name(member).into(), gpu_uuid, slower }
    };
    standings.map(describe).collect()
}

/// Each over the median of the others, less 1. Among a few, a slow one would raise its own yardstick.
fn beside_the_others(mut set: Vec<Level>) -> Vec<(f32, Level)> {
    set.sort_by(|a, b| a.time.total_cmp(&b.time));
    let times = Vec::from_iter(set.iter().map(|level| level.time));
    let standing = |(own, level): (usize, Level)| {
        let other = |place: usize| times[place + usize::from(place >= own)];
        let usual = (other((times.len() - 2) / 2) + other((times.len() - 1) / 2)) / 2.0;
        (level.time / usual - 1.0, level)
    };
    set.into_iter().enumerate().map(standing).collect()
}

/// Ranks are set beside those with their GPU index on other hosts where there are enough, since a
/// host's first rank often has more to do.
fn from_timings(snapshot: &Snapshot) -> Vec<Vec<Level>> {
    let groups = peers::groups(snapshot);
    let timings = ranks::measure(snapshot, &groups, &[]);
    let mut sets = Vec::new();
    for group in timings.sound().filter(|it| it.group.work == Work::Equal) {
        if group.table.may_be_parts || group.table.columns() < LEAST_SEEN {
            continue;
        }
        let mut by_index = BTreeMap::<_, Vec<Level>>::new();
        for (number, peer) in group.group.peers.iter().enumerate() {
            let (member, gpu, rank) = (peer.member, peer.rank.gpu, peer.rank.job_rank());
            let time = 1.0 + group.steady_slower(number);
            if group.is_compared[number] && time.is_finite() {
                by_index.entry(gpu).or_default().push(Level { member, gpu, rank, time });
            }
        }
        if by_index.values().all(|set| set.len() >= LEAST_PEERS) {
            sets.extend(by_index.into_values());
        } else {
            let is_first = |level: &Level| level.gpu == Some(0);
            sets.push(by_index.into_values().flatten().filter(|it| !is_first(it)).collect());
        }
    }
    sets
}

/// Only tensor activity shows which GPUs have the same work.
fn from_counters(snapshot: &Snapshot, step_s: Option<f64>) -> Vec<Vec<Level>> {
    let mut by_place = BTreeMap::<_, Vec<(f32, Level)>>::new();
    for share in own_share::of_gpus(snapshot, &snapshot.buckets, step_s).0 {
        let seen = snapshot.buckets.clone().zip(&share.own).filter(|(_, own)| !own.is_nan());
        let work = mean(seen.clone().map(|(bucket, _)| own_share::work(share.gpu, bucket))).ln();
        if work.is_finite() && seen.count() >= LEAST_SEEN {
            let (gpu, time) = (Some(share.gpu.index), mean(share.own));
            let level = Level { member: share.member, gpu, rank: None, time };
            by_place.entry((&share.gpu.model, gpu)).or_default().push((work, level));
        }
    }
    let mut sets: Vec<Vec<Level>> = Vec::new();
    for mut levels in by_place.into_values() {
        levels.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut least = f32::NEG_INFINITY;
        for (work, level) in levels {
            match sets.last_mut().filter(|_| work - least <= SAME_WORK) {
                Some(set) => set.push(level),
                None => {
                    least = work;
                    sets.push(vec![level]);
                }
            }
        }
    }
    sets
}
