//! How much one late rank delays a step, and what the job was seen to lose when it became late.
//!
//! Times are shares of the step as it is now.

use crate::measure::idle::sat_idle;
use crate::measure::lateness::{GroupLateness, LateRank};
use crate::measure::phases::{Phase, PhaseGap};
use crate::measure::places::Part;
use crate::model::Snapshot;
use crate::model::peers::Peer;
use crate::stats::{Estimate, quantile};
use std::ops::Range;

/// The job has plainly slowed if it has by this many standard errors: the onset is the best of many.
const PLAIN_ERRORS: f32 = 4.0;
/// Before its fault, a rank was well in the steps within this many deviations of this quantile.
const WELL_QUANTILE: f32 = 0.25;
const WELL_DEVIATIONS: f32 = 3.0;
/// A slow GPU must cost this many times what a late start does, for the job's loss to tell them apart.
const TELLING_RATIO: f32 = 1.4;
/// A slightly faster GPU can cancel up to half of a late start in own time.
const MAX_TRUE_SHARE: f32 = 2.0;
/// A phase explains a delay if the rank has this share of it there, beyond its peers.
const EXPLAINED_SHARE: f32 = 0.5;

/// How much the job slowed at a fault's onset.
#[derive(Clone, Copy)]
pub struct Seen {
    pub step_before_s: f32,
    /// One standard error below and above. `least` is zero unless the slowdown is plain.
    pub least: f32,
    pub most: f32,
}

/// One late rank over its episode.
pub struct RankDelay<'a> {
    pub group: &'a GroupLateness<'a>,
    pub rank: &'a LateRank,
    pub peer: &'a Peer<'a>,
    pub onset_s: f64,
    /// The job's ordinary step in the episode.
    pub step_s: f32,
    pub seen: Option<Seen>,
    /// Whether it is late only between steps, as when it waits for its batch.
    pub between_steps: bool,
    /// The phase in which it loses most of that time, where the PyTorch hook shows one.
    pub phase: Option<PhaseGap>,
    /// Whether, with no places to show where it is late, its GPU is seen to idle for that time.
    pub idles: bool,
    /// Its true delay, for each share of own time that it has more than its peers.
    true_share: f32,
}

impl<'a> RankDelay<'a> {
    /// `growth` is [`super::growth::WorkGrowth::counted_factor`].
    pub fn new(
        snapshot: &Snapshot,
        group: &'a GroupLateness<'a>,
        rank: &'a LateRank,
        growth: impl Fn((usize, f64), f32) -> f32,
    ) -> Self {
        let (peer, columns) =
            (&group.group.peers[rank.peer], rank.lateness.episode.columns.clone());
        let onset_s = group.table.start_s(columns.start);
        let step_s = ordinary_step_s(group, columns);
        let seen =
            seen(snapshot, group, rank, step_s, |slowed| growth((peer.member, onset_s), slowed));
        // Where the peers show only one place, the GPU's counters or the job's past may tell the cause.
        let between_steps = rank.lateness.difference.is_some_and(|it| {
            let lost_only_that = |seen: Seen| {
                it.delay > TELLING_RATIO * it.first_delay
                    && seen.most / (1.0 + seen.most) < it.first_delay.midpoint(it.delay)
            };
            it.between_steps.unwrap_or_else(|| {
                sat_idle(snapshot, peer.member, peer.rank.gpu.as_slice(), onset_s, it.first_delay)
                    || seen.is_some_and(lost_only_that)
            })
        });
        let true_share = match rank.lateness.difference {
            Some(it) if between_steps => {
                (it.first_delay / it.own_excess).clamp(0.0, MAX_TRUE_SHARE)
            }
            Some(it) => it.true_share(),
            None => 1.0,
        };
        let this = RankDelay {
            group,
            rank,
            peer,
            onset_s,
            step_s: step_s.mean,
            seen,
            between_steps,
            phase: None,
            idles: false,
            true_share,
        };
        let idles = rank.lateness.difference.is_none()
            && sat_idle(
                snapshot,
                peer.member,
                peer.rank.gpu.as_slice(),
                onset_s,
                this.delay() / 2.0,
            );
        let phase = Phase::ALL.into_iter().find_map(|phase| this.explained_by(phase));
        let between_steps = match this.gap_in(Phase::Loader) {
            // Where batches come through a `DataLoader`, a wait for them need not be inferred.
            Some(loader) if loader.own_s > 0.0 => phase.is_some_and(|it| it.phase == Phase::Loader),
            _ if group.is_exact => this.is_late_between_steps() == Some(true),
            _ => between_steps,
        };
        RankDelay { idles, phase, between_steps, ..this }
    }

    fn gap_in(&self, phase: Phase) -> Option<PhaseGap> {
        PhaseGap::new(self.group.group, self.rank.peer, phase, self.onset_s)
    }

