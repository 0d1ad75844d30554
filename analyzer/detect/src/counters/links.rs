//! What a host's bytes and waits say of the time that its link costs.

use super::signs::{self, Kind, Sign};
use crate::pace::Pace;
use crate::scene::Scene;
use crate::stats::{mean, median};
use crate::window::MemberWindow;
use crate::window::devices::{gpu, port};
use crate::wording::percent;
use std::ops::Range;

/// The share of a link's rate that a ring usually gets.
const USUAL_EFFICIENCY: f32 = 0.75;
/// The share of a step that usually goes to exchanges within a host.
const INNER_TRANSFERS: f32 = 0.06;
/// A job that waits for less of its step than this, beyond its transfers, is taken for no pipeline.
const LEAST_BUBBLE: f32 = 0.12;

fn last_minute(scene: &Scene) -> Range<i64> {
    (scene.buckets.end - 6).max(scene.buckets.start)..scene.buckets.end
}

/// The bytes a second that a host's busiest port sends, and that its slowest link could.
fn load(scene: &Scene, host: &MemberWindow) -> (f32, f32) {
    let rate = |bucket| Some(signs::worst_port(host, bucket, port::LINK_RATE)?.0);
    (
        median(last_minute(scene).map(|bucket| signs::busiest_port(host, bucket))),
        median(last_minute(scene).filter_map(rate)) / 8.0,
    )
}

/// The share of a step by which a host's transfers may grow at no cost: the later stages of a
/// pipeline send their gradients while the earlier ones still work.
///
/// Only timings tell the stages apart. Without them this is the most that any stage may have: the
/// backward part of the waiting that is explained by neither the bytes nor the `lost` share.
pub fn slack(scene: &Scene, pace: &Pace, member: usize, lost: f32) -> f32 {
    pace.slack.get(member).copied().unwrap_or_else(|| {
        let (bytes_per_s, link) = load(scene, &scene.job.members[member]);
        let sending = bytes_per_s / link / USUAL_EFFICIENCY;
        let bubble = pace.exposed - sending - lost - INNER_TRANSFERS;
        if bubble >= LEAST_BUBBLE { 2.0 / 3.0 * bubble } else { 0.0 }
    })
}

/// With no healthy past to compare with, the bytes that are sent show how long the link needs.
pub fn from_traffic(scene: &Scene, sign: &Sign, pace: &Pace) -> Option<(Option<f32>, String)> {
    let (host, recent) = (&scene.job.members[sign.member], last_minute(scene));
    let (bytes_per_s, link) = load(scene, host);
    let has_dead_port =
        host.ports.iter().any(|p| median(p.series.column(&recent, port::LINK_RATE)) == 0.0);
    let ease = if scene.suspected(sign.member).is_some() { 0.7 } else { 1.0 };
    let early = pace.slack.get(sign.member).copied().unwrap_or(0.0);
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
                host.gpus.iter().map(|gpu| mean(gpu.series.column(&recent, gpu::COMPUTING)));
            let computing = median(computing);
            let waits =
                pace.in_seconds && pace.exposed >= 0.1 && (computing.is_nan() || computing <= 0.85);
            let achieved = bytes_per_s / link / pace.exposed;
            let why = format!(
                "While it transfers, the job gets only {} of the link's rate.",
                percent(achieved)
            );
            // The transfers of a stage that is ready early may hide behind the work of the others.
            let most = if early > 0.02 { 0.35 } else { 0.7 };
            // A job that hardly uses the link is not held up by it.
            return (storm && waits && (0.05..=most / ease).contains(&achieved))
                .then_some((None, why));
        }
        _ => return None,
    };
    // Transfers that take longer than the ranks wait are hidden behind their work.
    let unseen = (on_this - bytes_per_s / link) / USUAL_EFFICIENCY;
    let extra = (on_this - on_sound - slack(scene, pace, sign.member, unseen))
        .clamp(0.0, 1.0)
        .min(pace.exposed);
    let why = format!(
        "The job's traffic fills that path {} of the time; a sound one, {}.",
        percent(on_this),
        percent(on_sound)
    );
    (pace.exposed + early >= 0.8 * ease * on_this && on_this <= 1.1 && extra < 0.95)
        .then_some((Some(extra / (1.0 - extra)), why))
}
