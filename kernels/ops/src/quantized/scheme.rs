//! How the codes of a checkpoint that was saved quantized become weights.

use crate::tensor::Dtype;

/// A weight is `(level(code) - zero point) * scale + offset`. Each `group` of a row's columns shares all but the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scheme {
    pub codes: Codes,
    /// A row's last group may be short.
    pub group: usize,
    pub scales: Scales,
    pub offsets: Offsets,
}

/// What a code means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// The level is the code minus `zero`. There are 2, 3, 4, 5, 6 or 8 `bits`.
    Integer {
        bits: u8,
        zero: u8,
    },
    Table(Table),
    /// FP8 without infinities.
    E4m3,
    E5m2,
}

/// The levels of sixteen codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Table {
    Nf4,
    /// The FP4 of bitsandbytes, whose largest level is one.
    Fp4,
    /// The FP4 of MXFP4 and NVFP4, whose largest level is six.
    E2m1,
    /// That of IQ4_NL and IQ4_XS.
    Iq4,
}

/// The type that holds each group's scale exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scales {
    Float(Dtype),
    /// A power of two from 2⁻¹²⁷ to 2¹²⁷.
    E8m0,
    /// FP8, times one float32 outer scale for the whole row.
    E4m3,
    /// An integer from -128 to 127, times a float16 outer scale for each [`Scheme::SUPER_BLOCK`].
    Bytes,
    /// The same with an integer from 0 to 15.
    Nibbles,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offsets {
    None,
    /// An integer from 0 to 255 for each group, which is taken from the level of an integer code.
    ZeroPoints,
    /// A number for each group, which is added to the weight. It has the type of the scales, which are floats, bytes or
    /// nibbles. The last two have an outer offset of their own.
    Added,
}

impl Scheme {
    /// A [`Scheme::group`] for scales by channel or by tensor.
    pub const WHOLE_ROW: usize = usize::MAX;
    /// The groups that a back end sees are multiples of this.
    pub const GRAIN: usize = 16;
    /// The columns that share an outer scale in a K-quant.
    pub const SUPER_BLOCK: usize = 256;

    pub const Q8_0: Self = Self::integers(8, 128, 32, Scales::Float(Dtype::F16), Offsets::None);
    pub const Q4_0: Self = Self::integers(4, 8, 32, Scales::Float(Dtype::F16), Offsets::None);
    pub const Q4_1: Self = Self::integers(4, 0, 32, Scales::Float(Dtype::F16), Offsets::Added);
    pub const Q5_0: Self = Self::integers(5, 16, 32, Scales::Float(Dtype::F16), Offsets::None);
    pub const Q5_1: Self = Self::integers(5, 0, 32, Scales::Float(Dtype::F16), Offsets::Added);
    pub const Q2_K: Self = Self::integers(2, 0, 16, Scales::Nibbles, Offsets::Added);
    pub const Q3_K: Self = Self::integers(3, 4, 16, Scales::Bytes, Offsets::None);
    pub const Q4_K: Self = Self::integers(4, 0, 32, Scales::Bytes, Offsets::Added);
    pub const Q5_K: Self = Self::integers(5, 0, 32, Scales::Bytes, Offsets::Added);
    pub const Q6_K: Self = Self::integers(6, 32, 16, Scales::Bytes, Offsets::None);
    pub const IQ4_NL: Self = Self::scaled(Codes::Table(Table::Iq4), 32, Scales::Float(Dtype::F16));
    pub const IQ4_XS: Self = Self::scaled(Codes::Table(Table::Iq4), 32, Scales::Bytes);
    pub const MXFP4: Self = Self::scaled(Codes::Table(Table::E2m1), 32, Scales::E8m0);
    pub const NVFP4: Self = Self::scaled(Codes::Table(Table::E2m1), 16, Scales::E4m3);

