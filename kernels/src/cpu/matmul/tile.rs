//! The matmul's microkernel interface. A *tile* is a few rows times a few panels, summed in registers.

use super::reading::WIDE;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{Simd, prefetch_far, prefetch_near};

/// The innermost loop of the matmul, for one weight format.
pub(crate) trait Microkernel: Copy + Sync {
    type S: Simd;
    /// The microkernel for what [`Microkernel::widen`] writes. It takes the same activations, and gives the same sums.
    type Wide: Microkernel<S = Self::S>;
    /// Steps in one *slice* of the depth: as many as keep a tile's weights in the first-level cache.
    const SLICE: usize;
    /// The words of a slice of a packed row.
    const ROW_WORDS: usize;
    /// What packing a row costs, as a multiple of copying it.
    const PACKING: usize;
    /// From this many tiles on, widening a slice once beats widening it in each tile.
    const TILES_WORTH_WIDENING: usize;
    /// Whether a tile of three rows or more writes [`Tile::widened`] as it sums, in place of [`Microkernel::widen`]. The
    /// multiplications then hide the time of reading and widening.
    const WIDENS_AS_IT_SUMS: bool = false;
    const TILE_ROWS: usize = Self::S::TILE_ROWS;
    /// The fewest panels with which one row's chain of sums keeps up with the memory.
    const FEWEST_STREAMS: usize = 1;
    /// Whether [`Microkernel::sum`] gives a slice's own sums, which are then added to those of earlier slices.
    const STARTS_AFRESH: bool = false;

    fn simd(self) -> Self::S;
    fn wide(self) -> Self::Wide;

    /// As [`Simd::enter`].
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        self.simd().enter(work)
    }

    /// The words of a panel's first `steps` steps.
    fn words(steps: usize) -> usize;

    /// How often a tile prefetches in each step, if it must cover this many cache lines of each stream.
    fn prefetches(lines: usize) -> usize;

    /// Writes each slice of the row to its `place`, which has [`Microkernel::ROW_WORDS`] words.
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]);

    /// Converts some steps of a panel to the wide format, from the start of a slice on.
    fn widen(self, _from: &[f32], _steps: usize, _to: &mut [f32]) {}

    /// Adds the tile's steps to `sums`, one after another whatever the tile's shape. That is what makes a row's result
    /// independent of its batch.
    ///
    /// # Safety
    /// The tile's activations and weights are readable for `ROWS` rows and `PANELS` streams of its steps.
    unsafe fn sum<const ROWS: usize, const PANELS: usize>(self, tile: &Tile, sums: &mut Sums<Self::S, ROWS, PANELS>);
}

pub(crate) type Sums<S, const ROWS: usize, const PANELS: usize> = [[<S as Simd>::V; PANELS]; ROWS];

#[derive(Clone, Copy)]
pub(crate) struct Tile {
    /// The number of steps, which is at most a slice's.
    pub(super) steps: usize,
    /// The rows' slices, one after another.
    pub(super) activations: *const f32,
    pub(super) weights: *const f32,
    /// Words between the streams' weights.
    pub(super) weights_stride: usize,
    /// Room for a whole slice of each stream in the wide format.
    pub(super) widened: *mut f32,
    /// Whether later tiles will read it.
    pub(super) widens: bool,
    pub(super) sums: *mut f32,
    /// Values between the sums of two rows, and of two streams.
    pub(super) sums_strides: [usize; 2],
    /// Whether the sums hold those of earlier slices.
    pub(super) resume: bool,
    pub(super) ahead: Prefetch,
}

/// The weights to prefetch while the tile computes.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    pub(super) start: *const u8,
    pub(super) stream_bytes: usize,
    /// Prefetches of each stream in a step.
    pub(super) count: usize,
    /// The bytes from one prefetch to the next.
    pub(super) step_bytes: usize,
    /// Whether they go to the first-level cache.
    pub(super) is_near: bool,
}

impl Prefetch {
    #[inline(always)]
    pub(super) fn next<const PANELS: usize>(&mut self) {
        let lines = (0..PANELS).map(|panel| self.start.wrapping_add(panel * self.stream_bytes));
        if self.is_near {
            lines.for_each(prefetch_near)
        } else {
            lines.for_each(prefetch_far)
        }
        self.start = self.start.wrapping_add(self.step_bytes);
    }
}

impl Tile {
    /// Multiplies `count` tiles of `rows` rows, and moves on to the rows after them.
    ///
    /// # Safety
    /// The pointers are valid for what their fields describe, and nothing else uses the sums meanwhile.
    pub(super) unsafe fn multiply<R: Microkernel>(&mut self, kernel: R, count: usize, rows: usize, streams: usize) {
        // SAFETY: the constant equals the number that the caller vouches for.
        unsafe {
            match streams {
                _ if count == 0 => {}
                1 => self.multiply_streams::<R, 1>(kernel, count, rows),
                2 => self.multiply_streams::<R, 2>(kernel, count, rows),
                3 => self.multiply_streams::<R, 3>(kernel, count, rows),
                WIDE => self.multiply_streams::<R, WIDE>(kernel, count, rows),
                streams => unreachable!("no tile has {streams} streams"),
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_streams<R: Microkernel, const PANELS: usize>(&mut self, kernel: R, count: usize, rows: usize) {
        macro_rules! for_rows {
            ($($rows:literal)*) => {
                match rows {
                    $($rows if const { $rows <= 2 || $rows <= R::TILE_ROWS && PANELS <= R::S::TILE_VECTORS } => {
                        kernel.enter(#[inline(always)] || self.multiply_shaped::<R, $rows, PANELS>(kernel, count))
                    })*
                    rows => unreachable!("no tile has {rows} rows"),
                }
            };
        }
        // SAFETY: the constant equals the number that `multiply`'s caller vouches for.
        unsafe { for_rows!(1 2 3 4 5 6 7 8) }
    }

    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
    unsafe fn multiply_shaped<R: Microkernel, const ROWS: usize, const PANELS: usize>(
        &mut self,
        kernel: R,
        count: usize,
    ) {
        let (s, mut tile, [row_stride, stream_stride]) = (kernel.simd(), *self, self.sums_strides);
        for _ in 0..count {
            let mut sums = [[s.splat(0.0); PANELS]; ROWS];
            // SAFETY: every offset stays within the rows and streams that `multiply`'s caller vouches for.
            unsafe {
                if tile.resume && !R::STARTS_AFRESH {
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            sums[row][panel] = s.load(tile.sums.add(row * row_stride + panel * stream_stride));
                        }
                    }
                }
                kernel.sum(&tile, &mut sums);
                if tile.resume && R::STARTS_AFRESH {
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            let earlier = s.load(tile.sums.add(row * row_stride + panel * stream_stride));
                            sums[row][panel] = s.add(earlier, sums[row][panel]);
                        }
                    }
                }
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        s.store(tile.sums.add(row * row_stride + panel * stream_stride), sums[row][panel]);
                    }
                }
            }
            tile.activations = tile.activations.wrapping_add(ROWS * R::ROW_WORDS);
            tile.sums = tile.sums.wrapping_add(ROWS * row_stride);
            tile.ahead.start = tile.ahead.start.wrapping_add(tile.steps * tile.ahead.count * tile.ahead.step_bytes);
        }
        *self = tile;
    }
}
