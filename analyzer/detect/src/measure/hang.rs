//! Finds a job whose collectives have stopped: what it waits in, and for whom.

use crate::memory::Hang;
use crate::model::Snapshot;
use crate::result::{MissingRank, RankStack, StuckCall};
use crate::window::rank::RankWindow;
use foldhash::HashMap;
use laggard_telemetry::report::Position;
use laggard_telemetry::sample::Op;
use std::cmp::Reverse;

/// A hang outlasts `hang_after_s`, this many steps, and this many times the longest earlier pause.
const HANG_STEPS: f64 = 10.0;
const HANG_PAUSES: f64 = 3.0;
/// Before its first steps a job may compile or load for this many times `hang_after_s`.
const START_UP_RATIO: f64 = 5.0;
/// Ranks that have waited for this many steps are worth telling of, though it may be a checkpoint.
const WAITING_STEPS: f64 = 3.0;
/// The most different calls that are told of.
const MAX_CALLS: usize = 8;
/// The last reports of ranks that ended together lie within this time: two of the agents' intervals.
const TOGETHER_S: f64 = 10.0;
/// A rank that is seen to work or to save may stay away for this many times as long.
const BUSY_RATIO: f64 = 4.0;
/// The most stacks that are shown.
const MAX_STACKS: usize = 4;

/// A job in which no rank has finished a call for longer than is usual.
pub struct Silence {
    pub hang: Hang,
    /// Whether it is too long to be a checkpoint, or the ranks' calls cannot ever match.
    pub is_final: bool,
}

/// A rank, and the call that it waits in.
#[derive(Clone, Copy)]
struct Waiter<'a> {
    member: usize,
    rank: &'a RankWindow,
    call: Option<Position>,
}

impl Waiter<'_> {
    /// The size of its call, where that is known and all members must give the same.
    fn bytes(&self) -> Option<u64> {
        let is_even = matches!(self.call?.op(), Op::AllReduce | Op::Broadcast | Op::Reduce);
        self.rank.hook()?.open_bytes.filter(|_| is_even)
    }

    fn has_failed(&self) -> bool {
        self.call.is_some() && self.rank.hook().is_some_and(|hook| hook.has_failed)
    }

    /// Whether its collective can never match that of `usual`, in the same group.
    fn differs_from(&self, usual: &Waiter) -> bool {
        let Some((own, theirs)) = self.call.zip(usual.call) else { return false };
        if own.op == theirs.op {
            let sizes = self.bytes().zip(usual.bytes());
            return own.seq == theirs.seq && sizes.is_some_and(|(own, theirs)| own != theirs);
        }
        // The hook numbers each kind of call by itself, so that equal numbers say nothing.
        (own.seq == theirs.seq && self.rank.hook.is_none())
            || !(has_reached(self.rank, &theirs) || has_reached(usual.rank, &own))
    }
}

pub fn find(snapshot: &Snapshot, step_s: Option<f64>, longest_pause_s: f32) -> Option<Silence> {
    let alive: Vec<Waiter> = snapshot
        .ranks()
        .filter(|(_, host, rank)| !host.has_left() && host.is_alive(rank))
        .map(|(member, _, rank)| Waiter { member, rank, call: rank.stuck_in })
        .collect();
    let seconds = alive.iter().map(|it| it.rank.quiet_s).reduce(f32::min).unwrap_or(0.0);
    let (quiet_s, hang_after_s) = (f64::from(seconds), snapshot.config.hang_after_s);
    let limit_s = step_s
        .map_or(START_UP_RATIO * hang_after_s, |step_s| hang_after_s.max(HANG_STEPS * step_s));
    let is_busy = |it: &Waiter| it.call.is_none() && it.rank.hook().is_some_and(|it| it.is_busy);
    let limit_s = if alive.iter().any(is_busy) { BUSY_RATIO * limit_s } else { limit_s };
    let is_long = quiet_s >= limit_s.max(HANG_PAUSES * f64::from(longest_pause_s));
    let waits = alive.iter().any(|it| it.call.is_some());
    if !waits && let Some(hang) = not_resumed(snapshot).cloned().or_else(|| fatal(snapshot)) {
        return Some(Silence { hang, is_final: true });
    }
    let has_timed_out = alive.iter().any(Waiter::has_failed);
    let is_worth_telling =
        is_long || has_timed_out || (waits && quiet_s >= WAITING_STEPS * step_s.unwrap_or(0.0));
    is_worth_telling.then(|| {
        let hang = describe(snapshot, &alive, seconds);
        Silence { is_final: is_long || has_timed_out || !hang.mismatched.is_empty(), hang }
    })
}

/// Calls that did not match, and that ended the job before any rank could be called stuck.
fn fatal(snapshot: &Snapshot) -> Option<Hang> {
    let since_s = snapshot.job.last_data_s - TOGETHER_S;
    let in_call = |(member, _, rank)| {
        let rank: &RankWindow = rank;
        let call = rank.hook()?.open_call.filter(|_| rank.reported_s >= since_s)?;
        Some(Waiter { member, rank, call: Some(call) })
    };
    let ranks: Vec<Waiter> = snapshot.ranks().filter_map(in_call).collect();
    let hang = ranks.iter().any(Waiter::has_failed).then(|| describe(snapshot, &ranks, 0.0))?;
    (!hang.mismatched.is_empty()).then(|| Hang { absent: Vec::new(), ..hang })
}

