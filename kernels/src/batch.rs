//! Where each row of a step sits in its sequence and in the paged KV cache.

use std::ops::Range;

use crate::BLOCK_TOKENS;
use crate::revision::Revision;

/// The rows of a buffer, split into spans that each read one block table.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    spans: Vec<Span>,
    blocks: Vec<u32>,
    revision: Revision,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub rows: Range<usize>,
    /// The position of the first row; the others follow it.
    pub position: usize,
    /// How many positions the table holds once this step has stored its own.
    pub keys: usize,
    table: Range<usize>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.spans.clear();
        self.blocks.clear();
        self.revision = Revision::next();
    }

    /// Gives the next `rows` rows the positions from `position` on, and `keys` keys in the blocks of `table`. Only the
    /// second part of a merged attention may have no keys.
    pub fn push(&mut self, rows: usize, position: usize, keys: usize, table: &[u32]) {
        assert!(rows > 0, "a span needs rows");
        let (first_row, first_block) = (self.rows(), self.blocks.len());
        self.blocks.extend_from_slice(&table[..keys.div_ceil(BLOCK_TOKENS)]);
        let table = first_block..self.blocks.len();
        self.spans.push(Span { rows: first_row..first_row + rows, position, keys, table });
        self.revision = Revision::next();
    }

    /// Adds rows that see all `keys` keys of `table`, whatever their positions. Neighbours with one table, such as the
    /// beams of one source, share a span, so its keys are read once for all of them.
    pub fn push_unordered(&mut self, rows: usize, keys: usize, table: &[u32]) {
        match self.spans.last_mut() {
            Some(last) if last.keys == keys && table.starts_with(&self.blocks[last.table.clone()]) => {
                last.rows.end += rows;
                self.revision = Revision::next();
            }
            _ => self.push(rows, 0, keys, table),
        }
    }

    pub(crate) fn revision(&self) -> Revision {
        self.revision
    }

    pub fn rows(&self) -> usize {
        self.spans.last().map_or(0, |span| span.rows.end)
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn table(&self, span: &Span) -> &[u32] {
        &self.blocks[span.table.clone()]
    }

    /// A row's position and block table.
    pub(crate) fn locate(&self, row: usize) -> (usize, &[u32]) {
        let span = &self.spans[self.spans.partition_point(|span| span.rows.end <= row)];
        (span.position + row - span.rows.start, self.table(span))
    }

    /// Each row's block, and its offset in that block.
    pub(crate) fn slots(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(move |span| {
            let table = self.table(span);
            (span.position..span.position + span.rows.len())
                .map(move |position| (table[position / BLOCK_TOKENS] as usize, position % BLOCK_TOKENS))
        })
    }

    /// Each run of rows that lie side by side in one block, with that block and the offset of the first row.
    pub(crate) fn block_runs(&self) -> impl Iterator<Item = (Range<usize>, usize, usize)> {
        self.spans.iter().flat_map(move |span| {
            let (table, end) = (self.table(span), span.position + span.rows.len());
            (span.position / BLOCK_TOKENS..end.div_ceil(BLOCK_TOKENS)).map(move |index| {
                let [first, last] = [index, index + 1].map(|index| (index * BLOCK_TOKENS).clamp(span.position, end));
                let rows = [first, last].map(|position| span.rows.start + position - span.position);
                (rows[0]..rows[1], table[index] as usize, first % BLOCK_TOKENS)
            })
        })
    }

    pub(crate) fn fits(&self, blocks: usize) -> bool {
        self.blocks.iter().all(|&block| (block as usize) < blocks)
    }
}
