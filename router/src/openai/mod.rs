//! OpenAI's API: what its chat and completions routes share.

pub(crate) mod chat;
pub(crate) mod completions;
mod reply;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use penstock_protocol::FrequencyPenalty;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

pub(crate) use self::reply::Refusal;
use crate::Service;
use crate::error::Error;
use crate::knobs::Knobs;
use crate::request::{Customs, Settings};

#[derive(Deserialize, ToSchema)]
struct Options {
    /// Any name is answered by the one model that the server has.
    model: Option<String>,
    /// Without it, the room that is left.
    max_tokens: Option<usize>,
    /// The newer name of `max_tokens`.
    max_completion_tokens: Option<usize>,
    n: Option<u32>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Only `{"type": "text"}`.
    #[schema(value_type = Option<Object>)]
    response_format: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl Options {
    fn streams(&self) -> bool {
        self.stream == Some(true)
    }

    fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    /// `top` is the value of the field `top_field`.
    fn settings(
        &self,
        knobs: Knobs,
        input_field: &'static str,
        top_field: &'static str,
        top: usize,
    ) -> Result<Settings, Error> {
        if self.response_format.as_ref().is_some_and(|format| format["type"] != "text") {
            return Err(Error::invalid("response_format", "can only be {\"type\": \"text\"}"));
        }
        let sample = match knobs.temperature {
            Some(0.0) => Some(false),
            _ => knobs.do_sample.or((knobs.temperature.is_some() || knobs.shapes_a_draw()).then_some(true)),
        };
        Ok(Settings {
            knobs,
            sample,
            sample_by_default: true,
            max_new_tokens: self.max_completion_tokens.or(self.max_tokens),
            truncate: None,
            choices: self.n.unwrap_or(1),
            top,
            score_prompt: false,
            customs: Customs {
                frequency_penalty: FrequencyPenalty::PerUse,
                keep_stop: false,
                clip_length_from: usize::MAX,
                input_field,
                length_field: self.max_completion_tokens.map_or("max_tokens", |_| "max_completion_tokens"),
                choices_field: "n",
                top_field,
            },
        })
    }
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Models {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: String,
}

#[utoipa::path(get, path = "/v1/models", responses((status = 200, description = "The one model", body = Models)))]
pub(crate) async fn models(State(service): State<Arc<Service>>) -> Json<Models> {
    let id = &service.identity.model_id;
    Json(Models {
        object: "list",
        data: vec![Model { id: id.clone(), object: "model", created: 0, owned_by: id.clone() }],
    })
}
