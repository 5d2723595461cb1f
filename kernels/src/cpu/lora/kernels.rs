//! The loops of a LoRA. Each sum is one chain of float32 multiply-adds whatever its tile, so no row depends on its batch.

#![allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]

use std::ops::Range;
use std::ptr::without_provenance;

use half::{bf16, f16};

use crate::cpu::memory::CACHE_LINE;
use crate::cpu::simd::{Simd, prefetch_near, vectorized};
use crate::{Tensor, Values};

/// The sums and the operands of a tile that shrinks fill sixteen registers.
pub(super) const ROW_TILE: usize = 3;
pub(super) const RANK_TILE: usize = 4;
/// So many rows are expanded at once, which hides the latency of their multiply-adds.
const EXPANDED_ROWS: usize = 8;

/// Where the weights for one vector of results are. They are zeros for any other rank, since those belong to other parts.
#[derive(Clone, Copy)]
pub(super) struct Panel {
    first_rank: u32,
    ranks: u32,
    first_row: u32,
}

impl Panel {
    pub(super) fn new(ranks: Range<usize>, first_row: usize) -> Self {
        let narrow = |value: usize| u32::try_from(value).expect("a LoRA is smaller than its base");
        Self { first_rank: narrow(ranks.start), ranks: narrow(ranks.len()), first_row: narrow(first_row) }
    }

    pub(super) fn address(self, factor: &Tensor) -> usize {
        address(factor, self.first_row as usize)
    }
}

/// Where a `row` of a `factor` is, for prefetching it.
pub(super) fn address(factor: &Tensor, row: usize) -> usize {
    let at = row * factor.columns();
    match factor.values() {
        Values::F32(values) => values[at..].as_ptr().addr(),
        Values::Bf16(values) => values[at..].as_ptr().addr(),
        Values::F16(values) => values[at..].as_ptr().addr(),
    }
}

/// A type that the factors are held in.
trait Factor: Sized {
    /// The first `LANES` values.
    fn read<S: Simd>(s: S, from: &[Self]) -> S::V;
}

macro_rules! factors {
    ($($type:ty: $load:ident),*) => {$(
        impl Factor for $type {
            #[inline(always)]
            fn read<S: Simd>(s: S, from: &[Self]) -> S::V {
                // SAFETY: the slicing checks that there are `LANES` values.
                unsafe { s.$load(from[..S::LANES].as_ptr()) }
            }
        }
    )*};
}
factors!(f32: load, bf16: load_bf16, f16: load_f16);

/// Compiles `$body` for each type that the tensor's `$values` may have.
macro_rules! with_values {
    ($s:expr, $tensor:expr, |$values:ident| $body:expr) => {
        match $tensor.values() {
            Values::F32($values) => vectorized!($s, $body),
            Values::Bf16($values) => vectorized!($s, $body),
            Values::F16($values) => vectorized!($s, $body),
        }
    };
}

/// The dot products of the first `count` of the `inputs` with a tile of the rows of `factor`, from `rank` on. With an
/// adapter for each row every factor comes from memory, so a row that is alone prefetches the tile at the `next` address.
pub(super) fn shrink<S: Simd>(
    s: S,
    factor: &Tensor,
    rank: usize,
    inputs: [&[f32]; ROW_TILE],
    count: usize,
    next: usize,
) -> [[f32; RANK_TILE]; ROW_TILE] {
    let stride = factor.columns();
    with_values!(s, factor, |values| {
        let rows = std::array::from_fn(|at| &values[(rank + at) * stride..][..stride]);
        if count == 1 { [dots(s, rows, [inputs[0]], next)[0]; ROW_TILE] } else { dots(s, rows, inputs, next) }
    })
}

