//! What the original's tokenizer_config.json said, as far as the metadata tells.

use std::path::Path;

use penstock_gguf::{Metadata, Strings};
use penstock_protocol::LoadError;
use serde_json::{Map, json};

use super::keys;
use super::splitting::Splitting;
use crate::TokenizerConfig;
use crate::class::Class;

/// Transformers' name of each special token, and GGUF's, of which one is misspelled. Encoders start a text with `bos`.
const NAMES: [(&str, &str); 8] = [
    ("bos", "bos"),
    ("eos", "eos"),
    ("unk", "unknown"),
    ("sep", "seperator"),
    ("pad", "padding"),
    ("mask", "mask"),
    ("cls", "bos"),
    ("cls", "cls"),
];

impl TokenizerConfig {
    /// The fields of a `substitute` file, such as its chat template, replace those of the metadata.
    pub fn from_gguf(metadata: &Metadata, substitute: Option<&Path>) -> Result<Self, LoadError> {
        let (class, tokens) = (keys::class(metadata)?, metadata.require::<&Strings>(keys::TOKENS)?);
        let is_decoder = class.frames_on_request();
        let usual = class.special_tokens().into_iter().filter(|_| !is_decoder);
        let mut fields: Map<_, _> = usual.map(|(name, text)| (format!("{name}_token"), text.into())).collect();
        for (name, key) in NAMES.into_iter().filter(|(name, _)| !is_decoder || *name != "cls") {
            let text = keys::token_id(metadata, key)?.and_then(|id| tokens.get(id as usize));
            fields.extend(text.map(|text| (format!("{name}_token"), String::from_utf8_lossy(text).into())));
        }
        let adds_bos = match (metadata.get("tokenizer.ggml.add_bos_token")?, class) {
            (Some(given), _) => given,
            (None, Class::Gpt2) => Splitting::of(metadata)?.adds_bos,
            (None, _) => class != Class::T5,
        };
        let adds_eos = metadata.get("tokenizer.ggml.add_eos_token")?.unwrap_or(!is_decoder);
        let is_lowercase = match metadata.get("tokenizer.ggml.normalizer.lowercase")? {
            Some(given) => given,
            // Older files do not say, but only a cased vocabulary has capitals.
            None => class == Class::Bert && !keys::has_token(metadata, "▁A")?,
        };
        let tool_use = metadata.get::<&str>("tokenizer.chat_template.tool_use")?;
        let settings = [
            ("add_bos_token", json!(adds_bos)),
            ("add_eos_token", json!(adds_eos)),
            ("add_prefix_space", json!(metadata.get::<bool>(keys::ADD_SPACE_PREFIX)?)),
            ("legacy", json!(keys::prepend_scheme(metadata)? == Some("always"))),
            ("do_lower_case", json!(is_lowercase)),
            ("strip_accents", json!(metadata.get::<bool>("tokenizer.ggml.normalizer.strip_accents")?)),
            ("chat_template", json!({"default": keys::template(metadata)?, "tool_use": tool_use})),
        ];
        fields.extend(settings.map(|(name, value)| (name.to_owned(), value)));
        Self::of(class, fields, Path::new(&metadata.file), substitute)
    }
}
