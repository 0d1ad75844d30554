//! A ring's mapping.

use crate::{RingError, WORDS};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

const BYTES: usize = WORDS * size_of::<u64>();
const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;

pub struct Memory(*mut AtomicU64);

// SAFETY: the mapping belongs to no thread, and is reached only as atomics.
unsafe impl Send for Memory {}
// SAFETY: as above.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn create() -> Result<(Self, OwnedFd), RingError> {
        let file =
            fs::memfd_create("laggard-ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // A shortage of memory must show now, not as a fault in a later write.
        fs::fallocate(&file, fs::FallocateFlags::empty(), 0, BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(file.as_fd(), ProtFlags::READ | ProtFlags::WRITE)?, file))
    }

    /// Refuses a file that could shrink, or that is of huge pages: reading either can raise SIGBUS.
    pub fn open(file: BorrowedFd) -> Result<Self, RingError> {
        let sound = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
            && fs::fstatfs(file)?.f_type == TMPFS_MAGIC
            && fs::fstat(file)?.st_size == BYTES as i64;
        if sound { Self::map(file, ProtFlags::READ) } else { Err(RingError::NotARing) }
    }

    fn map(file: BorrowedFd, access: ProtFlags) -> Result<Self, RingError> {
        // A callback must take no page fault. A reader maps only the pages that come into use.
        let mut flags = MapFlags::SHARED;
        flags.set(MapFlags::POPULATE, access.contains(ProtFlags::WRITE));
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let address = unsafe { mm::mmap(std::ptr::null_mut(), BYTES, access, flags, file, 0)? };
        Ok(Memory(address.cast()))
    }

    /// A reader may only load these, with relaxed ordering, since its pages are read-only.
    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as `self` and cannot shrink. Any bits are a
        // valid atomic, and atomics may change under a shared reference.
        unsafe { std::slice::from_raw_parts(self.0, WORDS) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and no borrow of it outlives `self`.
        let _ = unsafe { mm::munmap(self.0.cast(), BYTES) };
    }
}
