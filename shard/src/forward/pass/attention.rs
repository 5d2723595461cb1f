//! Self-attention and cross-attention over the paged KV cache.

use penstock_kernels::{Backend, Result, Rope};
use penstock_model::spec::{self, CacheSlot};

use super::{Layer, Pass, project};
use crate::forward::buffers::Buffers;
use crate::load::Matrix;

type SelfAttention<B> = spec::SelfAttention<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// The first half of self-attention, which leaves the queries in `wide`.
    pub(super) fn project_and_cache(&mut self, attention: &SelfAttention<B>, slot: CacheSlot) -> Result<()> {
        let Buffers { normed, wide, angles, .. } = &mut *self.buffers;
        project(self.backend, normed, &attention.input, wide)?;
        if let Some([query_norm, key_norm]) = &attention.head_norms {
            let heads = self.stack.heads;
            self.backend.norm_heads(wide, 0..heads.num_heads, query_norm)?;
            self.backend.norm_heads(wide, heads.num_heads..heads.num_heads + heads.num_kv_heads, key_norm)?;
        }
        let rope =
            attention.rotary.map(|index| Rope { angles: &angles[index], style: self.stack.rotaries[index].style });
        self.backend.rope_store(wide, rope, &self.rows.own[slot.group], self.cache, slot.layer)
    }

    pub(super) fn self_attention(&mut self, attention: &SelfAttention<B>, slot: CacheSlot) -> Result<()> {
        let Buffers { delta, wide, attended, .. } = &mut *self.buffers;
        self.backend.attention(
            wide,
            &attention.scores,
            &self.rows.own[slot.group],
            self.cache,
            slot.layer,
            attended,
        )?;
        project(self.backend, attended, &attention.output, delta)
    }

    pub(super) fn cross_attention(&mut self, layer: &Layer<B>, index: usize) -> Result<()> {
        let Some(cross) = &layer.cross_attention else { return Ok(()) };
        self.begin_sublayer(cross.norm.as_ref())?;
        let Buffers { normed, delta, wide, attended, .. } = &mut *self.buffers;
        let (batch, slot) = match self.source {
            None => (&self.rows.cross, index),
            Some(source) => {
                project(self.backend, source, &cross.body.source, wide)?;
                self.backend.rope_store(wide, None, &self.rows.own[0], self.cache, 0)?;
                (&self.rows.own[0], 0)
            }
        };
        project(self.backend, normed, &cross.body.queries, wide)?;
        self.backend.attention(wide, &cross.body.scores, batch, self.cache, slot, attended)?;
        project(self.backend, attended, &cross.body.output, delta)?;
        self.end_sublayer(cross)
    }
}
