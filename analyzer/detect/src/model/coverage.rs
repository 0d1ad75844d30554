//! Which kinds of data a job has, and which of its hosts lack them.

use super::Snapshot;
use crate::result::Signal;
use crate::window::MemberWindow;
use crate::window::devices::GpuWindow;

pub fn signals(snapshot: &Snapshot) -> Vec<Signal> {
    let is_timed = !snapshot.job.has_untimed_ranks();
    let has = |signal: &Signal, host: &MemberWindow| match signal {
        Signal::Timings => is_timed && !host.ranks.is_empty(),
        Signal::Gpu => !host.gpus.is_empty(),
        Signal::Nic => !host.ports.is_empty(),
        Signal::Cpu => !host.cpu.is_empty(),
    };
    Signal::ALL
        .iter()
        .copied()
        .filter(|signal| snapshot.members().any(|(_, host)| has(signal, host)))
        .collect()
}

/// Hosts that are silent, or lack the best signal that the others have.
pub fn hosts_without_data(snapshot: &Snapshot, signals: &[Signal]) -> Vec<String> {
    /// A GPU is no longer read once it has missed this many readings, and a minute.
    const MISSED_READINGS: i64 = 3;
    const MISSED_BUCKETS: i64 = 6;
    let lately = snapshot.last(MISSED_BUCKETS.max(MISSED_READINGS * snapshot.buckets_apart) + 1);
    let is_read = |gpu: &GpuWindow| gpu.series.filled().next_back() >= Some(lately.start);
    let unseen = |(index, host): &(usize, &MemberWindow)| match signals.first() {
        _ if snapshot.live.binary_search(index).is_err() => !host.has_left(),
        Some(Signal::Timings) => host.ranks.is_empty(),
        Some(Signal::Gpu) => !host.gpus.iter().any(is_read),
        _ => false,
    };
    snapshot
        .job
        .members
        .iter()
        .enumerate()
        .filter(unseen)
        .map(|(_, member)| member.host.name.clone())
        .collect()
}

/// How many more members the job's widest group has than there are ranks that send timings.
pub fn unseen_ranks(snapshot: &Snapshot) -> usize {
    let sizes =
        snapshot.ranks().flat_map(|(_, _, rank)| &rank.tracks).filter_map(|it| it.group_size);
    (sizes.max().unwrap_or(0) as usize).saturating_sub(snapshot.ranks().count())
}
