//! tokenizer_config.json and special_tokens_map.json, merged as transformers merges them.

use std::path::{Path, PathBuf};

use penstock_protocol::LoadError;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::class::Class;
use crate::files::{self, read_json, read_json_or_default};
use crate::sentencepiece::special_pieces;

type Object = Map<String, Value>;

/// The standard special tokens, in the order in which they get ids if the vocabulary lacks them.
const STANDARD_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// The newer and the older name of one list.
const TOKEN_LISTS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];

pub struct TokenizerConfig {
    /// This is `None` for a class, or a model type, that only its tokenizer.json can describe.
    pub(crate) class: Option<Class>,
    pub(crate) rebuilt_as: Option<Class>,
    /// The setting that chose the class, for error messages.
    pub(crate) class_origin: String,
    pub(crate) fields: Object,
    /// The fields that the class has filled in.
    pub(crate) implied: Object,
    path: PathBuf,
    /// Whether another file stands in for the model's own. Its template then wins over the model's.
    pub(crate) substituted: bool,
}

impl TokenizerConfig {
    /// `config` has the fields of the folder's `config.json`, which may name the tokenizer's class.
    pub fn read(folder: &Path, config: &Object, substitute: Option<&Path>) -> Result<Self, LoadError> {
        let path = substitute.map_or_else(|| folder.join(files::SETTINGS), Path::to_owned);
        let mut fields: Object = if substitute.is_some() { read_json(&path)? } else { read_json_or_default(&path)? };
        // Settings that list their added tokens date from after the map was retired.
        if substitute.is_some() || !fields.contains_key("added_tokens_decoder") {
            for (name, token) in read_json_or_default::<Object>(&folder.join(files::SPECIAL_TOKENS))? {
                let settings_win = substitute.is_some() || TOKEN_LISTS.contains(&name.as_str());
                if !settings_win || fields.get(&name).is_none_or(Value::is_null) {
                    fields.insert(name, token);
                }
            }
        }
        if let Some(Value::Object(named)) = fields.get("extra_special_tokens").cloned() {
            fields.extend(named);
        }

        let name = [&fields, config].into_iter().find_map(|it| it.get("tokenizer_class")?.as_str());
        let model_type = config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        let (class, rebuilt_as) = (Class::find(name, model_type), Class::rebuilding(name, model_type));
        let class_origin = match name {
            Some(name) => format!("`tokenizer_class` {name:.80}"),
            None if model_type.is_empty() => "a folder that names no `tokenizer_class`".into(),
            None => format!("`model_type` {model_type:.80}"),
        };
        if name.is_some_and(|name| name.starts_with("DistilBertTokenizer")) {
            fields.entry("model_input_names").or_insert(["input_ids", "attention_mask"].into());
        }
        let usual = class.map(Class::special_tokens).unwrap_or_default().into_iter();
        let usual = usual.map(|(name, text)| (format!("{name}_token"), text.into()));
        let implied: Object = usual.filter(|(name, _)| !fields.contains_key(name)).collect();
        fields.extend(implied.clone());
        let pieces = folder.join(files::LLAMA_PIECES);
        if class == Some(Class::Generic) && pieces.exists() && !folder.join(files::TOKENIZER).exists() {
            for (name, text) in special_pieces(&pieces)? {
                fields.entry(format!("{name}_token")).or_insert(text.into());
            }
        }
        Ok(Self { class, rebuilt_as, class_origin, fields, implied, path, substituted: substitute.is_some() })
    }

    /// The settings that `fields` give a `class`, which are from the file at `path`. A `substitute`'s go over them.
    pub(crate) fn of(
        class: Class,
        mut fields: Object,
        path: &Path,
        substitute: Option<&Path>,
    ) -> Result<Self, LoadError> {
        let others = substitute.map(read_json::<Object>).transpose()?.unwrap_or_default();
        fields.extend(others.into_iter().filter(|(_, value)| !value.is_null()));
        if let Some(Value::Object(named)) = fields.get("extra_special_tokens").cloned() {
            fields.extend(named);
        }
        Ok(Self {
            class: Some(class),
            rebuilt_as: None,
            class_origin: path.display().to_string(),
            fields,
            implied: Object::new(),
            path: substitute.unwrap_or(path).to_owned(),
            substituted: substitute.is_some(),
        })
    }

    /// Transformers writes a huge number for a tokenizer that has no limit.
    pub fn max_length(&self) -> Option<usize> {
        let length = self.fields.get("model_max_length")?.as_f64()?;
        (2.0..1e9).contains(&length).then_some(length as usize)
    }

    pub fn special_token(&self, name: &str) -> Option<&str> {
        token_text(self.fields.get(name)?)
    }

    /// A null field is an absent one.
    pub(crate) fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, LoadError> {
        let value = self.fields.get(name).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|error| self.fault(name, format_args!("is not valid: {error}")))
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool, LoadError> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// Whether the model is given `token_type_ids`.
    pub(crate) fn gives_segments(&self) -> Result<bool, LoadError> {
        Ok(match self.get::<Vec<String>>("model_input_names")? {
            Some(names) => names.iter().any(|name| name == "token_type_ids"),
            None => matches!(self.class, None | Some(Class::Bert)),
        })
    }

    /// A special token that the class cannot do without.
    pub(crate) fn required_token(&self, name: &str) -> Result<&str, LoadError> {
        self.special_token(name).ok_or_else(|| self.fault(name, "must name a token"))
    }

    pub(crate) fn fault(&self, name: &str, reason: impl std::fmt::Display) -> LoadError {
        LoadError::new(
            format!("in {}, `{name}` {:.2400}", self.path.display(), reason.to_string()),
            "Correct the field, or save the tokenizer beside the model again, with its tokenizer.json.",
        )
    }

    /// The standard special tokens, then the model's own, such as `image_token`.
    pub(crate) fn named_tokens(&self) -> impl Iterator<Item = (&str, &Value)> {
        let is_extra = |name: &str| self.fields.get("extra_special_tokens").is_some_and(|it| it.get(name).is_some());
        let own = self.fields.keys().map(String::as_str);
        let own =
            own.filter(move |name| !STANDARD_TOKENS.contains(name) && (name.ends_with("_token") || is_extra(name)));
        let all = STANDARD_TOKENS.into_iter().chain(own).filter_map(|name| Some((name, self.fields.get(name)?)));
        all.filter(|(_, token)| token_text(token).is_some())
    }

    /// The special tokens that have no name.
    pub(crate) fn listed_tokens(&self) -> impl Iterator<Item = &Value> {
        TOKEN_LISTS.into_iter().filter_map(|name| self.fields.get(name)?.as_array()).flatten()
    }
}

/// A token is saved as its text, or as an object that has it.
pub(crate) fn token_text(token: &Value) -> Option<&str> {
    token.as_str().or(token["content"].as_str()).filter(|text| !text.is_empty())
}
