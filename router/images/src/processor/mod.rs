//! Each family's rules for resizing and tiling, and for the text that stands for an image, as transformers has them.

mod gemma3;
mod gemma4;
mod idefics3;
mod pixtral;
mod qwen;
mod rules;
mod settings;

use penstock_protocol::LoadError;
use serde_json::{Map, Value};

pub use self::rules::{ImageTokens, Processor};
pub use self::settings::SavedProcessor;
use self::settings::Settings;

type Read = fn(&Settings) -> Result<Processor, LoadError>;

/// The reader of each family's processor, by the `model_type` of its models.
const FAMILIES: &[(&[&str], Read)] = &[
    (&["gemma3"], gemma3::read),
    (&["gemma4"], gemma4::read),
    (&["idefics3", "smolvlm"], idefics3::read),
    (&["mistral3"], pixtral::read),
    (&["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], qwen::read),
];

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
}
