//! What the times of calls say of a whole job: which ranks stand out, and how fast it steps.

use super::lateness::{GroupLateness, LateRank, Lateness};
use super::pace::{Pace, Point, Role};
use super::symptoms::{Symptom, backs_slow_compute};
use crate::cores;
use crate::model::peers::{Peer, PeerGroup, Work};
use crate::model::{KEPT_SHARE, Snapshot};
use crate::stats::{self, BEYOND_ANY_FLEET, median};
use crate::view::Step;

/// A rank stands out if it does so by this many standard errors.
const SURE_ERRORS: f32 = 2.0;
/// In a fleet that is spread wider than any known, a rank stands out at this many deviations.
const WIDE_FLEET_DEVIATIONS: f32 = 7.0;
/// It must also lie this many times further out than the last rank before a gap.
const BEYOND_BULK: f32 = 1.5;
/// `step_time_s` is the median over this time or this many steps, whichever is longer.
const RECENT_S: f64 = 60.0;
const RECENT_STEPS: usize = 10;
/// `healthy` claims that a rank which is this much slower would have been seen.
const MUST_SEE: f32 = 0.1;
/// Counting late steps gives 2/π of the evidence that their mean would, under normal noise.
const COUNTING_EFFICIENCY: f32 = std::f32::consts::FRAC_2_PI;

/// How a late rank stands against the rest of its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It is slower than it was, than a sound GPU of its fleet can be, or as a counter shows.
    Slow,
    UnderMinExcess,
    /// It is the slowest, but the fleet's spread explains that.
    WithinFleetSpread,
    /// It is late every so many steps.
    Periodic,
}

pub struct Timings<'a> {
    /// The widest first.
    pub groups: Vec<GroupLateness<'a>>,
    /// For each group, the standing of each of its late ranks.
    standings: Vec<Vec<Standing>>,
    /// The log-likelihood ratio that names a rank.
    pub evidence_needed: f32,
}

pub fn measure<'a>(
    snapshot: &Snapshot,
    groups: &'a [PeerGroup<'a>],
    symptoms: &'a [Symptom],
) -> Timings<'a> {
    let is_backed =
        |peer: &Peer| backs_slow_compute(symptoms, peer.member, peer.rank.gpu.as_slice());
    let evidence_needed =
        snapshot.evidence_needed(groups.iter().map(|group| group.peers.len()).sum());
    let measure = |group| GroupLateness::new(snapshot, group, symptoms, evidence_needed);
    let mut groups = cores::map(groups, snapshot.live.len(), measure);

    let is_known = |peer: &Peer| {
        snapshot
            .suspected(peer.member)
            .is_some_and(|before| before.ranks.contains_key(&peer.rank.number()))
    };
    let floor = |peer: &Peer| snapshot.min_excess() * if is_known(peer) { KEPT_SHARE } else { 1.0 };
    // The fleet's spread takes a pass over every rank's places, which few evaluations need.
    let has_new = |group: &GroupLateness| {
        let is_new = |rank: &LateRank| !is_known(&group.group.peers[rank.peer]);
        group.late.iter().any(|rank| {
            is_new(rank) && rank.lateness.slower.mean >= KEPT_SHARE * snapshot.min_excess()
        })
    };
    let limit =
        if groups.iter().any(has_new) { fleet_limit(snapshot, &groups) } else { f32::INFINITY };
    let standing = |work: Work, peer: &Peer, it: &Lateness| {
        // Own time overstates a difference, so this is the least by which the rank has changed.
        let has_changed =
            it.excess_before.is_some_and(|before| it.slower.mean - before.max(0.0) >= floor(peer));
        let is_beyond_fleet = it.slower.mean - SURE_ERRORS * it.slower.error >= limit;
        let is_unsure =
            !it.is_between_steps() && it.difference.is_some_and(|it| it.at_least() < floor(peer));
        if it.episode.periodic {
            Standing::Periodic
        } else if it.slower.mean < floor(peer) || (is_unsure && !is_known(peer) && !is_backed(peer))
        {
            Standing::UnderMinExcess
        } else if has_changed
            || is_known(peer)
            || is_backed(peer)
            || (work != Work::Unequal && is_beyond_fleet)
        {
            Standing::Slow
        } else {
            Standing::WithinFleetSpread
        }
    };
    let settle = |group: &mut GroupLateness| {
        let (work, peers) = (group.group.work, &group.group.peers);
        group.settle(|peer, it| standing(work, peer, it) == Standing::Slow);
        group.late.iter().map(|rank| standing(work, &peers[rank.peer], &rank.lateness)).collect()
    };
    let standings = groups.iter_mut().map(settle).collect();
    share_last_excess(&mut groups);
    Timings { groups, standings, evidence_needed }
}

