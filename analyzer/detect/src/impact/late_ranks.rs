//! What each late rank costs the job: how much shorter its steps would be with a sound one there.

use super::shape::true_share_of_last;
use super::{Basis, Candidate};
use crate::measure::idle::sat_idle;
use crate::measure::lateness::{GroupLateness, LateRank, Lateness};
use crate::measure::places::Part;
use crate::measure::ranks::{Standing, Timings};
use crate::memory::Before;
use crate::model::Snapshot;
use crate::model::peers::Work;
use crate::model::steps::RankSteps;
use crate::result::{self, rounded};
use crate::stats::{Estimate, mean, median, quantile};

/// Faults that begin within one evaluation of each other began together.
const TOGETHER_S: f64 = 10.0;
/// No fault is taken to be more than this share of a step.
const MAX_SHARE: f32 = 0.99;
/// The most other slow ranks that each is weighed against.
const MAX_OTHERS: usize = 16;
/// The job has plainly slowed if it has by this many standard errors.
const PLAIN_ERRORS: f32 = 4.0;
/// Where places cannot tell, counters or the job's own slowdown must have shown it for this long.
const WITHOUT_PLACES_S: f64 = 60.0;
/// Before its fault, a rank was well in the steps within this many deviations of this quantile.
const WELL_QUANTILE: f32 = 0.25;
const WELL_DEVIATIONS: f32 = 3.0;
/// A slow GPU must cost this many times what a late start does, for the job's loss to tell them apart.
const TELLING_RATIO: f32 = 1.4;
/// The forward pass is a third of the work.
const FORWARD_SHARE: f32 = 1.0 / 3.0;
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
    /// Whether the job was seen to slow when the rank did.
    pub has_onset: bool,
    /// Whether only that could show a fault: a stage's own time also moves with its neighbours'.
    pub needs_onset: bool,
    /// Whether it is rank 0, and has always been late where that rank logs.
    pub is_first_rank_habit: bool,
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
    /// Whether it stands out, and that is not the job's own doing.
    is_faulty: bool,
    /// How much later than its median peer it is, and how much sooner the step would end without it.
    delay: f32,
    saving: f32,
    /// How much longer it computes, where that is so at every place.
    slower: Option<f32>,
    /// How much the job was seen to slow when it did: at least, and at most.
    seen: Option<(f32, f32)>,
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
    let mut last_shares = vec![None; timings.groups.len()];
    let mut priced: Vec<Priced> = Vec::new();
    for (at, rank, standing) in late {
        let last_share =
            *last_shares[at].get_or_insert_with(|| true_share_of_last(&timings.groups[at]));
        priced.push(price_one(snapshot, timings, (at, rank, standing), last_share, is_alone));
    }

    let mut worst: Vec<&Priced> = priced.iter().filter(|it| it.is_faulty).collect();
    worst.sort_by(|a, b| b.saving.total_cmp(&a.saving));
    worst.truncate(MAX_OTHERS);
    let end_s = snapshot.job.last_data_s;
    let cost = |own: &Priced| {
        // Every other slow rank counts as already mended, for as long as it has been slow.
        let during = |other: &Priced| {
            ((end_s - other.candidate.onset_s) / (end_s - own.candidate.onset_s)).min(1.0) as f32
        };
        let saving =
            worst.iter().filter_map(|other| own.saving_behind(other)).fold(own.saving, f32::max);
        let mended = worst.iter().map(|other| other.saving * during(other)).fold(saving, f32::max);
        let modelled = saving / (1.0 - mended.min(MAX_SHARE));
        // What the job lost is not this rank's to claim if another host was slow before it.
        let is_earlier = |other: &&Priced| {
            other.candidate.member != own.candidate.member
                && other.candidate.onset_s + TOGETHER_S < own.candidate.onset_s
        };
        let Some((least, most)) = own.seen.filter(|_| !worst.iter().any(is_earlier)) else {
            return modelled;
        };
        let latest = worst.iter().map(|other| other.delay).fold(own.delay, f32::max);
        let least = (least - (latest - own.delay) * (1.0 + least))
            .min(own.delay / (1.0 - latest.min(MAX_SHARE)));
        let part = if mended > saving { saving / mended } else { 1.0 };
        modelled.max(least).min(most * part).max(0.0)
    };
    priced.iter().map(|it| Candidate { cost: Some(cost(it)), ..it.candidate.clone() }).collect()
}

