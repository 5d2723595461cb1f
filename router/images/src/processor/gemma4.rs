//! Gemma 4 keeps an image's aspect ratio, and scales it up or down to fill a budget of tokens.

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;

use super::rules::{ImageTokens, Processor, Rules, Tiling};
use super::settings::Settings;
use crate::pixels::Size;

struct Gemma4 {
    /// The side of the square of pixels that is pooled into one token.
    cell: usize,
    most_tokens: usize,
    start: String,
    end: String,
}

pub(super) fn read(settings: &Settings) -> Result<Processor, LoadError> {
    settings.require("do_resize", true)?;
    let patch = settings.shared_count("patch_size", 16, "vision_config.patch_size")?;
    let rules = Gemma4 {
        cell: patch * settings.shared_count("pooling_kernel_size", 3, "vision_config.pooling_kernel_size")?,
        most_tokens: settings.count("max_soft_tokens", 280)?,
        start: settings.token("boi_token", "<|image>"),
        end: settings.token("eoi_token", "<image|>"),
    };
    let tokens = ImageTokens::of_rows(settings.token("image_token", "<|image|>"));
    let (filter, normalization) = (settings.filter(FilterType::CatmullRom)?, settings.normalization(None)?);
    Ok(Processor { tokens, normalization, rules: Box::new(rules), filter })
}

impl Rules for Gemma4 {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling {
        let Self { cell, most_tokens, ref start, ref end } = *self;
        let scale = (most_tokens as f64 * (cell * cell) as f64 / image.pixels() as f64).sqrt();
        let cells = |side: usize| (scale * side as f64 / cell as f64) as usize;
        let grid = image.as_landscape(|Size { width, height }| match cells(height) {
            0 => Size::new((width / height).min(most_tokens), 1),
            rows => Size::new(cells(width), rows),
        });
        let text = format!("{start}{}{end}", row_token.repeat(grid.pixels()));
        Tiling::whole(image, Size::new(grid.width * cell, grid.height * cell), grid.pixels(), text)
    }

    fn most_pixels(&self) -> usize {
        self.most_tokens * self.cell.pow(2)
    }
}
