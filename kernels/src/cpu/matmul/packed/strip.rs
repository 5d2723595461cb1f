//! The operands of the innermost loops, which those for integers and for floats share.

use super::super::tile::Prefetch;
use crate::cpu::matrix::packed::STREAMS;
use crate::cpu::matrix::packed::layout::{Layout, Slice};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::{Bytes, Simd};

/// The words of a tile's unpacked weights, which stay in the first-level cache.
pub(super) const UNPACKED_WORDS: usize = 4096;

/// One slice of [`STREAMS`] panels, and all of a task's rows.
pub(super) struct Strip<'a> {
    pub(super) layout: &'a Layout,
    pub(super) slice: Slice,
    /// It starts with the first panel, and ends with the last one.
    pub(super) panels: &'a [f32],
    /// Words between two of the panels.
    pub(super) stride: usize,
    pub(super) rows: usize,
    pub(super) activations: &'a [f32],
    /// They start with the first panel's, and are added to.
    pub(super) sums: &'a mut [f32],
    /// Values between the sums of two rows, and of two panels.
    pub(super) sums_strides: [usize; 2],
    /// For each group and then each panel, a vector of scales and one of offsets.
    pub(super) scales: &'a mut [f32],
    pub(super) unpacked: &'a mut [f32],
    /// The first panel's words to prefetch.
    pub(super) ahead: *const f32,
}

/// Values between the expanded scales of two groups.
pub(super) const fn group_stride<S: Simd>() -> usize {
    2 * STREAMS * S::LANES
}

impl Strip<'_> {
    pub(super) fn expand_scales<S: Bytes>(&mut self, s: S, factor: f32) {
        let Slice { header, codes, groups, .. } = self.slice;
        for stream in 0..STREAMS {
            let (header, to) =
                (&self.panels[stream * self.stride..][header..codes], &mut self.scales[2 * stream * S::LANES..]);
            self.layout.expand_header(s, header, groups, factor, to, group_stride::<S>());
        }
    }

    /// Spreads the prefetching of a slice's worth of words over so many `turns`.
    pub(super) fn prefetch(&self, turns: usize) -> Prefetch {
        let bytes = ((self.slice.end - self.slice.header) * size_of::<f32>()).div_ceil(turns);
        let count = bytes.div_ceil(CACHE_LINE);
        let stream_bytes = self.stride * size_of::<f32>();
        Prefetch { start: self.ahead.cast(), stream_bytes, count, step_bytes: bytes.div_ceil(count) }
    }
}

/// Takes one of the turns of [`Strip::prefetch`].
#[inline(always)]
pub(super) fn prefetch_turn(ahead: &mut Prefetch) {
    for _ in 0..ahead.count {
        ahead.next::<STREAMS>();
    }
}

/// The panels that a tile of so many rows multiplies at once. Sixteen registers hold the sums of only two.
pub(super) const fn tile_width<S: Simd>(rows: usize) -> usize {
    if rows > 2 && S::TILE_VECTORS == 2 { STREAMS / 2 } else { STREAMS }
}
