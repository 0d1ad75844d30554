//! Reads fields in the form in which agents write them, in half the time that prost takes.
//!
//! Each function reads one field of the protobuf type that it is named for, if `bytes` begin with
//! its `tag`. It gives what follows. `None` leaves the bytes to prost, which takes every other
//! form and names what is wrong.

use super::refill::Refill;
use prost::encoding::WireType;

/// A varint has seven bits in each byte, and the eighth says whether more follow.
const BITS: usize = 7;
const MORE: u8 = 1 << BITS;
/// As many as cannot overflow 64 bits.
const MAX_VARINT_BYTES: usize = 9;
/// A key holds the wire type in this many bits, below the tag.
const TYPE_BITS: u32 = 3;

type Rest<'a> = Option<&'a [u8]>;

/// For tags under 2,048.
#[inline(always)]
fn after_key(tag: u32, kind: WireType, bytes: &[u8]) -> Rest<'_> {
    let key = tag << TYPE_BITS | kind as u32;
    match key >> BITS {
        0 => bytes.strip_prefix(&[key as u8]),
        high => bytes.strip_prefix(&[key as u8 | MORE, high as u8]),
    }
}

#[inline(always)]
fn varint(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0;
    for at in 0..MAX_VARINT_BYTES {
        let byte = *bytes.get(at)?;
        value |= u64::from(byte & !MORE) << (BITS * at);
        if byte < MORE {
            return Some((value, &bytes[at + 1..]));
        }
    }
    None
}

#[inline(always)]
pub fn delimited(tag: u32, bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (length, rest) = varint(after_key(tag, WireType::LengthDelimited, bytes)?)?;
    rest.split_at_checked(length.try_into().ok()?)
}

/// Their fields may be optional.
macro_rules! scalars {
    ($($name:ident: $type:ty = $kind:ident,)*) => {$(
        #[inline(always)]
        pub fn $name<'a>(tag: u32, field: &mut impl From<$type>, bytes: &'a [u8]) -> Rest<'a> {
            let (value, rest) = scalars!($kind, $type, after_key(tag, WireType::$kind, bytes)?);
            *field = value.into();
            Some(rest)
        }
    )*};
    (Varint, $type:ty, $bytes:expr) => {
        varint($bytes).map(|(value, rest)| (value as $type, rest))?
    };
    ($fixed:ident, $type:ty, $bytes:expr) => {
        $bytes.split_first_chunk().map(|(value, rest)| (<$type>::from_le_bytes(*value), rest))?
    };
}

scalars! {
    int32: i32 = Varint,
    uint32: u32 = Varint,
    uint64: u64 = Varint,
    fixed32: u32 = ThirtyTwoBit,
    fixed64: u64 = SixtyFourBit,
    float: f32 = ThirtyTwoBit,
    double: f64 = SixtyFourBit,
}

/// A packed list of `uint32` or `uint64`.
#[inline(always)]
pub fn packed<'a, T: TryFrom<u64>>(tag: u32, list: &mut Vec<T>, bytes: &'a [u8]) -> Rest<'a> {
    fn extend<T: TryFrom<u64>>(list: &mut Vec<T>, mut bytes: &[u8]) -> Option<()> {
        list.reserve(bytes.len());
        while !bytes.is_empty() {
            let value;
            (value, bytes) = varint(bytes)?;
            list.push(value.try_into().ok()?);
        }
        Some(())
    }
    let ((values, rest), known) = (delimited(tag, bytes)?, list.len());
    if extend(list, values).is_none() {
        list.truncate(known);
        return None;
    }
    Some(rest)
}

#[inline(always)]
pub fn bytes<'a>(tag: u32, field: &mut Vec<u8>, bytes: &'a [u8]) -> Rest<'a> {
    let (value, rest) = delimited(tag, bytes)?;
    value.clone_into(field);
    Some(rest)
}

#[inline(always)]
pub fn string<'a>(tag: u32, field: &mut String, bytes: &'a [u8]) -> Rest<'a> {
    let (value, rest) = delimited(tag, bytes)?;
    str::from_utf8(value).ok()?.clone_into(field);
    Some(rest)
}

/// An optional message that has no lists of messages, the first time that it comes.
pub fn message<'a, M: Refill>(tag: u32, field: &mut Option<M>, bytes: &'a [u8]) -> Rest<'a> {
    let ((value, rest), mut message) =
        (delimited(tag, bytes).filter(|_| field.is_none())?, M::default());
    message.refill(value, &mut 0).ok()?;
    *field = Some(message);
    Some(rest)
}
