//! What each rank's own time is measured against: its peers', or where work is unequal its own past.

use super::GroupLateness;
use crate::measure::symptoms::{self, Effect};
use crate::model::Snapshot;
use crate::model::peers::{PeerGroup, Work};
use crate::model::steps::{RankSteps, StepTable};
use crate::stats::median;

/// The columns that give a rank's own past, where it has no equals.
const PAST_COLUMNS: usize = 15;
/// Own time is compared as a ratio, but to no less than this share of the step. Where places can
/// undo the magnifying that is the optimiser's share, and otherwise a quarter.
const LEAST_OWN: f32 = 0.02;
const LEAST_OWN_WITHOUT_PLACES: f32 = 0.25;
/// Where all ranks' work grows, one role's may grow this many times as much as the median's. A margin.
const UNEVEN_GROWTH: f32 = 1.5;
/// At least this share of a GPU's work follows its clock. The rest may wait for memory. A margin.
const CLOCK_BOUND_SHARE: f32 = 0.6;

/// The own time that is expected of each rank in a group.
pub struct Expected<'a> {
    table: &'a StepTable,
    /// The reciprocal of what a difference is measured against, in each column.
    scale: Vec<f32>,
    /// Where work is unequal: by how much all ranks have changed from their own pasts.
    common: Option<Vec<f32>>,
}

impl<'a> Expected<'a> {
    pub(super) fn new(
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

    pub(super) fn excess(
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

impl GroupLateness<'_> {
    /// A rank's own seconds in a step when it is well: as remembered, or as the window began.
    pub(super) fn usual_own_s(&self, snapshot: &Snapshot, number: usize, steps: &RankSteps) -> f32 {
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
}
