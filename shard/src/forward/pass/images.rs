//! The rows of images in a decoder's pass: their embeddings, DeepStack and bidirectional attention.

use penstock_kernels::{Activation, Attention, Backend, CacheSlot, Gate, Mask, Residual, Result};
use penstock_model::spec::ImageAttention;

use super::Pass;
use crate::forward::buffers::Buffers;
use crate::forward::images::Bidirectional;

impl<B: Backend> Pass<'_, B> {
    /// Adds the images' rows of one `level` to the residual stream: zero for their embeddings, and otherwise what
    /// follows so many layers. With `only`, the stream has gone on with those rows alone.
    pub(super) fn add_image_rows(&mut self, level: usize, only: Option<&[u32]>) -> Result<()> {
        if self.buffers.images.as_ref().is_none_or(|images| images.runs.is_empty() || level > images.levels) {
            return Ok(());
        }
        if self.pending {
            self.add_and_norm(None, Residual::Sum)?;
        }
        let Buffers { images: Some(images), attended: gathered, delta, values, .. } = &mut *self.buffers else {
            return Ok(());
        };
        values.clear();
        images.gather(level, values);
        self.backend.write(values, images.width, gathered)?;
        let places = match only {
            Some(rows) => images.places(rows.iter().map(|&row| row as usize)),
            None => images.places(0..self.rows.tokens.len()),
        };
        self.backend.sum_rows(gathered, &places, delta)?;
        self.pending = true;
        self.add_and_norm(None, Residual::Sum)
    }

    /// Replaces the images' rows in `attended` by those of an attention that also sees the rest of each image.
    pub(super) fn attend_within_images(&mut self, causal: &Attention<B::Vector>, slot: CacheSlot) -> Result<()> {
        let (backend, Buffers { images, wide, attended, values, ids, .. }) = (self.backend, &mut *self.buffers);
        let Some(images) = images.as_mut().filter(|images| !images.runs.is_empty()) else { return Ok(()) };
        let (rows, heads) = (self.rows.tokens.len(), causal.heads);
        let mask = match (images.tokens.attention, causal.mask) {
            (ImageAttention::Causal, _) => return Ok(()),
            (_, Mask::Window(size)) => Mask::Band { before: size - 1, after: rows },
            (ImageAttention::Bidirectional, _) => Mask::Full,
            (ImageAttention::BidirectionalInWindows, _) => return Ok(()),
        };
        let scores = Attention { scale: causal.scale, soft_cap: causal.soft_cap, ..Attention::new(heads, mask) };
        let places = images.places(0..rows);
        ids.clear();
        ids.extend(images.runs.iter().flat_map(|run| run.rows.start as u32..run.rows.end as u32));
        let Bidirectional { batches, buffers: [first, second] } =
            images.bidirectional.as_mut().expect("a model with bidirectional images has their buffers");
        backend.select_rows(wide, ids, first)?;
        backend.attention(first, &scores, &batches[slot.group], &self.cache.data, slot, second)?;
        backend.sum_rows(second, &places, first)?;

        values.clear();
        values.extend(places.iter().map(|place| f32::from(place.is_empty())));
        backend.write(values, 1, second)?;
        let span = heads.num_heads * heads.value_dim;
        backend.gate(attended, Gate { by: second, columns: 0..1, span, activation: Activation::Identity })?;
        backend.add_norm(attended, Some(first), None, Residual::Sum, second)
    }
}
