//! Finds a rank whose only trace is of another run, as when a later run overwrote the other files.

use super::Rank;
use std::collections::BTreeMap;
use std::path::Path;

/// Ranks that begin one step further apart than this have different clocks, or are of two runs.
const APART_S: f64 = 60.0;
/// Ranks of one run keep pace to within this share of the time. A margin, for the ends of calls.
const SAME_PACE: f64 = 0.01;

pub fn refusal(file: &str, other: &Path, how: &str) -> String {
    format!("{file} and {} are of two runs: {how}; give one run at a time", other.display())
}

/// When each of a rank's marked steps ended its last call.
fn ends_s(rank: &Rank) -> BTreeMap<u64, f64> {
    let end = |step: &super::Step| {
        let ends_s = step.calls.iter().map(|call| call.start_s + call.duration_s);
        Some((step.number?, ends_s.reduce(f64::max)?))
    };
    rank.steps.iter().filter_map(end).collect()
}

pub fn check(ranks: &BTreeMap<u32, Rank>) -> Result<(), String> {
    let Some(first) = ranks.values().next() else { return Ok(()) };
    let firsts_s = ends_s(first);
    for (number, rank) in ranks {
        let own_s = ends_s(rank);
        let mut shared =
            own_s.iter().filter_map(|(step, own_s)| Some((own_s, firsts_s.get(step)?)));
        let Some(from) = shared.next() else { continue };
        let to = shared.next_back().unwrap_or(from);
        let (ahead_s, own_length_s, length_s) = (from.0 - from.1, to.0 - from.0, to.1 - from.1);
        let is_out_of_step = (own_length_s - length_s).abs() > SAME_PACE * length_s;
        if ahead_s.abs() > APART_S && (is_out_of_step || rank.host.0 == first.host.0) {
            let how = format!("rank {number} makes the same step {:.0} s apart", ahead_s.abs());
            return Err(refusal(&rank.first_file.display().to_string(), &first.first_file, &how));
        }
    }
    Ok(())
}
