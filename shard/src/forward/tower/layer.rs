//! One pre-norm layer of a vision tower, for one slice of an image.

use std::ops::Range;

use penstock_kernels::{Backend, CacheSlot, Groups, Heads, Norm, Residual, Result, Rope, RopeStyle};
use penstock_model::spec::{self, Bounds};

use super::buffers::Buffers;
use super::lane::Slice;
use super::patches::Patches;
use crate::forward::linear::{project, project_and_activate};
use crate::load::Matrix;

pub(super) struct Layer<'a, B: Backend> {
    pub(super) tower: &'a spec::Tower<Matrix<B>, B::Vector>,
    pub(super) index: usize,
    /// The width of the residual stream.
    pub(super) width: usize,
}

impl<B: Backend> Layer<'_, B> {
    /// Projects the slice to its queries, keys and values.
    pub(super) fn begin(&self, backend: &B, buffers: &mut Buffers<B>, slice: &mut Slice<B>) -> Result<()> {
        let (layer, Slice { hidden, projected, .. }) = (&self.tower.layers[self.index], slice);
        let (attention, heads) = (&layer.attention.body, layer.attention.body.heads());
        buffers.add_and_norm(backend, hidden, layer.attention.norm.as_ref())?;
        let columns = qkv_columns(heads);
        match &layer.clipping {
            Some(it) => {
                buffers.clipped_qkv(backend, &attention.input, &it.bounds[..3], &columns, self.width, projected)?
            }
            None => project(backend, &buffers.normed, &attention.input, projected)?,
        }
        for (norm, columns) in attention.head_norms.iter().flatten().chain(&attention.value_norm).zip(&columns) {
            backend.norm_groups(projected, Groups::new(columns.clone(), heads.head_dim), norm)?;
        }
        Ok(())
    }

    /// Applies RoPE to the slice, which has the `own` patches, and writes its keys and values to the `cache`.
    pub(super) fn cache_keys(
        &self,
        backend: &B,
        Slice { projected, angles, .. }: &mut Slice<B>,
        patches: &Patches,
        own: Range<usize>,
        cache: &mut B::KvCache,
    ) -> Result<()> {
        let rope = (!self.tower.inv_freq.is_empty()).then_some(Rope { angles: &*angles, style: RopeStyle::Neox });
        let batch = patches.storing(own, self.tower.layers[self.index].is_windowed);
        backend.rope_store(projected, rope, &batch, cache, CacheSlot::default())
    }

    /// Runs attention and the MLP, whose output is left pending.
    pub(super) fn finish(
        &self,
        backend: &B,
        buffers: &mut Buffers<B>,
        Slice { hidden, projected, .. }: &mut Slice<B>,
        patches: &Patches,
        own: Range<usize>,
        cache: &B::KvCache,
    ) -> Result<()> {
        let (&Self { tower, width, .. }, layer) = (self, &self.tower.layers[self.index]);
        let (attention, clipping) = (&layer.attention.body, layer.clipping.as_deref());
        let bounds = clipping.map(|it| &it.bounds);
        // Shards clamp the sum of their outputs, and not their own parts of it.
        let end_sublayer = |buffers: &mut Buffers<B>, bounds: Option<&Bounds>, norm: Option<&Norm<B::Vector>>| {
            let Buffers { pending, normed: unread, delta, .. } = buffers;
            if tower.is_split {
                backend.all_reduce(delta)?;
            }
            bounds.map_or(Ok(()), |bounds| backend.clamp(delta, 0..width, bounds.output()))?;
            *pending = true;
            norm.map_or(Ok(()), |norm| backend.add_norm(delta, None, Some(norm), Residual::Normed, unread))
        };

        let (Buffers { normed: attended, delta, .. }, [queries, ..]) = (&mut *buffers, qkv_columns(attention.heads()));
        let batch = patches.attending(own, layer.is_windowed);
        backend.attention(projected, &attention.scores, &batch, cache, CacheSlot::default(), attended)?;
        bounds.map_or(Ok(()), |bounds| backend.clamp(attended, queries, bounds[3].input()))?;
        project(backend, attended, &attention.output, delta)?;
        end_sublayer(buffers, bounds.map(|it| &it[3]), layer.attention.output_norm.as_ref())?;

        buffers.add_and_norm(backend, hidden, layer.mlp.norm.as_ref())?;
        let (up, down) = (&layer.mlp.body.up, &layer.mlp.body.down);
        match clipping {
            Some(clipping) => buffers.clipped_gating(backend, clipping, up, tower.activation, width)?,
            None => project_and_activate(backend, &buffers.normed, up, tower.activation, &mut buffers.wide)?,
        }
        project(backend, &buffers.wide, down, &mut buffers.delta)?;
        end_sublayer(buffers, bounds.map(|it| &it[6]), layer.mlp.output_norm.as_ref())
    }
}

/// Where the queries, the keys and the values are in the fused projection.
fn qkv_columns(Heads { num_heads, num_kv_heads, head_dim, .. }: Heads) -> [Range<usize>; 3] {
    let (queries, keys) = (num_heads * head_dim, num_kv_heads * head_dim);
    [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys]
}
