//! Self-attention and cross-attention over the paged KV cache.

use penstock_kernels::{Backend, CacheSlot, Result};
use penstock_model::spec;

use super::{Layer, Pass, project, rope};
use crate::forward::buffers::Buffers;
use crate::load::Matrix;

type SelfAttention<B> = spec::SelfAttention<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    pub(super) fn slot(&self, index: usize) -> CacheSlot {
        self.cache.groups.own[index].expect("a layer with attention has a slot")
    }

    /// The first half of self-attention, which leaves the queries in `wide`, unless it is latent attention.
    pub(super) fn project_and_cache(&mut self, attention: &SelfAttention<B>, index: usize) -> Result<()> {
        let (slot, heads) = (self.slot(index), attention.heads());
        project(self.backend, &self.buffers.normed, &attention.input, &mut self.buffers.wide)?;
        self.add_embedded(index)?;
        self.prepare_heads(attention)?;
        attention.indexer.iter().try_for_each(|indexer| self.index_keys(indexer, slot))?;
        let Buffers { wide, angles, .. } = &mut *self.buffers;
        let rope = rope::<B>(self.stack, angles, attention.rotary);
        match attention.kv_from {
            None => self.backend.rope_store(wide, rope, &self.rows.own[slot.group], &mut self.cache.data, slot),
            Some(_) => rope.map_or(Ok(()), |rope| self.backend.rope(wide, heads, rope)),
        }
    }

    pub(super) fn self_attention(&mut self, attention: &SelfAttention<B>, index: usize) -> Result<()> {
        let slot = self.slot(index);
        if let Some(latent) = &attention.latent {
            self.attend_to_latents(attention, latent, slot)?;
        } else if let Some(side) = &attention.side {
            self.attend_with_side_keys(attention, side, index)?;
        } else if let Some(indexer) = &attention.indexer {
            self.attend_sparsely(indexer, attention.scores.scale, slot)?;
        } else {
            let (batch, Buffers { wide, attended, .. }) = (&self.rows.own[slot.group], &mut *self.buffers);
            self.backend.attention(wide, &attention.scores, batch, &self.cache.data, slot, attended)?;
            self.attend_within_images(&attention.scores, slot)?;
        }
        self.gate_output(attention)?;
        project(self.backend, &self.buffers.attended, &attention.output, &mut self.buffers.delta)
    }

    pub(super) fn cross_attention(&mut self, layer: &Layer<B>, index: usize) -> Result<()> {
        let Some((cross, slot)) = layer.cross_attention.as_ref().zip(self.cache.groups.cross[index]) else {
            return Ok(());
        };
        self.begin_sublayer(cross.norm.as_ref())?;
        let Buffers { normed, delta, wide, attended, alignment_heads, .. } = &mut *self.buffers;
        let batch = match self.source {
            None => &self.rows.cross[slot.group - self.rows.own.len()],
            Some(source) => {
                project(self.backend, source, &cross.body.source, wide)?;
                self.backend.rope_store(wide, None, &self.rows.own[0], &mut self.cache.data, slot)?;
                &self.rows.own[0]
            }
        };
        project(self.backend, normed, &cross.body.queries, wide)?;
        if let Some(queries) = alignment_heads.queries.get_mut(&index) {
            // Reading `wide` itself would change the type that a GPU gives it, and so the other sequences' results.
            project(self.backend, normed, &cross.body.queries, attended)?;
            *queries = self.backend.read(attended)?;
        }
        self.backend.attention(wide, &cross.body.scores, batch, &self.cache.data, slot, attended)?;
        project(self.backend, attended, &cross.body.output, delta)?;
        self.end_sublayer(cross)
    }
}
