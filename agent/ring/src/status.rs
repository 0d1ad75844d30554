//! What a ring's header says besides how many records there are. Release 0.1.0 leaves it all zero.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

const OFF: usize = 1;
const UNTRUSTED: usize = 2;
const UNSEEN: usize = 3;
const LANE: usize = 4;
const GPU_HIGH: usize = 5;
const GPU_LOW: usize = 6;

/// The most GPUs, and so rings, that one process can have.
pub const MAX_LANES: usize = 32;

/// Why the plugin asks NCCL for no events. The numbers are part of the ring's layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Off {
    OldNccl = 1,
    Rccl = 2,
    SharedMemory = 3,
    /// A reason of a later release.
    Other = 255,
}

impl Off {
    /// The reason and its remedy, for the job's log and the agent's status.
    pub fn explain(self) -> &'static str {
        match self {
            Off::OldNccl => {
                "with kernel events on, NCCL 2.27 fails on uneven all-to-alls. Use NCCL 2.28.3 or \
                 later, or set LAGGARD_NCCL_KERNEL_EVENTS=1 for a job that has no all-to-all"
            }
            Off::Rccl => {
                "RCCL's timer counts ticks of a length that it does not give, and some of its \
                 kernels have no events. Use another source of timings"
            }
            Off::SharedMemory => {
                "/dev/shm lacks room. Kernel events take 32 MiB there for each communicator of each \
                 rank, and NCCL crashes without it. Give the container more shared memory"
            }
            Off::Other => "the job's log says why",
        }
    }
}

/// A call whose time on the GPU is not in the ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gap {
    /// NCCL gives other calls' times for its communicator.
    Untrusted,
    /// It ran with no kernel event.
    Unseen,
}

impl Gap {
    pub const ALL: [Gap; 2] = [Gap::Untrusted, Gap::Unseen];

    /// What causes it, for the job's log and the agent's status.
    pub fn explain(self) -> &'static str {
        match self {
            Gap::Untrusted => {
                "NCCL gives stale times for a communicator, as it does after an all-to-all that \
                 includes the rank itself, or where CUDA graphs and eager calls are mixed"
            }
            Gap::Unseen => "some collectives have no kernel events, as on symmetric memory",
        }
    }

    pub(crate) fn word(self) -> usize {
        match self {
            Gap::Untrusted => UNTRUSTED,
            Gap::Unseen => UNSEEN,
        }
    }
}

/// Which of a process's GPUs a ring is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lane {
    /// Counts the process's GPUs, in the order in which NCCL first used them.
    pub number: u8,
    /// The GPU's UUID, if the driver gave it.
    pub gpu: Option<u128>,
}

impl Lane {
    pub(crate) fn write(self, header: &[AtomicU64]) {
        let gpu = self.gpu.unwrap_or(0);
        header[LANE].store(self.number.into(), Relaxed);
        header[GPU_HIGH].store((gpu >> 64) as u64, Relaxed);
        header[GPU_LOW].store(gpu as u64, Relaxed);
    }

    pub(crate) fn read(header: &[AtomicU64]) -> Self {
        let [number, high, low] = [LANE, GPU_HIGH, GPU_LOW].map(|at| header[at].load(Relaxed));
        let gpu = u128::from(high) << 64 | u128::from(low);
        Lane { number: (number % MAX_LANES as u64) as u8, gpu: (gpu != 0).then_some(gpu) }
    }
}

pub(crate) fn write_off(header: &[AtomicU64], off: Off) {
    header[OFF].store(off as u64, Relaxed);
}

pub(crate) fn read_off(header: &[AtomicU64]) -> Option<Off> {
    let number = header[OFF].load(Relaxed);
    let known = [Off::OldNccl, Off::Rccl, Off::SharedMemory];
    (number != 0).then(|| known.into_iter().find(|&off| off as u64 == number).unwrap_or(Off::Other))
}
