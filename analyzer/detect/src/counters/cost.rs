//! Decides whether a physical sign costs the job time, where no rank is seen to be late.
//!
//! A slow link slows every member of a ring alike, so timings cannot place it. A counter does, and
//! the host is accused only if the job slowed when that counter went wrong.

use super::signs::{self, Kind, Sign};
use crate::memory::Before;
use crate::pace::{Growth, Level, Pace};
use crate::scene::{Scene, Slow};
use crate::stats::{mean, median};
use crate::window::devices::{gpu, port};
use crate::window::series::{BUCKET_S, bucket_at};
use crate::wording::percent;

/// How far back before a sign the job's pace is taken, in seconds and in points.
const BEFORE: (f64, f64) = (120.0, 12.0);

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
    let cost = |sign: &Sign| match cost(scene, sign, pace, late) {
        Some(slow) if slow.certain || acquits => Some(slow),
        harmless => by_clock_alone(scene, sign).filter(|_| !compared).or(harmless),
    };
    let costs: Vec<Option<Slow>> = signs().map(cost).collect();
    let mut costly: Vec<_> = signs()
        .zip(&costs)
        .filter_map(|(sign, cost)| Some((sign, cost.as_ref().filter(|slow| slow.certain)?)))
        .collect();
    let size = |slow: &Slow| slow.slowdown.unwrap_or(f32::INFINITY);
    costly.sort_by(|a, b| size(b.1).total_cmp(&size(a.1)));
    costly.truncate(64);
    // Links that are as bad slow the ring as much. Given one cost, all or none of them matter, and
    // a shared incident cannot pass for a few of its hosts.
    let with_alike = |(sign, own): (&Sign, &Option<Slow>)| {
        let alike = costly.iter().find(|(other, _)| {
            other.kind == sign.kind && (0.3..3.0).contains(&(sign.value / other.value))
        });
        let Some((_, worst)) = alike else { return own.clone() };
        Some(match own.clone().filter(|own| own.certain) {
            Some(own) => Slow { slowdown: worst.slowdown, ..own },
            None => {
                Slow { member: sign.member, gpus: Vec::new(), certain: false, ..(*worst).clone() }
            }
        })
    };
    signs().zip(&costs).filter_map(with_alike).collect()
}

fn slow(scene: &Scene, sign: &Sign) -> Slow {
    let onset_s = (scene.buckets.start + sign.onset() as i64) as f64 * BUCKET_S;
    Slow {
        member: sign.member,
        gpus: sign.gpu.into_iter().collect(),
        certain: true,
        onset_s: onset_s.max(scene.job.first_data_s),
        cause: sign.kind.cause(),
        in_work: sign.kind.slows_work(),
        ..Slow::default()
    }
}

fn cost(scene: &Scene, sign: &Sign, pace: &Pace, late: &[Slow]) -> Option<Slow> {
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
        at_first || (lately(end_s) && absent(end_s) && absent(end_s - pace.span_s + 1.0))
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
    match pace.level(well).map(slower) {
        Some(before) if slowed_with(scene, sign, pace, (before, least), after_s) => {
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

/// With no healthy past to compare with, the bytes that are sent show how long the link needs.
fn from_traffic(scene: &Scene, sign: &Sign, pace: &Pace) -> Option<(Option<f32>, String)> {
    let host = &scene.job.members[sign.member];
    let recent = || (scene.buckets.end - 6).max(scene.buckets.start)..scene.buckets.end;
    let bytes_per_s = median(recent().map(|bucket| signs::busiest_port(host, bucket)));
    let link = median(
        recent().filter_map(|bucket| Some(signs::worst_port(host, bucket, port::LINK_RATE)?.0)),
    ) / 8.0;
    let has_dead_port =
        host.ports.iter().any(|p| median(p.series.column(&recent(), port::LINK_RATE)) == 0.0);
    let ease = if scene.suspected(sign.member).is_some() { 0.7 } else { 1.0 };
    // The shares of time that those bytes take on this path, and on a sound one.
    let (on_this, on_sound) = match sign.kind {
        Kind::LinkRate => (bytes_per_s * 8.0 / sign.value, bytes_per_s * 8.0 / sign.usual),
        Kind::PcieDowngrade => {
            (bytes_per_s / sign.value.min(link), bytes_per_s / sign.usual.min(link))
        }
        Kind::DeadSibling if has_dead_port => {
            (bytes_per_s / link, bytes_per_s / link * sign.usual / sign.value)
        }
        Kind::PortErrors | Kind::NvlinkErrors | Kind::Congestion => {
            let storm = sign.value >= if sign.kind == Kind::Congestion { 1000.0 } else { 20.0 };
            // Timings count transfers that run behind the GPUs' work, and those cost nothing.
            let computing =
                host.gpus.iter().map(|gpu| mean(gpu.series.column(&recent(), gpu::COMPUTING)));
            let computing = median(computing);
            let waits =
                pace.in_seconds && pace.exposed >= 0.1 && (computing.is_nan() || computing <= 0.85);
            let achieved = bytes_per_s / link / pace.exposed;
            let why = format!(
                "While it transfers, the job gets only {} of the link's rate.",
                percent(achieved)
            );
            // A stage's transfers may hide behind the work of other stages.
            let most =
                if host.ranks.iter().any(|rank| !rank.neighbours.is_empty()) { 0.5 } else { 0.7 };
            // A job that hardly uses the link is not held up by it.
            return (storm && waits && (0.05..=most / ease).contains(&achieved))
                .then_some((None, why));
        }
        _ => return None,
    };
    // Transfers that take longer than the ranks wait are hidden behind their work.
    let extra = (on_this - on_sound).min(pace.exposed);
    let why = format!(
        "The job's traffic fills that path {} of the time; a sound one, {}.",
        percent(on_this),
        percent(on_sound)
    );
    (pace.exposed >= 0.8 * ease * on_this && on_this <= 1.1 && extra < 0.95)
        .then_some((Some(extra / (1.0 - extra)), why))
}
