//! How attention's work is shared among the threads.
//!
//! A *run* is some neighbouring queries of one span, and an *item* is a run for one KV head. The items are laid end to
//! end by their cost, and a task is an equal stretch of that line. An item goes whole to the task that has its middle,
//! unless it is so long that threads would wait for it. Such an item is *split* between key tiles (split-KV).

use std::ops::Range;

use super::tile::{KEY_TILE, TILE_ROWS};
use crate::cpu::simd::MAX_LANES;
use crate::cpu::thread_pool::share;
use crate::{Batch, Heads, Mask};

/// The most queries in a run. They all use a key tile while it is in the processor's cache.
pub(super) const RUN_QUERIES: usize = 8 * TILE_ROWS;
/// A run is not cut shorter than this to occupy idle threads, since each reads all the keys.
const SHORTEST_CUT: usize = 4;
/// Reading a key from memory costs as much as this many queries' arithmetic on it.
const READING_COST: usize = 8;
/// A query's fixed work costs as much as this many keys.
const QUERY_COST: usize = 16;
/// The multiply-adds of a task. It is short enough that a thread that is done early can steal a few.
const TASK_COST: usize = 1 << 20;
/// The most values that the tiles of split items may leave for merging.
const MOST_PARTIALS: usize = 8 << 20;

#[derive(Default)]
pub(super) struct Plan {
    pub(super) runs: Vec<Run>,
    pub(super) tasks: usize,
    /// The values that split items leave: for each run, KV head, query and tile, a row of `partial_len`.
    pub(super) partials: usize,
    /// A row has a tile's sums, and then a cache line for its weights.
    pub(super) partial_len: usize,
    kv_heads: usize,
    cost: usize,
}

pub(super) struct Run {
    pub(super) span: usize,
    pub(super) queries: Range<usize>,
    /// The keys that any of its queries sees.
    keys: Range<usize>,
    /// Where its first item starts on the line, and the cost of each.
    start: usize,
    cost: usize,
    /// Where its partials start, if its items are split.
    partials: Option<usize>,
}

/// What one task has of an item.
pub(super) struct Piece<'a> {
    pub(super) run: &'a Run,
    pub(super) head: usize,
    pub(super) keys: Range<usize>,
}

fn tiles_of(keys: &Range<usize>) -> usize {
    (keys.end.div_ceil(KEY_TILE).saturating_sub(keys.start / KEY_TILE)).max(1)
}

impl Plan {
    pub(super) fn fill(&mut self, batch: &Batch, heads: Heads, mask: Mask, threads: usize) {
        let (kv_heads, group) = (heads.num_kv_heads, heads.num_heads / heads.num_kv_heads);
        let partial_len = heads.value_dim.next_multiple_of(MAX_LANES) + MAX_LANES;
        let partials_of = |queries: usize, keys: &Range<usize>| kv_heads * queries * tiles_of(keys) * partial_len;
        let short = (batch.rows() * heads.num_heads).div_ceil(threads).clamp(SHORTEST_CUT, RUN_QUERIES);
        let mut cost = 0;
        self.runs.clear();
        for (index, span) in batch.spans().iter().enumerate() {
            let visible = |query: usize| mask.visible(span.position + query / group, span.keys);
            let seen = |queries: &Range<usize>| visible(queries.start).start..visible(queries.end - 1).end;
            let (count, all) = (span.rows.len() * group, seen(&(0..span.rows.len() * group)));
            let tiles = if partials_of(count, &all) <= MOST_PARTIALS { tiles_of(&all) } else { 1 };
            let len = if batch.spans().len() * kv_heads * tiles < threads { short } else { RUN_QUERIES };
            for queries in (0..count).step_by(len).map(|start| start..count.min(start + len)) {
                let keys = seen(&queries);
                let each = (keys.len() + QUERY_COST) * queries.len() + keys.len() * READING_COST;
                self.runs.push(Run { span: index, queries, keys, start: cost, cost: each, partials: None });
                cost += each * kv_heads;
            }
        }
        let (mut partials, mut units) = (0, 0);
        for run in &mut self.runs {
            // Many queries leave many partials, so their items are split less readily.
            let is_long = run.cost * threads * if run.queries.len() < RUN_QUERIES { 8 } else { 2 } > cost;
            let (tiles, needed) = (tiles_of(&run.keys), partials_of(run.queries.len(), &run.keys));
            if threads > 1 && is_long && tiles > 1 && partials + needed <= MOST_PARTIALS {
                run.partials = Some(partials);
                partials += needed;
            }
            units += kv_heads * run.partials.map_or(1, |_| tiles);
        }
        self.tasks =
            (cost * (heads.head_dim + heads.value_dim)).div_ceil(TASK_COST).next_multiple_of(threads).min(units);
        (self.partials, self.partial_len, self.kv_heads, self.cost) = (partials, partial_len, kv_heads, cost);
    }

    /// Each item, or each tile of a split one, is in the pieces of exactly one task.
    pub(super) fn pieces(&self, task: usize) -> impl Iterator<Item = Piece<'_>> {
        let Range { start, end } = share(self.cost, self.tasks, task);
        let runs = &self.runs[self.runs.partition_point(|run| run.start <= start) - 1..];
        runs.iter().take_while(move |run| run.start < end).flat_map(move |run| {
            let heads =
                start.saturating_sub(run.start) / run.cost..self.kv_heads.min((end - run.start).div_ceil(run.cost));
            heads.filter_map(move |head| {
                let parts = run.partials.map_or(1, |_| run.tiles());
                let [first, last] = [start, end].map(|at| {
                    let within = at.saturating_sub(run.start + head * run.cost).min(run.cost);
                    (2 * within * parts + run.cost) / (2 * run.cost)
                });
                let key = |part: usize| match part {
                    0 => run.keys.start,
                    _ if part == parts => run.keys.end,
                    _ => (run.keys.start / KEY_TILE + part) * KEY_TILE,
                };
                (first < last).then(|| Piece { run, head, keys: key(first)..key(last) })
            })
        })
    }
}

