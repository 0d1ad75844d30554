//! Where kernel events are known to harm the job, or to be wrong.

use laggard_ring::Off;
use std::ffi::{CStr, c_int, c_void};

/// Set to 1, it turns kernel events on under NCCL 2.27.
const INSIST_VARIABLE: &str = "LAGGARD_NCCL_KERNEL_EVENTS";
/// Only NCCL 2.27 uses this version of the interface.
const VERSION_OF_2_27: u8 = 4;
/// The proxy's pool in `/dev/shm`, 31.5 MiB, which a communicator makes at its first call.
const POOL_BYTES: u64 = 32 << 20;
/// The ranks of a host share `/dev/shm`, and make their pools at the same moment.
const RANKS_ON_A_HOST: u64 = 8;
/// Room for one more pool each is left for NCCL's own buffers and the job's data loaders.
const SPARE_POOLS: u64 = 1;

/// `unused` is how many communicators of this GPU have yet to make their pools.
pub fn find(version: u8, unused: usize) -> Option<Off> {
    let needed_bytes = (unused as u64 + SPARE_POOLS) * RANKS_ON_A_HOST * POOL_BYTES;
    let insists = || std::env::var_os(INSIST_VARIABLE).is_some_and(|value| value == "1");
    if rccl_is_loaded() {
        Some(Off::Rccl)
    } else if version == VERSION_OF_2_27 && !insists() {
        Some(Off::OldNccl)
    } else {
        (free_shared_bytes() < needed_bytes).then_some(Off::SharedMemory)
    }
}

fn free_shared_bytes() -> u64 {
    rustix::fs::statvfs("/dev/shm").map_or(0, |room| match room.f_blocks {
        // A tmpfs that was mounted with no limit.
        0 => u64::MAX,
        _ => room.f_bavail.saturating_mul(room.f_frsize),
    })
}

fn rccl_is_loaded() -> bool {
    unsafe extern "C" fn is_rccl(
        library: *mut libc::dl_phdr_info,
        _: usize,
        _: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a library's description, whose name is a C string.
        let path = unsafe { CStr::from_ptr((*library).dlpi_name) }.to_bytes();
        path.rsplit(|&byte| byte == b'/').take(1).any(|name| name.starts_with(b"librccl")).into()
    }
    // SAFETY: the callback ignores its data. The search ends with its first answer that is not zero.
    unsafe { libc::dl_iterate_phdr(Some(is_rccl), std::ptr::null_mut()) != 0 }
}
