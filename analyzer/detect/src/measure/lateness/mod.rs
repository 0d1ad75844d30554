//! How late each rank is against its peers, step by step.

mod expected;
mod search;
mod size;
mod tops;

pub use size::Lateness;

use super::episodes::{Background, MIN_STEPS};
use super::pace::GROWTH_IN_WORK;
use super::places::{self, Difference, UsualPlaces};
use super::symptoms::Symptom;
use crate::model::peers::{Peer, PeerGroup, Work};
use crate::model::steps::{RankSteps, StepTable};
use crate::model::{KEPT_SHARE, Snapshot};
use crate::stats::{self, median};
use expected::Expected;
use search::Search;
use std::ops::Range;
use std::sync::OnceLock;
use tops::Tops;

/// Peers that spend this share of a step in exchanges are stages or experts.
const MIN_EXCHANGES: f32 = 0.005;

/// One peer group over the window. Times are shares of the step.
pub struct GroupLateness<'a> {
    pub group: &'a PeerGroup<'a>,
    pub table: StepTable,
    /// Whether no call hides compute, so that own time needs no places to undo that.
    pub is_exact: bool,
    /// Whether its ranks trade with other roles, as stages and experts do.
    pub has_exchanges: bool,
    places: OnceLock<UsualPlaces>,
    difference_of_last: OnceLock<Option<Difference>>,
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

impl<'a> GroupLateness<'a> {
    /// `evidence_needed` names a rank.
    pub fn new(
        snapshot: &Snapshot,
        group: &'a PeerGroup<'a>,
        symptoms: &'a [Symptom],
        evidence_needed: f32,
    ) -> Self {
        let table = StepTable::new(group);
        let exchanges = table.ready.iter().zip(&table.own).map(|(ready, own)| ready - own);
        let mut this = GroupLateness {
            group,
            has_exchanges: exchanges.clone().any(|share| share > MIN_EXCHANGES)
                && median(exchanges) > MIN_EXCHANGES,
            is_exact: group.peers.iter().all(|it| it.rank.hook().is_some_and(|it| !it.overlaps)),
            places: OnceLock::new(),
            difference_of_last: OnceLock::new(),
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
        this.table.trim_sample();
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

        let search = Search::new(snapshot, self, &background, least_evidence);
        let (mut scratch, mut excess) = (RankSteps::default(), Vec::new());
        let (mut means, mut late) = (Vec::new(), Vec::new());
        let mut sample = table.sample.iter().peekable();
        for (number, peer) in group.peers.iter().enumerate() {
            let sampled = sample.next_if(|(sampled, _)| *sampled == number);
            let steps = sampled.map(|(_, steps)| steps).unwrap_or_else(|| {
                group.peers.get(number + 1).inspect(|next| next.track.prefetch());
                table.fill(peer, &mut scratch);
                &scratch
            });
            let usual_own_s = expected.excess(steps, || usual_s(number, steps), &mut excess);
            let is_compared =
                excess.iter().rev().filter(|x| !x.is_nan()).nth(MIN_STEPS - 1).is_some();
            means.push((stats::mean_of(&excess), is_compared && group.peers.len() > 1));
            let mut found = search.episodes(number, &mut excess);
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

    fn places(&self) -> &UsualPlaces {
        self.places.get_or_init(|| match self.group.work {
            Work::Unequal => UsualPlaces::default(),
            _ => UsualPlaces::new(self.group, &self.table),
        })
    }

    /// How the rank at `peer` differs from its peers in some columns, where own time may mislead.
    pub fn difference(&self, peer: usize, columns: Range<usize>) -> Option<Difference> {
        if self.is_exact { None } else { self.by_places(peer, columns) }
    }

    /// The same in any group, for where in the step the rank is late.
    pub fn by_places(&self, peer: usize, columns: Range<usize>) -> Option<Difference> {
        let peer = &self.group.peers[peer];
        places::compare(
            &self.places().pairs(peer, |column| columns.contains(&column)),
            self.is_stage(),
        )
    }

    /// How the last rank of each step differs from its peers, among those that are not slow.
    pub fn difference_of_last(&self) -> Option<Difference> {
        *self.difference_of_last.get_or_init(|| (!self.is_exact).then(|| self.compare_last())?)
    }

    fn compare_last(&self) -> Option<Difference> {
        let pair = |&(column, _): &(usize, _)| {
            let last = self.group.peers.get(self.tops.peer[column] as usize)?;
            self.places().pairs(last, |other| other == column).pop()
        };
        places::compare_work(
            &self.places().columns.iter().filter_map(pair).collect::<Vec<_>>(),
            self.is_stage(),
        )
    }

    /// How much longer than its peers the rank at `peer` computes over the whole window.
    pub fn steady_slower(&self, peer: usize) -> f32 {
        let excess = self.mean_excess[peer];
        if self.is_exact {
            return excess;
        }
        self.group.peers.get(peer + 1).inspect(|next| next.track.prefetch_places());
        let mut pairs = self.places().pairs(&self.group.peers[peer], |_| true);
        if excess < 0.0 {
            pairs.iter_mut().for_each(|pair| pair.reverse());
        }
        let most = places::slower(&pairs, self.is_stage()).map_or(f32::INFINITY, |it| it.max(0.0));
        excess.clamp(-most, most)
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

    /// Whether most of what the step has grown by since before `column` is in the typical rank's work.
    pub fn work_grew_at(&self, column: usize) -> bool {
        let table = &self.table;
        let growth = |seconds: &dyn Fn(usize) -> f32| {
            median((column..table.columns()).map(seconds)) / median((0..column).map(seconds)) - 1.0
        };
        let step = growth(&|column| table.step_s(column));
        step > 0.0
            && growth(&|column| table.own[column] * table.step_s(column)) >= GROWTH_IN_WORK * step
    }

    /// Whether it has peers, and enough steps to compare them over.
    pub fn is_sound(&self) -> bool {
        self.is_compared.contains(&true)
    }

    /// The mean over some columns of a share of the step, weighted by the steps' lengths.
    pub fn mean_share(&self, columns: Range<usize>, share: impl Fn(usize) -> f32) -> f32 {
        let (mut part_s, mut whole_s) = (0.0, 0.0);
        for column in columns {
            let (share, wall_s) = (share(column), self.table.wall_s[column]);
            if !(share + self.table.own[column] + wall_s).is_nan() {
                (part_s, whole_s) =
                    (part_s + f64::from(share * wall_s), whole_s + f64::from(wall_s));
            }
        }
        (part_s / whole_s) as f32
    }
}
