//! Paged attention with grouped-query attention (GQA), in one FlashAttention-style kernel for prefill and decode.
//!
//! An *item* is one KV head and a run of the queries that read it: every query head of its group, for some rows of one
//! span. Keys come in tiles fixed by absolute position, under an online softmax. A masked key gets a weight of exactly
//! zero, so a query's result does not depend on its batch.

mod prefetch;
mod tile;

use std::ops::Range;

use self::prefetch::Prefetcher;
use self::tile::{KEY_TILE, KeyTile, ROW, TILE_ROWS};
use super::kv_cache::{KvElement, KvLayout};
use super::math::{activate, exp, exponentiate, max_of};
use super::memory::{Buffer, Scratch, Shared, SharedRows};
use super::simd::{Interleaved, MAX_LANES, Simd, vectorized};
use super::thread_pool::{ThreadPool, share};
use crate::{Activation, Alibi, Attention, BLOCK_TOKENS, Batch, Heads, RelativeBias, Span};

/// The number of queries in a run. They all use a key tile while it is in the processor's cache.
const RUN_QUERIES: usize = 8 * TILE_ROWS;
/// A run is not cut shorter than this to occupy idle threads, since each reads all the keys.
const SHORTEST_CUT: usize = 4;

const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];

/// A task takes up to this many items of few queries, so that it can fetch one's pages while it works on another.
const TASK_ITEMS: usize = 16;

/// Some queries of one span, for each KV head in turn. Query `q` is head `q % group` of row `q / group`.
pub(crate) struct Run {
    span: usize,
    queries: Range<usize>,
}

pub(crate) struct Attend<'a, T> {
    pub(crate) queries: &'a Buffer,
    pub(crate) attention: &'a Attention<Vec<f32>>,
    pub(crate) batch: &'a Batch,
    pub(crate) pages: &'a [T],
    pub(crate) layout: KvLayout,
    pub(crate) softmax: &'a Softmax<'a>,
}

/// A softmax may go on from one call to the next. Between them, the output has the weighted sums of the values, and a
/// list has the largest score and the sum of the weights for each head of each row.
pub(crate) enum Softmax<'a> {
    Whole,
    Begin(Shared<'a, [f32; 2]>),
    Finish(&'a [[f32; 2]]),
}

#[derive(Clone, Copy)]
struct Item<'a> {
    run: &'a Run,
    head: usize,
}

/// One query's position, and the state of its online softmax.
#[derive(Clone, Default)]
struct Query {
    row: usize,
    head: usize,
    /// Where the distances of its position biases count from.
    position: usize,
    visible: Range<usize>,
    largest: f32,
    total: f32,
}

