//! What each late rank costs the job: how much shorter its steps would be with a sound one there.

use super::growth::WorkGrowth;
use super::rank_delay::RankDelay;
use super::saving::Others;
use super::shape::true_share_of_last;
use super::{Basis, Candidate, slowdown_of};
use crate::measure::idle::sat_idle;
use crate::measure::lateness::Lateness;
use crate::measure::pace::Pace;
use crate::measure::phases::{Phase, PhaseGap};
use crate::measure::ranks::{Standing, Timings};
use crate::memory::Before;
use crate::model::peers::Work;
use crate::model::{KEPT_SHARE, Snapshot};
use foldhash::HashMap;
use std::ops::Range;

/// Faults that begin within one evaluation of each other began together.
const TOGETHER_S: f64 = 10.0;
/// No fault is taken to be more than this share of a step.
const MAX_SHARE: f32 = 0.99;
/// A job's loss is put down to late ranks up to this multiple of their delay. A margin for its error.
const MOST_OF_DELAY: f32 = 1.5;
/// The most other slow ranks that each is weighed against.
const MAX_OTHERS: usize = 16;
/// Steps that fill under half of a job's time must fill this long: the training in a step of two minutes.
const STEPPED_S: f64 = 60.0;
/// Where places cannot tell, counters or the job's own slowdown must have shown it for this long.
const WITHOUT_PLACES_S: f64 = 60.0;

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
    /// The phase in which it loses most of its time, where the PyTorch hook shows one.
    pub phase: Option<PhaseGap>,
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

impl PricedRank {
    /// Whether it stands out, and that is not the job's own doing.
    pub fn is_faulty(&self) -> bool {
        self.standing == Standing::Slow && !self.is_first_rank_habit && !self.pauses()
    }

    /// Whether it is late by garbage collection or checkpoints.
    pub fn pauses(&self) -> bool {
        self.phase.is_some_and(|it| it.phase != Phase::Loader)
    }
}

/// A late rank before other slow hosts are taken into account. Shares are of the step as it is.
struct Late<'a> {
    of: &'a RankDelay<'a>,
    group: usize,
    basis: &'a PricedRank,
    delay: f32,
    saving: f32,
}

/// The ranks that are late now.
pub fn price<'a>(
    snapshot: &Snapshot,
    timings: &'a Timings<'a>,
    (pace, growth): (&Pace, &WorkGrowth),
) -> Vec<Candidate> {
    let late = timings.late().filter(|&(at, rank, standing)| {
        let Lateness { episode, slower, .. } = &rank.lateness;
        episode.columns.end == timings.groups[at].table.columns()
            && (standing == Standing::Slow || slower.mean >= KEPT_SHARE * snapshot.min_excess())
    });
    let delays: Vec<(usize, RankDelay, PricedRank)> = late
        .map(|(at, rank, standing)| {
            let growth = |fault, slowed| growth.counted_factor(pace, fault, slowed);
            let of = RankDelay::new(snapshot, &timings.groups[at], rank, growth);
            let basis = describe(snapshot, &of, standing, timings.evidence_needed);
            (at, of, basis)
        })
        .collect();
    let mut slow: HashMap<usize, Vec<(usize, &RankDelay)>> = HashMap::default();
    for (at, of, _) in delays.iter().filter(|(.., basis)| basis.is_faulty()) {
        slow.entry(of.peer.member).or_default().push((*at, of));
    }
    let is_habit =
        |basis: &PricedRank| basis.standing == Standing::Slow && basis.is_first_rank_habit;
    let rank_0 = delays.iter().find(|(.., basis)| is_habit(basis)).map(|(_, of, _)| of);
    let heaviest = delays.iter().map(|(_, of, _)| of.own_if_sound()).fold(0.0, f32::max);
    let mut last_shares = vec![None; timings.groups.len()];
    let mut late = Vec::with_capacity(delays.len());
    for (at, of, basis) in &delays {
        let on_host = slow.get(&of.peer.member).filter(|_| basis.is_faulty()).into_iter().flatten();
        let others = Others {
            timings,
            last_share: *last_shares[*at].get_or_insert_with(|| true_share_of_last(of.group)),
            is_alone: slow.len() <= 1,
            heaviest,
            on_host: on_host.filter(|other| other.0 == *at).map(|other| other.1).collect(),
            rank_0: rank_0.filter(|_| !is_habit(basis)),
        };
        let saving = (of.saving(&others) * of.unstalled()).max(0.0);
        late.push(Late { of, group: *at, basis, delay: of.delay() * of.unstalled(), saving });
    }

    let mut worst: Vec<&Late> = late.iter().filter(|late| late.basis.is_faulty()).collect();
    worst.sort_by(|a, b| b.saving.total_cmp(&a.saving));
    worst.truncate(MAX_OTHERS);
    late.iter().map(|late| late.candidate(late.cost(&worst, snapshot.job.last_data_s))).collect()
}

