//! Joins the kernel channels of a call into one span of GPU time.
//!
//! NCCL never says that it has finished with a call, so each keeps its slot until [`SLOTS`] newer
//! ones have come. Its handle holds its ticket, which the slot then no longer matches.

use crate::abi::Handle;
use laggard_ring::{Function, Record};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

/// The most calls that the host may run ahead of the GPU.
const SLOTS: usize = 32_768;
const MAX_CHANNELS: u8 = 64;
/// Set in every ticket, so that no address and no empty slot looks like one.
const TICKET_MARK: u64 = 1 << 55;
/// The low byte of a handle: this for a call, else the number of one of its channels.
const CALL: u8 = 0xff;

struct Slot {
    ticket: AtomicU64,
    group: AtomicU64,
    seq: AtomicU64,
    bytes: AtomicU64,
    start_ns: AtomicU64,
    end_ns: AtomicU64,
    /// One bit for each channel.
    started: AtomicU64,
    stopped: AtomicU64,
    peer: AtomicU32,
    group_rank: AtomicU32,
    group_size: AtomicU32,
    function: AtomicU8,
    /// Zero if unknown.
    channels: AtomicU8,
    told_early: AtomicBool,
}

impl Slot {
    #[inline]
    fn record(&self, end_ns: Option<u64>) -> Record {
        Record {
            group: self.group.load(Relaxed),
            function: Function(self.function.load(Relaxed)),
            seq: self.seq.load(Relaxed),
            bytes: self.bytes.load(Relaxed),
            peer: self.peer.load(Relaxed),
            group_rank: self.group_rank.load(Relaxed),
            group_size: self.group_size.load(Relaxed),
            start_ns: self.start_ns.load(Relaxed),
            end_ns,
        }
    }
}

pub struct Tracker {
    next: AtomicU64,
    slots: [Slot; SLOTS],
}

impl Tracker {
    pub const fn new() -> Self {
        // SAFETY: it is all atomics, for which zeros are valid.
        unsafe { std::mem::zeroed() }
    }

    /// Takes a call that has been enqueued, and the number of its channels if that can be trusted.
    #[inline]
    pub fn enqueue(&self, call: &Record, channels: Option<u8>) -> Handle {
        let ticket = (self.next.fetch_add(1, Relaxed) % TICKET_MARK) | TICKET_MARK;
        let slot = &self.slots[ticket as usize % SLOTS];
        slot.ticket.store(0, Relaxed);
        slot.group.store(call.group, Relaxed);
        slot.seq.store(call.seq, Relaxed);
        slot.bytes.store(call.bytes, Relaxed);
        slot.start_ns.store(u64::MAX, Relaxed);
        slot.end_ns.store(0, Relaxed);
        slot.started.store(0, Relaxed);
        slot.stopped.store(0, Relaxed);
        slot.peer.store(call.peer, Relaxed);
        slot.group_rank.store(call.group_rank, Relaxed);
        slot.group_size.store(call.group_size, Relaxed);
        slot.function.store(call.function.0, Relaxed);
        slot.channels.store(channels.unwrap_or(0), Relaxed);
        slot.told_early.store(false, Relaxed);
        slot.ticket.store(ticket, Release);
        ticket << 8 | u64::from(CALL)
    }

    #[inline]
    fn slot(&self, handle: Handle) -> Option<&Slot> {
        let ticket = handle >> 8;
        let slot = &self.slots[ticket as usize % SLOTS];
        (ticket >= TICKET_MARK && slot.ticket.load(Acquire) == ticket).then_some(slot)
    }

    /// Gives the channel's handle and, for a call's first channel, the news that it is running.
    #[inline]
    pub fn start_channel(
        &self,
        call: Handle,
        channel: u8,
        timer_ns: u64,
    ) -> Option<(Handle, Option<Record>)> {
        let slot = self.slot(call).filter(|_| call as u8 == CALL && channel < MAX_CHANNELS)?;
        let before = slot.started.fetch_or(1 << channel, AcqRel);
        if before & 1 << channel != 0 {
            return None;
        }
        if timer_ns != 0 {
            slot.start_ns.fetch_min(timer_ns, Relaxed);
        }
        Some((call & !0xff | u64::from(channel), (before == 0).then(|| slot.record(None))))
    }

    /// Gives the call's span when no channel of it is running, since no other may ever come.
    #[inline]
    pub fn stop_channel(&self, handle: Handle, timer_ns: u64) -> Option<Record> {
        let slot = self.slot(handle).filter(|_| (handle as u8) < MAX_CHANNELS)?;
        let bit = 1 << handle as u8;
        if slot.started.load(Acquire) & !slot.stopped.load(Acquire) & bit == 0 {
            return None;
        }
        slot.end_ns.fetch_max(timer_ns, Relaxed);
        let stopped = slot.stopped.fetch_or(bit, AcqRel) | bit;
        if stopped != slot.started.load(Acquire) {
            return None;
        }
        // Short kernels are seen one channel at a time, and a record for each would flood the ring.
        let more_are_due = stopped.count_ones() < slot.channels.load(Relaxed).into();
        if more_are_due && slot.told_early.swap(true, Relaxed) {
            return None;
        }
        Some(slot.record(Some(slot.end_ns.load(Relaxed))))
    }
}
