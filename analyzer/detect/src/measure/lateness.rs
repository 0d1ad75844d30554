//! How late each rank is against its peers, step by step.

use super::episodes::{Background, Episode, MIN_STEPS};
use super::parts::LesserPart;
use super::places::{self, Difference, Part, UsualPlaces};
use super::symptoms::{self, Effect, Symptom};
use crate::memory::UsualLateness;
use crate::model::peers::{Peer, PeerGroup, Work};
use crate::model::steps::{RankSteps, StepTable};
use crate::model::{KEPT_SHARE, Snapshot};
use crate::stats::{self, Estimate, mean, median};
use std::ops::Range;
use std::sync::OnceLock;

/// The columns that give a rank's own past, where it has no equals.
const PAST_COLUMNS: usize = 15;
/// Own time is compared as a ratio, but to no less than this share of the step. Where places can
/// undo the magnifying that is the optimiser's share, and otherwise a quarter.
const LEAST_OWN: f32 = 0.02;
const LEAST_OWN_WITHOUT_PLACES: f32 = 0.25;
/// Peers that spend this share of a step in exchanges are stages or experts.
const MIN_EXCHANGES: f32 = 0.005;
/// A change from a rank's own past counts at this many standard errors: it is the best of many splits.
const CHANGE_ERRORS: f32 = 4.5;
/// Where all ranks' work grows, one role's may grow this many times as much as the median's. A margin.
const UNEVEN_GROWTH: f32 = 1.5;
/// At least this share of a GPU's work follows its clock. The rest may wait for memory. A margin.
const CLOCK_BOUND_SHARE: f32 = 0.6;

/// One peer group over the window. Times are shares of the step.
pub struct GroupLateness<'a> {
    pub group: &'a PeerGroup<'a>,
    pub table: StepTable,
    places: OnceLock<UsualPlaces>,
    symptoms: &'a [Symptom],
    /// For each rank, the mean of its own time over its peers', less 1. NaN if it was not seen.
    pub mean_excess: Vec<f32>,
    /// For each rank, whether it was seen in enough steps to be compared.
    pub is_compared: Vec<bool>,
    pub tops: Tops,
    /// In each column, how much more own time the last sound rank of the whole job has than its peers.
    pub last_excess: Vec<f32>,
    /// The standard deviation of a rank's excess from step to step.
    pub noise: f32,
    /// The independent observations that the columns are worth.
    pub observations: f32,
    /// The ranks that have been late more often than their peers.
    pub late: Vec<LateRank>,
}

/// The extremes in each column, among the ranks that are not slow.
#[derive(Default)]
pub struct Tops {
    pub own: Vec<f32>,
    pub ready: Vec<f32>,
    /// It belongs to a pipeline that no slow rank holds up.
    pub least_ready: Vec<f32>,
    /// The rank that has `own`.
    peer: Vec<u32>,
}

impl Tops {
    fn of(table: &StepTable) -> Tops {
        let (own, ready) = (table.own.clone(), table.ready.clone());
        Tops { least_ready: ready.clone(), peer: vec![u32::MAX; own.len()], own, ready }
    }

    /// Unknown values stay so, and unknown steps change nothing.
    fn take(&mut self, peer: usize, steps: &RankSteps) {
        for ((top, last), &own) in self.own.iter_mut().zip(&mut self.peer).zip(&steps.own) {
            (*top, *last) = if own > *top { (own, peer as u32) } else { (*top, *last) };
        }
        for ((top, least), &ready) in
            self.ready.iter_mut().zip(&mut self.least_ready).zip(&steps.ready)
        {
            *top = if ready > *top { ready } else { *top };
            *least = if ready < *least { ready } else { *least };
        }
    }
}

/// A rank that has been late more often than its peers.
pub struct LateRank {
    /// Its place in the group.
    pub peer: usize,
    pub steps: RankSteps,
    /// In each column, its own time over what is expected of it, less 1. But see [`Lateness::part`].
    pub excess: Vec<f32>,
    /// Its own seconds in a step when it is well, where it has no equals.
    pub usual_own_s: Option<f32>,
    pub lateness: Lateness,
    /// Its episodes at other levels of lateness.
    others: Vec<Lateness>,
}

