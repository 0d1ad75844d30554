//! The messages that agents send, as protobuf. Tags are never reused or renumbered.

use crate::sample::{JobRef, Op, ProcessId};
use prost::Message;

/// One push: a host's reports, oldest first.
#[derive(Clone, PartialEq, Message)]
pub struct Batch {
    #[prost(message, required, tag = "1")]
    pub host: Host,
    /// The host's clock when the batch left, from which the analyzer tells each report's age.
    #[prost(double, tag = "2")]
    pub sent_s: f64,
    #[prost(message, repeated, tag = "3")]
    pub reports: Vec<Report>,
}

/// Who is speaking. An empty text is unknown.
#[derive(Clone, PartialEq, Eq, Message)]
pub struct Host {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Empty means `default`.
    #[prost(string, tag = "2")]
    pub cluster: String,
    #[prost(string, tag = "3")]
    pub instance_id: String,
    #[prost(string, tag = "4")]
    pub project: String,
    #[prost(string, tag = "5")]
    pub zone: String,
    #[prost(string, tag = "6")]
    pub physical_host: String,
    /// What the host shares with others, such as its switch or block.
    #[prost(btree_map = "string, string", tag = "7")]
    pub topology: std::collections::BTreeMap<String, String>,
    /// Where Prometheus can scrape the agent, as `HOST:PORT`.
    #[prost(string, tag = "8")]
    pub metrics_address: String,
}

/// What one host saw in a few seconds.
#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(double, tag = "1")]
    pub start_s: f64,
    #[prost(double, tag = "2")]
    pub end_s: f64,
    #[prost(message, repeated, tag = "3")]
    pub jobs: Vec<Job>,
    #[prost(message, repeated, tag = "4")]
    pub gpus: Vec<Gpu>,
    #[prost(message, repeated, tag = "5")]
    pub ports: Vec<Port>,
    /// The share of processor time that was stolen.
    #[prost(float, optional, tag = "6")]
    pub cpu_steal: Option<f32>,
    /// The share of time in which some task waited for a processor.
    #[prost(float, optional, tag = "7")]
    pub cpu_pressure: Option<f32>,
    /// Bytes a second through the busiest port.
    #[prost(message, optional, tag = "8")]
    pub port_wave: Option<Wave>,
}

/// A job's share of a host.
#[derive(Clone, PartialEq, Message)]
pub struct Job {
    #[prost(string, tag = "1")]
    pub id: String,
    #[prost(uint32, tag = "2")]
    pub attempt: u32,
    /// Every process that is alive, whether or not it made a call.
    #[prost(message, repeated, tag = "3")]
    pub ranks: Vec<Rank>,
    /// The indices of its GPUs.
    #[prost(uint32, repeated, tag = "4")]
    pub gpus: Vec<u32>,
    /// The activity of one of those GPUs.
    #[prost(message, optional, tag = "5")]
    pub gpu_wave: Option<Wave>,
}

impl Job {
    pub fn reference(&self) -> JobRef {
        JobRef { id: self.id.as_str().into(), attempt: self.attempt }
    }
}

/// One process's calls.
#[derive(Clone, PartialEq, Message)]
pub struct Rank {
    /// The rank within the job, or the PID if `is_pid`.
    #[prost(uint32, tag = "1")]
    pub number: u32,
    #[prost(bool, tag = "2")]
    pub is_pid: bool,
    #[prost(uint32, optional, tag = "3")]
    pub gpu: Option<u32>,
    #[prost(message, repeated, tag = "4")]
    pub tracks: Vec<Track>,
    /// The ranks with which it both sends and receives: its neighbours in a pipeline.
    #[prost(message, repeated, tag = "5")]
    pub neighbours: Vec<Neighbour>,
    /// Groups in which it exchanges all to all, as experts do.
    #[prost(fixed64, repeated, tag = "6")]
    pub all_to_all_groups: Vec<u64>,
    /// Seconds from the end of its last finished call to the end of the report.
    #[prost(float, tag = "7")]
    pub quiet_s: f32,
    /// The oldest call that it has entered and not finished for some seconds.
    #[prost(message, optional, tag = "8")]
    pub stuck_in: Option<Position>,
    /// The latest call of each stream. Sent only by a rank that has gone quiet, or has a
    /// [`Hook::open_call`].
    #[prost(message, repeated, tag = "9")]
    pub reached: Vec<Position>,
    /// Whether sequence numbers have shown calls to be missing.
    #[prost(bool, tag = "10")]
    pub lossy: bool,
    /// Calls that have no start times.
    #[prost(message, repeated, tag = "11")]
    pub durations: Vec<Durations>,
    /// Changes when the rank's pattern of communication does. Zero until that is known.
    #[prost(fixed32, tag = "12")]
    pub pattern: u32,
    /// How fast its large calls ran, for each group and each peer of sends and receives.
    #[prost(message, repeated, tag = "13")]
    pub transfers: Vec<Transfer>,
    /// The name of the group of `stuck_in`, where the source gave one.
    #[prost(string, tag = "14")]
    pub stuck_in_group: String,
    /// Why its calls cannot be timed. Such a rank sends only its number and GPU.
    #[prost(enumeration = "Untimed", tag = "15")]
    pub untimed: i32,
    /// Set when its calls come from the PyTorch hook. Its tracks then count the optimizer's steps.
    #[prost(message, optional, boxed, tag = "16")]
    pub hook: Option<Box<Hook>>,
}

