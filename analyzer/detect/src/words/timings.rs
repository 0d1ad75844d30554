//! What the times of calls show of one host, as sentences.

use super::{percent, seconds};
use crate::impact::Candidate;
use crate::impact::late_ranks::PricedRank;
use crate::measure::durations::ShortWaits;
use crate::measure::phases::{Phase, PhaseGap};
use crate::measure::transfers::SlowLinks;

/// A fault that hits under this share of the steps is said to come and go.
const STEADY_SHARE: f32 = 0.6;

/// Such as "waits 204 ms for its DataLoader; its peers, 1 ms".
pub fn phase(gap: PhaseGap) -> String {
    let (own, peers) = (seconds(gap.own_s), seconds(gap.peers_s));
    match gap.phase {
        Phase::Loader => format!("waits {own} for its DataLoader; its peers, {peers}"),
        Phase::Collection => format!("collects garbage for {own} a step; its peers, {peers}"),
        Phase::Checkpoint => format!("writes checkpoints for {own} a step; its peers, {peers}"),
    }
}

pub fn late_rank(candidate: &Candidate, rank: &PricedRank) -> Vec<String> {
    let who = format!("{} {}", if rank.is_pid { "Process" } else { "Rank" }, rank.number);
    let (delay, slower) =
        (seconds(candidate.delay_s.unwrap_or(0.0)), percent(rank.lateness.slower.mean));
    let what = if let Some(gap) = rank.phase {
        format!("{who} {}.", phase(gap))
    } else if rank.between_steps {
        format!("{who} starts each step {delay} after its peers, and is no slower within it.")
    } else {
        let than = if rank.against_past { "it did" } else { "its peers" };
        format!("{who} computes {slower} longer than {than}, which is {delay} a step.")
    };
    let mut sentences = vec![
        what,
        format!("Last to arrive in {} of {:.0} steps.", percent(rank.last_share), rank.steps),
    ];
    let late_share = rank.lateness.episode.late as f32 / rank.lateness.episode.seen as f32;
    if late_share < STEADY_SHARE {
        sentences.push(format!("It comes and goes: {} of steps are late.", percent(late_share)));
    }
    sentences
}

pub fn short_waits(waits: &ShortWaits) -> Vec<String> {
    vec![format!(
        "Process {} spends {} less time in calls than its peers, who wait for it ({} matched calls).",
        waits.number,
        percent(waits.less),
        waits.matched
    )]
}

pub fn slow_links(links: &SlowLinks) -> Vec<String> {
    let SlowLinks { links, ratio, .. } = links;
    let place = if *links == 1 {
        "Among its own GPUs".into()
    } else {
        format!("In {links} groups and pairs that have only this host in common")
    };
    vec![format!("{place}, transfers take up to {ratio:.1} times as long as they should.")]
}
