//! The softmax of one key tile, and the merging of several.

use std::ops::Range;

use super::prefetch::Prefetcher;
use super::query::Query;
use super::tile::{KEY_TILE, ROW, TILE_ROWS};
use crate::Attention;
use crate::cpu::kv_cache::element::Format;
use crate::cpu::kv_cache::fixed::{WEIGHTS_LENGTH, narrow};
use crate::cpu::math::{exp_of_negative_quickly, max_of};
use crate::cpu::simd::{INTERLEAVE, Interleaved, Simd};

/// The squares of a row's weights are added to this, so that their sum is never zero or subnormal.
const LEAST_SQUARES: f32 = 1e-30;

/// The largest of some keys' scores, and the sum of their weights `exp(score - largest)`. The values are summed with
/// the same weights.
#[derive(Clone, Copy)]
pub(crate) struct Weights {
    pub(super) largest: f32,
    pub(super) total: f32,
}

impl Weights {
    /// Those of no keys. The score is finite, so that a fully masked tile does not subtract infinity from infinity.
    pub(crate) const NONE: Self = Self { largest: f32::MIN, total: 0.0 };

    /// Takes in `other` keys, and adds the `parts` of their values to the `sums`. Both are whole vectors.
    #[inline(always)]
    pub(super) fn merge<S: Simd>(&mut self, s: S, sums: &mut [f32], other: Self, parts: &[f32]) {
        if other.total == 0.0 {
            return;
        }
        if self.total == 0.0 {
            *self = other;
            return s.copy(parts, sums);
        }
        let [shrink] = exp_of_negative_quickly(Interleaved(s), [s.splat(-(self.largest - other.largest).abs())]);
        let (shrink, grows) = (s.max_lanes(shrink), other.largest > self.largest);
        let (own, others) = if grows { (shrink, 1.0) } else { (1.0, shrink) };
        for (sum, part) in sums.chunks_exact_mut(S::LANES).zip(parts.chunks_exact(S::LANES)) {
            s.write(sum, s.fma(s.read(sum), s.splat(own), s.mul(s.read(part), s.splat(others))));
        }
        *self = Self { largest: self.largest.max(other.largest), total: self.total * own + other.total * others };
    }
}

/// What turns the scores of a key tile into the factors of its values.
pub(super) struct TileSoftmax<'a> {
    pub(super) attention: &'a Attention<Vec<f32>>,
    pub(super) format: Format,
    /// The position of the tile's first key.
    pub(super) start: usize,
    /// The scales of its keys and those of its values, if the format has any.
    pub(super) scales: &'a [[f32; KEY_TILE]; 2],
}

impl TileSoftmax<'_> {
    /// Works on the keys that are `seen`, in a row of `scores` for each of the `queries`. Returns each row's weights, and
    /// for pairs the scale of its factors.
    #[inline(always)]
    pub(super) fn run<S: Simd>(
        &self,
        s: S,
        queries: &[Query],
        seen: Range<usize>,
        scores: &mut [f32],
        ahead: &mut Prefetcher,
    ) -> ([Weights; TILE_ROWS], [f32; TILE_ROWS]) {
        let seen = seen.start..seen.end.next_multiple_of(S::LANES);
        let (mut weights, mut scales) = ([Weights::NONE; TILE_ROWS], [1.0; TILE_ROWS]);
        let (key_scales, value_scales) = (&self.scales[0][seen.clone()], &self.scales[1][seen.clone()]);
        // With few keys, each query's work is one long dependency chain. Several loops let the queries' chains overlap.
        for (slot, query) in queries.iter().enumerate() {
            let (scores, keys) =
                (&mut scores[slot * ROW..][seen.clone()], self.start + seen.start..self.start + seen.end);
            ahead.fetch_early();
            let mut largest = match self.format {
                Format::Float(_) => None,
                Format::Codes(_) => Some(scale_scores::<S, false>(s, scores, key_scales, 1.0)),
                Format::Pairs(_) => Some(scale_scores::<S, true>(s, scores, key_scales, query.scale)),
            };
            if !query.is_plain(self.attention, &keys) {
                query.adjust(s, self.attention, keys.start, scores);
                largest = None;
            }
            weights[slot].largest = Weights::NONE.largest.max(match largest {
                Some(lanes) => s.max_lanes(lanes),
                None => max_of(s, scores),
            });
        }
        for slot in 0..queries.len() {
            let (scores, Weights { largest, total }) = (&mut scores[slot * ROW..][seen.clone()], &mut weights[slot]);
            let [sum, squares] = match self.format.has_scales() {
                true => exponentiate::<S, true>(s, scores, *largest, value_scales, ahead),
                false => exponentiate::<S, false>(s, scores, *largest, value_scales, ahead),
            };
            *total = s.sum_lanes(sum);
            if self.format.has_pairs() {
                scales[slot] = s.sum_lanes(squares).sqrt() * WEIGHTS_LENGTH.recip();
            }
        }
        if self.format.has_pairs() {
            for (scores, scale) in scores.chunks_exact_mut(ROW).zip(&scales[..queries.len()]) {
                ahead.fetch_early();
                narrow(s, &mut scores[..seen.end], seen.start, scale.recip());
            }
        }
        (weights, scales)
    }
}

