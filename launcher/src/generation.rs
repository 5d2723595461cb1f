//! A model's generation defaults, from the file that transformers would take them from and from the flags.

use penstock_files::read_json_if_there;
use penstock_hub::Source;
use penstock_model::{CONFIG, GENERATION_CONFIG};
use penstock_protocol::{LoadError, Token};
use penstock_router::service::Defaults;
use serde_json::{Map, Value};

use crate::cli::flags::{GenerationConfig, ModelFlags};

type Object = Map<String, Value>;

pub fn generation_defaults(source: &Source, flags: &ModelFlags, has_encoder: bool) -> Result<Defaults, LoadError> {
    let (file, fields) = saved_fields(source)?;
    let mut config = penstock_router::service::GenerationConfig { origin: file.into(), fields, has_encoder };
    match flags.generation_config {
        GenerationConfig::Auto => {}
        GenerationConfig::None => config = config.without_settings(),
        GenerationConfig::AsInBatchFormat1 => {
            config = if has_encoder { config } else { config.without_settings() };
            config.fields.insert("clean_up_tokenization_spaces".into(), false.into());
        }
    }
    let mut defaults =
        Defaults::read(config.overridden("--override-generation-config", &flags.override_generation_config)?)?;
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
    // A multimodal model has its token ids in the config of its text model, unless the wrapper sets its own.
    if let Some(Value::Object(text)) = config.remove("text_config") {
        let unset = Vec::from_iter(text.into_iter().filter(|(name, _)| config.get(name).is_none_or(Value::is_null)));
        config.extend(unset);
    }
    let folder = source.folder_with(|folder| folder.join(GENERATION_CONFIG).exists());
    let Some(mut fields) = read_json_if_there::<Object>(&folder.join(GENERATION_CONFIG))? else {
        return Ok((CONFIG, config));
    };
    // A generation config made by hand often lacks it, and no decoder can start without it.
    const START: &str = "decoder_start_token_id";
    if let (None | Some(Value::Null), Some(start)) = (fields.get(START), config.get(START)) {
        fields.insert(START.into(), start.clone());
    }
    Ok((GENERATION_CONFIG, fields))
}
