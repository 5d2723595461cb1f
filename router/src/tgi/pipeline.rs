//! `POST /` for a model that has only an encoder, as huggingface_hub's client sends it and reads it.

use serde_json::{Map, Value};

use crate::Service;
use crate::encoding::{Answer, pipeline};
use crate::error::Error;
use crate::http::Body;

/// What clients of TEI and vLLM send beside `inputs`.
const BESIDE_INPUTS: [&str; 10] = [
    "normalize",
    "truncate",
    "truncation_direction",
    "prompt_name",
    "dimensions",
    "add_special_tokens",
    "raw_scores",
    "truncate_prompt_tokens",
    "truncation_side",
    "use_activation",
];

pub(super) async fn answer(service: &Service, body: Body) -> Result<Answer, Error> {
    let is_keyed = body.first_on(&["inputs"]).is_none();
    let mut fields = body.or_text_under("inputs", service.input_key.as_deref())?.into_fields();
    if is_keyed {
        pass_over_columns(&mut fields)
    } else {
        gather_parameters(&mut fields)
    }
    let is_text = fields.get("inputs").is_some_and(Value::is_string);
    Ok(match pipeline(service, fields.into(), false).await? {
        // The client takes the reply's first item for the text's labels.
        Answer::Labels(labels) if is_text => Answer::Rankings(vec![labels]),
        other => other,
    })
}

/// Beside the input key stand a record's own columns, which may have the name of a setting.
pub(crate) fn pass_over_columns(fields: &mut Map<String, Value>) {
    fields.retain(|name, value| match name.as_str() {
        "parameters" => value.is_object(),
        "stream" => value.is_boolean(),
        _ => true,
    });
}

/// Moves an embedding's settings from beside `inputs` into `parameters`.
pub(crate) fn gather_parameters(fields: &mut Map<String, Value>) {
    for name in BESIDE_INPUTS {
        let Some(value) = fields.remove(name).filter(|value| !value.is_null()) else { continue };
        if let parameters @ (Value::Null | Value::Object(_)) = fields.entry("parameters").or_insert(Value::Null) {
            parameters[name] = value;
        }
    }
}
