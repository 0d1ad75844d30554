//! What a ring holds.

/// NCCL's names. A name keeps its place for ever, and the first stands for any other.
const FUNCTIONS: [&str; 11] = [
    "",
    "AllReduce",
    "AllGather",
    "ReduceScatter",
    "Broadcast",
    "Reduce",
    "Send",
    "Recv",
    "AlltoAll",
    "Gather",
    "Scatter",
];

/// One of NCCL's functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function(pub u8);

impl Function {
    pub const ALL_TO_ALL: Function = Function(8);

    #[inline]
    pub fn named(name: &[u8]) -> Self {
        Function(FUNCTIONS.iter().position(|known| known.as_bytes() == name).unwrap_or(0) as u8)
    }

    /// Empty if it is unknown.
    pub fn name(self) -> &'static str {
        FUNCTIONS.get(usize::from(self.0)).unwrap_or(&"")
    }
}

/// What is known of a call so far. A later record of the same call supersedes it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// NCCL's id for the communicator.
    pub group: u64,
    pub function: Function,
    /// Counts for each group and function, and for sends and receives for each peer as well.
    pub seq: u64,
    pub bytes: u64,
    /// The other end of a send or receive, as a rank of the communicator.
    pub peer: u32,
    pub group_rank: u32,
    pub group_size: u32,
    /// By the GPU's timer.
    pub start_ns: u64,
    /// `None` for a call that is still running.
    pub end_ns: Option<u64>,
}

impl Record {
    #[inline]
    pub(crate) fn encode(&self) -> [u64; 7] {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let kind = u32::from(self.end_ns.is_some()) << 8 | u32::from(self.function.0);
        [
            self.group,
            self.seq,
            self.bytes,
            self.start_ns,
            self.end_ns.unwrap_or(0),
            pair(self.peer, kind),
            pair(self.group_rank, self.group_size),
        ]
    }

    pub(crate) fn decode([group, seq, bytes, start_ns, end_ns, kind, place]: [u64; 7]) -> Self {
        Record {
            group,
            function: Function(kind as u8),
            seq,
            bytes,
            peer: (kind >> 32) as u32,
            group_rank: (place >> 32) as u32,
            group_size: place as u32,
            start_ns,
            end_ns: (kind & 1 << 8 != 0).then_some(end_ns),
        }
    }
}
