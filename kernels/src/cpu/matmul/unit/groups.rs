//! What both units' kernels for int8 and int4 panels share: the packed rows, and the scaling of a group's sums.

use half::bf16;

use super::super::integers::Integers;
use super::super::tile::Microkernel;
use crate::cpu::matrix::integers::scale_vectors;
use crate::cpu::memory::Scratch;
use crate::cpu::quantize::{Activations, QUADS};
use crate::cpu::simd::{Dots, MAX_LANES, Simd};

/// A slice of a packed row has its groups' quads, a group after another. Then come a vector of their scales, and one of
/// the floats that cancel the weights' zero point.
pub(super) const fn row_words<S: Simd>() -> usize {
    (QUADS + 2) * S::LANES
}

#[inline(always)]
pub(super) fn pack<'a, D: Dots, const NIBBLES: bool>(
    base: Integers<D, NIBBLES>,
    row: &[f32],
    scratch: &mut Scratch,
    place: impl Fn(usize) -> &'a mut [f32],
) {
    assert!(!D::SUMS_HALVES, "a matrix unit's sums have 32 bits");
    let (s, lanes) = (base.simd(), D::S::LANES);
    base.quantize(
        row,
        scratch,
        #[inline(always)]
        |slice, Activations { quads, scale, starts }| {
            let (groups, rest) = place(slice).split_at_mut(QUADS * lanes);
            s.write(rest, scale);
            s.write(&mut rest[lanes..], s.to_floats(starts[0]));
            for (quad, of_each_group) in quads.into_iter().enumerate() {
                let mut words = [0.0; MAX_LANES];
                s.write(&mut words, of_each_group);
                groups.chunks_exact_mut(QUADS).zip(words).for_each(|(group, word)| group[quad] = word);
            }
        },
    );
}

/// A panel's staged slice, as [`Microkernel::widen`] writes it.
#[derive(Clone, Copy)]
pub(super) struct Staged<'a> {
    scales: &'a [bf16],
    quads: &'a [f32],
}

impl<'a> Staged<'a> {
    #[inline(always)]
    pub(super) fn new<S: Simd>(staged: &'a [f32], groups: usize) -> Self {
        let (scales, quads) = staged.split_at(scale_vectors(groups) * S::LANES);
        Self { scales: bytemuck::cast_slice(scales), quads }
    }

    /// A vector for each of the group's quads.
    #[inline(always)]
    pub(super) fn quads<S: Simd>(self, group: usize) -> &'a [f32] {
        &self.quads[group * QUADS * S::LANES..][..QUADS * S::LANES]
    }

    #[inline(always)]
    pub(super) fn scales<S: Simd>(self, s: S, group: usize) -> S::V {
        // SAFETY: the slicing checks that there are `LANES` values.
        unsafe { s.load_bf16(self.scales[group * S::LANES..][..S::LANES].as_ptr()) }
    }
}

/// Adds a group's `integers` to the `sum` of a packed `row`. Both they and the row's correction are below 2²⁴, so adding
/// them as floats is exact, and the rest is the vector microkernel's arithmetic.
#[inline(always)]
pub(super) fn add_group<S: Simd>(s: S, sum: S::V, integers: S::V, scales: S::V, row: &[f32], group: usize) -> S::V {
    let total = s.add(s.to_floats(integers), s.splat(row[(QUADS + 1) * S::LANES + group]));
    s.fma(s.mul(total, scales), s.splat(row[QUADS * S::LANES + group]), sum)
}
