//! What a rank costs that, by the lengths of calls alone, waits less than its peers.

use super::{Basis, Candidate};
use crate::measure::durations::Durations;
use crate::model::Snapshot;

/// No fault is taken to be more than this share of the time.
const MAX_SHARE: f32 = 0.99;

pub fn price(snapshot: &Snapshot, durations: &Durations) -> Vec<Candidate> {
    let candidates = durations.short.iter().map(|waits| Candidate {
        member: waits.member,
        ranks: waits.rank.into_iter().collect(),
        gpus: waits.gpu.into_iter().collect(),
        onset_s: snapshot.job.last_data_s - f64::from(waits.span_s.unwrap_or(0.0)),
        cost: waits
            .span_s
            .map(|span_s| (waits.deficit_s / span_s).min(MAX_SHARE))
            .map(|share| share / (1.0 - share)),
        delay_s: None,
        before: Default::default(),
        basis: Basis::ShortWaits(waits.clone()),
    });
    candidates.collect()
}
