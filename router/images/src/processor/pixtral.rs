//! Mistral 3 has Pixtral's processor, which only shrinks an image, and ends each of its lines with a token.

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;

use super::rules::{ImageTokens, Processor, Rules, Tiling};
use super::settings::{CLIP, Settings};
use crate::pixels::Size;

struct Pixtral {
    /// The side of the square of pixels that is merged into one token.
    cell: usize,
    largest: Size,
    line_end: String,
    end: String,
}

pub(super) fn read(settings: &Settings) -> Result<Processor, LoadError> {
    settings.require("do_resize", true)?;
    settings.require("do_center_crop", false)?;
    let shared = |name, default, in_config| {
        settings.agree(name, settings.outer_count(name, default)?, settings.of_model(in_config))
    };
    let side = |name| settings.count("size.longest_edge", settings.count(name, 1024)?);
    let rules = Pixtral {
        cell: shared("patch_size", 16, "vision_config.patch_size")?
            * shared("spatial_merge_size", 1, "spatial_merge_size")?,
        largest: Size::new(side("size.width")?, side("size.height")?),
        line_end: settings.outer_token("image_break_token", "[IMG_BREAK]"),
        end: settings.outer_token("image_end_token", "[IMG_END]"),
    };
    let tokens = ImageTokens::of_rows(settings.outer_token("image_token", "[IMG]"));
    let (filter, normalization) = (settings.filter(FilterType::CatmullRom)?, settings.normalization(Some(CLIP))?);
    Ok(Processor { tokens, normalization, rules: Box::new(rules), filter })
}

impl Rules for Pixtral {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling {
        let Self { cell, largest, ref line_end, ref end } = *self;
        let excess = (image.width as f64 / largest.width as f64).max(image.height as f64 / largest.height as f64);
        // A sliver keeps one line, where transformers would fail.
        let cells = |side: usize| ((side as f64 / excess.max(1.0)) as usize).div_ceil(cell).max(1);
        let (columns, lines) = (cells(image.width), cells(image.height));
        let text = vec![row_token.repeat(columns); lines].join(line_end) + end;
        Tiling::whole(image, Size::new(columns * cell, lines * cell), columns * lines, text)
    }

    fn most_pixels(&self) -> usize {
        self.largest.width.next_multiple_of(self.cell) * self.largest.height.next_multiple_of(self.cell)
    }
}
