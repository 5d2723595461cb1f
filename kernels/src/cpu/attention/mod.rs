//! Paged attention with grouped-query attention (GQA), in one FlashAttention-style kernel for prefill and decode.
//!
//! Keys come in tiles fixed by absolute position. Each tile has a softmax of its own, and a query's tiles are merged in
//! their order, whether one thread computed them or many. A masked key gets a weight of exactly zero. So a query's
//! result depends neither on its batch nor on the threads.

mod multiplier;
mod plan;
mod prefetch;
mod query;
mod softmax;
mod tile;

use std::ops::Range;

use self::plan::{Piece, Plan, RUN_QUERIES};
use self::prefetch::Prefetcher;
use self::query::Query;
use self::softmax::TileSoftmax;
pub(crate) use self::softmax::Weights;
use self::tile::{KEY_TILE, KeyTile, ROW, TILE_ROWS};
use super::kv_cache::fixed::{self, Operand};
use super::kv_cache::{KvLayout, rotate_by_hadamard};
use super::memory::{Buffer, Scratch, Shared, SharedRows};
use super::simd::{Bytes, MAX_LANES, Simd, vectorized};
use super::thread_pool::{ThreadPool, share};
use crate::{Attention, BLOCK_TOKENS, Batch, Heads, RelativeBias};

/// The memory that attention keeps from one call to the next.
#[derive(Default)]
pub(crate) struct Workspace {
    plan: Plan,
    partials: Scratch,
}

pub(crate) struct Attend<'a> {
    pub(crate) queries: &'a Buffer,
    pub(crate) attention: &'a Attention<Vec<f32>>,
    pub(crate) batch: &'a Batch,
    pub(crate) pages: &'a [u8],
    pub(crate) layout: KvLayout,
    pub(crate) softmax: &'a Softmax<'a>,
}

/// A softmax may go on from one call to the next. Between them, the output has the weighted sums of the values, and a
/// list has the weights for each head of each row.
pub(crate) enum Softmax<'a> {
    Whole,
    Begin(Shared<'a, Weights>),
    Finish(&'a [Weights]),
}

/// What the tasks write to.
struct Results<'a> {
    output: SharedRows<'a>,
    partials: Shared<'a, f32>,
    partial_len: usize,
}

