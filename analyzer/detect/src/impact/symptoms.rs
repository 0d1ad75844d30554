//! Decides whether a physical symptom costs the job time, where no rank is seen to be late.
//!
//! A slow link slows every member of a ring alike, so timings cannot place it. A counter does, and
//! the host is accused only if the job slowed when that counter went wrong.

use super::links::{from_traffic, slack};
use super::{Basis, Candidate};
use crate::measure::pace::{Growth, Pace};
use crate::measure::symptoms::{Kind, Symptom};
use crate::memory::{Before, Level};
use crate::model::Snapshot;
use crate::stats::{mean, median};
use crate::window::devices::gpu;
use crate::window::series::{BUCKET_S, bucket_at};
use std::ops::Range;

/// How far back before a symptom the job's pace is taken, in seconds and in points.
const BEFORE: (f64, f64) = (120.0, 12.0);
/// The most other symptoms that each is weighed against.
const MAX_ALIKE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct PricedSymptom {
    pub kind: Kind,
    pub pricing: Pricing,
}

impl PricedSymptom {
    pub fn slows_work(&self) -> bool {
        self.kind.slows_work()
    }
}

/// Where a symptom's cost comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pricing {
    /// The job has been this much slower since the symptom began.
    JobSlowed(f32),
    /// The shares of the time that the job's bytes take on this path, and on a sound one.
    Traffic { on_this: f32, on_sound: f32 },
    /// The share of the link's rate that transfers get.
    Storm { achieved: f32 },
    /// Nothing shows the cost of a low clock.
    ClockAlone,
    /// The job is as fast as it was before the symptom.
    NoSlowdown,
    /// The cost is that of another host with the same symptom.
    LikeAnotherHost,
}

impl Candidate {
    fn is_priced(&self) -> bool {
        use Pricing::{LikeAnotherHost, NoSlowdown};
        !matches!(
            self.basis,
            Basis::Symptom(PricedSymptom { pricing: NoSlowdown | LikeAnotherHost, .. })
        )
    }
}

fn basis(symptom: &Symptom, pricing: Pricing) -> Basis {
    Basis::Symptom(PricedSymptom { kind: symptom.kind, pricing })
}

fn slow(snapshot: &Snapshot, symptom: &Symptom) -> Candidate {
    Candidate {
        member: symptom.member,
        ranks: Vec::new(),
        gpus: symptom.gpu.into_iter().collect(),
        onset_s: snapshot.start_s(symptom.onset()).max(snapshot.job.first_data_s),
        cost: None,
        delay_s: None,
        before: Before::default(),
        basis: basis(symptom, Pricing::ClockAlone),
    }
}

