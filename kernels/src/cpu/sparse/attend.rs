//! Attention over a row's selected keys. They are few enough for all their scores to be held at once.

use std::ops::Range;

use super::{KEYS_AHEAD, Layer, TILE_HEADS, dots, pad_heads, prefetch};
use crate::cpu::kv_cache::element::KvElement;
use crate::cpu::kv_cache::rotate_by_hadamard;
use crate::cpu::math::{exponentiate, max_of};
use crate::cpu::memory::{Buffer, Scratch};
use crate::cpu::simd::{Bytes, MAX_LANES, vectorized};
use crate::cpu::thread_pool::ThreadPool;
use crate::{BLOCK_TOKENS, Heads, SparseQueries};

/// This many keys' values are added to every head and column while they are in the L1 cache.
const KEYS_AT_ONCE: usize = 16;

impl<E: KvElement> Layer<'_, E> {
    pub(crate) fn attend<S: Bytes>(
        &self,
        s: S,
        pool: &ThreadPool,
        queries: &SparseQueries<Buffer>,
        output: &mut Buffer,
    ) {
        let (rows, Heads { num_heads, num_kv_heads, value_dim, latent, .. }) =
            (queries.queries.rows(), self.layout.heads);
        self.layout.check(self.batch, rows);
        assert!(!latent, "sparse_attention: the cache holds latents");
        output.reshape(rows, num_heads * value_dim);
        // A task has all the heads that read the same keys, unless that would leave threads idle.
        let group = num_heads / num_kv_heads;
        let each = group.div_ceil((pool.threads() / (rows * num_kv_heads).max(1)).max(1)).next_multiple_of(TILE_HEADS);
        let (parts, output) = (group.div_ceil(each), output.share());
        pool.run(rows * num_kv_heads * parts, |task, scratch| {
            let (row, kv_head, part) = (task / parts / num_kv_heads, task / parts % num_kv_heads, task % parts);
            let heads = kv_head * group + part * each..kv_head * group + group.min((part + 1) * each);
            // SAFETY: each task has another row or other heads.
            let to = unsafe { output.part(row, heads.start * value_dim..heads.end * value_dim) };
            vectorized!(s, {
                match S::ATTENTION_VECTORS {
                    4 => self.attend_row::<S, 4>(s, queries, row, heads, scratch, to),
                    _ => self.attend_row::<S, 2>(s, queries, row, heads, scratch, to),
                }
            });
        });
    }

    /// A register tile is `WIDTH` keys wide, or so many vectors of a value.
    #[inline(always)]
    fn attend_row<S: Bytes, const WIDTH: usize>(
        &self,
        s: S,
        &SparseQueries { queries, scale, selected }: &SparseQueries<Buffer>,
        row: usize,
        heads: Range<usize>,
        scratch: &mut Scratch,
        output: &mut [f32],
    ) {
        let (layout, Heads { num_heads, num_kv_heads, head_dim, value_dim, .. }) = (&self.layout, self.layout.heads);
        let ((position, table), kv_head) = (self.batch.locate(row), heads.start * num_kv_heads / num_heads);
        let (count, tiled) = (self.index.seen(position), heads.len().next_multiple_of(TILE_HEADS));
        let (key_len, value_len, len) =
            (layout.key_stride() / E::BYTES, layout.value_stride() / E::BYTES, count.next_multiple_of(MAX_LANES));
        let (slots, rest) = scratch.take(3 * len + tiled * (key_len + value_len + len)).split_at_mut(len);
        let (key_scales, rest) = rest.split_at_mut(len);
        let (value_scales, rest) = rest.split_at_mut(len);
        let (padded, rest) = rest.split_at_mut(tiled * key_len);
        let (sums, scores) = rest.split_at_mut(tiled * value_len);

        let slots: &mut [u32] = bytemuck::cast_slice_mut(&mut slots[..count]);
        for (slot, key) in slots.iter_mut().zip(self.index.positions(position, selected.row(row))) {
            *slot = table[key / BLOCK_TOKENS] * BLOCK_TOKENS as u32 + (key % BLOCK_TOKENS) as u32;
        }
        // The last key stands in for those that a tile lacks.
        let place = |key: usize| {
            let slot = slots[key.min(count - 1)] as usize;
            (layout.page(self.pages, slot / BLOCK_TOKENS, kv_head), slot % BLOCK_TOKENS)
        };
        let cached = |key: usize, start: usize, stride: usize| {
            let (page, offset) = place(key);
            &page[start + offset * stride..][..stride]
        };
        let key = |at: usize| cached(at, 0, key_len * E::BYTES);
        let value = |at: usize| cached(at, layout.values_start(), value_len * E::BYTES);

        pad_heads(&queries.row(row)[heads.start * head_dim..heads.end * head_dim], head_dim, scale, padded);
        if E::HAS_SCALES {
            for head in padded.chunks_exact_mut(key_len) {
                rotate_by_hadamard(s, &mut head[..head_dim]);
            }
            let factor = layout.format.scale_factor();
            for at in 0..count {
                prefetch(&place(at + KEYS_AHEAD).0[layout.scales_start()..]);
                let (page, offset) = place(at);
                [key_scales[at], value_scales[at]] = layout.scales(page).map(|scales| factor * scales[offset].to_f32());
            }
        }
        for first in (0..count).step_by(WIDTH) {
            (first..first + WIDTH).for_each(|at| prefetch(key(at + KEYS_AHEAD)));
            let keys = std::array::from_fn(|at| key(first + at));
            for (tile, scores) in
                padded.chunks_exact(TILE_HEADS * key_len).zip(scores.chunks_exact_mut(TILE_HEADS * len))
            {
                for (head, dots) in dots::<S, E, WIDTH>(s, self.element, tile, keys).iter().enumerate() {
                    scores[head * len + first..][..WIDTH].copy_from_slice(dots);
                }
            }
        }
        for scores in scores.chunks_exact_mut(len) {
            if E::HAS_SCALES {
                scores.iter_mut().zip(&*key_scales).for_each(|(score, scale)| *score *= scale);
            }
            scores[count..].fill(f32::NEG_INFINITY);
            let largest = max_of(s, scores);
            let inverse = 1.0 / exponentiate(s, scores, largest);
            scores.iter_mut().for_each(|weight| *weight *= inverse);
            if E::HAS_SCALES {
                scores.iter_mut().zip(&*value_scales).for_each(|(weight, scale)| *weight *= scale);
            }
        }

        sums.fill(0.0);
        for first in (0..count).step_by(KEYS_AT_ONCE) {
            (first..first + KEYS_AT_ONCE).for_each(|at| prefetch(value(at + KEYS_AHEAD)));
            let values: [&[u8]; KEYS_AT_ONCE] = std::array::from_fn(|at| value(first + at));
            let values = &values[..KEYS_AT_ONCE.min(count - first)];
            for (weights, sums) in
                scores.chunks_exact(TILE_HEADS * len).zip(sums.chunks_exact_mut(TILE_HEADS * value_len))
            {
                let weights = std::array::from_fn(|head| &weights[head * len + first..][..values.len()]);
                let whole = value_len - value_len % (WIDTH * S::LANES);
                for column in (0..whole).step_by(WIDTH * S::LANES) {
                    add_values::<S, E, WIDTH>(s, self.element, weights, values, column, sums);
                }
                for column in (whole..value_len).step_by(S::LANES) {
                    add_values::<S, E, 1>(s, self.element, weights, values, column, sums);
                }
            }
        }
        for (to, sums) in output.chunks_exact_mut(value_dim).zip(sums.chunks_exact(value_len)) {
            to.copy_from_slice(&sums[..value_dim]);
        }
    }
}

