//! What the links that timings show to be slow cost the job.

use super::growth::WorkGrowth;
use super::{Basis, Candidate, links, slowdown_of};
use crate::measure::pace::Pace;
use crate::measure::transfers::SlowLinks;
use crate::memory::Before;
use crate::model::Snapshot;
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

/// With a past, the cost is what the job lost then. Without, the times of the transfers give it.
pub fn price(
    snapshot: &Snapshot,
    links: SlowLinks,
    pace: &Pace,
    growth: &WorkGrowth,
) -> Option<PricedLinks> {
    let onset_s = links.onset_s.unwrap_or(f64::NEG_INFINITY);
    let since = pace.step_since(onset_s)?;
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
            let fault = (links.times.member, onset_s.max(snapshot.start_s(0)));
            let before_s = before_s * growth.factor(pace, fault, since.mean / before_s);
            (1.0 - (before_s + SURE_ERRORS * error_s) / since.mean).min(links::at_most(links.times))
        }
        None => links::lost_in_transfers(snapshot, pace, links.times),
    };
    let cost = pace.with_stalls(slowdown_of(share.max(0.0)));
    Some(PricedLinks { cost, links, step_before_s })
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