/// What each symptom costs the job, beyond the ranks that are known to be `late`.
///
/// If ranks were `compared` and none is late, a host's peers may still be as slow as it is.
pub fn price(
    snapshot: &Snapshot,
    symptoms: &[Symptom],
    pace: &Pace,
    late: &[Candidate],
    (compared, has_steps): (bool, bool),
) -> Vec<Candidate> {
    let symptoms = || {
        symptoms
            .iter()
            .filter(|symptom| !symptom.kind.slows_work() || (late.is_empty() && !symptom.is_mild))
    };
    // With no steps or no other host to see, a steady pace does not acquit a slow clock.
    let acquits = has_steps && snapshot.live.len() > 1;
    let congested = symptoms().filter(|symptom| symptom.kind == Kind::Congestion).count();
    let mut by_onset: Vec<(usize, &Symptom)> =
        symptoms().map(|symptom| (symptom.onset(), symptom)).collect();
    by_onset.sort_by_key(|(onset, _)| *onset);
    let began = |buckets: Range<usize>| {
        let place = |bucket: usize| by_onset.partition_point(|(onset, _)| *onset < bucket);
        by_onset[place(buckets.start)..place(buckets.end)].iter().rev().take(MAX_ALIKE)
    };
    let cost = |symptom: &Symptom| {
        // The pace before some other host's fault is not the one to compare with.
        let other = began(1..symptom.onset().saturating_sub(1).max(1))
            .find(|(_, other)| other.kind != symptom.kind && other.member != symptom.member);
        let from_s = other.map_or(f64::NEG_INFINITY, |(onset, _)| snapshot.start_s(onset + 1));
        // Nor does the waiting that a busy switch causes show this link to be slow.
        let crowded = congested > 1 && symptom.kind != Kind::Congestion;
        let own = cost(snapshot, symptom, pace, late, from_s);
        let would_clear = |slow: &Candidate| {
            let floor = snapshot.least_slowdown(symptom.member);
            snapshot.suspected(symptom.member).is_some()
                && slow.cost.is_some_and(|cost| cost < floor)
        };
        match own.filter(|slow| slow.before.step.is_some() || !crowded) {
            Some(slow) if acquits || (slow.is_priced() && !would_clear(&slow)) => Some(slow),
            harmless => by_clock_alone(snapshot, symptom).filter(|_| !compared).or(harmless),
        }
    };
    let costs: Vec<Option<Candidate>> = symptoms()
        .map(|symptom| Some(symptom).filter(|symptom| !symptom.is_mild).and_then(cost))
        .collect();
    let mut costly: Vec<_> = symptoms()
        .zip(&costs)
        .filter_map(|(symptom, cost)| {
            Some((symptom, cost.as_ref().filter(|slow| slow.is_priced())?))
        })
        .collect();
    let size = |slow: &Candidate| slow.cost.unwrap_or(f32::INFINITY);
    costly.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
    costly.truncate(MAX_ALIKE);
    let among_alike = |(symptom, own): (&Symptom, &Option<Candidate>)| {
        let is_alike = |other: &Symptom| {
            other.kind == symptom.kind && (0.3..3.0).contains(&(symptom.value / other.value))
        };
        let Some(&(_, worst)) = costly.iter().find(|(other, _)| is_alike(other)) else {
            return own.clone();
        };
        let together =
            began(symptom.onset().saturating_sub(2)..symptom.onset() + 3).map(|began| began.1);
        let others = costly.iter().map(|costly| costly.0).chain(together);
        let others: Vec<&Symptom> =
            others.filter(|other| is_alike(other) && other.member != symptom.member).collect();
        let part = match own {
            // A cost that comes from a host's own traffic is its own already.
            Some(own) if own.before.step.is_none() => own.cost,
            _ => worst.cost.map(|cost| part_of(snapshot, pace, cost, symptom, &others)),
        };
        let floor = snapshot.least_slowdown(symptom.member);
        Some(
            match own.clone().filter(|own| own.is_priced() && part.is_none_or(|part| part >= floor))
            {
                Some(own) => Candidate { cost: part, ..own },
                // It is not named, but it counts, so that a shared incident cannot pass for a few hosts.
                None => Candidate {
                    member: symptom.member,
                    gpus: Vec::new(),
                    basis: basis(symptom, Pricing::LikeAnotherHost),
                    ..worst.clone()
                },
            },
        )
    };
    symptoms().zip(&costs).filter_map(among_alike).collect()
}

/// What a link would cost by itself, where the job has lost `cost` to the worst of it and `others`.
fn part_of(
    snapshot: &Snapshot,
    pace: &Pace,
    cost: f32,
    symptom: &Symptom,
    others: &[&Symptom],
) -> f32 {
    if symptom.kind.slows_work() || others.is_empty() {
        return cost;
    }
    let slack =
        |symptom: &Symptom| slack(snapshot, pace, symptom, cost / (1.0 + cost)) * (1.0 + cost);
    let known_slack = |symptom: &Symptom| if pace.slack.is_empty() { 0.0 } else { slack(symptom) };
    let stretch =
        |other: &&Symptom| (cost + known_slack(other)) * symptom.severity() / other.severity();
    (others.iter().chain([&symptom]).map(stretch).fold(f32::INFINITY, f32::min) - slack(symptom))
        .min(cost)
}

