//! The tokens that the model would read, in TGI's form. The route for a chat is beside the body that it takes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::Error;
use crate::http::Body;
use crate::service::{Service, Tokenized};

/// A body for `/generate` will do: its `parameters` are ignored.
#[derive(Deserialize, ToSchema)]
pub(crate) struct TokenizeBody {
    inputs: String,
    /// With false, the tokenizer adds no BOS or EOS.
    add_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct PlacedToken {
    id: u32,
    /// The input from `start` to `stop`. It is empty for a token that the tokenizer adds.
    text: String,
    /// The offset in UTF-8 bytes.
    start: usize,
    stop: usize,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct ChatTokens {
    pub(super) tokenize_response: Vec<PlacedToken>,
    pub(super) templated_text: String,
}

pub(super) fn placed(Tokenized { text, tokens }: &Tokenized) -> Vec<PlacedToken> {
    let placed = tokens.iter().map(|token| {
        let bytes = text.as_bytes().get(token.bytes.clone()).unwrap_or_default();
        let text = String::from_utf8_lossy(bytes).into_owned();
        PlacedToken { id: token.id, text, start: token.bytes.start, stop: token.bytes.end }
    });
    placed.collect()
}

pub(super) async fn tokenize(service: &Service, body: Body) -> Result<Vec<PlacedToken>, Error> {
    let TokenizeBody { inputs, add_special_tokens } =
        body.or_text_under("inputs", service.input_key.as_deref())?.parse()?;
    Ok(placed(&service.tokenize(service.with_markdown_images(&inputs, "inputs"), "inputs", add_special_tokens).await?))
}
