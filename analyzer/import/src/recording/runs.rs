//! Refuses files that hold several runs under one job's name. Their calls would be matched with
//! one another's, and sound hosts would look late.

use super::series::{CallRow, Stream};
use super::{Calls, Host};
use foldhash::{HashMap, HashSet};
use laggard_telemetry::sample::ProcessId;
use std::sync::Arc;

/// Fewer repeated calls than this are stray rows.
const MIN_REPEATS: usize = 8;
const REMEDY: &str = "give one run at a time, or tell them apart with a `job` or `attempt` column";

pub fn check(hosts: &[Host], streams: &[Stream], names: &[Arc<str>]) -> Result<(), String> {
    let mut homes = HashMap::default();
    for (host, name) in hosts.iter().zip(names) {
        for calls in &host.processes {
            let who = match calls.process.id {
                ProcessId::Rank(rank) => format!("rank {rank}"),
                ProcessId::Pid(pid) => format!("PID {pid}"),
            };
            if starts_again(calls, streams) {
                return Err(format!(
                    "`seq` starts again for {who} on {name}, so the files hold several runs; {REMEDY}"
                ));
            }
            if let ProcessId::Rank(_) = calls.process.id
                && let Some((other_name, other)) = homes.insert(&calls.process, (name, calls))
                && share_calls(calls, other, streams)
            {
                return Err(format!(
                    "{who} makes the same calls on {other_name} and on {name}; {REMEDY}. If `rank` \
                     counts within a host, call that column `pid`"
                ));
            }
        }
    }
    Ok(())
}

/// The stream and number of each finished collective, in order of time. Sends and receives may
/// lack their peer, or be counted anew in each file.
fn numbered<'a>(calls: &'a Calls, streams: &'a [Stream]) -> impl Iterator<Item = (u32, u64)> + 'a {
    let is_numbered = |row: &&CallRow| {
        row.duration_s().is_some() && !streams[row.stream as usize].op.is_point_to_point()
    };
    calls.rows.iter().filter(is_numbered).map(|row| (row.stream, row.seq))
}

/// Whether numbers come back after higher ones. Calls that overlap only finish out of order.
fn starts_again(calls: &Calls, streams: &[Stream]) -> bool {
    let mut highest = HashMap::default();
    let mut behind: HashMap<(u32, u64), usize> = HashMap::default();
    for (stream, seq) in numbered(calls, streams) {
        let highest = highest.entry(stream).or_insert(seq);
        if seq < *highest {
            behind.insert((stream, seq), 0);
        }
        *highest = seq.max(*highest);
    }
    if behind.len() < MIN_REPEATS {
        return false;
    }
    for call in numbered(calls, streams) {
        behind.entry(call).and_modify(|times| *times += 1);
    }
    behind.values().filter(|&&times| times > 1).count() >= MIN_REPEATS
}

fn share_calls(a: &Calls, b: &Calls, streams: &[Stream]) -> bool {
    let of_a: HashSet<_> = numbered(a, streams).collect();
    numbered(b, streams).filter(|call| of_a.contains(call)).nth(MIN_REPEATS - 1).is_some()
}
