//! Follows the waiting in a set of dumps back to where it starts.
//!
//! A rank waits in its oldest unfinished call, for the members that have not made that call. If
//! those wait in calls of their own, they are victims. The root is whoever is waited for and waits
//! for nobody.

use super::format::{Entry, Kind, State};
use super::mismatch::{self, Mismatch};
use super::{Dumps, WORLD};
use laggard_telemetry::sample::Op;
use std::collections::{BTreeMap, BTreeSet};

/// Of each rank's unfinished calls, the oldest this many are followed.
const MAX_QUEUED: usize = 256;

/// An unfinished call.
pub struct Call<'a> {
    /// As one of the ranks made it.
    pub entry: &'a Entry,
    /// The ranks that wait in it. Others may have it queued behind an earlier call.
    pub waiting: Vec<u32>,
    /// The members whose dumps do not have it, and those that left no dump.
    absent: Vec<u32>,
    undumped: Vec<u32>,
}

/// Why a rank is at the root.
#[derive(Clone, Copy, PartialEq)]
pub enum Root {
    Mismatched,
    NeverArrived,
    LeftNoDump,
    /// It enqueued the call that runs on its peers' GPUs, and its own never got that far.
    NeverStarted,
    /// It waits in another group for ranks that wait for it.
    OutOfOrder,
}

pub struct Hang<'a> {
    /// Those that ranks wait in, the one with most ranks first.
    pub calls: Vec<Call<'a>>,
    /// The place in `calls` of the one that is nearest to the root.
    pub root_call: usize,
    pub roots: BTreeMap<u32, Root>,
    pub mismatch: Option<Mismatch<'a>>,
    pub has_timed_out: bool,
}

pub enum Standstill<'a> {
    None,
    /// Others have completed calls that these ranks' dumps do not have yet.
    Moving(Vec<u32>),
    Hang(Hang<'a>),
}

struct Group<'a> {
    /// Each member that left a dump, with its entries in this group.
    members: Vec<(u32, Vec<&'a Entry>)>,
    /// The members that left none. Where the dumps list no members, any such rank may be one.
    undumped: Vec<u32>,
    /// In the order of their ranks in the group. Empty if unknown.
    listed: Vec<u32>,
    /// The number of each member's last collective, in the order of `members`.
    reached: Vec<Option<u64>>,
    /// The least of those that are known.
    all_reached: u64,
}

struct Job<'a> {
    dumps: &'a Dumps,
    groups: BTreeMap<&'a str, Group<'a>>,
}

