//! A line of the timings socket.

use super::scalar::{Scalar, required};
use super::{Annotated, LineError, Record, object};
use crate::sample::{Call, Op, Timing, group_id};
use serde::Deserialize;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Line<'a> {
    #[serde(borrow)]
    host: Scalar<'a>,
    job: Scalar<'a>,
    attempt: Scalar<'a>,
    rank: Scalar<'a>,
    pid: Scalar<'a>,
    group: Scalar<'a>,
    seq: Scalar<'a>,
    op: Scalar<'a>,
    bytes: Scalar<'a>,
    peer: Scalar<'a>,
    group_size: Scalar<'a>,
    step: Scalar<'a>,
    start_s: Scalar<'a>,
    duration_s: Scalar<'a>,
}

pub fn parse(line: &[u8]) -> Result<Annotated, LineError> {
    let line: Line = object(line)?;
    let start_s = required(line.start_s, "start_s", Scalar::number)?;
    let group_name = required(line.group, "group", Scalar::text)?;
    let call = Call {
        group: group_id(&group_name),
        op: Op::parse(&required(line.op, "op", Scalar::text)?),
        seq: required(line.seq, "seq", Scalar::count)?,
        bytes: line.bytes.count("bytes")?,
        peer: line.peer.peer("peer")?,
        group_rank: None,
        group_size: line.group_size.count("group_size")?,
        timing: match line.duration_s.duration("duration_s")? {
            Some(duration_s) => Timing::Finished { start_s, duration_s },
            None => Timing::Entered { start_s },
        },
    };
    let record = Record {
        host: line.host.name("host")?,
        job: line.job.name("job")?,
        attempt: line.attempt.count("attempt")?,
        rank: line.rank.count("rank")?,
        pid: line.pid.count("pid")?,
        call,
    };
    // Programs write -1 or a word for calls outside any step, and those calls still count.
    let step = line.step.count("step").unwrap_or(None);
    Ok(Annotated { record, step, group_name: Some(group_name.into_owned()) })
}
