//! Tells lost calls from numbers that other calls took.
//!
//! NCCL numbers each kind of collective by itself. PyTorch numbers all of a group's together.

use super::stream::Stream;

/// Calls that run at once can finish out of order, but not by more than this many.
pub const MAX_OVERTAKEN: u64 = 64;

/// How many calls went unseen before call `seq` of `streams[index]`, which has a lower number last.
pub fn lost_before(streams: &mut [Stream], index: usize, seq: u64) -> u64 {
    let (group, op) = (streams[index].group, streams[index].op);
    let Some(last) = streams[index].last_seq() else { return 0 };
    if op.is_point_to_point() || streams[index].has_own_numbers {
        return seq - last - 1;
    }
    let siblings = streams.iter().filter(|other| other.shares_group(group, op));
    let Some(theirs) = siblings.filter_map(Stream::last_seq).max() else { return seq - last - 1 };
    if theirs == last || theirs == seq || theirs > seq.saturating_add(MAX_OVERTAKEN) {
        let own = streams.iter_mut().filter(|stream| stream.group == group);
        own.for_each(|stream| stream.has_own_numbers = true);
        return seq - last - 1;
    }
    seq.saturating_sub(last.max(theirs)).saturating_sub(1)
}
