//! Gemma 3 squeezes an image into one square. With pan and scan, crops along its longer side follow.

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;

use super::rules::{ImageTokens, Processor, Rules, Tiling};
use super::settings::{HALVES, Settings};
use crate::layout::Tile;
use crate::pixels::{Crop, Size};

struct Gemma3 {
    size: Size,
    tile_rows: usize,
    pan_and_scan: Option<PanAndScan>,
    start: String,
    end: String,
}

struct PanAndScan {
    least_side: usize,
    most_crops: usize,
    least_ratio: f64,
}

pub(super) fn read(settings: &Settings) -> Result<Processor, LoadError> {
    settings.require("do_resize", true)?;
    let side = |name| settings.shared_count(name, 224, "vision_config.image_size");
    let pan_and_scan = PanAndScan {
        least_side: settings.callers_count("pan_and_scan_min_crop_size", 256)?,
        most_crops: settings.callers_count("pan_and_scan_max_num_crops", 4)?,
        least_ratio: settings.callers_number("pan_and_scan_min_ratio_to_activate", 1.2)?,
    };
    let tile_rows = settings.outer_count("image_seq_length", 256)?;
    let rules = Gemma3 {
        size: Size::new(side("size.width")?, side("size.height")?),
        tile_rows: settings.agree("image_seq_length", tile_rows, settings.of_model("mm_tokens_per_image"))?,
        pan_and_scan: settings.callers_flag("do_pan_and_scan")?.then_some(pan_and_scan),
        start: settings.token("boi_token", "<start_of_image>"),
        end: settings.token("eoi_token", "<end_of_image>"),
    };
    let row = settings.token("image_token", "<image_soft_token>");
    let tokens = ImageTokens { placeholder: rules.start.clone(), ..ImageTokens::of_rows(row) };
    let (filter, normalization) = (settings.filter(FilterType::Bilinear)?, settings.normalization(Some(HALVES))?);
    Ok(Processor { tokens, normalization, rules: Box::new(rules), filter })
}

impl PanAndScan {
    fn crops(&self, image: Size) -> Vec<Crop> {
        let (long, short) = (image.width.max(image.height), image.width.min(image.height));
        let ratio = long as f64 / short as f64;
        let count = ((ratio + 0.5) as usize).min(long / self.least_side).max(2).min(self.most_crops);
        let length = long.div_ceil(count);
        if ratio < self.least_ratio || length.min(short) < self.least_side {
            return Vec::new();
        }
        let crop = |start: usize| {
            let (left, top) = if image.width >= image.height { (start, 0) } else { (0, start) };
            Crop { left, top, size: image.as_landscape(|_| Size::new(length.min(long - start), short)) }
        };
        (0..long).step_by(length).map(crop).collect()
    }
}

impl Rules for Gemma3 {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling {
        let Self { size, tile_rows: rows, ref start, ref end, .. } = *self;
        let one = format!("\n\n{start}{}{end}\n\n", row_token.repeat(rows));
        let crops = self.pan_and_scan.as_ref().map_or_else(Vec::new, |it| it.crops(image));
        let mut tiling = Tiling::whole(image, size, rows, one.clone());
        if !crops.is_empty() {
            let more = vec![one.as_str(); crops.len()].join(" ");
            tiling.text =
                format!("Here is the original image {one} and here are some crops to help you see better {more}");
            tiling.tiles.extend(crops.into_iter().map(|crop| Tile { crop, size, rows }));
        }
        tiling
    }

    fn most_pixels(&self) -> usize {
        self.size.pixels()
    }
}
