//! Finds a job whose collectives have stopped: what it waits in, and for whom.

use crate::memory::Hang;
use crate::model::Snapshot;
use crate::result::{MissingRank, StuckCall};
use crate::window::rank::RankWindow;
use foldhash::HashMap;
use laggard_telemetry::report::Position;

/// A hang outlasts `hang_after_s`, this many steps, and this many times the longest earlier pause.
const HANG_STEPS: f64 = 10.0;
const HANG_PAUSES: f64 = 3.0;
/// Before its first steps a job may compile or load for this many times `hang_after_s`.
const START_UP_RATIO: f64 = 5.0;
/// Ranks that have waited for this many steps are worth telling of, though it may be a checkpoint.
const WAITING_STEPS: f64 = 3.0;
/// The most different calls that are told of.
const MAX_CALLS: usize = 8;

/// A job in which no rank has finished a call for longer than is usual.
pub struct Silence {
    pub hang: Hang,
    /// Whether it is too long to be a checkpoint, or the ranks' calls cannot ever match.
    pub is_final: bool,
}

pub fn find(snapshot: &Snapshot, step_s: Option<f64>, longest_pause_s: f32) -> Option<Silence> {
    let alive: Vec<(usize, &RankWindow)> = snapshot
        .ranks()
        .filter(|(_, host, rank)| !host.has_left() && host.is_alive(rank))
        .map(|(member, _, rank)| (member, rank))
        .collect();
    let seconds = alive.iter().map(|(_, rank)| rank.quiet_s).reduce(f32::min).unwrap_or(0.0);
    let (quiet_s, hang_after_s) = (f64::from(seconds), snapshot.config.hang_after_s);
    let limit_s = step_s
        .map_or(START_UP_RATIO * hang_after_s, |step_s| hang_after_s.max(HANG_STEPS * step_s));
    let is_long = quiet_s >= limit_s.max(HANG_PAUSES * f64::from(longest_pause_s));
    let waits = alive.iter().any(|(_, rank)| rank.stuck_in.is_some());
    if !waits && let Some(hang) = not_resumed(snapshot) {
        return Some(Silence { hang: hang.clone(), is_final: true });
    }
    let is_worth_telling = is_long || (waits && quiet_s >= WAITING_STEPS * step_s.unwrap_or(0.0));
    if !is_worth_telling {
        return None;
    }

    let calls = stuck_calls(&alive);
    let commonest = |group: u64| {
        calls.iter().find(|(call, _)| call.group == group && !call.op().is_point_to_point())
    };
    let differs = |rank: &RankWindow| {
        let own = rank.stuck_in.filter(|own| !own.op().is_point_to_point());
        own.and_then(|own| Some((own, commonest(own.group)?))).is_some_and(
            |(own, (usual, ranks))| {
                own.op != usual.op
                    && (own.seq == usual.seq
                        || !(has_reached(rank, usual) || has_reached(ranks[0], &own)))
            },
        )
    };
    let is_behind = |rank: &RankWindow| {
        let awaits_it = |own: &Position| {
            calls
                .iter()
                .any(|(call, _)| (call.group, call.op) == (own.group, own.op) && own.seq < call.seq)
        };
        rank.reached.iter().filter(|own| !own.op().is_point_to_point()).any(awaits_it)
    };
    let is_free = |rank: &RankWindow| rank.stuck_in.is_none();
    let passing = |test: &dyn Fn(&RankWindow) -> bool| -> Vec<MissingRank> {
        alive
            .iter()
            .filter(|(_, rank)| waits && test(rank))
            .map(|&(member, rank)| missing(snapshot, member, rank))
            .collect()
    };
    let mismatched = passing(&differs);
    // A rank that is behind because it waits for another is a victim, so it comes last.
    let absent = [
        passing(&|rank| is_free(rank) && is_behind(rank)),
        passing(&is_free),
        if waits { exited(snapshot) } else { Vec::new() },
    ]
    .into_iter()
    .find(|ranks| !ranks.is_empty())
    .or_else(|| mismatched.is_empty().then(|| passing(&is_behind)));

    let describe = |(call, ranks): &(Position, Vec<&RankWindow>)| StuckCall {
        group: match ranks.iter().find(|rank| !rank.stuck_in_group.is_empty()) {
            Some(rank) => rank.stuck_in_group.to_string(),
            None => format!("{:#x}", call.group),
        },
        op: call.op().name().into(),
        seq: call.seq,
        ranks: ranks.len(),
        is_mismatch: differs(ranks[0]),
        source: None,
    };
    let is_final = is_long || !mismatched.is_empty();
    let calls = calls.iter().take(MAX_CALLS).map(describe).collect();
    let hang = Hang {
        seen_s: snapshot.job.last_data_s,
        seconds,
        calls,
        absent: absent.unwrap_or_default(),
        mismatched,
    };
    Some(Silence { hang, is_final })
}

/// The calls that ranks wait in, the one with most ranks first.
fn stuck_calls<'a>(alive: &[(usize, &'a RankWindow)]) -> Vec<(Position, Vec<&'a RankWindow>)> {
    let mut calls: HashMap<_, (Position, Vec<&RankWindow>)> = HashMap::default();
    for (call, rank) in alive.iter().filter_map(|(_, rank)| Some((rank.stuck_in?, *rank))) {
        calls.entry((call.group, call.op, call.seq)).or_insert((call, Vec::new())).1.push(rank);
    }
    let mut calls: Vec<_> = calls.into_values().collect();
    calls.sort_by_key(|(call, ranks)| {
        (std::cmp::Reverse(ranks.len()), call.group, call.op, call.seq)
    });
    calls
}

fn has_reached(rank: &RankWindow, call: &Position) -> bool {
    rank.reached
        .iter()
        .any(|own| (own.group, own.op) == (call.group, call.op) && own.seq >= call.seq)
}

fn missing(snapshot: &Snapshot, member: usize, rank: &RankWindow) -> MissingRank {
    let (host, job_rank) = (snapshot.name(member).into(), rank.job_rank());
    MissingRank { host, rank: job_rank, pid: job_rank.is_none().then(|| rank.number()) }
}

/// Ranks that made steps, and whose processes their agents no longer see.
fn exited(snapshot: &Snapshot) -> Vec<MissingRank> {
    let members = snapshot.job.members.iter().enumerate();
    let ranks =
        members.flat_map(|(member, host)| host.ranks.iter().map(move |rank| (member, host, rank)));
    let gone = ranks.filter(|(_, host, rank)| {
        (host.has_left() || !host.is_alive(rank)) && !rank.tracks.is_empty()
    });
    gone.map(|(member, _, rank)| missing(snapshot, member, rank)).collect()
}

/// The hang that was last seen, unless a step has begun since. Killing a hung job ends its calls.
fn not_resumed<'a>(snapshot: &Snapshot<'a>) -> Option<&'a Hang> {
    let hang = snapshot.memory.hang.as_ref()?;
    let mut tracks =
        snapshot.job.members.iter().flat_map(|host| &host.ranks).flat_map(|rank| &rank.tracks);
    let began_s = |end_s: f64, wall_s: f32| end_s - f64::from(wall_s);
    let has_resumed = tracks.any(|track| {
        track.rows.back().is_some_and(|row| {
            began_s(track.end_s, row.wall_s()) > hang.seen_s - f64::from(hang.seconds) / 2.0
        })
    });
    (!has_resumed).then_some(hang)
}
