//! Who waited for whom in a short recording, and why. One step is enough for this.
//!
//! The rank that the others wait for is the one that waits least itself. That is taken over all of
//! its calls, so a rank that is late in one group because it waited in another is not blamed.

use crate::recording::Stream;
use foldhash::HashMap;
use laggard_detect::result::{LateRank, TimeSplit, WaitedCall};
use laggard_telemetry::sample::Op;
use std::collections::{BTreeMap, BTreeSet};

/// As in the detector's own list: this many ranks, of those that are late by this share of a step.
const MAX_LATE_RANKS: usize = 16;
const MIN_LATE_SHARE: f64 = 0.005;
/// For each, this many kinds of call, of those that have this share of the worst one's wait.
const MAX_CALLS: usize = 3;
const MIN_CALL_SHARE: f64 = 0.05;
const MAX_WAITING_RANKS: usize = 16;

/// Where one step of one rank went. The parts do not overlap, and `None` means not recorded.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    /// In calls, with nothing else for the GPU to do.
    pub waiting_s: f64,
    pub kernels_s: Option<f64>,
    pub loader_s: Option<f64>,
    pub idle_s: Option<f64>,
}

struct Rank {
    number: u32,
    host: String,
    role: u64,
    steps: Vec<Spent>,
}

/// What all members call one call: its group, its op, the sender and receiver of an exchange, and
/// its number.
type CallId = (u64, Op, Option<[u32; 2]>, u64);

#[derive(Default)]
pub struct Lateness {
    /// The ranks that others wait for, worst first.
    pub ranks: Vec<LateRank>,
    /// The rank that waits most, and how much longer than its peers. Where most ranks are late,
    /// only this shows it.
    pub longest_wait: Option<(u32, f64)>,
}

#[derive(Default)]
pub struct Waits {
    ranks: Vec<Rank>,
    /// Each call with its rank's place in `ranks`, and its duration.
    calls: Vec<(CallId, u32, f32)>,
}

pub fn median(numbers: impl Iterator<Item = f64>) -> Option<f64> {
    let mut numbers: Vec<f64> = numbers.collect();
    let middle = numbers.len().checked_sub(1)? / 2;
    Some(*numbers.select_nth_unstable_by(middle, f64::total_cmp).1)
}

/// The median of some sorted numbers without `own`, which is one of two or more.
fn median_of_others(sorted: &[f64], own: f64) -> f64 {
    let other = |at: usize| sorted[at + usize::from(sorted[at] >= own)];
    (other((sorted.len() - 2) / 2) + other((sorted.len() - 1) / 2)) / 2.0
}

fn sorted(numbers: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut numbers: Vec<f64> = numbers.collect();
    numbers.sort_unstable_by(f64::total_cmp);
    numbers
}

fn to_microseconds(seconds: f64) -> f64 {
    (seconds * 1e6).round() / 1e6 + 0.0
}

impl Rank {
    fn mean(&self, part: impl Fn(&Spent) -> Option<f64>) -> Option<f64> {
        Some(self.steps.iter().map(part).sum::<Option<f64>>()? / self.steps.len() as f64)
    }

    fn waiting_s(&self) -> f64 {
        self.mean(|spent| Some(spent.waiting_s)).unwrap_or(0.0)
    }
}

impl Waits {
    /// Ranks of one `role` do the same work. All ranks have the same `steps`.
    pub fn add_rank(&mut self, number: u32, host: &str, role: u64, steps: Vec<Spent>) {
        self.ranks.push(Rank { number, host: host.into(), role, steps });
    }

    /// Takes a call of the rank that was added last.
    pub fn add_call(&mut self, stream: &Stream, seq: u64, duration_s: f64) {
        let (op, ends) = match (stream.op, stream.group_rank.zip(stream.peer)) {
            (Op::Send, Some((own, peer))) => (Op::Send, Some([own, peer])),
            (Op::Recv, Some((own, peer))) => (Op::Send, Some([peer, own])),
            (Op::Send | Op::Recv, None) => return,
            (op, _) => (op, None),
        };
        let rank = self.ranks.len() as u32 - 1;
        self.calls.push(((stream.group, op, ends, seq), rank, duration_s as f32));
    }

