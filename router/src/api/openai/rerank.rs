//! Ranking documents for a query with a cross-encoder, in the shape that Cohere, Jina and vLLM share.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::embeddings::InputUsage;
use crate::api::pooling::{Side, activation, refuse_padding, supported, truncation};
use crate::error::Error;
use crate::http::{Body, TextOr, pooling_headers};
use crate::id::fresh_id;
use crate::service::{Pooled, PoolingOptions, Service};

#[derive(Deserialize, ToSchema)]
struct RerankBody {
    query: String,
    documents: Vec<TextOr<RerankDocument>>,
    /// Any name is answered by the one model that the server has.
    model: Option<String>,
    /// Answer with only this many of the best. 0 is all.
    #[serde(alias = "top_k")]
    top_n: Option<usize>,
    /// Whether each result repeats its document. It does unless this is false.
    #[serde(alias = "return_text")]
    return_documents: Option<bool>,
    /// False refuses a query and a document that are too long together. Otherwise the longer is cut.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    /// Cut each pair to this many tokens.
    truncate_prompt_tokens: Option<i64>,
    /// The end that truncation removes, in place of the tokenizer's `truncation_side`.
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<Side>,
    /// True asks for logits, and false for their sigmoids. Without it, the model decides.
    raw_scores: Option<bool>,
    /// False asks for logits.
    #[serde(alias = "activation")]
    use_activation: Option<bool>,
    /// One of the model's prompts, to go before the query.
    prompt_name: Option<String>,
    #[schema(ignore)]
    padding: Option<Value>,
}

#[derive(Deserialize, Serialize, ToSchema)]
struct RerankDocument {
    text: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Ranking {
    id: String,
    model: String,
    /// The results, the best first.
    results: Vec<Ranked>,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct Ranked {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RerankDocument>,
}

/// Rank documents by how well they answer a query.
#[utoipa::path(post, path = "/v1/rerank", tag = "Encoders", request_body = RerankBody, responses(
    (status = 200, description = "The documents' scores", body = Ranking),
))]
pub(crate) async fn rerank(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Error> {
    whole(&service, body, false).await.map(|(pooled, reply)| (pooling_headers(&pooled), Json(reply)).into_response())
}

pub(super) async fn whole(service: &Service, body: Body, waits_for_room: bool) -> Result<(Pooled, Ranking), Error> {
    let own_activation = service.rerank_activation()?;
    // This drops the parsed JSON, which may be many times the size of its text, before the wait.
    let body: RerankBody = supported(body)?.parse()?;
    refuse_padding(body.padding.as_ref())?;
    let text = |(TextOr::Text(text) | TextOr::Other(RerankDocument { text }))| text;
    let texts: Vec<String> = body.documents.into_iter().map(text).collect();
    let truncation = truncation(body.truncate.or(Some(true)), body.truncate_prompt_tokens);
    let cuts_start = body.truncation_direction.map(Side::is_start);
    let reading = PoolingOptions {
        truncation,
        cuts_start,
        prompt_name: body.prompt_name,
        waits_for_room,
        ..PoolingOptions::new("documents")
    };
    let activation = activation(body.raw_scores, body.use_activation, own_activation, 1);
    let encoded = service.rerank(body.query, &texts, reading, activation).await?;

    let ranked = |(index, (text, scores)): (usize, (String, &Vec<f32>))| {
        let document = (body.return_documents != Some(false)).then_some(RerankDocument { text });
        Ranked { index, relevance_score: scores[0], document }
    };
    let mut results: Vec<_> = texts.into_iter().zip(&encoded.vectors).enumerate().map(ranked).collect();
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(body.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    let (id, model) = (fresh_id("rerank"), service.name_for(body.model.as_deref()));
    let usage = InputUsage::of(encoded.tokens);
    Ok((encoded, Ranking { id, model, results, usage }))
}
