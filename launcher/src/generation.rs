//! A model's generation config, from the file that transformers would take it from.

use penstock_files::{read_json, read_json_if_there};
use penstock_protocol::LoadError;
use penstock_router::Defaults;
use penstock_source::Source;
use serde_json::{Map, Value};

type Object = Map<String, Value>;

/// The model's generation defaults, and the file that they are from.
pub fn generation_defaults(source: &Source, has_encoder: bool) -> Result<(Defaults, &'static str), LoadError> {
    let config: Object = read_json(&source.folders().config.join("config.json"))?;
    let folder = source.folder_with(|folder| folder.join("generation_config.json").exists());
    let (file, fields) = match read_json_if_there::<Object>(&folder.join("generation_config.json"))? {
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
