//! Finds each rank's peers from the pattern of its communication.

use crate::model::Snapshot;
use crate::window::rank::{RankWindow, TrackWindow};
use foldhash::{HashMap, HashSet};

/// One rank in one group.
#[derive(Clone, Copy)]
pub struct Seat<'a> {
    /// Its host, as an index into the job's members.
    pub member: usize,
    pub rank: &'a RankWindow,
    pub track: &'a TrackWindow,
}

/// Ranks that are compared with each other: the members of one group that have the same hardware
/// and the same place in a pipeline.
pub struct Cohort<'a> {
    pub seats: Vec<Seat<'a>>,
    /// False where members are stages of one pipeline or experts of one layer, whose work may
    /// differ by design. Such a rank can only be compared with its own past.
    pub equal_work: bool,
}

/// Whether a rank has a pipeline stage before it, and one after it.
fn place(rank: &RankWindow) -> (bool, bool) {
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

fn has_equal_work(seats: &[Seat]) -> bool {
    let own_ends: HashSet<_> =
        seats.iter().flat_map(|seat| links(seat.rank)).map(|[own, _]| own).collect();
    let linked =
        seats.iter().flat_map(|seat| links(seat.rank)).any(|[_, other]| own_ends.contains(&other));
    let mut exchanges = HashSet::default();
    !linked
        && seats
            .iter()
            .flat_map(|seat| &seat.rank.all_to_all_groups)
            .all(|group| exchanges.insert(group))
}

fn spans_hosts(seats: &[Seat]) -> bool {
    seats.iter().any(|seat| seat.member != seats[0].member)
}

/// Whether the track has kept up with the rank's others.
fn is_current(track: &TrackWindow, rank: &RankWindow) -> bool {
    let newest_s = rank.tracks.iter().map(|track| track.end_s).fold(f64::NEG_INFINITY, f64::max);
    track
        .rows
        .back()
        .is_some_and(|row| newest_s - track.end_s <= 10.0 + 5.0 * f64::from(row.wall_s()))
}

/// The cohort that suits each rank best, largest first. A rank with no peers has one to itself.
pub fn cohorts<'a>(snapshot: &Snapshot<'a>) -> Vec<Cohort<'a>> {
    let mut numbers = HashMap::default();
    let mut candidates: Vec<Vec<Seat>> = Vec::new();
    let mut choices: Vec<Vec<usize>> = Vec::new();
    for (member, host, rank) in snapshot.ranks() {
        let model =
            rank.gpu.map_or(host.gpus.first(), |index| host.gpu(index)).map(|gpu| &gpu.model);
        let choose = |track: &'a TrackWindow| {
            let number = *numbers
                .entry((track.group, track.op, place(rank), model))
                .or_insert(candidates.len());
            candidates.resize_with(candidates.len().max(number + 1), Vec::new);
            candidates[number].push(Seat { member, rank, track });
            number
        };
        choices
            .push(rank.tracks.iter().filter(|track| is_current(track, rank)).map(choose).collect());
    }
    let merit = |seats: &Vec<Seat>| {
        let track = seats[0].track;
        (
            seats.len() > 1,
            has_equal_work(seats),
            spans_hosts(seats),
            seats.len(),
            -i64::from(track.op),
            track.group,
        )
    };
    let merits: Vec<_> = candidates.iter().map(merit).collect();
    let mut chosen = vec![false; candidates.len()];
    for best in
        choices.iter().filter_map(|choices| choices.iter().max_by_key(|&&number| merits[number]))
    {
        chosen[*best] = true;
    }
    let cohorts = candidates.into_iter().zip(merits).zip(chosen).filter(|(_, chosen)| *chosen);
    let mut cohorts: Vec<_> =
        cohorts.map(|((seats, merit), _)| Cohort { seats, equal_work: merit.1 }).collect();
    cohorts.sort_by_key(|cohort| std::cmp::Reverse(cohort.seats.len()));
    cohorts
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TrackId {
    pub member: usize,
    /// The rank's.
    pub number: u32,
    pub group: u64,
}

/// The tracks of `cohorts`. A rank whose peers are all on its own host needs its other tracks too,
/// because better peers may not have been heard yet.
pub fn needed_tracks(cohorts: &[Cohort]) -> Vec<TrackId> {
    let mut needed = Vec::new();
    for Cohort { seats, .. } in cohorts {
        let is_settled = spans_hosts(seats);
        for &Seat { member, rank, track } in seats {
            let groups = rank.tracks.iter().map(|track| track.group);
            let groups = groups.filter(|&group| group == track.group || !is_settled);
            needed.extend(groups.map(|group| TrackId { member, number: rank.number(), group }));
        }
    }
    needed
}