/// What is measured of one episode.
#[derive(Clone, Debug)]
pub struct Lateness {
    pub episode: Episode,
    /// How much longer than its peers it works, with overlap undone.
    pub slower: Estimate,
    /// Its mean excess, as own time gives it.
    pub excess: f32,
    /// `None` where the rank's places cannot be compared, and own time is taken at its word.
    pub difference: Option<Difference>,
    /// Whether it has places, but too few in the episode that match its peers'.
    pub lacks_places: bool,
    /// Its excess before the episode, if the window shows it clearly less late then.
    pub excess_before: Option<f32>,
    /// The part of the step, if the excess is that of one part alone, as a share of the step.
    pub part: Option<Part>,
}

impl Lateness {
    /// Whether the window shows the rank like its peers before the episode. Some other change can
    /// alter what overlap makes of a delay that was always there.
    pub fn was_well(&self, min_excess: f32) -> bool {
        self.excess_before.is_some_and(|before| before < min_excess.max(self.slower.mean / 2.0))
    }

    /// Whether its delay has truly grown. A slower link also changes what overlap makes of it.
    fn is_later_than(&self, usual: UsualLateness, min_excess: f32) -> bool {
        match (usual.delay, self.difference) {
            (Some(usual), Some(now)) => now.delay - usual >= min_excess,
            (usual, _) => usual.is_none(),
        }
    }

    pub fn is_between_steps(&self) -> bool {
        self.difference.is_some_and(|it| it.between_steps == Some(true))
    }
}

/// The own time that is expected of each rank in a group.
struct Expected<'a> {
    table: &'a StepTable,
    /// The reciprocal of what a difference is measured against, in each column.
    scale: Vec<f32>,
    /// Where work is unequal: by how much all ranks have changed from their own pasts.
    common: Option<Vec<f32>>,
}

impl<'a> Expected<'a> {
    fn new(
        group: &PeerGroup,
        table: &'a StepTable,
        usual_s: impl Fn(usize, &RankSteps) -> f32,
    ) -> Self {
        let has_places = group.peers.iter().all(|peer| peer.track.layout != 0);
        let least = if has_places { LEAST_OWN } else { LEAST_OWN_WITHOUT_PLACES };
        let scale = table.own.iter().map(|own| 1.0 / own.max(least)).collect();
        let common = (group.work != Work::Equal).then(|| {
            let pasts: Vec<_> =
                table.sample.iter().map(|(peer, steps)| (steps, usual_s(*peer, steps))).collect();
            let common = |column: usize| {
                let change =
                    median(pasts.iter().map(|(steps, usual_s)| steps.own[column] / usual_s));
                // Slower transfers hide more compute, which makes no rank slower. When the job's
                // work grows, it grows more for some roles than for others.
                let growth = (change * table.step_s(column)).max(1.0);
                let allowed = 1.0 + UNEVEN_GROWTH * (growth - 1.0);
                if (table.own[column] + change).is_nan() {
                    f32::NAN
                } else {
                    allowed / table.step_s(column)
                }
            };
            (0..table.columns()).map(common).collect()
        });
        Expected { table, scale, common }
    }

    fn excess(
        &self,
        steps: &RankSteps,
        usual_s: impl FnOnce() -> f32,
        excess: &mut Vec<f32>,
    ) -> Option<f32> {
        excess.clear();
        let Some(common) = &self.common else {
            let columns = steps.own.iter().zip(&self.table.own).zip(&self.scale);
            excess.extend(columns.map(|((own, peers), scale)| (own - peers) * scale));
            return None;
        };
        let usual_s = usual_s();
        excess.extend(
            steps.own.iter().zip(common).map(|(own, common)| own / (usual_s * common) - 1.0),
        );
        Some(usual_s)
    }
}

