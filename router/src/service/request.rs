//! The typed generation request that every API parses into: its inputs and its settings.

use penstock_protocol::{FrequencyPenalty, Token};

use super::params::SamplingParams;
use crate::chat::Chat;
use crate::grammar::Constraint;
use crate::images::{ImagePart, ImageSource};

pub enum Input {
    Text(String),
    /// A text with images in it, and no chat template around it.
    Illustrated {
        text: String,
        images: Vec<ImagePart>,
    },
    Tokens(Vec<Token>),
    Chat(Chat),
}

impl Input {
    pub(super) fn images_mut(&mut self) -> Vec<&mut ImageSource> {
        let lists = match self {
            Self::Illustrated { images, .. } => vec![images],
            Self::Chat(chat) => chat.messages.iter_mut().map(|message| &mut message.images).collect(),
            _ => Vec::new(),
        };
        lists.into_iter().flatten().map(|image| &mut image.source).collect()
    }
}

#[derive(Clone)]
pub struct Settings {
    pub params: SamplingParams,
    /// The request's `do_sample`, if it says whether to sample.
    pub sample: Option<bool>,
    /// What a decoder does when its generation config leaves it open too. An encoder-decoder is then greedy.
    pub sample_by_default: bool,
    pub max_new_tokens: Option<usize>,
    /// Keep only this many of the input's last tokens.
    pub truncate: Option<usize>,
    /// Without `truncate`, keep as many of the first tokens as leave room for the output.
    pub truncates_to_fit: bool,
    /// Outputs for each input.
    pub choices: u32,
    /// How many of the likeliest tokens to report at each position.
    pub top: usize,
    /// Whether logprobs are taken before top-k, top-p and the like, as on OpenAI's routes, or after them, as on TGI's.
    pub logprobs_before_cuts: bool,
    pub score_prompt: bool,
    /// vLLM's `prompt_logprobs`. With it a scored prompt gets as many of the likeliest tokens as the server allows, to
    /// tell its tokens' ranks.
    pub prompt_top: Option<usize>,
    pub constraint: Option<Constraint>,
    pub rules: ApiRules,
}

impl Settings {
    /// The settings for one output as OpenAI and Anthropic make it: sampled, unless the temperature is 0.
    pub fn new(params: SamplingParams, input_field: &'static str, length_field: &'static str) -> Self {
        let sample = match params.temperature {
            Some(0.0) => Some(false),
            _ => params.do_sample.or((params.temperature.is_some() || params.shapes_sampling()).then_some(true)),
        };
        Self {
            max_new_tokens: params.length(),
            params,
            sample,
            sample_by_default: true,
            truncate: None,
            truncates_to_fit: false,
            choices: 1,
            top: 0,
            logprobs_before_cuts: false,
            score_prompt: false,
            prompt_top: None,
            constraint: None,
            rules: ApiRules {
                frequency_penalty: FrequencyPenalty::PerUse,
                keep_stop: false,
                clip_length_from: usize::MAX,
                clips_any_length: false,
                least_length: 1,
                input_field,
                length_field,
                choices_field: "n",
                top_field: "top_logprobs",
            },
        }
    }
}

/// The points on which the APIs differ in what a setting means or is called.
#[derive(Clone, Copy)]
pub struct ApiRules {
    pub frequency_penalty: fn(f32) -> FrequencyPenalty,
    /// Whether the text ends with its stop string, or before it, unless the request says.
    pub keep_stop: bool,
    /// A length that does not fit is cut to the room left, if this many tokens fit.
    pub clip_length_from: usize,
    /// Whether it is cut however little room is left. Agents ask for their own maker's longest reply every time.
    pub clips_any_length: bool,
    /// The smallest `max_tokens` that is allowed. With 0, a request may only have its prompt prefilled, to score it or
    /// to cache it.
    pub least_length: usize,
    pub input_field: &'static str,
    pub length_field: &'static str,
    pub choices_field: &'static str,
    pub top_field: &'static str,
}
