//! How fast a whole job goes, against its own past. Timings and counters both fill it.

use crate::memory::{Baseline, Level};
use crate::stats::{self, Estimate, MAD_TO_SD, mean, median};

/// The shortest time over which a pace is taken: two of the analyzer's looks.
const BLOCK_S: f64 = 20.0;
/// The standard error of a median over that of a mean, in normal noise: √(π/2).
const MEDIAN_ERROR: f32 = 1.25;
/// A job has slowed if its step grew by this many standard errors. Normal noise does that in one
/// look of 30,000, and no host is named on it alone.
const SLOWED_ERRORS: f32 = 4.0;
/// A baseline is replaced by one that is faster even with this many standard errors added to both.
/// A margin, so that a lucky stretch does not become the baseline.
const BASELINE_ERRORS: f32 = 3.0;
/// A pace that stays within this is steady. Meta saw Llama 3's throughput swing 1-2% in a day.
const STEADY: f32 = 0.02;
/// The ranks' work has grown if it grew by this share of what the step did, and imbalance if the
/// slowest rank's work takes up this share of the extra time. Margins around "most of it".
pub const GROWTH_IN_WORK: f32 = 0.6;
const GROWTH_IN_IMBALANCE: f32 = 0.5;
/// "Shortly before" a fault is two minutes or a dozen points, whichever is longer: long enough to
/// average, and too short for much else to have happened.
const BEFORE_S: f64 = 120.0;
const BEFORE_POINTS: f64 = 12.0;

/// The job had slowed before a fault if later points differ from as many earlier ones by this many
/// of their standard errors: 2.5 of the difference's. It is few, because to miss an earlier
/// slowdown is to charge it to the fault.
const CHANGED_ERRORS: f32 = 2.5 * std::f32::consts::SQRT_2;

/// The fewest runs of points from which the error of their mean is taken.
const RUNS: usize = 5;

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
    /// Paces are comparable only if this is equal. Zero is a pace that has no baseline.
    pub kind: u64,
    pub points: Vec<Point>,
    /// The fewest points that say anything.
    pub block: usize,
    /// The share of the step in which even the busiest rank waits: transfers that no work hides,
    /// and without timings a pipeline's bubble too.
    pub exposed: Option<f32>,
    /// Without timings, the same for a typical GPU. Stages differ in activity, so that the busiest
    /// seems to wait less than it does.
    pub waiting: Option<f32>,
    /// By member. Empty without timings.
    pub roles: Vec<Role>,
    /// Whether the points come from timings.
    pub in_seconds: bool,
    /// Whether a point is the time for a fixed amount of compute, rather than for a step.
    pub is_per_work: bool,
    /// About how much time each point covers.
    pub span_s: f64,
    /// The share of the time in stalls that make no transfers. The points leave all stalls out.
    pub stalls: f32,
}

/// What is usual for the ranks that do the same work as a host's, in shares of the step.
#[derive(Clone, Copy, Default)]
pub struct Role {
    pub own: f32,
    /// By how much they are ready before the job's last role.
    pub slack: f32,
}

/// The part of a step that grew.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Growth {
    Work,
    Imbalance,
    Transfers,
    Unknown,
}

impl Level {
    fn of(points: &[Point]) -> Option<Level> {
        let steps: Vec<f32> = points.iter().map(|point| point.step).collect();
        let step = median(steps.iter().copied());
        let scatter = MAD_TO_SD * median(steps.iter().map(|x| (x - step).abs()));
        let error = MEDIAN_ERROR * stats::noise(&steps).max(scatter) / (steps.len() as f32).sqrt();
        let part = |part: fn(&Point) -> f32| stats::known(median(points.iter().map(part)));
        (step > 0.0 && error.is_finite()).then(|| Level {
            step,
            error,
            own: part(|p| p.own),
            // Where about half of the steps have a pause, two medians may come from different halves.
            top: part(|p| p.step - p.top).map(|transfers| step - transfers),
        })
    }

    /// How much slower than `before` this is, if that is beyond noise and at least `floor`.
    pub fn slowdown(self, before: Level, floor: f32) -> Option<f32> {
        let rise = self.step - before.step;
        let least = (floor * before.step).max(SLOWED_ERRORS * self.error.hypot(before.error));
        (rise >= least).then(|| rise / before.step)
    }