impl Priced {
    /// Under overlap, a slower peer hides this rank's gaps as it does everyone's. Alone, this rank
    /// would cost what that peer does, less the difference in their compute.
    fn saving_behind(&self, other: &Priced) -> Option<f32> {
        let (own, worse) = self.slower.zip(other.slower).filter(|(own, worse)| own < worse)?;
        (self.is_faulty && self.group == other.group)
            .then(|| other.saving - (worse - own) / (1.0 + worse))
    }
}

/// `last_share` is the true delay of the last sound rank, for each share of own time that it has more.
fn price_one(
    snapshot: &Snapshot,
    timings: &Timings,
    (at, rank, standing): (usize, &LateRank, Standing),
    last_share: f32,
    is_alone: bool,
) -> Priced {
    let group = &timings.groups[at];
    let (peer, table, lateness) = (&group.group.peers[rank.peer], &group.table, &rank.lateness);
    let (columns, number) = (lateness.episode.columns.clone(), peer.rank.number());
    let (onset_s, gpus) = (table.start_s(columns.start), Vec::from_iter(peer.rank.gpu));
    let is_suspect = snapshot.suspected(peer.member).is_some();
    let past = lateness.excess_before.map(|_| step_before_s(group, rank));
    let remembered =
        snapshot.step_before(peer.member, true).filter(|_| past.is_none() || is_suspect);
    let before_s = remembered.or(past.map(|past| past.mean)).filter(|&before_s| before_s > 0.0);
    let step_s = Estimate::of(ordinary_steps_s(group, columns.clone()));
    let error_s = step_s.error.hypot(past.map_or(step_s.error, |past| past.error));
    let slowdown =
        |errors: f32| before_s.map(|before_s| (step_s.mean + errors * error_s) / before_s - 1.0);
    // The onset is the best of many, so a slowdown that is not plain to see may be none.
    let least =
        slowdown(-1.0).map(|least| if slowdown(-PLAIN_ERRORS) > Some(0.0) { least } else { 0.0 });
    let seen = least.zip(slowdown(1.0));

    // Where the peers show only one place, the GPU's counters or the job's past may tell the cause.
    let between_steps = lateness.difference.is_some_and(|it| {
        let lost = seen.map(|(_, most)| most / (1.0 + most));
        it.between_steps.unwrap_or_else(|| {
            sat_idle(snapshot, peer.member, &gpus, onset_s, it.first_delay)
                || lost.is_some_and(|lost| {
                    it.delay > TELLING_RATIO * it.first_delay
                        && 2.0 * lost < it.first_delay + it.delay
                })
        })
    });
    let true_share = match lateness.difference {
        Some(it) if between_steps => (it.first_delay / it.own_excess).clamp(0.0, 2.0),
        Some(it) => it.true_share(),
        None => 1.0,
    };
    let delay_in = |column: usize| match rank.usual_own_s {
        _ if lateness.part == Some(Part::Lead) => rank.excess[column],
        Some(_) => {
            true_share * rank.steps.own[column] * rank.excess[column] / (1.0 + rank.excess[column])
        }
        None => true_share * (rank.steps.own[column] - table.own[column]),
    };
    let stalled_s: f32 = table.stall_s[columns.clone()].iter().sum();
    let unstalled =
        1.0 - stalled_s / table.wall_s[columns.clone()].iter().filter(|s| !s.is_nan()).sum::<f32>();
    // Luck in the other part, over the few steps that have places, is no part of the fault.
    let slower = lateness.slower.mean;
    let most =
        if lateness.part == Some(Part::Rest) { slower / (1.0 + slower) } else { f32::INFINITY };
    let delay = group.mean_share(columns.clone(), delay_in).min(most);
    // The job waits for whichever of the host's slow ranks is the last in each step.
    let on_host = |other: &&LateRank| {
        group.group.peers[other.peer].member == peer.member && standing == Standing::Slow
    };
    let on_host: Vec<&LateRank> = group
        .late
        .iter()
        .filter(on_host)
        .filter(|other| other.lateness.slower.mean >= snapshot.min_excess())
        .collect();
    let delay_of_host = |column: usize| {
        let latest = on_host
            .iter()
            .map(|other| other.steps.own[column])
            .fold(rank.steps.own[column], f32::max);
        delay_in(column)
            + if lateness.part == Some(Part::Lead) {
                0.0
            } else {
                true_share * (latest - rank.steps.own[column])
            }
    };
    // A rank without equals may have less work than the last, so only the job's past shows its cost.
    let saving = match (rank.usual_own_s, seen) {
        (Some(_), Some(_)) => delay,
        (Some(_), None) => delay.min(saving(
            (timings, group),
            rank,
            |c| true_share * (rank.steps.own[c] - table.own[c]),
            last_share,
            is_alone,
        )),
        (None, _) if lateness.part == Some(Part::Rest) => {
            group.mean_share(columns.clone(), |column| {
                let beyond =
                    (delay_of_host(column) - last_share * group.last_excess[column]).max(0.0);
                beyond.min(most * rank.steps.own[column])
                    + rank.excess[column].clamp(0.0, 1.0).min(most * (1.0 - rank.steps.own[column]))
            })
        }
        (None, _) => saving((timings, group), rank, delay_of_host, last_share, is_alone),
    };

    let is_last = |column: &usize| {
        lateness.part == Some(Part::Lead) && rank.excess[*column] > 0.0
            || rank.steps.own[*column] >= group.tops.own[*column] && !rank.excess[*column].is_nan()
    };
    let lasted_s = table.end_s[columns.end - 1] - onset_s;
    let has_onset = if is_suspect { remembered.is_some() } else { least > Some(0.0) };
    // With one place to compare, only counters can show that rank 0 does not log there.
    let has_counters =
        peer.rank.gpu.and_then(|index| snapshot.job.members[peer.member].gpu(index)).is_some()
            && lasted_s >= WITHOUT_PLACES_S;
    let may_log = lateness.difference.is_some_and(|it| {
        it.between_steps.is_none()
            && (!has_counters
                || sat_idle(snapshot, peer.member, &gpus, onset_s, it.first_delay / 2.0))
    });
    let basis = PricedRank {
        lateness: lateness.clone(),
        standing,
        number,
        is_pid: peer.rank.job_rank().is_none(),
        peers: group.group.peers.len() - 1,
        against_past: rank.usual_own_s.is_some(),
        between_steps,
        has_onset,
        needs_onset: group.group.work == Work::Unequal,
        is_first_rank_habit: peer.rank.job_rank() == Some(0)
            && (between_steps || may_log)
            && !has_onset,
        is_proven: lateness.episode.evidence >= timings.evidence_needed
            && lasted_s >= snapshot.config.min_evidence_s
            && (!lateness.lacks_places || (least > Some(0.0) && lasted_s >= WITHOUT_PLACES_S))
            && !table.may_be_parts,
        steps: columns.clone().filter(|&c| !rank.excess[c].is_nan()).map(|c| table.steps(c)).sum(),
        last_share: columns.clone().filter(is_last).count() as f32 / lateness.episode.seen as f32,
    };
    let is_faulty = standing == Standing::Slow && !basis.is_first_rank_habit;
    let candidate = Candidate {
        member: peer.member,
        ranks: peer.rank.job_rank().into_iter().collect(),
        gpus,
        onset_s,
        cost: None,
        delay_s: Some(delay * step_s.mean),
        before: Before {
            ranks: is_faulty
                .then(|| (number, lateness.excess_before.unwrap_or(0.0)))
                .into_iter()
                .collect(),
            own_s: rank
                .usual_own_s
                .filter(|_| is_faulty)
                .map(|own_s| (number, own_s))
                .into_iter()
                .collect(),
            step: before_s.filter(|_| is_faulty),
            ..Before::default()
        },
        basis: Basis::LateRank(basis),
    };
    let slower = Some(lateness.slower.mean).filter(|_| !between_steps && !group.has_exchanges());
    let seen = seen.map(|(least, most)| (least * unstalled, most * unstalled));
    Priced {
        candidate,
        group: at,
        is_faulty,
        delay: delay * unstalled,
        saving: (saving * unstalled).max(0.0),
        slower,
        seen,
    }
}

