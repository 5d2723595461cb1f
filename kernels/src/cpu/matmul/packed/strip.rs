//! The operands of the innermost loops, which those for integers and for floats share.

use crate::cpu::matrix::packed::STREAMS;
use crate::cpu::matrix::packed::codes::STEP;
use crate::cpu::matrix::packed::layout::{GRAIN, Layout, Slice};
use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::{Bytes, Simd, prefetch_far, prefetch_near, vectorized};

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
    /// Whether they go to the first-level cache.
    pub(super) is_near: bool,
}

/// Values between the expanded scales of two groups.
pub(super) const fn group_stride<S: Simd>() -> usize {
    2 * STREAMS * S::LANES
}

impl Strip<'_> {
    /// Takes a turn of prefetching for each stream.
    pub(super) fn expand_scales<S: Bytes>(&mut self, s: S, factor: f32, ahead: &mut Prefetch) {
        let Slice { header, codes, groups, .. } = self.slice;
        vectorized!(s, {
            for stream in 0..STREAMS {
                ahead.turn();
                let header = &self.panels[stream * self.stride..][header..codes];
                let to = &mut self.scales[2 * stream * S::LANES..];
                self.layout.expand_header(s, header, groups, factor, to, group_stride::<S>());
            }
        })
    }

    /// Spreads the prefetching of a slice's worth of words over some `passes`. Each expands the scales, and then goes
    /// through the grains so many `times`.
    pub(super) fn prefetch(&self, passes: usize, times: usize) -> Prefetch {
        let turns = passes * (STREAMS + times * self.slice.steps * STEP / GRAIN);
        // A turn is a few bytes where rows are many, so it counts fractions of a byte.
        let turn = ((self.slice.end - self.slice.header) * size_of::<f32>() * FRACTIONS).div_ceil(turns) as isize;
        Prefetch {
            next: self.ahead.cast(),
            stream_bytes: self.stride * size_of::<f32>(),
            owed: 0,
            turn,
            is_near: self.is_near,
        }
    }
}

const FRACTIONS: usize = 256;

/// Prefetches the weights at an even pace, since a burst would stall and a pause would leave the memory idle.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    next: *const u8,
    stream_bytes: usize,
    /// What is due of each stream, and what a turn adds to that.
    owed: isize,
    turn: isize,
    is_near: bool,
}

impl Prefetch {
    #[inline(always)]
    pub(super) fn turn(&mut self) {
        self.owed += self.turn;
        while self.owed > 0 {
            let lines = (0..STREAMS).map(|stream| self.next.wrapping_add(stream * self.stream_bytes));
            if self.is_near {
                lines.for_each(prefetch_near)
            } else {
                lines.for_each(prefetch_far)
            }
            self.next = self.next.wrapping_add(CACHE_LINE);
            self.owed -= (CACHE_LINE * FRACTIONS) as isize;
        }
    }
}

/// Whether it has sixteen vector registers, and not 32.
pub(super) const fn has_few_registers<S: Simd>() -> bool {
    S::TILE_VECTORS == 2
}

/// Shares some rows evenly among as few tiles as can take them.
pub(super) fn tile_heights(rows: usize, tallest: usize) -> impl ExactSizeIterator<Item = usize> + Clone {
    let tiles = rows.div_ceil(tallest);
    let (least, taller) = if tiles > 1 { (rows / tiles, rows % tiles) } else { (rows, 0) };
    (0..tiles).map(move |index| least + usize::from(index < taller))
}

/// The panels that a tile of so many rows multiplies at once. Sixteen registers hold the sums of only two.
pub(super) const fn tile_width<S: Simd>(rows: usize) -> usize {
    if rows > 2 && has_few_registers::<S>() { STREAMS / 2 } else { STREAMS }
}
