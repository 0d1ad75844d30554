//! Whom a rank talks to, and how fast.

use super::rows::Rows;
use super::stream::Stream;
use crate::report::{Neighbour, Transfer};
use crate::sample::{Call, Op};

/// A pipeline stage sends to two neighbours. With more peers in one group, it is an all-to-all.
const MAX_NEIGHBOURS: usize = 2;
/// The most groups, and directions to peers, whose speed is reported. Five-way parallelism has ten.
const MAX_TRANSFERS: usize = 12;

/// The groups in which `calls` show for the first time that sends make up all-to-all exchanges.
pub fn new_exchange_groups<'a>(
    streams: &[Stream],
    calls: impl Iterator<Item = &'a Call>,
) -> Vec<u64> {
    let known = streams.iter().filter(|stream| stream.op == Op::Send);
    let mut sends: Vec<_> = known.map(|stream| (stream.group, stream.peer)).collect();
    let count = sends.len();
    for call in calls.filter(|call| call.op == Op::Send) {
        if !sends[..count].contains(&(call.group, call.peer)) {
            sends.push((call.group, call.peer));
        }
    }
    sends.sort_unstable();
    sends.dedup();
    let groups = sends.chunk_by(|a, b| a.0 == b.0).filter(|peers| peers.len() > MAX_NEIGHBOURS);
    groups.map(|peers| peers[0].0).collect()
}

/// The ranks with which it both sends and receives.
pub fn neighbours<'a>(streams: impl Iterator<Item = &'a Stream> + Clone) -> Vec<Neighbour> {
    let with = |op: Op| streams.clone().filter(move |stream| stream.op == op);
    let neighbour = |send: &Stream| {
        let peer = send.peer.filter(|_| with(Op::Recv).any(|recv| recv.peer == send.peer))?;
        Some(Neighbour { group: send.group, peer, group_rank: send.group_rank })
    };
    with(Op::Send).filter_map(neighbour).collect()
}

pub fn all_to_all_groups<'a>(streams: impl Iterator<Item = &'a Stream>) -> Vec<u64> {
    streams.filter(|stream| stream.op == Op::AllToAll).map(|stream| stream.group).collect()
}

/// The mean time between a pipeline stage's sends to one neighbour.
pub fn micro_batch_s<'a>(
    streams: impl Iterator<Item = &'a Stream>,
    neighbours: &[Neighbour],
) -> Option<f64> {
    let to_neighbour = |stream: &&Stream| {
        stream.op == Op::Send && neighbours.iter().any(|link| Some(link.peer) == stream.peer)
    };
    streams.filter(to_neighbour).filter_map(Stream::call_s).reduce(f64::min)
}

/// The best rates since the last report, of the streams that every step uses.
pub fn transfers(streams: &mut [Stream], rows: &Rows) -> Vec<Transfer> {
    let mut transfers = Vec::new();
    for (stream, lane) in streams.iter_mut().zip(&rows.lanes) {
        let bytes_per_s = stream.take_bytes_per_s();
        let Some(bytes) = stream.largest_bytes.filter(|_| stream.has_large_calls()) else {
            continue;
        };
        if lane.is_regular(rows.steps) {
            transfers.push(Transfer {
                group: stream.group,
                op: stream.op.into(),
                peer: stream.peer,
                group_rank: stream.group_rank,
                group_size: stream.group_size,
                call_bytes: bytes as f32,
                bytes_per_s,
                step_bytes: lane.step_bytes,
            });
        }
    }
    // In each group, the kind with the largest calls speaks for all.
    transfers.sort_by_key(|it| (it.link(), std::cmp::Reverse(it.call_bytes as u64), it.op));
    transfers.dedup_by(|other, kept| {
        let is_same = other.link() == kept.link();
        if is_same {
            kept.step_bytes += other.step_bytes;
        }
        is_same
    });
    transfers.retain(|it| it.bytes_per_s > 0.0 && it.step_bytes.is_finite());
    transfers.truncate(MAX_TRANSFERS);
    transfers
}
