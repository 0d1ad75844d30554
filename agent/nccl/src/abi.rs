//! Versions 4 and 5 of NCCL's profiler interface, on 64-bit Linux.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

pub const SUCCESS: c_int = 0;

pub const GROUP: u64 = 0x1;
pub const COLLECTIVE: u64 = 0x2;
pub const POINT_TO_POINT: u64 = 0x4;
pub const KERNEL_CHANNEL: u64 = 0x40;
pub const GROUP_API: u64 = 0x100;
pub const COLLECTIVE_API: u64 = 0x200;
pub const POINT_TO_POINT_API: u64 = 0x400;
pub const EVENT_MASK: c_int = (COLLECTIVE | POINT_TO_POINT | KERNEL_CHANNEL) as c_int;

pub const KERNEL_CHANNEL_STOP: c_int = 22;

/// A `void *` that NCCL only stores and hands back. Zero is null.
pub type Handle = u64;

/// NCCL's logger, which prints nothing unless `NCCL_DEBUG` is set.
pub type Log = *const c_void;

pub type InitV4 = unsafe extern "C" fn(
    *mut Handle,
    *mut c_int,
    *const c_char,
    u64,
    c_int,
    c_int,
    c_int,
    Log,
) -> c_int;
pub type InitV5 = unsafe extern "C" fn(
    *mut Handle,
    u64,
    *mut c_int,
    *const c_char,
    c_int,
    c_int,
    c_int,
    Log,
) -> c_int;

#[repr(C)]
pub struct Profiler<Init> {
    pub name: *const c_char,
    pub init: Init,
    pub start_event: unsafe extern "C" fn(Handle, *mut Handle, *const Descriptor) -> c_int,
    pub stop_event: extern "C" fn(Handle) -> c_int,
    pub record_event_state: unsafe extern "C" fn(Handle, c_int, *const StateArguments) -> c_int,
    pub finalize: extern "C" fn(Handle) -> c_int,
}

// SAFETY: the one data pointer is to a static string that nobody writes.
unsafe impl<Init: Sync> Sync for Profiler<Init> {}

/// The part that both versions share, but that `kind` is one byte wide in version 4.
#[repr(C)]
pub struct Descriptor {
    pub kind: u64,
    pub parent: Handle,
    rank: c_int,
    pub body: Body,
}

#[repr(C)]
pub union Body {
    pub collective: Collective,
    pub point_to_point: PointToPoint,
    pub kernel_channel: KernelChannel,
    pub collective_api: CollectiveApi,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Collective {
    pub seq: u64,
    pub function: *const c_char,
    buffers: [usize; 2],
    pub count: usize,
    root: c_int,
    pub datatype: *const c_char,
    pub channels: u8,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct PointToPoint {
    pub function: *const c_char,
    buffer: usize,
    pub datatype: *const c_char,
    pub count: usize,
    pub peer: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct KernelChannel {
    pub id: u8,
    pub timer_ns: u64,
}

/// From version 5.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CollectiveApi {
    function: *const c_char,
    count: usize,
    datatype: *const c_char,
    root: c_int,
    stream: usize,
    pub graph_captured: u8,
}

#[repr(C)]
pub struct StateArguments {
    pub timer_ns: u64,
}

// The offsets that a C++ compiler gives for NVIDIA's headers.
const _: () = {
    assert!(size_of::<Profiler<InitV5>>() == 48 && size_of::<Handle>() == size_of::<usize>());
    assert!(offset_of!(Descriptor, parent) == 8 && size_of::<Descriptor>() <= 104);
    assert!(offset_of!(Descriptor, body.collective.seq) == 24);
    assert!(offset_of!(Descriptor, body.collective.function) == 32);
    assert!(offset_of!(Descriptor, body.collective.count) == 56);
    assert!(offset_of!(Descriptor, body.collective.datatype) == 72);
    assert!(offset_of!(Descriptor, body.collective.channels) == 80);
    assert!(offset_of!(Descriptor, body.point_to_point.function) == 24);
    assert!(offset_of!(Descriptor, body.point_to_point.datatype) == 40);
    assert!(offset_of!(Descriptor, body.point_to_point.count) == 48);
    assert!(offset_of!(Descriptor, body.point_to_point.peer) == 56);
    assert!(offset_of!(Descriptor, body.kernel_channel.timer_ns) == 32);
    assert!(offset_of!(Descriptor, body.collective_api.graph_captured) == 64);
};
