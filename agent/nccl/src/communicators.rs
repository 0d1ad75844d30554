//! The process's communicators. Nothing here is ever freed, so a late callback finds no hole.

use crate::abi::Handle;
use laggard_ring::Record;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicU64};

const MAX_COMMUNICATORS: usize = 1024;
const MAX_RANKS: u32 = 1 << 20;

pub struct Communicator {
    /// Rises at each opening and closing, so it is odd while in use.
    generation: AtomicU64,
    id: AtomicU64,
    rank: AtomicU32,
    size: AtomicU32,
    /// Receives and sends for each peer, which NCCL does not number.
    exchanges: OnceLock<Box<[[AtomicU32; 2]]>>,
}

impl Communicator {
    /// A record with only the communicator's part filled in.
    #[inline]
    pub fn record(&self) -> Record {
        Record {
            group: self.id.load(Relaxed),
            group_rank: self.rank.load(Relaxed),
            group_size: self.size.load(Relaxed),
            ..Record::default()
        }
    }

    /// The number of this send to, or receive from, `peer`.
    #[inline]
    pub fn count_exchange(&self, peer: u32, sends: bool) -> Option<u64> {
        let counts = self.exchanges.get()?.get(peer as usize)?;
        (peer < self.size.load(Relaxed))
            .then(|| counts[usize::from(sends)].fetch_add(1, Relaxed).into())
    }
}

pub struct Communicators([Communicator; MAX_COMMUNICATORS]);

impl Communicators {
    pub const fn new() -> Self {
        Communicators(
            [const {
                Communicator {
                    generation: AtomicU64::new(0),
                    id: AtomicU64::new(0),
                    rank: AtomicU32::new(0),
                    size: AtomicU32::new(0),
                    exchanges: OnceLock::new(),
                }
            }; MAX_COMMUNICATORS],
        )
    }

    /// Gives a context. A process that drives several GPUs is followed on its first only.
    pub fn open(&self, id: u64, rank: i32, size: i32) -> Option<Handle> {
        let (rank, size) = (u32::try_from(rank).ok()?, u32::try_from(size).ok()?);
        let is_sibling = |other: &Communicator| {
            let Record { group, group_rank, .. } = other.record();
            other.generation.load(Acquire) % 2 == 1 && group == id && group_rank != rank
        };
        if rank >= size || size > MAX_RANKS || self.0.iter().any(is_sibling) {
            return None;
        }
        (0..).zip(&self.0).find_map(|(index, free)| {
            let zeros = || (0..size.next_power_of_two()).map(|_| Default::default()).collect();
            let counts = free.exchanges.get_or_init(zeros).get(..size as usize)?;
            let before = free.generation.fetch_or(1, AcqRel);
            if before % 2 == 1 {
                return None;
            }
            counts.iter().flatten().for_each(|count| count.store(0, Relaxed));
            free.id.store(id, Relaxed);
            free.rank.store(rank, Relaxed);
            free.size.store(size, Relaxed);
            Some((before + 1) * MAX_COMMUNICATORS as u64 + index)
        })
    }

    #[inline]
    pub fn get(&self, context: Handle) -> Option<&Communicator> {
        let communicator = &self.0[context as usize % MAX_COMMUNICATORS];
        let generation = context / MAX_COMMUNICATORS as u64;
        (generation % 2 == 1 && communicator.generation.load(Acquire) == generation)
            .then_some(communicator)
    }

    pub fn close(&self, context: Handle) {
        let generation = context / MAX_COMMUNICATORS as u64;
        if let Some(communicator) = self.get(context) {
            // This fails only if another thread has closed it.
            let _ = communicator.generation.compare_exchange(
                generation,
                generation + 1,
                AcqRel,
                Relaxed,
            );
        }
    }
}
