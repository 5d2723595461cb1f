//! Each family's rules for resizing and tiling, and for the text that stands for an image, as transformers has them.

mod gemma3;
mod gemma4;
mod idefics3;
mod pixtral;
mod qwen;
mod settings;

use fast_image_resize::FilterType;
use penstock_protocol::LoadError;
use serde_json::{Map, Value};

use self::settings::Settings;
pub use self::settings::{Normalization, SavedProcessor};
use crate::layout::{Layout, Tile};
use crate::pixels::Size;

type Read = fn(&Settings) -> Result<Processor, LoadError>;

/// The reader of each family's processor, by the `model_type` of its models.
const FAMILIES: &[(&[&str], Read)] = &[
    (&["gemma3"], gemma3::read),
    (&["gemma4", "gemma4_unified"], gemma4::read),
    (&["idefics3", "smolvlm"], idefics3::read),
    (&["mistral3"], pixtral::read),
    (&["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], qwen::read),
];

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
    fn of_rows(row: String) -> Self {
        Self { placeholder: row.clone(), row, around: Default::default() }
    }
}

/// What a family's rules decide of a [`Layout`].
struct Tiling {
    steps: Vec<Size>,
    tiles: Vec<Tile>,
    text: String,
}

impl Tiling {
    /// One tile, of the whole `image` at this `size`.
    fn whole(image: Size, size: Size, rows: usize, text: String) -> Self {
        Self { steps: Vec::new(), tiles: vec![Tile::whole(image, size, rows)], text }
    }
}

trait Rules: Send + Sync {
    fn tiling(&self, image: Size, row_token: &str) -> Tiling;

    /// No tile of any image has more pixels.
    fn most_pixels(&self) -> usize;
}

pub struct Processor {
    pub tokens: ImageTokens,
    /// The shards apply it, so that a tile stays in bytes until then.
    pub normalization: Normalization,
    rules: Box<dyn Rules>,
    filter: FilterType,
}

impl Processor {
    /// `config` has the fields of `config.json`, and `named_token` gives the text of a token that the tokenizer names,
    /// such as `image_token`. It also returns warnings of the settings that change nothing.
    pub fn new(
        config: &Map<String, Value>,
        saved: &SavedProcessor,
        overrides: &Map<String, Value>,
        named_token: &dyn Fn(&str) -> Option<String>,
    ) -> Result<(Self, Vec<String>), LoadError> {
        let model_type = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        let (_, read) = FAMILIES.iter().find(|(types, _)| types.contains(&model_type)).ok_or_else(|| {
            let cause = format!("no image processor is known for `model_type` {model_type:.80}");
            LoadError::new(cause, "Send only text.")
        })?;
        let settings = Settings::new(config, saved, overrides, named_token);
        Ok((read(&settings)?, settings.into_warnings()))
    }

    /// No tile of any image has more pixels.
    pub fn most_pixels(&self) -> usize {
        self.rules.most_pixels()
    }

    pub fn layout(&self, image: Size) -> Layout {
        let Tiling { steps, tiles, text } = self.rules.tiling(image, &self.tokens.row);
        Layout { text, steps, tiles, filter: self.filter }
    }
}
