//! The shared memory through which the NCCL plugin hands timings to the agent.
//!
//! A ring is a sealed memory file of 64-bit words: a header, then [`CAPACITY`] records. Any number
//! of threads write without waiting, over the oldest record. The reader maps it read-only, keeps
//! its own position and counts what it missed, so neither side can hold up or corrupt the other.
//! Each record has a checksum over its position and contents, which exposes one that is torn,
//! unwritten or from another lap.
//!
//! The plugin sends the file's descriptor to the agent's socket in a datagram that holds [`HELLO`].

mod memory;
mod record;
mod status;
#[cfg(test)]
mod tests;

use memory::Memory;
pub use record::{Function, Record};
pub use status::{Gap, Lane, MAX_LANES, Off};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The datagram that carries a ring of this layout. Another layout needs another text.
pub const HELLO: &[u8] = b"laggard-ring-1";
/// The variable that names the agent's socket.
pub const SOCKET_VARIABLE: &str = "LAGGARD_TIMINGS_SOCKET";
/// Where the socket is otherwise.
pub const DEFAULT_SOCKET: &str = "/run/laggard/timings.sock";
/// How many records a ring holds.
pub const CAPACITY: u64 = 8192;

const RECORD_WORDS: usize = 8;
/// The header is the size of a record. Its first word counts the records ever begun, and
/// `status` has the others.
const WORDS: usize = RECORD_WORDS * (1 + CAPACITY as usize);

/// Why a ring cannot be made or read.
#[derive(Debug, thiserror::Error)]
pub enum RingError {
    #[error("the file is not a sealed memory file of a ring's size")]
    NotARing,
    #[error(transparent)]
    System(#[from] rustix::io::Errno),
}

fn slot(words: &[AtomicU64], position: u64) -> &[AtomicU64] {
    &words[RECORD_WORDS * (1 + (position % CAPACITY) as usize)..][..RECORD_WORDS]
}

fn checksum(position: u64, contents: &[u64]) -> u64 {
    let mix =
        |sum: u64, word: &u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29);
    contents.iter().fold(mix(1, &position), mix) | 1
}

/// The plugin's end.
pub struct Writer {
    memory: Memory,
    file: OwnedFd,
}

impl Writer {
    pub fn create() -> Result<Self, RingError> {
        let (memory, file) = Memory::create()?;
        Ok(Writer { memory, file })
    }

    /// Says which GPU the ring is for. A reader looks once, so this comes before the first offer.
    pub fn set_lane(&self, lane: Lane) {
        lane.write(self.memory.words());
    }

    /// Says that no more records will come, and why.
    pub fn turn_off(&self, off: Off) {
        status::write_off(self.memory.words(), off);
    }

    /// Counts a call for which no record will come.
    #[inline]
    pub fn count_gap(&self, gap: Gap) {
        self.memory.words()[gap.word()].fetch_add(1, Relaxed);
    }

    /// How many such calls there have been.
    pub fn gaps(&self, gap: Gap) -> u64 {
        self.memory.words()[gap.word()].load(Relaxed)
    }

    /// Takes no lock, allocates nothing and makes no system call.
    #[inline]
    pub fn push(&self, record: &Record) {
        let words = self.memory.words();
        let position = words[0].fetch_add(1, Relaxed);
        let (contents, slot) = (record.encode(), slot(words, position));
        for (word, value) in slot[1..].iter().zip(contents) {
            word.store(value, Relaxed);
        }
        slot[0].store(checksum(position, &contents), Relaxed);
    }
}

impl AsFd for Writer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// The agent's end, which believes nothing that it reads.
pub struct Reader {
    memory: Memory,
    next: u64,
    /// How many records had been begun at the last drain. They have had time to be finished.
    overdue: u64,
}

impl Reader {
    /// Starts at the oldest record that the ring still holds.
    pub fn open(file: impl AsFd) -> Result<Self, RingError> {
        Ok(Reader { memory: Memory::open(file.as_fd())?, next: 0, overdue: 0 })
    }

    pub fn lane(&self) -> Lane {
        Lane::read(self.memory.words())
    }

    pub fn off(&self) -> Option<Off> {
        status::read_off(self.memory.words())
    }

    /// How many calls of this kind have had no record.
    pub fn gaps(&self, gap: Gap) -> u64 {
        self.memory.words()[gap.word()].load(Relaxed)
    }

    /// Appends at most [`CAPACITY`] new records, and returns how many were lost.
    pub fn drain(&mut self, records: &mut Vec<Record>) -> u64 {
        let words = self.memory.words();
        let begun = words[0].load(Relaxed);
        let oldest = begun.saturating_sub(CAPACITY);
        let mut lost = oldest.saturating_sub(self.next);
        self.next = self.next.clamp(oldest, begun);
        while self.next < begun {
            let slot = slot(words, self.next);
            let contents = std::array::from_fn(|index| slot[index + 1].load(Relaxed));
            if slot[0].load(Relaxed) == checksum(self.next, &contents) {
                records.push(Record::decode(contents));
            } else if self.next < self.overdue {
                lost += 1;
            } else {
                break;
            }
            self.next += 1;
        }
        self.overdue = begun;
        lost
    }
}
