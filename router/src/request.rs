//! The one request that every dialect parses into.

use penstock_protocol::{FrequencyPenalty, Token};

use crate::Service;
use crate::chat::Chat;
use crate::error::{Error, require};
use crate::grammar::Constraint;
use crate::knobs::{Knobs, Side};

pub(crate) struct GenerationRequest {
    /// Each is answered by itself, with the same settings.
    pub(crate) inputs: Vec<Input>,
    pub(crate) settings: Settings,
}

pub(crate) enum Input {
    Text(String),
    Tokens(Vec<Token>),
    Chat(Chat),
}

impl Input {
    pub(crate) fn text_bytes(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Tokens(_) => 0,
            Self::Chat(chat) => chat.messages.iter().map(|message| message.content.len()).sum(),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub(crate) knobs: Knobs,
    /// Whether the request asks for a draw, for none, or leaves it open.
    pub(crate) sample: Option<bool>,
    /// What a decoder does when its generation config leaves it open too. An encoder-decoder is then greedy.
    pub(crate) sample_by_default: bool,
    pub(crate) max_new_tokens: Option<usize>,
    /// Keep only this many of the input's last tokens.
    pub(crate) truncate: Option<usize>,
    /// Makes `truncate` keep the first tokens instead.
    pub(crate) keeps_start: bool,
    /// Outputs for each input.
    pub(crate) choices: u32,
    /// How many of the likeliest tokens to report at each position.
    pub(crate) top: usize,
    /// Whether logprobs are taken before a draw's cuts, as on OpenAI's routes, or after them, as on TGI's.
    pub(crate) logprobs_before_cuts: bool,
    pub(crate) score_prompt: bool,
    pub(crate) constraint: Option<Constraint>,
    pub(crate) customs: Customs,
}

impl Settings {
    /// One output, as OpenAI and Anthropic make it: a draw, unless the temperature is 0.
    pub(crate) fn new(knobs: Knobs, input_field: &'static str, length_field: &'static str) -> Self {
        let sample = match knobs.temperature {
            Some(0.0) => Some(false),
            _ => knobs.do_sample.or((knobs.temperature.is_some() || knobs.shapes_a_draw()).then_some(true)),
        };
        Self {
            max_new_tokens: knobs.length,
            knobs,
            sample,
            sample_by_default: true,
            truncate: None,
            keeps_start: false,
            choices: 1,
            top: 0,
            logprobs_before_cuts: false,
            score_prompt: false,
            constraint: None,
            customs: Customs {
                frequency_penalty: FrequencyPenalty::PerUse,
                keep_stop: false,
                clip_length_from: usize::MAX,
                least_length: 1,
                waits_for_room: false,
                input_field,
                length_field,
                choices_field: "n",
                top_field: "top_logprobs",
            },
        }
    }

    /// Makes an input that is too long lose its end, unless `truncate` is set. A decoder's leaves room for the output.
    pub(crate) fn cut_to_fit(&mut self, service: &Service) {
        let limits = &service.validator.limits;
        let output = match service.truncates_tightly {
            true => self.max_new_tokens.unwrap_or(1).min(self.customs.clip_length_from),
            false => self.room_for_output(service),
        };
        let room = if service.has_encoder() { usize::MAX } else { limits.total_tokens.saturating_sub(output) };
        // With no room at all, the output's length is what is wrong.
        if self.truncate.is_none() && room > 0 {
            (self.truncate, self.keeps_start) = (Some(limits.input_tokens.min(room)), true);
        }
    }

    /// The tokens that a cut input leaves free. Only the request itself can claim more than half of the context.
    fn room_for_output(&self, service: &Service) -> usize {
        /// Where nothing says how long a reply is, it gets a quarter of the context, up to this many tokens.
        const USUAL_REPLY: usize = 1024;
        let (total, saved) = (service.validator.limits.total_tokens, &service.validator.defaults);
        if let Some(asked) = self.max_new_tokens {
            return asked.min(self.customs.clip_length_from.max(total / 2));
        }
        let usual = saved.max_new_tokens.map_or(USUAL_REPLY.min(total / 4), |saved| saved.min(total / 2));
        usual.max(self.knobs.min_new_tokens.max(self.knobs.min_tokens).unwrap_or(1)).max(1)
    }

    /// Turns vLLM's `truncate_prompt_tokens` into a cut.
    pub(crate) fn truncate_as_asked(&mut self, service: &Service) -> Result<(), Error> {
        const FIELD: &str = "truncate_prompt_tokens";
        let Some(count) = self.knobs.truncate_prompt_tokens else { return Ok(()) };
        let most = service.validator.limits.input_tokens;
        require(FIELD, Some(count), format_args!("-1, or from 1 to {most}"), |count| {
            count == -1 || usize::try_from(count).is_ok_and(|count| (1..=most).contains(&count))
        })?;
        if self.truncate.is_some() && !self.keeps_start {
            return Err(Error::invalid(FIELD, "cannot be combined with `truncate`"));
        }
        self.truncate = usize::try_from(count).ok();
        self.cut_to_fit(service);
        self.keeps_start = self.knobs.truncation_side == Some(Side::Right);
        Ok(())
    }
}

/// Where dialects give one setting different meanings or names.
#[derive(Clone, Copy)]
pub(crate) struct Customs {
    pub(crate) frequency_penalty: fn(f32) -> FrequencyPenalty,
    /// Whether the text ends with its stop string, or before it, unless the request says.
    pub(crate) keep_stop: bool,
    /// A length that does not fit is cut to the room left, if this many tokens fit.
    pub(crate) clip_length_from: usize,
    /// The least length. With 0, a request may only have its prompt read: to score it, or to cache it.
    pub(crate) least_length: usize,
    /// Whether a request that finds the server full waits for a place, rather than being refused.
    pub(crate) waits_for_room: bool,
    pub(crate) input_field: &'static str,
    pub(crate) length_field: &'static str,
    pub(crate) choices_field: &'static str,
    pub(crate) top_field: &'static str,
}
