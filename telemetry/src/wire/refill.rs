//! Decodes a report over an earlier one, whose lists and names keep their memory.
//!
//! Prost decodes every field. Only the lists of large messages are walked here, because it would
//! make each of their entries anew.

use super::WireError;
use crate::report::{Durations, Gpu, Job, Port, Rank, Report, Track, Transfer};
use prost::encoding::{DecodeContext, WireType, check_wire_type, decode_key, skip_field};
use prost::{DecodeError, Message};

pub trait Refill: Message + Default {
    /// Becomes what `bytes` encode. Each entry of its lists of messages takes one from `room`.
    fn refill(&mut self, bytes: &[u8], _room: &mut usize) -> Result<(), WireError> {
        self.clear();
        Ok(self.merge(bytes)?)
    }
}

macro_rules! refill_with_lists {
    ($message:ty, { $($tag:literal: $list:ident),* }) => {
        impl Refill for $message {
            fn refill(&mut self, mut bytes: &[u8], room: &mut usize) -> Result<(), WireError> {
                $(let mut $list = List::new(&mut self.$list);)*
                self.clear();
                while !bytes.is_empty() {
                    match decode_key(&mut bytes)? {
                        $(($tag, kind) => $list.push(nested($tag, kind, &mut bytes)?, room)?,)*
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

refill_with_lists!(Report, { 3: jobs, 4: gpus, 5: ports });
refill_with_lists!(Job, { 3: ranks });
refill_with_lists!(Rank, { 4: tracks, 11: durations, 13: transfers });
impl Refill for Gpu {}
impl Refill for Port {}
impl Refill for Track {}
impl Refill for Durations {}
impl Refill for Transfer {}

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