    /// `step_s` is the length of a step, and `names` has those of the groups.
    pub fn lateness(mut self, step_s: f64, names: &HashMap<u64, String>) -> Lateness {
        self.calls.sort_unstable_by_key(|&(id, rank, _)| (id, rank));
        let everyone: Vec<&Rank> = self.ranks.iter().collect();
        let mut roles: BTreeMap<u64, Vec<&Rank>> = BTreeMap::new();
        everyone.iter().for_each(|rank| roles.entry(rank.role).or_default().push(rank));
        let waits_of = |peers: &[&Rank]| sorted(peers.iter().map(|peer| peer.waiting_s()));
        let all_waits = waits_of(&everyone);
        let role_waits: BTreeMap<_, _> = roles.iter().map(|(id, it)| (id, waits_of(it))).collect();

        let (mut late, mut longest_wait) = (Vec::new(), None);
        for (place, rank) in self.ranks.iter().enumerate().filter(|_| everyone.len() > 1) {
            // A stage that has no replica can only be set beside the other stages.
            let (peers, waits) = match &roles[&rank.role][..] {
                [_] => (&everyone[..], &all_waits),
                peers => (peers, &role_waits[&rank.role]),
            };
            let late_s = median_of_others(waits, rank.waiting_s()) - rank.waiting_s();
            if late_s > MIN_LATE_SHARE * step_s {
                late.push((late_s, place, peers));
            } else if longest_wait.is_none_or(|(_, wait_s)| wait_s < -late_s) {
                longest_wait = Some((rank.number, -late_s));
            }
        }
        late.sort_by(|a, b| b.0.total_cmp(&a.0));
        let describe = |(late_s, place, peers): (f64, usize, &[&Rank])| {
            let rank = &self.ranks[place];
            let waits_least = |&at: &usize| {
                peers.iter().all(|peer| peer.steps[at].waiting_s >= rank.steps[at].waiting_s)
            };
            let last = (0..rank.steps.len()).filter(waits_least).count();
            LateRank {
                rank: Some(rank.number),
                pid: None,
                host: rank.host.clone(),
                late_s: to_microseconds(late_s),
                last_share: (1e4 * last as f64 / rank.steps.len() as f64).round() / 1e4,
                waited_in: self.waited_for(place, names),
                split: split(rank, peers),
            }
        };
        Lateness {
            ranks: late.into_iter().take(MAX_LATE_RANKS).map(describe).collect(),
            longest_wait,
        }
    }

    /// The kinds of call in which the other members stayed longer than the rank at `place`.
    fn waited_for(&self, place: usize, names: &HashMap<u64, String>) -> Vec<WaitedCall> {
        let mut kinds: BTreeMap<(u64, Op), (f64, BTreeSet<u32>)> = BTreeMap::new();
        for members in self.calls.chunk_by(|a, b| a.0 == b.0).filter(|members| members.len() > 1) {
            let Ok(own) = members.binary_search_by_key(&(place as u32), |call| call.1) else {
                continue;
            };
            let ((group, op, ends, _), _, own_s) = members[own];
            let (wait_s, others) = kinds.entry((group, op)).or_default();
            let durations = sorted(members.iter().map(|call| call.2.into()));
            *wait_s += median_of_others(&durations, own_s.into()) - f64::from(own_s);
            // A collective has the same members every time.
            if others.is_empty() || ends.is_some() {
                others.extend(members.iter().map(|call| self.ranks[call.1 as usize].number));
                others.remove(&self.ranks[place].number);
            }
        }
        let mut kinds: Vec<_> = kinds.into_iter().collect();
        kinds.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        let least_s = kinds.first().map_or(0.0, |worst| MIN_CALL_SHARE * worst.1.0.max(0.0));
        kinds.retain(|(_, (wait_s, _))| *wait_s > least_s);
        let call =
            |((group, op), (wait_s, others)): ((u64, Op), (f64, BTreeSet<u32>))| WaitedCall {
                op: op.name().into(),
                group: names.get(&group).cloned(),
                wait_s: to_microseconds(wait_s / self.ranks[place].steps.len() as f64),
                rank_count: others.len(),
                ranks: others.into_iter().take(MAX_WAITING_RANKS).collect(),
            };
        kinds.into_iter().take(MAX_CALLS).map(call).collect()
    }
}

/// How much more of a step than its peers' median the rank spends on each thing.
fn split(rank: &Rank, peers: &[&Rank]) -> Option<TimeSplit> {
    let excess = |part: fn(&Spent) -> Option<f64>| {
        let (own_s, all) = (rank.mean(part)?, sorted(peers.iter().filter_map(|it| it.mean(part))));
        (all.len() > 1).then(|| to_microseconds(own_s - median_of_others(&all, own_s)))
    };
    Some(TimeSplit {
        kernels_s: excess(|spent| spent.kernels_s),
        data_loader_s: excess(|spent| spent.loader_s)?,
        idle_gpu_s: excess(|spent| spent.idle_s),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{RngExt, SeedableRng, rngs::StdRng};

    #[test]
    fn the_median_of_others_is_that_of_the_list_without_one() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let count = random.random_range(2..9);
            let all = sorted((0..count).map(|_| f64::from(random.random_range(0..5))));
            let mut others = all.clone();
            let own = others.remove(random.random_range(0..count));
            let expected = (others[(count - 2) / 2] + others[(count - 1) / 2]) / 2.0;
            assert_eq!(median_of_others(&all, own), expected, "{all:?} without {own}");
        }
    }
}
