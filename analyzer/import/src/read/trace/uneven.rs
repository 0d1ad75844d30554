//! Finds a kernel that may communicate unrecognised. Its waiting would make victims look slow.

use super::Rank;
use crate::error::{Warnings, quoted};
use crate::supplement::UnevenKernel;
use foldhash::HashMap;
use std::collections::BTreeMap;

/// A kernel matters from this share of the time: the least loss that a verdict tells of.
const LEAST_SHARE: f64 = 0.05;
/// It is uneven if it takes this many times longer on one rank than on another. A slow GPU seldom does.
const UNEVEN_RATIO: f64 = 2.0;
/// Kernels with a smaller share are not kept.
const KEPT_SHARE: f64 = 0.001;

pub fn shares(times_us: HashMap<String, f64>, length_us: f64) -> HashMap<String, f64> {
    let shares = times_us.into_iter().map(|(name, us)| (name, us / length_us));
    shares.filter(|(_, share)| *share >= KEPT_SHARE).collect()
}

/// The kernel whose share differs most between the ranks that run it.
pub fn find(ranks: &BTreeMap<u32, Rank>, warnings: &mut Warnings) -> Option<UnevenKernel> {
    let mut ranges: BTreeMap<&str, (f64, f64)> = BTreeMap::new();
    for (name, &share) in ranks.values().flat_map(|rank| &rank.unfamiliar) {
        let (least, most) = ranges.entry(name).or_insert((share, share));
        (*least, *most) = (least.min(share), most.max(share));
    }
    ranges
        .retain(|_, (least, most)| *most - *least >= LEAST_SHARE && *most >= UNEVEN_RATIO * *least);
    let spread = |(least, most): (f64, f64)| most - least;
    let (name, (least, most)) =
        ranges.into_iter().max_by(|a, b| spread(a.1).total_cmp(&spread(b.1)))?;
    let share = |(&number, rank): (&u32, &Rank)| Some((number, *rank.unfamiliar.get(name)?));
    let shares: Vec<_> = ranks.iter().filter_map(share).collect();
    let (shortest, _) = shares.iter().find(|(_, share)| *share == least)?;
    warnings.add(format!(
        "the kernel {}, which is not NCCL's, takes from {:.0}% of the time on rank {shortest} to \
         {:.0}% on another. If it communicates, its waiting passes for compute",
        quoted(name.as_bytes()),
        100.0 * least,
        100.0 * most
    ));
    let excess = shares.into_iter().map(|(number, share)| (number, share - least)).collect();
    Some(UnevenKernel { excess })
}