/// Groups that go through the same steps side by side, as the rails of a hybrid job do, all wait
/// for the last rank of any of them.
fn share_last_excess(groups: &mut [GroupLateness]) {
    let kind = |it: &GroupLateness| {
        (it.group.peers[0].track.op, it.group.peers[0].track.layout, it.group.work)
    };
    let main = groups.first().map(kind);
    let mut alike: Vec<_> =
        groups.iter_mut().filter(|it| Some(kind(it)) == main && !it.has_exchanges).collect();
    let Some((first, others)) = alike.split_first_mut() else { return };
    for other in others.iter() {
        for (own, theirs) in first.table.same_columns(&other.table) {
            let most = &mut first.last_excess[own];
            *most =
                if other.last_excess[theirs] > *most { other.last_excess[theirs] } else { *most };
        }
    }
    for other in others {
        first
            .table
            .same_columns(&other.table)
            .for_each(|(own, theirs)| other.last_excess[theirs] = first.last_excess[own]);
    }
}

/// How much slower than its peers a sound rank may be, given how far apart all of the job's are.
fn fleet_limit(snapshot: &Snapshot, groups: &[GroupLateness]) -> f32 {
    let comparable = || groups.iter().filter(|it| it.is_sound() && it.group.work != Work::Unequal);
    let of_group = |group: &GroupLateness| -> Vec<f32> {
        let slower = |peer| match group.group.work {
            Work::Experts => {
                group.by_places(peer, 0..usize::MAX).map_or(f32::NAN, |it| it.first_ratio)
            }
            _ => group.steady_slower(peer),
        };
        (0..group.group.peers.len()).map(slower).filter(|x| !x.is_nan()).collect()
    };
    let all = cores::map(comparable(), snapshot.live.len(), of_group).concat();
    let spread = stats::MAD_TO_SD * median(all.iter().map(|x| x.abs()));
    let limit = stats::healthy_limit(&all, comparable().count(), snapshot.min_excess());
    limit
        .min(BEYOND_ANY_FLEET.max(WIDE_FLEET_DEVIATIONS * spread))
        .max(BEYOND_BULK * stats::edge_of_bulk(&all, snapshot.min_excess()))
}

impl<'a> Timings<'a> {
    /// Every rank that has been late more often than its peers.
    pub fn late(&self) -> impl Iterator<Item = (usize, &LateRank, Standing)> + Clone {
        let groups = self.groups.iter().zip(&self.standings).enumerate();
        groups.flat_map(|(at, (group, standings))| {
            group.late.iter().zip(standings).map(move |(rank, standing)| (at, rank, *standing))
        })
    }

