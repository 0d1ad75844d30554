//! What each late rank costs the job: how much shorter its steps would be with a sound one there.

use super::{Basis, Candidate};
use crate::measure::idle::sat_idle;
use crate::measure::lateness::{GroupLateness, LateRank, Lateness};
use crate::measure::ranks::{Standing, Timings};
use crate::memory::Before;
use crate::model::Snapshot;
use crate::model::peers::Work;
use crate::model::steps::RankSteps;
use crate::result::{self, rounded};
use crate::stats::{Estimate, mean, median};

/// Faults that begin within one evaluation of each other began together.
const TOGETHER_S: f64 = 10.0;
/// No fault is taken to be more than this share of a step.
const MAX_SHARE: f32 = 0.99;
/// The most other slow ranks that each is weighed against.
const MAX_OTHERS: usize = 16;
/// The result lists this many late ranks, of those that are late by this share of a step or more.
const MAX_LISTED_RANKS: usize = 16;
const MIN_LISTED_SHARE: f32 = 0.005;

/// A rank that is late by the times of its calls.
#[derive(Clone, Debug)]
pub struct PricedRank {
    pub lateness: Lateness,
    pub standing: Standing,
    /// Its rank in the job, or its PID.
    pub number: u32,
    pub is_pid: bool,
    pub peers: usize,
    /// Whether it is compared with its own past, for want of equals.
    pub against_past: bool,
    /// Whether it is late only between steps, as when it waits for its batch.
    pub between_steps: bool,
    /// Whether the evidence is enough to name a host, and has lasted long enough.
    pub is_proven: bool,
    pub steps: f32,
    /// The share of them in which it was the last to arrive.
    pub last_share: f32,
}

/// A late rank before others are taken into account. Shares are of the step as it is.
struct Priced {
    candidate: Candidate,
    group: usize,
    /// How much sooner the step would end without it.
    saving: f32,
    /// How much longer it computes, where that is so at every place.
    slower: Option<f32>,
    /// How much the job was seen to slow when it did, at most.
    seen: Option<f32>,
}

/// The ranks that are late now.
pub fn price(snapshot: &Snapshot, timings: &Timings) -> Vec<Candidate> {
    let member =
        |group: usize, rank: &LateRank| timings.groups[group].group.peers[rank.peer].member;
    let is_worth_telling = |&(group, rank, standing): &(usize, &LateRank, Standing)| {
        let Lateness { episode, slower, .. } = &rank.lateness;
        episode.columns.end == timings.groups[group].table.columns()
            && (standing == Standing::Slow || 2.0 * slower.mean >= snapshot.min_excess())
    };
    let late = timings.late().filter(is_worth_telling);
    let mut slow = late.clone().filter(|it| it.2 == Standing::Slow).map(|it| member(it.0, it.1));
    let is_alone = slow.next().is_none_or(|first| slow.all(|other| other == first));
    // What the last of the sound ranks delays a step by, for each share of own time that it has more.
    let mut top_shares = vec![None; timings.groups.len()];
    let mut priced: Vec<Priced> = Vec::new();
    for (at, rank, standing) in late {
        let group = &timings.groups[at];
        let top_share =
            *top_shares[at].get_or_insert_with(|| super::shape::true_share_of_last(group));
        priced.push(price_one(snapshot, timings, (at, rank, standing), top_share, is_alone));
    }

    let mut worst: Vec<&Priced> = priced.iter().filter(|it| it.is_slow()).collect();
    worst.sort_by(|a, b| b.saving.total_cmp(&a.saving));
    worst.truncate(MAX_OTHERS);
    let first_onset_s = worst.iter().map(|it| it.candidate.onset_s).fold(f64::INFINITY, f64::min);
    let end_s = snapshot.job.last_data_s;
    let cost = |own: &Priced| {
        // Every other slow rank counts as already mended, for as long as it has been slow.
        let during = |other: &Priced| {
            ((end_s - other.candidate.onset_s) / (end_s - own.candidate.onset_s)).min(1.0) as f32
        };
        let saving =
            worst.iter().filter_map(|other| own.saving_behind(other)).fold(own.saving, f32::max);
        let mended = worst.iter().map(|other| other.saving * during(other)).fold(saving, f32::max);
        // Part of the extra work may fill time that was spent waiting anyway.
        let most = own.seen.filter(|_| own.candidate.onset_s < first_onset_s + TOGETHER_S);
        (saving / (1.0 - mended.min(MAX_SHARE))).min(most.unwrap_or(f32::INFINITY)).max(0.0)
    };
    priced.iter().map(|it| Candidate { cost: Some(cost(it)), ..it.candidate.clone() }).collect()
}

impl Priced {
    fn is_slow(&self) -> bool {
        matches!(&self.candidate.basis, Basis::LateRank(rank) if rank.standing == Standing::Slow)
    }

