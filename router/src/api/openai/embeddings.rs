//! OpenAI's embeddings.

use axum::Json;
use axum::response::{IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_protocol::Token;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::api::pooling::InputOptions;
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{Body, pooling_headers};
use crate::service::{Pooled, PoolingText, Service};

#[derive(Deserialize, ToSchema)]
struct EmbeddingsBody {
    /// A text, a list of texts, the ids that the model's tokenizer gives a text, or a list of such lists.
    input: Value,
    #[serde(flatten)]
    options: InputOptions,
    encoding_format: Option<EncodingFormat>,
    /// Keep only this many first values. A model's unit vectors are scaled to unit length again.
    dimensions: Option<usize>,
    /// Whether each vector is scaled to unit length. Without it, the model decides.
    #[serde(alias = "use_activation", alias = "normalized")]
    normalize: Option<bool>,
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
pub(crate) async fn embeddings(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Embed).await?;
    let (pooled, reply) = whole(&service, body).await?;
    Ok((pooling_headers(&pooled), Json(reply)).into_response())
}

pub(super) async fn whole(service: &Service, body: Body) -> Result<(Pooled, Embeddings), Error> {
    service.embedder()?;
    let request = EmbeddingsBody { options: InputOptions::read(&body)?, ..body.parse()? };
    drop(body);
    let reading = request.options.reading("input");
    let mut encoded = service.embed(items(request.input)?, reading, request.dimensions, request.normalize).await?;

    let usage = InputUsage::of(encoded.tokens);
    let embedding = move |(index, values): (usize, Vec<f32>)| {
        let embedding = match request.encoding_format {
            Some(EncodingFormat::Base64) => {
                let bytes: Vec<[u8; 4]> = values.into_iter().map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes.as_flattened()))
            }
            _ => Vector::Floats(values),
        };
        Embedding { object: "embedding", index, embedding }
    };
    let model = service.name_for(request.options.model.as_deref());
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
