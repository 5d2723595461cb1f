//! Interleaves several vectors through each operation, for instruction-level parallelism.
//!
//! An elementary function is one long dependency chain, and a processor looks too few instructions ahead to overlap
//! many of those.

use super::traits::{MAX_LANES, Simd};

/// Enough chains to keep the multipliers busy, and few enough for sixteen registers.
pub(crate) const INTERLEAVE: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Interleaved<S, const N: usize>(pub(crate) S);

/// Defines [`Simd`]'s operations of these names for `N` vectors.
macro_rules! operations {
    ($($name:ident($($vectors:ident),+ $(; $number:ident)?))*) => {$(
        #[inline(always)]
        pub(crate) fn $name(self, $($vectors: [S::V; N]),+ $(, $number: u32)?) -> [S::V; N] {
            let mut results = self.splat(0.0);
            for index in 0..N {
                results[index] = self.0.$name($($vectors[index]),+ $(, $number)?);
            }
            results
        }
    )*};
}

impl<S: Simd, const N: usize> Interleaved<S, N> {
    #[inline(always)]
    pub(crate) fn splat(self, value: f32) -> [S::V; N] {
        [self.0.splat(value); N]
    }

    /// The vectors that start `stride` values apart.
    #[inline(always)]
    pub(crate) fn read(self, from: &[f32], stride: usize) -> [S::V; N] {
        let (from, mut vectors) = (&from[..(N - 1) * stride + S::LANES], self.splat(0.0));
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = self.0.read(&from[index * stride..]);
        }
        vectors
    }

    /// With zeros for the values that `from` lacks.
    #[inline(always)]
    pub(crate) fn read_padded(self, from: &[f32]) -> [S::V; N] {
        if from.len() >= N * S::LANES {
            return self.read(from, S::LANES);
        }
        let mut vectors = self.splat(0.0);
        for (index, vector) in vectors.iter_mut().enumerate() {
            *vector = self.0.read_padded(from.get(index * S::LANES..).unwrap_or_default());
        }
        vectors
    }

    #[inline(always)]
    pub(crate) fn write(self, to: &mut [f32], vectors: [S::V; N]) {
        let to = &mut to[..N * S::LANES];
        for (index, vector) in vectors.into_iter().enumerate() {
            self.0.write(&mut to[index * S::LANES..], vector);
        }
    }

    /// Leaves out the values that `to` has no room for.
    #[inline(always)]
    pub(crate) fn write_partly(self, to: &mut [f32], vectors: [S::V; N]) {
        if to.len() >= N * S::LANES {
            return self.write(to, vectors);
        }
        let mut all = [[0.0; MAX_LANES]; N];
        self.write(all.as_flattened_mut(), vectors);
        to.copy_from_slice(&all.as_flattened()[..to.len()]);
    }

    operations! {
        add(a, b) sub(a, b) mul(a, b) div(a, b) fma(a, b, c) max(a, b) min(a, b) abs(a)
        select_less(a, b, then, otherwise) shift_left(a; bits)
    }
}
