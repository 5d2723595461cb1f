//! The files beside the weights that say how a model reads and writes: its tokenizer's settings, its chat template and
//! its generation config.

use std::path::Path;

use penstock_protocol::LoadError;
use penstock_router::{ChatTemplate, Defaults};
use penstock_shard::read_json;
use serde_json::{Map, Value};

type Object = Map<String, Value>;

const SPECIAL_TOKENS: &[&str] =
    &["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct TokenizerConfig {
    fields: Object,
    /// Whether `--tokenizer-config-path` gave it. Its template then wins over the model's.
    substituted: bool,
}

impl TokenizerConfig {
    pub fn read(folder: &Path, substitute: Option<&Path>) -> Result<Self, LoadError> {
        let mut fields = optional(&folder.join("special_tokens_map.json"))?.unwrap_or_default();
        let own = match substitute {
            Some(path) => read_json(path)?,
            None => optional(&folder.join("tokenizer_config.json"))?.unwrap_or_default(),
        };
        fields.extend(own.into_iter().filter(|(_, value)| !value.is_null()));
        Ok(Self { fields, substituted: substitute.is_some() })
    }

    /// Transformers writes a huge number for a tokenizer that has no limit.
    pub fn max_length(&self) -> Option<usize> {
        let length = self.fields.get("model_max_length")?.as_f64()?;
        (2.0..1e9).contains(&length).then_some(length as usize)
    }

    /// A token is saved as its text, or as an object that has it.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.fields.get(name).and_then(|token| token.as_str().or(token["content"].as_str()))
    }

    pub fn chat_template(&self, folder: &Path) -> Result<ChatTemplate, LoadError> {
        let inline = match self.fields.get("chat_template") {
            Some(Value::Array(named)) => named.iter().find(|it| it["name"] == "default").map(|it| &it["template"]),
            other => other,
        };
        let mut source = inline.and_then(Value::as_str).map(str::to_owned);
        let file = folder.join("chat_template.jinja");
        if file.exists() && !(self.substituted && source.is_some()) {
            let text = std::fs::read_to_string(&file).map_err(|error| {
                LoadError::new(format!("cannot read {}: {error}", file.display()), "Save it as UTF-8 text.")
            })?;
            source = Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
        }
        let tokens =
            SPECIAL_TOKENS.iter().filter_map(|&name| Some((name.to_owned(), self.special_token(name)?.into())));
        Ok(ChatTemplate::new(source, tokens.collect()))
    }
}

/// The model's generation defaults, and the file that they are from.
pub fn generation_defaults(folder: &Path, has_encoder: bool) -> Result<(Defaults, &'static str), LoadError> {
    let config: Object = read_json(&folder.join("config.json"))?;
    let (file, fields) = match optional(&folder.join("generation_config.json"))? {
        None => ("config.json", config),
        Some(mut fields) => {
            // A generation config made by hand often lacks it, and no decoder can start without it.
            const START: &str = "decoder_start_token_id";
            if let (None | Some(Value::Null), Some(start)) = (fields.get(START), config.get(START)) {
                fields.insert(START.into(), start.clone());
            }
            ("generation_config.json", fields)
        }
    };
    Ok((Defaults::read(file, fields, has_encoder)?, file))
}

fn optional(path: &Path) -> Result<Option<Object>, LoadError> {
    path.exists().then(|| read_json(path)).transpose()
}
