//! An NCCL profiler plugin that hands the GPU time of each call to Laggard's agent.
//!
//! It runs inside the training process and must never harm it. Its event callbacks take no lock,
//! allocate nothing and make no system call. Contexts and handles are numbers that are checked
//! before use, never addresses, so a stale or foreign one is harmless.

mod abi;
mod announce;
mod communicators;
mod events;
mod exchange;
mod hazards;
mod lanes;
mod timers;
mod tracker;

use abi::{Descriptor, Handle, Log, Profiler, StateArguments};
use communicators::{Communicators, Membership};
use lanes::Lanes;
use std::ffi::{c_char, c_int};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, PoisonError};
use tracker::Tracker;

static LANES: Lanes = Lanes::new();
static COMMUNICATORS: Communicators = Communicators::new();
static TRACKER: Tracker = Tracker::new();
/// Whether the plugin has turned itself off, which is for good. It is held while a communicator
/// is opened, and never in an event's callback.
static IS_OFF: Mutex<bool> = Mutex::new(false);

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

/// Writes one line to the job's log.
fn say(message: &str) {
    let _ = std::io::stderr().write_all(format!("Laggard's NCCL plugin {message}.\n").as_bytes());
}

unsafe extern "C" fn init_v4(
    context: *mut Handle,
    mask: *mut c_int,
    _name: *const c_char,
    id: u64,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    _log: Log,
) -> c_int {
    // SAFETY: both pointers are NCCL's.
    unsafe { init(4, context, mask, Membership::new(id, rank, size)) }
}

unsafe extern "C" fn init_v5(
    context: *mut Handle,
    id: u64,
    mask: *mut c_int,
    _name: *const c_char,
    _nodes: c_int,
    size: c_int,
    rank: c_int,
    _log: Log,
) -> c_int {
    // SAFETY: both pointers are NCCL's.
    unsafe { init(5, context, mask, Membership::new(id, rank, size)) }
}

/// It always succeeds, since NCCL unloads a plugin that fails while other threads may be in it.
///
/// # Safety
/// `context` is null or a place that only this call uses. `mask` is null or the process-wide int
/// that NCCL's threads load atomically.
unsafe fn init(
    version: u8,
    context: *mut Handle,
    mask: *mut c_int,
    member: Option<Membership>,
) -> c_int {
    guarded(|| {
        // SAFETY: by the contract above.
        let Some(context) = (unsafe { context.as_mut() }) else { return };
        *context = 0;
        let Some(member) = member.filter(|_| !mask.is_null()) else { return };
        let mut is_off = IS_OFF.lock().unwrap_or_else(PoisonError::into_inner);
        if !*is_off {
            match open(version, member) {
                Ok(opened) => *context = opened,
                Err(why) => {
                    *is_off = true;
                    say(&format!("is off, and the job runs on without it: {why}"));
                }
            }
        }
        let events = if *is_off { 0 } else { abi::EVENT_MASK };
        // SAFETY: by the contract above.
        unsafe { AtomicI32::from_ptr(mask) }.store(events, Ordering::Relaxed);
    })
}

/// Gives a communicator's context, which is null past the limits, or the reason to turn off.
fn open(version: u8, member: Membership) -> Result<Handle, Box<dyn std::error::Error>> {
    let Some(lane) = LANES.find(COMMUNICATORS.siblings(member))? else { return Ok(0) };
    let unused = COMMUNICATORS.unused(lane) + usize::from(member.size > 1);
    if let Some(off) = hazards::find(version, unused) {
        LANES.all().for_each(|outlet| outlet.ring.turn_off(off));
        return Err(off.explain().into());
    }
    Ok(COMMUNICATORS.open(member, lane).unwrap_or(0))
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
            *handle = unsafe { events::start::<VERSION>(context, descriptor) }.unwrap_or(0);
        }
    })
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
            events::stop_channel(handle, timer_ns);
        }
    })
}

extern "C" fn finalize(context: Handle) -> c_int {
    guarded(|| COMMUNICATORS.close(context))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_panic_does_not_reach_nccl() {
        assert_eq!(super::guarded(|| panic!("a bug")), 0);
    }
}
