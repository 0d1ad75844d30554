//! Finds the steps among rows from agents of release 0.1.0, which take the equal buckets of a long
//! backward pass for steps. The forward pass then shows as a stall that all ranks share.

use crate::stats;
use std::ops::Range;

/// A forward pass is a third of the compute, and transfers may take as long again.
const FORWARD_SHARE: f32 = 0.15;
/// Shared pauses that lie further apart than this are taken for evaluations.
const MAX_STEP_S: f32 = 40.0;
/// With this many pauses at uneven distances, they are no forward passes.
const ENOUGH_PAUSES: usize = 4;
/// The share of distances between pauses that must be equal.
const REGULAR_SHARE: f32 = 0.8;

pub enum Steps {
    AsSent,
    /// The forward pass has yet to come round often enough to tell.
    NotYetKnown,
    /// The true steps' sequence numbers, and how many each has.
    Joined(Vec<Range<i64>>, u32),
}

/// `shared_stalls_s` is zero for rows that have no pause in which most ranks worked.
pub fn find_steps(seqs: &[Range<i64>], wall_s: &[f32], shared_stalls_s: &[f32]) -> Steps {
    let pauses = seqs.iter().zip(shared_stalls_s).filter(|(_, stall_s)| **stall_s > 0.0);
    let starts: Vec<i64> = pauses.map(|(seqs, _)| seqs.start).collect();
    let total_s: f32 = wall_s.iter().filter(|wall_s| !wall_s.is_nan()).sum();
    let could_be_forward = shared_stalls_s.iter().sum::<f32>() >= FORWARD_SHARE * total_s
        && total_s / starts.len() as f32 <= MAX_STEP_S;
    if !could_be_forward {
        return Steps::AsSent;
    }
    let between = || starts.windows(2).map(|pair| pair[0]..pair[1]);
    let length =
        |seqs: &Range<i64>| u32::try_from(seqs.end.saturating_sub(seqs.start)).unwrap_or(0);
    let usual = stats::mode(between().map(|seqs| length(&seqs))).unwrap_or(0);
    let steps: Vec<_> = between().filter(|seqs| length(seqs) == usual).collect();
    if steps.len() > 1 && steps.len() as f32 >= REGULAR_SHARE * between().count() as f32 {
        Steps::Joined(steps, usual)
    } else if starts.len() < ENOUGH_PAUSES {
        Steps::NotYetKnown
    } else {
        Steps::AsSent
    }
}