impl<'a> Job<'a> {
    fn new(dumps: &'a Dumps, undumped: &BTreeSet<u32>) -> Job<'a> {
        let mut by_group: BTreeMap<&str, BTreeMap<u32, Vec<&Entry>>> = BTreeMap::new();
        for (&rank, dump) in &dumps.ranks {
            for entry in &dump.entries {
                by_group.entry(&entry.group).or_default().entry(rank).or_default().push(entry);
            }
        }
        let group = |(name, mut members): (&'a str, BTreeMap<u32, Vec<&'a Entry>>)| {
            let mut listed = dumps.groups.get(name).map_or(Vec::new(), |it| it.members.clone());
            if listed.is_empty() && name == WORLD {
                listed = dumps.ranks.keys().chain(undumped).copied().collect();
                listed.sort_unstable();
            }
            for rank in listed.iter().filter(|rank| dumps.ranks.contains_key(rank)) {
                members.entry(*rank).or_default();
            }
            let undumped = match listed.is_empty() {
                true => undumped.iter().copied().collect(),
                false => listed.iter().copied().filter(|rank| undumped.contains(rank)).collect(),
            };
            let last = |entries: &Vec<&Entry>| {
                entries.iter().filter(|it| it.kind == Kind::Collective).map(|it| it.seq).max()
            };
            let reached: Vec<_> = members.values().map(last).collect();
            let all_reached = reached.iter().flatten().min().copied().unwrap_or(0);
            let members = members.into_iter().collect();
            (name, Group { members, undumped, listed, reached, all_reached })
        };
        Job { dumps, groups: by_group.into_iter().map(group).collect() }
    }

    fn is_last(&self, rank: u32, entry: &Entry) -> bool {
        self.dumps.ranks[&rank].entries.last().is_some_and(|last| std::ptr::eq(last, entry))
    }

    /// The ranks whose dumps lack a call that needs every member, and that most who made it have
    /// completed. One may have been dumped after its call was aborted, which completes it too.
    fn outdated(&self) -> BTreeSet<u32> {
        let needs_all = |entry: &&&Entry| {
            matches!(entry.op, Op::AllReduce | Op::AllGather | Op::ReduceScatter | Op::Barrier)
        };
        let mut ranks = BTreeSet::new();
        for group in self.groups.values() {
            let entries = group.members.iter().flat_map(|(_, entries)| entries).filter(needs_all);
            let mut votes: BTreeMap<u64, i64> = BTreeMap::new();
            for entry in entries {
                let vote =
                    i64::from(entry.state == State::Completed) - i64::from(entry.state.is_open());
                *votes.entry(entry.seq).or_default() += vote;
            }
            let completed = votes.into_iter().rfind(|(_, votes)| *votes > 0).map(|(seq, _)| seq);
            let members = group.members.iter().zip(&group.reached);
            let behind = members.filter(|(_, reached)| reached.is_some() && **reached < completed);
            ranks.extend(behind.map(|(member, _)| member.0));
        }
        ranks
    }

    /// The groups in which every dump ends with the same call, whose outcome is not recorded, and
    /// that may have a member with no dump. They have got no further, as if that one had died.
    fn cut_off(&self) -> BTreeSet<&'a str> {
        let ends_here = |(rank, entries): &(u32, Vec<&Entry>)| {
            entries.last().is_some_and(|it| it.state == State::Returned && self.is_last(*rank, it))
        };
        let is_cut_off =
            |group: &Group| !group.undumped.is_empty() && group.members.iter().all(ends_here);
        self.groups.iter().filter(|(_, group)| is_cut_off(group)).map(|(name, _)| *name).collect()
    }

    /// The members that have not made `rank`'s call, with a dump and without.
    fn lacking(&self, rank: u32, entry: &Entry) -> (Vec<u32>, Vec<u32>) {
        let group = &self.groups[&*entry.group];
        if entry.kind == Kind::Collective {
            let members = group.members.iter().zip(&group.reached);
            let absent = members.filter(|(_, reached)| **reached < Some(entry.seq));
            return (absent.map(|(member, _)| member.0).collect(), group.undumped.clone());
        }
        match self.other_end(rank, entry) {
            Some((peer, None)) if self.dumps.ranks.contains_key(&peer) => (vec![peer], Vec::new()),
            Some((peer, None)) => (Vec::new(), vec![peer]),
            _ => Default::default(),
        }
    }

    /// The rank that `rank` sends to or receives from, with its oldest open call that would answer.
    fn other_end(&self, rank: u32, entry: &Entry) -> Option<(u32, Option<&'a Entry>)> {
        let group = &self.groups[&*entry.group];
        let peer_of = |entry: &Entry| match entry.kind {
            Kind::Exchange(peer) => group.listed.get(peer? as usize).copied(),
            _ => None,
        };
        let peer = peer_of(entry)?;
        let answers = |other: &&Entry| {
            other.state.is_open() && other.op != entry.op && peer_of(other) == Some(rank)
        };
        let at = group.members.binary_search_by_key(&peer, |member| member.0).ok();
        Some((peer, at.and_then(|at| group.members[at].1.iter().copied().find(answers))))
    }