impl<T: KvElement> Attend<'_, T> {
    pub(crate) fn run<S: Simd>(&self, s: S, pool: &ThreadPool, runs: &mut Vec<Run>, output: &mut Buffer) {
        let (attention, Heads { num_heads, num_kv_heads, value_dim, .. }) = (self.attention, self.attention.heads);
        self.layout.check(self.batch, self.queries.rows());
        assert!(attention.heads.can_read(self.layout.heads), "attention: the cache has other heads");
        assert!(attention.heads.index.is_none(), "attention: the keys are laid out for sparse attention");
        let fits = |bias: &RelativeBias<Vec<f32>>| bias.table.len() == num_heads * (2 * bias.max_distance + 1);
        assert!(attention.bias.as_ref().is_none_or(fits), "attention: the bias table has another size");
        output.reshape(self.queries.rows(), num_heads * value_dim);

        runs.clear();
        let longest = (self.queries.rows() * num_heads).div_ceil(pool.threads()).clamp(SHORTEST_CUT, RUN_QUERIES);
        let has_idle_threads = self.batch.spans().len() * num_kv_heads < pool.threads();
        let run_len = if has_idle_threads { longest } else { RUN_QUERIES };
        for (index, span) in self.batch.spans().iter().enumerate() {
            let queries = span.rows.len() * (num_heads / num_kv_heads);
            let starts = (0..queries).step_by(run_len);
            runs.extend(starts.map(|start| Run { span: index, queries: start..queries.min(start + run_len) }));
        }
        let (runs, output) = (&*runs, output.share());
        let (items, are_light) = (runs.len() * num_kv_heads, runs.iter().all(|run| run.queries.len() <= 2 * TILE_ROWS));
        let tasks =
            if are_light { items.div_ceil(TASK_ITEMS).next_multiple_of(pool.threads()).min(items) } else { items };
        let item = |index: usize| Item { run: &runs[index / num_kv_heads], head: index % num_kv_heads };
        pool.run(tasks, |task, scratch| {
            let own = share(items, tasks, task);
            let pages = own.clone().map(item).flat_map(|item| self.pages_of(item, self.seen_by(item.run)));
            let mut starts = pages.map(<[T]>::as_ptr);
            let mut ahead = Prefetcher::new(&mut starts, self.layout.page_len());
            // All of a tile's keys are read before any of its values, so prefetching starts a whole tile ahead.
            ahead.fetch_pages(self.seen_by(item(own.start).run).len().min(KEY_TILE).div_ceil(BLOCK_TOKENS));
            for index in own {
                // SAFETY: spans have no row in common, and each item has one task.
                unsafe { self.attend(s, item(index), &mut ahead, scratch, &output) };
            }
        });
    }

    /// The keys that any of a run's queries sees.
    fn seen_by(&self, run: &Run) -> Range<usize> {
        let span = &self.batch.spans()[run.span];
        self.query(span, 0, run.queries.start).visible.start..self.query(span, 0, run.queries.end - 1).visible.end
    }

    fn pages_of<'s>(&'s self, item: Item<'s>, keys: Range<usize>) -> impl Iterator<Item = &'s [T]> {
        let (table, head) = (self.batch.table(&self.batch.spans()[item.run.span]), item.head);
        table[keys.start / BLOCK_TOKENS..keys.end.div_ceil(BLOCK_TOKENS)]
            .iter()
            .map(move |&block| &self.pages[self.layout.page_start(block as usize, head)..][..self.layout.page_len()])
    }

    /// # Safety
    /// No other task writes these queries' outputs.
    unsafe fn attend<S: Simd>(
        &self,
        s: S,
        item: Item,
        ahead: &mut Prefetcher<T>,
        scratch: &mut Scratch,
        output: &SharedRows,
    ) {
        let Item { run, head: kv_head } = item;
        let (span, count) = (&self.batch.spans()[run.span], run.queries.len());
        let Heads { head_dim, value_dim: size, latent, .. } = self.layout.heads;
        let num_heads = self.attention.heads.num_heads;
        let (scores, rest) = scratch.take((TILE_ROWS + 2 * count) * ROW).split_at_mut(TILE_ROWS * ROW);
        let (vectors, sums) = rest.split_at_mut(count * ROW);
        let mut queries: [Query; RUN_QUERIES] = std::array::from_fn(|_| Query::default());
        let queries = &mut queries[..count];
        vectorized!(s, {
            for (slot, index) in run.queries.clone().enumerate() {
                let mut query = self.query(span, kv_head, index);
                let from = &self.queries.row(query.row)[query.head * head_dim..][..head_dim];
                for (from, start) in from.chunks(S::LANES).zip((slot * ROW..).step_by(S::LANES)) {
                    s.write(&mut vectors[start..], s.mul(s.read_padded(from), s.splat(self.attention.scale)));
                    s.write(&mut sums[start..], s.splat(0.0));
                }
                if size > head_dim {
                    sums[slot * ROW..][..size.next_multiple_of(S::LANES)].fill(0.0);
                }
                if let Softmax::Finish(states) = self.softmax {
                    [query.largest, query.total] = states[query.row * num_heads + query.head];
                    // SAFETY: the caller owns this query's output.
                    let so_far = unsafe { output.part(query.row, query.head * size..(query.head + 1) * size) };
                    sums[slot * ROW..][..size].copy_from_slice(so_far);
                }
                queries[slot] = query;
            }
        });

        let (seen, tiles) = (seen_by(queries), count.div_ceil(TILE_ROWS));
        // Eight queries go as two tiles of four, since a full tile is too busy to prefetch well.
        let tile_rows = if tiles == 2 { count.div_ceil(2) } else { TILE_ROWS };
        for start in (seen.start / KEY_TILE * KEY_TILE..seen.end).step_by(KEY_TILE) {
            let tile = KeyTile::new(self.layout, self.pages_of(item, start..seen.end));
            let rows = vectors.chunks(tile_rows * ROW).zip(sums.chunks_mut(tile_rows * ROW));
            for (index, (queries, (vectors, sums))) in queries.chunks_mut(tile_rows).zip(rows).enumerate() {
                // Blocks behind a window may be another sequence's by now, and even a zero weight would spread a NaN.
                let first_block = seen_by(queries).start.saturating_sub(start) / BLOCK_TOKENS;
                let keys = seen_by(queries).end.saturating_sub(start).min(KEY_TILE);
                if keys <= first_block * BLOCK_TOKENS {
                    continue;
                }
                let seen = first_block * BLOCK_TOKENS..keys;
                if latent {
                    // A latent has so many queries that they can share the prefetching of the next tile.
                    ahead.paused = false;
                    tile.score_latents(s, vectors, seen.clone(), scores, ahead, tiles);
                    ahead.paused = true;
                } else {
                    // The first queries load the tile into the processor's cache for the rest.
                    ahead.paused = index > 0;
                    tile.score(s, vectors, seen.clone(), scores, ahead);
                }
                vectorized!(s, {
                    // With few keys, each query's work is one long dependency chain. Two loops let the queries' chains
                    // overlap.
                    let (len, mut largest) = (keys.next_multiple_of(S::LANES), [0.0; TILE_ROWS]);
                    for (slot, query) in queries.iter().enumerate() {
                        self.adjust(s, query, start, &mut scores[slot * ROW..][..len]);
                        largest[slot] = query.largest.max(max_of(s, &scores[slot * ROW..][..len]));
                    }
                    for (slot, query) in queries.iter_mut().enumerate() {
                        let sums = &mut sums[slot * ROW..][..size.next_multiple_of(S::LANES)];
                        query.online_softmax(s, largest[slot], &mut scores[slot * ROW..][..len], sums);
                    }
                });
                tile.add_values(s, scores, seen, sums, ahead);
            }
        }

        vectorized!(s, {
            for (query, sums) in queries.iter().zip(sums.chunks(ROW)) {
                // SAFETY: the caller owns this query's output.
                let to = unsafe { output.part(query.row, query.head * size..(query.head + 1) * size) };
                let mut inverse = 1.0 / query.total;
                if let Softmax::Begin(states) = self.softmax {
                    // SAFETY: a query's state has the same owner as its output.
                    let state = unsafe { states.part(query.row * num_heads + query.head, 1) };
                    (state[0], inverse) = ([query.largest, query.total], 1.0);
                }
                let (whole, rest) = to.split_at_mut(size - size % S::LANES);
                for (to, sum) in whole.chunks_exact_mut(S::LANES).zip(sums.chunks(S::LANES)) {
                    s.write(to, s.mul(s.read(sum), s.splat(inverse)));
                }
                for (to, sum) in rest.iter_mut().zip(&sums[whole.len()..]) {
                    *to = sum * inverse;
                }
            }
        });
    }

    #[inline(always)]
    fn query(&self, span: &Span, kv_head: usize, index: usize) -> Query {
        let group = self.attention.heads.num_heads / self.attention.heads.num_kv_heads;
        let (position, head) = (span.position + index / group, kv_head * group + index % group);
        // A sink is like a key that came before all others. Without one, the largest score is still finite, so that a
        // fully masked tile does not subtract infinity from infinity.
        let (largest, total) = self.attention.sinks.as_ref().map_or((f32::MIN, 0.0), |sinks| (sinks[head], 1.0));
        Query {
            row: span.rows.start + index / group,
            head,
            position: self.attention.bias.as_ref().map_or(position, |bias| bias.origin(position, span.keys)),
            visible: self.attention.mask.visible(position, span.keys),
            largest,
            total,
        }
    }

    /// Applies the soft cap, the position biases and the mask to the scores of the keys from `start` on.
    #[inline(always)]
    fn adjust<S: Simd>(&self, s: S, query: &Query, start: usize, scores: &mut [f32]) {
        let len = scores.len();
        let index_of = |key: usize| key.saturating_sub(start).min(len);
        if let Some(cap) = self.attention.soft_cap {
            for chunk in scores.chunks_exact_mut(S::LANES) {
                let [capped] = activate(Interleaved(s), Activation::SoftCap(cap), [s.read(chunk)]);
                s.write(chunk, capped);
            }
        }
        if let Some(RelativeBias { table, max_distance, .. }) = &self.attention.bias {
            let table = &table[query.head * (2 * max_distance + 1)..][..2 * max_distance + 1];
            let near = index_of(query.position.saturating_sub(*max_distance))..index_of(query.position + max_distance);
            let first = (start + near.start + max_distance).saturating_sub(query.position).min(2 * max_distance);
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
        if let Some(alibi) = &self.attention.alibi {
            add_alibi(s, alibi, query, start, scores);
        }
        if query.visible.start > start {
            scores[..index_of(query.visible.start)].fill(f32::NEG_INFINITY);
        }
        // The mask is written in whole vectors, because loading a vector that was just stored value by value stalls.
        let end = index_of(query.visible.end);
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

/// The keys that any of these neighbouring queries sees.
fn seen_by(queries: &[Query]) -> Range<usize> {
    queries[0].visible.start..queries[queries.len() - 1].visible.end
}

impl Query {
    /// The online softmax's step: turns a tile's scores into weights, and rescales the sums of earlier tiles to the
    /// `largest` score so far.
    #[inline(always)]
    fn online_softmax<S: Simd>(&mut self, s: S, largest: f32, scores: &mut [f32], sums: &mut [f32]) {
        if largest > self.largest && self.total != 0.0 {
            let [shrink] = exp(Interleaved(s), [s.splat(self.largest - largest)]);
            for chunk in sums.chunks_exact_mut(S::LANES) {
                s.write(chunk, s.mul(s.read(chunk), shrink));
            }
            self.total *= s.max_lanes(shrink);
        }
        self.largest = largest;
        self.total += exponentiate(s, scores, largest);
    }
}
