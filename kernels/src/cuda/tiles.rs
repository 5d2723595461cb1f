//! Splits an attention into the work of its thread blocks (split-KV, as in Flash-Decoding).

use std::cmp::Reverse;
use std::ptr::null;

use super::operands::word;
use super::params::{Joint, Tile};
use crate::{Batch, Mask, Span, SparseIndex};

/// The splits are limited because one thread block merges all of a query's.
const MOST_SPLITS: usize = 128;

/// How the work is cut.
#[derive(Clone, Copy)]
pub(super) struct Cuts {
    /// The query heads of a KV head.
    pub(super) group: usize,
    /// The most in a tile.
    pub(super) queries: usize,
    /// The unit in which work is counted.
    pub(super) keys: usize,
    pub(super) shares: usize,
}

/// The work for one KV head.
#[derive(Default)]
pub(super) struct Tiles {
    /// The longest first.
    pub(super) tiles: Vec<Tile>,
    pub(super) joints: Vec<Joint>,
}

impl Tiles {
    /// Keys are split until no tile has more than one of `shares` equal parts of all the work, so that a long context
    /// does not hold up short ones. That takes under `shares` more tiles, and under twice as many slots of partials.
    /// Each span comes with its table.
    pub(super) fn new<'a>(spans: impl Iterator<Item = (&'a Span, *const u32)>, mask: Mask, cuts: Cuts) -> Self {
        let (Cuts { group, queries, shares, .. }, mut whole) = (cuts, Vec::new());
        for (span, table) in spans {
            let (row, position, keys) = (word(span.rows.start), word(span.position), word(span.keys));
            let visible = |query: usize| mask.visible(span.position + query / group, span.keys);
            for first in (0..span.rows.len() * group).step_by(queries) {
                let count = queries.min(span.rows.len() * group - first);
                let work = (visible(first + count - 1).end - visible(first).start).div_ceil(cuts.keys);
                whole.push((
                    work,
                    Tile { table, row, position, keys, first: word(first), count: word(count), ..Tile::EMPTY },
                ));
            }
        }
        whole.sort_by_key(|(work, _)| Reverse(*work));
        let share = whole.iter().map(|(work, _)| work).sum::<usize>().div_ceil(shares).max(1);
        let (mut all, mut slot, group) = (Self::default(), 0, word(group));
        for (work, tile) in whole {
            let splits = word(work.div_ceil(share).clamp(1, MOST_SPLITS));
            all.tiles.extend((0..splits).map(|split| Tile { split, splits, slot: slot + split, ..tile }));
            if splits > 1 {
                let joint = |index: u32| {
                    let (query, place) = (tile.first + index, slot * word(queries) + index);
                    Joint { row: tile.row + query / group, member: query % group, place, splits }
                };
                all.joints.extend((0..tile.count).map(joint));
                slot += splits;
            }
        }
        all
    }

    /// Each row is like a span of its own, which has only the keys that it sees.
    pub(super) fn sparse(batch: &Batch, tables: &[*const u32], index: SparseIndex, cuts: Cuts) -> Self {
        let (mut rows, mut tables_of_rows) = (Batch::default(), Vec::new());
        for (span, &table) in batch.spans().iter().zip(tables) {
            for position in span.position..span.position + span.rows.len() {
                rows.push(1, position, index.seen(position), batch.table(span));
                tables_of_rows.push(table);
            }
        }
        Self::new(rows.spans().iter().zip(tables_of_rows), Mask::Causal, cuts)
    }

    /// Adds empty tiles, up to the most that this many `rows` can have, since a CUDA graph's grids must suit every
    /// step.
    pub(super) fn pad(&mut self, rows: usize, Cuts { group, queries, shares, .. }: Cuts) {
        let (tiles, joints) = (rows * group.div_ceil(queries) + shares - 1, (rows * group).min((shares - 1) * queries));
        assert!(self.tiles.len() <= tiles && self.joints.len() <= joints, "an attention has too many tiles");
        self.tiles.resize(tiles, Tile::EMPTY);
        self.joints.resize(joints, Joint { row: 0, member: 0, place: 0, splits: 0 });
    }
}

impl Tile {
    const EMPTY: Tile =
        Tile { table: null(), row: 0, position: 0, keys: 0, first: 0, count: 0, split: 0, splits: 1, slot: 0 };
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;
    use crate::BLOCK_TOKENS;

    /// Each span is given as its rows and its keys.
    fn tiles(spans: &[(usize, usize)], mask: Mask, group: usize, shares: usize) -> Tiles {
        let mut batch = Batch::default();
        spans
            .iter()
            .for_each(|&(rows, keys)| batch.push(rows, keys - rows, keys, &vec![0; keys.div_ceil(BLOCK_TOKENS)]));
        Tiles::new(batch.spans().iter().map(|span| (span, null())), mask, Cuts { group, queries: 64, keys: 64, shares })
    }

    #[test]
    fn one_long_context_among_many_short_ones_is_split_and_they_are_not() {
        let spans: Vec<_> = std::iter::repeat_n((1, 1024), 63).chain([(1, 131_072)]).collect();
        let splits = |mask| tiles(&spans, mask, 4, 66).tiles.iter().map(|tile| tile.splits).collect::<Vec<_>>();
        assert_eq!(splits(Mask::Causal), [vec![44; 44], vec![1; 63]].concat());
        assert_eq!(splits(Mask::Window(64)), [1; 64]);
    }

    #[test]
    fn no_batch_passes_the_bounds_on_tiles_joints_and_slots() {
        let rng = &mut StdRng::seed_from_u64(1);
        for case in 0..2000 {
            let span = |_| (rng.random_range(1..4), 3 + (1 << rng.random_range(0..14)) * rng.random_range(1..4));
            let spans: Vec<(usize, usize)> = (0..=case % 40).map(span).collect();
            let (group, shares) = (rng.random_range(1..80), rng.random_range(1..600));
            let mut all = tiles(&spans, Mask::Causal, group, shares);
            assert!(all.tiles.iter().all(|tile| tile.splits == 1 || (tile.slot as usize) < 2 * shares));
            all.pad(spans.iter().map(|span| span.0).sum(), Cuts { group, queries: 64, keys: 64, shares });
        }
    }
}
