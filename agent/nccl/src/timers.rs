//! Checks a communicator's GPU timers against each other.
//!
//! Its kernels run one after another. So a call cannot start before the end of an earlier kernel,
//! nor before any end that was known when it was enqueued. A timer that does is another call's,
//! and NCCL never recovers from that. The host's clock has no part in this, since the GPU's timer
//! may be far from it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

/// When a call was enqueued.
#[derive(Clone, Copy)]
pub struct Moment {
    /// Counts the communicator's kernels from 1. Zero if NCCL has announced none.
    pub kernel: u64,
    /// The latest end that was known then.
    pub floor_ns: u64,
}

/// The thread that launches kernels writes `kernels`, and the proxy thread writes the ends.
pub struct Timers {
    kernels: AtomicU64,
    /// The latest kernel of which a channel has ended.
    ending_kernel: AtomicU64,
    /// The latest end of any kernel, and of those before `ending_kernel`.
    latest_end_ns: AtomicU64,
    earlier_end_ns: AtomicU64,
    distrusted: AtomicBool,
}

impl Timers {
    pub fn reset(&self) {
        for word in [&self.kernels, &self.ending_kernel, &self.latest_end_ns, &self.earlier_end_ns]
        {
            word.store(0, Relaxed);
        }
        self.distrusted.store(false, Relaxed);
    }

    #[inline]
    pub fn begin_kernel(&self) {
        self.kernels.fetch_add(1, Relaxed);
    }

    #[inline]
    pub fn now(&self) -> Moment {
        Moment { kernel: self.kernels.load(Relaxed), floor_ns: self.latest_end_ns.load(Relaxed) }
    }

    /// Whether a call that was enqueued at `moment` can have started then. Zero is no time at all.
    #[inline]
    pub fn can_start(&self, moment: Moment, timer_ns: u64) -> bool {
        // The proxy may come to a kernel's last channel after the next kernel's first.
        let earlier_ns = match moment.kernel.cmp(&self.ending_kernel.load(Relaxed)) {
            std::cmp::Ordering::Greater => self.latest_end_ns.load(Relaxed),
            std::cmp::Ordering::Equal => self.earlier_end_ns.load(Relaxed),
            std::cmp::Ordering::Less => 0,
        };
        self.are_trusted() && (timer_ns == 0 || timer_ns >= earlier_ns.max(moment.floor_ns))
    }

    #[inline]
    pub fn note_end(&self, moment: Moment, timer_ns: u64) {
        let latest_ns = self.latest_end_ns.load(Relaxed);
        if moment.kernel > self.ending_kernel.load(Relaxed) {
            self.ending_kernel.store(moment.kernel, Relaxed);
            self.earlier_end_ns.store(latest_ns, Relaxed);
        }
        self.latest_end_ns.store(latest_ns.max(timer_ns), Relaxed);
    }

    #[inline]
    pub fn are_trusted(&self) -> bool {
        !self.distrusted.load(Relaxed)
    }

    pub fn distrust(&self) {
        self.distrusted.store(true, Relaxed);
    }
}
