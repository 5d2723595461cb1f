//! What a generation takes from the router's budget: its prompt, and as much of its output as its reader keeps.

use penstock_scheduler::Request;

use crate::budget::{Account, Held};
use crate::error::Error;
use crate::service::output::Delta;
use crate::service::request::Settings;

/// A prompt's token has a few copies in the router, and one more in each sequence.
const PROMPT_TOKEN_BYTES: usize = 16;
const SEQUENCE_TOKEN_BYTES: usize = 8;
/// A delta with its texts, and its place in a reply that lists every token.
const DELTA_BYTES: usize = 450;
/// A token's text, in a reply and in the last events of a stream.
const TEXT_BYTES: usize = 32;
/// One of the likeliest tokens at a position, as it is listed and then as JSON.
const ALTERNATIVE_BYTES: usize = 200;

/// What the reader of a generation keeps of its output until that has ended.
#[derive(Clone, Copy)]
pub(super) enum Gathered {
    Nothing,
    /// The text, and any logprobs.
    Text,
    Deltas,
}

pub(crate) struct ReplyMemory {
    account: Account,
    held: Held,
    pub(super) gathered: Gathered,
    /// How much of it is for what the start of each choice repeats: the prompt, or its logprobs.
    opening: usize,
}

impl ReplyMemory {
    /// A prompt's logprobs are reserved now, so that a request that has no room for them is not prefilled.
    pub(crate) fn new(request: &Request, settings: &Settings, account: &Account) -> Result<Self, Error> {
        let (tokens, choices) = (request.prompt.len(), request.search.choices() as usize);
        let listed = settings.top.max(settings.prompt_top.unwrap_or(0)) + 1;
        let scores = size_of::<[u32; 2]>() * request.sampling.prompt_top;
        let scored = DELTA_BYTES + scores + choices * listed * ALTERNATIVE_BYTES;
        let opening = if request.score_prompt { tokens * scored } else { 0 };
        let per_token = PROMPT_TOKEN_BYTES + SEQUENCE_TOKEN_BYTES * choices * request.search.beams();
        let prompt = (tokens + request.source.len()) * per_token + size_of_val(&request.sampling.logit_bias[..]);
        Ok(Self {
            held: account.hold(prompt + opening)?,
            account: account.clone(),
            gathered: Gathered::Nothing,
            opening,
        })
    }

    pub(super) fn add_to_opening(&mut self, bytes: usize) -> Result<(), Error> {
        self.held.grow(bytes).map(|()| self.opening += bytes)
    }

    pub(super) fn add(&mut self, delta: &Delta) -> Result<(), Error> {
        let logprobs = if delta.top.is_empty() { 0 } else { (delta.top.len() + 1) * ALTERNATIVE_BYTES };
        match self.gathered {
            Gathered::Nothing => Ok(()),
            Gathered::Text => self.held.grow(TEXT_BYTES + logprobs),
            Gathered::Deltas => self.held.grow(DELTA_BYTES + logprobs),
        }
    }

    /// Moves the reader off the runtime, if the start of a choice is long to write.
    pub(super) async fn before_opening(&self) {
        self.account.step_aside(self.opening).await;
    }

    /// Likewise for what it has gathered.
    pub(super) async fn before_closing(&self) {
        if !matches!(self.gathered, Gathered::Nothing) {
            self.account.step_aside_to_reply(0).await;
        }
    }
}
