//! How fast a whole job goes, against its own past.

use crate::memory::{Baseline, Level};
use crate::stats::{self, Estimate, median};

/// One stretch of the job. With timings the values are seconds a step; with counters they are in
/// proportion to that. NaN is unknown, and stalls are left out.
#[derive(Clone, Copy)]
pub struct Point {
    pub end_s: f64,
    pub step: f32,
    /// The part of the step in which a typical rank works.
    pub own: f32,
    /// The same for the slowest rank.
    pub top: f32,
}

#[derive(Clone, Default)]
pub struct Pace {
    /// Paces are comparable only if this is equal.
    pub kind: u64,
    pub points: Vec<Point>,
    /// The fewest points that say anything.
    pub block: usize,
    /// The share of the step that is spent in transfers that nothing hides.
    pub exposed: f32,
    /// By member, the share of the step by which its role is ready before the last. Empty if unknown.
    pub slack: Vec<f32>,
    /// Whether the points come from timings.
    pub in_seconds: bool,
    /// About how much time each point covers.
    pub span_s: f64,
}

/// The part of a step that grew.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    Work,
    Imbalance,
    Transfers,
    Unknown,
}

/// The shortest time over which a pace is taken.
const BLOCK_S: f64 = 20.0;

impl Level {
    fn of(points: &[Point]) -> Option<Level> {
        let steps: Vec<f32> = points.iter().map(|point| point.step).collect();
        let step = median(steps.iter().copied());
        let scatter = stats::MAD_TO_SD * median(steps.iter().map(|x| (x - step).abs()));
        let error = 1.25 * stats::noise(&steps).max(scatter) / (steps.len() as f32).sqrt();
        let part = |part: fn(&Point) -> f32| {
            Some(median(points.iter().map(part))).filter(|x| x.is_finite())
        };
        (step > 0.0 && error.is_finite()).then(|| Level {
            step,
            error,
            own: part(|p| p.own),
            top: part(|p| p.top),
        })
    }

    /// How much slower than `before` this is, if that is beyond noise and at least `floor`.
    pub fn slowdown(self, before: Level, floor: f32) -> Option<f32> {
        let rise = self.step - before.step;
        (rise >= floor * before.step && rise >= 4.0 * self.error.hypot(before.error))
            .then(|| rise / before.step)
    }

    pub fn growth(self, before: Level) -> Growth {
        let rise = self.step - before.step;
        let Some((own, own_before)) = self.own.zip(before.own) else { return Growth::Unknown };
        if own / own_before - 1.0 >= 0.6 * rise / before.step {
            Growth::Work
        } else if self
            .top
            .zip(before.top)
            .is_some_and(|(top, top_before)| top - top_before >= 0.5 * rise)
        {
            Growth::Imbalance
        } else {
            Growth::Transfers
        }
    }
}

impl Pace {
    /// The level of the first block of `points`, if there is a whole one.
    fn first_block<'a>(&self, points: impl Iterator<Item = &'a Point>) -> Option<Level> {
        let mut block: Vec<Point> = Vec::new();
        for point in points {
            block.push(*point);
            if block.len() >= self.block && (point.end_s - block[0].end_s).abs() >= BLOCK_S {
                return Level::of(&block);
            }
        }
        None
    }

    pub fn recent(&self) -> Option<Level> {
        self.first_block(self.points.iter().rev())
    }

    /// The level of the points that `keep` passes, if they are at least half a block.
    pub fn level(&self, keep: impl Fn(f64) -> bool) -> Option<Level> {
        let points: Vec<Point> =
            self.points.iter().filter(|point| keep(point.end_s)).copied().collect();
        Level::of(&points).filter(|_| points.len() >= (self.block / 2).max(2))
    }

    pub fn mean_step(&self, keep: impl Fn(f64) -> bool + Copy) -> Estimate {
        Estimate::of(
            self.points.iter().filter(move |point| keep(point.end_s)).map(|point| point.step),
        )
    }

    /// The baseline after this window has been seen.
    pub fn baseline(&self, known: Option<Baseline>) -> Option<Baseline> {
        if self.kind == 0 {
            return known;
        }
        let known_level = known.filter(|known| known.kind == self.kind).map(|known| known.level);
        // After a change of pattern, the start of the window belongs to the old one.
        let Some(level) = known_level.or_else(|| match known {
            Some(_) => self.recent(),
            None => self.first_block(self.points.iter()),
        }) else {
            return known;
        };
        let at_most = |level: &Level| level.step + 3.0 * level.error;
        let whole = self.level(|_| true).zip(self.recent()).filter(|(whole, recent)| {
            at_most(whole) < at_most(&level) && recent.slowdown(*whole, 0.02).is_none()
        });
        Some(Baseline { kind: self.kind, level: whole.map_or(level, |(whole, _)| whole) })
    }

    /// How much the job has slowed from its baseline, and in which part of the step.
    pub fn slowed(&self, baseline: Option<Baseline>, floor: f32) -> Option<(f32, Growth)> {
        let (recent, before) =
            (self.recent()?, baseline.filter(|known| known.kind == self.kind)?.level);
        Some((recent.slowdown(before, floor)?, recent.growth(before)))
    }
}
