//! Idefics3 and SmolVLM stretch an image to a grid of square tiles, and add the whole image as one more.

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;

use super::rules::{ImageTokens, Processor, Rules, Tiling};
use super::settings::{HALVES, Settings};
use crate::layout::Tile;
use crate::pixels::{Crop, Size};

/// Transformers keeps a side within this, whatever `size` says.
const LONGEST_SIDE: usize = 4096;

struct Idefics3 {
    /// What the longer side is resized to first.
    longest_edge: Option<usize>,
    splits: bool,
    tile_side: usize,
    tile_rows: usize,
    separator: String,
    whole_tag: String,
}

pub(super) fn read(settings: &Settings) -> Result<Processor, LoadError> {
    let (tile_side, longest_edge) =
        (settings.count("max_image_size.longest_edge", 364)?, settings.count("size.longest_edge", 4 * 364)?);
    let cell = settings.of_model("vision_config.patch_size").zip(settings.of_model("scale_factor"));
    let tower_rows = cell.map(|(patch, scale)| (tile_side / patch / scale).pow(2));
    let rules = Idefics3 {
        longest_edge: settings.flag("do_resize", true)?.then_some(longest_edge),
        splits: settings.flag("do_image_splitting", true)?,
        tile_side,
        tile_rows: settings.agree("image_seq_len", settings.outer_count("image_seq_len", 169)?, tower_rows)?,
        separator: settings.token("fake_image_token", "<fake_token_around_image>"),
        whole_tag: settings.token("global_image_token", "<global-img>"),
    };
    let tokens = ImageTokens::of_rows(settings.token("image_token", "<image>"));
    let (filter, normalization) = (settings.filter(FilterType::Lanczos3)?, settings.normalization(Some(HALVES))?);
    Ok(Processor { tokens, normalization, rules: Box::new(rules), filter })
}

/// The shorter side of `image` once its longer one is `length`. The floats round as in transformers, which divides by
/// the aspect ratio of a wide image and multiplies by that of a tall one.
fn shorter_side(image: Size, length: usize) -> usize {
    let aspect = image.width as f64 / image.height as f64;
    (if image.width >= image.height { length as f64 / aspect } else { length as f64 * aspect }) as usize
}

/// Resizes the longer side to `length`, and the shorter one in proportion and then by `round`.
fn scaled(image: Size, length: usize, round: impl Fn(usize) -> usize) -> Size {
    image.as_landscape(|_| Size::new(length, round(shorter_side(image, length)).max(1)))
}

impl Idefics3 {
    fn steps(&self, image: Size) -> Vec<Size> {
        let longer = |size: Size| size.width.max(size.height);
        let first = self.longest_edge.map_or(image, |length| {
            let even = scaled(image, length, |side| side.next_multiple_of(2));
            if longer(even) > LONGEST_SIDE { scaled(even, LONGEST_SIDE, |side| side) } else { even }
        });
        let to_grid = |side: usize| side.max(1).next_multiple_of(self.tile_side);
        let grid = self.splits.then(|| scaled(first, to_grid(longer(first)), to_grid));
        [first].into_iter().chain(grid).collect()
    }
}

impl Rules for Idefics3 {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling {
        let Self { tile_side: side, tile_rows: rows, ref separator, ref whole_tag, .. } = *self;
        let (steps, size, slots) = (self.steps(image), Size::square(side), row_token.repeat(rows));
        let (grid, mut tiles, mut text) = (steps[steps.len() - 1], Vec::new(), String::new());
        if self.splits && grid != size {
            for row in 0..grid.height / side {
                for column in 0..grid.width / side {
                    tiles.push(Tile { crop: Crop { left: column * side, top: row * side, size }, size, rows });
                    text += &format!("{separator}<row_{}_col_{}>{slots}", row + 1, column + 1);
                }
                text += "\n";
            }
            text += "\n";
        }
        tiles.push(Tile::whole(grid, size, rows));
        text += &format!("{separator}{whole_tag}{slots}{separator}");
        Tiling { steps, tiles, text }
    }

    fn most_pixels(&self) -> usize {
        self.tile_side.pow(2)
    }
}
