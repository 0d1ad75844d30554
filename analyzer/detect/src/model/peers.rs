//! Finds each rank's peers from the pattern of its communication.

use super::Snapshot;
use crate::window::MemberWindow;
use crate::window::rank::RankWindow;
use crate::window::track::TrackWindow;
use foldhash::{HashMap, HashSet};
use std::hash::Hash;

/// A track is out of use once it is this far behind the rank's others: two reports and five rows.
const BEHIND_S: f64 = 10.0;
const BEHIND_ROWS: f64 = 5.0;

/// One rank in one group.
#[derive(Clone, Copy)]
pub struct Peer<'a> {
    /// Its host, as an index into the job's members.
    pub member: usize,
    pub rank: &'a RankWindow,
    pub track: &'a TrackWindow,
}

/// How the work of a [`PeerGroup`]'s members relates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// They are replicas, or shares of one layer.
    Equal,
    /// They hold different experts, so only the work outside those is equal.
    Experts,
    /// They are stages of one pipeline, or have different GPUs. Each has only its own past.
    Unequal,
}

/// Members of one communicator that are compared with each other.
pub struct PeerGroup<'a> {
    pub peers: Vec<Peer<'a>>,
    pub work: Work,
}

impl PeerGroup<'_> {
    pub fn spans_hosts(&self) -> bool {
        self.peers.iter().any(|peer| peer.member != self.peers[0].member)
    }
}

/// Whether a rank has a pipeline stage before it, and one after it.
pub fn place_in_pipeline(rank: &RankWindow) -> (bool, bool) {
    let sides =
        || rank.neighbours.iter().map(|link| link.peer > link.group_rank.unwrap_or(rank.number()));
    (sides().any(|after| !after), sides().any(|after| after))
}

/// The two ends of each of a rank's pipeline links, in a numbering that its neighbours share.
pub fn links(rank: &RankWindow) -> impl Iterator<Item = [(u64, u32); 2]> {
    rank.neighbours.iter().map(|link| match link.group_rank {
        Some(own) => [(link.group, own), (link.group, link.peer)],
        None => [(0, rank.number()), (0, link.peer)],
    })
}

fn gpu_model<'a>(host: &'a MemberWindow, rank: &RankWindow) -> Option<&'a str> {
    rank.gpu.map_or(host.gpus.first(), |index| host.gpu(index)).map(|gpu| &*gpu.model)
}

fn work(snapshot: &Snapshot, peers: &[Peer]) -> Work {
    let all_links = || peers.iter().flat_map(|peer| links(peer.rank));
    let own_ends: HashSet<_> = all_links().map(|[own, _]| own).collect();
    let model = |peer: &Peer| gpu_model(&snapshot.job.members[peer.member], peer.rank);
    let mut exchanges = HashSet::default();
    if all_links().any(|[_, other]| own_ends.contains(&other))
        || peers.iter().any(|peer| model(peer) != model(&peers[0]))
    {
        Work::Unequal
    } else if peers
        .iter()
        .flat_map(|peer| &peer.rank.all_to_all_groups)
        .all(|g| exchanges.insert(g))
    {
        Work::Equal
    } else {
        Work::Experts
    }
}

fn is_current(track: &TrackWindow, rank: &RankWindow) -> bool {
    let newest_s = rank.tracks.iter().map(|track| track.end_s).fold(f64::NEG_INFINITY, f64::max);
    let over_s = newest_s - track.end_s - BEHIND_S;
    // The rows are far off in memory, and seldom needed.
    let rows_s = || track.rows.back().map_or(0.0, |row| BEHIND_ROWS * f64::from(row.wall_s()));
    !track.rows.is_empty() && (over_s <= 0.0 || over_s <= rows_s())
}