/// What the PyTorch hook sees besides calls. It times a call for as long as training waits for it.
#[derive(Clone, PartialEq, Message)]
pub struct Hook {
    /// The steps that ended in the report's time, and the seconds that the host spent in them.
    #[prost(float, tag = "1")]
    pub steps: f32,
    #[prost(float, tag = "2")]
    pub loader_s: f32,
    #[prost(float, tag = "3")]
    pub collection_s: f32,
    #[prost(float, tag = "4")]
    pub checkpoint_s: f32,
    /// Whether some calls run on a GPU stream of their own, where they may hide compute.
    #[prost(bool, tag = "5")]
    pub overlaps: bool,
    /// The oldest call that it has entered and not finished, however lately, and its size.
    #[prost(message, optional, tag = "6")]
    pub open_call: Option<Position>,
    #[prost(uint64, optional, tag = "7")]
    pub open_bytes: Option<u64>,
    /// Whether that call raised an error, or the process exited in it.
    #[prost(bool, tag = "8")]
    pub has_failed: bool,
    /// Whether the training thread is moving, or writing a checkpoint, while no call finishes.
    #[prost(bool, tag = "9")]
    pub is_busy: bool,
    /// That thread's Python frames then, one a line and innermost first.
    #[prost(string, tag = "10")]
    pub stack: String,
}

/// Why some of a rank's time in calls is not known, and would pass for compute.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, prost::Enumeration)]
#[repr(i32)]
#[non_exhaustive]
pub enum Untimed {
    No = 0,
    /// The library gives other calls' times.
    StaleTimes = 1,
    /// Some calls run with no event.
    UnseenCalls = 2,
    /// The source has turned itself off, to spare the job.
    SourceOff = 3,
}

impl Rank {
    pub fn id(&self) -> ProcessId {
        if self.is_pid { ProcessId::Pid(self.number) } else { ProcessId::Rank(self.number) }
    }
}

/// A rank's time, cut into consecutive rows of one step each, or of several short ones.
///
/// A row is known by the number of the group's last call in it, so members' rows line up with no
/// clock. Times are in microseconds, and the lists from `spans` to `calls` have one entry a row.
#[derive(Clone, PartialEq, Message)]
pub struct Track {
    #[prost(fixed64, tag = "1")]
    pub group: u64,
    #[prost(enumeration = "Op", tag = "2")]
    pub op: i32,
    #[prost(uint32, optional, tag = "3")]
    pub group_size: Option<u32>,
    /// How far `seq` rises in one step. Zero until that is known.
    #[prost(uint32, tag = "4")]
    pub seqs_per_step: u32,
    /// How far `seq` rises in one row, when no call is missing.
    #[prost(uint32, tag = "5")]
    pub stride: u32,
    /// The call at whose end the first row starts.
    #[prost(uint64, tag = "6")]
    pub from_seq: u64,
    /// Seconds from the end of the last row to the end of the report.
    #[prost(float, tag = "7")]
    pub age_s: f32,
    /// How far `seq` rose.
    #[prost(uint32, repeated, tag = "8")]
    pub spans: Vec<u32>,
    /// Time outside any call.
    #[prost(uint64, repeated, tag = "9")]
    pub own_us: Vec<u64>,
    /// Time in the other collectives.
    #[prost(uint64, repeated, tag = "10")]
    pub collective_us: Vec<u64>,
    /// Time in sends, receives and all-to-all exchanges.
    #[prost(uint64, repeated, tag = "11")]
    pub exchange_us: Vec<u64>,
    /// Calls of any kind.
    #[prost(uint32, repeated, tag = "12")]
    pub calls: Vec<u32>,
    /// The rows that `places` describes, by index. Release 0.1.0 sends none.
    #[prost(uint32, repeated, tag = "13")]
    pub place_rows: Vec<u32>,
    /// For each of those rows, 8 gaps and then 8 arrivals as little-endian `uint16`. See [`Places`].
    #[prost(bytes = "vec", tag = "14")]
    pub places: Vec<u8>,
    /// Equal on ranks whose steps have the same calls, and so the same places. It is
    /// [`Places::NO_LAYOUT`] where no row has places, and zero from release 0.1.0.
    #[prost(fixed32, tag = "15")]
    pub layout: u32,
}

