//! A processor, and what each family supplies of it.

use fast_image_resize::FilterType;
use penstock_protocol::Normalization;

use crate::layout::{Layout, Tile};
use crate::pixels::Size;

/// The texts of the special tokens that an image is written with.
pub struct ImageTokens {
    /// What a chat template writes for an image. A layout's text takes its place.
    pub placeholder: String,
    /// The token at each position that takes a row of the vision tower's output.
    pub row: String,
    /// What a chat template writes before and after the placeholder. Most write nothing.
    pub around: [String; 2],
}

impl ImageTokens {
    pub(super) fn of_rows(row: String) -> Self {
        Self { placeholder: row.clone(), row, around: Default::default() }
    }
}

/// What a family's rules decide of a [`Layout`].
pub(super) struct Tiling {
    pub(super) steps: Vec<Size>,
    pub(super) tiles: Vec<Tile>,
    pub(super) text: String,
}

impl Tiling {
    /// One tile, of the whole `image` at this `size`.
    pub(super) fn whole(image: Size, size: Size, rows: usize, text: String) -> Self {
        Self { steps: Vec::new(), tiles: vec![Tile::whole(image, size, rows)], text }
    }
}

pub(super) trait Rules: Send + Sync {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling;

    /// No tile of any image has more pixels.
    fn most_pixels(&self) -> usize;

    /// As [`Processor::keep_to`].
    fn keep_to(&mut self, _rows: usize) {}
}

pub struct Processor {
    pub tokens: ImageTokens,
    /// The shards apply it, so that a tile stays in bytes until then.
    pub normalization: Normalization,
    pub(super) rules: Box<dyn Rules>,
    pub(super) filter: FilterType,
}

impl Processor {
    /// No tile of any image has more pixels.
    pub fn most_pixels(&self) -> usize {
        self.rules.most_pixels()
    }

    /// Shrinks every tile to at most so many `rows`, if the family bounds its tiles by their area.
    pub fn keep_to(&mut self, rows: usize) {
        self.rules.keep_to(rows);
    }

    pub fn layout(&self, image: Size) -> Layout {
        let Tiling { steps, tiles, text } = self.rules.tiling(image, &self.tokens.row);
        Layout { text, steps, tiles, filter: self.filter }
    }
}
