//! How much slower a rank is during an episode, and whether it was better before.

use super::GroupLateness;
use crate::measure::episodes::{Episode, MIN_STEPS};
use crate::measure::places::{self, Difference, Part};
use crate::memory::UsualLateness;
use crate::stats::{Estimate, mean};

/// A change from a rank's own past counts at this many standard errors: it is the best of many splits.
const CHANGE_ERRORS: f32 = 4.5;
/// A delay that the job itself causes may drift by this share of its size. A margin.
const DELAY_DRIFT: f32 = 0.2;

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
    pub(super) fn is_later_than(&self, usual: UsualLateness, min_excess: f32) -> bool {
        match (usual.delay, self.difference) {
            (Some(usual), Some(now)) => now.delay - usual >= min_excess.max(DELAY_DRIFT * usual),
            (usual, _) => usual.is_none(),
        }
    }

    pub fn is_between_steps(&self) -> bool {
        self.difference.is_some_and(|it| it.between_steps == Some(true))
    }
}

impl GroupLateness<'_> {
    pub(super) fn size(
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
        // A few quiet steps are no proof of a quiet past, if the rank is late only now and then.
        let squares = |it: Estimate| (it.error * it.count as f32).powi(2);
        let scatter =
            ((squares(before) + squares(during)) / (before.count + during.count) as f32).sqrt();
        let counts = (1.0 / before.count as f32 + 1.0 / during.count as f32).sqrt();
        let error = error.max(noise.max(scatter) * counts);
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
                && !self.is_exact
                && self.places().are_sent_by(&self.group.peers[peer]),
            difference,
            excess_before: has_risen.then_some(before.mean),
            episode,
        }
    }

    /// How a rank differs from its peers in an episode. A pause in a few steps is lost in the mean of all, so those few say
    /// whether it comes between steps.
    fn difference_in(&self, peer: usize, excess: &[f32], episode: &Episode) -> Option<Difference> {
        let in_all = self.difference(peer, episode.columns.clone());
        // Noise makes some steps a little late too.
        let late = excess[episode.columns.clone()].iter().copied().filter(|&x| x > episode.limit);
        let limit = episode.limit.max(mean(late) / 2.0);
        let is_late = |column| episode.columns.contains(&column) && excess[column] > limit;
        let in_late = || {
            let pairs = self.places().pairs(&self.group.peers[peer], is_late);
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
}
