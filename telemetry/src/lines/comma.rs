//! A line of CoMMA's latency file. Its times are microseconds on the wall clock.

use super::scalar::{Scalar, required};
use super::{LineError, Record, object};
use crate::sample::{Call, Op, Timing};
use serde::Deserialize;

/// A call this short with no network or kernel activity was only seen being enqueued.
const ENQUEUE_US: f64 = 100.0;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line<'a> {
    #[serde(borrow)]
    name: Scalar<'a>,
    cat: Scalar<'a>,
    ts: Scalar<'a>,
    dur: Scalar<'a>,
    child_dur: Scalar<'a>,
    comm_hash: Scalar<'a>,
    rank: Scalar<'a>,
    seq_num: Scalar<'a>,
    peer: Scalar<'a>,
    args: Args<'a>,
    /// CoMMA gave up waiting for the call to end.
    reclaimed: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args<'a> {
    #[serde(borrow)]
    size: Scalar<'a>,
}

pub fn parse(line: &[u8]) -> Result<Option<Record>, LineError> {
    let line: Line = object(line)?;
    let kind = line.cat.text("cat")?.unwrap_or_default().to_ascii_lowercase();
    if kind.starts_with("group") || kind.starts_with("proxy") {
        return Ok(None);
    }
    let op = Op::parse(&required(line.name, "name", Scalar::text)?);
    let enqueued_us = required(line.ts, "ts", Scalar::number)?;
    let whole_us = required(line.dur, "dur", Scalar::duration)?;
    // `dur` runs from the enqueueing, far ahead of the GPU; `child_dur` is its active last part.
    let timing = match line.child_dur.duration("child_dur")? {
        _ if line.reclaimed => Timing::Entered { start_s: enqueued_us / 1e6 },
        None if whole_us < ENQUEUE_US => return Ok(None),
        active_us => {
            let active_us = active_us.unwrap_or(whole_us);
            let start_us = enqueued_us + (whole_us - active_us).max(0.0);
            Timing::Finished { start_s: start_us / 1e6, duration_s: active_us / 1e6 }
        }
    };
    Ok(Some(Record::anonymous(Call {
        group: line.comm_hash.communicator("comm_hash")?,
        op,
        seq: if op.is_point_to_point() {
            0
        } else {
            required(line.seq_num, "seq_num", Scalar::count)?
        },
        bytes: line.args.size.count("args.size")?,
        peer: line.peer.peer("peer")?,
        group_rank: line.rank.count("rank")?,
        group_size: None,
        timing,
    })))
}
