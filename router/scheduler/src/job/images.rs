//! A job's images. Those that a chunk of its prompt reaches are encoded before that chunk is computed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use penstock_protocol::{PlacedImage, Step};

use crate::PromptImage;
use crate::block_pool::BlockHash;
use crate::encoder_cache::{EncoderCache, Pin};
use crate::sequence::Sequence;

#[derive(Clone)]
pub(super) struct JobImages {
    pub(super) placed: Arc<[PlacedImage]>,
    /// By their indices, the images that have had their turn at the tower and have rows left to compute.
    pins: BTreeMap<usize, Pin>,
}

impl JobImages {
    /// Only jobs with the same `seed` share an image's rows, as they do blocks of the prefix cache.
    pub(super) fn new(images: &[PromptImage], seed: BlockHash) -> Self {
        let place = |PromptImage { image, rows }: &PromptImage| PlacedImage {
            key: seed.image_key(image),
            width: image.width,
            height: image.height,
            rows: rows.clone(),
        };
        Self { placed: images.iter().map(place).collect(), pins: BTreeMap::new() }
    }

    pub(super) fn unpin(&mut self) {
        self.pins.clear();
    }

    /// Whether all that `sequence` has left to compute is one token, and not a row of an image.
    pub(super) fn only_decodes(&self, sequence: &Sequence) -> bool {
        let next = sequence.computed..sequence.computed + 1;
        sequence.uncomputed() == 1 && PlacedImage::within(&self.placed, next).is_empty()
    }

    /// Spends the `budget` on encoding the `images` that the `chunk` reaches. Returns how many of its tokens `step` can
    /// then compute, which the budget is not yet charged for.
    pub(super) fn prepare(
        &mut self,
        images: &[PromptImage],
        chunk: Range<usize>,
        cache: &mut EncoderCache,
        budget: &mut usize,
        step: &mut Step,
    ) -> usize {
        for index in PlacedImage::within(&self.placed, chunk.clone()) {
            let (key, PromptImage { image, rows }) = (self.placed[index].key, &images[index]);
            self.pins.extend(
                cache.encode(key, image, rows.iter().map(Range::len).sum(), budget, step).map(|pin| (index, pin)),
            );
            if !cache.has(key) {
                return 0;
            }
        }
        let mut end = chunk.end.min(chunk.start + *budget);
        let cut = self.placed[PlacedImage::within(&self.placed, end..end)].first();
        if let Some(image) = cut.filter(|_| cache.limits.is_bidirectional) {
            end = image.span().start.max(chunk.start);
        }
        // Nothing is evicted while a step is planned, so this one still finds the images that it finishes.
        self.pins.retain(|&index, _| self.placed[index].span().end > end);
        end - chunk.start
    }
}
