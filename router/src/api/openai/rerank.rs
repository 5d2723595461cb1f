//! Ranking documents for a query in the shape that Cohere, Jina and vLLM share.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::embeddings::InputUsage;
use crate::api::pooling::{InputOptions, activation};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{Body, TextOr, pooling_headers};
use crate::id::fresh_id;
use crate::service::{Pooled, Service};

#[derive(Deserialize, ToSchema)]
struct RerankBody {
    query: String,
    /// One text may stand for a list of it.
    documents: Vec<TextOr<RerankDocument>>,
    #[serde(flatten)]
    options: InputOptions,
    /// Answer with only this many of the best. 0 is all.
    #[serde(alias = "top_k")]
    top_n: Option<usize>,
    /// Whether each result repeats its document. It does unless this is false.
    #[serde(alias = "return_text")]
    return_documents: Option<bool>,
    /// True asks for logits, and false for their sigmoids. Without it, the model decides.
    raw_scores: Option<bool>,
    /// False asks for logits.
    #[serde(alias = "activation")]
    use_activation: Option<bool>,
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
pub(crate) async fn rerank(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Rerank).await?;
    whole(&service, body).await.map(|(pooled, reply)| (pooling_headers(&pooled), Json(reply)).into_response())
}

/// The same as `/v1/rerank`, where Jina's and vLLM's clients also call it.
#[utoipa::path(post, path = "/rerank", tag = "Encoders", request_body = RerankBody, responses(
    (status = 200, description = "The documents' scores", body = Ranking),
))]
pub(crate) async fn rerank_unversioned(models: Models, body: Body) -> Result<Response, Error> {
    rerank(models, body).await
}

/// The same as `/v1/rerank`, where Cohere's newer clients call it.
#[utoipa::path(post, path = "/v2/rerank", tag = "Encoders", request_body = RerankBody, responses(
    (status = 200, description = "The documents' scores", body = Ranking),
))]
pub(crate) async fn rerank_v2(models: Models, body: Body) -> Result<Response, Error> {
    rerank(models, body).await
}

pub(super) async fn whole(service: &Service, body: Body) -> Result<(Pooled, Ranking), Error> {
    let own_activation = service.rerank_activation()?;
    let body = body.with_list_under("documents");
    let mut request = RerankBody { options: InputOptions::read(&body)?, ..body.parse()? };
    drop(body);
    request.options.truncate.get_or_insert(true);
    let text = |(TextOr::Text(text) | TextOr::Other(RerankDocument { text }))| text;
    let texts: Vec<String> = request.documents.into_iter().map(text).collect();
    let activation = activation(request.raw_scores, request.use_activation, own_activation, 1);
    let encoded = service.rerank(vec![request.query], &texts, request.options.reading("documents"), activation).await?;

    let ranked = |(index, (text, scores)): (usize, (String, &Vec<f32>))| {
        let document = (request.return_documents != Some(false)).then_some(RerankDocument { text });
        Ranked { index, relevance_score: scores[0], document }
    };
    let mut results: Vec<_> = texts.into_iter().zip(&encoded.vectors).enumerate().map(ranked).collect();
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(request.top_n.filter(|&count| count > 0).unwrap_or(usize::MAX));
    let (id, model) = (fresh_id("rerank"), service.name_for(request.options.model.as_deref()));
    let usage = InputUsage::of(encoded.tokens);
    Ok((encoded, Ranking { id, model, results, usage }))
}
