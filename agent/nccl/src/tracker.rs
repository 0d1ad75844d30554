//! Joins the kernel channels of a call into one span of GPU time.
//!
//! NCCL never says that it has finished with a call, so each keeps its slot until [`SLOTS`] newer
//! ones have come. Its handle holds its ticket, which the slot then no longer matches.

use crate::abi::Handle;
use crate::timers::Moment;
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

/// Where and when a call was enqueued.
#[derive(Clone, Copy)]
pub struct Origin {
    pub context: Handle,
    pub lane: u8,
    pub moment: Moment,
}

struct Slot {
    ticket: AtomicU64,
    context: AtomicU64,
    kernel: AtomicU64,
    floor_ns: AtomicU64,
    /// The first send or receive of the same kernel, or zero.
    first_part: AtomicU64,
    group: AtomicU64,
    seq: AtomicU64,
    bytes: AtomicU64,
    start_ns: AtomicU64,
    end_ns: AtomicU64,
    /// One bit for each channel. An all-to-all uses a channel many times, and has counts here.
    started: AtomicU64,
    stopped: AtomicU64,
    peer: AtomicU32,
    group_rank: AtomicU32,
    group_size: AtomicU32,
    /// How many channels must stop before it is over, at the least. Zero if unknown.
    due: AtomicU32,
    function: AtomicU8,
    lane: AtomicU8,
    is_all_to_all: AtomicBool,
    /// Whether a span has been given. For an all-to-all, whether its present span has.
    told: AtomicBool,
}

impl Slot {
    #[inline]
    fn origin(&self) -> Origin {
        let moment =
            Moment { kernel: self.kernel.load(Relaxed), floor_ns: self.floor_ns.load(Relaxed) };
        Origin { context: self.context.load(Relaxed), lane: self.lane.load(Relaxed), moment }
    }

    /// Says whether it is the call's first channel. `None` if it has started before.
    #[inline]
    fn start(&self, channel: u8, timer_ns: u64) -> Option<bool> {
        let is_all_to_all = self.is_all_to_all.load(Relaxed);
        let before = if is_all_to_all {
            self.started.fetch_add(1, AcqRel)
        } else {
            Some(self.started.fetch_or(1 << channel, AcqRel)).filter(|it| it & 1 << channel == 0)?
        };
        if timer_ns != 0 && self.start_ns.fetch_min(timer_ns, Relaxed) > timer_ns && is_all_to_all {
            self.told.store(false, Relaxed);
        }
        Some(before == 0)
    }

    /// Says whether to give the span: no channel is running, and no other may ever come.
    /// `None` if this one is not running.
    #[inline]
    fn stop(&self, channel: u8, timer_ns: u64) -> Option<bool> {
        let bit = 1 << channel;
        if self.started.load(Acquire) & !self.stopped.load(Acquire) & bit == 0 {
            return None;
        }
        self.end_ns.fetch_max(timer_ns, Relaxed);
        let stopped = self.stopped.fetch_or(bit, AcqRel) | bit;
        // Short kernels are seen one channel at a time, and a record for each would flood the ring.
        let more_are_due = stopped.count_ones() < self.due.load(Relaxed);
        Some(
            stopped == self.started.load(Acquire)
                && !(more_are_due && self.told.swap(true, Relaxed)),
        )
    }

    /// The same for an all-to-all, whose peers may take turns, so that it waits for them all.
    #[inline]
    fn stop_part(&self, timer_ns: u64) -> Option<bool> {
        let started = self.started.load(Acquire);
        if self.stopped.load(Acquire) >= started {
            return None;
        }
        if self.end_ns.fetch_max(timer_ns, Relaxed) < timer_ns {
            self.told.store(false, Relaxed);
        }
        let stopped = self.stopped.fetch_add(1, AcqRel) + 1;
        let is_over = stopped == started && stopped >= self.due.load(Relaxed).into();
        Some(is_over && !self.told.swap(true, Relaxed))
    }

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
    pub fn enqueue(&self, call: &Record, origin: Origin, channels: Option<u8>) -> Handle {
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
        slot.due.store(channels.unwrap_or(0).into(), Relaxed);
        slot.context.store(origin.context, Relaxed);
        slot.lane.store(origin.lane, Relaxed);
        slot.kernel.store(origin.moment.kernel, Relaxed);
        slot.floor_ns.store(origin.moment.floor_ns, Relaxed);
        slot.first_part.store(0, Relaxed);
        slot.is_all_to_all.store(false, Relaxed);
        slot.told.store(false, Relaxed);
        slot.ticket.store(ticket, Release);
        ticket << 8 | u64::from(CALL)
    }

    #[inline]
    fn slot(&self, handle: Handle) -> Option<&Slot> {
        let ticket = handle >> 8;
        let slot = &self.slots[ticket as usize % SLOTS];
        (ticket >= TICKET_MARK && slot.ticket.load(Acquire) == ticket).then_some(slot)
    }

    /// Notes that `part` belongs to `first` if that becomes an all-to-all, and gives `part` back.
    #[inline]
    pub fn put_under(&self, part: Handle, first: Handle) -> Handle {
        self.slot(part).inspect(|slot| slot.first_part.store(first, Relaxed));
        part
    }

    /// Makes a kernel's first send or receive stand for all its `parts`. None has started yet.
    #[inline]
    pub fn make_all_to_all(&self, first: Handle, seq: u64, bytes: u64, parts: u32) {
        let Some(slot) = self.slot(first) else { return };
        slot.function.store(Function::ALL_TO_ALL.0, Relaxed);
        slot.peer.store(0, Relaxed);
        slot.seq.store(seq, Relaxed);
        slot.bytes.store(bytes, Relaxed);
        slot.due.store(parts, Relaxed);
        slot.is_all_to_all.store(true, Relaxed);
    }

    /// Gives the channel's handle and, for a call's first channel, the news that it is running.
    #[inline]
    pub fn start_channel(
        &self,
        call: Handle,
        channel: u8,
        timer_ns: u64,
    ) -> Option<(Handle, Origin, Option<Record>)> {
        let own = self.slot(call).filter(|_| call as u8 == CALL && channel < MAX_CHANNELS)?;
        let first = own.first_part.load(Relaxed);
        let whole = self.slot(first).filter(|whole| whole.is_all_to_all.load(Relaxed));
        let (call, slot) = whole.map_or((call, own), |whole| (first, whole));
        let entered = slot.start(channel, timer_ns)?.then(|| slot.record(None));
        Some((call & !0xff | u64::from(channel), slot.origin(), entered))
    }

    /// Gives the call's span too, if it may be over.
    #[inline]
    pub fn stop_channel(&self, handle: Handle, timer_ns: u64) -> Option<(Origin, Option<Record>)> {
        let slot = self.slot(handle).filter(|_| (handle as u8) < MAX_CHANNELS)?;
        let is_over = if slot.is_all_to_all.load(Relaxed) {
            slot.stop_part(timer_ns)?
        } else {
            slot.stop(handle as u8, timer_ns)?
        };
        Some((slot.origin(), is_over.then(|| slot.record(Some(slot.end_ns.load(Relaxed))))))
    }
}
