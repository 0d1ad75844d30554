//! Asks for a host's memory ahead of its use.
//!
//! A fleet's windows are far larger than the processor's caches, and a host's lies in a hundred
//! places. To wait for them in turn takes longer than the work on them. Asked for together, they
//! arrive together. Nothing here changes a result.

use super::MemberWindow;

/// The rows in a report, with steps of a second.
pub const REPORT_ROWS: usize = 5;

#[cfg(target_arch = "x86_64")]
pub fn prefetch<T>(items: &[T]) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    const LINE_BYTES: usize = 64;
    let (first, end) = (items.as_ptr().cast::<i8>(), items.as_ptr_range().end.cast());
    let mut line = first.map_addr(|address| address / LINE_BYTES * LINE_BYTES);
    while !items.is_empty() && line < end {
        // SAFETY: every x86-64 processor has this instruction, and it takes any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line) };
        line = line.wrapping_add(LINE_BYTES);
    }
}

/// Stable Rust has no such instruction for other processors.
#[cfg(not(target_arch = "x86_64"))]
pub fn prefetch<T>(_: &[T]) {}

impl MemberWindow {
    /// Its devices, ranks, tracks and transfers, without their pasts.
    fn prefetch(&self) {
        prefetch(&self.ranks);
        prefetch(&self.gpus);
        prefetch(&self.ports);
        for rank in &self.ranks {
            prefetch(&rank.tracks);
            prefetch(&rank.transfers);
        }
    }

    /// The same with the oldest rows, which are about to leave the window.
    pub fn prefetch_oldest(&self) {
        self.prefetch();
        self.ranks
            .iter()
            .flat_map(|rank| &rank.tracks)
            .for_each(|it| it.rows.prefetch(0..2 * REPORT_ROWS));
    }

    /// The same with the latest of each past, to which a report adds.
    pub fn prefetch_latest(&self) {
        self.prefetch();
        for gpu in &self.gpus {
            prefetch(gpu.uuid.as_bytes());
            gpu.series.prefetch_latest();
        }
        self.ports.iter().for_each(|port| port.series.prefetch_latest());
        self.cpu.prefetch_latest();
        for rank in &self.ranks {
            rank.tracks.iter().for_each(|track| track.prefetch_latest());
            rank.transfers.iter().for_each(|transfers| transfers.prefetch_latest());
        }
    }
}
