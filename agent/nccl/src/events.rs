//! What each of NCCL's events does.
//!
//! For each kernel that it launches, NCCL starts a group, then the kernel's collectives, then its
//! sends and receives. Later its proxy thread starts and stops a channel of each as the GPU runs it.

use crate::abi::{self, Descriptor, Handle};
use crate::communicators::Communicator;
use crate::exchange::Part;
use crate::tracker::Origin;
use crate::{COMMUNICATORS, LANES, TRACKER};
use laggard_ring::{Function, Gap, Record};
use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The handle of an event that is not followed. Without one for a call's ancestors, replays of a
/// CUDA graph do not advance `seq`.
const UNFOLLOWED: Handle = 3;
/// The handle of a collective that the job has asked for outside any graph.
const EAGER: Handle = 5;
/// The handle of the latest `ncclGroupStart`. Each differs, and none reaches a ticket's size.
static API_GROUP: AtomicU64 = AtomicU64::new(EAGER + 1);

/// # Safety
/// `event` is a descriptor of `VERSION`, in which the member that its type names is filled in.
#[inline(always)]
pub unsafe fn start<const VERSION: u8>(
    context: Handle,
    event: *const Descriptor,
) -> Option<Handle> {
    // SAFETY: by the contract above. Fields are read one at a time, since NCCL leaves the others
    // uninitialised, and its strings are static.
    unsafe {
        let kind = if VERSION == 4 { event.cast::<u8>().read().into() } else { (*event).kind };
        match kind {
            abi::KERNEL_CHANNEL => {
                let channel = &raw const (*event).body.kernel_channel;
                start_channel((*event).parent, (*channel).id, (*channel).timer_ns)
            }
            abi::COLLECTIVE => {
                let communicator = followed(context)?;
                if (*event).parent == EAGER {
                    communicator.launched();
                }
                let call = &raw const (*event).body.collective;
                let record = Record {
                    function: Function::named(text((*call).function)),
                    seq: (*call).seq,
                    bytes: bytes((*call).count, text((*call).datatype)),
                    ..communicator.record()
                };
                Some(TRACKER.enqueue(&record, communicator.origin(context), Some((*call).channels)))
            }
            abi::POINT_TO_POINT => {
                let call = &raw const (*event).body.point_to_point;
                let part = Part {
                    sends: text((*call).function) == b"Send",
                    peer: u32::try_from((*call).peer).ok()?,
                    bytes: bytes((*call).count, text((*call).datatype)),
                };
                point_to_point(context, part)
            }
            abi::GROUP => {
                COMMUNICATORS.get(context).inspect(|it| it.timers.begin_kernel());
                Some(UNFOLLOWED)
            }
            abi::GROUP_API => Some(API_GROUP.fetch_add(1, Relaxed)),
            abi::COLLECTIVE_API if (*event).body.collective_api.graph_captured == 0 => {
                let Some(communicator) = COMMUNICATORS.get(context) else {
                    return Some(UNFOLLOWED);
                };
                if communicator.asked_for((*event).parent) {
                    LANES.count_gap(communicator.lane(), Gap::Unseen);
                }
                Some(EAGER)
            }
            abi::COLLECTIVE_API | abi::POINT_TO_POINT_API => Some(UNFOLLOWED),
            // A proxy's event may carry another process's context.
            _ => None,
        }
    }
}

/// The communicator of a call that can be timed. Any other call is counted as a gap.
#[inline]
fn followed(context: Handle) -> Option<&'static Communicator> {
    if context == 0 {
        LANES.count_gap(0, Gap::Unseen);
    }
    let communicator = COMMUNICATORS.get(context)?;
    communicator.note_use();
    if !communicator.timers.are_trusted() {
        LANES.count_gap(communicator.lane(), Gap::Untrusted);
        // Its collectives are not unseen as well.
        communicator.launched();
        return None;
    }
    Some(communicator)
}

#[inline]
fn point_to_point(context: Handle, part: Part) -> Option<Handle> {
    let communicator = followed(context)?;
    let record = communicator.record();
    // A send to oneself advances the GPU's count of calls and not the proxy's, which from then on
    // reads the times of earlier calls.
    if part.peer == record.group_rank {
        return distrust(communicator);
    }
    let seq = communicator.count_exchange(part.peer, part.sends)?;
    Some(communicator.exchange.add(part, Record { seq, ..record }, communicator.origin(context)))
}

fn distrust<T>(communicator: &Communicator) -> Option<T> {
    communicator.timers.distrust();
    LANES.count_gap(communicator.lane(), Gap::Untrusted);
    None
}

#[inline]
fn start_channel(call: Handle, channel: u8, timer_ns: u64) -> Option<Handle> {
    let (handle, origin, entered) = TRACKER.start_channel(call, channel, timer_ns)?;
    if let Some(communicator) = COMMUNICATORS.get(origin.context)
        && !communicator.timers.can_start(origin.moment, timer_ns)
    {
        return distrust(communicator);
    }
    emit(origin, entered);
    Some(handle)
}

#[inline]
pub fn stop_channel(handle: Handle, timer_ns: u64) {
    let Some((origin, finished)) = TRACKER.stop_channel(handle, timer_ns) else { return };
    if let Some(communicator) = COMMUNICATORS.get(origin.context) {
        communicator.timers.note_end(origin.moment, timer_ns);
        if !communicator.timers.are_trusted() {
            return;
        }
    }
    emit(origin, finished);
}

#[inline]
fn emit(origin: Origin, record: Option<Record>) {
    if let (Some(record), Some(outlet)) = (record, LANES.get(origin.lane)) {
        outlet.ring.push(&record);
    }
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
