//! Parsers for timings that come as one JSON object a line.

mod comma;
mod inspector;
mod note;
mod scalar;
#[cfg(test)]
mod tests;
mod timings;

use crate::sample::{Call, Op, ProcessId};
pub use note::Note;
use serde::Deserialize;
use serde::de::IgnoredAny;

/// The longest line that a reader needs to hold. CoMMA's reach 100 kB when it traces proxy steps.
pub const MAX_LINE_BYTES: usize = 4 << 20;
/// The most pairs of peer and direction that are counted in one file.
const MAX_EXCHANGES: usize = 65_536;

/// A call, and whatever its line says of who made it.
#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub host: Option<String>,
    pub job: Option<String>,
    pub attempt: Option<u32>,
    /// Within the whole job.
    pub rank: Option<u32>,
    pub pid: Option<u32>,
    pub call: Call,
}

impl Record {
    /// The rank where the line has one, else the PID.
    pub fn process_id(&self) -> Option<ProcessId> {
        self.rank.map(ProcessId::Rank).or(self.pid.map(ProcessId::Pid))
    }

    fn anonymous(call: Call) -> Self {
        Record { host: None, job: None, attempt: None, rank: None, pid: None, call }
    }
}

/// A [`Record`], with what only a line of timings columns can say besides.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Annotated {
    pub record: Record,
    /// The training step that the call belongs to.
    pub step: Option<u64>,
    /// The name from which the call's `group` was made.
    pub group_name: Option<String>,
}

impl From<Record> for Annotated {
    fn from(record: Record) -> Self {
        Annotated { record, step: None, group_name: None }
    }
}

/// Why a line gives no call.
#[derive(Debug, thiserror::Error)]
pub enum LineError {
    #[error("{}", json_fault(.0))]
    Json(#[from] serde_json::Error),
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("`{0}` must be {1}")]
    Invalid(&'static str, &'static str),
}

/// serde_json's message counts lines within our one line, which would mislead.
fn json_fault(error: &serde_json::Error) -> String {
    let text = error.to_string();
    let cause = text.rsplit_once(" at line ").map_or(&*text, |(cause, _)| cause);
    format!("bad JSON at column {}: {cause}", error.column())
}

/// Who wrote a file of JSON lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// The columns of the timings table, as the timings socket takes them.
    Timings,
    /// NVIDIA's NCCL Inspector.
    Inspector,
    /// Google's CoMMA, with `NCCL_PROFILER_LATENCY_FILE`. It names no host and no process.
    Comma,
}

impl Format {
    /// The format of a line, if the line shows it. Not every line of a file does.
    pub fn of(line: &[u8]) -> Option<Format> {
        #[derive(Deserialize)]
        struct Keys {
            coll_perf: Option<IgnoredAny>,
            p2p_perf: Option<IgnoredAny>,
            dump_stats: Option<IgnoredAny>,
            comm_hash: Option<IgnoredAny>,
            ph: Option<IgnoredAny>,
            op: Option<IgnoredAny>,
            start_s: Option<IgnoredAny>,
        }
        let keys: Keys = object(line).ok()?;
        let inspector = keys.coll_perf.or(keys.p2p_perf).or(keys.dump_stats);
        (inspector.map(|_| Format::Inspector))
            .or(keys.comm_hash.and(keys.ph).map(|_| Format::Comma))
            .or(keys.op.and(keys.start_s).map(|_| Format::Timings))
    }
}

/// Parses one line of the timings socket.
pub fn parse_timings(line: &[u8]) -> Result<Record, LineError> {
    parse_timings_annotated(line).map(|line| line.record)
}

/// The same, with the line's step and the name of its group.
pub fn parse_timings_annotated(line: &[u8]) -> Result<Annotated, LineError> {
    timings::parse(line)
}

/// Parses the lines of one file, in order.
///
/// It has a memory because newer Inspectors name the process once for many calls, and because
/// neither plugin numbers sends and receives for each peer.
#[derive(Default)]
pub struct Parser {
    format: Option<Format>,
    dump: inspector::Dump,
    exchanges: foldhash::HashMap<Exchange, u64>,
    sends: u64,
    receives: u64,
}

/// A PID, group, the caller's rank in it, a direction and a peer.
type Exchange = (Option<u32>, u64, Option<u32>, Op, Option<u32>);

impl Parser {
    /// The format, once a line has shown it.
    pub fn format(&self) -> Option<Format> {
        self.format
    }

    /// Whether most receives have no line. CoMMA keeps a tenth unless it is told otherwise, and the
    /// others' waiting would pass for compute.
    pub fn misses_receives(&self) -> bool {
        /// A pipeline's first stage sends once for each stage before it receives anything.
        const WARM_UP_SENDS: u64 = 64;
        self.format == Some(Format::Comma) && self.sends > 2 * self.receives + WARM_UP_SENDS
    }

    /// Gives `None` for a sound line that times no call, such as a blank one or a proxy event.
    pub fn parse(&mut self, line: &[u8]) -> Result<Option<Record>, LineError> {
        Ok(self.parse_annotated(line)?.map(|line| line.record))
    }

    /// The same, with the line's step and the name of its group.
    pub fn parse_annotated(&mut self, line: &[u8]) -> Result<Option<Annotated>, LineError> {
        if line.trim_ascii().is_empty() {
            return Ok(None);
        }
        self.format = self.format.or_else(|| Format::of(line));
        let record = match self.format {
            None => object::<IgnoredAny>(line).map(|_| None)?,
            Some(Format::Timings) => return timings::parse(line).map(Some),
            Some(Format::Inspector) => inspector::parse(line, &mut self.dump)?,
            Some(Format::Comma) => comma::parse(line)?,
        };
        Ok(record.and_then(|record| self.numbered(record)).map(Annotated::from))
    }

    fn numbered(&mut self, mut record: Record) -> Option<Record> {
        let call = &mut record.call;
        self.sends += u64::from(call.op == Op::Send);
        self.receives += u64::from(call.op == Op::Recv);
        if call.op.is_point_to_point() {
            let key = (record.pid, call.group, call.group_rank, call.op, call.peer);
            if self.exchanges.len() >= MAX_EXCHANGES && !self.exchanges.contains_key(&key) {
                return None;
            }
            call.seq = *self.exchanges.entry(key).and_modify(|seq| *seq += 1).or_default();
        }
        Some(record)
    }
}

/// Serde would also read a struct from an array, by position.
fn object<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T, LineError> {
    match line.trim_ascii_start().first() {
        Some(b'{') => Ok(serde_json::from_slice(line)?),
        _ => Err(LineError::Invalid("the line", "a JSON object")),
    }
}