/// Where in a step a rank computes, in 65,535ths of the row's time.
///
/// A place is the way to a large call. The first [`Places::SINGLE`] lead to one call each, starting
/// from the end of the step before. The others share the remaining calls evenly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Places {
    /// The time outside any call.
    pub gaps: [u16; Places::COUNT],
    /// The time from the start of the step until the place's last call starts.
    pub arrivals: [u16; Places::COUNT],
}

impl Places {
    pub const COUNT: usize = 8;
    pub const SINGLE: usize = 4;
    pub const NO_LAYOUT: u32 = 1;
    pub const BYTES: usize = 4 * Places::COUNT;

    /// The gaps and then the arrivals, little-endian.
    pub fn to_bytes(self) -> impl Iterator<Item = u8> {
        self.gaps.into_iter().chain(self.arrivals).flat_map(u16::to_le_bytes)
    }

    pub fn from_bytes(bytes: &[u8; Places::BYTES]) -> Places {
        let number = |at: usize| u16::from_le_bytes([bytes[2 * at], bytes[2 * at + 1]]);
        Places {
            gaps: std::array::from_fn(number),
            arrivals: std::array::from_fn(|place| number(Places::COUNT + place)),
        }
    }
}

/// The quickest of a rank's large calls in one group, or with one peer, in a report's time.
///
/// The member that arrives last waits for nobody, so the best rate among members is the link's.
/// For receives it is the rate of all together, and may be too high: data can arrive before the call.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Transfer {
    #[prost(fixed64, tag = "1")]
    pub group: u64,
    /// The kind of call that moves most bytes there.
    #[prost(enumeration = "Op", tag = "2")]
    pub op: i32,
    /// The other end of a send or receive: a rank of the group if `group_rank` is set, else of the job.
    #[prost(uint32, optional, tag = "3")]
    pub peer: Option<u32>,
    #[prost(uint32, optional, tag = "4")]
    pub group_rank: Option<u32>,
    #[prost(uint32, optional, tag = "5")]
    pub group_size: Option<u32>,
    /// The size of the largest such call.
    #[prost(float, tag = "6")]
    pub call_bytes: f32,
    #[prost(float, tag = "7")]
    pub bytes_per_s: f32,
    /// Over all kinds of call there, in the latest step.
    #[prost(float, tag = "8")]
    pub step_bytes: f32,
}

impl Transfer {
    /// What tells it from the rank's other transfers: its group, its peer and whether it receives.
    pub fn link(&self) -> (u64, Option<u32>, bool) {
        (self.group, self.peer, self.op == i32::from(Op::Recv))
    }
}

/// The other end of a pipeline link, numbered as [`Transfer::peer`] is.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
pub struct Neighbour {
    #[prost(fixed64, tag = "1")]
    pub group: u64,
    #[prost(uint32, tag = "2")]
    pub peer: u32,
    #[prost(uint32, optional, tag = "3")]
    pub group_rank: Option<u32>,
}

/// One call's place in its stream.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub struct Position {
    #[prost(fixed64, tag = "1")]
    pub group: u64,
    #[prost(enumeration = "Op", tag = "2")]
    pub op: i32,
    #[prost(uint64, tag = "3")]
    pub seq: u64,
}

