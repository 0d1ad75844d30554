//! Decides whether a sign of slow transfers costs the job time.
//!
//! A slow link slows every member of a ring alike, so timings cannot place it. A counter does, and
//! the host is accused only if the job slowed when that counter went wrong.

use super::signs::{self, Kind, Sign};
use crate::memory::Before;
use crate::pace::{Growth, Pace};
use crate::scene::{Scene, Slow};
use crate::stats::{mean, median};
use crate::window::devices::port;
use crate::window::series::{BUCKET_S, bucket_at};
use crate::wording::percent;

/// The host, if the sign explains a slower job. `timed` says that the pace comes from timings.
pub fn cost(scene: &Scene, sign: &Sign, pace: &Pace, timed: bool) -> Option<Slow> {
    let onset_s = (scene.buckets.start + sign.onset() as i64) as f64 * BUCKET_S;
    let remembered = scene.suspected(sign.member).and_then(|before| before.step);
    let (slowdown, step, why) = if sign.history.contains(&0.0) || remembered.is_some() {
        let step = remembered.or_else(|| step_before(scene, sign, pace, onset_s))?;
        let slowdown = pace.mean_step(|end_s| end_s > onset_s + BUCKET_S / 2.0).mean / step - 1.0;
        let still_slow =
            pace.recent().is_none_or(|recent| recent.step / step - 1.0 > 0.3 * slowdown);
        let why = format!("The job has been {} slower since that began.", percent(slowdown));
        (Some(Some(slowdown).filter(|_| still_slow)?), Some(step), why)
    } else {
        let (slowdown, why) = from_traffic(scene, sign, pace, timed)?;
        (slowdown, None, why)
    };
    Some(Slow {
        member: sign.member,
        gpus: sign.gpu.into_iter().collect(),
        certain: true,
        onset_s: onset_s.max(scene.job.first_data_s),
        slowdown,
        cause: sign.kind.cause(),
        evidence: vec![why],
        before: Before { step, ..Before::default() },
        ..Slow::default()
    })
}

/// The job's step while the sign was absent, if its transfers slowed as the sign came.
fn step_before(scene: &Scene, sign: &Sign, pace: &Pace, onset_s: f64) -> Option<f32> {
    let absent = |time_s: f64| {
        let at = usize::try_from(bucket_at(time_s) - scene.buckets.start).ok();
        at.and_then(|at| sign.history.get(at)).is_some_and(|&value| value == 0.0)
    };
    let well = |end_s: f64| end_s < onset_s && absent(end_s) && absent(end_s + BUCKET_S / 2.0);
    let before = pace.level(well)?;
    let after_s = onset_s + BUCKET_S / 2.0;
    let after = pace.recent().filter(|_| scene.job.last_data_s - after_s > 6.0 * BUCKET_S);
    let after = after.or_else(|| pace.level(|end_s| end_s > after_s))?;
    let slowdown = after.slowdown(before, scene.config.min_job_slowdown as f32)?;
    // A slowdown that came long after a steady sign has some other cause.
    let early = pace.mean_step(|end_s| end_s > after_s && end_s < after_s + 6.0 * BUCKET_S).mean;
    let run = &sign.history[sign.onset()..];
    let growing = sign.value >= 1.5 * mean(run.iter().copied().take(6));
    let coincides = early / before.step - 1.0 >= 0.4 * slowdown || growing;
    let in_transfers = matches!(after.growth(before), Growth::Transfers | Growth::Unknown);
    (coincides && in_transfers).then(|| pace.mean_step(well).mean)
}

/// With no healthy past to compare with, the bytes that are sent show how long the link needs.
fn from_traffic(
    scene: &Scene,
    sign: &Sign,
    pace: &Pace,
    timed: bool,
) -> Option<(Option<f32>, String)> {
    let host = &scene.job.members[sign.member];
    let recent = || (scene.buckets.end - 6).max(scene.buckets.start)..scene.buckets.end;
    let bytes_per_s = median(recent().map(|bucket| signs::busiest_port(host, bucket)));
    let link = median(
        recent().filter_map(|bucket| Some(signs::worst_port(host, bucket, port::LINK_RATE)?.0)),
    ) / 8.0;
    let has_dead_port =
        host.ports.iter().any(|p| median(p.series.column(&recent(), port::LINK_RATE)) == 0.0);
    // The shares of time that those bytes take on this path, and on a sound one.
    let (on_this, on_sound) = match sign.kind {
        Kind::LinkRate => (bytes_per_s * 8.0 / sign.value, bytes_per_s * 8.0 / sign.usual),
        Kind::PcieDowngrade => {
            (bytes_per_s / sign.value.min(link), bytes_per_s / sign.usual.min(link))
        }
        Kind::DeadSibling if has_dead_port => {
            (bytes_per_s / link, bytes_per_s / link * sign.usual / sign.value)
        }
        Kind::PortErrors | Kind::Congestion => {
            let storm = sign.value >= if sign.kind == Kind::PortErrors { 20.0 } else { 1000.0 };
            let achieved = bytes_per_s / link / pace.exposed;
            let why = format!(
                "While it transfers, the job gets only {} of the link's rate.",
                percent(achieved)
            );
            return (timed && storm && pace.exposed >= 0.1 && achieved <= 0.55)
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
    (pace.exposed >= 0.8 * on_this && on_this <= 1.1 && extra < 0.95)
        .then_some((Some(extra / (1.0 - extra)), why))
}