    /// One of each kind that checkpoints have, for checks and benchmarks.
    pub const SAMPLES: [(&str, Self); 24] = [
        ("Q8_0", Self::Q8_0),
        ("Q4_0", Self::Q4_0),
        ("Q4_1", Self::Q4_1),
        ("Q5_0", Self::Q5_0),
        ("Q5_1", Self::Q5_1),
        ("Q2_K", Self::Q2_K),
        ("Q3_K", Self::Q3_K),
        ("Q4_K", Self::Q4_K),
        ("Q5_K", Self::Q5_K),
        ("Q6_K", Self::Q6_K),
        ("IQ4_NL", Self::IQ4_NL),
        ("IQ4_XS", Self::IQ4_XS),
        ("MXFP4", Self::MXFP4),
        ("NVFP4", Self::NVFP4),
        ("NF4", Self::scaled(Codes::Table(Table::Nf4), 64, Scales::Float(Dtype::F32))),
        ("FP4", Self::scaled(Codes::Table(Table::Fp4), 64, Scales::Float(Dtype::F32))),
        ("E4M3-block", Self::scaled(Codes::E4m3, 128, Scales::Float(Dtype::F32))),
        ("E4M3-channel", Self::scaled(Codes::E4m3, Self::WHOLE_ROW, Scales::Float(Dtype::Bf16))),
        ("E5M2-channel", Self::scaled(Codes::E5m2, Self::WHOLE_ROW, Scales::Float(Dtype::F32))),
        ("int4-g128", Self::integers(4, 8, 128, Scales::Float(Dtype::Bf16), Offsets::None)),
        ("int4-g128-zeros", Self::integers(4, 0, 128, Scales::Float(Dtype::F16), Offsets::ZeroPoints)),
        ("int4-g40-zeros", Self::integers(4, 0, 40, Scales::Float(Dtype::F32), Offsets::ZeroPoints)),
        ("int8-g64-zeros", Self::integers(8, 0, 64, Scales::Float(Dtype::F16), Offsets::ZeroPoints)),
        ("int8-channel", Self::integers(8, 128, Self::WHOLE_ROW, Scales::Float(Dtype::F32), Offsets::None)),
    ];

    pub const fn integers(bits: u8, zero: u8, group: usize, scales: Scales, offsets: Offsets) -> Self {
        Self { codes: Codes::Integer { bits, zero }, group, scales, offsets }
    }

    pub const fn scaled(codes: Codes, group: usize, scales: Scales) -> Self {
        Self { codes, group, scales, offsets: Offsets::None }
    }

    pub fn has_super_blocks(self) -> bool {
        matches!(self.scales, Scales::Bytes | Scales::Nibbles)
    }

    pub fn groups(self, columns: usize) -> usize {
        columns.div_ceil(self.group)
    }

    /// The number of a row's outer scales.
    pub fn outer_groups(self, columns: usize) -> usize {
        match self.scales {
            Scales::Float(_) | Scales::E8m0 => 0,
            Scales::E4m3 => 1,
            Scales::Bytes | Scales::Nibbles => columns.div_ceil(Self::SUPER_BLOCK),
        }
    }

    /// The bits of a group's scale and offset.
    pub(super) fn group_bits(self) -> usize {
        let scale = match self.scales {
            Scales::Float(dtype) => 8 * dtype.bytes(),
            Scales::E8m0 | Scales::E4m3 | Scales::Bytes => 8,
            Scales::Nibbles => 4,
        };
        match self.offsets {
            Offsets::None => scale,
            Offsets::ZeroPoints => scale + 8,
            Offsets::Added => 2 * scale,
        }
    }

    /// The memory that a row takes, apart from a back end's padding.
    pub fn row_bytes(self, columns: usize) -> usize {
        (columns * self.codes.bits() + self.groups(columns) * self.group_bits()).div_ceil(8)
            + self.outer_groups(columns) * size_of::<f32>()
    }

    pub(super) fn is_valid(self) -> bool {
        let offsets = match self.offsets {
            Offsets::None => true,
            Offsets::ZeroPoints => matches!(self.codes, Codes::Integer { .. }) && !self.has_super_blocks(),
            Offsets::Added => !matches!(self.scales, Scales::E8m0 | Scales::E4m3),
        };
        let group = if self.has_super_blocks() { matches!(self.group, 16 | 32) } else { self.group > 0 };
        matches!(self.codes.bits(), 2..=6 | 8) && offsets && group
    }
}

impl Codes {
    pub fn bits(self) -> usize {
        match self {
            Self::Integer { bits, .. } => bits.into(),
            Self::Table(_) => 4,
            Self::E4m3 | Self::E5m2 => 8,
        }
    }

    #[inline]
    pub fn level(self, code: u8) -> f32 {
        let half = |bits: u16| half::f16::from_bits(bits).to_f32();
        match self {
            Self::Integer { zero, .. } => f32::from(code) - f32::from(zero),
            Self::Table(table) => table.levels()[usize::from(code)],
            Self::E4m3 if code & 0x7f == 0x7f => f32::NAN,
            // Float16 has one more bit of exponent, so its bias is larger by eight.
            Self::E4m3 => half(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7) * 256.0,
            Self::E5m2 => half(u16::from(code) << 8),
        }
    }
}

impl Table {
    #[rustfmt::skip]
    pub const fn levels(self) -> &'static [f32; 16] {
        match self {
            Self::Nf4 => &[
                -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036, 0.0,
                0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617, 0.722_956_84, 1.0,
            ],
            Self::Fp4 => &[
                0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25,
                -0.0, -1.0 / 192.0, -2.0 / 3.0, -1.0, -1.0 / 3.0, -0.5, -1.0 / 6.0, -0.25,
            ],
            Self::E2m1 => &[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0],
            Self::Iq4 => &[
                -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0,
            ],
        }
    }
}
