//! One pre-norm layer of a vision tower.

use std::mem::take;
use std::ops::Range;

use penstock_kernels::{Backend, CacheSlot, Groups, Heads, Norm, Residual, Result, Rope, RopeStyle};
use penstock_model::spec::Bounds;

use super::patches::Patches;
use super::{Buffers, Tower};
use crate::forward::linear::{project, project_and_activate};

impl<B: Backend> Tower<B> {
    pub(super) fn run_layer(&mut self, backend: &B, index: usize, patches: &Patches) -> Result<()> {
        let Self { weights: tower, width, cache, buffers, .. } = self;
        let (layer, slot) = (&tower.layers[index], CacheSlot::default());
        let (attention, clipping) = (&layer.attention.body, layer.clipping.as_deref());
        let (heads, bounds) = (attention.heads(), clipping.map(|it| &it.bounds));
        // Shards clamp the sum of their outputs, and not their own parts of it.
        let end_sublayer = |buffers: &mut Buffers<B>, bounds: Option<&Bounds>, norm: Option<&Norm<B::Vector>>| {
            let Buffers { pending, normed: unread, delta, .. } = buffers;
            if tower.is_split {
                backend.all_reduce(delta)?;
            }
            bounds.map_or(Ok(()), |bounds| backend.clamp(delta, 0..*width, bounds.output()))?;
            *pending = true;
            norm.map_or(Ok(()), |norm| backend.add_norm(delta, None, Some(norm), Residual::Normed, unread))
        };

        buffers.add_and_norm(backend, layer.attention.norm.as_ref())?;
        let columns = qkv_columns(heads);
        match bounds {
            Some(bounds) => buffers.clipped_qkv(backend, &attention.input, &bounds[..3], &columns, *width)?,
            None => project(backend, &buffers.normed, &attention.input, &mut buffers.wide)?,
        }
        let Buffers { normed: attended, delta, wide, angles, .. } = buffers;
        for (norm, columns) in attention.head_norms.iter().flatten().chain(&attention.value_norm).zip(&columns) {
            backend.norm_groups(wide, Groups::new(columns.clone(), heads.head_dim), norm)?;
        }
        let rope = (!tower.inv_freq.is_empty()).then_some(Rope { angles: &*angles, style: RopeStyle::Neox });
        let batch = if layer.is_windowed { &patches.windows } else { &patches.whole };
        backend.rope_store(wide, rope, batch, cache, slot)?;
        backend.attention(wide, &attention.scores, batch, cache, slot, attended)?;
        bounds.map_or(Ok(()), |bounds| backend.clamp(attended, columns[0].clone(), bounds[3].input()))?;
        project(backend, attended, &attention.output, delta)?;
        end_sublayer(buffers, bounds.map(|it| &it[3]), layer.attention.output_norm.as_ref())?;

        buffers.add_and_norm(backend, layer.mlp.norm.as_ref())?;
        let (up, down) = (&layer.mlp.body.up, &layer.mlp.body.down);
        match clipping {
            Some(clipping) => buffers.clipped_gating(backend, clipping, up, tower.activation, *width)?,
            None => project_and_activate(backend, &buffers.normed, up, tower.activation, &mut buffers.wide)?,
        }
        project(backend, &buffers.wide, down, &mut buffers.delta)?;
        end_sublayer(buffers, bounds.map(|it| &it[6]), layer.mlp.output_norm.as_ref())
    }
}

impl<B: Backend> Buffers<B> {
    /// Adds a pending `delta` to the residual stream, and puts the stream's norm in `normed`.
    pub(super) fn add_and_norm(&mut self, backend: &B, norm: Option<&Norm<B::Vector>>) -> Result<()> {
        let Self { hidden, pending, normed, delta, .. } = self;
        backend.add_norm(hidden, take(pending).then_some(delta), norm, Residual::Sum, normed)
    }
}

/// Where the queries, the keys and the values are in the fused projection.
fn qkv_columns(Heads { num_heads, num_kv_heads, head_dim, .. }: Heads) -> [Range<usize>; 3] {
    let (queries, keys) = (num_heads * head_dim, num_kv_heads * head_dim);
    [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys]
}
