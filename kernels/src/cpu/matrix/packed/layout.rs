//! The *slices* of a panel: up to 256 columns, as a header of scales and then the steps of codes.
//!
//! A header has the outer scales, then each group's scale, then each group's offset. Each is a value for every lane, in
//! the type that it was saved in.

use std::ops::Range;

use half::f16;

use super::codes::{Coding, STEP};
use crate::cpu::matrix::floats::{cut_to_bf16, cut_to_f16};
use crate::cpu::simd::Bytes;
use crate::{Dtype, Offsets, QuantizedRows, Scales, Scheme};

pub(crate) const GRAIN: usize = Scheme::GRAIN;
/// The most columns of a slice.
pub(crate) const SLICE: usize = Scheme::SUPER_BLOCK;
pub(crate) const GRAINS: usize = SLICE / GRAIN;

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub(crate) coding: Coding,
    /// Floats have none.
    scheme: Option<Scheme>,
    /// What must be added to a level of the coding to make it the scheme's.
    shift: f32,
    pub(crate) grouping: Grouping,
    pub(crate) lanes: usize,
    /// A whole slice and the last one, as if each began a panel.
    slices: [Slice; 2],
}

/// How a row is cut into slices, and those into groups.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Grouping {
    /// The held columns, without the padding of the last step.
    pub(crate) columns: usize,
    /// The columns of each slice but the last.
    pub(crate) slice: usize,
    pub(crate) slices: usize,
    /// It divides the slice and the scheme's group.
    pub(crate) group: usize,
    /// The group of each of a slice's grains.
    pub(crate) group_of: [u8; GRAINS],
}

/// One slice of each of a part's panels.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slice {
    pub(crate) steps: usize,
    pub(crate) groups: usize,
    /// These count words from the start of the panel.
    pub(crate) header: usize,
    pub(crate) codes: usize,
    pub(crate) end: usize,
}

impl Grouping {
    fn new(columns: usize, saved_group: usize) -> Self {
        let whole_steps = |group: usize| if group.is_multiple_of(STEP) { group } else { 2 * group };
        let fits = |&group: &usize| {
            whole_steps(group) <= SLICE && (saved_group >= columns || saved_group.is_multiple_of(group))
        };
        let group = (1..=GRAINS).rev().map(|grains| grains * GRAIN).find(fits).expect("a group is made of grains");
        let group_of = std::array::from_fn(|grain| (grain * GRAIN / group) as u8);
        let slice = SLICE - SLICE % whole_steps(group);
        Self { columns, slice, slices: columns.div_ceil(slice), group, group_of }
    }

    pub(crate) fn columns_of(&self, slice: usize) -> Range<usize> {
        slice * self.slice..self.columns.min((slice + 1) * self.slice)
    }
}

impl Layout {
    pub(super) fn new(coding: Coding, scheme: Option<Scheme>, columns: usize, lanes: usize) -> Self {
        let shift = match scheme.map(|scheme| scheme.codes) {
            Some(crate::Codes::Integer { bits, zero }) => f32::from(1_u8 << (bits - 1)) - f32::from(zero),
            _ => 0.0,
        };
        let grouping = Grouping::new(columns, scheme.map_or(columns, |it| it.group));
        let layout = Self { coding, scheme, shift, grouping, lanes, slices: Default::default() };
        let [outer, scale, offset] = layout.field_bytes();
        let slices = [grouping.slice, grouping.columns_of(grouping.slices - 1).len()].map(|columns| {
            let steps = columns.div_ceil(STEP);
            let groups = usize::from(grouping.group_of[steps * STEP / GRAIN - 1]) + 1;
            let codes = (outer + groups * (scale + offset)).div_ceil(size_of::<u32>()) * lanes;
            Slice { steps, groups, header: 0, codes, end: codes + steps * coding.bits() * lanes }
        });
        Self { slices, ..layout }
    }

    pub(crate) fn has_offsets(&self) -> bool {
        self.shift != 0.0 || self.scheme.is_some_and(|scheme| scheme.offsets != Offsets::None)
    }