#[inline(always)]
fn dots<S: Simd, F: Factor, const ROWS: usize>(
    s: S,
    factor: [&[F]; RANK_TILE],
    inputs: [&[f32]; ROWS],
    next: usize,
) -> [[f32; RANK_TILE]; ROWS] {
    let (width, mut sums) = (inputs[0].len(), [[s.splat(0.0); RANK_TILE]; ROWS]);
    let whole = width - width % S::LANES;
    // Apart from the loop, the padding's call keeps no sum out of its register.
    macro_rules! step {
        ($at:expr, $read:ident) => {
            let mut values = [s.splat(0.0); ROWS];
            for row in 0..ROWS {
                values[row] = s.$read(&inputs[row][..width][$at..]);
            }
            for rank in 0..RANK_TILE {
                let weights = F::read(s, &factor[rank][..factor[0].len()][$at..]);
                for row in 0..ROWS {
                    sums[row][rank] = s.fma(values[row], weights, sums[row][rank]);
                }
            }
        };
    }
    for at in (0..whole).step_by(S::LANES) {
        for line in (0..RANK_TILE * S::LANES).step_by(CACHE_LINE / size_of::<F>()).filter(|_| ROWS == 1) {
            prefetch_near(without_provenance(next + (RANK_TILE * at + line) * size_of::<F>()));
        }
        step!(at, read);
    }
    if whole < width {
        step!(whole, read_padded);
    }
    let mut totals = [[0.0; RANK_TILE]; ROWS];
    for row in 0..ROWS {
        for rank in 0..RANK_TILE {
            totals[row][rank] = s.sum_lanes(sums[row][rank]);
        }
    }
    totals
}

/// Adds each `shrunk` row times the `panels` of `factor` to its `sums`, and then applies any scales and shifts, of which
/// `affine` has a vector each for every panel. Rows are given with their stride. A row that is expanded alone
/// prefetches as much as it reads, from the `next` address on.
pub(super) fn expand<S: Simd>(
    s: S,
    factor: &Tensor,
    panels: &[Panel],
    affine: Option<&[f32]>,
    (shrunk, stride): (&[f32], usize),
    (sums, sums_stride): (&mut [f32], usize),
    next: usize,
) {
    assert_eq!(factor.columns(), S::LANES, "matmul: the LoRA was packed for another instruction set");
    let ahead = panels.first().map_or(0, |first| next.wrapping_sub(first.address(factor)));
    with_values!(s, factor, |values| {
        let (rows, mut row) = (shrunk.len() / stride, 0);
        while row < rows {
            let count = if rows - row >= EXPANDED_ROWS { EXPANDED_ROWS } else { 1 };
            for (index, panel) in panels.iter().enumerate().filter(|(_, panel)| panel.ranks > 0) {
                let weights = &values[panel.first_row as usize * S::LANES..][..panel.ranks as usize * S::LANES];
                let from = (&shrunk[row * stride + panel.first_rank as usize..], stride);
                let to = (&mut sums[row * sums_stride + index * S::LANES..], sums_stride);
                match count {
                    1 => add_panel::<S, _, 1>(s, weights, from, to, ahead),
                    _ => add_panel::<S, _, EXPANDED_ROWS>(s, weights, from, to, ahead),
                }
            }
            row += count;
        }
    });
    let Some(affine) = affine else { return };
    vectorized!(s, {
        for row in 0..shrunk.len() / stride {
            for (to, both) in sums[row * sums_stride..].chunks_mut(S::LANES).zip(affine.chunks(2 * S::LANES)) {
                s.write(to, s.fma(s.read(to), s.read(both), s.read(&both[S::LANES..])));
            }
        }
    });
}

#[inline(always)]
fn add_panel<S: Simd, F: Factor, const ROWS: usize>(
    s: S,
    weights: &[F],
    (shrunk, stride): (&[f32], usize),
    (to, to_stride): (&mut [f32], usize),
    ahead: usize,
) {
    let ranks = weights.len() / S::LANES;
    let (mut sums, mut rows) = ([s.splat(0.0); ROWS], [shrunk; ROWS]);
    for row in 0..ROWS {
        rows[row] = &shrunk[row * stride..][..ranks];
    }
    for (rank, weights) in (0..ranks).zip(weights.chunks_exact(S::LANES)) {
        if ROWS == 1 {
            prefetch_near(weights.as_ptr().wrapping_byte_add(ahead).cast());
        }
        let weights = F::read(s, weights);
        for row in 0..ROWS {
            sums[row] = s.fma(s.splat(rows[row][rank]), weights, sums[row]);
        }
    }
    for row in 0..ROWS {
        let to = &mut to[row * to_stride..];
        s.write(to, s.add(s.read(to), sums[row]));
    }
}
