//! Multiplies dequantized weights by float32 activations. Every sum is one chain of multiply-adds, in the order of the
//! held columns.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use super::strip::{Prefetch, Strip, UNPACKED_WORDS, group_stride, tile_heights, tile_width};
use crate::cpu::matrix::packed::STREAMS;
use crate::cpu::matrix::packed::codes::{Levels, QUADS, STEP, with_levels};
use crate::cpu::matrix::packed::layout::{GRAIN, SLICE};
use crate::cpu::simd::{Bytes, MAX_LANES, Simd, prefetch_near, vectorized};

/// A slice of a packed row. One more cache line keeps the rows out of each other's cache sets.
pub(super) const WORDS: usize = SLICE + MAX_LANES;
const TILE_ROWS: usize = 6;

/// Adds the strip's products to its sums.
pub(super) fn add<S: Bytes>(s: S, mut strip: Strip) {
    let (layout, slice, rows, lanes) = (strip.layout, strip.slice, strip.rows, S::LANES);
    let heights = tile_heights(rows, TILE_ROWS);
    let mut ahead = strip.prefetch(1, heights.len() + usize::from(rows > 1));
    strip.expand_scales(s, 1.0, &mut ahead);
    if rows == 1 {
        return with_levels!(layout.coding, |levels| vectorized!(s, add_row(s, levels, &mut strip, ahead)));
    }
    // A slice of floats is too large for the first-level cache, so it goes a few steps at a time.
    let (stream_words, most_steps) = (UNPACKED_WORDS / STREAMS, UNPACKED_WORDS / (STREAMS * STEP * lanes));
    for steps in (0..slice.steps).step_by(most_steps).map(|first| first..slice.steps.min(first + most_steps)) {
        for (index, step) in steps.clone().enumerate() {
            for stream in 0..STREAMS {
                if stream % 2 == 0 {
                    ahead.turn();
                }
                let codes = &strip.panels[stream * strip.stride + slice.codes + step * layout.coding.bits() * lanes..];
                let to = &mut strip.unpacked[stream * stream_words + index * STEP * lanes..];
                layout.dequantize(s, codes, step, (&strip.scales[2 * stream * lanes..], group_stride::<S>()), to);
            }
        }
        let mut tile = Tile {
            grains: steps.len() * STEP / GRAIN,
            weights: strip.unpacked.as_ptr(),
            activations: strip.activations[steps.start * STEP..].as_ptr(),
            sums: strip.sums.as_mut_ptr(),
            sums_strides: strip.sums_strides,
            ahead,
        };
        for rows in heights.clone() {
            // SAFETY: the tiles add up to the strip's rows, which its slices were cut to hold, and these steps of every
            // stream were dequantized above.
            unsafe {
                match rows {
                    2 => vectorized!(s, tile.add::<S, 2>(s)),
                    3 => vectorized!(s, tile.add::<S, 3>(s)),
                    4 => vectorized!(s, tile.add::<S, 4>(s)),
                    5 => vectorized!(s, tile.add::<S, 5>(s)),
                    TILE_ROWS => vectorized!(s, tile.add::<S, TILE_ROWS>(s)),
                    rows => unreachable!("no tile has {rows} rows"),
                }
            }
        }
        ahead = tile.ahead;
    }
}

#[inline(always)]
fn add_row<S: Bytes>(s: S, levels: impl Levels, strip: &mut Strip, mut ahead: Prefetch) {
    let (grains, step_words) = (strip.slice.steps * STEP / GRAIN, strip.layout.coding.bits() * S::LANES);
    let (mut sums, stride) = ([s.splat(0.0); STREAMS], strip.stride);
    for stream in 0..STREAMS {
        sums[stream] = s.read(&strip.sums[stream * strip.sums_strides[1]..]);
    }
    for (grain, activations) in strip.activations.chunks_exact(GRAIN).take(grains).enumerate() {
        ahead.turn();
        let group = usize::from(strip.layout.grouping.group_of[grain]);
        let scales = &strip.scales[group * group_stride::<S>()..][..group_stride::<S>()];
        let codes = strip.panels[strip.slice.codes + grain / 2 * step_words..].as_ptr();
        for (quad, activations) in (grain % 2 * QUADS / 2..).zip(activations.chunks_exact(4)) {
            for which in 0..4 {
                for stream in 0..STREAMS {
                    // SAFETY: the panels were cut to hold this step of each stream.
                    let levels = unsafe { levels.load(s, codes.add(stream * stride), quad, which) };
                    let scales = &scales[2 * stream * S::LANES..];
                    let weights = s.fma(levels, s.read(scales), s.read(&scales[S::LANES..]));
                    sums[stream] = s.fma(s.splat(activations[which]), weights, sums[stream]);
                }
            }
        }
    }
    for stream in 0..STREAMS {
        s.write(&mut strip.sums[stream * strip.sums_strides[1]..], sums[stream]);
    }
}

/// Some rows times a few dequantized steps of each stream.
struct Tile {
    grains: usize,
    weights: *const f32,
    activations: *const f32,
    sums: *mut f32,
    sums_strides: [usize; 2],
    ahead: Prefetch,
}

impl Tile {
    /// Adds the products of `ROWS` rows to their sums, and moves on to the rows after them.
    ///
    /// # Safety
    /// The pointers are valid for what their fields describe, and nothing else uses the sums meanwhile.
    #[inline(always)]
    unsafe fn add<S: Simd, const ROWS: usize>(&mut self, s: S) {
        let (width, [row_stride, stream_stride], mut ahead) = (tile_width::<S>(ROWS), self.sums_strides, self.ahead);
        for first in (0..STREAMS / width).map(|index| index * width) {
            let (mut sums, to) = ([[s.splat(0.0); STREAMS]; ROWS], self.sums.wrapping_add(first * stream_stride));
            // SAFETY: every offset stays within the rows, streams and steps that the caller vouches for.
            unsafe {
                for row in 0..ROWS {
                    for stream in 0..width {
                        sums[row][stream] = s.load(to.add(row * row_stride + stream * stream_stride));
                    }
                }
                for grain in 0..self.grains {
                    if first == 0 {
                        ahead.turn();
                    }
                    for row in ROWS..2 * ROWS {
                        prefetch_near(self.activations.wrapping_add(row * WORDS + grain * GRAIN).cast());
                    }
                    for column in grain * GRAIN..(grain + 1) * GRAIN {
                        let mut weights = [s.splat(0.0); STREAMS];
                        for stream in 0..width {
                            weights[stream] = s.load(
                                self.weights.add((first + stream) * UNPACKED_WORDS / STREAMS + column * S::LANES),
                            );
                        }
                        for row in 0..ROWS {
                            let activation = s.splat(*self.activations.add(row * WORDS + column));
                            for stream in 0..width {
                                sums[row][stream] = s.fma(activation, weights[stream], sums[row][stream]);
                            }
                        }
                    }
                }
                for row in 0..ROWS {
                    for stream in 0..width {
                        s.store(to.add(row * row_stride + stream * stream_stride), sums[row][stream]);
                    }
                }
            }
        }
        self.ahead = ahead;
        self.activations = self.activations.wrapping_add(ROWS * WORDS);
        self.sums = self.sums.wrapping_add(ROWS * row_stride);
    }
}
