//! Positive numbers in two bytes.

/// A float with `MANTISSA` bits of mantissa, whose least value is 2 to the power of `-LEAST`.
/// What lies outside its range becomes the nearer end of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Packed<const MANTISSA: u32, const LEAST: u32>(pub u16);

impl<const MANTISSA: u32, const LEAST: u32> Packed<MANTISSA, LEAST> {
    const LEAST_BITS: u32 = (127 - LEAST) << 23;
    const SHIFT: u32 = 23 - MANTISSA;

    pub fn new(value: f32) -> Self {
        let bits = value.abs().to_bits().saturating_sub(Self::LEAST_BITS);
        Packed(((bits + (1 << Self::SHIFT) / 2) >> Self::SHIFT).try_into().unwrap_or(u16::MAX))
    }

    pub fn get(self) -> f32 {
        f32::from_bits((u32::from(self.0) << Self::SHIFT) + Self::LEAST_BITS)
    }
}