    /// Under overlap, a slower peer hides this rank's gaps as it does everyone's. Alone, this rank
    /// would cost what that peer does, less the difference in their compute.
    fn saving_behind(&self, other: &Priced) -> Option<f32> {
        let (own, worse) = self.slower.zip(other.slower).filter(|(own, worse)| own < worse)?;
        (self.is_slow() && self.group == other.group)
            .then(|| other.saving - (worse - own) / (1.0 + worse))
    }
}

fn price_one(
    snapshot: &Snapshot,
    timings: &Timings,
    (at, rank, standing): (usize, &LateRank, Standing),
    top_share: f32,
    is_alone: bool,
) -> Priced {
    let group = &timings.groups[at];
    let (peer, table, lateness) = (&group.group.peers[rank.peer], &group.table, &rank.lateness);
    let (columns, number) = (lateness.episode.columns.clone(), peer.rank.number());
    let (onset_s, gpus) = (table.start_s(columns.start), Vec::from_iter(peer.rank.gpu));
    let known = snapshot.suspected(peer.member);
    let remembered = snapshot
        .step_before(peer.member, true)
        .filter(|_| lateness.excess_before.is_none() || known.is_some());
    let step_before_s = remembered
        .or_else(|| lateness.excess_before.map(|_| step_before_s(group, rank)))
        .filter(|&s| s > 0.0);
    let step_s = Estimate::of(ordinary_steps_s(group, columns.clone()));
    let seen = step_before_s.map(|before_s| (step_s.mean + step_s.error) / before_s - 1.0);

    // Where the peers show only one place, the GPU's counters or the job's past may tell the cause.
    let between_steps = lateness.difference.is_some_and(|it| {
        let lost = seen.map(|seen| seen / (1.0 + seen));
        it.between_steps.unwrap_or_else(|| {
            sat_idle(snapshot, peer.member, &gpus, onset_s, it.first_delay)
                || lost.is_some_and(|lost| {
                    it.delay > 2.0 * it.first_delay && 2.0 * lost < it.first_delay + it.delay
                })
        })
    });
    let true_share = match lateness.difference {
        Some(it) if between_steps => (it.first_delay / it.own_excess).clamp(0.0, 1.0),
        Some(it) => it.true_share(),
        None => 1.0,
    };
    let over_usual = |column: usize| match rank.usual_own_s {
        Some(_) => rank.steps.own[column] * rank.excess[column] / (1.0 + rank.excess[column]),
        None => rank.steps.own[column] - table.own[column],
    };
    let delay = true_share * group.mean_share(columns.clone(), over_usual);
    let saving = match (rank.usual_own_s, seen) {
        (Some(_), Some(_)) => delay,
        _ => saving(group, rank, [true_share, top_share], is_alone),
    };
    let stalled_s: f32 = table.stall_s[columns.clone()].iter().sum();
    let wall_s: f32 = table.wall_s[columns.clone()].iter().filter(|s| !s.is_nan()).sum();

    let is_last = |column: &usize| rank.steps.own[*column] >= group.tops.own[*column];
    let lasted_s = table.end_s[columns.end - 1] - onset_s;
    let basis = PricedRank {
        lateness: lateness.clone(),
        standing,
        number,
        is_pid: peer.rank.job_rank().is_none(),
        peers: group.group.peers.len() - 1,
        against_past: rank.usual_own_s.is_some(),
        between_steps,
        is_proven: lateness.episode.evidence >= timings.evidence_needed
            && lasted_s >= snapshot.config.min_evidence_s
            && !lateness.lacks_places
            && !table.may_be_parts,
        steps: columns.clone().filter(|&c| !rank.excess[c].is_nan()).map(|c| table.steps(c)).sum(),
        last_share: columns.clone().filter(is_last).count() as f32 / lateness.episode.seen as f32,
    };
    let is_slow = standing == Standing::Slow;
    let candidate = Candidate {
        member: peer.member,
        ranks: peer.rank.job_rank().into_iter().collect(),
        gpus,
        onset_s,
        cost: None,
        delay_s: Some(delay * step_s.mean),
        before: Before {
            ranks: is_slow
                .then(|| (number, lateness.excess_before.unwrap_or(0.0)))
                .into_iter()
                .collect(),
            own_s: rank
                .usual_own_s
                .filter(|_| is_slow)
                .map(|own_s| (number, own_s))
                .into_iter()
                .collect(),
            step: step_before_s,
            ..Before::default()
        },
        basis: Basis::LateRank(basis),
    };
    let slower = Some(lateness.slower.mean).filter(|_| !between_steps && !group.has_exchanges());
    Priced {
        candidate,
        group: at,
        saving: (saving * (1.0 - stalled_s / wall_s)).max(0.0),
        slower,
        seen,
    }
}

