//! Triton's text routes, where a body's fields stand for the tensors of those names.

use axum::Json;
use axum::response::{IntoResponse, Response};
use futures::stream;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::prompt::{Generated, Prompt, is_empty};
use super::repository::Model;
use super::signature::{EXTRAS, PAIR, TEXT};
use super::tensor::{Input, Output};
use super::{ErrorBody, encoders};
use crate::error::Error;
use crate::http::{Body, Timing, event, event_stream, generation_stream};
use crate::service::Service;

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"text_input": "Hello", "parameters": {"max_tokens": 20}}))]
struct TextBody {
    id: Option<String>,
    /// For a model that classifies or embeds, also a list.
    #[expect(dead_code, reason = "it is read with the settings")]
    #[schema(value_type = String)]
    text_input: Option<Value>,
    /// The settings, which may as well stand beside `text_input`.
    parameters: Option<Map<String, Value>>,
}

/// The outputs are its other fields: `text_output`, or `label`, `score` and `scores`, or `embedding`.
#[derive(Clone, Serialize, ToSchema)]
struct TextReply {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    model_name: String,
    model_version: String,
    #[serde(flatten)]
    outputs: Map<String, Value>,
}

impl TextReply {
    fn with(&self, generated: Generated, extras: [bool; 3]) -> Self {
        let Generated { text, finish_reason, input_tokens, output_tokens } = generated;
        let values = [json!(finish_reason), json!(input_tokens), json!(output_tokens)];
        let asked = EXTRAS.into_iter().zip(values).zip(extras).filter(|&(_, asked)| asked);
        let outputs =
            [("text_output", text.into())].into_iter().chain(asked.map(|(((name, _), value), _)| (name, value)));
        Self { outputs: outputs.map(|(name, value)| (name.into(), value)).collect(), ..self.clone() }
    }
}

/// A reply with no outputs yet, and the body's fields in one map.
fn read(model: Model, body: Body) -> Result<(TextReply, Map<String, Value>), Error> {
    let (TextBody { id, parameters, .. }, mut fields) = (body.parse()?, body.into_fields());
    fields.remove("parameters");
    fields.extend(parameters.into_iter().flatten().filter(|(_, value)| !is_empty(value)));
    Ok((TextReply { id, model_name: model.name, model_version: model.version, outputs: Map::new() }, fields))
}

async fn whole(service: &Service, reply: TextReply, mut fields: Map<String, Value>) -> Result<TextReply, Error> {
    if service.task().generates() {
        let prompt = Prompt::read(service, fields)?;
        let extras = prompt.extras;
        return Ok(reply.with(prompt.whole(service).await?, extras));
    }
    let mut input = |name: &str| {
        let values = match fields.remove(name).filter(|value| !value.is_null())? {
            Value::Array(values) => values,
            one => vec![one],
        };
        Some(Input { name: name.into(), shape: vec![values.len()], values })
    };
    let inputs = [input(TEXT).ok_or_else(|| Error::invalid(TEXT, "is required"))?].into_iter().chain(input(PAIR));
    // As in Triton, a tensor is flat, and one of a single element is that element.
    let field = |Output { name, data, .. }| match json!(data) {
        Value::Array(mut values) if values.len() == 1 => (name.to_owned(), values.remove(0)),
        values => (name.to_owned(), values),
    };
    let outputs = encoders::outputs(service, inputs.collect(), fields).await?;
    Ok(TextReply { outputs: outputs.into_iter().map(field).collect(), ..reply })
}

/// Answer a text.
#[utoipa::path(
    post,
    path = "/v2/models/{name}/generate",
    operation_id = "kserve_generate",
    tag = "KServe",
    params(("name" = String, Path, description = "A model or an adapter. A lone model also answers unknown names")),
    request_body = TextBody,
    responses((status = 200, description = "The whole output", body = TextReply)),
)]
pub(super) async fn generate(service: &Service, model: Model, body: Body) -> Result<Response, Error> {
    let (reply, fields) = read(model, body)?;
    Ok(Json(whole(service, reply, fields).await?).into_response())
}

/// Answer a text in events: with `stream`, one for each new delta of the output, and otherwise one for all of it.
#[utoipa::path(
    post,
    path = "/v2/models/{name}/generate_stream",
    operation_id = "kserve_generate_stream",
    tag = "KServe",
    params(("name" = String, Path, description = "A model or an adapter. A lone model also answers unknown names")),
    request_body = TextBody,
    responses((status = 200, description = "The events", body = TextReply, content_type = "text/event-stream")),
)]
pub(super) async fn generate_stream(service: &Service, model: Model, body: Body) -> Result<Response, Error> {
    let (reply, fields) = read(model, body)?;
    if !service.task().generates() {
        let timing = Timing::start(service, 0);
        return Ok(event_stream(&timing, stream::iter([event(&whole(service, reply, fields).await?)])));
    }
    let prompt = Prompt::read(service, fields)?;
    let (timing, extras) = (Timing::start(service, prompt.characters()), prompt.extras);
    if !prompt.streams {
        return Ok(event_stream(&timing, stream::iter([event(&reply.with(prompt.whole(service).await?, extras))])));
    }
    Ok(generation_stream(&timing, prompt.start(service).await?, move |generation, next| match next {
        Ok(delta) => {
            let new = Generated { output_tokens: 1, ..Generated::new(generation, delta.text, delta.finish_reason) };
            vec![event(&reply.with(new, extras))]
        }
        Err(error) => vec![event(&ErrorBody::of(&error))],
    }))
}
