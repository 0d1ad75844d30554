//! An NCCL profiler plugin that hands the GPU time of each call to Laggard's agent.
//!
//! It runs inside the training process and must never harm it. Its event callbacks take no lock,
//! allocate nothing and make no system call. Contexts and handles are numbers that are checked
//! before use, never addresses, so a stale or foreign one is harmless.

mod abi;
mod announce;
mod communicators;
mod tracker;

use abi::{Descriptor, Handle, Log, Profiler, StateArguments};
use communicators::Communicators;
use laggard_ring::{Function, Record, Writer};
use std::ffi::{CStr, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use tracker::Tracker;

static RING: OnceLock<Option<&'static Writer>> = OnceLock::new();
static COMMUNICATORS: Communicators = Communicators::new();
static TRACKER: Tracker = Tracker::new();

/// The handle of an event that must have one and is not followed.
const UNFOLLOWED: Handle = 3;

#[unsafe(export_name = "ncclProfiler_v4")]
static V4: Profiler<abi::InitV4> = Profiler {
    name: c"Laggard".as_ptr(),
    init: init_v4,
    start_event: start_event::<4>,
    stop_event,
    record_event_state,
    finalize,
};

#[unsafe(export_name = "ncclProfiler_v5")]
static V5: Profiler<abi::InitV5> = Profiler {
    name: c"Laggard".as_ptr(),
    init: init_v5,
    start_event: start_event::<5>,
    stop_event,
    record_event_state,
    finalize,
};

/// Runs a callback's work, and tells NCCL that it succeeded even if it panicked.
#[inline(always)]
fn guarded(work: impl FnOnce()) -> c_int {
    let _ = catch_unwind(AssertUnwindSafe(work));
    abi::SUCCESS
}

#[inline]
fn emit(record: Option<Record>) {
    if let (Some(record), Some(Some(ring))) = (record, RING.get()) {
        ring.push(&record);
    }
}

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    name: *const c_char,
    id: u64,
    nodes: c_int,
    size: c_int,
    rank: c_int,
    log: Log,
) -> c_int {
    // SAFETY: these are the same arguments in another order.
    unsafe { init_v5(context, id, mask, name, nodes, size, rank, log) }
}

unsafe extern "C" fn init_v5(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    _name: *const c_char,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    log: Log,
) -> c_int {
    guarded(|| {
        // SAFETY: NCCL passes a place for the context, which only this call uses.
        let Some(context) = (unsafe { context.as_mut() }) else { return };
        *context = 0;
        let ring = RING.get_or_init(|| {
            announce::start()
                .map_err(|error| abi::warn(log, &format!("Laggard is off: {error}")))
                .ok()
        });
        if ring.is_some() && !mask.is_null() {
            *context = COMMUNICATORS.open(id, rank, size).unwrap_or(0);
            // SAFETY: the mask is a process-wide int, which NCCL's threads load atomically.
            unsafe { AtomicI32::from_ptr(mask) }.store(abi::EVENT_MASK, Ordering::Relaxed);
        }
    })
}

unsafe extern "C" fn start_event<const VERSION: u8>(
    context: Handle,
    handle: *mut Handle,
    descriptor: *const Descriptor,
) -> c_int {
    guarded(|| {
        // SAFETY: NCCL passes a place for the handle, which only this call uses.
        let Some(handle) = (unsafe { handle.as_mut() }) else { return };
        *handle = 0;
        if !descriptor.is_null() {
            // SAFETY: NCCL has filled in a descriptor of this version.
            *handle = unsafe { start::<VERSION>(context, descriptor) }.unwrap_or(0);
        }
    })
}

/// # Safety
/// `event` is a descriptor of `VERSION`, in which the member that its type names is filled in.
#[inline(always)]
unsafe fn start<const VERSION: u8>(context: Handle, event: *const Descriptor) -> Option<Handle> {
    // SAFETY: by the contract above. Fields are read one at a time, since NCCL leaves the others
    // uninitialised, and its strings are static.
    unsafe {
        let kind = if VERSION == 4 { event.cast::<u8>().read().into() } else { (*event).kind };
        match kind {
            abi::COLLECTIVE => {
                let call = &raw const (*event).body.collective;
                let record = Record {
                    function: Function::named(text((*call).function)),
                    seq: (*call).seq,
                    bytes: bytes((*call).count, text((*call).datatype)),
                    ..COMMUNICATORS.get(context)?.record()
                };
                Some(TRACKER.enqueue(&record, Some((*call).channels)))
            }
            abi::POINT_TO_POINT => {
                let call = &raw const (*event).body.point_to_point;
                let (communicator, name) = (COMMUNICATORS.get(context)?, text((*call).function));
                let peer = u32::try_from((*call).peer).ok()?;
                let record = Record {
                    function: Function::named(name),
                    seq: communicator.count_exchange(peer, name == b"Send")?,
                    bytes: bytes((*call).count, text((*call).datatype)),
                    peer,
                    ..communicator.record()
                };
                // Its count of channels is too high in some releases, and garbage in others.
                Some(TRACKER.enqueue(&record, None))
            }
            abi::KERNEL_CHANNEL => {
                let channel = &raw const (*event).body.kernel_channel;
                let (handle, entered) =
                    TRACKER.start_channel((*event).parent, (*channel).id, (*channel).timer_ns)?;
                emit(entered);
                Some(handle)
            }
            // Without a handle for these, replays of a CUDA graph do not advance `seq`.
            abi::GROUP | abi::GROUP_API | abi::COLLECTIVE_API | abi::POINT_TO_POINT_API => {
                Some(UNFOLLOWED)
            }
            // A proxy's event may carry another process's context.
            _ => None,
        }
    }
}

/// For a call, this means only that it has been enqueued.
extern "C" fn stop_event(_handle: Handle) -> c_int {
    abi::SUCCESS
}

unsafe extern "C" fn record_event_state(
    handle: Handle,
    state: c_int,
    arguments: *const StateArguments,
) -> c_int {
    guarded(|| {
        if state == abi::KERNEL_CHANNEL_STOP {
            // SAFETY: with this state, the arguments are null or hold the timer.
            let timer_ns = unsafe { arguments.as_ref() }.map_or(0, |arguments| arguments.timer_ns);
            emit(TRACKER.stop_channel(handle, timer_ns));
        }
    })
}

extern "C" fn finalize(context: Handle) -> c_int {
    guarded(|| COMMUNICATORS.close(context))
}

/// # Safety
/// `pointer` is null or a C string that lasts for `'a`.
#[inline]
unsafe fn text<'a>(pointer: *const c_char) -> &'a [u8] {
    // SAFETY: by the contract above.
    if pointer.is_null() { &[] } else { unsafe { CStr::from_ptr(pointer) }.to_bytes() }
}

/// The types that NCCL leaves unnamed are one byte wide, like its 8-bit ones.
#[inline]
fn bytes(count: usize, datatype: &[u8]) -> u64 {
    let width = match datatype {
        [.., b'6', b'4'] => 8,
        [.., b'3', b'2'] => 4,
        [.., b'1', b'6'] => 2,
        _ => 1,
    };
    (count as u64).saturating_mul(width)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_does_not_reach_nccl() {
        assert_eq!(super::guarded(|| panic!("a bug")), 0);
    }
}
