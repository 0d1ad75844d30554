//! Decides whether a physical sign costs the job time, where no rank is seen to be late.
//!
//! A slow link slows every member of a ring alike, so timings cannot place it. A counter does, and
//! the host is accused only if the job slowed when that counter went wrong.

use super::links::{from_traffic, slack};
use super::signs::{Kind, Sign};
use crate::memory::Before;
use crate::pace::{Growth, Level, Pace};
use crate::scene::{Scene, Slow};
use crate::stats::{mean, median};
use crate::window::devices::gpu;
use crate::window::series::{BUCKET_S, bucket_at};
use crate::wording::percent;
use std::ops::Range;

/// How far back before a sign the job's pace is taken, in seconds and in points.
const BEFORE: (f64, f64) = (120.0, 12.0);
/// The most other signs that each is weighed against.
const MAX_ALIKE: usize = 64;

/// What each sign costs the job, beyond the ranks that are known to be `late`.
///
/// If ranks were `compared` and none is late, a host's peers may still be as slow as it is.
pub fn examine(
    scene: &Scene,
    signs: &[Sign],
    pace: &Pace,
    late: &[Slow],
    (compared, has_steps): (bool, bool),
) -> Vec<Slow> {
    let signs = || {
        signs.iter().filter(|sign| !sign.kind.slows_work() || (late.is_empty() && !sign.is_mild))
    };
    // With no steps or no other host to see, a steady pace does not acquit a slow clock.
    let acquits = has_steps && scene.live.len() > 1;
    let congested = signs().filter(|sign| sign.kind == Kind::Congestion).count();
    let mut by_onset: Vec<(usize, &Sign)> = signs().map(|sign| (sign.onset(), sign)).collect();
    by_onset.sort_by_key(|(onset, _)| *onset);
    let began = |buckets: Range<usize>| {
        let place = |bucket: usize| by_onset.partition_point(|(onset, _)| *onset < bucket);
        by_onset[place(buckets.start)..place(buckets.end)].iter().rev().take(MAX_ALIKE)
    };
    let cost = |sign: &Sign| {
        // The pace before some other host's fault is not the one to compare with.
        let other = began(1..sign.onset().saturating_sub(1).max(1))
            .find(|(_, other)| other.kind != sign.kind && other.member != sign.member);
        let from_s = other.map_or(f64::NEG_INFINITY, |(onset, _)| scene.start_s(onset + 1));
        // Nor does the waiting that a busy switch causes show this link to be slow.
        let crowded = congested > 1 && sign.kind != Kind::Congestion;
        let own = cost(scene, sign, pace, late, from_s);
        let would_clear = |slow: &Slow| {
            let floor = scene.least_slowdown(sign.member);
            scene.suspected(sign.member).is_some() && slow.slowdown.is_some_and(|cost| cost < floor)
        };
        match own.filter(|slow| slow.before.step.is_some() || !crowded) {
            Some(slow) if acquits || (slow.certain && !would_clear(&slow)) => Some(slow),
            harmless => by_clock_alone(scene, sign).filter(|_| !compared).or(harmless),
        }
    };
    let costs: Vec<Option<Slow>> =
        signs().map(|sign| Some(sign).filter(|sign| !sign.is_mild).and_then(cost)).collect();
    let mut costly: Vec<_> = signs()
        .zip(&costs)
        .filter_map(|(sign, cost)| Some((sign, cost.as_ref().filter(|slow| slow.certain)?)))
        .collect();
    let size = |slow: &Slow| slow.slowdown.unwrap_or(f32::INFINITY);
    costly.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
    costly.truncate(MAX_ALIKE);
    let among_alike = |(sign, own): (&Sign, &Option<Slow>)| {
        let is_alike = |other: &Sign| {
            other.kind == sign.kind && (0.3..3.0).contains(&(sign.value / other.value))
        };
        let Some(&(_, worst)) = costly.iter().find(|(other, _)| is_alike(other)) else {
            return own.clone();
        };
        let together = began(sign.onset().saturating_sub(2)..sign.onset() + 3).map(|began| began.1);
        let others = costly.iter().map(|costly| costly.0).chain(together);
        let others: Vec<&Sign> =
            others.filter(|other| is_alike(other) && other.member != sign.member).collect();
        let part = match own {
            // A cost that comes from a host's own traffic is its own already.
            Some(own) if own.before.step.is_none() => own.slowdown,
            _ => worst.slowdown.map(|cost| part_of(scene, pace, cost, sign, &others)),
        };
        let floor = scene.least_slowdown(sign.member);
        Some(match own.clone().filter(|own| own.certain && part.is_none_or(|part| part >= floor)) {
            Some(own) => Slow { slowdown: part, ..own },
            // It is not named, but it counts, so that a shared incident cannot pass for a few hosts.
            None => Slow { member: sign.member, gpus: Vec::new(), certain: false, ..worst.clone() },
        })
    };
    signs().zip(&costs).filter_map(among_alike).collect()
}

