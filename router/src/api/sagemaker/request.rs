//! What a record asks for, by its shape.

use serde_json::{Map, Value, json};

use super::Parameters;
use super::keys::{pair_among, text_among};
use crate::api::tgi::{gather_parameters, pass_over_columns};
use crate::error::Error;
use crate::http::{Body, check_shared};
use crate::service::Service;

const KEYS_SHOWN: usize = 12;

pub(super) enum Request {
    Text(Value),
    Inputs { inputs: Value, parameters: Option<Parameters>, streams: bool },
    OpenAi { body: Body, is_chat: bool },
}

impl Request {
    /// Reads a record as the first shape that fits, as TGI does. What it leaves out comes from `parameters`, or for
    /// OpenAI's shapes from `shared`.
    pub(super) fn read(
        record: Value,
        service: &Service,
        parameters: &Parameters,
        shared: &Parameters,
    ) -> Result<Self, Error> {
        let Value::Object(mut fields) = record else { return Ok(Self::Text(record)) };
        let names = fields.iter().filter(|(_, value)| !value.is_null()).map(|(name, _)| name.as_str());
        let name_at = |place: Option<usize>| names.clone().nth(place?).map(str::to_owned);
        let (field, pair) = (name_at(text_among(service, names.clone())), name_at(pair_among(service, names.clone())));
        let Some(field) = field else {
            let has = |name: &&str| fields.get(*name).is_some_and(|value| !value.is_null());
            return match ["messages", "prompt"].into_iter().find(has) {
                Some(field) => {
                    let mut shared = shared.clone();
                    if let Some(Value::Object(own)) = fields.remove("parameters") {
                        shared.overlay(own, service.has_encoder());
                    }
                    shared.fill_in_openai(&mut fields)?;
                    Ok(Self::OpenAi { is_chat: field == "messages", body: fields.into() })
                }
                None => Err(lacks(service.input_key.as_deref(), &fields)),
            };
        };
        let mut inputs = fields.remove(&field).unwrap_or_default();
        if inputs.is_number() || inputs.is_boolean() || inputs == json!([]) {
            return Err(Error::invalid(field, "must be a text, or a list of texts"));
        }
        if let Some(pair) = pair.and_then(|name| fields.remove(&name)).filter(|pair| pair != "") {
            inputs = paired(inputs, pair)?;
        }
        if field != "inputs" {
            pass_over_columns(&mut fields);
        } else if !service.task().generates() {
            gather_parameters(&mut fields);
        }
        // These count beside the text as they do in `parameters`.
        let beside = ["cache_salt", "adapter_id"].into_iter().filter_map(|name| fields.remove_entry(name));
        let beside = Vec::from_iter(beside.filter(|(_, value)| !value.is_null()));
        let body = Body::from(fields);
        let (own, mut parameters) = (body.section("parameters")?.map(Body::into_fields), parameters.clone());
        // Only a record in TGI's own shape is sampled when it has no `parameters`.
        let has_any = own.is_some() || !parameters.0.is_empty() || field != "inputs";
        parameters.overlay(own.unwrap_or_default(), service.has_encoder());
        let has_any = has_any || !beside.is_empty();
        parameters.0.extend(beside);
        if inputs.get(1).is_some() {
            check_shared("parameters", &parameters.0)?;
        }
        let streams = body.first_on(&["stream"]).is_some() && service.task().generates();
        Ok(Self::Inputs { inputs, parameters: has_any.then_some(parameters), streams })
    }

    pub(super) fn streams(&self) -> bool {
        match self {
            Self::Text(_) => false,
            Self::Inputs { streams, .. } => *streams,
            Self::OpenAi { body, .. } => body.first_on(&["stream"]).is_some(),
        }
    }

    pub(super) fn texts(&self) -> usize {
        if let Self::Inputs { inputs: Value::Array(list), .. } = self { list.len() } else { 1 }
    }
}

fn paired(inputs: Value, pair: Value) -> Result<Value, Error> {
    match (inputs, pair) {
        (Value::String(text), Value::String(pair)) => Ok(json!({"text": text, "text_pair": pair})),
        (Value::Array(texts), Value::Array(pairs)) if texts.len() == pairs.len() => {
            Ok(texts.into_iter().zip(pairs).map(|(text, pair)| json!([text, pair])).collect())
        }
        _ => Err(Error::invalid("text_pair", "must be a text beside a text, or a list beside one of its length")),
    }
}

fn lacks(key: Option<&str>, fields: &Map<String, Value>) -> Error {
    let shown =
        |(name, value): (&String, &Value)| format!("`{name:.40}`{}", if value.is_null() { " (null)" } else { "" });
    let found: Vec<_> = fields.iter().take(KEYS_SHOWN).map(shown).collect();
    let found = if found.is_empty() { "no keys".into() } else { found.join(", ") };
    let reason =
        format!("is required; --input-key (INPUT_KEY) names the key that has the text. The record has {found}");
    Error::invalid(key.unwrap_or("inputs"), reason)
}
