//! Raw measurements. Times are seconds on the host's own clock, and `None` means not measured.

use std::sync::Arc;

/// One attempt of one job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct JobRef {
    /// The scheduler's id for the job.
    pub id: Arc<str>,
    /// Rises each time the job restarts.
    pub attempt: u32,
}

/// A training process. Its job and `id` tell it from the host's other processes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Process {
    pub job: JobRef,
    pub id: ProcessId,
}

/// The rank within the whole job where that is known, else the PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum ProcessId {
    Rank(u32),
    Pid(u32),
}

/// The kind of a communication call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, prost::Enumeration)]
#[repr(i32)]
pub enum Op {
    Other = 0,
    AllReduce = 1,
    ReduceScatter = 2,
    AllGather = 3,
    AllToAll = 4,
    Broadcast = 5,
    Reduce = 6,
    Gather = 7,
    Scatter = 8,
    Barrier = 9,
    Send = 10,
    Recv = 11,
}

/// Longer spellings come before those that they start with.
const OP_NAMES: [(Op, &str); 11] = [
    (Op::AllReduce, "all_reduce"),
    (Op::ReduceScatter, "reduce_scatter"),
    (Op::AllGather, "all_gather"),
    (Op::AllToAll, "all_to_all"),
    (Op::Broadcast, "broadcast"),
    (Op::Reduce, "reduce"),
    (Op::Gather, "gather"),
    (Op::Scatter, "scatter"),
    (Op::Barrier, "barrier"),
    (Op::Send, "send"),
    (Op::Recv, "recv"),
];

impl Op {
    /// Reads any library's spelling, such as `all_reduce`, `AllReduce` or `_allgather_base`.
    pub fn parse(name: &str) -> Op {
        fn letters(text: &str) -> impl Iterator<Item = u8> {
            text.bytes().filter(u8::is_ascii_alphabetic).map(|b| b.to_ascii_lowercase())
        }
        let starts_with = |known: &str| {
            let mut given = letters(name);
            letters(known).all(|letter| given.next() == Some(letter))
        };
        OP_NAMES.iter().find(|(_, known)| starts_with(known)).map_or(Op::Other, |(op, _)| *op)
    }

    /// The spelling of the timings table.
    pub fn name(self) -> &'static str {
        OP_NAMES.iter().find(|(op, _)| *op == self).map_or("other", |(_, name)| name)
    }

    /// Whether the call joins two ranks rather than a whole group.
    pub fn is_point_to_point(self) -> bool {
        matches!(self, Op::Send | Op::Recv)
    }
}

/// The 64-bit FNV-1a hash of a communicator's name, which every host and release computes alike.
pub fn group_id(name: &str) -> u64 {
    name.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// One communication call of one process.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    /// The communicator: NCCL's id, or [`group_id`] of its name.
    pub group: u64,
    pub op: Op,
    pub seq: u64,
    pub bytes: Option<u64>,
    /// The other end of a send or receive: a rank of the communicator when `group_rank` is set,
    /// else a rank of the job.
    pub peer: Option<u32>,
    /// The caller's rank within the communicator.
    pub group_rank: Option<u32>,
    pub group_size: Option<u32>,
    pub timing: Timing,
}

/// What is known of when a call ran. Durations include waiting for other ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timing {
    /// Entered and not finished. A later call with the same identity finishes it.
    Entered {
        start_s: f64,
    },
    Finished {
        start_s: f64,
        duration_s: f64,
    },
    /// Finished at some time before `seen_s`, from a source that has no start times.
    DurationOnly {
        seen_s: f64,
        duration_s: f64,
    },
}

impl Timing {
    /// The earliest time at which a live source could have told of this.
    pub fn known_at_s(self) -> f64 {
        match self {
            Timing::Entered { start_s } => start_s,
            Timing::Finished { start_s, duration_s } => start_s + duration_s,
            Timing::DurationOnly { seen_s, .. } => seen_s,
        }
    }
}

/// Which GPU sits at an index, and whose it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuIdentity {
    pub uuid: Option<String>,
    pub model: Option<String>,
    /// The job that runs on it. Without one it counts towards the host's job, if that is set.
    pub job: Option<JobRef>,
    /// The process of that job that uses it.
    pub process: Option<ProcessId>,
}

/// What is read from a GPU about ten times a second.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuSample {
    pub time_s: f64,
    pub power_w: Option<f32>,
    pub sm_clock_mhz: Option<f32>,
    /// From 0 to 1, like the two activities.
    pub utilization: Option<f32>,
    /// The mean since the sample before.
    pub sm_active: Option<f32>,
    /// The mean since the sample before.
    pub tensor_active: Option<f32>,
    /// NVML's mask, as files and earlier programs give it: see [`throttle`]. Other sources leave it
    /// out, and give a [`Throttling`] to [`crate::Summariser::gpu_with_throttling`].
    pub throttle_reasons: Option<u64>,
}

/// What holds a GPU's clock down, of any vendor. A power cap is by design, and is not here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttling {
    pub thermal: bool,
    /// The power brake, or a slowdown by the hardware that is not for heat.
    pub braked: bool,
}

impl Throttling {
    pub fn from_nvml(mask: u64) -> Self {
        let thermal = mask & (throttle::SOFTWARE_THERMAL | throttle::HARDWARE_THERMAL) != 0;
        let slowed = mask & throttle::HARDWARE_SLOWDOWN != 0;
        Throttling { thermal, braked: mask & throttle::POWER_BRAKE != 0 || (slowed && !thermal) }
    }
}

/// Bits of NVML's mask of clock event reasons.
pub mod throttle {
    pub const SOFTWARE_POWER_CAP: u64 = 0x4;
    pub const HARDWARE_SLOWDOWN: u64 = 0x8;
    pub const SOFTWARE_THERMAL: u64 = 0x20;
    pub const HARDWARE_THERMAL: u64 = 0x40;
    pub const POWER_BRAKE: u64 = 0x80;
}

/// What is read from a GPU every few seconds. Counts and times are cumulative.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct GpuHealth {
    pub time_s: f64,
    pub temperature_c: Option<f32>,
    pub thermal_throttle_s: Option<f64>,
    pub power_brake_s: Option<f64>,
    pub pcie_generation: Option<u32>,
    pub pcie_width: Option<u32>,
    pub pcie_replays: Option<u64>,
    pub nvlink_errors: Option<u64>,
    pub ecc_errors: Option<u64>,
}

/// One reading of a network port. Counts are cumulative, and may be read at different rates.
///
/// Ticks of `port_xmit_wait` are no events: they go to [`crate::Summariser::port_transmit_wait`].
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct PortSample {
    pub time_s: f64,
    pub tx_bytes: Option<u64>,
    pub rx_bytes: Option<u64>,
    /// Zero for a port that is down.
    pub link_rate_bps: Option<f64>,
    pub errors: Option<u64>,
    pub congestion_events: Option<u64>,
}

/// One reading of the host's processors. Times are cumulative.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CpuSample {
    pub time_s: f64,
    /// Stolen time, divided by the number of processors.
    pub steal_s: Option<f64>,
    /// Time in which some task waited for a processor.
    pub pressure_s: Option<f64>,
}