/// Multiplies the `scores` by their keys' `scales`, and integers also by their query's. Returns each lane's largest.
#[inline(always)]
fn scale_scores<S: Simd, const INTEGERS: bool>(s: S, scores: &mut [f32], scales: &[f32], of_query: f32) -> S::V {
    let mut largest = s.splat(f32::NEG_INFINITY);
    for (chunk, scales) in scores.chunks_exact_mut(S::LANES).zip(scales.chunks_exact(S::LANES)) {
        let scores = if INTEGERS { s.mul(s.to_floats(s.read(chunk)), s.splat(of_query)) } else { s.read(chunk) };
        let scores = s.mul(scores, s.read(scales));
        s.write(chunk, scores);
        largest = s.max(largest, scores);
    }
    largest
}

/// Replaces each score by its weight, and if they are `SCALED` multiplies that by its value's scale. Returns each
/// lane's sum of the weights, and that of the squares of the products.
#[inline(always)]
fn exponentiate<S: Simd, const SCALED: bool>(
    s: S,
    scores: &mut [f32],
    largest: f32,
    scales: &[f32],
    ahead: &mut Prefetcher,
) -> [S::V; 2] {
    #[inline(always)]
    fn add_up<S: Simd, const N: usize, const SCALED: bool>(
        all: Interleaved<S, N>,
        (scores, scales): (&mut [f32], &[f32]),
        largest: f32,
        [mut total, mut squares]: [S::V; 2],
        ahead: &mut Prefetcher,
    ) -> [S::V; 2] {
        for (chunk, scales) in scores.chunks_exact_mut(N * S::LANES).zip(scales.chunks_exact(N * S::LANES)) {
            ahead.fetch_early();
            let weights = exp_of_negative_quickly(all, all.sub(all.read(chunk, S::LANES), all.splat(largest)));
            let factors = if SCALED { all.mul(weights, all.read(scales, S::LANES)) } else { weights };
            all.write(chunk, factors);
            // They are added one at a time, so that the zeros of masked keys at either end change no sum.
            for index in 0..N {
                total = all.0.add(total, weights[index]);
                if SCALED {
                    squares = all.0.fma(factors[index], factors[index], squares);
                }
            }
        }
        [total, squares]
    }
    let (most, rest) = scores.split_at_mut(scores.len() - scores.len() % (INTERLEAVE * S::LANES));
    let ((most_scales, rest_scales), none) = (scales.split_at(most.len()), [s.splat(0.0), s.splat(LEAST_SQUARES)]);
    let sums = add_up::<S, INTERLEAVE, SCALED>(Interleaved(s), (most, most_scales), largest, none, ahead);
    add_up::<S, 1, SCALED>(Interleaved(s), (rest, rest_scales), largest, sums, ahead)
}
