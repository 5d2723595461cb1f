//! A model's generation defaults, from the file that transformers would take them from and from the flags.

use std::path::Path;

use penstock_files::read_json_if_there;
use penstock_hub::Source;
use penstock_model::{CONFIG, GENERATION_CONFIG};
use penstock_protocol::{LoadError, Token};
use penstock_router::service::{Defaults, Transcriber};
use penstock_tokenizer::gguf_generation_config;
use serde_json::{Map, Value};

use crate::cli::flags::{GenerationConfig, ModelFlags};

type Object = Map<String, Value>;

const START: &str = "decoder_start_token_id";
const BOS: &str = "bos_token_id";
/// The default in T5Gemma's config class, which transformers 4 did not save. Its decoder starts from this token.
const T5GEMMA_BOS: Token = 2;

pub fn generation_defaults(source: &Source, flags: &ModelFlags, has_encoder: bool) -> Result<Defaults, LoadError> {
    let (file, mut fields) = saved_fields(source)?;
    let (mut overrides, mut speech) = (flags.override_generation_config.clone(), Object::new());
    if source.config().fields()?.get("model_type").is_some_and(|it| it == "whisper") {
        let take = |name: &str| {
            let saved = fields.shift_remove_entry(name);
            overrides.shift_remove_entry(name).or(saved)
        };
        speech.extend(Transcriber::FIELDS.into_iter().filter_map(take));
    }
    let mut config = penstock_router::service::GenerationConfig { origin: file.into(), fields, has_encoder };
    match flags.generation_config {
        GenerationConfig::Auto => {}
        GenerationConfig::None => config = config.without_settings(),
        GenerationConfig::AsInBatchFormat1 => {
            config = if has_encoder { config } else { config.without_settings() };
            config.fields.insert("clean_up_tokenization_spaces".into(), false.into());
        }
    }
    let mut defaults = Defaults::read(config.overridden("--override-generation-config", &overrides)?)?;
    defaults.speech = speech;
    defaults.truncates_tightly = flags.generation_config == GenerationConfig::AsInBatchFormat1;
    Ok(defaults)
}

/// A base model that was tuned for chat often has its new end token in the tokenizer alone.
pub fn end_with_tokenizers(defaults: &mut Defaults, flags: &ModelFlags, eos_token: Token) {
    if flags.generation_config != GenerationConfig::AsInBatchFormat1 || defaults.end_tokens.is_empty() {
        defaults.add_end_token(eos_token);
    }
}

fn saved_fields(source: &Source) -> Result<(&'static str, Object), LoadError> {
    let mut config = source.config().fields()?;
    // A multimodal model has its token ids in the config of its text model, and T5Gemma in that of its decoder, unless
    // the wrapper sets its own.
    if let Some(Value::Object(text)) = config.remove("text_config").or_else(|| config.remove("decoder")) {
        let unset = Vec::from_iter(text.into_iter().filter(|(name, _)| config.get(name).is_none_or(Value::is_null)));
        config.extend(unset);
    }
    if config.get("model_type").and_then(Value::as_str).is_some_and(|name| name.starts_with("t5gemma")) {
        config.entry(BOS).or_insert(T5GEMMA_BOS.into());
    }
    let has_own = |folder: &Path| folder.join(GENERATION_CONFIG).exists();
    if let Some(metadata) = source.metadata_unless(has_own)? {
        let mut fields = gguf_generation_config(&metadata)?;
        fields.extend(config.remove_entry(START));
        return Ok(("the GGUF metadata", fields));
    }
    let folder = source.folder_with(has_own);
    let Some(mut fields) = read_json_if_there::<Object>(&folder.join(GENERATION_CONFIG))? else {
        return Ok((CONFIG, config));
    };
    // A generation config made by hand often lacks both, and no decoder can start without one.
    for name in [START, BOS] {
        if let (None | Some(Value::Null), Some(token)) = (fields.get(name), config.get(name)) {
            fields.insert(name.into(), token.clone());
        }
    }
    Ok((GENERATION_CONFIG, fields))
}
