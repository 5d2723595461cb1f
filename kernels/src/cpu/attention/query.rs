//! One query's place, and what that does to its scores.

use std::ops::Range;

use crate::cpu::math::activate;
use crate::cpu::simd::{Interleaved, MAX_LANES, Simd, vectorized};
use crate::{Activation, Alibi, Attention, RelativeBias, Span};

const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

pub(super) struct Query {
    pub(super) row: usize,
    pub(super) head: usize,
    /// Where the distances of its position biases count from.
    position: usize,
    pub(super) visible: Range<usize>,
    /// What its numbers are multiplied by, if they are in fixed point.
    pub(super) scale: f32,
}

impl Query {
    pub(super) const NONE: Self = Self { row: 0, head: 0, position: 0, visible: 0..0, scale: 0.0 };

    /// Among the queries of a span that read one KV head, query `index` is head `index % group` of row `index / group`.
    #[inline(always)]
    pub(super) fn new(attention: &Attention<Vec<f32>>, span: &Span, kv_head: usize, index: usize) -> Self {
        let group = attention.heads.num_heads / attention.heads.num_kv_heads;
        let position = span.position + index / group;
        Self {
            row: span.rows.start + index / group,
            head: kv_head * group + index % group,
            position: attention.bias.as_ref().map_or(position, |bias| bias.origin(position, span.keys)),
            visible: attention.mask.visible(position, span.keys),
            scale: 1.0,
        }
    }

    /// Whether [`Query::adjust`] would leave the scores of these `keys` as they are.
    #[inline(always)]
    pub(super) fn is_plain(&self, attention: &Attention<Vec<f32>>, keys: &Range<usize>) -> bool {
        let Attention { soft_cap: None, bias: None, alibi: None, .. } = attention else { return false };
        self.visible.start <= keys.start && keys.end <= self.visible.end
    }

    /// Applies the soft cap, the position biases and the mask to the scores of the keys from `start` on.
    #[inline(always)]
    pub(super) fn adjust<S: Simd>(&self, s: S, attention: &Attention<Vec<f32>>, start: usize, scores: &mut [f32]) {
        let len = scores.len();
        let index_of = |key: usize| key.saturating_sub(start).min(len);
        if let Some(cap) = attention.soft_cap {
            for chunk in scores.chunks_exact_mut(S::LANES) {
                let [capped] = activate(Interleaved(s), Activation::SoftCap(cap), [s.read(chunk)]);
                s.write(chunk, capped);
            }
        }
        if let Some(RelativeBias { table, max_distance, .. }) = &attention.bias {
            let table = &table[self.head * (2 * max_distance + 1)..][..2 * max_distance + 1];
            let near = index_of(self.position.saturating_sub(*max_distance))..index_of(self.position + max_distance);
            let first = (start + near.start + max_distance).saturating_sub(self.position).min(2 * max_distance);
            for score in &mut scores[..near.start] {
                *score += table[0];
            }
            for (score, bias) in scores[near.clone()].iter_mut().zip(&table[first..]) {
                *score += bias;
            }
            for score in &mut scores[near.end..] {
                *score += table[2 * max_distance];
            }
        }
        if let Some(alibi) = &attention.alibi {
            add_alibi(s, alibi, self, start, scores);
        }
        if self.visible.start > start {
            scores[..index_of(self.visible.start)].fill(f32::NEG_INFINITY);
        }
        // The mask is written in whole vectors, because loading a vector that was just stored value by value stalls.
        let end = index_of(self.visible.end);
        for (index, chunk) in scores.chunks_exact_mut(S::LANES).enumerate().skip(end / S::LANES) {
            let seen = s.splat(end.saturating_sub(index * S::LANES) as f32);
            s.write(chunk, s.select_less(s.read(&LANE_NUMBERS), seen, s.read(chunk), s.splat(f32::NEG_INFINITY)));
        }
    }
}

/// It is kept out of line, so that it takes no registers from the many models without it.
#[inline(never)]
fn add_alibi<S: Simd>(s: S, alibi: &Alibi<Vec<f32>>, query: &Query, start: usize, scores: &mut [f32]) {
    vectorized!(s, {
        let (slope, scale) = (s.splat(alibi.slopes[query.head]), s.splat(alibi.scale));
        for (chunk, first) in scores.chunks_exact_mut(S::LANES).zip((start..).step_by(S::LANES)) {
            let bias = match alibi.rounds_to_bfloat16 {
                true => {
                    let keys = s.add(s.read(&LANE_NUMBERS), s.splat(first as f32));
                    to_bfloat16(s, s.mul(to_bfloat16(s, slope), to_bfloat16(s, keys)))
                }
                // The softmax is the same for positions that are counted from the query's, and they keep more digits.
                false => s.mul(slope, s.add(s.read(&LANE_NUMBERS), s.splat(first as f32 - query.position as f32))),
            };
            s.write(chunk, s.fma(bias, scale, s.read(chunk)));
        }
    })
}

/// Rounds values that are not negative, by adding a power of two that pushes out their last 16 bits.
#[inline(always)]
fn to_bfloat16<S: Simd>(s: S, values: S::V) -> S::V {
    let power = s.mul(s.and(values, s.splat(f32::INFINITY)), s.splat(65_536.0));
    s.sub(s.add(values, power), power)
}
