//! Each rank's last call, from memory that outlives the rank.
//!
//! gloo aborts a process that is sent a message of the wrong size, and `torchrun` then ends the
//! others. So no rank lives to report the calls that did not match.

use super::folder::Folder;
use laggard_telemetry::lines::{Annotated, parse_timings_annotated};
use laggard_telemetry::report::{Hook, Position, Rank};
use laggard_telemetry::sample::Op;
use laggard_telemetry::wire::MAX_PROCESSES;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

/// The hook's `LAST_CALL`: two little-endian numbers, and the other columns of a timings line.
const RECORD_BYTES: usize = 256;

/// By the link that led to each.
#[derive(Default)]
pub struct LastCalls(BTreeMap<PathBuf, File>);

impl LastCalls {
    /// Takes hold of the memory of the ranks that run now.
    pub fn hold(&mut self, folder: &Folder) {
        let links = fs::read_dir(folder.file("last-calls")).into_iter().flatten().flatten();
        for link in links.take(MAX_PROCESSES).map(|entry| entry.path()) {
            let is_ours = |it: fs::Metadata| it.is_file() && it.len() == RECORD_BYTES as u64;
            if fs::metadata(&link).is_ok_and(is_ours)
                && let Ok(memory) = File::open(&link)
            {
                self.0.insert(link, memory);
            }
        }
    }

    /// As lines of the timings socket.
    pub fn lines(&self) -> Vec<String> {
        let line = |memory: &File| {
            let mut record = [0; RECORD_BYTES];
            memory.read_exact_at(&mut record, 0).ok()?;
            let (seq, rest) = record.split_first_chunk()?;
            let (bytes, columns) = rest.split_first_chunk()?;
            let columns = str::from_utf8(columns).ok()?.trim_end_matches('\0');
            let (seq, bytes) = (u64::from_le_bytes(*seq), u64::from_le_bytes(*bytes));
            Some(format!(r#"{{{columns},"seq":{seq},"bytes":{bytes},"start_s":0}}"#))
        };
        self.0.values().filter_map(line).collect()
    }
}

/// The ranks that ended in a call to which they gave different sizes, as their agents would have
/// reported them. Empty if there is no such call.
pub fn of_unequal_size<'a>(lines: impl Iterator<Item = &'a String>) -> Vec<Rank> {
    let mut calls: BTreeMap<_, Vec<Annotated>> = BTreeMap::new();
    for line in lines.filter_map(|line| parse_timings_annotated(line.as_bytes()).ok()) {
        let call = line.record.call;
        if matches!(call.op, Op::AllReduce | Op::Broadcast | Op::Reduce) && call.bytes > Some(0) {
            calls.entry((call.group, call.op, call.seq)).or_default().push(line);
        }
    }
    let differ = |ranks: &Vec<Annotated>| {
        ranks.iter().any(|it| it.record.call.bytes != ranks[0].record.call.bytes)
    };
    let message = |Annotated { record, group_name, .. }: Annotated| {
        let call = record.call;
        let open_call = Some(Position { group: call.group, op: call.op.into(), seq: call.seq });
        let hook = Hook { open_call, open_bytes: call.bytes, has_failed: true, ..Hook::default() };
        let (number, stuck_in_group) = (record.rank?, group_name?);
        Some(Rank { number, stuck_in_group, hook: Some(hook.into()), ..Rank::default() })
    };
    calls.into_values().find(differ).into_iter().flatten().filter_map(message).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(calls: [(&str, u64, u64); 2]) -> usize {
        let line = |(rank, (op, seq, bytes))| {
            format!(
                r#"{{"rank":{rank},"group":"g","op":"{op}","seq":{seq},"bytes":{bytes},"start_s":0}}"#
            )
        };
        of_unequal_size(Vec::from_iter((0..).zip(calls).map(line)).iter()).len()
    }

    #[test]
    fn only_one_call_that_must_have_one_size_can_differ() {
        assert_eq!(ranks([("all_reduce", 5, 8), ("all_reduce", 5, 16)]), 2);
        assert_eq!(ranks([("all_reduce", 5, 8), ("all_reduce", 5, 8)]), 0);
        assert_eq!(ranks([("all_reduce", 5, 8), ("all_reduce", 6, 16)]), 0);
        assert_eq!(ranks([("all_to_all", 5, 8), ("all_to_all", 5, 16)]), 0);
    }
}
