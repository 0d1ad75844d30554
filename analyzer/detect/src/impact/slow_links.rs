//! What the links that timings show to be slow cost the job.

use super::{Basis, Candidate};
use crate::measure::pace::Pace;
use crate::measure::ranks::Timings;
use crate::measure::transfers::SlowLinks;
use crate::memory::Before;
use crate::model::Snapshot;
use crate::stats::{mean, median};
use crate::window::series::BUCKET_S;

/// A cost counts for what is left of it after this many standard errors.
const SURE_ERRORS: f32 = 1.0;

#[derive(Clone, Debug)]
pub struct PricedLinks {
    pub links: SlowLinks,
    pub cost: f32,
    /// The job's step before they slowed, where that was seen.
    step_before_s: Option<f32>,
}

/// With a past, the cost is what the job lost then. Without, it is the transfers' extra time, less
/// what compute hides and what a pipeline's later stages have to spare.
pub fn price(
    snapshot: &Snapshot,
    links: SlowLinks,
    timings: &Timings,
    pace: &Pace,
) -> Option<PricedLinks> {
    let onset_s = links.onset_s.unwrap_or(f64::NEG_INFINITY);
    let since = pace.step_since(onset_s)?;
    let (in_collectives, in_pairs) = (links.lost_s[0] / since.mean, links.lost_s[1] / since.mean);
    let before = pace.step_before(onset_s - BUCKET_S, |_| true);
    let remembered = links
        .hosts
        .first()
        .filter(|_| links.is_placed)
        .and_then(|&host| snapshot.step_before(host, true));
    let step_before_s = remembered.or(before.map(|before| before.mean));
    let share = match step_before_s {
        Some(before_s) => {
            let error_s = since.error.hypot(before.map_or(0.0, |before| before.error));
            (1.0 - (before_s + SURE_ERRORS * error_s) / since.mean).min(in_collectives + in_pairs)
        }
        None if snapshot.ranks().any(|(_, _, rank)| !rank.neighbours.is_empty()) => {
            let slack = links.hosts.iter().filter_map(|&host| pace.slack.get(host).copied());
            in_collectives - slack.fold(f32::INFINITY, f32::min)
        }
        None => in_collectives + in_pairs - hidden(&links, timings)?,
    };
    let share = share.min(pace.exposed? + in_pairs);
    (share < 1.0).then(|| PricedLinks {
        cost: (share / (1.0 - share)).max(0.0),
        links,
        step_before_s,
    })
}

/// The share of a step by which the ranks behind the links have less own time than their peers:
/// there the longer transfers run behind compute. `None` where they have no other peers.
fn hidden(links: &SlowLinks, timings: &Timings) -> Option<f32> {
    let mut less = Vec::new();
    for group in timings.sound() {
        let excesses = |behind: bool| {
            let ranks = group.group.peers.iter().zip(&group.mean_excess);
            ranks
                .filter(move |(peer, _)| links.hosts.binary_search(&peer.member).is_ok() == behind)
                .map(|(_, excess)| *excess)
        };
        let sound = excesses(false).fold(f32::NAN, f32::max);
        less.push((sound - median(excesses(true))) * median(group.table.own.iter().copied()));
    }
    Some(mean(less)).filter(|less| !less.is_nan()).map(|less| less.max(0.0))
}

impl PricedLinks {
    /// The host behind the links, if they show it.
    pub fn candidate(&self, snapshot: &Snapshot) -> Option<Candidate> {
        Some(Candidate {
            member: *self.links.hosts.first().filter(|_| self.links.is_placed)?,
            ranks: Vec::new(),
            gpus: Vec::new(),
            onset_s: self.links.onset_s.unwrap_or(snapshot.start_s(0)),
            cost: Some(self.cost),
            delay_s: None,
            before: Before { step: self.step_before_s, ..Before::default() },
            basis: Basis::SlowLinks(self.links.clone()),
        })
    }
}