impl Run {
    pub(super) fn tiles(&self) -> usize {
        tiles_of(&self.keys)
    }

    pub(super) fn is_split(&self) -> bool {
        self.partials.is_some()
    }

    /// Which of a split run's tiles starts at this key.
    pub(super) fn tile_at(&self, key: usize) -> usize {
        key / KEY_TILE - self.keys.start / KEY_TILE
    }

    /// Where the rows of `len` values start that a split run leaves for one of its queries.
    pub(super) fn partials_of(&self, head: usize, query: usize, len: usize) -> usize {
        self.partials.expect("the run is split") + (head * self.queries.len() + query) * self.tiles() * len
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::BLOCK_TOKENS;

    /// Each span is its rows and its keys.
    fn plan(spans: &[(usize, usize)], heads: Heads, mask: Mask, threads: usize) -> Plan {
        let (mut batch, mut plan) = (Batch::default(), Plan::default());
        for &(rows, keys) in spans {
            batch.push(rows, keys.saturating_sub(rows), keys, &vec![0; keys.div_ceil(BLOCK_TOKENS)]);
        }
        plan.fill(&batch, heads, mask, threads);
        plan
    }

    /// The pairs of a query and a key that each thread starts with.
    fn work_of_threads(spans: &[(usize, usize)], heads: Heads, threads: usize) -> Vec<usize> {
        let (plan, mut work) = (plan(spans, heads, Mask::Causal, threads), vec![0; threads]);
        for task in 0..plan.tasks {
            let pairs = plan.pieces(task).map(|piece| piece.run.queries.len() * piece.keys.len());
            work[task * threads / plan.tasks] += pairs.sum::<usize>();
        }
        work
    }

    #[test]
    fn one_sequences_keys_are_shared_evenly_by_any_number_of_threads() {
        assert_eq!(work_of_threads(&[(1, 16_384)], Heads::new(8, 1, 256), 64), [8 * 256; 64]);
        assert_eq!(work_of_threads(&[(1, 8192)], Heads::new(14, 2, 64), 64), [7 * 256; 64]);
        assert_eq!(work_of_threads(&[(1, 8192)], Heads::new(9, 3, 64), 2), [9 * 4096; 2]);
        // With too few tiles for all threads, the queries are shared too.
        assert_eq!(work_of_threads(&[(1, 4096)], Heads::new(16, 1, 128), 64), [4 * 256; 64]);
    }

    #[test]
    fn a_long_sequence_among_short_ones_is_split_and_they_are_not() {
        let (spans, heads) = ([(1, 100), (1, 32_768), (1, 300), (1, 40)], Heads::new(8, 2, 128));
        let split = Vec::from_iter(plan(&spans, heads, Mask::Causal, 8).runs.iter().map(Run::is_split));
        assert_eq!(split, [false, true, false, false]);
        let work = work_of_threads(&spans, heads, 8);
        assert!(work.iter().all(|own| own.abs_diff(work.iter().sum::<usize>() / 8) < 8 * KEY_TILE), "{work:?}");
    }

    #[test]
    fn nothing_is_split_while_whole_items_occupy_the_threads() {
        let heads = Heads::new(9, 3, 64);
        for (spans, threads) in [(vec![(512, 2048)], 2), (vec![(1, 2048); 16], 2), (vec![(1, 8192)], 1)] {
            assert_eq!(plan(&spans, heads, Mask::Causal, threads).partials, 0);
        }
    }

    #[test]
    fn every_key_of_every_item_has_one_task_and_the_partials_are_bounded() {
        let rng = &mut StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let longest = [1, 300, 3000, 200_000][rng.random_range(0..4)];
            let spans = Vec::from_iter(
                (0..rng.random_range(1..5)).map(|_| (rng.random_range(1..30), rng.random_range(0..longest))),
            );
            let (kv_heads, threads) = (rng.random_range(1..4), rng.random_range(1..70));
            let heads = Heads::new(kv_heads * rng.random_range(1..9), kv_heads, 64);
            let masks = [Mask::Full, Mask::Causal, Mask::Window(700), Mask::Chunked(1000)];
            let plan = plan(&spans, heads, masks[rng.random_range(0..4)], threads);
            let mut pieces = (0..plan.tasks).flat_map(|task| plan.pieces(task));
            for (run, head) in plan.runs.iter().flat_map(|run| (0..kv_heads).map(move |head| (run, head))) {
                let mut next = run.keys.start;
                loop {
                    let piece = pieces.next().unwrap();
                    assert!(std::ptr::eq(piece.run, run) && (piece.head, piece.keys.start) == (head, next));
                    next = piece.keys.end;
                    if next == run.keys.end {
                        break;
                    }
                    assert!(run.is_split() && next.is_multiple_of(KEY_TILE));
                }
            }
            assert!(pieces.next().is_none() && plan.partials <= MOST_PARTIALS);
        }
    }
}
