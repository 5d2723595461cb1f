//! The queries and keys of the cross-attention heads that word timestamps are made from. No attention kernel gives its
//! weights, so the host keeps copies of these few heads and computes them.

use std::collections::BTreeMap;

use penstock_kernels::{Backend, Result};
use penstock_protocol::{Block, Source};

#[derive(Default)]
pub(crate) struct AlignmentHeads {
    /// Which of the whole model's heads is this shard's first.
    pub(super) first_head: usize,
    sources: Vec<SourceKeys>,
    /// The layers whose queries the next pass reads back, and afterwards those queries, for every row.
    pub(crate) queries: BTreeMap<usize, Vec<f32>>,
}

/// It is kept for as long as its source may be in the KV cache.
struct SourceKeys {
    table: Vec<Block>,
    heads: Vec<HeadKeys>,
}

pub(crate) struct HeadKeys {
    pub(crate) layer: usize,
    /// Where the head is in a row of this shard's queries.
    pub(crate) column: usize,
    pub(crate) head_dim: usize,
    /// One key after another.
    pub(crate) keys: Vec<f32>,
}

impl AlignmentHeads {
    /// Those heads of the source in these blocks that this shard has.
    pub(crate) fn of(&self, table: &[Block]) -> &[HeadKeys] {
        &self.sources.iter().find(|it| it.table == table).expect("an aligned source has alignment heads").heads
    }

    /// Makes room for the keys of `sources`, and forgets those of any source whose blocks they take.
    pub(super) fn admit(&mut self, sources: &[Source]) {
        for Source { audio, table, .. } in sources {
            if !self.sources.is_empty() {
                let mut taken = table.clone();
                taken.sort_unstable();
                self.sources.retain(|kept| kept.table.iter().all(|block| taken.binary_search(block).is_err()));
            }
            if audio.as_ref().is_some_and(|audio| !audio.alignment_heads.is_empty()) {
                self.sources.push(SourceKeys { table: table.clone(), heads: Vec::new() });
            }
        }
    }

    /// Copies what the `sources` need of a layer's `projected` rows, which have `count` keys and then as many values.
    pub(super) fn keep_keys<B: Backend>(
        &mut self,
        backend: &B,
        sources: &[Source],
        layer: usize,
        [count, head_dim]: [usize; 2],
        projected: &B::Buffer,
    ) -> Result<()> {
        let (mut rows, mut first) = (Vec::new(), 0);
        for source in sources {
            let wanted = source.audio.iter().flat_map(|audio| &audio.alignment_heads).filter(|head| head[0] == layer);
            let own = wanted.filter_map(|head| head[1].checked_sub(self.first_head)).filter(|&head| head < count);
            for column in own.map(|head| head * head_dim) {
                if rows.is_empty() {
                    rows = backend.read(projected)?;
                }
                let own_rows = rows.chunks(2 * count * head_dim).skip(first).take(source.positions());
                let keys = own_rows.flat_map(|row| &row[column..][..head_dim]).copied().collect();
                let kept = self.sources.iter_mut().find(|kept| kept.table == source.table);
                kept.expect("it was admitted").heads.push(HeadKeys { layer, column, head_dim, keys });
            }
            first += source.positions();
        }
        Ok(())
    }
}