impl Late<'_> {
    /// Under overlap, a slower peer hides this rank's gaps as it does everyone's. Alone, this rank
    /// would save what that peer does, less the difference in their compute.
    fn saving_behind(&self, other: &Late) -> Option<f32> {
        let slower =
            |late: &Late| (!late.of.between_steps).then_some(late.basis.lateness.slower.mean);
        let (own, worse) = slower(self).zip(slower(other)).filter(|(own, worse)| own < worse)?;
        (self.basis.is_faulty() && self.group == other.group && !self.of.group.has_exchanges)
            .then(|| other.saving - (worse - own) / (1.0 + worse))
    }

    /// Its `job_slowdown`. Each of the `worst` counts as mended, for as long as it has been slow.
    fn cost(&self, worst: &[&Late], end_s: f64) -> f32 {
        let (onset_s, member) = (self.of.onset_s, self.of.peer.member);
        let during =
            |other: &Late| ((end_s - other.of.onset_s) / (end_s - onset_s)).min(1.0) as f32;
        let saving =
            worst.iter().filter_map(|other| self.saving_behind(other)).fold(self.saving, f32::max);
        let mended = worst.iter().map(|other| other.saving * during(other)).fold(saving, f32::max);
        let modelled = saving / (1.0 - mended.min(MAX_SHARE));

        // What the job lost is not this rank's to claim if another host was slow before it.
        let is_earlier = |other: &&Late| {
            other.of.peer.member != member && other.of.onset_s + TOGETHER_S < onset_s
        };
        let Some(seen) = self.of.seen.filter(|_| !worst.iter().any(is_earlier)) else {
            return modelled;
        };
        let [least, most] = [seen.least, seen.most].map(|slowdown| slowdown * self.of.unstalled());
        let latest = worst.iter().map(|other| other.delay).fold(self.delay, f32::max);
        // A job that has slowed by far more than any rank's delay has some other trouble too.
        let least = if least > MOST_OF_DELAY * slowdown_of(latest) { 0.0 } else { least };
        let least = (least - (latest - self.delay) * (1.0 + least))
            .min(self.delay / (1.0 - latest.min(MAX_SHARE)));
        let part = if mended > saving { saving / mended } else { 1.0 };
        modelled.max(least).min(most * part).max(0.0)
    }

    fn candidate(&self, cost: f32) -> Candidate {
        let RankDelay { rank, peer, onset_s, step_s, seen, .. } = *self.of;
        let mut before = Before::default();
        if self.basis.is_faulty() {
            before.ranks.insert(self.basis.number, rank.lateness.excess_before.unwrap_or(0.0));
            before.own_s.extend(rank.usual_own_s.map(|own_s| (self.basis.number, own_s)));
            before.step = seen.map(|seen| seen.step_before_s);
        }
        Candidate {
            member: peer.member,
            ranks: peer.rank.job_rank().into_iter().collect(),
            gpus: peer.rank.gpu.into_iter().collect(),
            onset_s,
            cost: Some(cost),
            delay_s: Some(self.of.delay() * step_s),
            before,
            basis: Basis::LateRank(self.basis.clone()),
        }
    }
}

/// What the decision needs to know of a late rank.
fn describe(
    snapshot: &Snapshot,
    of: &RankDelay,
    standing: Standing,
    evidence_needed: f32,
) -> PricedRank {
    let RankDelay { group, rank, peer, onset_s, between_steps, .. } = *of;
    let (table, lateness) = (&group.table, &rank.lateness);
    let stalled_s = |columns: Range<usize>| f64::from(table.stall_s[columns].iter().sum::<f32>());
    let lasted_s = table.end_s[of.columns().end - 1] - onset_s - stalled_s(of.columns());
    // What passes for steps in a job that is mostly silent may be the layers of its first real ones.
    let stepped_s = f64::from(table.seen_s()) - stalled_s(0..table.columns());
    let until_last_step_s = table.end_s[table.columns() - 1] - snapshot.job.first_data_s;
    let has_real_steps = !table.may_be_parts && stepped_s >= STEPPED_S.min(until_last_step_s / 2.0);
    // When the job's work grows, what a stage's sends hide of its compute can change by half.
    let came_with_more_work = rank.usual_own_s.is_some() && group.work_grew_at(of.columns().start);
    let is_plain = lateness.was_well(snapshot.min_excess())
        && of.seen.is_some_and(|seen| seen.least > 0.0)
        && !came_with_more_work;
    let has_onset = is_plain
        || snapshot.suspected(peer.member).is_some_and(|before| {
            before.step.is_some() && before.ranks.contains_key(&peer.rank.number())
        });
    // With one place to compare, only counters can show that a GPU does not idle there.
    let is_busy = |first_delay: f32| {
        peer.rank.gpu.is_some_and(|index| snapshot.job.members[peer.member].gpu(index).is_some())
            && lasted_s >= WITHOUT_PLACES_S
            && !sat_idle(
                snapshot,
                peer.member,
                peer.rank.gpu.as_slice(),
                onset_s,
                first_delay / 2.0,
            )
    };
    let may_log = || match lateness.difference {
        _ if of.phase.is_some() => false,
        Some(it) => between_steps || it.between_steps.unwrap_or_else(|| !is_busy(it.first_delay)),
        None if group.is_exact => {
            of.is_late_between_steps().unwrap_or_else(|| !is_busy(of.delay()))
        }
        None => false,
    };
    PricedRank {
        lateness: lateness.clone(),
        standing,
        number: peer.rank.number(),
        is_pid: peer.rank.job_rank().is_none(),
        peers: group.group.peers.len() - 1,
        against_past: rank.usual_own_s.is_some(),
        between_steps,
        phase: of.phase,
        has_onset,
        needs_onset: group.group.work == Work::Unequal,
        is_first_rank_habit: peer.rank.job_rank() == Some(0) && !has_onset && may_log(),
        is_proven: lateness.episode.evidence >= evidence_needed
            && lasted_s >= snapshot.config.min_evidence_s
            && (!lateness.lacks_places || (is_plain && lasted_s >= WITHOUT_PLACES_S))
            && has_real_steps,
        steps: of.columns().filter(|&c| !rank.excess[c].is_nan()).map(|c| table.steps(c)).sum(),
        last_share: of.last_share(),
    }
}
