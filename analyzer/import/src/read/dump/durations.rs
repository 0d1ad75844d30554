//! The durations in a set of dumps, which show a straggler as the rank with the shortest calls.

use super::Dumps;
use super::format::{Entry, Kind};
use crate::recording::{Builder, Job, Stream};
use crate::supplement::Profile;
use crate::waits::{Spent, Waits, median};
use foldhash::HashMap;
use laggard_telemetry::sample::{Op, ProcessId, Timing, group_id};
use std::collections::BTreeSet;

/// Smaller calls, such as a logged loss, come in some steps only. The summariser draws the same line.
const LARGE_BYTES: u64 = 1024;

fn stream(entry: &Entry, dumps: &Dumps) -> Stream {
    let members = dumps.groups.get(&entry.group).map_or(0, |group| group.members.len());
    Stream {
        group: group_id(&entry.group),
        // A batch is not the same call on its two ends.
        op: if entry.kind == Kind::Batch { Op::Send } else { entry.op },
        peer: if let Kind::Exchange(peer) = entry.kind { peer } else { None },
        group_rank: None,
        group_size: (members > 0).then_some(members as u32),
        has_starts: false,
        is_from_hook: false,
    }
}

/// The numbers of each group's collectives of one op, in order. PyTorch counts all of a group's
/// calls together, and the detector takes a gap in an op's numbers for calls that it was not given.
fn numbers(dumps: &Dumps) -> HashMap<(&str, Op), Vec<u64>> {
    let mut numbers: HashMap<_, BTreeSet<u64>> = HashMap::default();
    let entries = dumps.ranks.values().flat_map(|rank| &rank.entries);
    for entry in entries.filter(|entry| entry.kind == Kind::Collective) {
        numbers.entry((&*entry.group, entry.op)).or_default().insert(entry.seq);
    }
    numbers.into_iter().map(|(stream, seqs)| (stream, seqs.into_iter().collect())).collect()
}

/// The length after which `items` repeat, if they do so at least once.
fn period<T: PartialEq>(items: &[T]) -> Option<usize> {
    // For each prefix, the length of the longest shorter one with which it ends.
    let mut borders = vec![0; items.len()];
    for at in 1..items.len() {
        let mut border = borders[at - 1];
        while border > 0 && items[at] != items[border] {
            border = borders[border - 1];
        }
        borders[at] = border + usize::from(items[at] == items[border]);
    }
    Some(items.len() - borders.last()?).filter(|period| 2 * period <= items.len())
}

/// A rank's calls in whole rounds of their pattern, the latest last. A dump marks no steps.
fn rounds<'a>(calls: &'a [&'a Entry]) -> Vec<&'a [&'a Entry]> {
    let is_large = |&at: &usize| calls[at].bytes.is_none_or(|bytes| bytes >= LARGE_BYTES);
    let large: Vec<usize> = (0..calls.len()).filter(is_large).collect();
    let shape = |&at: &usize| (&calls[at].group, calls[at].op, calls[at].elements);
    let shapes: Vec<_> = large.iter().map(shape).collect();
    // The ring may reach back to the job's start, whose calls are different.
    let found = [0, shapes.len() / 2].into_iter().find_map(|it| Some((it, period(&shapes[it..])?)));
    let Some((from, period)) = found else { return Vec::new() };
    let mut ends: Vec<_> = large[from..].iter().rev().step_by(period).map(|at| at + 1).collect();
    ends.reverse();
    ends.windows(2).map(|ends| &calls[ends[0]..ends[1]]).collect()
}

/// Hands the timed calls to the recording. `None` if there are none.
pub fn store(
    dumps: &Dumps,
    hosts: &[String],
    builder: &mut Builder,
) -> Result<Option<Profile>, String> {
    let (mut ranks, numbers) = (Vec::new(), numbers(dumps));
    for (&rank, dump) in &dumps.ranks {
        let (mut calls, mut exchanges) = (Vec::new(), HashMap::default());
        for entry in &dump.entries {
            let Some((seen_s, duration_s)) = entry.timing else { continue };
            let (host, id) = (&hosts[rank as usize], ProcessId::Rank(rank));
            let stream = stream(entry, dumps);
            let seq = match entry.kind {
                Kind::Collective => {
                    numbers[&(&*entry.group, entry.op)].partition_point(|&seq| seq < entry.seq)
                }
                _ => *exchanges.entry(stream).and_modify(|count| *count += 1).or_insert(0),
            };
            let place = builder.stream(host, Job::default(), id, stream)?;
            let timing = Timing::DurationOnly { seen_s, duration_s };
            builder.call(place, seq as u64, entry.bytes, None, timing)?;
            calls.push(entry);
        }
        ranks.extend((!calls.is_empty()).then_some((rank, calls)));
    }
    if ranks.is_empty() {
        return Ok(None);
    }

    let rounds: Vec<_> = ranks.iter().map(|(_, calls)| rounds(calls)).collect();
    let steps = rounds.iter().map(Vec::len).min().unwrap_or(0);
    let (mut waits, mut steps_s) = (Waits::default(), Vec::new());
    for ((rank, calls), rounds) in ranks.iter().zip(&rounds) {
        let whole = [&calls[..]];
        let rounds = if steps == 0 { &whole[..] } else { &rounds[rounds.len() - steps..] };
        let duration_s = |entry: &&Entry| entry.timing.map_or(0.0, |timing| timing.1);
        let spent = |round: &&[&Entry]| Spent {
            waiting_s: round.iter().map(duration_s).sum(),
            ..Spent::default()
        };
        let mut ops: Vec<_> = rounds[0].iter().map(|entry| entry.op).collect();
        ops.sort_unstable();
        ops.dedup();
        let role = group_id(&format!("{ops:?}"));
        waits.add_rank(*rank, &hosts[*rank as usize], role, rounds.iter().map(spent).collect());
        for entry in rounds.iter().copied().flatten() {
            waits.add_call(&stream(entry, dumps), entry.seq, duration_s(entry));
        }
        steps_s.extend(rounds.windows(2).map(|two| two[1][0].created_s - two[0][0].created_s));
    }
    let step_s = median(steps_s.into_iter()).filter(|&step_s| step_s > 0.0);
    let names = dumps.groups.iter().map(|(name, it)| (group_id(name), it.label.clone())).collect();
    Ok(Some(Profile {
        lateness: waits.lateness(step_s.unwrap_or(0.0), &names),
        step_s,
        lacks_hosts: ranks.iter().any(|(rank, _)| hosts[*rank as usize] == format!("rank-{rank}")),
        lacks_ranks: ranks.len() < dumps.world_size as usize,
        ..Profile::default()
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_is_the_whole_step_and_not_one_layer() {
        assert_eq!(period(b"gggrrrngggrrrngggr"), Some(7));
        assert_eq!(period(b"gggrrrnggg"), None);
        assert_eq!(period(b""), None);
    }
}
