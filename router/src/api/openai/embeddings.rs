//! OpenAI's embeddings.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_protocol::Token;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::pooling::{Side, refuse_padding, supported, truncation};
use crate::error::Error;
use crate::http::{Body, pooling_headers};
use crate::service::{Pooled, PoolingOptions, PoolingText, Service};

#[derive(Deserialize, ToSchema)]
struct EmbeddingsBody {
    /// A text, a list of texts, the ids that the model's tokenizer gives a text, or a list of such lists.
    input: Value,
    /// Any name is answered by the one model that the server has.
    model: Option<String>,
    encoding_format: Option<EncodingFormat>,
    /// Keep only this many first values. A model's unit vectors are scaled to unit length again.
    dimensions: Option<usize>,
    /// Whether a text that is too long is cut or refused. Without it, only a sentence-transformers model cuts.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    /// Cut to this many tokens, or with -1 to what fits.
    truncate_prompt_tokens: Option<i64>,
    /// One of the prompts in the model's config_sentence_transformers.json.
    prompt_name: Option<String>,
    /// The end that truncation removes, in place of the tokenizer's `truncation_side`.
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<Side>,
    /// Whether each vector is scaled to unit length. Without it, the model decides.
    #[serde(alias = "use_activation", alias = "normalized")]
    normalize: Option<bool>,
    #[schema(ignore)]
    padding: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Embeddings {
    object: &'static str,
    data: Vec<Embedding>,
    model: String,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Base64 of little-endian float32 values.
    Base64(String),
}

#[derive(Serialize, ToSchema)]
pub(super) struct InputUsage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl InputUsage {
    pub(super) fn of(tokens: usize) -> Self {
        Self { prompt_tokens: tokens, total_tokens: tokens }
    }
}

/// Embed texts.
#[utoipa::path(post, path = "/v1/embeddings", tag = "Encoders", request_body = EmbeddingsBody, responses(
    (status = 200, description = "A vector for each input", body = Embeddings),
))]
pub(crate) async fn embeddings(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Error> {
    let (pooled, reply) = whole(&service, body, false).await?;
    let headers = pooling_headers(&pooled);
    // A long list is millions of numbers to write.
    tokio::task::spawn_blocking(move || (headers, Json(reply)).into_response()).await.or(Err(Error::Incomplete))
}

pub(super) async fn whole(service: &Service, body: Body, waits_for_room: bool) -> Result<(Pooled, Embeddings), Error> {
    service.embedder()?;
    // This drops the parsed JSON, which may be many times the size of its text, before the wait.
    let body: EmbeddingsBody = supported(body)?.parse()?;
    refuse_padding(body.padding.as_ref())?;
    let cuts_start = body.truncation_direction.map(Side::is_start);
    let truncation = truncation(body.truncate, body.truncate_prompt_tokens);
    let reading = PoolingOptions {
        truncation,
        cuts_start,
        prompt_name: body.prompt_name,
        waits_for_room,
        ..PoolingOptions::new("input")
    };
    let mut encoded = service.embed(items(body.input)?, reading, body.dimensions, body.normalize).await?;

    let usage = InputUsage::of(encoded.tokens);
    let embedding = move |(index, values): (usize, Vec<f32>)| {
        let embedding = match body.encoding_format {
            Some(EncodingFormat::Base64) => {
                let bytes: Vec<[u8; 4]> = values.into_iter().map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes.as_flattened()))
            }
            _ => Vector::Floats(values),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let model = service.name_for(body.model.as_deref());
    let data = encoded.vectors.drain(..).enumerate().map(embedding).collect();
    Ok((encoded, Embeddings { object: "list", data, model, usage }))
}

fn items(input: Value) -> Result<Vec<PoolingText>, Error> {
    let item = |input: Value| match input {
        Value::String(text) => Some(PoolingText::Text(text)),
        ids => Vec::<Token>::deserialize(ids).ok().map(PoolingText::Tokens),
    };
    let items = match input {
        Value::Array(list) if !list.first().is_some_and(Value::is_number) => list.into_iter().map(item).collect(),
        one => item(one).map(|item| vec![item]),
    };
    items.ok_or_else(|| Error::invalid("input", "must be a text, a list of token ids, or a list of either"))
}