/// The share of a step by which the rank is later than the last of its sound peers.
///
/// `shares` turn its excess in own time, and that peer's, into true delay. Unless it `is_alone`,
/// that peer may itself be waiting for another slow host.
fn saving(
    group: &GroupLateness,
    rank: &LateRank,
    [share, top_share]: [f32; 2],
    is_alone: bool,
) -> f32 {
    let (table, tops, columns) =
        (&group.table, &group.tops, || rank.lateness.episode.columns.clone());
    let beyond = |own: &[f32], top: &[f32], usual: &[f32], [share, top_share]: [f32; 2]| {
        let top_delay = |column: usize| top_share * (top[column] - usual[column]);
        let later = |column: usize| {
            let later = share * (own[column] - usual[column]) - top_delay(column);
            if later < 0.0 { 0.0 } else { later }
        };
        // Even a rank like its peers would be the last of them now and then.
        group.mean_share(columns(), later)
            - group.mean_share(columns(), top_delay) / group.group.peers.len() as f32
    };
    let by_own = beyond(&rank.steps.own, &tops.own, &table.own, [share, top_share]);
    if !group.has_exchanges() || group.group.work != Work::Equal {
        return by_own;
    }
    // A stage that waits for a heavier one can be slow at no cost, so it must also be ready later.
    let by_ready = if is_alone {
        beyond(&rank.steps.ready, &tops.ready, &table.ready, [1.0; 2])
    } else {
        // Without a slow host, the slowest pipeline would be as far above the fastest as noise puts it.
        let spread =
            2.0 * group.mean_share(columns(), |column| tops.own[column] - table.own[column]);
        group.mean_share(columns(), |column| rank.steps.ready[column] - tops.least_ready[column])
            - spread
    };
    by_own.min(by_ready)
}

fn ordinary_steps_s(
    group: &GroupLateness,
    columns: impl Iterator<Item = usize> + Clone,
) -> impl Iterator<Item = f32> + Clone {
    columns
        .filter(|&column| group.table.stall_s[column] == 0.0)
        .map(|column| group.table.step_s(column))
}

/// The job's step before the episode, while the rank was like its peers. It errs on the short side.
fn step_before_s(group: &GroupLateness, rank: &LateRank) -> f32 {
    let before = &rank.excess[..rank.lateness.episode.columns.start];
    let limit = median(before.iter().copied()) + 2.0 * group.noise;
    let well = || {
        ordinary_steps_s(group, (0..before.len()).filter(move |&column| before[column] <= limit))
    };
    let step_s = Estimate::of(well());
    median(well()).min(step_s.mean - step_s.error)
}

/// The ranks that others wait for, worst first: since their lateness began, or over the window.
pub fn listed(snapshot: &Snapshot, timings: &Timings) -> Vec<result::LateRank> {
    let mut ranks = Vec::new();
    for group in
        timings.groups.iter().filter(|it| it.group.peers.len() > 1 && it.table.columns() > 0)
    {
        let (own, all) = (median(group.table.own.iter().copied()), 0..group.table.columns());
        let mut late = group.late.iter().peekable();
        for (peer, &excess) in group.mean_excess.iter().enumerate() {
            let episode = late
                .next_if(|rank| rank.peer == peer)
                .filter(|rank| rank.lateness.episode.columns.end == all.end);
            let columns = episode.map_or(all.clone(), |rank| rank.lateness.episode.columns.clone());
            let excess =
                episode.map_or(excess, |rank| mean(rank.excess[columns.clone()].iter().copied()));
            if excess * own >= MIN_LISTED_SHARE {
                ranks.push((excess * own, group, peer, columns));
            }
        }
    }
    ranks.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut steps = RankSteps::default();
    let mut listed: Vec<result::LateRank> = Vec::new();
    for (excess, group, number, columns) in ranks.into_iter().take(MAX_LISTED_RANKS) {
        let (peer, table) = (&group.group.peers[number], &group.table);
        let delay =
            excess * group.difference(number, columns.clone()).map_or(1.0, |it| it.true_share());
        table.fill(peer, &mut steps);
        let seen =
            || columns.clone().filter(|&column| !(steps.own[column] + table.own[column]).is_nan());
        let is_last = |&column: &usize| {
            let slow = group.late.iter().map(|rank| rank.steps.own[column]);
            steps.own[column] >= slow.fold(group.tops.own[column], f32::max)
        };
        let late_s = rounded(delay * mean(seen().map(|column| table.step_s(column))));
        let last_share = rounded(seen().filter(is_last).count() as f32 / seen().count() as f32);
        let (rank, host) = (peer.rank.job_rank(), snapshot.name(peer.member));
        let pid = rank.is_none().then(|| peer.rank.number());
        let is_new = listed.iter().all(|it| (it.rank, it.pid, &*it.host) != (rank, pid, host));
        if let Some((late_s, last_share)) =
            late_s.zip(last_share).filter(|_| is_new && delay >= MIN_LISTED_SHARE)
        {
            listed.push(result::LateRank { rank, pid, host: host.into(), late_s, last_share });
        }
    }
    listed.sort_by(|a, b| b.late_s.total_cmp(&a.late_s));
    listed
}
