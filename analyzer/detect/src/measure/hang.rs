//! Tells a job whose collectives have stopped from one that pauses, and finds who never arrived.

use crate::model::Snapshot;
use crate::result::MissingRank;
use crate::window::rank::RankWindow;
use foldhash::HashMap;

/// A job in which no rank has finished a call for much longer than is usual.
pub struct Silence {
    pub seconds: f32,
    /// The ranks that wait in a call. Without any, the job may simply have stopped communicating.
    pub waiting: usize,
    pub missing: Vec<MissingRank>,
}

pub fn find(snapshot: &Snapshot, step_s: Option<f64>, longest_pause_s: f32) -> Option<Silence> {
    let alive =
        || snapshot.ranks().filter(|(_, host, rank)| !host.has_left() && host.is_alive(rank));
    let seconds = alive().map(|(_, _, rank)| rank.quiet_s).reduce(f32::min)?;
    // Before its first steps a job may compile or load for many minutes.
    let hang_after_s = snapshot.config.hang_after_s;
    let limit_s = step_s.map_or(5.0 * hang_after_s, |step_s| hang_after_s.max(10.0 * step_s));
    if f64::from(seconds) < limit_s.max(3.0 * f64::from(longest_pause_s)) {
        return None;
    }

    let mut awaited = HashMap::default();
    for call in alive()
        .filter_map(|(_, _, rank)| rank.stuck_in)
        .filter(|call| !call.op().is_point_to_point())
    {
        let seq = awaited.entry((call.group, call.op)).or_insert(call.seq);
        *seq = call.seq.max(*seq);
    }
    let behind = |rank: &RankWindow| {
        rank.reached
            .iter()
            .any(|call| awaited.get(&(call.group, call.op)).is_some_and(|&seq| call.seq < seq))
    };
    let free = |rank: &RankWindow| rank.stuck_in.is_none();
    // A rank that is behind because it waits for another is a victim, so the free ones come first.
    let tests: [&dyn Fn(&RankWindow) -> bool; 3] =
        [&|rank| free(rank) && behind(rank), &free, &behind];
    let passing = |test: &dyn Fn(&RankWindow) -> bool| -> Vec<MissingRank> {
        let missing = |(member, _, rank): (usize, _, &RankWindow)| MissingRank {
            host: snapshot.name(member).into(),
            rank: rank.job_rank(),
            pid: rank.job_rank().is_none().then(|| rank.number()),
        };
        alive().filter(|(_, _, rank)| test(rank)).map(missing).collect()
    };
    let waiting = alive().filter(|(_, _, rank)| !free(rank)).count();
    let missing = tests.into_iter().map(passing).find(|ranks| waiting > 0 && !ranks.is_empty());
    Some(Silence { seconds, waiting, missing: missing.unwrap_or_default() })
}