impl<'a> GroupLateness<'a> {
    /// `evidence_needed` names a rank.
    pub fn new(
        snapshot: &Snapshot,
        group: &'a PeerGroup<'a>,
        symptoms: &'a [Symptom],
        evidence_needed: f32,
    ) -> Self {
        let table = StepTable::new(group);
        let mut this = GroupLateness {
            group,
            places: OnceLock::new(),
            symptoms,
            mean_excess: Vec::with_capacity(group.peers.len()),
            is_compared: Vec::with_capacity(group.peers.len()),
            tops: Tops::default(),
            last_excess: Vec::new(),
            noise: 0.0,
            observations: 0.0,
            late: Vec::new(),
            table,
        };
        this.compare_ranks(snapshot, KEPT_SHARE * evidence_needed);
        this
    }

    fn compare_ranks(&mut self, snapshot: &Snapshot, least_evidence: f32) {
        let (group, table) = (self.group, &self.table);
        let mut tops = Tops::of(table);
        let usual_s = |peer: usize, steps: &RankSteps| self.usual_own_s(snapshot, peer, steps);
        let expected = Expected::new(group, table, usual_s);
        let excess_of = |(peer, steps): &(usize, RankSteps)| {
            let mut excess = Vec::new();
            expected.excess(steps, || usual_s(*peer, steps), &mut excess);
            (*peer, excess)
        };
        let background = Background::new(
            &table.sample.iter().map(excess_of).collect::<Vec<_>>(),
            snapshot.min_excess(),
        );

        let lesser = LesserPart::new(group, table, snapshot.min_excess());
        let (mut scratch, mut excess) = (RankSteps::default(), Vec::new());
        let (mut means, mut late) = (Vec::new(), Vec::new());
        let mut sample = table.sample.iter().peekable();
        for (number, peer) in group.peers.iter().enumerate() {
            let sampled = sample.next_if(|(sampled, _)| *sampled == number);
            let steps = sampled.map(|(_, steps)| steps).unwrap_or_else(|| {
                table.fill(peer, &mut scratch);
                &scratch
            });
            let usual_own_s = expected.excess(steps, || usual_s(number, steps), &mut excess);
            let is_compared =
                excess.iter().rev().filter(|x| !x.is_nan()).nth(MIN_STEPS - 1).is_some();
            means.push((stats::mean_of(&excess), is_compared && group.peers.len() > 1));
            let episodes = background.episodes(number, &excess, least_evidence);
            let size = |episode| self.size(number, &excess, episode, background.noise, None);
            let mut found: Vec<Lateness> = episodes.into_iter().map(size).collect();
            let is_told = |it: &Lateness| {
                let is_enough = match lesser.part {
                    Part::Lead => it.is_between_steps(),
                    Part::Rest => KEPT_SHARE * it.episode.evidence >= least_evidence,
                };
                is_enough && it.episode.columns.end == table.columns()
            };
            // Steps that hardly vary show whatever the rest of them would.
            let may_hide = lesser.part == Part::Lead || background.noise > snapshot.min_excess();
            if may_hide
                && !found.iter().any(is_told)
                && let Some((episode, in_part, noise)) =
                    lesser.late(|| self.places(), number, least_evidence)
            {
                let lateness = self.size(number, &in_part, episode, noise, Some(lesser.part));
                if lateness.is_between_steps() == (lesser.part == Part::Lead) {
                    (found, excess) = (vec![lateness], in_part);
                }
            }
            if let Some(&usual) = snapshot.memory.late_by_design.get(&peer.rank.number()) {
                let beyond: Vec<f32> = excess.iter().map(|x| x - usual.excess).collect();
                let episodes = background.episodes(number, &beyond, least_evidence).into_iter();
                let size = |episode| self.size(number, &beyond, episode, background.noise, None);
                let is_later = |it: &Lateness| {
                    it.episode.columns.end == table.columns()
                        && it.is_later_than(usual, snapshot.min_excess())
                };
                let later: Vec<Lateness> = episodes.map(size).filter(is_later).collect();
                if !later.is_empty() {
                    (found, excess) = (later, beyond);
                }
            }
            match found.pop() {
                None => tops.take(number, steps),
                Some(lateness) => late.push(LateRank {
                    peer: number,
                    steps: steps.clone(),
                    excess: excess.clone(),
                    usual_own_s,
                    lateness,
                    others: found,
                }),
            }
        }
        let seen = table.own.iter().filter(|own| !own.is_nan()).count();
        (self.noise, self.observations) = (background.noise, seen as f32 * background.independence);
        (self.mean_excess, self.is_compared) = means.into_iter().unzip();
        self.late = late;
        self.tops = tops;
    }

