//! `/tokenize`, which TGI and vLLM both have. The body tells whose form is meant.

use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::errors::Api;
use super::openai::tokenize::{self as vllm, CountedTokens, PromptToTokenize};
use super::routing::{Models, Purpose};
use super::tokenize::{self as tgi, PlacedToken, TokenizeBody};
use crate::error::Error;
use crate::http::Body;

#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "each form is parsed by itself, so that an error names its field")]
enum EitherTokenizeBody {
    Tgi(TokenizeBody),
    Vllm(PromptToTokenize),
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(super) enum EitherTokens {
    Tgi(Vec<PlacedToken>),
    Vllm(CountedTokens),
}

/// Tokenize a text or a chat, even one that is longer than the context.
///
/// `inputs` is answered as in TGI, and `prompt` or `messages` as in vLLM, with errors in OpenAI's shape.
#[utoipa::path(post, path = "/tokenize", tag = "TGI", request_body = EitherTokenizeBody, responses(
    (status = 200, description = "The tokens, special ones included", body = EitherTokens),
))]
pub(super) async fn tokenize(models: Models, body: Body) -> (Extension<Api>, Result<Json<EitherTokens>, Error>) {
    let service = match models.route_body(&body, Purpose::Any).await {
        Ok(service) => service,
        Err(error) => return (Extension(if body.has("inputs") { Api::Tgi } else { Api::OpenAi }), Err(error)),
    };
    let has_tgis = body.has("inputs") || service.input_key.as_deref().is_some_and(|key| body.has(key));
    match !has_tgis && (body.has("prompt") || body.has("messages")) {
        true => (Extension(Api::OpenAi), vllm::tokenize(&service, body).await.map(EitherTokens::Vllm).map(Json)),
        false => (Extension(Api::Tgi), tgi::tokenize(&service, body).await.map(EitherTokens::Tgi).map(Json)),
    }
}
