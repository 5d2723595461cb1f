//! The start of a pass: the embeddings of tokens and positions, and the RoPE angles.

use penstock_kernels::{Activation, Backend, Epilogue, Input, Residual, Result};
use penstock_model::spec::LayerLayout;

use super::Pass;
use crate::forward::buffers::Buffers;

impl<B: Backend> Pass<'_, B> {
    pub(super) fn embed(&mut self) -> Result<()> {
        let (backend, embedding, rows) = (self.backend, &self.stack.embedding, self.rows);
        let Buffers { hidden, normed, delta, tokens: kept, images, .. } = &mut *self.buffers;
        // No shard holds the last id, so the table gives it zeros.
        let unheld = Input::Token(u32::MAX);
        kept.clear();
        if let Some((token, row)) = &embedding.replaced {
            kept.extend(rows.tokens.iter().map(|&it| if it == Input::Token(*token) { unheld } else { it }));
            backend.embed_tokens(row, &rows.tokens, *token..token.saturating_add(1), 1.0, delta)?;
            self.pending = true;
        } else if let Some(images) = images.as_ref().filter(|images| !images.runs.is_empty()) {
            kept.extend(&rows.tokens);
            images.runs.iter().for_each(|run| kept[run.rows.clone()].fill(unheld));
        }
        // The output of a stem is in `delta` already.
        self.pending |= embedding.stem.is_some();
        let tokens = if kept.is_empty() { &rows.tokens } else { &*kept };
        let looked_up = if embedding.projections.is_some() { &mut *normed } else { &mut *hidden };
        backend.embed_tokens(&embedding.tokens, tokens, embedding.held.clone(), embedding.scale, looked_up)?;
        backend.all_reduce(looked_up)?;
        if let Some([inward, _]) = &embedding.projections {
            backend.matmul(normed, inward, Epilogue { bias: None, activation: Activation::Identity }, hidden)?;
        }
        self.add_image_rows(0, None)?;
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
        self.write_angles()
    }

    /// Takes the stack's output in `normed` back to the width of the embeddings.
    pub(super) fn project_out(&mut self) -> Result<()> {
        let Some([_, outward]) = &self.stack.embedding.projections else { return Ok(()) };
        let Buffers { normed, delta, .. } = &mut *self.buffers;
        self.backend.matmul(normed, outward, Epilogue { bias: None, activation: Activation::Identity }, delta)?;
        self.backend.add_norm(delta, None, None, Residual::Sum, normed)
    }

    pub(super) fn write_angles(&mut self) -> Result<()> {
        let (backend, rows, Buffers { angles, values, images, .. }) = (self.backend, self.rows, &mut *self.buffers);
        for (rotary, buffer) in self.stack.rotaries.iter().zip(angles) {
            values.clear();
            for (&position, &length) in rows.positions.iter().zip(&rows.lengths) {
                rotary.append_angles(position, length, values);
            }
            images.iter().for_each(|images| images.turn_by_offsets(rotary, rows, values));
            backend.write_cos_sin(values, rotary.inv_freq.len(), rotary.attention_factor, buffer)?;
        }
        Ok(())
    }
}
