//! What a set of dumps shows, as the parts of a result.

use super::Dumps;
use super::format::Entry;
use super::hang::{Call, Hang, Root, Standstill};
use super::mismatch::{Mismatch, Side};
use crate::error::{Warnings, some_of};
use crate::supplement::{DumpedHang, DumpedJob};
use laggard_detect::result::{MissingRank, StuckCall};

/// As in the detector's own result.
const MAX_CALLS: usize = 8;

fn ranks(ranks: &[u32]) -> String {
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, some_of(ranks))
}

fn at(entry: &Entry) -> String {
    entry.source.as_ref().map_or(String::new(), |source| format!(" at {source}"))
}

fn label(dumps: &Dumps, entry: &Entry) -> String {
    dumps.groups.get(&entry.group).map_or_else(|| entry.group.to_string(), |it| it.label.clone())
}

fn mismatch(dumps: &Dumps, mismatch: &Mismatch) -> String {
    let (usual, odd) = (mismatch.sides[0].entry, mismatch.sides[1].entry);
    let is_one_op = usual.op == odd.op || usual.op.is_point_to_point();
    let what = match (is_one_op, usual.elements == odd.elements) {
        (false, _) => "operation",
        (true, false) => "size",
        (true, true) => "type",
    };
    let made = |Side { entry, ranks: members }: &Side| {
        let tensor = match (entry.elements, &entry.dtype) {
            (Some(count), Some(dtype)) if is_one_op => format!(" of {count} {dtype}"),
            (None, Some(dtype)) if is_one_op => format!(" of {dtype}"),
            _ => String::new(),
        };
        format!("{} called {}{tensor}{}", ranks(members), entry.op.name(), at(entry))
    };
    let odd: Vec<_> = mismatch.sides[1..].iter().take(MAX_CALLS).map(made).collect();
    format!(
        "Call number {} of group {} differs in {what}: {}, where {}.",
        usual.seq,
        label(dumps, usual),
        odd.join(", and "),
        made(&mismatch.sides[0])
    )
}

fn waiting(dumps: &Dumps, Call { entry, waiting, .. }: &Call) -> String {
    let who = match waiting[..] {
        [rank] => format!("Rank {rank} waits"),
        _ => format!("{} ranks wait", waiting.len()),
    };
    let (op, group) = (entry.op.name(), label(dumps, entry));
    format!("{who} in {op} number {} of group {group}{}", entry.seq, at(entry))
}

/// What the roots of one kind did, and what to do about it.
fn deed(root: Root) -> (&'static str, &'static str) {
    match root {
        Root::Mismatched => (
            "made another call",
            "Find why those ranks took another path through the job's code. Report no host.",
        ),
        Root::NeverArrived => (
            "never arrived",
            "Read those ranks' logs for what they did after their last call, and dump their stacks \
             with py-spy if they are still alive. Report no host.",
        ),
        Root::LeftNoDump => (
            "left no dump, and may have died",
            "Read those ranks' logs, and their hosts' kernel logs, for a crash, an XID or a kill \
             for lack of memory.",
        ),
        Root::NeverStarted => (
            "enqueued it, but its GPU never started it",
            "Look on those ranks' hosts for an XID, or for a kernel that never ends.",
        ),
        Root::OutOfOrder => (
            "called groups in an order that makes each call wait for the other",
            "Make every rank call its groups in the same order. Report no host.",
        ),
    }
}

fn explain(dumps: &Dumps, hang: &Hang) -> (String, &'static str) {
    let of_kind = |kind: Root| {
        let found: Vec<_> = hang.roots.iter().filter(|it| *it.1 == kind).map(|it| *it.0).collect();
        (!found.is_empty()).then_some((kind, found))
    };
    let kinds = [Root::NeverArrived, Root::LeftNoDump, Root::NeverStarted, Root::OutOfOrder];
    let roots: Vec<_> = kinds.into_iter().filter_map(of_kind).collect();
    let deeds: Vec<_> =
        roots.iter().map(|(kind, found)| format!("{} {}", ranks(found), deed(*kind).0)).collect();
    let (call, deeds) = (&hang.calls[hang.root_call], deeds.join("; "));
    if let Some(found) = &hang.mismatch {
        let also = if deeds.is_empty() { deeds } else { format!(" Also, {deeds}.") };
        return (mismatch(dumps, found) + &also, deed(Root::Mismatched).1);
    }
    let (deeds, next_step) = match roots.first() {
        Some((kind, _)) => (&*deeds, deed(*kind).1),
        None if !dumps.undumped().is_empty() => {
            ("every member whose dump is here has made that call", "Give every rank's dump.")
        }
        None => (
            "every member has made that call",
            "Look at the network between those ranks, and for NCCL's warnings in their logs.",
        ),
    };
    let all: usize = hang.calls.iter().map(|call| call.waiting.len()).sum();
    let others = match all - call.waiting.len() {
        0 => String::new(),
        others => format!(" Ranks that wait in other calls: {others}."),
    };
    (format!("{}; {deeds}.{others}", waiting(dumps, call)), next_step)
}

/// `hosts` has each rank's.
pub fn describe(
    dumps: &Dumps,
    standstill: Standstill,
    hosts: &[String],
    warnings: &mut Warnings,
) -> DumpedJob {
    let stopped = |hang: Hang| {
        let (summary, next_step) = explain(dumps, &hang);
        let missing = |&rank: &u32| MissingRank {
            host: hosts[rank as usize].clone(),
            rank: Some(rank),
            pid: None,
        };
        let stuck = |Call { entry, waiting, .. }: &Call| StuckCall {
            group: label(dumps, entry),
            op: entry.op.name().into(),
            seq: entry.seq,
            ranks: waiting.len(),
            is_mismatch: waiting.iter().any(|it| hang.roots.get(it) == Some(&Root::Mismatched)),
            bytes: None,
            source: entry.source.as_deref().map(Into::into),
        };
        DumpedHang {
            summary,
            next_step,
            missing_ranks: hang.roots.keys().map(missing).collect(),
            stuck_in: hang.calls.iter().take(MAX_CALLS).map(stuck).collect(),
            is_certain: hang.has_timed_out || hang.mismatch.is_some(),
        }
    };
    let is_of_one_moment = !matches!(standstill, Standstill::Moving(_));
    let hang = match standstill {
        Standstill::None => None,
        Standstill::Moving(outdated) => {
            warnings.add(format!(
                "the dumps are not of one moment: others have completed calls that {} had yet to \
                 make, so the job was still moving",
                ranks(&outdated)
            ));
            None
        }
        Standstill::Hang(hang) => Some(stopped(hang)),
    };
    let mut own_hosts: Vec<_> = dumps.ranks.keys().map(|&rank| &hosts[rank as usize]).collect();
    own_hosts.sort_unstable();
    own_hosts.dedup();
    let undumped = dumps.undumped().into_iter().map(|rank| hosts[rank as usize].clone());
    let last_calls_s = dumps.ranks.values().filter_map(|rank| rank.last_call_s());
    let first_calls = dumps.ranks.values().filter_map(|rank| rank.entries.first());
    DumpedJob {
        hang,
        is_of_one_moment,
        host_count: own_hosts.len(),
        rank_count: dumps.world_size as usize,
        hosts_without_data: undumped.collect(),
        first_call_s: first_calls.map(|entry| entry.created_s).reduce(f64::min).unwrap_or(0.0),
        last_call_s: last_calls_s.reduce(f64::max).unwrap_or(0.0),
    }
}
