//! vLLM's `/score`: how well the texts of each pair go together.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::embeddings::InputUsage;
use crate::api::pooling::{InputOptions, activation};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{Body, pooling_headers};
use crate::id::fresh_id;
use crate::service::OneOrMany;

#[derive(Deserialize, ToSchema)]
struct ScoreBody {
    /// One text for all the documents, or one for each. It may also be called `text_1` or `data_1`.
    #[serde(alias = "text_1", alias = "data_1")]
    queries: OneOrMany<String>,
    /// They may also be called `text_2`, `data_2` or `items`.
    #[serde(alias = "text_2", alias = "data_2", alias = "items")]
    documents: OneOrMany<String>,
    #[serde(flatten)]
    options: InputOptions,
    /// False asks for a cross-encoder's logits.
    #[serde(alias = "activation")]
    use_activation: Option<bool>,
}

#[derive(Serialize, ToSchema)]
struct Scores {
    id: String,
    object: &'static str,
    created: i64,
    model: String,
    /// In the order of the documents.
    data: Vec<PairScore>,
    usage: InputUsage,
}

#[derive(Serialize, ToSchema)]
struct PairScore {
    index: usize,
    object: &'static str,
    score: f32,
}

/// Score pairs of texts, with a cross-encoder or by the cosine of their embeddings.
#[utoipa::path(post, path = "/score", tag = "Encoders", request_body = ScoreBody, responses(
    (status = 200, description = "A score for each pair", body = Scores),
))]
pub(crate) async fn score(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Rerank).await?;
    let own_activation = service.rerank_activation()?;
    let ScoreBody { queries, documents, options, use_activation } =
        ScoreBody { options: InputOptions::read(&body)?, ..body.parse()? };
    let field = ["text_2", "data_2", "items"].into_iter().find(|name| body.has(name)).unwrap_or("documents");
    drop(body);
    let (queries, documents) = (OneOrMany::list(Some(queries)), OneOrMany::list(Some(documents)));
    let activation = activation(None, use_activation, own_activation, 1);
    let scored = service.rerank(queries, &documents, options.reading(field), activation).await?;
    let pair = |(index, scores): (usize, &Vec<f32>)| PairScore { index, object: "score", score: scores[0] };
    let reply = Scores {
        id: fresh_id("score"),
        object: "list",
        created: chrono::Utc::now().timestamp(),
        model: service.name_for(options.model.as_deref()),
        data: scored.vectors.iter().enumerate().map(pair).collect(),
        usage: InputUsage::of(scored.tokens),
    };
    Ok((pooling_headers(&scored), Json(reply)).into_response())
}

/// The same as `/score`.
#[utoipa::path(post, path = "/v1/score", tag = "Encoders", request_body = ScoreBody, responses(
    (status = 200, description = "A score for each pair", body = Scores),
))]
pub(crate) async fn score_v1(models: Models, body: Body) -> Result<Response, Error> {
    score(models, body).await
}
