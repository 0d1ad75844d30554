//! Refuses a pickle that is anything but plain data of a sane size, before it is decoded.
//!
//! The decoder runs no code. But it recurses, and copies a value each time it is referred to, so a
//! few hundred bytes could overflow its stack or fill the memory. This walk over the opcodes
//! decodes nothing: it only adds up how deep and how large the values would be.

use foldhash::HashMap;

/// A dump is five deep: itself, its entries, an entry, its frames and a frame.
const MAX_DEPTH: u8 = 16;
/// An entry with 60 frames has about 130.
const MAX_OPCODES: usize = 16_000_000;
/// With every reference written out. 20,000 entries of 60 frames come to a quarter of this.
const MAX_EXPANDED_BYTES: u64 = 1 << 30;
/// A reference of two bytes to a frame expands about a hundred times.
const MAX_EXPANSION: u64 = 1000;
const VALUE_BYTES: u64 = 16;
/// What the decoder keeps of a tuple that was built from a mark.
const MARKED_TUPLE_BYTES: u64 = 4096;

pub const CUT_SHORT: &str = "the dump is cut short, as when its rank is killed while writing it";
const DAMAGED: &str = "the pickle is damaged, or refers to itself";
const TOO_DEEP: &str = "the pickle is nested over 16 deep";
const TOO_LARGE: &str = "the pickle expands to over 1 GiB, or over 1,000 times its size";

/// Whether a file begins as a binary pickle does.
pub fn is_pickle(head: &[u8]) -> bool {
    matches!(head, [0x80, 2..=5, ..])
}

#[derive(Clone, Copy)]
struct Value {
    bytes: u64,
    depth: u8,
    /// Once it is part of another value, it may not grow: that one's size would be wrong.
    is_sealed: bool,
}

#[derive(Default)]
struct Walk {
    values: Vec<Value>,
    /// Places in `values`.
    stack: Vec<u32>,
    memo: HashMap<u64, u32>,
    /// Heights of the stack.
    marks: Vec<usize>,
    /// The size of all that has been made or referred to.
    expanded: u64,
}

impl Walk {
    fn push(&mut self, bytes: u64) {
        self.stack.push(self.values.len() as u32);
        self.values.push(Value { bytes: VALUE_BYTES + bytes, depth: 0, is_sealed: false });
        self.expanded += VALUE_BYTES + bytes;
    }

    fn last(&self, count: usize) -> Result<usize, &'static str> {
        let floor = self.marks.last().copied().unwrap_or(0);
        self.stack.len().checked_sub(count).filter(|&from| from >= floor).ok_or(DAMAGED)
    }

    /// Puts what is on the stack from `from` up into the value below it, or else into a new one.
    fn gather(&mut self, from: usize, into_new: Option<u64>) -> Result<(), &'static str> {
        let (mut bytes, mut depth) = (0, 0);
        for place in self.stack.drain(from..) {
            let item = &mut self.values[place as usize];
            (bytes, depth, item.is_sealed) = (bytes + item.bytes, depth.max(item.depth + 1), true);
        }
        into_new.into_iter().for_each(|bytes| self.push(bytes));
        let top = self.stack[self.last(1)?];
        let whole = &mut self.values[top as usize];
        (whole.bytes, whole.depth) = (whole.bytes + bytes, whole.depth.max(depth));
        match *whole {
            Value { is_sealed: true, .. } => Err(DAMAGED),
            Value { depth, .. } if depth > MAX_DEPTH => Err(TOO_DEEP),
            _ => Ok(()),
        }
    }

    fn remember(&mut self, key: u64) -> Result<(), &'static str> {
        let top = self.stack[self.last(1)?];
        // Picklers count their keys up from 0 or 1.
        let is_next = key <= self.memo.len() as u64 + 1 && self.memo.insert(key, top).is_none();
        if is_next { Ok(()) } else { Err(DAMAGED) }
    }

    fn recall(&mut self, key: u64) -> Result<(), &'static str> {
        let place = *self.memo.get(&key).ok_or(DAMAGED)?;
        let value = &mut self.values[place as usize];
        value.is_sealed = true;
        self.expanded += value.bytes;
        self.stack.push(place);
        Ok(())
    }
}

fn skip<'a>(rest: &mut &'a [u8], bytes: u64) -> Result<&'a [u8], &'static str> {
    rest.split_off(..bytes as usize).ok_or(CUT_SHORT)
}

fn number(rest: &mut &[u8], bytes: u64) -> Result<u64, &'static str> {
    Ok(skip(rest, bytes)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
}

/// The opcodes are those of Python's `pickletools`.
pub fn check(mut rest: &[u8]) -> Result<(), &'static str> {
    let most_bytes = MAX_EXPANDED_BYTES.min(MAX_EXPANSION * rest.len() as u64);
    let (mut walk, rest) = (Walk::default(), &mut rest);
    for _ in 0..MAX_OPCODES {
        let opcode = number(rest, 1)? as u8;
        let mut scalar = |bytes| skip(rest, bytes).map(|it| it.len() as u64);
        match opcode {
            // STOP, PROTO, FRAME and MARK.
            b'.' => return Ok(()),
            0x80 => _ = scalar(1)?,
            0x95 => _ = scalar(8)?,
            b'(' if walk.marks.len() > MAX_DEPTH.into() => return Err(TOO_DEEP),
            b'(' => walk.marks.push(walk.stack.len()),
            // None, true, false, and an empty dict, list or tuple.
            b'N' | 0x88 | 0x89 | b'}' | b']' | b')' => walk.push(0),
            // Numbers of a fixed width.
            b'K' => walk.push(scalar(1)?),
            b'M' => walk.push(scalar(2)?),
            b'J' => walk.push(scalar(4)?),
            b'G' => walk.push(scalar(8)?),
            // LONG1, SHORT_BINUNICODE and BINUNICODE, each after its length.
            0x8a | 0x8c | b'X' => {
                let length = number(rest, if opcode == b'X' { 4 } else { 1 })?;
                walk.push(skip(rest, length)?.len() as u64);
            }
            // The memo.
            b'q' => walk.remember(number(rest, 1)?)?,
            b'r' => walk.remember(number(rest, 4)?)?,
            0x94 => walk.remember(walk.memo.len() as u64)?,
            b'h' => walk.recall(number(rest, 1)?)?,
            b'j' => walk.recall(number(rest, 4)?)?,
            // APPEND, SETITEM, and TUPLE1 to TUPLE3.
            b'a' => walk.gather(walk.last(1)?, None)?,
            b's' => walk.gather(walk.last(2)?, None)?,
            0x85..=0x87 => walk.gather(walk.last((opcode - 0x84).into())?, Some(0))?,
            // APPENDS, SETITEMS and TUPLE.
            b'e' | b'u' | b't' => {
                let from = walk.marks.pop().ok_or(DAMAGED)?;
                walk.gather(from, (opcode == b't').then_some(MARKED_TUPLE_BYTES))?;
            }
            _ => return Err("the pickle holds more than plain data, which no dump does"),
        }
        if walk.expanded > most_bytes {
            return Err(TOO_LARGE);
        }
    }
    Err("the pickle has over 16 million values")
}
