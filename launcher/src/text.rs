//! The files beside the weights that say how a model reads and writes: its tokenizer's settings, its chat template and
//! its generation config.

use std::path::Path;

use penstock_protocol::LoadError;
use penstock_router::Defaults;
pub use penstock_router::TokenizerConfig;
use penstock_shard::read_json;
use serde_json::{Map, Value};

type Object = Map<String, Value>;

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
