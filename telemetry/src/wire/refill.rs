//! Decodes a report over an earlier one, whose lists and names keep their memory.
//!
//! The fields that fill most of a report are listed here with their tags, to be read by [`fields`].
//! Prost decodes all others, so a new field needs no line. Lists of large messages are walked here,
//! because prost would make each of their entries anew.

use super::{WireError, fields};
use crate::report::{Durations, Gpu, Job, Port, Rank, Report, Track, Transfer, Wave};
use prost::encoding::{DecodeContext, WireType, check_wire_type, decode_key, skip_field};
use prost::{DecodeError, Message};

pub trait Refill: Message + Default {
    /// Becomes what `bytes` encode. Each entry of its lists of messages takes one from `room`.
    fn refill(&mut self, bytes: &[u8], room: &mut usize) -> Result<(), WireError>;
}

macro_rules! refill {
    ($message:ty, { $($tag:literal: $type:ident $field:ident),* } $(, $list_tag:literal: $list:ident)*) => {
        impl Refill for $message {
            fn refill(&mut self, mut bytes: &[u8], _room: &mut usize) -> Result<(), WireError> {
                $(let mut $list = List::new(&mut self.$list);)*
                self.clear();
                loop {
                    $(bytes = fields::$type($tag, &mut self.$field, bytes).unwrap_or(bytes);)*
                    if bytes.is_empty() {
                        break;
                    }
                    $(if let Some((entry, rest)) = fields::delimited($list_tag, bytes) {
                        $list.push(entry, _room)?;
                        bytes = rest;
                        continue;
                    })*
                    match decode_key(&mut bytes)? {
                        $(($list_tag, kind) => $list.push(nested($list_tag, kind, &mut bytes)?, _room)?,)*
                        (tag, kind) => {
                            self.merge_field(tag, kind, &mut bytes, DecodeContext::default())?
                        }
                    }
                }
                $(self.$list = $list.finish();)*
                Ok(())
            }
        }
    };
}

refill!(Report, { 8: message port_wave }, 3: jobs, 4: gpus, 5: ports);
refill!(Job, { 4: packed gpus, 5: message gpu_wave }, 3: ranks);
refill!(Rank, {
    1: uint32 number, 3: uint32 gpu, 7: float quiet_s, 12: fixed32 pattern
}, 4: tracks, 11: durations, 13: transfers);
refill!(Track, {
    1: fixed64 group, 2: int32 op, 3: uint32 group_size, 4: uint32 seqs_per_step, 5: uint32 stride,
    6: uint64 from_seq, 7: float age_s, 8: packed spans, 9: packed own_us, 10: packed collective_us,
    11: packed exchange_us, 12: packed calls, 13: packed place_rows, 14: bytes places,
    15: fixed32 layout
});
refill!(Transfer, {
    1: fixed64 group, 2: int32 op, 3: uint32 peer, 4: uint32 group_rank, 5: uint32 group_size,
    6: float call_bytes, 7: float bytes_per_s, 8: float step_bytes
});
refill!(Durations, { 4: packed seqs, 5: packed durations_us });
refill!(Gpu, {
    1: uint32 index, 2: string uuid, 3: string model, 4: float utilization, 5: float sm_active,
    6: float tensor_active, 7: float power_w, 8: float computing, 9: float loaded_clock_mhz,
    10: float thermal_throttle, 11: float power_brake, 12: float temperature_c,
    13: uint32 pcie_generation, 14: uint32 pcie_width, 15: float pcie_replays_per_s,
    16: float nvlink_errors_per_s, 17: float ecc_errors_per_s, 19: float longest_idle_s
});
refill!(Port, {
    1: string name, 2: float tx_bytes_per_s, 3: float rx_bytes_per_s, 4: float link_rate_bps,
    5: float errors_per_s, 6: float congestion_per_s, 7: float transmit_wait_per_s
});
refill!(Wave, { 1: double start_s, 2: packed intervals_ms, 3: bytes levels, 4: float full_scale });

/// A list whose first `len` entries have been refilled.
pub struct List<M> {
    entries: Vec<M>,
    len: usize,
}

impl<M: Refill> List<M> {
    pub fn new(used: &mut Vec<M>) -> Self {
        List { entries: std::mem::take(used), len: 0 }
    }

    pub fn push(&mut self, bytes: &[u8], room: &mut usize) -> Result<(), WireError> {
        *room = room.checked_sub(1).ok_or(WireError::Invalid("too many parts"))?;
        if self.len == self.entries.len() {
            self.entries.push(M::default());
        }
        self.len += 1;
        self.entries[self.len - 1].refill(bytes, room)
    }

    pub fn finish(mut self) -> Vec<M> {
        self.entries.truncate(self.len);
        self.entries
    }
}

/// Takes a message from the front of `bytes`, where it follows its key.
pub fn nested<'a>(tag: u32, kind: WireType, bytes: &mut &'a [u8]) -> Result<&'a [u8], DecodeError> {
    check_wire_type(WireType::LengthDelimited, kind)?;
    let mut field = *bytes;
    skip_field(kind, tag, bytes, DecodeContext::default())?;
    let length = prost::decode_length_delimiter(&mut field)?;
    Ok(&field[..length])
}