/// What a link would cost by itself, where the job has lost `cost` to the worst of it and `others`.
fn part_of(scene: &Scene, pace: &Pace, cost: f32, sign: &Sign, others: &[&Sign]) -> f32 {
    if sign.kind.slows_work() || others.is_empty() {
        return cost;
    }
    let slack = |sign: &Sign| slack(scene, pace, sign, cost / (1.0 + cost)) * (1.0 + cost);
    let known_slack = |sign: &Sign| if pace.slack.is_empty() { 0.0 } else { slack(sign) };
    let stretch = |other: &&Sign| (cost + known_slack(other)) * sign.severity() / other.severity();
    (others.iter().chain([&sign]).map(stretch).fold(f32::INFINITY, f32::min) - slack(sign))
        .min(cost)
}

fn slow(scene: &Scene, sign: &Sign) -> Slow {
    Slow {
        member: sign.member,
        gpus: sign.gpu.into_iter().collect(),
        certain: true,
        onset_s: scene.start_s(sign.onset()).max(scene.job.first_data_s),
        cause: sign.kind.cause(),
        in_work: sign.kind.slows_work(),
        ..Slow::default()
    }
}

/// The job's pace before the sign is taken from `from_s` on at the earliest.
fn cost(scene: &Scene, sign: &Sign, pace: &Pace, late: &[Slow], from_s: f64) -> Option<Slow> {
    let slow = slow(scene, sign);
    let (onset_s, remembered) = (slow.onset_s, scene.step_before(sign.member, pace.in_seconds));
    let after_s = onset_s + 0.5 * pace.span_s.max(BUCKET_S);
    let measured = |step: f32| {
        let slowdown = pace.mean_step(|end_s| end_s > after_s).mean / step - 1.0;
        let still_slow =
            pace.recent().is_none_or(|recent| recent.step / step - 1.0 > 0.3 * slowdown);
        let evidence =
            vec![format!("The job has been {} slower since that began.", percent(slowdown))];
        let before = Before { step: Some(step), ..Before::default() };
        (still_slow && slowdown > 0.0).then(|| Slow {
            slowdown: Some(slowdown),
            evidence,
            before,
            ..slow.clone()
        })
    };
    let harmless = |step: f32| Slow {
        certain: false,
        slowdown: Some(0.0),
        before: Before { step: Some(step), ..Before::default() },
        ..slow.clone()
    };
    if let Some(step) = remembered.filter(|_| scene.suspected(sign.member).is_some()) {
        return measured(step).or(Some(harmless(step)));
    }

    let absent = |time_s: f64| {
        let at = usize::try_from(bucket_at(time_s) - scene.buckets.start).ok();
        at.and_then(|at| sign.history.get(at)).is_some_and(|&value| value == 0.0)
    };
    let lately =
        |end_s: f64| (0.0..BEFORE.0.max(BEFORE.1 * pace.span_s)).contains(&(onset_s - end_s));
    let well = |end_s: f64| {
        // The pace before a sign that has grown for a whole window is that of the window's start.
        let at_first = remembered.is_some()
            && sign.onset() < 3
            && is_growing(sign)
            && end_s < onset_s + BEFORE.0;
        at_first
            || (lately(end_s)
                && end_s - pace.span_s >= from_s - 1.0
                && absent(end_s)
                && absent(end_s - pace.span_s + 1.0))
    };
    let step = pace.mean_step(well);
    let since = late.iter().filter(|slow| slow.onset_s > onset_s - BEFORE.0);
    let least = scene.config.min_job_slowdown as f32
        + 1.5 * since.filter_map(|slow| slow.slowdown).fold(0.0, f32::max);
    // A job that slowed shortly before the sign came did not slow because of it.
    let just_before =
        pace.level(|end_s| well(end_s) && end_s > onset_s - 4.0 * pace.span_s.max(BUCKET_S));
    let slower = |level: Level| {
        just_before
            .filter(|last| last.slowdown(level, 0.02).is_some() || last.step > 1.05 * level.step)
            .unwrap_or(level)
    };
    let from_start = sign.history.iter().filter(|x| !x.is_nan()).take(3).all(|&x| x > 0.0);
    // Among many looks at noisy steps, or at a fault that comes and goes, one shows a cost by chance.
    let after = pace.mean_step(|end_s| end_s > after_s);
    let ((rise, error), few) = (after.above(step), after.count.min(step.count) as f32);
    let by_chance = (rise - (2.5 + 3.0 / few) * error) * sign.duty() < 0.4 * least * step.mean;
    match pace.level(well).map(slower) {
        Some(before) if !by_chance && slowed_with(scene, sign, pace, (before, least), after_s) => {
            measured(step.mean.max(before.step * 0.98))
        }
        Some(_) => Some(harmless(remembered.unwrap_or(step.mean))),
        None if remembered.is_some() => remembered.map(harmless),
        None if !from_start
            && matches!(sign.kind, Kind::PortErrors | Kind::NvlinkErrors | Kind::Congestion) =>
        {
            None
        }
        None => {
            let (slowdown, why) = from_traffic(scene, sign, pace)?;
            Some(Slow { slowdown, evidence: vec![why], ..slow })
        }
    }
}

