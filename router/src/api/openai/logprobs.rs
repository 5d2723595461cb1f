//! A token and its alternatives, as all of OpenAI's routes list them.

use penstock_protocol::Token;
use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::service::{Delta, Service, Validator};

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
    #[schema(no_recursion, value_type = Option<Vec<TokenLogprob>>)]
    top_logprobs: Option<Box<RawValue>>,
}

pub(super) struct LogprobWriter {
    pub(super) service: Service,
    /// How many alternatives each token has.
    pub(super) top: usize,
    /// vLLM's `return_tokens_as_token_ids`.
    pub(super) spells_ids: bool,
}

impl LogprobWriter {
    pub(super) fn entry(&self, delta: &Delta) -> TokenLogprob {
        TokenLogprob { top_logprobs: Some(written(&Vec::from_iter(self.alternatives(delta)))), ..self.chosen(delta) }
    }

    /// The delta's own token, without its alternatives.
    pub(super) fn chosen(&self, Delta { token, is_at_start, .. }: &Delta) -> TokenLogprob {
        self.spelled(token.id, token.logprob, token.special, *is_at_start)
    }

    pub(super) fn alternatives(
        &self,
        Delta { token, top, is_at_start, .. }: &Delta,
    ) -> impl Iterator<Item = TokenLogprob> {
        let Validator { tokenizer, model, .. } = &*self.service.validator;
        let possible = top.iter().map(|other| self.spelled(other.id, other.logprob, other.special, *is_at_start));
        // A grammar, a ban or a forced token can leave fewer than were asked for.
        let is_other = |&id: &Token| id != token.id && top.iter().all(|it| it.id != id);
        let others = (0..model.output_vocabulary as Token).filter(is_other);
        let impossible = others.map(|id| self.spelled(id, IMPOSSIBLE, tokenizer.is_special(id), *is_at_start));
        possible.chain(impossible).take(self.top)
    }

    fn spelled(&self, id: Token, logprob: f32, special: bool, is_at_start: bool) -> TokenLogprob {
        let (token, bytes) = self.spell(id, is_at_start);
        TokenLogprob { id, token, logprob, bytes: if special { Vec::new() } else { bytes }, top_logprobs: None }
    }

    fn spell(&self, id: Token, is_at_start: bool) -> (String, Vec<u8>) {
        let tokenizer = &self.service.validator.tokenizer;
        let mut bytes = tokenizer.bytes_of(id).unwrap_or_default();
        // A padded vocabulary has ids that stand for nothing.
        let spells_id = self.spells_ids || bytes.is_empty();
        // SentencePiece drops the space of a text's first word.
        if is_at_start && tokenizer.decode(&[id]).is_ok_and(|text| bytes.strip_prefix(b" ") == Some(text.as_bytes())) {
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

/// A position's alternatives are kept as their JSON, which takes a fraction of the memory of any other form.
pub(super) fn written(alternatives: &impl Serialize) -> Box<RawValue> {
    let json = serde_json::value::to_raw_value(alternatives).expect("logprobs are plain data with string keys");
    // A copy has its exact size, where shrinking in place would leave a gap that little else fits.
    (*json).to_owned()
}

/// The spelling of a token that no text tells from the others.
pub(super) fn by_id(id: Token) -> String {
    format!("token_id:{id}")
}
