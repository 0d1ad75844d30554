//! How much one late rank delays a step, and what the job was seen to lose when it became late.
//!
//! Times are shares of the step as it is now.

use crate::measure::idle::sat_idle;
use crate::measure::lateness::{GroupLateness, LateRank};
use crate::measure::places::Part;
use crate::measure::ranks::Timings;
use crate::model::Snapshot;
use crate::model::peers::{self, Peer, Work};
use crate::stats::{Estimate, median, quantile};
use laggard_telemetry::sample::Op;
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
/// A step that the job waits for is one with a large batch, and there a slow GPU loses more than in
/// the mean step: by up to this multiple of the largest batch's excess. A margin.
const UNEVEN_DELAY: f32 = 2.0;
/// A distributed optimiser makes two calls a step, a scatter and a gather. This is that with a margin.
const GRADIENT_CALLS: f32 = 2.5;
/// The forward pass is a third of the work.
const FORWARD_SHARE: f32 = 1.0 / 3.0;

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
    /// Whether, with no places to show where it is late, its GPU is seen to idle for that time.
    idles: bool,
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
        RankDelay { idles, ..this }
    }

    pub fn columns(&self) -> Range<usize> {
        self.rank.lateness.episode.columns.clone()
    }

    fn mean(&self, share: impl Fn(usize) -> f32) -> f32 {
        self.group.mean_share(self.columns(), share)
    }

    /// The share of the episode's time that is not in stalls, which a fault does not lengthen.
    pub fn unstalled(&self) -> f32 {
        let table = &self.group.table;
        let wall_s: f32 = table.wall_s[self.columns()].iter().filter(|s| !s.is_nan()).sum();
        1.0 - table.stall_s[self.columns()].iter().sum::<f32>() / wall_s
    }

    /// The share of its compute that a sound GPU would save.
    fn spare_compute(&self) -> f32 {
        let slower = self.rank.lateness.slower.mean;
        slower / (1.0 + slower)
    }

    fn over_median(&self, column: usize, own: f32) -> f32 {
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

    /// How much sooner the mean step would end if its host were sound.
    pub fn saving(&self, others: &Others) -> f32 {
        let LateRank { steps, excess, usual_own_s, lateness, .. } = self.rank;
        let last = |column: usize| others.last_share * self.group.last_excess[column];
        // The job waits for whichever of the host's slow ranks is the last in each step.
        let of_host = |column: usize| {
            let late = |of: &RankDelay| of.over_median(column, of.rank.steps.own[column]);
            others.on_host.iter().map(|other| late(other)).fold(late(self), f32::max)
        };
        // Where all wait for it at once, only another rank's late start can hide its own.
        let stops_all = self.between_steps
            && others.timings.groups.len() == 1
            && self.meets_in_every_layer(self.peer.track.group);
        let by_own = match (lateness.part, usual_own_s) {
            (_, None) if stops_all => {
                let last_start = self.group.difference_of_last().map_or(0.0, |it| it.first_delay);
                self.beyond(of_host, last).max(self.delay() - last_start)
            }
            (Some(Part::Lead), _) => self.beyond(|column| excess[column], last),
            (Some(Part::Rest), _) => self.mean(|column| {
                let (own, spare) = (steps.own[column], self.spare_compute());
                let in_lead = (of_host(column) - last(column)).max(0.0).min(spare * own);
                in_lead + excess[column].clamp(0.0, 1.0).min(spare * (1.0 - own))
            }),
            (None, Some(_)) => {
                // A rank without equals may have less work than the last, and still cost what the
                // job lost. Where another host is slow too, that loss may be all the other's.
                let (delay, has_past) = (self.delay(), self.seen.is_some());
                let saving = if has_past { delay } else { self.beyond(of_host, last) };
                let spare = if has_past && others.is_alone {
                    0.0
                } else {
                    self.spare_time(others.heaviest, delay)
                };
                saving.min(delay - spare)
            }
            (None, None) => self.beyond(of_host, last),
        };
        // Overlap magnifies noise, and so the latest of a host's ranks looks later than it is.
        let latest = others.on_host.iter().map(|other| other.delay()).fold(self.delay(), f32::max);
        let by_own = by_own.min(latest * (1.0 + UNEVEN_DELAY * self.mean(last).max(0.0)));
        let saving = if self.group.group.work == Work::Equal {
            self.among_roles(by_own, others)
        } else {
            by_own
        };
        saving - others.rank_0.map_or(0.0, |rank_0| self.hidden_by(rank_0))
    }

    /// Whether it waits for a group's members all through the step, so that they start together.
    /// Others it meets only over the gradients.
    fn meets_in_every_layer(&self, group: u64) -> bool {
        self.peer.rank.transfers.iter().map(|it| &it.latest).any(|it| {
            it.group == group
                && it.op() != Op::AllReduce
                && it.step_bytes > GRADIENT_CALLS * it.call_bytes
        })
    }

    /// How much of its delay passes while the job waits for another rank's late start anyway.
    fn hidden_by(&self, other: &RankDelay) -> f32 {
        let meets =
            other.peer.rank.transfers.iter().any(|it| self.meets_in_every_layer(it.latest.group));
        let before_meeting = match self.rank.lateness.difference {
            Some(it) if meets => it.first_delay,
            _ => self.delay(),
        };
        before_meeting.min(other.delay())
    }

    /// Its own time, less its delay.
    pub fn own_if_sound(&self) -> f32 {
        self.mean(|column| self.rank.steps.own[column]) - self.delay()
    }

    /// What a stage may have to spare: how much less work it has than the `heaviest`, and for a late
    /// start the bubble that comes first. The job has `lost` that much to it at the most.
    fn spare_time(&self, heaviest: f32, lost: f32) -> f32 {
        let has_bubble =
            (self.between_steps || self.idles) && peers::place_in_pipeline(self.peer.rank).0;
        let bubble = if has_bubble { (1.0 - heaviest - lost).max(0.0) } else { 0.0 };
        (heaviest - self.own_if_sound()).max(0.0) + FORWARD_SHARE * bubble
    }

    /// How much later than the `last` of the sound ranks it is, in the mean step.
    fn beyond(&self, own: impl Fn(usize) -> f32, last: impl Fn(usize) -> f32 + Copy) -> f32 {
        // Even a rank like its peers would be the last of them now and then.
        let by_chance = self.mean(last) / self.group.group.peers.len() as f32;
        self.mean(|column| (own(column) - last(column)).clamp(0.0, f32::INFINITY)) - by_chance
    }

    /// A stage or expert that waits for a heavier one can be slow at no cost. What is left of `saving`.
    fn among_roles(&self, saving: f32, others: &Others) -> f32 {
        let (group, ready) = (self.group, &self.rank.steps.ready);
        let (usual, tops) = (&group.table.ready, &group.tops);
        let is_stage = !self.peer.rank.neighbours.is_empty();
        if is_stage && !group.group.spans_hosts() {
            // With no replica to compare with, all that it may have to spare is taken off.
            let own = |group: &GroupLateness| median(group.table.own.iter().copied());
            saving - self.spare_time(others.timings.sound().map(own).fold(0.0, f32::max), saving)
        } else if !is_stage && self.peer.rank.all_to_all_groups.is_empty() {
            saving
        } else if others.is_alone {
            saving.min(self.beyond(|c| ready[c] - usual[c], |c| tops.ready[c] - usual[c]))
        } else {
            // The last sound rank may be waiting for another slow host. Without one, the slowest
            // pipeline would be as far above the fastest as noise puts it.
            let spread = 2.0 * self.mean(|column| group.last_excess[column]);
            saving.min(self.mean(|column| ready[column] - tops.least_ready[column]) - spread)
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

/// The rest of the job, as far as it bears on what one rank costs.
pub struct Others<'a> {
    pub timings: &'a Timings<'a>,
    /// The true delay of the last sound rank, for each share of own time that it has more.
    pub last_share: f32,
    /// Whether no other host is slow.
    pub is_alone: bool,
    /// The slow ranks of the same host and group.
    pub on_host: Vec<&'a RankDelay<'a>>,
    /// The most own time that any late rank would have if it were sound.
    pub heaviest: f32,
    /// Rank 0, if it is late between steps by the job's own doing.
    pub rank_0: Option<&'a RankDelay<'a>>,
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
