//! How much of a late rank's delay the job would gain back, given what else it waits for.
//!
//! Times are shares of the step as it is now.

use super::rank_delay::RankDelay;
use crate::measure::lateness::{GroupLateness, LateRank};
use crate::measure::places::Part;
use crate::measure::ranks::Timings;
use crate::model::peers::{self, Work};
use crate::stats::median;
use laggard_telemetry::sample::Op;

/// A step that the job waits for is one with a large batch, and there a slow GPU loses more than in
/// the mean step: by up to this multiple of the largest batch's excess. A margin.
const UNEVEN_DELAY: f32 = 2.0;
/// A distributed optimiser makes two calls a step, a scatter and a gather. This is that with a margin.
const GRADIENT_CALLS: f32 = 2.5;
/// The forward pass is a third of the work.
const FORWARD_SHARE: f32 = 1.0 / 3.0;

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

impl RankDelay<'_> {
    /// How much sooner the mean step would end if its host were sound.
    pub fn saving(&self, others: &Others) -> f32 {
        let LateRank { steps, excess, usual_own_s, lateness, .. } = self.rank;
        let last = |column: usize| others.last_share * self.group.last_excess[column];
        // The job waits for whichever of the host's slow ranks is the last in each step.
        let of_host = |column: usize| {
            let late = |of: &RankDelay| of.over_median(column, of.rank.steps.own[column]);
            others.on_host.iter().map(|other| late(other)).fold(late(self), f32::max)
        };
        let by_own = match (lateness.part, usual_own_s) {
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
            (None, None) => {
                // Its true share and the last sound rank's are both estimates. Own time says which
                // of the two was later in a step.
                let is_last = |column: usize| {
                    let mut ranks = others.on_host.iter().map(|it| &it.rank.steps).chain([steps]);
                    ranks.any(|it| {
                        it.own[column] >= self.group.tops.own[column] || it.own[column].is_nan()
                    })
                };
                self.beyond(|c| if is_last(c) { of_host(c) } else { last(c) }, last)
            }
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
}