    fn explained_by(&self, phase: Phase) -> Option<PhaseGap> {
        // Checkpoints that stall the job are no part of the delay.
        let stalls = if phase == Phase::Checkpoint { 1.0 / self.unstalled() - 1.0 } else { 0.0 };
        let explains =
            |gap: &PhaseGap| gap.extra_s() / self.step_s - stalls >= EXPLAINED_SHARE * self.delay();
        self.gap_in(phase).filter(explains)
    }

    /// By its places alone. `None` where they cannot tell.
    pub fn is_late_between_steps(&self) -> Option<bool> {
        self.group.by_places(self.rank.peer, self.columns())?.between_steps
    }

    pub fn columns(&self) -> Range<usize> {
        self.rank.lateness.episode.columns.clone()
    }

    pub fn mean(&self, share: impl Fn(usize) -> f32) -> f32 {
        self.group.mean_share(self.columns(), share)
    }

    /// The share of the episode's time that is not in stalls, which a fault does not lengthen.
    /// A slow loader may lengthen evaluations too, and those count as far as its waits show that.
    pub fn unstalled(&self) -> f32 {
        let table = &self.group.table;
        let wall_s: f32 = table.wall_s[self.columns()].iter().filter(|s| !s.is_nan()).sum();
        let unstalled = 1.0 - table.stall_s[self.columns()].iter().sum::<f32>() / wall_s;
        match self.phase.filter(|gap| gap.phase == Phase::Loader) {
            Some(gap) => {
                let in_all_steps = gap.extra_s() / (self.delay() * self.step_s);
                (unstalled * in_all_steps.max(1.0)).min(1.0)
            }
            None => unstalled,
        }
    }

    /// The share of its compute that a sound GPU would save.
    pub fn spare_compute(&self) -> f32 {
        let slower = self.rank.lateness.slower.mean;
        slower / (1.0 + slower)
    }

    pub fn over_median(&self, column: usize, own: f32) -> f32 {
        self.true_share * (own - self.group.table.own[column])
    }

    /// How much later it is than it should be, in the mean step.
    pub fn delay(&self) -> f32 {
        let LateRank { steps, excess, usual_own_s, lateness, .. } = self.rank;
        match (lateness.part, usual_own_s) {
            (Some(Part::Lead), _) => self.mean(|column| excess[column]),
            // Luck in the first gap, over the few steps that have places, is no part of the fault.
            (Some(Part::Rest), _) => {
                self.mean(|c| self.over_median(c, steps.own[c])).min(self.spare_compute())
            }
            (None, Some(_)) => {
                self.mean(|c| self.true_share * steps.own[c] * excess[c] / (1.0 + excess[c]))
            }
            (None, None) => self.mean(|column| self.over_median(column, steps.own[column])),
        }
    }

    /// The share of its steps in which it was the last to arrive.
    pub fn last_share(&self) -> f32 {
        let LateRank { steps, excess, lateness, .. } = self.rank;
        let is_last = |&column: &usize| match lateness.part {
            Some(_) => excess[column] > 0.0,
            None => steps.own[column] >= self.group.tops.own[column] && !excess[column].is_nan(),
        };
        self.columns().filter(is_last).count() as f32 / lateness.episode.seen as f32
    }
}

fn ordinary_step_s(
    group: &GroupLateness,
    columns: impl Iterator<Item = usize> + Clone,
) -> Estimate {
    let ordinary = columns.filter(|&column| group.table.stall_s[column] == 0.0);
    Estimate::of(ordinary.map(|column| group.table.step_s(column)))
}

/// `step_s` against the job's step while the rank was well: as remembered, or earlier in the window.
fn seen(
    snapshot: &Snapshot,
    group: &GroupLateness,
    rank: &LateRank,
    step_s: Estimate,
    growth: impl Fn(f32) -> f32,
) -> Option<Seen> {
    let member = group.group.peers[rank.peer].member;
    let past = rank.lateness.was_well(snapshot.min_excess()).then(|| {
        let before = &rank.excess[..rank.lateness.episode.columns.start];
        // A fault that grows, or comes and goes, has slowed some steps already.
        let limit = quantile(before.iter().copied(), WELL_QUANTILE) + WELL_DEVIATIONS * group.noise;
        ordinary_step_s(
            group,
            (0..before.len()).filter(move |&c| before[c].is_nan() || before[c] <= limit),
        )
    });
    let is_suspect = snapshot.suspected(member).is_some();
    let remembered = snapshot.step_before(member, true).filter(|_| past.is_none() || is_suspect);
    let step_before_s =
        remembered.or(past.map(|past| past.mean)).filter(|&before_s| before_s > 0.0)?;
    let error_s = step_s.error.hypot(past.map_or(step_s.error, |past| past.error));
    let if_well_s = step_before_s * growth(step_s.mean / step_before_s);
    let slowdown = |errors: f32| (step_s.mean + errors * error_s) / if_well_s - 1.0;
    let least = if slowdown(-PLAIN_ERRORS) > 0.0 { slowdown(-1.0) } else { 0.0 };
    Some(Seen { step_before_s, least, most: slowdown(1.0) })
}
