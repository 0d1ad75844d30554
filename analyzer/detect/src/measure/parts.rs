//! Finds a rank that is late in one part of its steps, where its whole own time does not show that.
//!
//! Under overlap a GPU that is 1% faster than its peers has far less own time than they do, which
//! can cancel a long wait for its batch. And where steps begin with rollouts of very uneven length,
//! only the training that follows shows a slow GPU.

use super::episodes::{Background, Episode, MIN_STEPS};
use super::places::{Part, UsualPlaces};
use crate::model::peers::PeerGroup;
use crate::model::steps::StepTable;
use crate::stats::{self, median};
use std::cell::OnceCell;

/// The ranks from which the usual length of a part is taken.
const SAMPLE: usize = 15;
/// With less of the step than this after the first gap, there is nothing to compare there.
const MIN_REST: f32 = 0.01;

/// The part of the step that is the lesser share of own time, and so may be lost in the other.
pub struct LesserPart<'a> {
    group: &'a PeerGroup<'a>,
    table: &'a StepTable,
    pub part: Part,
    /// The share of the step by which it must be longer than usual to matter, and what it then is.
    least_excess: f32,
    limit: f32,
    background: OnceCell<Background>,
}

impl<'a> LesserPart<'a> {
    pub fn new(group: &'a PeerGroup<'a>, table: &'a StepTable, min_excess: f32) -> Self {
        let usual = |part: Part| {
            median(
                stats::spread_over(&group.peers, SAMPLE)
                    .filter_map(|peer| part.of_rank(peer).next_back()),
            )
        };
        let (lead, rest) = (usual(Part::Lead), usual(Part::Rest));
        let (part, least_excess, usual) = if lead < rest {
            (Part::Lead, min_excess, lead)
        } else {
            (Part::Rest, min_excess * rest, rest)
        };
        // Where there is no such part, no rank is over the limit.
        let limit = if usual >= MIN_REST || part == Part::Lead {
            usual + least_excess
        } else {
            f32::INFINITY
        };
        LesserPart { group, table, part, least_excess, limit, background: OnceCell::new() }
    }

    /// The episode in which the rank at `peer` is late there now, its excess there in each column,
    /// and the noise in that.
    pub fn late<'p>(
        &self,
        places: impl Fn() -> &'p UsualPlaces,
        peer: usize,
        least_evidence: f32,
    ) -> Option<(Episode, Vec<f32>, f32)> {
        self.part
            .of_rank(&self.group.peers[peer])
            .filter(|&share| share > self.limit)
            .nth(MIN_STEPS - 1)?;
        let excess =
            |peer: usize| places().excess_in(self.part, &self.group.peers[peer], self.table);
        let background = self.background.get_or_init(|| {
            let sample: Vec<_> =
                self.table.sample.iter().map(|(peer, _)| (*peer, excess(*peer))).collect();
            Background::new(&sample, self.least_excess)
        });
        let excess = excess(peer);
        let episodes = background.episodes(peer, &excess, least_evidence).into_iter();
        let current = episodes.filter(|episode| episode.columns.end == excess.len());
        Some((current.max_by(|a, b| a.evidence.total_cmp(&b.evidence))?, excess, background.noise))
    }
}
