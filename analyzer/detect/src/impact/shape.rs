//! What the job's own shape costs it, with no host at fault.

use crate::measure::lateness::GroupLateness;
use crate::measure::ranks::{Standing, Timings};
use crate::model::peers::Work;
use crate::stats::{Estimate, mean, median, quantile};

/// In a job's first seconds, warming up looks like a stall.
const WARM_UP_S: f32 = 25.0;
/// This share of the steps, those in which the last rank is least late, are taken as free of delays.
const UNDELAYED_QUANTILE: f32 = 0.1;
/// The slowest of many equal ranks lies about this many standard errors above them.
const CHANCE_ERRORS: f32 = 2.0;
/// Own time overstates a delay, so below this share of the step there is nothing to look into.
const MIN_DELAY: f32 = 0.02;

/// The shares of the mean step that the job's own shape costs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shape {
    pub stalls: f32,
    /// Waits for whichever rank is late in each step.
    pub rotating: f32,
    pub heavy_role: f32,
}

impl Shape {
    pub fn total(self) -> f32 {
        self.stalls + self.rotating + self.heavy_role
    }
}

/// How much more own time than the median the last of the sound ranks has, in the mean step.
fn excess_of_last(group: &GroupLateness) -> f32 {
    group.mean_share(0..group.table.columns(), |column| group.last_excess[column])
}

/// The share of that excess which is true delay, rather than one delay counted at several places.
pub fn true_share_of_last(group: &GroupLateness) -> f32 {
    let Some(difference) = group.difference_of_last() else { return 1.0 };
    // A pause in mid-step slows no place in proportion, but it shows in the step's length.
    let table = &group.table;
    let seen = || (0..table.columns()).filter(|&column| !table.own[column].is_nan());
    let undelayed = quantile(seen().map(|column| group.last_excess[column]), UNDELAYED_QUANTILE);
    let undelayed = Estimate::of(
        seen().filter(|&c| group.last_excess[c] <= undelayed).map(|c| table.step_s(c)),
    );
    let lengthened = 1.0
        - (undelayed.mean + CHANCE_ERRORS * undelayed.error)
            / mean(seen().map(|c| table.step_s(c)));
    difference.true_share().max(lengthened / excess_of_last(group)).min(1.0)
}

pub fn price(timings: &Timings) -> Shape {
    let Some(main) = timings.sound().next() else { return Shape::default() };
    let is_settled = main.table.seen_s() >= WARM_UP_S && !main.table.may_be_parts;
    let stalls = if is_settled { main.table.stalled_share() } else { 0.0 };

    let own = |group: &GroupLateness| {
        group.mean_share(0..group.table.columns(), |column| group.table.own[column])
    };
    let rotating = |(at, group): (usize, &GroupLateness)| {
        let excess = excess_of_last(group) - steady_excess(timings, at);
        if excess < MIN_DELAY { excess } else { excess * true_share_of_last(group) }
    };
    let groups = || timings.groups.iter().enumerate().filter(|(_, group)| group.is_sound());
    let heaviest = |(at, group): (usize, &GroupLateness)| {
        own(group) + if group.group.work == Work::Equal { 0.0 } else { steady_excess(timings, at) }
    };
    // A role with too few whole steps to compare its ranks still shows how much work it has.
    let roles = || timings.groups.iter().map(own);
    let heavy_role = groups().map(heaviest).chain(roles()).fold(0.0, f32::max) - mean(roles());
    let has_roles = timings.sound().any(|group| group.has_exchanges);
    Shape {
        stalls,
        rotating: mean(groups().map(rotating)).max(0.0) * (1.0 - stalls),
        heavy_role: if has_roles { heavy_role.max(0.0) * (1.0 - stalls) } else { 0.0 },
    }
}

/// The share of a step by which one rank is always the last, by its nature or its role.
fn steady_excess(timings: &Timings, at: usize) -> f32 {
    let (group, table) = (&timings.groups[at], &timings.groups[at].table);
    let all = || 0..table.columns();
    if group.group.work != Work::Equal {
        let heavier = |(_, steps): &(usize, crate::model::steps::RankSteps)| {
            group.mean_share(all(), |column| steps.own[column] - table.own[column])
        };
        return table.sample.iter().map(heavier).fold(0.0, f32::max).min(excess_of_last(group));
    }
    let mut excesses = group.mean_excess.clone();
    for (_, rank, standing) in timings.late().filter(|late| late.0 == at) {
        if matches!(standing, Standing::Slow | Standing::Periodic) {
            excesses[rank.peer] = f32::NAN;
        }
    }
    let by_chance = median(excesses.iter().copied()).max(0.0)
        + CHANCE_ERRORS * group.noise / group.observations.sqrt();
    let slowest = excesses.into_iter().fold(0.0, f32::max);
    (slowest - by_chance).max(0.0) * group.mean_share(all(), |column| table.own[column])
}
