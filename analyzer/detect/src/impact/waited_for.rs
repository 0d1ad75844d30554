//! Lists the ranks that others wait for. That is a measurement, and accuses nobody.

use crate::measure::ranks::Timings;
use crate::model::Snapshot;
use crate::model::steps::RankSteps;
use crate::result::{self, rounded};
use crate::stats::{mean, median};

/// The result lists this many late ranks, of those that are late by this share of a step or more.
const MAX_LISTED_RANKS: usize = 16;
const MIN_LISTED_SHARE: f32 = 0.005;

/// The ranks that others wait for, worst first: since their lateness began, or over the window.
pub fn list(snapshot: &Snapshot, timings: &Timings) -> Vec<result::LateRank> {
    let mut ranks = Vec::new();
    for group in
        timings.groups.iter().filter(|it| it.group.peers.len() > 1 && it.table.columns() > 0)
    {
        let (own, all) = (median(group.table.own.iter().copied()), 0..group.table.columns());
        let mut late = group.late.iter().peekable();
        for (peer, &excess) in group.mean_excess.iter().enumerate() {
            let episode = late
                .next_if(|rank| rank.peer == peer)
                .filter(|rank| rank.lateness.episode.columns.end == all.end);
            let columns = episode.map_or(all.clone(), |rank| rank.lateness.episode.columns.clone());
            let excess =
                episode.map_or(excess, |rank| mean(rank.excess[columns.clone()].iter().copied()));
            // Its peers work for less of each step once they wait for it.
            let own =
                episode.map_or(own, |_| median(group.table.own[columns.clone()].iter().copied()));
            let in_part = episode.is_some_and(|rank| rank.lateness.part.is_some());
            let excess = if in_part { excess } else { excess * own };
            if excess >= MIN_LISTED_SHARE {
                ranks.push((excess, group, peer, columns));
            }
        }
    }
    ranks.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut steps = RankSteps::default();
    let mut listed: Vec<result::LateRank> = Vec::new();
    for (excess, group, number, columns) in ranks.into_iter().take(MAX_LISTED_RANKS) {
        let (peer, table) = (&group.group.peers[number], &group.table);
        let delay = match group.difference(number, columns.clone()) {
            Some(it) if it.between_steps == Some(true) => it.delay,
            it => excess * it.map_or(1.0, |it| it.true_share()),
        };
        table.fill(peer, &mut steps);
        let seen =
            || columns.clone().filter(|&column| !(steps.own[column] + table.own[column]).is_nan());
        let is_last = |&column: &usize| {
            let slow = group.late.iter().map(|rank| rank.steps.own[column]);
            steps.own[column] >= slow.fold(group.tops.own[column], f32::max)
        };
        let late_s = rounded(delay * mean(seen().map(|column| table.step_s(column))));
        let last_share = rounded(seen().filter(is_last).count() as f32 / seen().count() as f32);
        let (rank, host) = (peer.rank.job_rank(), snapshot.name(peer.member));
        let pid = rank.is_none().then(|| peer.rank.number());
        let is_new = listed.iter().all(|it| (it.rank, it.pid, &*it.host) != (rank, pid, host));
        if let Some((late_s, last_share)) =
            late_s.zip(last_share).filter(|_| is_new && delay >= MIN_LISTED_SHARE)
        {
            let host = host.into();
            listed.push(result::LateRank {
                rank,
                pid,
                host,
                late_s,
                last_share,
                ..Default::default()
            });
        }
    }
    listed.sort_by(|a, b| b.late_s.total_cmp(&a.late_s));
    listed
}