    pub fn growth(self, before: Level) -> Growth {
        let rise = self.step - before.step;
        let Some((own, own_before)) = self.own.zip(before.own) else { return Growth::Unknown };
        let top_rise = self.top.zip(before.top).map(|(top, top_before)| top - top_before);
        if own / own_before - 1.0 >= GROWTH_IN_WORK * rise / before.step {
            Growth::Work
        } else if top_rise.is_some_and(|top_rise| top_rise >= GROWTH_IN_IMBALANCE * rise) {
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

    /// What a `slowdown` of the ordinary steps does to the mean step. It lengthens no stall.
    pub fn with_stalls(&self, slowdown: f32) -> f32 {
        slowdown * (1.0 - self.stalls) / (1.0 + slowdown * self.stalls)
    }

    pub fn role(&self, member: usize) -> Role {
        self.roles.get(member).copied().unwrap_or_default()
    }

    pub fn recent(&self) -> Option<Level> {
        self.first_block(self.points.iter().rev())
    }

    /// The step over the last block, or since `time_s` if that is later.
    pub fn latest_step(&self, time_s: f64) -> Option<f32> {
        let since = self.points.iter().rev().take_while(|point| point.end_s > time_s);
        self.first_block(since).or_else(|| self.level(|end_s| end_s > time_s)).map(|it| it.step)
    }

    /// The points whose ends `keep` passes.
    fn kept(&self, keep: impl Fn(f64) -> bool) -> Vec<Point> {
        self.points.iter().filter(|point| keep(point.end_s)).copied().collect()
    }

    /// The level of the points whose ends `keep` passes, if there are two or more.
    pub fn level(&self, keep: impl Fn(f64) -> bool) -> Option<Level> {
        Level::of(&self.kept(keep))
    }

    /// How far one point strays by chance, as a share of its step.
    fn noise(&self) -> f32 {
        stats::burst_noise(&self.points.iter().map(|point| point.step.ln()).collect::<Vec<_>>())
    }

    /// The time that some points cover, over the steps that they hold.
    fn time_per_step(&self, points: &[Point]) -> f32 {
        let steps = points.iter().map(|point| point.step);
        // A point from timings is a fixed number of steps, and one from counters a fixed time.
        if self.in_seconds { mean(steps) } else { 1.0 / mean(steps.map(f32::recip)) }
    }

    /// The error comes from the means of a few long runs, since neighbouring points are not
    /// independent: with counters, what one misses of a step the next has. A few runs can agree by
    /// chance, so it is never less than the noise of the whole pace implies.
    fn mean_of(&self, points: &[Point]) -> Option<Estimate> {
        let (count, mean) = (points.len(), self.time_per_step(points));
        let run = (count / RUNS).max(1);
        let runs = Estimate::of(points.chunks_exact(run).map(|run| self.time_per_step(run)));
        let independent = if self.in_seconds { count } else { count * run };
        let error = runs.error.max(mean * self.noise() / (independent as f32).sqrt());
        (count > 1 && mean > 0.0 && error.is_finite()).then_some(Estimate { mean, error, count })
    }

    /// The mean step of the points whose ends `keep` passes, if there are two or more.
    pub fn mean_step(&self, keep: impl Fn(f64) -> bool) -> Option<Estimate> {
        self.mean_of(&self.kept(keep))
    }

    /// The mean step since `time_s`. A point counts if most of it lies after that.
    pub fn step_since(&self, time_s: f64) -> Option<Estimate> {
        self.mean_step(|end_s| end_s - self.span_s / 2.0 > time_s)
    }

    /// The mean step of the first points since `time_s`: a block, or `seconds` if that is more.
    pub fn step_soon_after(&self, time_s: f64, seconds: f64) -> Option<f32> {
        let mut points = self.kept(|end_s| end_s - self.span_s / 2.0 > time_s);
        points.truncate(self.block.max((seconds / self.span_s) as usize));
        stats::known(self.time_per_step(&points))
    }

    /// Whether a point that ends at `end_s` is one of those that give the pace before `time_s`.
    pub fn is_shortly_before(&self, end_s: f64, time_s: f64) -> bool {
        (0.0..BEFORE_S.max(BEFORE_POINTS * self.span_s)).contains(&(time_s - end_s))
    }

    /// The mean step before `time_s`, over the points whose ends `keep` passes. It reaches back
    /// until the job was clearly faster, since it may have slowed for some other reason on the way.
    pub fn step_before(&self, time_s: f64, keep: impl Fn(f64) -> bool) -> Option<Estimate> {
        let points = self.kept(|end_s| end_s <= time_s && keep(end_s));
        let last = |count: usize| self.mean_of(&points[points.len().saturating_sub(count)..]);
        let mut step = last(2)?;
        while step.count < points.len() {
            let Some(longer) = last(2 * step.count) else { break };
            // The longer mean holds the shorter, so it differs by half as much as their times do.
            if 2.0 * (step.mean - longer.mean)
                > (CHANGED_ERRORS * step.error).max(STEADY * step.mean)
            {
                break;
            }
            step = longer;
        }
        Some(step)
    }

    /// A step that [`Self::step_before`] gave at an earlier look, with the error that it would have.
    pub fn remembered(&self, step: f32) -> Estimate {
        let error = step * self.noise().max(0.0) / (BEFORE_POINTS as f32).sqrt();
        Estimate { mean: step, error, count: BEFORE_POINTS as usize }
    }

    /// The baseline after this window has been seen.
    pub fn baseline(&self, known: Option<Baseline>) -> Option<Baseline> {
        let level = match known {
            _ if self.kind == 0 => None,
            Some(known) if known.kind == self.kind => Some(known.level),
            // After a change of pattern, the start of the window belongs to the old one.
            Some(_) => self.recent(),
            None => self.first_block(self.points.iter()),
        };
        let Some(level) = level else { return known };
        let at_most = |level: &Level| level.step + BASELINE_ERRORS * level.error;
        let whole = self.level(|_| true).zip(self.recent()).filter(|(whole, recent)| {
            at_most(whole) < at_most(&level) && recent.slowdown(*whole, STEADY).is_none()
        });
        Some(Baseline { kind: self.kind, level: whole.map_or(level, |(whole, _)| whole) })
    }

    /// How much the job has slowed from its baseline, and in which part of the step.
    pub fn slowed(&self, baseline: Option<Baseline>, floor: f32) -> Option<(f32, Growth)> {
        let before = baseline.filter(|known| known.kind == self.kind)?.level;
        let recent = self.recent()?;
        Some((recent.slowdown(before, floor)?, recent.growth(before)))
    }
}