fn describe(snapshot: &Snapshot, ranks: &[Waiter], seconds: f32) -> Hang {
    let calls = stuck_calls(ranks);
    let differs = |own: &Waiter| {
        let collective = |it: &Waiter| it.call.filter(|call| !call.op().is_point_to_point());
        let group = collective(own).map(|call| call.group);
        let mut firsts = calls.iter().map(|(_, ranks)| &ranks[0]);
        let commonest = firsts.find(|it| collective(it).is_some_and(|it| Some(it.group) == group));
        commonest.is_some_and(|usual| own.differs_from(usual))
    };
    let is_behind = |it: &Waiter| {
        let awaits_it = |own: &Position| {
            calls
                .iter()
                .any(|(call, _)| (call.group, call.op) == (own.group, own.op) && own.seq < call.seq)
        };
        it.rank.reached.iter().filter(|own| !own.op().is_point_to_point()).any(awaits_it)
    };
    let is_free = |it: &Waiter| it.call.is_none();
    let passing = |test: &dyn Fn(&Waiter) -> bool| -> Vec<Waiter> {
        ranks.iter().copied().filter(|it| !calls.is_empty() && test(it)).collect()
    };
    let mismatched = passing(&differs);
    // A rank that is behind because it waits for another is a victim, so it comes last.
    let absent = [
        passing(&|it| is_free(it) && is_behind(it)),
        passing(&is_free),
        if calls.is_empty() { Vec::new() } else { exited(snapshot) },
    ]
    .into_iter()
    .find(|ranks| !ranks.is_empty())
    .or_else(|| mismatched.is_empty().then(|| passing(&is_behind)))
    .unwrap_or_default();

    let stuck_call = |(call, ranks): &(Position, Vec<Waiter>)| StuckCall {
        group: match ranks.iter().find(|it| !it.rank.stuck_in_group.is_empty()) {
            Some(it) => it.rank.stuck_in_group.to_string(),
            None => format!("{:#x}", call.group),
        },
        op: call.op().name().into(),
        seq: call.seq,
        ranks: ranks.len(),
        is_mismatch: differs(&ranks[0]),
        bytes: ranks[0].bytes(),
        source: None,
    };
    let stack = |it: &Waiter| {
        let frames: Vec<String> = it.rank.hook()?.stack.lines().map(Into::into).collect();
        let (host, rank) = (snapshot.name(it.member).into(), it.rank.number());
        (!frames.is_empty()).then_some(RankStack { host, rank, frames })
    };
    Hang {
        seen_s: snapshot.job.last_data_s,
        seconds,
        calls: calls.iter().take(MAX_CALLS).map(stuck_call).collect(),
        stacks: mismatched.iter().chain(&absent).filter_map(stack).take(MAX_STACKS).collect(),
        absent: absent.iter().map(|it| missing(snapshot, it)).collect(),
        mismatched: mismatched.iter().map(|it| missing(snapshot, it)).collect(),
    }
}

/// The calls that ranks wait in, the one with most ranks first.
fn stuck_calls<'a>(ranks: &[Waiter<'a>]) -> Vec<(Position, Vec<Waiter<'a>>)> {
    let mut calls: HashMap<_, (Position, Vec<Waiter>)> = HashMap::default();
    for (call, &waiter) in ranks.iter().filter_map(|it| Some((it.call?, it))) {
        let key = (call.group, call.op, call.seq, waiter.bytes());
        calls.entry(key).or_insert((call, Vec::new())).1.push(waiter);
    }
    let mut calls: Vec<_> = calls.into_values().collect();
    calls.sort_by_key(|(call, ranks)| {
        // Between two ranks with the hook, the usual call is of the kind that the job makes more.
        let made = ranks[0].rank.hook().map(|_| (call.seq, ranks[0].bytes()));
        (Reverse((ranks.len(), made)), call.group, call.op, call.seq)
    });
    calls
}

fn has_reached(rank: &RankWindow, call: &Position) -> bool {
    rank.reached
        .iter()
        .any(|own| (own.group, own.op) == (call.group, call.op) && own.seq >= call.seq)
}

fn missing(snapshot: &Snapshot, &Waiter { member, rank, .. }: &Waiter) -> MissingRank {
    let (host, job_rank) = (snapshot.name(member).into(), rank.job_rank());
    MissingRank { host, rank: job_rank, pid: job_rank.is_none().then(|| rank.number()) }
}

/// Ranks that made steps, and whose processes their agents no longer see.
fn exited<'a>(snapshot: &Snapshot<'a>) -> Vec<Waiter<'a>> {
    let members = snapshot.job.members.iter().enumerate();
    let ranks =
        members.flat_map(|(member, host)| host.ranks.iter().map(move |rank| (member, host, rank)));
    let gone = ranks.filter(|(_, host, rank)| {
        (host.has_left() || !host.is_alive(rank)) && !rank.tracks.is_empty()
    });
    gone.map(|(member, _, rank)| Waiter { member, rank, call: None }).collect()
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
