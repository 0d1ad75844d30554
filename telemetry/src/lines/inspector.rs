//! A line of NCCL Inspector's JSON output, formats v4.0 to v4.4.

use super::scalar::{Scalar, required};
use super::{LineError, Record, object};
use crate::sample::{Call, Op, Timing};
use serde::Deserialize;

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    header: Option<Header<'a>>,
    metadata: Option<Metadata<'a>>,
    #[serde(alias = "p2p_perf")]
    coll_perf: Option<Perf<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Header<'a> {
    #[serde(borrow)]
    id: Scalar<'a>,
    rank: Scalar<'a>,
    n_ranks: Scalar<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata<'a> {
    #[serde(borrow)]
    hostname: Scalar<'a>,
    pid: Scalar<'a>,
    dump_timestamp_us: Scalar<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Perf<'a> {
    #[serde(borrow, alias = "p2p")]
    coll: Scalar<'a>,
    #[serde(alias = "p2p_sn")]
    coll_sn: Scalar<'a>,
    #[serde(alias = "p2p_msg_size_bytes")]
    coll_msg_size_bytes: Scalar<'a>,
    #[serde(alias = "p2p_exec_time_us")]
    coll_exec_time_us: Scalar<'a>,
    #[serde(alias = "p2p_timing_source")]
    coll_timing_source: Scalar<'a>,
    p2p_peer: Scalar<'a>,
    event_trace_ts: Trace,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Trace {
    kernel_events: Vec<Channel>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Channel {
    kernel_start_ts: f64,
}

/// The latest `header` and `metadata`. From v4.3 they stand once, above the calls of a dump.
#[derive(Default)]
pub struct Dump {
    group: Option<u64>,
    group_rank: Option<u32>,
    group_size: Option<u32>,
    host: Option<String>,
    pid: Option<u32>,
    written_us: Option<f64>,
}

impl Dump {
    fn read(header: Header, metadata: Metadata) -> Result<Self, LineError> {
        Ok(Dump {
            group: Some(header.id.communicator("header.id")?),
            group_rank: header.rank.count("header.rank")?,
            group_size: header.n_ranks.count("header.n_ranks")?,
            host: metadata.hostname.name("metadata.hostname")?,
            pid: metadata.pid.count("metadata.pid")?,
            written_us: metadata.dump_timestamp_us.number("metadata.dump_timestamp_us")?,
        })
    }
}

pub fn parse(line: &[u8], dump: &mut Dump) -> Result<Option<Record>, LineError> {
    // A broken line may have been a header, and the calls below it are not the last header's.
    let earlier = std::mem::take(dump);
    let line: Line = object(line)?;
    *dump = match line.header {
        Some(header) => Dump::read(header, line.metadata.unwrap_or_default())?,
        None => earlier,
    };
    let Some(perf) = line.coll_perf else { return Ok(None) };
    // This source times the enqueueing, not the collective.
    if perf.coll_timing_source.text("coll_timing_source")?.as_deref() == Some("collective_cpu") {
        return Ok(None);
    }
    let group = dump.group.ok_or(LineError::Missing("header"))?;
    let duration_s = required(perf.coll_exec_time_us, "coll_exec_time_us", Scalar::duration)? / 1e6;
    let starts = perf.event_trace_ts.kernel_events.iter().map(|channel| channel.kernel_start_ts);
    let timing = match (starts.filter(|&us| us > 0.0).reduce(f64::min), dump.written_us) {
        (Some(start_us), _) => Timing::Finished { start_s: start_us / 1e6, duration_s },
        (None, Some(written_us)) => Timing::DurationOnly { seen_s: written_us / 1e6, duration_s },
        (None, None) => return Err(LineError::Missing("metadata.dump_timestamp_us")),
    };
    let call = Call {
        group,
        op: Op::parse(&required(perf.coll, "coll", Scalar::text)?),
        seq: required(perf.coll_sn, "coll_sn", Scalar::count)?,
        bytes: perf.coll_msg_size_bytes.count("coll_msg_size_bytes")?,
        peer: perf.p2p_peer.peer("p2p_peer")?,
        group_rank: dump.group_rank,
        group_size: dump.group_size,
        timing,
    };
    Ok(Some(Record { host: dump.host.clone(), pid: dump.pid, ..Record::anonymous(call) }))
}
