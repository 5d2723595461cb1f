//! Qwen-VL and Qwen3.5 keep an image's own resolution, between a least and a most number of pixels ("smart resize").

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;

use super::rules::{ImageTokens, Processor, Rules, Tiling};
use super::settings::{CLIP, Settings};
use crate::pixels::Size;

/// Transformers refuses a thinner image. Here its shorter side is stretched to this ratio.
const WIDEST_RATIO: usize = 200;

struct Qwen {
    /// The side of the square of pixels that is merged into one token.
    cell: usize,
    least_pixels: usize,
    most_pixels: usize,
}

pub(super) fn read(settings: &Settings) -> Result<Processor, LoadError> {
    settings.require("do_resize", true)?;
    let rules = Qwen {
        cell: settings.shared_count("patch_size", 14, "vision_config.patch_size")?
            * settings.shared_count("merge_size", 2, "vision_config.spatial_merge_size")?,
        least_pixels: settings.area(&["min_pixels", "size.shortest_edge", "size.min_pixels"], 56 * 56)?,
        most_pixels: settings.area(&["max_pixels", "size.longest_edge", "size.max_pixels"], 28 * 28 * 1280)?,
    };
    let around = [
        settings.token("vision_start_token", "<|vision_start|>"),
        settings.token("vision_end_token", "<|vision_end|>"),
    ];
    let tokens = ImageTokens { around, ..ImageTokens::of_rows(settings.token("image_token", "<|image_pad|>")) };
    let (filter, normalization) = (settings.filter(FilterType::CatmullRom)?, settings.normalization(Some(CLIP))?);
    Ok(Processor { tokens, normalization, rules: Box::new(rules), filter })
}

impl Rules for Qwen {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling {
        let Self { cell, least_pixels, most_pixels } = *self;
        let shape = image.as_landscape(|it| Size::new(it.width, it.height.max(it.width.div_ceil(WIDEST_RATIO))));
        let grid_by = |cells: &dyn Fn(f64) -> f64| {
            Size::new(cells(shape.width as f64) as usize, cells(shape.height as f64) as usize)
        };
        let (side, area) = (cell as f64, shape.pixels() as f64);
        let nearest = grid_by(&|length| (length / side).round_ties_even());
        let grid = match nearest.pixels() * cell * cell {
            pixels if pixels > most_pixels => {
                grid_by(&|length| (length / (area / most_pixels as f64).sqrt() / side).floor().max(1.0))
            }
            pixels if pixels < least_pixels => {
                grid_by(&|length| (length * (least_pixels as f64 / area).sqrt() / side).ceil())
            }
            _ => nearest,
        };
        let size = Size::new(grid.width * cell, grid.height * cell);
        Tiling::whole(image, size, grid.pixels(), row_token.repeat(grid.pixels()))
    }

    fn keep_to(&mut self, rows: usize) {
        self.most_pixels = self.most_pixels.min(rows * self.cell * self.cell);
    }

    fn most_pixels(&self) -> usize {
        // The shorter side of a thin image is rounded up to a cell, and so are both sides of a small one.
        let longest_side = |pixels: usize| (WIDEST_RATIO * pixels).isqrt() + 1;
        let grown = self.least_pixels + self.cell * (2 * longest_side(self.least_pixels) + self.cell);
        self.most_pixels.max(self.cell * longest_side(self.most_pixels).max(self.cell)).max(grown)
    }
}