    /// The earliest mismatch that any group is stuck at.
    fn mismatch(&self) -> Option<Mismatch<'a>> {
        let of_group = |group: &Group<'a>| {
            mismatch::find(&group.members, |rank, entry| self.is_last(rank, entry))
        };
        let of_exchange = |(&rank, dump): (&u32, &'a super::Rank)| {
            let entry = dump.entries.iter().find(|entry| entry.state.is_open())?;
            let (peer, answer) = self.other_end(rank, entry)?;
            mismatch::between([(rank, entry), (peer, answer?)])
        };
        let all = self.groups.values().filter_map(of_group);
        let made_s = |mismatch: &Mismatch| mismatch.sides[0].entry.created_s;
        all.chain(self.dumps.ranks.iter().filter_map(of_exchange))
            .min_by(|a, b| made_s(a).total_cmp(&made_s(b)))
    }

    /// Every unfinished call, and each waiting rank's entry of the one that it waits in.
    fn calls(&self, mismatch: Option<&Entry>) -> (Vec<Call<'a>>, BTreeMap<u32, &'a Entry>) {
        let cut_off = self.cut_off();
        let is_open = |rank: u32, entry: &Entry| match (entry.kind, entry.state) {
            (Kind::Batch, _) => false,
            (Kind::Collective, State::Returned) => {
                entry.seq > self.groups[&*entry.group].all_reached
                    || mismatch.is_some_and(|it| it.group == entry.group && it.seq <= entry.seq)
                    || self.is_last(rank, entry) && cut_off.contains(&*entry.group)
            }
            (_, state) => state.is_open(),
        };
        let (mut calls, mut heads) = (BTreeMap::new(), BTreeMap::new());
        for (&rank, dump) in &self.dumps.ranks {
            let open = dump.entries.iter().filter(|entry| is_open(rank, entry));
            for (place, entry) in open.take(MAX_QUEUED).enumerate() {
                let own = (entry.kind != Kind::Collective).then_some(rank);
                let call =
                    calls.entry((&entry.group, own, entry.seq, entry.op)).or_insert_with(|| {
                        let (absent, undumped) = self.lacking(rank, entry);
                        Call { entry, waiting: Vec::new(), absent, undumped }
                    });
                if place == 0 {
                    call.waiting.push(rank);
                    heads.insert(rank, entry);
                }
            }
        }
        (calls.into_values().collect(), heads)
    }

    /// The members that have `call` queued, and wait in an earlier one of another group.
    fn held_up(&self, call: &Call, heads: &BTreeMap<u32, &Entry>) -> Vec<u32> {
        if call.entry.kind != Kind::Collective {
            return call.absent.clone();
        }
        let members = self.groups[&*call.entry.group].members.iter().map(|member| member.0);
        let is_elsewhere =
            |head: &&Entry| head.group != call.entry.group || head.seq < call.entry.seq;
        members.filter(|rank| heads.get(rank).is_some_and(is_elsewhere)).collect()
    }
}

pub fn find(dumps: &Dumps) -> Standstill<'_> {
    let mut undumped = dumps.undumped();
    // Someone who hands over a few of the dumps has not shown that the rest were never written.
    if undumped.len() > dumps.ranks.len() {
        undumped.clear();
    }
    let mut job = Job::new(dumps, &undumped);
    let outdated = job.outdated();
    if !outdated.is_empty() {
        return Standstill::Moving(outdated.into_iter().collect());
    }
    // gloo may not give the job's size. A rank that waits alone in a group shows that it is larger.
    let waits_alone = |group: &Group| match &group.members[..] {
        [(rank, entries)] => entries.last().is_some_and(|entry| job.is_last(*rank, entry)),
        _ => false,
    };
    let is_larger = job.groups.values().any(|group| group.listed.is_empty() && waits_alone(group));
    if is_larger && dumps.undumped().is_empty() && !job.calls(None).0.is_empty() {
        job = Job::new(dumps, &BTreeSet::from([dumps.world_size]));
    }

    let mismatch = job.mismatch();
    let (mut calls, heads) = job.calls(mismatch.as_ref().map(|it| it.sides[0].entry));
    if calls.is_empty() {
        return Standstill::None;
    }
    calls.sort_by_key(|call| std::cmp::Reverse(call.waiting.len()));
    let mut roots = direct_roots(&calls, &heads, mismatch.as_ref());
    calls.retain(|call| !call.waiting.is_empty());

    let held_up: Vec<_> = calls.iter().map(|call| job.held_up(call, &heads)).collect();
    let blames = |call: &&Call| {
        let mut members = call.absent.iter().chain(&call.undumped).chain(&call.waiting);
        members.any(|rank| roots.contains_key(rank))
    };
    let (blaming, unhindered) =
        (calls.iter().position(|call| blames(&call)), held_up.iter().position(Vec::is_empty));
    let root_call = blaming.or(unhindered).unwrap_or_else(|| {
        // The fewest ranks whose order would have to change. Between equally few, nothing decides.
        let circle = circle(&calls, &held_up);
        let fewest = circle.iter().map(|&call| held_up[call].len()).min();
        let odd = circle.iter().map(|&call| &held_up[call]).filter(|it| Some(it.len()) == fewest);
        roots.extend(odd.flatten().map(|&rank| (rank, Root::OutOfOrder)));
        circle.first().copied().unwrap_or(0)
    });
    let has_timed_out = heads.values().any(|it| matches!(it.state, State::TimedOut));
    Standstill::Hang(Hang { calls, root_call, roots, mismatch, has_timed_out })
}