    /// The groups that have peers and enough steps.
    pub fn sound(&self) -> impl Iterator<Item = &GroupLateness<'a>> + Clone {
        self.groups.iter().filter(|group| group.is_sound())
    }

    /// The live hosts on which a rank that is 10% slower than its peers would not have shown.
    pub fn unseen_hosts(&self, snapshot: &Snapshot) -> Vec<usize> {
        let mut is_seen = vec![false; snapshot.job.members.len()];
        let sees = |group: &&GroupLateness| {
            let is_sharp = |noise: f32| {
                group.observations * COUNTING_EFFICIENCY * (MUST_SEE / noise).powi(2) / 2.0
                    >= self.evidence_needed
            };
            // Overlap magnifies a straggler as much as it does the noise.
            let true_noise = || group.difference_of_last().map(|it| group.noise * it.true_ratio());
            (group.group.spans_hosts() || snapshot.live.len() == 1)
                && !group.table.may_be_parts
                && (is_sharp(group.noise) || true_noise().is_some_and(is_sharp))
        };
        for group in self.sound().filter(sees) {
            let compared = group.group.peers.iter().zip(&group.is_compared);
            compared.for_each(|(peer, is_compared)| is_seen[peer.member] |= is_compared);
        }
        snapshot.live.iter().copied().filter(|&member| !is_seen[member]).collect()
    }

    /// The columns of the widest group whose steps have a known length.
    fn timed(&self) -> impl Iterator<Item = (&GroupLateness<'a>, usize)> {
        let main = self.groups.iter().take(1).filter(|main| main.table.seqs_per_step > 0);
        let columns =
            main.flat_map(|main| (0..main.table.columns()).map(move |column| (main, column)));
        columns.filter(|(main, column)| main.table.wall_s[*column] > 0.0)
    }

    pub fn steps(&self) -> Vec<Step> {
        let step = |(main, column): (&GroupLateness, usize)| Step {
            time_s: main.table.end_s[column],
            step_s: main.table.step_s(column).into(),
        };
        self.timed().map(step).collect()
    }

    pub fn longest_pause_s(&self) -> f32 {
        self.timed().map(|(main, column)| main.table.stall_s[column]).fold(0.0, f32::max)
    }

    pub fn pace(&self, snapshot: &Snapshot) -> Pace {
        let Some(main) = self.groups.first() else { return Pace::default() };
        let point = |(main, column): (&GroupLateness, usize)| {
            let step = main.table.step_s(column);
            let (own, top) = (step * main.table.own[column], step * main.tops.own[column]);
            (main.table.stall_s[column] == 0.0).then_some(Point {
                end_s: main.table.end_s[column],
                step,
                own,
                top,
            })
        };
        let exposed = |group: &GroupLateness| 1.0 - median(group.tops.ready.iter().copied());
        // A new pattern of calls, or more of them in a step, is other work with a pace of its own.
        let layout = |group: &GroupLateness| {
            stats::mode(group.group.peers.iter().map(|peer| peer.track.layout))
        };
        let layout = self.groups.iter().filter_map(layout).max().unwrap_or(0);
        let calls = u64::from(main.table.seqs_per_step) ^ u64::from(layout).reverse_bits();
        let kind = pattern(snapshot).filter(|_| main.table.seqs_per_step > 0);
        Pace {
            kind: kind.map_or(0, |pattern| u64::from(pattern) << PATTERN_SHIFT ^ calls),
            points: self.timed().filter_map(point).collect(),
            block: RECENT_STEPS,
            in_seconds: true,
            is_per_work: false,
            waiting: None,
            stalls: main.table.silent_share(),
            roles: self.roles(snapshot),
            span_s: median(main.table.wall_s.iter().copied()).max(0.0).into(),
            exposed: stats::known(self.sound().map(exposed).fold(exposed(main), f32::min)),
        }
    }

    fn roles(&self, snapshot: &Snapshot) -> Vec<Role> {
        let mut usual = vec![(0.0_f32, f32::NAN); snapshot.job.members.len()];
        for group in &self.groups {
            let typical = |shares: &[f32]| median(shares.iter().copied());
            let own =
                if group.group.work == Work::Unequal { 0.0 } else { typical(&group.table.own) };
            let ready = if group.has_exchanges { typical(&group.table.ready) } else { f32::NAN };
            for peer in &group.group.peers {
                let host = &mut usual[peer.member];
                *host = (host.0.max(own), host.1.max(ready));
            }
        }
        let last = usual.iter().map(|(_, ready)| *ready).fold(0.0, f32::max);
        usual.into_iter().map(|(own, ready)| Role { own, slack: (last - ready).max(0.0) }).collect()
    }
}

/// Where the pattern lies in a pace's kind, as evidence bundles hold it.
const PATTERN_SHIFT: u32 = 20;

/// The pattern of communication that most ranks have.
pub fn pattern(snapshot: &Snapshot) -> Option<u32> {
    stats::mode(snapshot.ranks().map(|(_, _, rank)| rank.pattern).filter(|&pattern| pattern != 0))
}

/// The median over the last minute, or the last ten steps if that is longer.
pub fn recent_step_s(steps: &[Step]) -> Option<f64> {
    let last_s = steps.last()?.time_s;
    let is_recent =
        |(age, step): &(usize, &Step)| *age < RECENT_STEPS || last_s - step.time_s <= RECENT_S;
    Some(
        median(
            steps
                .iter()
                .rev()
                .enumerate()
                .take_while(is_recent)
                .map(|(_, step)| step.step_s as f32),
        )
        .into(),
    )
}
