//! The process's communicators. Nothing here is ever freed, so a late callback finds no hole.

use crate::abi::Handle;
use crate::exchange::Exchange;
use crate::timers::Timers;
use crate::tracker::Origin;
use laggard_ring::Record;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

const MAX_COMMUNICATORS: usize = 1024;
const MAX_RANKS: u32 = 1 << 20;

/// A rank's place in a communicator.
#[derive(Clone, Copy)]
pub struct Membership {
    id: u64,
    rank: u32,
    pub size: u32,
}

impl Membership {
    pub fn new(id: u64, rank: i32, size: i32) -> Option<Self> {
        let (rank, size) = (u32::try_from(rank).ok()?, u32::try_from(size).ok()?);
        (rank < size && size <= MAX_RANKS).then_some(Membership { id, rank, size })
    }
}

pub struct Communicator {
    /// Rises at each opening and closing, so it is odd while in use.
    generation: AtomicU64,
    id: AtomicU64,
    rank: AtomicU32,
    size: AtomicU32,
    lane: AtomicU8,
    has_had_a_call: AtomicBool,
    /// The job's latest `ncclGroupStart` with a collective, and how many of those have no kernel yet.
    api_group: AtomicU64,
    unlaunched: AtomicU32,
    pub timers: Timers,
    pub exchange: Exchange,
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

    #[inline]
    pub fn lane(&self) -> u8 {
        self.lane.load(Relaxed)
    }

    /// For a call that is being enqueued. `context` is this communicator's.
    #[inline]
    pub fn origin(&self, context: Handle) -> Origin {
        Origin { context, lane: self.lane(), moment: self.timers.now() }
    }

    #[inline]
    pub fn note_use(&self) {
        self.has_had_a_call.store(true, Relaxed);
    }

    /// Notes a collective that the job asks for, and says whether an earlier one had no kernel
    /// event. NCCL launches a group's collectives before it takes the next group's.
    #[inline]
    pub fn asked_for(&self, api_group: Handle) -> bool {
        let is_next_group = self.api_group.swap(api_group, Relaxed) != api_group;
        let missed = is_next_group && self.unlaunched.swap(0, Relaxed) > 0;
        self.unlaunched.fetch_add(1, Relaxed);
        missed && self.size.load(Relaxed) > 1
    }

    #[inline]
    pub fn launched(&self) {
        let _ = self.unlaunched.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1));
    }

    /// The number of this send to, or receive from, `peer`.
    #[inline]
    pub fn count_exchange(&self, peer: u32, sends: bool) -> Option<u64> {
        let counts = self.exchanges.get()?.get(peer as usize)?;
        (peer < self.size.load(Relaxed))
            .then(|| counts[usize::from(sends)].fetch_add(1, Relaxed).into())
    }

    fn is_open(&self) -> bool {
        self.generation.load(Acquire) % 2 == 1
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
                    lane: AtomicU8::new(0),
                    has_had_a_call: AtomicBool::new(false),
                    api_group: AtomicU64::new(0),
                    unlaunched: AtomicU32::new(0),
                    // SAFETY: it is all atomics, for which zeros are valid.
                    timers: unsafe { std::mem::zeroed() },
                    // SAFETY: as above.
                    exchange: unsafe { std::mem::zeroed() },
                    exchanges: OnceLock::new(),
                }
            }; MAX_COMMUNICATORS],
        )
    }

    /// How many other members of the same communicator this process has.
    pub fn siblings(&self, member: Membership) -> usize {
        let open = self.0.iter().filter(|it| it.is_open()).map(Communicator::record);
        open.filter(|other| other.group == member.id && other.group_rank != member.rank).count()
    }

    /// How many of a lane's communicators will need a proxy, and have had no call yet.
    pub fn unused(&self, lane: u8) -> usize {
        let open = self.0.iter().filter(|it| it.is_open() && it.lane() == lane);
        open.filter(|it| it.size.load(Relaxed) > 1 && !it.has_had_a_call.load(Relaxed)).count()
    }

    /// Gives a context. One thread calls this at a time.
    pub fn open(&self, Membership { id, rank, size }: Membership, lane: u8) -> Option<Handle> {
        (0..).zip(&self.0).filter(|(_, it)| !it.is_open()).find_map(|(index, free)| {
            let zeros = || (0..size.next_power_of_two()).map(|_| Default::default()).collect();
            let counts = free.exchanges.get_or_init(zeros).get(..size as usize)?;
            counts.iter().flatten().for_each(|count| count.store(0, Relaxed));
            free.id.store(id, Relaxed);
            free.rank.store(rank, Relaxed);
            free.size.store(size, Relaxed);
            free.lane.store(lane, Relaxed);
            free.has_had_a_call.store(false, Relaxed);
            free.unlaunched.store(0, Relaxed);
            free.timers.reset();
            free.exchange.reset();
            let generation = free.generation.fetch_add(1, Release) + 1;
            Some(generation * MAX_COMMUNICATORS as u64 + index)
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