/// The job's pace before the symptom is taken from `from_s` on at the earliest.
fn cost(
    snapshot: &Snapshot,
    symptom: &Symptom,
    pace: &Pace,
    late: &[Candidate],
    from_s: f64,
) -> Option<Candidate> {
    let slow = slow(snapshot, symptom);
    let (onset_s, remembered) =
        (slow.onset_s, snapshot.step_before(symptom.member, pace.in_seconds));
    let after_s = onset_s + 0.5 * pace.span_s.max(BUCKET_S);
    let measured = |step: f32| {
        let slowdown = pace.mean_step(|end_s| end_s > after_s).mean / step - 1.0;
        let still_slow =
            pace.recent().is_none_or(|recent| recent.step / step - 1.0 > 0.3 * slowdown);
        let before = Before { step: Some(step), ..Before::default() };
        (still_slow && slowdown > 0.0).then(|| Candidate {
            cost: Some(slowdown),
            basis: basis(symptom, Pricing::JobSlowed(slowdown)),
            before,
            ..slow.clone()
        })
    };
    let harmless = |step: f32| Candidate {
        basis: basis(symptom, Pricing::NoSlowdown),
        cost: Some(0.0),
        before: Before { step: Some(step), ..Before::default() },
        ..slow.clone()
    };
    if let Some(step) = remembered.filter(|_| snapshot.suspected(symptom.member).is_some()) {
        return measured(step).or(Some(harmless(step)));
    }

    let absent = |time_s: f64| {
        let at = usize::try_from(bucket_at(time_s) - snapshot.buckets.start).ok();
        at.and_then(|at| symptom.history.get(at)).is_some_and(|&value| value == 0.0)
    };
    let lately =
        |end_s: f64| (0.0..BEFORE.0.max(BEFORE.1 * pace.span_s)).contains(&(onset_s - end_s));
    let well = |end_s: f64| {
        // The pace before a symptom that has grown for a whole window is that of the window's start.
        let at_first = remembered.is_some()
            && symptom.onset() < 3
            && is_growing(symptom)
            && end_s < onset_s + BEFORE.0;
        at_first
            || (lately(end_s)
                && end_s - pace.span_s >= from_s - 1.0
                && absent(end_s)
                && absent(end_s - pace.span_s + 1.0))
    };
    let step = pace.mean_step(well);
    let since = late.iter().filter(|slow| slow.onset_s > onset_s - BEFORE.0);
    let least = snapshot.config.min_job_slowdown as f32
        + 1.5 * since.filter_map(|slow| slow.cost).fold(0.0, f32::max);
    // A job that slowed shortly before the symptom came did not slow because of it.
    let just_before =
        pace.level(|end_s| well(end_s) && end_s > onset_s - 4.0 * pace.span_s.max(BUCKET_S));
    let slower = |level: Level| {
        just_before
            .filter(|last| last.slowdown(level, 0.02).is_some() || last.step > 1.05 * level.step)
            .unwrap_or(level)
    };
    let from_start = symptom.history.iter().filter(|x| !x.is_nan()).take(3).all(|&x| x > 0.0);
    // Among many looks at noisy steps, or at a fault that comes and goes, one shows a cost by chance.
    let after = pace.mean_step(|end_s| end_s > after_s);
    let ((rise, error), few) = (after.above(step), after.count.min(step.count) as f32);
    let by_chance = (rise - (2.5 + 3.0 / few) * error) * symptom.duty() < 0.4 * least * step.mean;
    match pace.level(well).map(slower) {
        Some(before)
            if !by_chance && slowed_with(snapshot, symptom, pace, (before, least), after_s) =>
        {
            measured(step.mean.max(before.step * 0.98))
        }
        Some(_) => Some(harmless(remembered.unwrap_or(step.mean))),
        None if remembered.is_some() => remembered.map(harmless),
        None if !from_start
            && matches!(symptom.kind, Kind::PortErrors | Kind::NvlinkErrors | Kind::Congestion) =>
        {
            None
        }
        None => {
            let (slowdown, why) = from_traffic(snapshot, symptom, pace)?;
            Some(Candidate { cost: slowdown, basis: basis(symptom, why), ..slow })
        }
    }
}

fn is_growing(symptom: &Symptom) -> bool {
    symptom.value >= 1.5 * mean(symptom.history[symptom.onset()..].iter().copied().take(6))
}

/// Whether the job slowed by `least` from `before` as the symptom came, in the part of the step that it touches.
fn slowed_with(
    snapshot: &Snapshot,
    symptom: &Symptom,
    pace: &Pace,
    (before, least): (Level, f32),
    after_s: f64,
) -> bool {
    let soon_s = (6.0 * BUCKET_S).max(pace.block as f64 * pace.span_s);
    let whole = pace.level(|end_s| end_s > after_s);
    let recent = pace.recent().filter(|_| snapshot.job.last_data_s - after_s > soon_s);
    let early = pace.mean_step(|end_s| end_s > after_s && end_s < after_s + soon_s).mean;
    let growing = is_growing(symptom);
    [whole, recent].into_iter().flatten().any(|after| {
        // A slowdown that came long after a steady symptom has some other cause.
        let coincides = |slowdown: f32| early / before.step - 1.0 >= 0.4 * slowdown || growing;
        let in_its_part = match after.growth(before) {
            Growth::Unknown => true,
            growth => symptom.kind.slows_work() || growth == Growth::Transfers,
        };
        in_its_part && after.slowdown(before, least).is_some_and(coincides)
    })
}

/// Where the samples show neither who waits nor a healthy past, a clock far under its peers' is
/// taken at its word.
fn by_clock_alone(snapshot: &Snapshot, symptom: &Symptom) -> Option<Candidate> {
    let gpu = snapshot.job.members[symptom.member].gpu(symptom.gpu?)?;
    let no_clock_to_compare = || {
        median(gpu.series.column(&snapshot.buckets, gpu::CLOCK)).is_nan()
            || snapshot.gpus().count() == 1
    };
    let slowed = match symptom.kind {
        Kind::LowClock => true,
        Kind::Thermal | Kind::PowerBrake => symptom.value >= 0.5 && no_clock_to_compare(),
        _ => false,
    };
    slowed.then(|| slow(snapshot, symptom))
}