/// A sample of one stream's calls. All members of a group tend to pick the same ones.
#[derive(Clone, PartialEq, Message)]
pub struct Durations {
    #[prost(fixed64, tag = "1")]
    pub group: u64,
    #[prost(enumeration = "Op", tag = "2")]
    pub op: i32,
    #[prost(uint32, optional, tag = "3")]
    pub peer: Option<u32>,
    #[prost(uint64, repeated, tag = "4")]
    pub seqs: Vec<u64>,
    #[prost(uint64, repeated, tag = "5")]
    pub durations_us: Vec<u64>,
}

/// One GPU over the report's time. Levels are means, and shares run from 0 to 1.
#[derive(Clone, PartialEq, Message)]
pub struct Gpu {
    #[prost(uint32, tag = "1")]
    pub index: u32,
    #[prost(string, tag = "2")]
    pub uuid: String,
    #[prost(string, tag = "3")]
    pub model: String,
    #[prost(float, optional, tag = "4")]
    pub utilization: Option<f32>,
    #[prost(float, optional, tag = "5")]
    pub sm_active: Option<f32>,
    #[prost(float, optional, tag = "6")]
    pub tensor_active: Option<f32>,
    #[prost(float, optional, tag = "7")]
    pub power_w: Option<f32>,
    /// The share of time in which it computed, by the best of its waveforms.
    #[prost(float, optional, tag = "8")]
    pub computing: Option<f32>,
    /// The SM clock while it computed.
    #[prost(float, optional, tag = "9")]
    pub loaded_clock_mhz: Option<f32>,
    #[prost(float, optional, tag = "10")]
    pub thermal_throttle: Option<f32>,
    /// The share of time under the power brake or another hardware slowdown.
    #[prost(float, optional, tag = "11")]
    pub power_brake: Option<f32>,
    #[prost(float, optional, tag = "12")]
    pub temperature_c: Option<f32>,
    #[prost(uint32, optional, tag = "13")]
    pub pcie_generation: Option<u32>,
    #[prost(uint32, optional, tag = "14")]
    pub pcie_width: Option<u32>,
    #[prost(float, optional, tag = "15")]
    pub pcie_replays_per_s: Option<f32>,
    #[prost(float, optional, tag = "16")]
    pub nvlink_errors_per_s: Option<f32>,
    #[prost(float, optional, tag = "17")]
    pub ecc_errors_per_s: Option<f32>,
    /// The distinct XID errors that it raised.
    #[prost(uint32, repeated, tag = "18")]
    pub xids: Vec<u32>,
    /// The longest time for which it has had no kernel to run.
    #[prost(float, optional, tag = "19")]
    pub longest_idle_s: Option<f32>,
}

/// One network port over the report's time.
#[derive(Clone, PartialEq, Message)]
pub struct Port {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(float, optional, tag = "2")]
    pub tx_bytes_per_s: Option<f32>,
    #[prost(float, optional, tag = "3")]
    pub rx_bytes_per_s: Option<f32>,
    #[prost(float, optional, tag = "4")]
    pub link_rate_bps: Option<f32>,
    #[prost(float, optional, tag = "5")]
    pub errors_per_s: Option<f32>,
    #[prost(float, optional, tag = "6")]
    pub congestion_per_s: Option<f32>,
    /// Ticks in which it had data and could not send. A tick's length depends on the hardware.
    #[prost(float, optional, tag = "7")]
    pub transmit_wait_per_s: Option<f32>,
}

/// A signal at its own sampling times, from which the analyzer estimates the step time.
#[derive(Clone, PartialEq, Message)]
pub struct Wave {
    /// The time of the sample before the first.
    #[prost(double, tag = "1")]
    pub start_s: f64,
    /// Milliseconds from each sample to the next.
    #[prost(uint32, repeated, tag = "2")]
    pub intervals_ms: Vec<u32>,
    /// One byte for each sample: 255 stands for `full_scale`.
    #[prost(bytes = "vec", tag = "3")]
    pub levels: Vec<u8>,
    #[prost(float, tag = "4")]
    pub full_scale: f32,
    /// Whether each sample is a reading at one instant rather than the mean over its interval.
    #[prost(bool, tag = "5")]
    pub instantaneous: bool,
}