fn is_growing(sign: &Sign) -> bool {
    sign.value >= 1.5 * mean(sign.history[sign.onset()..].iter().copied().take(6))
}

/// Whether the job slowed by `least` from `before` as the sign came, in the part of the step that it touches.
fn slowed_with(
    scene: &Scene,
    sign: &Sign,
    pace: &Pace,
    (before, least): (Level, f32),
    after_s: f64,
) -> bool {
    let soon_s = (6.0 * BUCKET_S).max(pace.block as f64 * pace.span_s);
    let whole = pace.level(|end_s| end_s > after_s);
    let recent = pace.recent().filter(|_| scene.job.last_data_s - after_s > soon_s);
    let early = pace.mean_step(|end_s| end_s > after_s && end_s < after_s + soon_s).mean;
    let growing = is_growing(sign);
    [whole, recent].into_iter().flatten().any(|after| {
        // A slowdown that came long after a steady sign has some other cause.
        let coincides = |slowdown: f32| early / before.step - 1.0 >= 0.4 * slowdown || growing;
        let in_its_part = match after.growth(before) {
            Growth::Unknown => true,
            growth => sign.kind.slows_work() || growth == Growth::Transfers,
        };
        in_its_part && after.slowdown(before, least).is_some_and(coincides)
    })
}

/// Where the samples show neither who waits nor a healthy past, a clock far under its peers' is
/// taken at its word.
fn by_clock_alone(scene: &Scene, sign: &Sign) -> Option<Slow> {
    let gpu = scene.job.members[sign.member].gpu(sign.gpu?)?;
    let no_clock_to_compare = || {
        median(gpu.series.column(&scene.buckets, gpu::CLOCK)).is_nan() || scene.gpus().count() == 1
    };
    let slowed = match sign.kind {
        Kind::LowClock => true,
        Kind::Thermal | Kind::PowerBrake => sign.value >= 0.5 && no_clock_to_compare(),
        _ => false,
    };
    slowed.then(|| slow(scene, sign))
}
