//! AMX on bfloat16 and float16 weights, which are held in fixed point.
//!
//! AMX's own bfloat16 product would round the activations to eight bits, and add in another order than the vectors do.
//! So each 16-bit integer is split into a signed high byte and an unsigned low one, and four int8 products make the exact
//! sum. That takes as long as the two bfloat16 products that would keep the activations' digits.

use super::super::fixed::Fixed;
use super::super::tile::Microkernel;
use super::tile::{UnitKernel, UnitTile};
use crate::cpu::matrix::compact;
use crate::cpu::matrix::fixed::SLICE;
use crate::cpu::memory::Scratch;
use crate::cpu::simd::{ACTIVATIONS, Dots, PairDots, Simd, TILE_SIDE, TileConfig, Tiles, WEIGHTS, vectorized};

/// The pairs of a *block*, whose low bytes fill a tile's depth, and then its high bytes.
const BLOCK: usize = 2 * TILE_SIDE;

/// The tiles of sums, by how many of a product's two bytes are high.
const LOW: usize = 0;
const MIXED: usize = 1;
const HIGH: usize = 2;

#[derive(Clone, Copy)]
pub(crate) struct TilePairs<T, const COMPACT: bool>(pub(crate) T);

type S<T> = <<T as Tiles>::D as Dots>::S;

/// The low bytes of each lane's two pairs, and their high bytes.
#[inline(always)]
fn split<S: Simd>(s: S, first: S::V, second: S::V) -> [S::V; 2] {
    let (even, odd) = (s.bits(0x00ff_00ff), s.bits(0xff00_ff00));
    [
        s.or(s.and(first, even), s.and(s.shift_left(second, 8), odd)),
        s.or(s.and(s.shift_right(first, 8), even), s.and(second, odd)),
    ]
}

impl<T: Tiles<D: PairDots>, const COMPACT: bool> TilePairs<T, COMPACT> {
    /// A vector of a slice's pairs. Past its `steps` they are zeros, so the activations there may be anything.
    #[inline(always)]
    fn pair(self, slice: &[f32], steps: usize, pair: usize) -> <S<T> as Simd>::V {
        let (d, s, lanes) = (self.0.dots(), self.0.dots().simd(), S::<T>::LANES);
        if pair >= steps {
            s.splat(0.0)
        } else if COMPACT {
            // SAFETY: the slicing checks that there are three vectors.
            unsafe { compact::load_pair(d, slice[(1 + pair / 4 * 3) * lanes..][..3 * lanes].as_ptr(), pair % 4) }
        } else {
            s.read(&slice[(1 + pair) * lanes..])
        }
    }
}

impl<T: Tiles<D: PairDots>, const COMPACT: bool> UnitKernel for TilePairs<T, COMPACT> {
    type Base = Fixed<T::D, COMPACT>;
    const ROWS: usize = TILE_SIDE;
    const PANELS: usize = 1;
    const ROW_WORDS: usize = <Self::Base as Microkernel>::ROW_WORDS;
    const SPARE_WORDS: usize = 3 * TILE_SIDE * S::<T>::LANES;

    fn base(self) -> Self::Base {
        Fixed(self.0.dots())
    }

    fn with_unit(self, rows: usize, work: impl FnOnce()) {
        self.0.with_tiles(TileConfig::new(rows, S::<T>::LANES), work);
    }