/// Every communicator, split by `role`, and for each rank the one that suits it best.
fn best_groups<'a, R: Hash + Eq>(
    snapshot: &Snapshot<'a>,
    role: impl Fn(&'a MemberWindow, &'a RankWindow) -> R,
    merit: impl Fn(&PeerGroup) -> (bool, bool),
) -> (Vec<PeerGroup<'a>>, Vec<Option<usize>>) {
    let mut numbers = HashMap::default();
    let mut groups: Vec<Vec<Peer>> = Vec::new();
    let mut choices: Vec<Vec<usize>> = Vec::new();
    for (member, host, rank) in snapshot.ranks() {
        let join = |track: &'a TrackWindow| {
            let number =
                *numbers.entry((track.group, track.op, role(host, rank))).or_insert(groups.len());
            groups.resize_with(groups.len().max(number + 1), Vec::new);
            groups[number].push(Peer { member, rank, track });
            number
        };
        choices
            .push(rank.tracks.iter().filter(|track| is_current(track, rank)).map(join).collect());
    }
    let group = |peers: Vec<Peer<'a>>| PeerGroup { work: work(snapshot, &peers), peers };
    let groups: Vec<PeerGroup> = groups.into_iter().map(group).collect();
    let merit = |group: &PeerGroup| {
        let track = group.peers[0].track;
        // A group that only carries a gradient norm also holds a rank's partners, who wait for it.
        let moves_bytes =
            group.peers[0].rank.transfers.iter().any(|it| it.latest.group == track.group);
        (
            merit(group),
            moves_bytes && group.work == Work::Equal,
            group.peers.len(),
            -i64::from(track.op),
            track.group,
        )
    };
    let merits: Vec<_> = groups.iter().map(merit).collect();
    let best = |choices: Vec<usize>| choices.into_iter().max_by_key(|&number| merits[number]);
    (groups, choices.into_iter().map(best).collect())
}

fn keep<'a>(groups: Vec<PeerGroup<'a>>, chosen: impl Iterator<Item = usize>) -> Vec<PeerGroup<'a>> {
    let chosen: HashSet<usize> = chosen.collect();
    let numbered = groups.into_iter().enumerate();
    numbered.filter(|(number, _)| chosen.contains(number)).map(|(_, group)| group).collect()
}

/// The groups in which the job's ranks are compared, largest first.
///
/// A rank is compared with its equals: those with its GPU model and its place in a pipeline. If it
/// has none on another host, it is also compared with its own past, in its widest group.
pub fn groups<'a>(snapshot: &Snapshot<'a>) -> Vec<PeerGroup<'a>> {
    let has_equals = |group: &PeerGroup| group.work == Work::Equal && group.peers.len() > 1;
    let (equals, chosen) = best_groups(
        snapshot,
        |host, rank| (place_in_pipeline(rank), gpu_model(host, rank)),
        |group| (has_equals(group), group.spans_hosts()),
    );
    let is_enough =
        |group: &PeerGroup| has_equals(group) && (group.spans_hosts() || snapshot.live.len() == 1);
    let are_enough: Vec<bool> = equals.iter().map(is_enough).collect();
    let lacks_equals: Vec<bool> =
        chosen.iter().map(|best| best.is_some_and(|at| !are_enough[at])).collect();
    let mut groups = keep(equals, chosen.into_iter().flatten());
    groups.retain(has_equals);

    if lacks_equals.contains(&true) {
        let (all, chosen) = best_groups(snapshot, |_, _| (), |group| (true, group.spans_hosts()));
        let chosen =
            chosen.into_iter().zip(lacks_equals).filter_map(|(best, lacks)| best.filter(|_| lacks));
        groups.extend(keep(all, chosen).into_iter().filter(|group| !has_equals(group)));
    }
    groups.sort_by_key(|group| std::cmp::Reverse((group.spans_hosts(), group.peers.len())));
    groups
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrackId {
    pub member: usize,
    /// The rank's.
    pub number: u32,
    pub group: u64,
}

/// The tracks of `groups`. A rank whose peers are all on its own host needs its other tracks too,
/// because better peers may not have been heard yet.
pub fn needed_tracks(groups: &[PeerGroup]) -> Vec<TrackId> {
    let mut needed = Vec::new();
    for group in groups {
        let is_settled = group.spans_hosts();
        for &Peer { member, rank, track } in &group.peers {
            let ids = rank.tracks.iter().map(|track| track.group);
            let ids = ids.filter(|&id| id == track.group || !is_settled);
            needed.extend(ids.map(|group| TrackId { member, number: rank.number(), group }));
        }
    }
    needed
}
