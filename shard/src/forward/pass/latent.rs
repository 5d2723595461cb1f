//! Multi-head latent attention (MLA). Prefill and decode both use the absorbed form, so that they give the same bits.

use penstock_kernels::{Backend, CacheSlot, Groups, Result};
use penstock_model::spec::{Latent, QueryRank, SelfAttention};

use super::{Pass, project, rope};
use crate::forward::buffers::Buffers;
use crate::load::Matrix;

impl<B: Backend> Pass<'_, B> {
    /// Leaves the heads' outputs in `attended`. The rows' latents are in the cache already.
    pub(super) fn attend_to_latents(
        &mut self,
        attention: &SelfAttention<Matrix<B>, B::Vector>,
        latent: &Latent<Matrix<B>, B::Vector>,
        slot: CacheSlot,
    ) -> Result<()> {
        let (backend, Buffers { normed, wide, attended, angles, .. }) = (self.backend, &mut *self.buffers);
        if let Some(QueryRank { rank, linear, norm }) = &latent.query_rank {
            project(backend, normed, linear, attended)?;
            backend.norm_groups(attended, Groups::new(0..*rank, *rank), norm)?;
        }
        project(backend, if latent.query_rank.is_some() { attended } else { normed }, &latent.queries, wide)?;
        backend.matmul_heads(wide, &latent.keys, attended)?;
        if let Some(rope) = rope::<B>(self.stack, angles, attention.rotary) {
            backend.rope(attended, attention.heads(), rope)?;
        }
        backend.attention(attended, &attention.scores, &self.rows.own[slot.group], &self.cache.data, slot, wide)?;
        backend.matmul_heads(wide, &latent.values, attended)
    }
}
