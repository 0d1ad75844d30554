//! What a job that has stopped waits in, and for whom, as sentences.

use super::{count, some_of};
use crate::memory::Hang;
use crate::result::{MissingRank, StuckCall};

fn call(call: &StuckCall) -> String {
    format!("{} number {} of group {}", call.op, call.seq, call.group)
}

fn ranks(ranks: &[MissingRank]) -> String {
    some_of(ranks.iter().map(|missing| match (missing.rank, missing.pid) {
        (Some(rank), _) => format!("rank {rank} on {}", missing.host),
        (None, pid) => format!("process {} on {}", pid.unwrap_or(0), missing.host),
    }))
}

/// Such as "3 ranks wait in all_reduce number 217 of group dp; rank 1 on node-1 never arrived."
pub fn waiting(hang: &Hang) -> String {
    let mut calls = hang.calls.iter().filter(|call| !call.is_mismatch);
    let Some(first) = calls.next() else { return String::new() };
    let mut text = format!(
        "{} {} in {}",
        count(first.ranks, "rank"),
        if first.ranks == 1 { "waits" } else { "wait" },
        call(first)
    );
    match calls.map(|call| call.ranks).sum() {
        0 => {}
        others => text += &format!(", and {others} in other calls"),
    }
    if !hang.mismatched.is_empty() {
        let instead = hang.calls.iter().find(|call| call.is_mismatch);
        let instead =
            instead.map_or("something else".into(), |it| match it.bytes.zip(first.bytes) {
                Some((own, usual)) if it.op == first.op => {
                    format!("it with {own} bytes, not {usual},")
                }
                _ => format!("{} number {}", it.op, it.seq),
            });
        text += &format!("; {} called {instead} instead", ranks(&hang.mismatched));
    }
    if !hang.absent.is_empty() {
        text += &format!("; {} never arrived", ranks(&hang.absent));
    } else if hang.mismatched.is_empty() {
        text += "; every rank that can be seen has arrived";
    }
    text + "."
}

pub fn next_step(hang: &Hang) -> &'static str {
    if hang.mismatched.is_empty() && !hang.stacks.is_empty() {
        "See from their stacks where those ranks have stopped, then restart the job. Report no host."
    } else if hang.mismatched.is_empty() {
        "Dump the stacks of the ranks that never arrived, then restart the job. Report no host."
    } else {
        "Find why those ranks took another path through the job's code, then restart it. Report no host."
    }
}
