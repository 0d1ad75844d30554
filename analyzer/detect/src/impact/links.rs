//! What a host's bytes and waits say of the time that its link costs.

use super::symptoms::Pricing;
use crate::measure::pace::Pace;
use crate::measure::symptoms::{self, Kind, Symptom};
use crate::measure::waveform::{PIPELINE_WAITS, RING_WAITS};
use crate::model::Snapshot;
use crate::stats::{self, mean, median};
use crate::window::MemberWindow;
use crate::window::devices::{gpu, port};
use crate::window::series::bucket_at;

/// The share of a link's rate that a ring usually gets.
const USUAL_EFFICIENCY: f32 = 0.75;
/// The share of a step that usually goes to exchanges within a host.
const INNER_TRANSFERS: f32 = 0.06;
/// A pipeline leaves its last stage this much slack or more.
const LEAST_SLACK: f32 = 0.08;
/// In buckets.
const MINUTE: i64 = 6;

/// The bytes a second that a host's busiest port sends, and that its slowest link could.
fn load(snapshot: &Snapshot, host: &MemberWindow) -> (f32, f32) {
    let rate = |bucket| Some(symptoms::worst_port(host, bucket, port::LINK_RATE)?.0);
    (
        median(snapshot.last(MINUTE).map(|bucket| symptoms::busiest_port(host, bucket))),
        median(snapshot.last(MINUTE).filter_map(rate)) / 8.0,
    )
}

/// Without timings, the share of a step that may be a pipeline's bubble: the waiting that is
/// explained by neither a sound link nor the share that is `lost` to `member`.
pub fn bubble(snapshot: &Snapshot, pace: &Pace, member: usize, lost: f32) -> f32 {
    let others = stats::spread_over(&snapshot.live, 7).filter(|&&other| other != member);
    let loads = others.map(|&other| load(snapshot, &snapshot.job.members[other]));
    let sending = median(loads.map(|(bytes_per_s, link)| bytes_per_s / link));
    (pace.exposed - sending / USUAL_EFFICIENCY - lost - INNER_TRANSFERS).max(0.0)
}

/// The share of a step by which the transfers behind a symptom may grow at no cost: the later stages
/// of a pipeline send their gradients while the earlier ones still work.
///
/// Only timings tell the stages apart. Without them this is the most that any stage may have: the
/// backward part of the bubble.
pub fn slack(snapshot: &Snapshot, pace: &Pace, symptom: &Symptom, lost: f32) -> f32 {
    // NVLink carries a stage's exchanges with itself, which hold up its every pass.
    if symptom.kind == Kind::NvlinkErrors {
        return 0.0;
    }
    let most = || 2.0 / 3.0 * bubble(snapshot, pace, symptom.member, lost);
    pace.slack.get(symptom.member).copied().unwrap_or_else(most)
}

/// How often the GPUs wait in a step. It takes a minute to see that, and to see that it is unknown.
fn waits(snapshot: &Snapshot) -> Option<f32> {
    let waits = snapshot.memory.rhythm.and_then(|rhythm| rhythm.waits);
    let seen =
        bucket_at(snapshot.job.last_data_s) + 1 - bucket_at(snapshot.job.first_data_s + 1e-3);
    (seen >= MINUTE).then_some(waits.unwrap_or(f32::NAN))
}

/// The slack of a link that has always needed `stretch` more of the step than a sound one. `None`
/// if that may all be slack.
fn slack_from_start(
    snapshot: &Snapshot,
    pace: &Pace,
    symptom: &Symptom,
    stretch: f32,
) -> Option<f32> {
    let if_harmless = slack(snapshot, pace, symptom, 0.0);
    if pace.in_seconds {
        return Some(if_harmless);
    }
    let lost = stretch / USUAL_EFFICIENCY;
    let if_costly = slack(snapshot, pace, symptom, lost);
    let has_stages = if_costly >= LEAST_SLACK / 2.0 && waits(snapshot)? >= PIPELINE_WAITS;
    if has_stages || if_costly >= LEAST_SLACK {
        return (lost > if_harmless).then_some(if_costly);
    }
    waits(snapshot).map(|_| 0.0)
}

/// With no healthy past to compare with, the bytes that are sent show how long the link needs.
pub fn from_traffic(
    snapshot: &Snapshot,
    symptom: &Symptom,
    pace: &Pace,
) -> Option<(Option<f32>, Pricing)> {
    let (host, recent) = (&snapshot.job.members[symptom.member], snapshot.last(MINUTE));
    let (bytes_per_s, link) = load(snapshot, host);
    let has_dead_port =
        host.ports.iter().any(|p| median(p.series.column(&recent, port::LINK_RATE)) == 0.0);
    let ease = if snapshot.suspected(symptom.member).is_some() { 0.7 } else { 1.0 };
    let early = pace.slack.get(symptom.member).copied().unwrap_or(0.0);
    // The shares of time that those bytes take on this path, and on a sound one.
    let (on_this, on_sound) = match symptom.kind {
        Kind::LinkRate => (bytes_per_s * 8.0 / symptom.value, bytes_per_s * 8.0 / symptom.usual),
        Kind::PcieDowngrade => {
            (bytes_per_s / symptom.value.min(link), bytes_per_s / symptom.usual.min(link))
        }
        Kind::DeadSibling if has_dead_port => {
            (bytes_per_s / link, bytes_per_s / link * symptom.usual / symptom.value)
        }
        Kind::PortErrors | Kind::NvlinkErrors | Kind::Congestion => {
            let storm =
                symptom.value >= if symptom.kind == Kind::Congestion { 1000.0 } else { 20.0 };
            // Timings count transfers that run behind the GPUs' work, and those cost nothing.
            let computing =
                host.gpus.iter().map(|gpu| mean(gpu.series.column(&recent, gpu::COMPUTING)));
            let computing = median(computing);
            // Without timings, only a job that is seen to wait once a step is known to have no stages.
            let seen_from_start = snapshot.age_s() < snapshot.config.window_s;
            let is_ring = symptom.kind != Kind::NvlinkErrors
                && (seen_from_start || ease < 1.0)
                && waits(snapshot).is_some_and(|waits| waits < RING_WAITS);
            let waits = (pace.in_seconds || is_ring)
                && pace.exposed >= 0.1
                && (computing.is_nan() || computing <= 0.85);
            // NVLink's errors lengthen the waits of its own stage, and a port's those of the last.
            let is_inner = symptom.kind == Kind::NvlinkErrors;
            let achieved = bytes_per_s / link / (pace.exposed + early * f32::from(is_inner));
            let why = Pricing::Storm { achieved };
            // The transfers of a stage that is ready early may hide behind the work of the others.
            let most = match (early > 0.02, is_inner) {
                _ if !pace.in_seconds => 0.5,
                (false, _) => 0.7,
                (true, true) => 0.5,
                (true, false) => 0.35,
            };
            // A job that hardly uses the link is not held up by it.
            return (storm && waits && (0.05..=most / ease).contains(&achieved))
                .then_some((None, why));
        }
        _ => return None,
    };
    // Transfers that take longer than the ranks wait are hidden behind their work.
    let stretch =
        if symptom.kind.is_low_bad() { on_sound * symptom.severity() } else { on_this - on_sound };
    let slack = slack_from_start(snapshot, pace, symptom, stretch)?;
    let extra = (on_this - on_sound - slack).clamp(0.0, 1.0).min(pace.exposed);
    let why = Pricing::Traffic { on_this, on_sound };
    (pace.exposed + early >= 0.8 * ease * on_this && on_this <= 1.1 && extra < 0.95)
        .then_some((Some(extra / (1.0 - extra)), why))
}