impl Attend<'_> {
    pub(crate) fn run<S: Bytes>(&self, s: S, pool: &ThreadPool, workspace: &mut Workspace, output: &mut Buffer) {
        let (attention, Heads { num_heads, value_dim, .. }) = (self.attention, self.attention.heads);
        self.layout.check(self.batch, self.queries.rows());
        assert!(attention.heads.can_read(self.layout.heads), "attention: the cache has other heads");
        assert!(attention.heads.index.is_none(), "attention: the keys are laid out for sparse attention");
        let fits = |bias: &RelativeBias<Vec<f32>>| bias.table.len() == num_heads * (2 * bias.max_distance + 1);
        assert!(attention.bias.as_ref().is_none_or(fits), "attention: the bias table has another size");
        output.reshape(self.queries.rows(), num_heads * value_dim);

        let (Workspace { plan, partials }, threads) = (workspace, pool.threads());
        plan.fill(self.batch, attention.heads, attention.mask, threads);
        let (plan, partials) = (&*plan, Shared::new(partials.take(plan.partials)));
        let results = Results { output: output.share(), partials, partial_len: plan.partial_len };
        pool.run_claims(plan.tasks, |claims, scratch| {
            let (mut queries, mut next) = ([Query::NONE; RUN_QUERIES], claims.next());
            while let Some(first) = next {
                // A thread mostly goes on through its own share of the tasks, so prefetching does too.
                let end = ((first * threads / plan.tasks + 1) * plan.tasks).div_ceil(threads);
                let pieces = (first..end).flat_map(|task| plan.pieces(task));
                let mut starts = pieces.flat_map(|piece| self.pages_of(&piece, piece.keys.clone())).map(<[u8]>::as_ptr);
                let ahead = &mut Prefetcher::new(&mut starts, &self.layout);
                for task in first..end {
                    for piece in plan.pieces(task) {
                        // SAFETY: spans have no row in common, and no other task has this piece.
                        unsafe { self.attend(s, &piece, &mut queries, ahead, scratch, &results) };
                    }
                    next = claims.next();
                    if next != Some(task + 1) {
                        break;
                    }
                }
            }
        });
        if plan.partials > 0 {
            self.merge_partials(s, pool, plan, &results);
        }
    }

    fn pages_of<'s>(&'s self, piece: &Piece, keys: Range<usize>) -> impl Iterator<Item = &'s [u8]> + use<'s> {
        let (table, head) = (self.batch.table(&self.batch.spans()[piece.run.span]), piece.head);
        let (blocks, layout, pages) =
            (keys.start / BLOCK_TOKENS..keys.end.div_ceil(BLOCK_TOKENS), &self.layout, self.pages);
        table.get(blocks).unwrap_or_default().iter().map(move |&block| layout.page(pages, block as usize, head))
    }

    /// # Safety
    /// No other task writes these queries' outputs, nor their partials for these keys.
    unsafe fn attend<S: Bytes>(
        &self,
        s: S,
        piece: &Piece,
        queries: &mut [Query],
        ahead: &mut Prefetcher,
        scratch: &mut Scratch,
        results: &Results,
    ) {
        let &Piece { run, head: kv_head, ref keys } = piece;
        let (span, count) = (&self.batch.spans()[run.span], run.queries.len());
        let KvLayout { heads, format, .. } = self.layout;
        let size = heads.value_dim.next_multiple_of(S::LANES);
        let (scales, rest) = scratch.take(2 * (KEY_TILE + (TILE_ROWS + count) * ROW)).split_at_mut(2 * KEY_TILE);
        let scales = &mut bytemuck::cast_slice_mut::<f32, [[f32; KEY_TILE]; 2]>(scales)[0];
        let (scores, rest) = rest.split_at_mut(TILE_ROWS * ROW);
        let (parts, rest) = rest.split_at_mut(TILE_ROWS * ROW);
        let (vectors, sums) = rest.split_at_mut(count * ROW);
        let (queries, so_far) = (&mut queries[..count], &mut [Weights::NONE; RUN_QUERIES][..count]);
        vectorized!(s, {
            for (slot, index) in run.queries.clone().enumerate() {
                ahead.fetch_early();
                let mut query = Query::new(self.attention, span, kv_head, index);
                self.load(s, &mut query, &mut vectors[slot * ROW..]);
                ahead.fetch_early();
                if !run.is_split() {
                    // SAFETY: the caller owns this query's output.
                    so_far[slot] = unsafe { self.begin(s, &query, &mut sums[slot * ROW..][..size], &results.output) };
                }
                queries[slot] = query;
            }
        });

        let tiles = count.div_ceil(TILE_ROWS);
        // Eight queries go as two tiles of four, since two rows would leave the multipliers waiting.
        let tile_rows = if tiles == 2 { count.div_ceil(2) } else { TILE_ROWS };
        for start in (keys.start / KEY_TILE * KEY_TILE..keys.end).step_by(KEY_TILE) {
            let tile = KeyTile::new(&self.layout, self.pages_of(piece, start..keys.end));
            let within = keys.start.saturating_sub(start)..KEY_TILE.min(keys.end - start);
            let pages = within.end.div_ceil(BLOCK_TOKENS).saturating_sub(within.start / BLOCK_TOKENS);
            // A latent is read as a key and again as a value.
            ahead.begin_tile(pages, tiles << usize::from(heads.latent));
            if format.has_scales() {
                vectorized!(s, tile.read_scales(s, within, scales, ahead));
            }
            let softmax = TileSoftmax { attention: self.attention, format, start, scales };
            for first in (0..count).step_by(tile_rows) {
                let own = first..count.min(first + tile_rows);
                let (queries, so_far, rows) =
                    (&queries[own.clone()], &mut so_far[own.clone()], own.start * ROW..own.end * ROW);
                let (sums, parts) = (&mut sums[rows.clone()], &mut parts[..rows.len()]);
                // Blocks behind a window may be another sequence's by now, and even a zero weight would spread a NaN.
                let first_block = queries[0].visible.start.saturating_sub(start) / BLOCK_TOKENS;
                let seen =
                    first_block * BLOCK_TOKENS..queries[own.len() - 1].visible.end.saturating_sub(start).min(KEY_TILE);
                // Merging into nothing is a copy, which short sequences are spared.
                let is_first = !run.is_split() && so_far.iter().all(|weights| weights.total == 0.0);
                let mut weights = [Weights::NONE; TILE_ROWS];
                if !seen.is_empty() {
                    tile.score(s, &vectors[rows], seen.clone(), scores, ahead);
                    ahead.keep_up();
                    let to = if is_first { &mut *sums } else { &mut *parts };
                    let scales;
                    (weights, scales) = vectorized!(s, {
                        for sums in to.chunks_mut(ROW) {
                            zero(s, &mut sums[..size]);
                        }
                        softmax.run(s, queries, seen.clone(), scores, ahead)
                    });
                    tile.add_values(s, scores, seen, to, ahead);
                    ahead.keep_up();
                    if format.has_pairs() {
                        vectorized!(s, {
                            for (sums, scale) in to.chunks_mut(ROW).zip(scales) {
                                ahead.fetch_early();
                                for sum in sums[..size].chunks_exact_mut(S::LANES) {
                                    s.write(sum, s.mul(s.to_floats(s.read(sum)), s.splat(scale)));
                                }
                            }
                        });
                    }
                }
                if is_first {
                    so_far.copy_from_slice(&weights[..own.len()]);
                    continue;
                }
                vectorized!(s, {
                    for (slot, so_far) in so_far.iter_mut().enumerate() {
                        ahead.fetch_early();
                        let (weights, parts) = (weights[slot], &parts[slot * ROW..][..size]);
                        if run.is_split() {
                            let len = results.partial_len;
                            let at = run.partials_of(kv_head, first + slot, len) + run.tile_at(start) * len;
                            // SAFETY: the caller owns this tile's partials.
                            let partial = unsafe { results.partials.part(at, len) };
                            s.copy(parts, &mut partial[..size]);
                            partial[len - MAX_LANES..][..2].copy_from_slice(&[weights.largest, weights.total]);
                        } else {
                            so_far.merge(s, &mut sums[slot * ROW..][..size], weights, parts);
                        }
                    }
                });
            }
        }
        if !run.is_split() {
            vectorized!(s, {
                for ((query, &weights), sums) in queries.iter().zip(&*so_far).zip(sums.chunks(ROW)) {
                    ahead.fetch_early();
                    // SAFETY: the caller owns this query's output.
                    unsafe { self.finish(s, query, weights, sums, &results.output) };
                }
            });
        }
    }

    /// Merges the tiles of each query whose item was split.
    fn merge_partials<S: Simd>(&self, s: S, pool: &ThreadPool, plan: &Plan, results: &Results) {
        let Heads { num_kv_heads, value_dim, .. } = self.layout.heads;
        let (size, len) = (value_dim.next_multiple_of(S::LANES), plan.partial_len);
        let split = || plan.runs.iter().filter(|run| run.is_split());
        let count = split().map(|run| num_kv_heads * run.queries.len()).sum::<usize>();
        let tasks = pool.tasks_for(plan.partials).min(count);
        pool.run(tasks, |task, scratch| {
            let (own, sums, mut before) = (share(count, tasks, task), scratch.take(size), 0);
            for run in split() {
                let (span, each) = (&self.batch.spans()[run.span], run.queries.len());
                for index in own.start.saturating_sub(before)..own.end.saturating_sub(before).min(num_kv_heads * each) {
                    let (kv_head, slot) = (index / each, index % each);
                    let query = Query::new(self.attention, span, kv_head, run.queries.start + slot);
                    // SAFETY: each query has one task, which owns its partials and its output.
                    vectorized!(s, unsafe {
                        let partials = results.partials.part(run.partials_of(kv_head, slot, len), run.tiles() * len);
                        let mut so_far = self.begin(s, &query, sums, &results.output);
                        for partial in partials.chunks_exact(len) {
                            let [largest, total] = [0, 1].map(|which| partial[len - MAX_LANES + which]);
                            so_far.merge(s, sums, Weights { largest, total }, &partial[..size]);
                        }
                        self.finish(s, &query, so_far, sums, &results.output);
                    });
                }
                before += num_kv_heads * each;
            }
        });
    }

    /// Writes a query as the keys are multiplied by it, in whole vectors.
    #[inline(always)]
    fn load<S: Simd>(&self, s: S, query: &mut Query, to: &mut [f32]) {
        let heads = self.layout.heads;
        let from = &self.queries.row(query.row)[query.head * heads.head_dim..][..heads.head_dim];
        for (from, to) in from.chunks(S::LANES).zip(to.chunks_mut(S::LANES)) {
            s.write(to, s.mul(s.read_padded(from), s.splat(self.attention.scale)));
        }
        if self.layout.format.codes().is_some() {
            rotate_by_hadamard(s, &mut to[heads.key_scale_start()..heads.head_dim]);
        }
        if self.layout.format.has_pairs() {
            query.scale = fixed::round(s, Operand::QueryOrKey, &mut to[..heads.head_dim.next_multiple_of(S::LANES)]);
        }
    }

    /// Fills a query's `sums` and returns its weights, as they are before its first key.
    ///
    /// # Safety
    /// No other task writes this query's output.
    #[inline(always)]
    unsafe fn begin<S: Simd>(&self, s: S, query: &Query, sums: &mut [f32], output: &SharedRows) -> Weights {
        let Heads { num_heads, value_dim: size, .. } = self.attention.heads;
        zero(s, sums);
        if let Softmax::Finish(all) = self.softmax {
            // SAFETY: the caller's promise.
            sums[..size].copy_from_slice(unsafe { output.part(query.row, query.head * size..(query.head + 1) * size) });
            return all[query.row * num_heads + query.head];
        }
        // A sink is like a key that came before all others.
        self.attention.sinks.as_ref().map_or(Weights::NONE, |sinks| Weights { largest: sinks[query.head], total: 1.0 })
    }

    /// # Safety
    /// No other task writes this query's output.
    #[inline(always)]
    unsafe fn finish<S: Simd>(&self, s: S, query: &Query, weights: Weights, sums: &[f32], output: &SharedRows) {
        let Heads { num_heads, value_dim: size, .. } = self.attention.heads;
        // SAFETY: the caller's promise.
        let to = unsafe { output.part(query.row, query.head * size..(query.head + 1) * size) };
        let mut inverse = 1.0 / weights.total;
        if let Softmax::Begin(all) = self.softmax {
            // SAFETY: a query's weights have the same owner as its output.
            let kept = unsafe { all.part(query.row * num_heads + query.head, 1) };
            (kept[0], inverse) = (weights, 1.0);
        }
        let (whole, rest) = to.split_at_mut(size - size % S::LANES);
        for (to, sum) in whole.chunks_exact_mut(S::LANES).zip(sums.chunks(S::LANES)) {
            s.write(to, s.mul(s.read(sum), s.splat(inverse)));
        }
        for (to, sum) in rest.iter_mut().zip(&sums[whole.len()..]) {
            *to = sum * inverse;
        }
    }
}

#[inline(always)]
fn zero<S: Simd>(s: S, vectors: &mut [f32]) {
    for vector in vectors.chunks_exact_mut(S::LANES) {
        // Without `in_order`, the compiler would turn this loop into a call of `memset`.
        s.write(vector, s.in_order(s.splat(0.0)));
    }
}
