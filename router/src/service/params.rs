//! The sampling parameters that every API and `generation_config.json` spell alike.

use std::collections::BTreeMap;

use penstock_protocol::Token;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::Error;

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub struct SamplingParams {
    /// By default the output may fill the context. On Anthropic's route, with 0 the prompt is only cached.
    pub max_tokens: Option<usize>,
    /// OpenAI's newer name of `max_tokens`, which overrides it.
    pub max_completion_tokens: Option<usize>,
    /// The same, under the Responses API's name and TGI's. Any route takes any of the four.
    pub max_output_tokens: Option<usize>,
    pub max_new_tokens: Option<usize>,
    pub do_sample: Option<bool>,
    #[schema(minimum = 0)]
    pub temperature: Option<f32>,
    /// Zero and −1 turn it off.
    #[schema(minimum = -1)]
    pub top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub top_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub min_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub typical_p: Option<f32>,
    /// A 64-bit integer, signed or not.
    #[schema(value_type = Option<i128>)]
    pub seed: Option<Seed>,
    #[schema(minimum = 0.000001, maximum = 1000000)]
    pub repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub presence_penalty: Option<f32>,
    pub logit_bias: Option<LogitBias>,
    /// The only tokens that may be generated. An empty list allows all.
    pub allowed_token_ids: Option<Vec<u32>>,
    /// Words whose tokens the output may not have, with or without a space before them.
    #[schema(max_items = 256)]
    pub bad_words: Option<Vec<String>>,
    pub stop: Option<OneOrMany<String>>,
    /// More stop strings, under Anthropic's name and transformers' two.
    pub stop_sequences: Option<OneOrMany<String>>,
    pub stop_strings: Option<OneOrMany<String>>,
    pub stop_sequence: Option<OneOrMany<String>>,
    /// Whether the text ends with its stop string or stop token. Only on TGI's routes it does by default.
    pub include_stop_str_in_output: Option<bool>,
    /// Tokens that end the output, beside the model's end tokens.
    pub stop_token_ids: Option<Vec<u32>>,
    /// Takes the place of the model's end tokens.
    pub eos_token_id: Option<OneOrMany<u32>>,
    /// Go on past the model's end tokens.
    pub ignore_eos: Option<bool>,
    #[schema(minimum = 1)]
    pub num_beams: Option<usize>,
    #[schema(minimum = -10, maximum = 10)]
    pub length_penalty: Option<f32>,
    pub early_stopping: Option<EarlyStopping>,
    pub no_repeat_ngram_size: Option<usize>,
    /// Counts the prompt, or an encoder-decoder's start token. `min_new_tokens` overrides it.
    pub min_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    /// As `min_new_tokens`, and no stop string counts within so many tokens.
    pub min_tokens: Option<usize>,
    /// In a chat, a thought that reaches this many tokens is closed, and the answer follows. −1 is no limit.
    #[schema(minimum = -1)]
    pub thinking_token_budget: Option<i64>,
    /// The token that follows a start token.
    #[schema(value_type = Option<u32>)]
    pub forced_bos_token_id: Option<Token>,
    /// The last token of an output that reaches its length limit.
    pub forced_eos_token_id: Option<OneOrMany<u32>>,
    /// The language of the input, for a multilingual encoder-decoder, in the model's code: `en_XX`, `eng_Latn`, `en`.
    pub src_lang: Option<String>,
    /// The language of the output, likewise.
    pub tgt_lang: Option<String>,
    /// Whether the tokenizer puts its BOS and EOS around the input. By default it does, unless a template wrote that.
    pub add_special_tokens: Option<bool>,
    /// Keep only this many of the input's tokens, or with −1 as many as fit.
    #[schema(minimum = -1)]
    pub truncate_prompt_tokens: Option<i64>,
    /// The side that `truncate_prompt_tokens` cuts, which is the left by default.
    pub truncation_side: Option<Side>,
    /// With false, the text has the special tokens that the model writes.
    pub skip_special_tokens: Option<bool>,
    /// Takes the place of the tokenizer's own setting.
    pub clean_up_tokenization_spaces: Option<bool>,
    /// Only requests with the same salt share the prefix cache.
    #[schema(min_length = 1, max_length = 1024)]
    pub cache_salt: Option<String>,
    /// The LoRA adapter to generate with, which `model` may name instead.
    pub adapter_id: Option<String>,
}

/// The end of a text that truncation removes.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

