//! What a processor makes of an image of one size: its tiles, and the text that stands for them in a prompt.

use std::borrow::Cow;

use fast_image_resize::FilterType;
use penstock_protocol::Image;

use crate::file::{ImageError, ImageFile};
use crate::pixels::{Crop, Pixels, Size};

pub struct Layout {
    /// It has the processor's row token once for each row of each tile, in order.
    pub text: String,
    /// The sizes that the whole image is resized to, one after another, before it is cut.
    pub(crate) steps: Vec<Size>,
    pub(crate) tiles: Vec<Tile>,
    pub(crate) filter: FilterType,
}

#[derive(Clone, Copy)]
pub(crate) struct Tile {
    pub(crate) crop: Crop,
    /// What the crop is resized to.
    pub(crate) size: Size,
    pub(crate) rows: usize,
}

impl Tile {
    pub(crate) fn whole(image: Size, size: Size, rows: usize) -> Self {
        Self { crop: Crop { left: 0, top: 0, size: image }, size, rows }
    }
}

impl Layout {
    /// How many rows of the vision tower's output each tile has.
    pub fn tile_rows(&self) -> impl Iterator<Item = usize> {
        self.tiles.iter().map(|tile| tile.rows)
    }

    /// Each tile's size, with its rows.
    pub fn tile_sizes(&self) -> impl Iterator<Item = (Size, usize)> {
        self.tiles.iter().map(|tile| (tile.size, tile.rows))
    }

    /// The memory that the tiles take.
    pub fn tile_bytes(&self) -> usize {
        self.tiles.iter().map(|tile| tile.size.rgb_bytes()).sum()
    }

    /// About the most memory that [`Layout::cut`] takes meanwhile, beside the tiles.
    pub fn working_bytes(&self, file: &ImageFile) -> usize {
        let (mut image, mut most) = (file.size(), file.decoding_bytes);
        for &to in &self.steps {
            most = most.max(image.rgb_bytes() + image.resizing_bytes(to) + to.rgb_bytes());
            image = to;
        }
        let for_tile = |&Tile { crop: Crop { size: crop, .. }, size, .. }| {
            image.rgb_bytes() + if crop == image { 0 } else { crop.rgb_bytes() } + crop.resizing_bytes(size)
        };
        self.tiles.iter().map(for_tile).fold(most, usize::max)
    }

    /// Decodes the file that it was laid out for, and cuts it into its tiles.
    pub fn cut(&self, file: &ImageFile) -> Result<Vec<Image>, ImageError> {
        let step = |image, &size| Pixels::resized(Cow::Owned(image), size, self.filter);
        let image = self.steps.iter().fold(file.decode()?, step);
        let tile = |tile: &Tile| Pixels::resized(image.cropped(tile.crop), tile.size, self.filter).into_image();
        Ok(self.tiles.iter().map(tile).collect())
    }
}
