//! Makes one call of an all-to-all, which NCCL gives as a send and a receive for each peer.

use crate::TRACKER;
use crate::abi::Handle;
use crate::tracker::Origin;
use laggard_ring::{Function, Record};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

/// A pipeline's stage sends to, and receives from, at most this many ranks in one kernel.
const NEIGHBOURS: usize = 2;
const NOBODY: u32 = u32::MAX;

/// A send or a receive.
#[derive(Clone, Copy)]
pub struct Part {
    pub sends: bool,
    pub peer: u32,
    pub bytes: u64,
}

/// A communicator's latest kernel of sends and receives. One thread enqueues at a time.
pub struct Exchange {
    kernel: AtomicU64,
    /// How many such kernels there have been.
    count: AtomicU64,
    /// The handle of its first part, which stands for the whole if it is an all-to-all.
    first: AtomicU64,
    /// Whom it receives from, and whom it sends to.
    peers: [[AtomicU32; NEIGHBOURS]; 2],
    parts: AtomicU32,
    sent_bytes: AtomicU64,
    /// Stays set, since an uneven all-to-all may now and then have few peers.
    is_all_to_all: AtomicBool,
}

impl Exchange {
    pub fn reset(&self) {
        self.kernel.store(0, Relaxed);
        self.count.store(0, Relaxed);
        self.is_all_to_all.store(false, Relaxed);
    }

    /// Gives the part's handle. `record` has its communicator and its number.
    #[inline]
    pub fn add(&self, part: Part, record: Record, origin: Origin) -> Handle {
        let function = Function::named(if part.sends { b"Send" } else { b"Recv" });
        let record = Record { function, peer: part.peer, bytes: part.bytes, ..record };
        // Its count of channels is too high in some releases, and garbage in others.
        let enqueue = || TRACKER.enqueue(&record, origin, None);
        let kernel = origin.moment.kernel;
        if kernel == 0 {
            return enqueue();
        }
        let is_first = self.kernel.load(Relaxed) != kernel;
        if is_first {
            self.begin(kernel, enqueue());
        }
        let first = self.first.load(Relaxed);
        // A part with no data may get no channel.
        let parts = self.parts.load(Relaxed).saturating_add(u32::from(part.bytes > 0));
        let sent_bytes = if part.sends { part.bytes } else { 0 };
        let sent_bytes = self.sent_bytes.load(Relaxed).saturating_add(sent_bytes);
        self.parts.store(parts, Relaxed);
        self.sent_bytes.store(sent_bytes, Relaxed);
        if self.is_all_to_all.load(Relaxed) || !self.is_neighbour(part) {
            self.is_all_to_all.store(true, Relaxed);
            TRACKER.make_all_to_all(first, self.count.load(Relaxed) - 1, sent_bytes, parts);
            first
        } else if is_first {
            first
        } else {
            TRACKER.put_under(enqueue(), first)
        }
    }

    #[inline]
    fn begin(&self, kernel: u64, first: Handle) {
        self.kernel.store(kernel, Relaxed);
        self.count.fetch_add(1, Relaxed);
        self.first.store(first, Relaxed);
        self.peers.iter().flatten().for_each(|peer| peer.store(NOBODY, Relaxed));
        self.parts.store(0, Relaxed);
        self.sent_bytes.store(0, Relaxed);
    }

    /// Whether the part's peer is one of the kernel's first few.
    #[inline]
    fn is_neighbour(&self, part: Part) -> bool {
        let known = &self.peers[usize::from(part.sends)];
        let place = known.iter().find(|it| [part.peer, NOBODY].contains(&it.load(Relaxed)));
        place.inspect(|place| place.store(part.peer, Relaxed)).is_some()
    }
}
