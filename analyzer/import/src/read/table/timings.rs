//! The timings table.

use super::cells::Row;
use super::{File, Layout, Owners};
use crate::recording::Stream;
use laggard_telemetry::sample::{Op, ProcessId, Timing, group_id};

pub fn reader(layout: &Layout) -> impl FnMut(&Row, &mut File) -> Result<(), String> + use<> {
    let job = layout.job();
    let owner @ [host, rank, pid, group, op, peer, group_size, source] =
        ["host", "rank", "pid", "group", "op", "peer", "group_size", "source"]
            .map(|name| layout.column(name));
    let [seq, bytes, step, start_s, duration_s] =
        ["seq", "bytes", "step", "start_s", "duration_s"].map(|name| layout.column(name));
    let mut streams = Owners::new(owner.into_iter().chain(job));
    move |row, file| {
        let start_s = row.required(start_s, Row::number)?;
        let timing = match row.up_to(duration_s, f64::MAX)? {
            Some(duration_s) => Timing::Finished { start_s, duration_s },
            None => Timing::Entered { start_s },
        };
        let (seq, bytes) = (row.required(seq, Row::count)?, row.count(bytes)?);
        // Programs write -1 or a word for calls outside any step, and those calls still count.
        let step = row.count(step).unwrap_or(None);
        let stream = streams.get(row, || {
            let id = match row.count(rank)? {
                Some(rank) => ProcessId::Rank(rank),
                None => ProcessId::Pid(row.count(pid)?.ok_or("the row has no `rank` or `pid`")?),
            };
            let group_name = row.required(group, Row::text)?;
            let stream = Stream {
                group: group_id(&group_name),
                op: Op::parse(&row.required(op, Row::text)?),
                peer: if row.bytes(peer) == b"-1" { None } else { row.count(peer)? },
                group_rank: None,
                group_size: row.count(group_size)?,
                has_starts: true,
                is_from_hook: row.bytes(source).eq_ignore_ascii_case(b"hook"),
            };
            let host = row.required(host, Row::text)?;
            let place = file.builder.stream(&host, row.job(job)?, id, stream)?;
            file.builder.name_group(&host, &group_name)?;
            Ok(place)
        })?;
        file.builder.call(stream, seq, bytes, step, timing)
    }
}
