//! A token and its alternatives, as all of OpenAI's routes list them.

use std::sync::Arc;

use penstock_protocol::Token;
use penstock_tokenizer::Tokenizer;
use serde::Serialize;
use utoipa::ToSchema;

use crate::service::{Delta, Service};

/// What OpenAI gives for a token that has no chance. JSON has no negative infinity.
const IMPOSSIBLE: f32 = -9999.0;

#[derive(Serialize, ToSchema)]
pub(crate) struct TokenLogprob {
    #[serde(skip)]
    pub(super) id: Token,
    /// Its own text. If that is not whole characters, `bytes:` and each byte, as in `bytes:\xe2\x80`.
    pub(super) token: String,
    pub(super) logprob: f32,
    /// They may be a part of a character. A special token has none.
    pub(super) bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(no_recursion)]
    pub(super) top_logprobs: Option<Vec<TokenLogprob>>,
}

pub(super) struct LogprobWriter {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    /// How many alternatives each token has.
    top: usize,
    /// vLLM's `return_tokens_as_token_ids`.
    spells_ids: bool,
}

impl LogprobWriter {
    pub(super) fn new(service: &Service, top: usize, spells_ids: bool) -> Self {
        let validator = &service.validator;
        Self { tokenizer: validator.tokenizer.clone(), vocabulary: validator.model.output_vocabulary, top, spells_ids }
    }

    pub(super) fn entry(&self, Delta { token, top, is_at_start, .. }: &Delta) -> TokenLogprob {
        let spell = |id: Token, logprob: f32, special: bool| {
            let (token, bytes) = self.spell(id, *is_at_start);
            TokenLogprob { id, token, logprob, bytes: if special { Vec::new() } else { bytes }, top_logprobs: None }
        };
        let possible = top.iter().map(|other| spell(other.id, other.logprob, other.special));
        // A grammar, a ban or a forced token can leave fewer than were asked for.
        let others = (0..self.vocabulary as Token).filter(|&id| id != token.id && top.iter().all(|it| it.id != id));
        let impossible = others.map(|id| spell(id, IMPOSSIBLE, self.tokenizer.is_special(id)));
        let top_logprobs = Some(possible.chain(impossible).take(self.top).collect());
        TokenLogprob { top_logprobs, ..spell(token.id, token.logprob, token.special) }
    }

    fn spell(&self, id: Token, is_at_start: bool) -> (String, Vec<u8>) {
        let mut bytes = self.tokenizer.bytes_of(id).unwrap_or_default();
        // A padded vocabulary has ids that stand for nothing.
        let spells_id = self.spells_ids || bytes.is_empty();
        // SentencePiece drops the space of a text's first word.
        if is_at_start
            && self.tokenizer.decode(&[id]).is_ok_and(|text| bytes.strip_prefix(b" ") == Some(text.as_bytes()))
        {
            bytes.remove(0);
        }
        let token = match str::from_utf8(&bytes) {
            _ if spells_id => by_id(id),
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("bytes:".to_owned(), |token, byte| format!("{token}\\x{byte:02x}")),
        };
        (token, bytes)
    }
}

/// The spelling of a token that no text tells from the others.
pub(super) fn by_id(id: Token) -> String {
    format!("token_id:{id}")
}