    /// A rank's own seconds in a step when it is well: as remembered, or as the window began.
    fn usual_own_s(&self, snapshot: &Snapshot, number: usize, steps: &RankSteps) -> f32 {
        let (peer, table) = (&self.group.peers[number], &self.table);
        let remembered = snapshot
            .suspected(peer.member)
            .and_then(|before| before.own_s.get(&peer.rank.number()));
        let own_s = |column: usize| steps.own[column] * table.step_s(column);
        let seen = || (0..table.columns()).filter(|&c| !(table.own[c] + steps.own[c]).is_nan());
        let at_first = || median(seen().take(PAST_COLUMNS).map(own_s));
        // A rank that was slow from the start has no healthy past. An expert shows that by being slow
        // at every place, also outside its own tokens, and any rank by its clock.
        let by_places =
            (self.group.work == Work::Experts).then(|| self.difference(number, 0..usize::MAX));
        let mut symptoms = symptoms::of_host(self.symptoms, peer.member).iter();
        let low_clock = symptoms.find(|it| {
            matches!(it.kind.effect, Effect::LowClock) && it.touches(peer.rank.gpu.as_slice())
        });
        let by_clock = low_clock.map(|it| CLOCK_BOUND_SHARE * (it.usual / it.value - 1.0));
        let slower = by_places.flatten().map(|it| it.least_ratio).into_iter().chain(by_clock);
        let slower = slower.reduce(f32::max).filter(|&slower| slower >= snapshot.min_excess());
        let if_well = slower
            .map(|slower| median(seen().rev().take(PAST_COLUMNS).map(own_s)) / (1.0 + slower));
        remembered.copied().unwrap_or_else(|| at_first().min(if_well.unwrap_or(f32::INFINITY)))
    }

    fn places(&self) -> &UsualPlaces {
        self.places.get_or_init(|| match self.group.work {
            Work::Unequal => UsualPlaces::default(),
            _ => UsualPlaces::new(self.group, &self.table),
        })
    }

    /// How the rank at `peer` differs from its peers in some columns.
    pub fn difference(&self, peer: usize, columns: Range<usize>) -> Option<Difference> {
        let peer = &self.group.peers[peer];
        places::compare(
            &self.places().pairs(peer, &self.table, |column| columns.contains(&column)),
            self.is_stage(),
        )
    }

    /// The same over an episode. A pause in a few steps is lost in the mean of all, so those few say
    /// whether it comes between steps.
    fn difference_in(&self, peer: usize, excess: &[f32], episode: &Episode) -> Option<Difference> {
        let in_all = self.difference(peer, episode.columns.clone());
        // Noise makes some steps a little late too.
        let late = excess[episode.columns.clone()].iter().copied().filter(|&x| x > episode.limit);
        let limit = episode.limit.max(mean(late) / 2.0);
        let is_late = |column| episode.columns.contains(&column) && excess[column] > limit;
        let in_late = || {
            let pairs = self.places().pairs(&self.group.peers[peer], &self.table, is_late);
            places::compare(&pairs, self.is_stage()).filter(|it| it.between_steps == Some(true))
        };
        let share = episode.late as f32 / episode.seen as f32;
        match in_all {
            Some(it) if it.between_steps != Some(true) && 2.0 * share < 1.0 => {
                Some(in_late().map_or(it, |late| it.as_late_start(share * late.first_delay)))
            }
            _ => in_all,
        }
    }

    /// How the last rank of each step differs from its peers, among those that are not slow.
    pub fn difference_of_last(&self) -> Option<Difference> {
        let pair = |&(column, _): &(usize, _)| {
            let last = self.group.peers.get(self.tops.peer[column] as usize)?;
            self.places().pairs(last, &self.table, |other| other == column).pop()
        };
        places::compare_work(
            &self.places().columns.iter().filter_map(pair).collect::<Vec<_>>(),
            self.is_stage(),
        )
    }

