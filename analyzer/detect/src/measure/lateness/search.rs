//! Looks for a rank's episodes of lateness: in its whole own time, in one part of its steps, and
//! beyond what it has by the job's design.

use super::{GroupLateness, Lateness};
use crate::measure::episodes::Background;
use crate::measure::parts::LesserPart;
use crate::measure::places::Part;
use crate::model::{KEPT_SHARE, Snapshot};

pub struct Search<'a> {
    snapshot: &'a Snapshot<'a>,
    group: &'a GroupLateness<'a>,
    background: &'a Background,
    lesser: LesserPart<'a>,
    least_evidence: f32,
}

/// Some episodes, and the excess in each column in which they were found.
type Found = (Vec<Lateness>, Vec<f32>);

impl<'a> Search<'a> {
    pub fn new(
        snapshot: &'a Snapshot<'a>,
        group: &'a GroupLateness<'a>,
        background: &'a Background,
        least_evidence: f32,
    ) -> Self {
        let lesser = LesserPart::new(group.group, &group.table, snapshot.min_excess());
        Search { snapshot, group, background, lesser, least_evidence }
    }

    /// The episodes of the rank at `peer`. If they are of some other `excess`, that replaces it.
    pub fn episodes(&self, peer: usize, excess: &mut Vec<f32>) -> Vec<Lateness> {
        let mut found = self.in_series(peer, excess);
        let better = self.beyond_design(peer, excess).or_else(|| self.in_part(peer, &found));
        if let Some(better) = better {
            (found, *excess) = better;
        }
        found
    }

    fn in_series(&self, peer: usize, excess: &[f32]) -> Vec<Lateness> {
        let episodes = self.background.episodes(peer, excess, self.least_evidence).into_iter();
        episodes.map(|it| self.group.size(peer, excess, it, self.background.noise, None)).collect()
    }

    fn is_current(&self, lateness: &Lateness) -> bool {
        lateness.episode.columns.end == self.group.table.columns()
    }

    /// Lateness in the lesser part of the step, unless what was `found` in the whole tells of it.
    fn in_part(&self, peer: usize, found: &[Lateness]) -> Option<Found> {
        let part = self.lesser.part;
        let tells = |it: &Lateness| match part {
            Part::Lead => it.is_between_steps(),
            Part::Rest => KEPT_SHARE * it.episode.evidence >= self.least_evidence,
        };
        // Steps that hardly vary show whatever the rest of them would.
        let may_hide = part == Part::Lead || self.background.noise > self.snapshot.min_excess();
        if !may_hide
            || self.group.is_exact
            || found.iter().any(|it| self.is_current(it) && tells(it))
        {
            return None;
        }
        let (episode, excess, noise) =
            self.lesser.late(|| self.group.places(), peer, self.least_evidence)?;
        let lateness = self.group.size(peer, &excess, episode, noise, Some(part));
        (lateness.is_between_steps() == (part == Part::Lead)).then(|| (vec![lateness], excess))
    }

    /// Lateness on top of what the rank has always had by the job's own doing.
    fn beyond_design(&self, peer: usize, excess: &[f32]) -> Option<Found> {
        let number = self.group.group.peers[peer].rank.number();
        let usual = *self.snapshot.memory.late_by_design.get(&number)?;
        let beyond: Vec<f32> = excess.iter().map(|x| x - usual.excess).collect();
        let mut found = self.in_series(peer, &beyond);
        found.retain(|it| {
            self.is_current(it) && it.is_later_than(usual, self.snapshot.min_excess())
        });
        (!found.is_empty()).then_some((found, beyond))
    }
}
