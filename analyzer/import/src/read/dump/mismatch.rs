//! Finds the collective at which the members of a group stopped making the same calls.

use super::format::{Entry, Kind};
use laggard_telemetry::sample::Op;
use std::collections::BTreeMap;

/// The ranks that made one call in one way.
pub struct Side<'a> {
    pub entry: &'a Entry,
    pub ranks: Vec<u32>,
}

pub struct Mismatch<'a> {
    /// The usual way comes first.
    pub sides: Vec<Side<'a>>,
    /// Whether anything shows which way is the usual one.
    pub is_decided: bool,
}

impl Mismatch<'_> {
    pub fn odd_ranks(&self) -> impl Iterator<Item = u32> {
        let odd = &self.sides[usize::from(self.is_decided)..];
        odd.iter().flat_map(|side| side.ranks.iter().copied())
    }
}

/// What must be equal on all members. The members of a scatter, for one, give different tensors.
fn shape(entry: &Entry) -> (Op, Option<u64>, Option<&str>) {
    let has_one_type = entry.elements.is_some() || entry.op == Op::AllToAll;
    (entry.op, entry.elements, entry.dtype.as_deref().filter(|_| has_one_type))
}

/// The first mismatch of a group that has not got past its last one. `members` has each one's
/// entries in that group, and `is_last` says whether a call ends its rank's dump.
///
/// A rank that skips a call is out of step from then on, so the first is where the ranks parted.
pub fn find<'a>(
    members: &[(u32, Vec<&'a Entry>)],
    is_last: impl Fn(u32, &Entry) -> bool,
) -> Option<Mismatch<'a>> {
    let mut calls: BTreeMap<u64, Vec<Side>> = BTreeMap::new();
    let mut stopped_at = Vec::new();
    for (rank, entries) in members {
        let collectives: Vec<_> = entries.iter().filter(|it| it.kind == Kind::Collective).collect();
        for call in collectives.chunk_by(|a, b| a.seq == b.seq) {
            // Calls that were coalesced share a number, and need not be alike one by one.
            let &[&entry] = call else { continue };
            if entry.op == Op::Other {
                continue;
            }
            let sides = calls.entry(entry.seq).or_default();
            match sides.iter_mut().find(|side| shape(side.entry) == shape(entry)) {
                Some(side) => side.ranks.push(*rank),
                None => sides.push(Side { entry, ranks: vec![*rank] }),
            }
            if entry.state.is_open() || is_last(*rank, entry) {
                stopped_at.push(entry.seq);
            }
        }
    }
    stopped_at.iter().find(|seq| calls[seq].len() > 1)?;
    let (&seq, _) = calls.iter().find(|(_, sides)| sides.len() > 1)?;
    let mut sides = calls.remove(&seq)?;
    // Between equally many ranks, the call that the job has made more often is the usual one.
    let support = |side: &Side| {
        let earlier = calls.range(..seq).map(|(_, sides)| sides[0].entry);
        (side.ranks.len(), earlier.filter(|entry| shape(entry) == shape(side.entry)).count())
    };
    sides.sort_by_cached_key(|side| std::cmp::Reverse(support(side)));
    Some(Mismatch { is_decided: support(&sides[0]) > support(&sides[1]), sides })
}

/// The mismatch between a send and the receive that answers it, each with its rank.
pub fn between<'a>(ends: [(u32, &'a Entry); 2]) -> Option<Mismatch<'a>> {
    let [own, other] = ends.map(|(_, entry)| entry.elements.zip(entry.dtype.as_ref()));
    let sides = ends.map(|(rank, entry)| Side { entry, ranks: vec![rank] }).into();
    (own? != other?).then_some(Mismatch { sides, is_decided: false })
}