/// The share of a step by which the rank is later than the last of the sound ones.
///
/// Unless it `is_alone`, that one may itself be waiting for another slow host.
fn saving(
    (timings, group): (&Timings, &GroupLateness),
    rank: &LateRank,
    delay: impl Fn(usize) -> f32,
    last_share: f32,
    is_alone: bool,
) -> f32 {
    let (table, tops, columns) =
        (&group.table, &group.tops, || rank.lateness.episode.columns.clone());
    let beyond = |own: &dyn Fn(usize) -> f32, last: &dyn Fn(usize) -> f32| {
        let later = |column: usize| (own(column) - last(column)).clamp(0.0, f32::INFINITY);
        // Even a rank like its peers would be the last of them now and then.
        group.mean_share(columns(), later)
            - group.mean_share(columns(), last) / group.group.peers.len() as f32
    };
    let by_own = beyond(&delay, &|column| last_share * group.last_excess[column]);
    let own = group.group.peers[rank.peer].rank;
    if group.group.work != Work::Equal
        || (own.neighbours.is_empty() && own.all_to_all_groups.is_empty())
    {
        return by_own;
    }
    if !own.neighbours.is_empty() && !group.group.spans_hosts() {
        // With no replica to compare with, all that the stage may have to spare is taken off: what it
        // has less work than the heaviest, and for a late start the part of the bubble that comes first.
        let usual = |group: &GroupLateness| median(group.table.own.iter().copied());
        let heaviest = timings.sound().map(usual).fold(0.0, f32::max);
        let bubble =
            if rank.lateness.is_between_steps() { (1.0 - heaviest - by_own).max(0.0) } else { 0.0 };
        return by_own - (heaviest - usual(group)) - FORWARD_SHARE * bubble;
    }
    // A stage that waits for a heavier one can be slow at no cost, so it must also be ready later.
    let by_ready = if is_alone {
        beyond(&|column| rank.steps.ready[column] - table.ready[column], &|column| {
            tops.ready[column] - table.ready[column]
        })
    } else {
        // Without a slow host, the slowest pipeline would be as far above the fastest as noise puts it.
        let spread = 2.0 * group.mean_share(columns(), |column| group.last_excess[column]);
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

/// The job's step before the episode, while the rank was like its peers.
fn step_before_s(group: &GroupLateness, rank: &LateRank) -> Estimate {
    let before = &rank.excess[..rank.lateness.episode.columns.start];
    // A fault that grows, or comes and goes, has slowed some steps already.
    let limit = quantile(before.iter().copied(), WELL_QUANTILE) + WELL_DEVIATIONS * group.noise;
    let well =
        (0..before.len()).filter(move |&column| before[column].is_nan() || before[column] <= limit);
    Estimate::of(ordinary_steps_s(group, well))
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
            let in_part = episode.is_some_and(|rank| rank.lateness.part.is_some());
            let excess = if in_part { excess } else { excess * own };
            if excess >= MIN_LISTED_SHARE {
                ranks.push((excess, group, peer, columns));
            }
        }
    }
    ranks.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut steps = RankSteps::default();
    let mut listed: Vec<result::LateRank> = Vec::new();
    for (excess, group, number, columns) in ranks.into_iter().take(MAX_LISTED_RANKS) {
        let (peer, table) = (&group.group.peers[number], &group.table);
        let delay = match group.difference(number, columns.clone()) {
            Some(it) if it.between_steps == Some(true) => it.delay,
            it => excess * it.map_or(1.0, |it| it.true_share()),
        };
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
