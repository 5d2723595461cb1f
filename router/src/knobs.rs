//! The decoding settings that every dialect and `generation_config.json` spell alike.

use std::collections::BTreeMap;

use penstock_protocol::Token;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::Error;

#[derive(Clone, Debug, Default, Deserialize, ToSchema)]
pub(crate) struct Knobs {
    pub(crate) do_sample: Option<bool>,
    #[schema(minimum = 0)]
    pub(crate) temperature: Option<f32>,
    /// Zero and −1 turn it off.
    #[schema(minimum = -1)]
    pub(crate) top_k: Option<i64>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) top_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) min_p: Option<f32>,
    #[schema(minimum = 0, maximum = 1)]
    pub(crate) typical_p: Option<f32>,
    /// Of 64 bits, signed or not.
    #[schema(value_type = Option<i128>)]
    pub(crate) seed: Option<Seed>,
    #[schema(minimum = 0.000001, maximum = 1000000)]
    pub(crate) repetition_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub(crate) frequency_penalty: Option<f32>,
    #[schema(minimum = -2, maximum = 2)]
    pub(crate) presence_penalty: Option<f32>,
    pub(crate) logit_bias: Option<LogitBias>,
    pub(crate) stop: Option<OneOrMany<String>>,
    /// More stop strings, under Anthropic's name and transformers' two.
    pub(crate) stop_sequences: Option<OneOrMany<String>>,
    pub(crate) stop_strings: Option<OneOrMany<String>>,
    pub(crate) stop_sequence: Option<OneOrMany<String>>,
    /// Whether the text ends with its stop string or stop token. Only on TGI's routes it does by default.
    pub(crate) include_stop_str_in_output: Option<bool>,
    /// Tokens that end the output, beside the model's end tokens.
    pub(crate) stop_token_ids: Option<Vec<u32>>,
    /// Takes the place of the model's end tokens.
    pub(crate) eos_token_id: Option<OneOrMany<u32>>,
    /// Go on past the model's end tokens.
    pub(crate) ignore_eos: Option<bool>,
    #[schema(minimum = 1)]
    pub(crate) num_beams: Option<usize>,
    #[schema(minimum = -10, maximum = 10)]
    pub(crate) length_penalty: Option<f32>,
    pub(crate) early_stopping: Option<EarlyStopping>,
    pub(crate) no_repeat_ngram_size: Option<usize>,
    /// Counts the prompt, or an encoder-decoder's start token. `min_new_tokens` overrides it.
    pub(crate) min_length: Option<usize>,
    pub(crate) min_new_tokens: Option<usize>,
    /// As `min_new_tokens`, and no stop string counts within so many tokens.
    pub(crate) min_tokens: Option<usize>,
    /// The token that follows a start token.
    #[schema(value_type = Option<u32>)]
    pub(crate) forced_bos_token_id: Option<Token>,
    /// The last token of an output that reaches its length limit.
    pub(crate) forced_eos_token_id: Option<OneOrMany<u32>>,
    /// The language of the input, for a multilingual encoder-decoder, in the model's code: `en_XX`, `eng_Latn`, `en`.
    pub(crate) src_lang: Option<String>,
    /// The language of the output, likewise.
    pub(crate) tgt_lang: Option<String>,
    /// Whether the tokenizer puts its BOS and EOS around the input. By default it does, unless a template wrote that.
    pub(crate) add_special_tokens: Option<bool>,
    /// Keep only this many of the input's tokens, or with −1 as many as fit.
    #[schema(minimum = -1)]
    pub(crate) truncate_prompt_tokens: Option<i64>,
    /// The side that `truncate_prompt_tokens` cuts, which is the left by default.
    pub(crate) truncation_side: Option<Side>,
    /// With false, the text has the special tokens that the model writes.
    pub(crate) skip_special_tokens: Option<bool>,
    /// Takes the place of the tokenizer's own setting.
    pub(crate) clean_up_tokenization_spaces: Option<bool>,
    /// Only requests with the same salt share the prefix cache.
    #[schema(min_length = 1, max_length = 1024)]
    pub(crate) cache_salt: Option<String>,
    /// The longest output, under whichever dialect's name for it.
    #[serde(skip)]
    pub(crate) length: Option<usize>,
}

/// Each dialect's name for the longest output. Any route takes any of them.
#[derive(Deserialize)]
pub(crate) struct Lengths {
    max_completion_tokens: Option<usize>,
    max_tokens: Option<usize>,
    max_output_tokens: Option<usize>,
    max_new_tokens: Option<usize>,
}

impl Lengths {
    pub(crate) fn agreed(self) -> Result<Option<usize>, Error> {
        // OpenAI's newer name overrides its older one.
        let openai = self
            .max_completion_tokens
            .map_or(("max_tokens", self.max_tokens), |it| ("max_completion_tokens", Some(it)));
        let all = [("max_new_tokens", self.max_new_tokens), ("max_output_tokens", self.max_output_tokens), openai];
        let mut given = all.into_iter().filter_map(|(name, length)| Some((name, length?)));
        let Some((first, length)) = given.next() else { return Ok(None) };
        match given.find(|&(_, other)| other != length) {
            Some((name, other)) => {
                Err(Error::invalid(name, format!("is {other}, and `{first}` is {length}; give one")))
            }
            None => Ok(Some(length)),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = TruncationSide)]
pub(crate) enum Side {
    Left,
    Right,
}

impl Knobs {
    /// Whether it sets something that only a draw would use.
    pub(crate) fn shapes_a_draw(&self) -> bool {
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

    /// Fills what `self` leaves out of its sampling from a model's defaults.
    pub(crate) fn or(self, defaults: &Knobs) -> Knobs {
        // A request's own minimum, in any spelling, replaces the model's in all.
        let min_new_tokens = defaults.min_new_tokens.filter(|_| self.min_length.is_none());
        Knobs {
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
pub(crate) enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<T> OneOrMany<T> {
    pub(crate) fn list(value: Option<Self>) -> Vec<T> {
        match value {
            None => Vec::new(),
            Some(Self::One(value)) => vec![value],
            Some(Self::Many(values)) => values,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
pub(crate) enum Seed {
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
pub(crate) enum LogitBias {
    ByToken(BTreeMap<String, f32>),
    /// TGI's clients send this form, which names no token. As in TGI, it has no effect.
    List(#[expect(dead_code)] Vec<f32>),
}

/// The `truncation` of transformers' pipelines.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true or false")]
pub(crate) enum Cut {
    Switch(bool),
    Named(CutName),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CutName {
    LongestFirst,
    OnlyFirst,
    DoNotTruncate,
}

impl Cut {
    pub(crate) fn is_on(self) -> bool {
        !matches!(self, Self::Switch(false) | Self::Named(CutName::DoNotTruncate))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true, false or \"never\"")]
pub(crate) enum EarlyStopping {
    Switch(bool),
    Never(Never),
}

#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Never {
    Never,
}