    #[inline(always)]
    fn pack<'a>(self, row: &[f32], scratch: &mut Scratch, place: impl Fn(usize) -> &'a mut [f32]) {
        let (s, lanes) = (self.0.dots().simd(), S::<T>::LANES);
        self.base().pack(row, scratch, &place);
        for slice in 0..row.len().div_ceil(2 * SLICE) {
            for block in place(slice)[..SLICE].chunks_exact_mut(BLOCK) {
                let (first, second) = block.split_at_mut(TILE_SIDE);
                for (first, second) in first.chunks_exact_mut(lanes).zip(second.chunks_exact_mut(lanes)) {
                    let [low, high] = split(s, s.read(first), s.read(second));
                    s.write(first, low);
                    s.write(second, high);
                }
            }
        }
    }

    fn stage(self, from: &[f32], steps: usize, to: &mut [f32]) {
        let (s, lanes) = (self.0.dots().simd(), S::<T>::LANES);
        vectorized!(s, {
            s.write(to, s.read(from));
            for (start, block) in (0..steps).step_by(BLOCK).zip(to[lanes..].chunks_exact_mut(BLOCK * lanes)) {
                for four in 0..TILE_SIDE / 4 {
                    for quad in [4 * four, 4 * four + 1, 4 * four + 2, 4 * four + 3] {
                        let first = self.pair(from, steps, start + quad);
                        let [low, high] = split(s, first, self.pair(from, steps, start + TILE_SIDE + quad));
                        s.write(&mut block[quad * lanes..], low);
                        s.write(&mut block[(TILE_SIDE + quad) * lanes..], high);
                    }
                }
            }
        });
    }

    unsafe fn add(self, UnitTile { rows, done, steps, activations, staged, spare, sums, sums_stride }: UnitTile) {
        const HIGH_ACTIVATIONS: usize = ACTIVATIONS + 1;
        const HIGH_WEIGHTS: usize = WEIGHTS + 1;
        let (tiles, d, s, lanes) = (self.0, self.0.dots(), self.0.dots().simd(), S::<T>::LANES);
        let ((scales, weights), spare) = (staged.split_at(lanes), &mut spare[..Self::SPARE_WORDS]);
        assert!(steps <= SLICE && weights.len() >= SLICE * lanes && activations.len() == rows * Self::ROW_WORDS);
        // SAFETY: the caller has configured the tiles for these rows. Each of them, and the weights, have a whole slice
        // (asserted above), and `spare` was cut to hold the sums for the most rows.
        unsafe {
            tiles.zero::<LOW>();
            tiles.zero::<MIXED>();
            tiles.zero::<HIGH>();
            for start in (0..steps).step_by(BLOCK) {
                tiles.load::<ACTIVATIONS>(activations.as_ptr().add(start), Self::ROW_WORDS);
                tiles.load::<HIGH_WEIGHTS>(weights.as_ptr().add((start + TILE_SIDE) * lanes), lanes);
                tiles.dot::<MIXED, ACTIVATIONS, HIGH_WEIGHTS>([false, true]);
                tiles.load::<WEIGHTS>(weights.as_ptr().add(start * lanes), lanes);
                tiles.dot::<LOW, ACTIVATIONS, WEIGHTS>([false, false]);
                tiles.load::<HIGH_ACTIVATIONS>(activations.as_ptr().add(start + TILE_SIDE), Self::ROW_WORDS);
                tiles.dot::<HIGH, HIGH_ACTIVATIONS, HIGH_WEIGHTS>([true, true]);
                tiles.dot::<MIXED, HIGH_ACTIVATIONS, WEIGHTS>([true, false]);
            }
            tiles.store::<LOW>(spare.as_mut_ptr().add(LOW * lanes), 3 * lanes);
            tiles.store::<HIGH>(spare.as_mut_ptr().add(HIGH * lanes), 3 * lanes);
            tiles.store::<MIXED>(spare.as_mut_ptr().add(MIXED * lanes), 3 * lanes);
        }
        vectorized!(s, {
            let each_row = activations.chunks_exact(Self::ROW_WORDS).zip(spare.chunks_exact(3 * lanes));
            for ((row, parts), sums) in each_row.zip(sums.chunks_mut(sums_stride)).skip(done) {
                let upper =
                    d.add_integers(s.shift_left(s.read(&parts[HIGH * lanes..]), 8), s.read(&parts[MIXED * lanes..]));
                let total = s.to_floats(d.add_integers(s.shift_left(upper, 8), s.read(&parts[LOW * lanes..])));
                s.write(sums, s.fma(s.mul(total, s.read(scales)), s.splat(row[SLICE]), s.read(sums)));
            }
        });
    }
}