    /// A lane's bytes for the outer scales, for a group's scale and for its offset.
    #[inline(always)]
    fn field_bytes(&self) -> [usize; 3] {
        let Some(Scheme { scales, offsets, .. }) = self.scheme else { return [0; 3] };
        let [outer, scale] = match scales {
            Scales::Float(dtype) => [0, dtype.bytes()],
            Scales::E8m0 => [0, 1],
            Scales::E4m3 | Scales::Bytes | Scales::Nibbles => [4, 1],
        };
        let offset = match offsets {
            Offsets::ZeroPoints => 1,
            Offsets::Added if scales != Scales::Nibbles => scale,
            _ => 0,
        };
        [outer, scale, offset]
    }

    #[inline]
    pub(crate) fn slice(&self, index: usize) -> Slice {
        let (own, header) = (self.slices[usize::from(index + 1 == self.grouping.slices)], index * self.slices[0].end);
        Slice { header, codes: header + own.codes, end: header + own.end, ..own }
    }

    pub(crate) fn panel_len(&self) -> usize {
        self.slice(self.grouping.slices - 1).end
    }

    /// Writes the scales of `row` for the slice of this `index` to its lane of the `header`.
    pub(super) fn fill_header(&self, header: &mut [u32], index: usize, lane: usize, rows: &QuantizedRows, row: usize) {
        let Some(scheme) = self.scheme else { return };
        let (grouping, lanes, [outer_bytes, scale_bytes, _]) = (&self.grouping, self.lanes, self.field_bytes());
        let (outer, rest) = bytemuck::cast_slice_mut::<_, u8>(header).split_at_mut(outer_bytes * lanes);
        let (scales, offsets) = rest.split_at_mut(self.slice(index).groups * scale_bytes * lanes);
        if scheme.scales == Scales::E4m3 {
            put(outer, lane, rows.outer_scales[row].to_ne_bytes());
        } else if scheme.has_super_blocks() {
            let at = row * scheme.outer_groups(grouping.columns) + index;
            put(outer, lane, to_f16(rows.outer_scales[at]));
            put(outer, lanes + lane, rows.outer_offsets.get(at).map_or([0; 2], |&offset| to_f16(offset)));
        }
        let columns = grouping.columns_of(index);
        let first = row * scheme.groups(grouping.columns) + columns.start / scheme.group;
        let (mut saved, mut within) = (first, columns.start % scheme.group);
        for at in (0..columns.len().div_ceil(grouping.group)).map(|group| group * lanes + lane) {
            let (scale, offset) = (rows.scales[saved], rows.offsets.get(saved).copied().unwrap_or(0.0));
            let put_float = |to: &mut [u8], dtype, value: f32| match dtype {
                Dtype::F32 => put(to, at, value.to_ne_bytes()),
                Dtype::Bf16 => put(to, at, cut_to_bf16(value).to_ne_bytes()),
                Dtype::F16 => put(to, at, to_f16(value)),
            };
            match scheme.scales {
                Scales::Float(dtype) => put_float(scales, dtype, scale),
                Scales::E8m0 => scales[at] = (scale.to_bits() >> 23) as u8,
                Scales::E4m3 => {
                    let bits = cut_to_f16(scale / 256.0).to_bits();
                    scales[at] = (bits >> 8 & 0x80 | bits >> 7 & 0x7f) as u8;
                }
                Scales::Bytes => scales[at] = scale as i8 as u8,
                Scales::Nibbles => scales[at] = scale as u8 | (offset as u8) << 4,
            }
            match (scheme.offsets, scheme.scales) {
                (Offsets::ZeroPoints, _) => offsets[at] = offset as u8 ^ 0x80,
                (Offsets::Added, Scales::Float(dtype)) => put_float(offsets, dtype, offset),
                (Offsets::Added, Scales::Bytes) => offsets[at] = offset as i8 as u8,
                _ => {}
            }
            within += grouping.group;
            if within == scheme.group {
                (saved, within) = (saved + 1, 0);
            }
        }
    }

