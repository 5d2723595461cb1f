//! The norms and scales of the heads before attention, and the gate after it.

use penstock_kernels::{Activation, Backend, Gate, Groups, Result};
use penstock_model::spec::{self, NormSpan, OutputGate, QueryScale};

use super::{Pass, project};
use crate::forward::buffers::Buffers;
use crate::load::Matrix;

type SelfAttention<B> = spec::SelfAttention<Matrix<B>, <B as Backend>::Vector>;

impl<B: Backend> Pass<'_, B> {
    /// Normalizes and scales the projected heads in `wide`. A scale is the same before RoPE as after it.
    pub(super) fn prepare_heads(&mut self, attention: &SelfAttention<B>) -> Result<()> {
        let heads = attention.heads();
        let (backend, Buffers { wide, delta: squares, .. }) = (self.backend, &mut *self.buffers);
        if let Some(latent) = &attention.latent {
            return backend.norm_groups(wide, Groups::new(0..heads.value_dim, heads.value_dim), &latent.norm);
        }
        let kv_heads = if attention.kv_from.is_none() { heads.num_kv_heads } else { 0 };
        let queries = 0..heads.num_heads * heads.head_dim;
        let keys = queries.end..queries.end + kv_heads * heads.head_dim;
        if let NormSpan::AcrossShards([of_queries, of_keys]) = attention.norm_span {
            backend.sum_squares(wide, &[(queries.clone(), of_queries), (keys.clone(), of_keys)], squares)?;
            backend.all_reduce(squares)?;
        }
        let norms = attention.head_norms.iter().flatten().zip([&queries, &keys]);
        for (index, (norm, columns)) in norms.filter(|(_, columns)| !columns.is_empty()).enumerate() {
            let (size, mean_square) = match attention.norm_span {
                NormSpan::Head => (heads.head_dim, None),
                NormSpan::Projection => (columns.len(), None),
                NormSpan::AcrossShards(_) => (columns.len(), Some((&*squares, index))),
            };
            backend.norm_groups(wide, Groups { columns: columns.clone(), size, mean_square }, norm)?;
        }
        if let Some(norm) = &attention.value_norm {
            backend.norm_groups(
                wide,
                Groups::new(keys.end..keys.end + kv_heads * heads.value_dim, heads.value_dim),
                norm,
            )?;
        }
        attention.query_scale.map_or(Ok(()), |scale| self.scale_queries(scale, queries.end))
    }

    fn scale_queries(&mut self, scale: QueryScale, span: usize) -> Result<()> {
        let Buffers { wide, delta: scales, values, .. } = &mut *self.buffers;
        values.clear();
        values.extend(self.rows.positions.iter().map(|&position| scale.at(position)));
        self.backend.write(values, 1, scales)?;
        self.backend.gate(wide, Gate { by: scales, columns: 0..1, span, activation: Activation::Identity })
    }

    /// Gates `attended`. The gate's projection overwrites the queries, which attention is done with.
    pub(super) fn gate_output(&mut self, attention: &SelfAttention<B>) -> Result<()> {
        let heads = attention.heads();
        let Some(OutputGate { ref linear, activation, by_head }) = attention.gate else { return Ok(()) };
        let Buffers { normed, wide, attended, .. } = &mut *self.buffers;
        project(self.backend, normed, linear, wide)?;
        let span = if by_head { heads.value_dim } else { 1 };
        let columns = 0..heads.num_heads * heads.value_dim / span;
        self.backend.gate(attended, Gate { by: wide, columns, span, activation })
    }
}
