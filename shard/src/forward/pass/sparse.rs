//! Sparse attention, and the indexer that selects its keys.

use penstock_kernels::{Backend, CacheSlot, Groups, Heads, Result, Rope, SparseQueries, States};
use penstock_model::spec;

use super::{Pass, project};
use crate::forward::buffers::{Buffers, Indexing};
use crate::load::Matrix;

type Indexer<B> = spec::Indexer<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// Gives each row that finishes a group the RoPE angles of the group's first position. All indexers have one ratio,
    /// and the stack's first RoPE.
    pub(super) fn write_group_angles(&mut self) -> Result<()> {
        let (Some(index), Buffers { indexing: Some(indexing), values, .. }) =
            (self.stack.heads().index, &mut *self.buffers)
        else {
            return Ok(());
        };
        let rotary = &self.stack.rotaries[0];
        values.clear();
        for (&position, rope_length) in self.rows.positions.iter().zip(self.rows.rope_lengths()) {
            match index.ending_at(position as usize).map(|group| group * index.ratio) {
                Some(first) => rotary.append_angles(first as u32, rope_length.max(first + 1), values),
                None => values.resize(values.len() + rotary.inv_freq.len(), 0.0),
            }
        }
        self.backend.write_cos_sin(values, rotary.inv_freq.len(), rotary.attention_factor, &mut indexing.group_angles)
    }

    /// Stores the index key of each group that the rows finish.
    pub(super) fn index_keys(&mut self, indexer: &Indexer<B>, slot: CacheSlot) -> Result<()> {
        let (backend, batch, offset, dim) = (self.backend, &self.rows.states, self.state_offset, indexer.pool.channels);
        self.state_offset += indexer.pool.state_len();
        let Buffers { normed, indexing, recurrence, .. } = &mut *self.buffers;
        let Indexing { projected, pooled, group_angles, .. } = indexing.as_mut().expect("the stack has this indexer");
        let cache = &mut recurrence.as_mut().expect("the stack has state").cache;
        project(backend, normed, &indexer.keys, projected)?;
        backend.convolve(projected, &indexer.pool, States { batch, cache, offset }, pooled)?;
        backend.norm_groups(pooled, Groups::new(0..dim, dim), &indexer.key_norm)?;
        backend.rope(
            pooled,
            Heads::new(1, 1, dim),
            Rope { angles: group_angles, style: self.stack.rotaries[0].style },
        )?;
        backend.store_index_keys(pooled, &self.rows.own[slot.group], &mut self.cache.data, slot)
    }

    /// Attends from the queries in `wide` to the keys that the indexer selects, and leaves the output in `attended`.
    pub(super) fn attend_sparsely(&mut self, indexer: &Indexer<B>, scale: f32, slot: CacheSlot) -> Result<()> {
        let (backend, batch, cache) = (self.backend, &self.rows.own[slot.group], &self.cache.data);
        let Buffers { normed, wide, attended, angles, indexing, .. } = &mut *self.buffers;
        let Indexing { projected, selected, .. } = indexing.as_mut().expect("the stack has this indexer");
        let (count, dim) = (indexer.num_heads, indexer.pool.channels);
        project(backend, normed, &indexer.queries, projected)?;
        backend.norm_groups(projected, Groups::new(0..count * dim, dim), &indexer.query_norm)?;
        backend.rope(
            projected,
            Heads::new(count, 1, dim),
            Rope { angles: &angles[0], style: self.stack.rotaries[0].style },
        )?;
        backend.select_groups(projected, batch, cache, slot, selected)?;
        backend.sparse_attention(SparseQueries { queries: wide, scale, selected }, batch, cache, slot, attended)
    }
}
