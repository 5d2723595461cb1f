//! What the original's generation_config.json said, as far as the metadata tells.

use penstock_gguf::Metadata;
use penstock_protocol::{LoadError, Token};
use serde_json::{Map, Value};

use super::keys;
use super::tokens::end_tokens;

/// GGUF's name of each setting under `general.sampling`, transformers' name, and its default there.
const SAMPLING: [(&str, &str, f64); 4] =
    [("temp", "temperature", 1.0), ("top_k", "top_k", 50.0), ("top_p", "top_p", 1.0), ("min_p", "min_p", 0.0)];

/// The fields of a generation config: the start and end tokens, and the defaults of sampling.
pub fn gguf_generation_config(metadata: &Metadata) -> Result<Map<String, Value>, LoadError> {
    let mut fields = Map::new();
    fields.insert("bos_token_id".into(), keys::token_id(metadata, "bos")?.into());
    fields.insert("eos_token_id".into(), end_tokens(metadata)?.into());
    for (key, name, default) in SAMPLING {
        let Some(value) = metadata.get::<f64>(&format!("general.sampling.{key}"))? else { continue };
        fields.insert(name.into(), if key == "top_k" { (value as i64).into() } else { value.into() });
        // The converter drops `do_sample`, without which transformers would not have saved such a value.
        if value != default {
            fields.insert("do_sample".into(), true.into());
        }
    }
    let penalty = metadata.get::<f64>("general.sampling.penalty_repeat")?;
    fields.extend(penalty.map(|penalty| ("repetition_penalty".into(), penalty.into())));
    if let Some(ids) = metadata.get::<&[i64]>("tokenizer.ggml.suppress_tokens")? {
        fields.insert("suppress_tokens".into(), ids.iter().filter_map(|&id| Token::try_from(id).ok()).collect());
    }
    Ok(fields)
}
