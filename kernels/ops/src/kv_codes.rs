//! The formats of an 8-bit KV cache.

/// What a byte of a quantized KV cache holds. Each position has one scale for each head's key and one for its value,
/// so nothing is calibrated and nothing depends on other tokens.
///
/// A few channels of a key are often many times the rest, and would take the whole range of the codes. So a key first
/// gets a Hadamard rotation, which spreads them over all channels, and each query gets the same. The rotation is
/// butterflies `((a + b) / √2, (a - b) / √2)` at the distances 1, 2, 4 and so on, each within all the whole runs of
/// twice that length, so it serves any head size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvCodes {
    Int8,
    E4m3,
    E5m2,
}

impl KvCodes {
    pub const ALL: [Self; 3] = [Self::Int8, Self::E4m3, Self::E5m2];
    /// A scale is the largest magnitude over [`KvCodes::largest`], rounded up to a bfloat16. It is NaN if a number is
    /// not finite.
    pub const SCALE_BYTES: usize = 2;
    /// No scale is below this, so that one can be divided by another.
    pub const LEAST_SCALE: f32 = 1.0 / (1 << 30) as f32;

    /// The largest number that a code stands for.
    pub fn largest(self) -> f32 {
        match self {
            Self::Int8 => 127.0,
            Self::E4m3 => 448.0,
            Self::E5m2 => 57_344.0,
        }
    }

    /// The bits of an FP8 code's mantissa, and its least normal number.
    pub fn float(self) -> Option<(u32, f32)> {
        match self {
            Self::Int8 => None,
            Self::E4m3 => Some((3, 1.0 / 64.0)),
            Self::E5m2 => Some((2, 1.0 / 16_384.0)),
        }
    }
}
