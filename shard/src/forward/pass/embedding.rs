//! The start of a pass: the embeddings of tokens and positions, and the RoPE angles.

use penstock_kernels::{Backend, Input, Residual, Result};
use penstock_model::spec::LayerLayout;

use super::Pass;
use crate::forward::buffers::Buffers;

impl<B: Backend> Pass<'_, B> {
    pub(super) fn embed(&mut self) -> Result<()> {
        let (backend, embedding, rows) = (self.backend, &self.stack.embedding, self.rows);
        let hidden = &mut self.buffers.hidden;
        backend.embed_tokens(&embedding.tokens, &rows.tokens, embedding.held.clone(), embedding.scale, hidden)?;
        backend.all_reduce(hidden)?;
        if let Some(table) = &embedding.segments {
            backend.embed(table, &rows.segments, 1.0, &mut self.buffers.delta)?;
            self.pending = true;
            self.add_and_norm(None, Residual::Sum)?;
        }
        if let Some(positions) = &embedding.positions {
            let row = |(&token, position)| {
                positions.pad.filter(|&pad| token == Input::Token(pad)).unwrap_or(position + positions.offset)
            };
            let Buffers { ids, delta, .. } = &mut *self.buffers;
            ids.clear();
            ids.extend(rows.tokens.iter().zip(&rows.positions).map(row));
            backend.embed(&positions.table, ids, 1.0, delta)?;
            self.pending = true;
        }
        if embedding.norm.is_some() || self.stack.layout == LayerLayout::PostNorm {
            self.add_and_norm(embedding.norm.as_ref(), Residual::Normed)?;
        }
        let Buffers { angles, values, .. } = &mut *self.buffers;
        for (rotary, buffer) in self.stack.rotaries.iter().zip(angles) {
            values.clear();
            for (&position, &length) in rows.positions.iter().zip(&rows.lengths) {
                rotary.append_angles(position, length, values);
            }
            backend.write(values, rotary.rotary_dim(), buffer)?;
        }
        Ok(())
    }
}