    /// How much longer than its peers the rank at `peer` computes over the whole window.
    pub fn steady_slower(&self, peer: usize) -> f32 {
        let excess = self.mean_excess[peer];
        let mut pairs = self.places().pairs(&self.group.peers[peer], &self.table, |_| true);
        if excess < 0.0 {
            pairs.iter_mut().for_each(|pair| pair.reverse());
        }
        let most =
            places::compare(&pairs, self.is_stage()).map_or(f32::INFINITY, |it| it.slower.max(0.0));
        excess.clamp(-most, most)
    }

    fn size(
        &self,
        peer: usize,
        excess: &[f32],
        episode: Episode,
        noise: f32,
        part: Option<Part>,
    ) -> Lateness {
        let during = Estimate::of(excess[episode.columns.clone()].iter().copied());
        let before = Estimate::of(excess[..episode.columns.start].iter().copied());
        let (rise, error) = during.above(before);
        let error =
            error.max(noise * (1.0 / before.count as f32 + 1.0 / during.count as f32).sqrt());
        let has_risen = before.count >= MIN_STEPS && rise >= CHANGE_ERRORS * error;

        let difference = self.difference_in(peer, excess, &episode);
        let slower = match difference {
            Some(it) if it.between_steps == Some(true) => it.delay / (1.0 - it.delay),
            Some(it) if part.is_some() => it.surely_slower,
            Some(it) => it.slower.clamp(0.0, during.mean.max(0.0)),
            None => during.mean,
        };
        Lateness {
            slower: Estimate { mean: slower, error: during.error * slower / during.mean, ..during },
            excess: during.mean,
            part,
            lacks_places: difference.is_none()
                && self.places().are_sent_by(&self.group.peers[peer]),
            difference,
            excess_before: has_risen.then_some(before.mean),
            episode,
        }
    }

    /// Gives each late rank its best episode, and counts those that are not `slow` into the tops.
    pub fn settle(&mut self, is_slow: impl Fn(&Peer, &Lateness) -> bool) {
        let mut late = std::mem::take(&mut self.late);
        let mut tops = std::mem::take(&mut self.tops);
        for rank in &mut late {
            let peer = &self.group.peers[rank.peer];
            let merit = |it: &Lateness| {
                (
                    is_slow(peer, it),
                    it.episode.columns.end,
                    it.episode.evidence as u32,
                    it.episode.seen,
                )
            };
            for other in std::mem::take(&mut rank.others) {
                if merit(&other) > merit(&rank.lateness) {
                    rank.lateness = other;
                }
            }
            if !is_slow(peer, &rank.lateness) {
                tops.take(rank.peer, &rank.steps);
            }
        }
        self.last_excess =
            tops.own.iter().zip(&self.table.own).map(|(top, usual)| top - usual).collect();
        self.late = late;
        self.tops = tops;
    }

    fn is_stage(&self) -> bool {
        !self.group.peers[0].rank.neighbours.is_empty()
    }

    /// Whether its ranks trade with other roles, as stages and experts do.
    pub fn has_exchanges(&self) -> bool {
        median(self.table.ready.iter().zip(&self.table.own).map(|(ready, own)| ready - own))
            > MIN_EXCHANGES
    }

    /// Whether it has peers, and enough steps to compare them over.
    pub fn is_sound(&self) -> bool {
        self.is_compared.contains(&true)
    }

    /// The mean over some columns of a share of the step, weighted by the steps' lengths.
    pub fn mean_share(&self, columns: Range<usize>, share: impl Fn(usize) -> f32) -> f32 {
        let wall_s = &self.table.wall_s;
        let seen =
            || columns.clone().filter(|&column| !(share(column) + self.table.own[column]).is_nan());
        mean(seen().map(|column| share(column) * wall_s[column]))
            / mean(seen().map(|column| wall_s[column]))
    }
}