impl SamplingParams {
    /// The longest output under each name that it is given by.
    fn lengths(&self) -> impl Iterator<Item = (&'static str, usize)> {
        let openai = self.max_completion_tokens.map(|length| ("max_completion_tokens", Some(length)));
        let openai = openai.unwrap_or(("max_tokens", self.max_tokens));
        let all = [("max_new_tokens", self.max_new_tokens), ("max_output_tokens", self.max_output_tokens), openai];
        all.into_iter().filter_map(|(name, length)| Some((name, length?)))
    }

    pub(crate) fn length(&self) -> Option<usize> {
        self.lengths().next().map(|(_, length)| length)
    }

    pub(crate) fn check_lengths_agree(&self) -> Result<(), Error> {
        let Some((first, length)) = self.lengths().next() else { return Ok(()) };
        let Some((name, other)) = self.lengths().find(|&(_, other)| other != length) else { return Ok(()) };
        Err(Error::invalid(name, format!("is {other}, and `{first}` is {length}; give one")))
    }

    /// Whether it sets something that only sampling would use.
    pub(crate) fn shapes_sampling(&self) -> bool {
        self.temperature.is_some_and(|it| it != 1.0)
            || self.top_k.is_some_and(|it| it > 0)
            || self.top_p.is_some_and(|it| it < 1.0)
            || self.typical_p.is_some_and(|it| it < 1.0)
            || self.min_p.is_some_and(|it| it > 0.0)
    }

    /// The stop strings under all their names, unless it gives none of those.
    pub(crate) fn stops(&self) -> Option<Vec<String>> {
        let lists = [&self.stop, &self.stop_sequences, &self.stop_strings, &self.stop_sequence];
        let stops = lists.into_iter().flat_map(|list| OneOrMany::list(list.clone()));
        lists.iter().any(|list| list.is_some()).then(|| stops.filter(|stop| !stop.is_empty()).collect())
    }

    pub(crate) fn stops_at(&self, token: Token) -> bool {
        self.stop_token_ids.as_ref().is_some_and(|stops| stops.contains(&token))
    }

    /// Fills what `self` leaves out of its sampling from a model's defaults.
    pub(crate) fn or(self, defaults: &SamplingParams) -> SamplingParams {
        // A request's own minimum, in any spelling, replaces the model's in all.
        let min_new_tokens = defaults.min_new_tokens.filter(|_| self.min_length.is_none());
        SamplingParams {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            typical_p: self.typical_p.or(defaults.typical_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            frequency_penalty: self.frequency_penalty.or(defaults.frequency_penalty),
            presence_penalty: self.presence_penalty.or(defaults.presence_penalty),
            num_beams: self.num_beams.or(defaults.num_beams),
            length_penalty: self.length_penalty.or(defaults.length_penalty),
            early_stopping: self.early_stopping.or(defaults.early_stopping),
            no_repeat_ngram_size: self.no_repeat_ngram_size.or(defaults.no_repeat_ngram_size),
            min_length: self.min_length.or(defaults.min_length),
            min_new_tokens: self.min_new_tokens.max(self.min_tokens).or(min_new_tokens),
            forced_bos_token_id: self.forced_bos_token_id.or(defaults.forced_bos_token_id),
            forced_eos_token_id: self.forced_eos_token_id.or_else(|| defaults.forced_eos_token_id.clone()),
            ..self
        }
    }
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected one value of its type, or a list of them")]
pub enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub fn list(value: Option<Self>) -> Vec<T> {
        match value {
            None => Vec::new(),
            Some(Self::One(value)) => vec![value],
            Some(Self::Many(values)) => values,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
pub enum Seed {
    Unsigned(u64),
    Signed(i64),
}

impl From<Seed> for u64 {
    fn from(seed: Seed) -> u64 {
        match seed {
            Seed::Unsigned(seed) => seed,
            Seed::Signed(seed) => seed.cast_unsigned(),
        }
    }
}

#[derive(Clone, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected an object from token ids to numbers")]
pub enum LogitBias {
    ByToken(BTreeMap<String, f32>),
    /// TGI's clients send this form, which names no token. As in TGI, it has no effect.
    List(Vec<f32>),
}

/// The `truncation` of transformers' pipelines.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true or false")]
pub enum TruncationStrategy {
    Switch(bool),
    Named(StrategyName),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StrategyName {
    LongestFirst,
    OnlyFirst,
    DoNotTruncate,
}

impl TruncationStrategy {
    pub fn is_on(self) -> bool {
        !matches!(self, Self::Switch(false) | Self::Named(StrategyName::DoNotTruncate))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true, false or \"never\"")]
pub enum EarlyStopping {
    Switch(bool),
    Never(Never),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Never {
    Never,
}