/// Adds some vectors of the `values` from `column` on, each times a head's weight for it, to that head's sums.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges unroll into registers")]
fn add_values<S: Bytes, E: KvElement, const VECTORS: usize>(
    s: S,
    e: E,
    weights: [&[f32]; TILE_HEADS],
    values: &[&[u8]],
    column: usize,
    stored: &mut [f32],
) {
    let (len, mut sums) = (stored.len() / TILE_HEADS, [[s.splat(0.0); VECTORS]; TILE_HEADS]);
    for head in 0..TILE_HEADS {
        for vector in 0..VECTORS {
            sums[head][vector] = s.read(&stored[head * len + column + vector * S::LANES..]);
        }
    }
    for key in 0..values.len() {
        let value = &values[key][column * E::BYTES..][..VECTORS * S::LANES * E::BYTES];
        let mut loaded = [s.splat(0.0); VECTORS];
        for vector in 0..VECTORS {
            // SAFETY: `value` was sliced to so many vectors.
            loaded[vector] = unsafe { e.load(s, value.as_ptr().add(vector * S::LANES * E::BYTES)) };
        }
        for head in 0..TILE_HEADS {
            let weight = s.splat(weights[head][key]);
            for vector in 0..VECTORS {
                sums[head][vector] = s.fma(weight, loaded[vector], sums[head][vector]);
            }
        }
    }
    for head in 0..TILE_HEADS {
        for vector in 0..VECTORS {
            s.write(&mut stored[head * len + column + vector * S::LANES..], sums[head][vector]);
        }
    }
}