/// The ranks that hold others up, and are not held up themselves.
fn direct_roots<'a>(
    calls: &'a [Call],
    heads: &BTreeMap<u32, &Entry>,
    mismatch: Option<&Mismatch>,
) -> BTreeMap<u32, Root> {
    let mut roots = BTreeMap::new();
    let is_free = |rank: &&u32| !heads.contains_key(rank);
    let is_mismatched =
        |call: &Call| mismatch.is_some_and(|it| it.sides[0].entry.group == call.entry.group);
    // A missing dump is a clue where nobody else explains a call. A victim may fail to write one too.
    let unexplained = calls.iter().filter(|call| call.absent.is_empty() && !is_mismatched(call));
    // Whoever exchanges with a victim waits for it alone, so that says nothing against one.
    let explained = calls.iter().filter(|call| call.absent.iter().any(|rank| is_free(&rank)));
    let victims: BTreeSet<_> = explained.flat_map(|call| &call.undumped).collect();
    let suspects = |call: &'a Call| {
        let is_collective = call.entry.kind == Kind::Collective;
        let victims = &victims;
        call.undumped.iter().filter(move |rank| is_collective || !victims.contains(rank))
    };
    let suspected: BTreeSet<_> = unexplained.flat_map(suspects).collect();
    for call in calls.iter().filter(|call| !call.waiting.is_empty()) {
        roots.extend(call.absent.iter().filter(is_free).map(|&rank| (rank, Root::NeverArrived)));
        if call.absent.iter().all(|rank| is_free(&rank)) {
            let undumped = call.undumped.iter().filter(|rank| suspected.contains(rank));
            roots.extend(undumped.map(|&rank| (rank, Root::LeftNoDump)));
        }
        let in_state = |state| call.waiting.iter().filter(move |rank| heads[rank].state == state);
        if call.absent.is_empty() && in_state(State::Started).next().is_some() {
            roots.extend(in_state(State::Enqueued).map(|&rank| (rank, Root::NeverStarted)));
        }
    }
    roots.extend(mismatch.iter().flat_map(|it| it.odd_ranks()).map(|it| (it, Root::Mismatched)));
    roots
}

/// Where every call waits for ranks in another, the waiting goes round. These are the places of
/// the calls in that circle.
fn circle(calls: &[Call], held_up: &[Vec<u32>]) -> BTreeSet<usize> {
    let call_of: BTreeMap<u32, usize> = (calls.iter().enumerate())
        .flat_map(|(place, call)| call.waiting.iter().map(move |&rank| (rank, place)))
        .collect();
    let next =
        |&place: &usize| held_up[place].iter().filter_map(|it| call_of.get(it)).min().copied();
    let path = std::iter::successors(Some(0), next);
    path.skip(calls.len()).take(calls.len()).collect()
}