    /// Writes each group's scale and offset as float32, such that a weight is `level * scale + offset` for a level of the
    /// coding. The scales are then multiplied by `factor`. The groups lie `stride` values apart in `to`, each with its
    /// vector of scales and then that of offsets.
    #[inline(always)]
    pub(crate) fn expand_header<S: Bytes>(
        &self,
        s: S,
        header: &[f32],
        groups: usize,
        factor: f32,
        to: &mut [f32],
        stride: usize,
    ) {
        // E4M3 is unpacked as float16, whose exponent has a bias that is larger by eight.
        let factor = if self.coding == Coding::E4m3 { 256.0 * factor } else { factor };
        let ([outer_bytes, scale_bytes, offset_bytes], lanes) = (self.field_bytes(), S::LANES);
        assert!(size_of_val(header) >= (outer_bytes + groups * (scale_bytes + offset_bytes)) * lanes);
        assert!(to.len() >= (groups - 1) * stride + 2 * lanes);
        let (zero, factor, shift) = (s.splat(0.0), s.splat(factor), s.splat(self.shift));
        let Some(scheme) = self.scheme else {
            s.write(to, factor);
            return s.write(&mut to[lanes..], zero);
        };
        let outer = header.as_ptr().cast::<u8>();
        let scales = outer.wrapping_add(outer_bytes * lanes);
        let offsets = scales.wrapping_add(groups * scale_bytes * lanes);
        macro_rules! for_groups {
            (|$at:ident| $scale:expr, $added:expr) => {
                for group in 0..groups {
                    let $at = group * lanes;
                    let scale = $scale;
                    let offset = match scheme.offsets {
                        Offsets::None => s.mul(shift, scale),
                        Offsets::ZeroPoints => {
                            let from_middle = s.to_floats(s.load_bytes(offsets.add($at)));
                            s.mul(s.sub(s.splat(self.shift - 128.0), from_middle), scale)
                        }
                        Offsets::Added => s.fma(shift, scale, $added),
                    };
                    s.store(to.as_mut_ptr().add(group * stride), s.mul(scale, factor));
                    s.store(to.as_mut_ptr().add(group * stride + lanes), offset);
                }
            };
        }
        // SAFETY: every load and store lies within the lengths that are asserted above.
        unsafe {
            match scheme.scales {
                Scales::Float(Dtype::F32) => {
                    for_groups!(|at| s.load(scales.cast::<f32>().add(at)), s.load(offsets.cast::<f32>().add(at)))
                }
                Scales::Float(Dtype::Bf16) => {
                    for_groups!(|at| s.load_bf16(scales.add(2 * at).cast()), s.load_bf16(offsets.add(2 * at).cast()))
                }
                Scales::Float(Dtype::F16) => {
                    for_groups!(|at| s.load_f16(scales.add(2 * at).cast()), s.load_f16(offsets.add(2 * at).cast()))
                }
                // The least scale is subnormal, which would be slow, and becomes zero.
                Scales::E8m0 => {
                    for_groups!(|at| s.shift_left(s.and(s.load_bytes(scales.add(at)), s.bits(0xff)), 23), zero)
                }
                Scales::E4m3 => {
                    let outer = s.mul(s.load(outer.cast()), s.splat(256.0));
                    for_groups!(|at| s.mul(s.load_fp8(scales.add(at), 7, 0xbfff), outer), zero)
                }
                Scales::Bytes => {
                    let (outer, outer_offset) = (s.load_f16(outer.cast()), s.load_f16(outer.add(2 * lanes).cast()));
                    for_groups!(
                        |at| s.mul(s.to_floats(s.load_bytes(scales.add(at))), outer),
                        s.mul(s.to_floats(s.load_bytes(offsets.add(at))), outer_offset)
                    )
                }
                Scales::Nibbles => {
                    let (outer, outer_offset) = (s.load_f16(outer.cast()), s.load_f16(outer.add(2 * lanes).cast()));
                    let nibble = s.bits(0xf);
                    for_groups!(
                        |at| s.mul(s.to_floats(s.and(s.load_bytes(scales.add(at)), nibble)), outer),
                        s.mul(s.to_floats(s.and(s.shift_right(s.load_bytes(scales.add(at)), 4), nibble)), outer_offset)
                    )
                }
            }
        }
    }
}

fn put<const BYTES: usize>(to: &mut [u8], at: usize, bytes: [u8; BYTES]) {
    to.as_chunks_mut().0[at] = bytes;
}

fn to_f16(value: f32) -> [u8; 2] {
    if value.is_finite() { cut_to_f16(value) } else { f16::from_f32(value) }.to_ne_bytes()
}
