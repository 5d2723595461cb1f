//! The indexer: it scores each row's finished groups, and keeps the best.

use super::{KEYS_AHEAD, Layer, TILE_HEADS, dots, index_key, pad_heads, prefetch};
use crate::cpu::kv_cache::element::KvElement;
use crate::cpu::memory::{Buffer, Scratch, Shared};
use crate::cpu::simd::{Bytes, MAX_LANES, vectorized};
use crate::cpu::thread_pool::ThreadPool;

/// The rows whose scores are held at once.
const WAVE_ROWS: usize = 64;
/// The groups of a task. Their keys stay in the L2 cache for the next row's task.
const TASK_GROUPS: usize = 1024;

impl<E: KvElement> Layer<'_, E> {
    pub(crate) fn select<S: Bytes>(
        &self,
        s: S,
        pool: &ThreadPool,
        queries: &Buffer,
        scores: &mut Scratch,
        output: &mut Buffer,
    ) {
        let (index, rows) = (self.index, queries.rows());
        self.layout.check(self.batch, rows);
        assert!(queries.width().is_multiple_of(index.dim), "select_groups: the rows are not whole heads");
        output.reshape(rows, index.top_k);
        let (output, finished) = (output.share(), |row: usize| index.finished(self.batch.locate(row).0));
        // A row that keeps all its groups needs no scores.
        let scored = |row: usize| Some(finished(row)).filter(|&groups| groups > index.top_k).unwrap_or(0);
        let padded_len =
            (queries.width() / index.dim).next_multiple_of(TILE_HEADS) * index.dim.next_multiple_of(MAX_LANES);
        for first in (0..rows).step_by(WAVE_ROWS) {
            let count = WAVE_ROWS.min(rows - first);
            let stride = (first..first + count).map(scored).fold(0, usize::max).next_multiple_of(TASK_GROUPS);
            let scores = Shared::new(scores.take(count * stride));
            pool.run(count * stride / TASK_GROUPS, |task, scratch| {
                let (row, start) = (first + task % count, task / count * TASK_GROUPS);
                let len = scored(row).saturating_sub(start).min(TASK_GROUPS);
                if len == 0 {
                    return;
                }
                // SAFETY: each task has another row or other groups.
                let scores = unsafe { scores.part((row - first) * stride + start, len) };
                let (heads, table) = (scratch.take(padded_len), self.batch.locate(row).1);
                vectorized!(s, {
                    pad_heads(queries.row(row), index.dim, 1.0, heads);
                    match S::ATTENTION_VECTORS {
                        4 => self.score_groups::<S, 4>(s, heads, table, start, scores),
                        _ => self.score_groups::<S, 2>(s, heads, table, start, scores),
                    }
                });
            });
            pool.run(count, |task, scratch| {
                let row = first + task;
                // SAFETY: each task has another row.
                let (scores, to) =
                    unsafe { (scores.part(task * stride, scored(row)), output.part(row, 0..index.top_k)) };
                if scores.is_empty() {
                    let groups = finished(row);
                    to.iter_mut()
                        .zip(0..)
                        .for_each(|(to, group)| *to = if group < groups { group as f32 } else { -1.0 });
                } else {
                    keep_best(bytemuck::cast_slice(scores), bytemuck::cast_slice_mut(scratch.take(scores.len())), to);
                }
            });
        }
    }

    /// Fills `scores` for the groups from `start` on.
    #[inline(always)]
    fn score_groups<S: Bytes, const KEYS: usize>(
        &self,
        s: S,
        heads: &[f32],
        table: &[u32],
        start: usize,
        scores: &mut [f32],
    ) {
        let last = start + scores.len() - 1;
        let key = |group: usize| {
            let (start, len) = index_key(&self.layout, self.index, table, group.min(last));
            &self.pages[start..][..len]
        };
        for (scores, first) in scores.chunks_mut(KEYS).zip((start..).step_by(KEYS)) {
            (first..first + KEYS).for_each(|group| prefetch(key(group + KEYS_AHEAD)));
            let (keys, mut sums) = (std::array::from_fn(|at| key(first + at)), [0.0; KEYS]);
            for tile in heads.chunks_exact(TILE_HEADS * self.index.dim.next_multiple_of(MAX_LANES)) {
                for of_head in dots::<S, E, KEYS>(s, self.element, tile, keys) {
                    sums.iter_mut().zip(of_head).for_each(|(sum, dot)| *sum += dot.max(0.0));
                }
            }
            scores.iter_mut().zip(sums).for_each(|(score, sum)| *score = sum);
        }
    }
}

/// Fills `best` with the places of the highest `scores`. None is negative, so their bits are in their order.
fn keep_best(scores: &[u32], spare: &mut [u32], best: &mut [f32]) {
    spare.copy_from_slice(scores);
    let (_, &mut cut, above) = spare.select_nth_unstable(scores.len() - best.len());
    let mut ties = 1 + above.iter().filter(|&&score| score == cut).count();
    let kept = scores.iter().enumerate().filter(|&(_, &score)| {
        let takes_tie = score == cut && ties > 0;
        ties -= usize::from(takes_tie);
        score > cut || takes_tie
    });
    best.iter_mut().zip(kept).for_each(|(to, (group, _))| *to = group as f32);
}
