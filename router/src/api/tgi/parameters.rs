//! A TGI request, and the rules that TGI adds to those of every API.

use std::iter::repeat_n;

use penstock_protocol::FrequencyPenalty;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::{Error, require};
use crate::grammar::Format;
use crate::http::Body;
use crate::service::{ApiRules, GenerationRequest, Input, SamplingParams, Service, Settings, TruncationStrategy};

const OWN_FIELDS: &[&str] =
    &["best_of", "decoder_input_details", "grammar", "return_full_text", "top_n_tokens", "truncate"];

/// The settings that people most often put beside `inputs`, where TGI ignores them.
const OFTEN_MISPLACED: &[&str] = &[
    "do_sample",
    "max_new_tokens",
    "max_tokens",
    "num_beams",
    "repetition_penalty",
    "stop",
    "temperature",
    "top_k",
    "top_p",
];

const RULES: ApiRules = ApiRules {
    frequency_penalty: FrequencyPenalty::PerShare,
    keep_stop: true,
    // TGI generates in rounds of this many, and takes any length for which one round fits.
    clip_length_from: 1024,
    least_length: 1,
    waits_for_room: false,
    input_field: "inputs",
    length_field: "max_new_tokens",
    choices_field: "best_of",
    top_field: "top_n_tokens",
};

#[derive(Deserialize, ToSchema)]
pub(crate) struct GenerateBody {
    /// A server with --input-key also takes it under that name.
    pub(super) inputs: String,
    /// Where neither these nor the generation config say, a decoder is greedy with this field and samples without it.
    #[serde(default, deserialize_with = "read_later")]
    parameters: Option<Parameters>,
    /// The same as the field of this name in `parameters`.
    cache_salt: Option<String>,
    /// Read by `POST /` and `/invocations`.
    pub(super) stream: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    #[serde(flatten)]
    params: SamplingParams,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    form: Form,
}

#[derive(Default, Deserialize, ToSchema)]
struct Form {
    grammar: Option<Format>,
}

#[derive(Clone, Copy, Default, Deserialize, ToSchema)]
#[schema(as = TgiOptions)]
pub(super) struct Options {
    max_new_tokens: Option<usize>,
    /// Keep only this many of the input's last tokens.
    truncate: Option<usize>,
    /// Keep as many of the input's first tokens as fit.
    truncation: Option<TruncationStrategy>,
    best_of: Option<u32>,
    top_n_tokens: Option<usize>,
    pub(super) return_full_text: Option<bool>,
    pub(super) details: Option<bool>,
    pub(super) decoder_input_details: Option<bool>,
}

/// Serde forgets which field of a flattened struct was wrong, so [`GenerateBody::read`] reads each half by itself.
fn read_later<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<Parameters>, D::Error> {
    serde::de::IgnoredAny::deserialize(from).map(|_| None)
}

impl GenerateBody {
    pub(crate) fn read(body: Body, service: &Service) -> Result<Self, Error> {
        let body = body.or_text_under("inputs", service.input_key.as_deref())?;
        let section = body.section("parameters")?;
        // A record's own columns stand next to its input key, and may have any name.
        let is_lost = |name: &&&str| {
            service.input_key.is_none() && body.has(name) && !section.as_ref().is_some_and(|it| it.has(name))
        };
        if let Some(name) = OFTEN_MISPLACED.iter().find(is_lost).filter(|_| service.task().generates()) {
            return Err(Error::invalid(*name, "belongs in `parameters`, not beside `inputs`"));
        }
        let read = |section: Body| {
            let params = section.params(OWN_FIELDS)?;
            Ok::<_, Error>(Parameters { params, options: section.parse()?, form: section.parse()? })
        };
        Ok(Self { parameters: section.map(read).transpose()?, ..body.parse()? })
    }

    pub(super) fn options(&self) -> Options {
        self.parameters.as_ref().map(|parameters| parameters.options).unwrap_or_default()
    }

    /// Validates it, and generates nothing.
    pub(crate) fn check(self, service: &Service) -> Result<(), Error> {
        let GenerationRequest { inputs, settings } = self.into_requests(service, false, false)?.swap_remove(0);
        inputs.into_iter().try_for_each(|input| service.validator.validate(input, &settings).map(drop))
    }

    /// A request for each sequence of `best_of`, so that each has a seed that repeats it.
    pub(super) fn into_requests(
        self,
        service: &Service,
        streams: bool,
        waits_for_room: bool,
    ) -> Result<Vec<GenerationRequest>, Error> {
        let (sample_by_default, most) = (self.parameters.is_none(), service.most_choices());
        let Parameters { mut params, options, form } = self.parameters.unwrap_or_default();
        params.cache_salt = params.cache_salt.or(self.cache_salt);
        require("top_p", params.top_p, "above 0 and at most 1", |share| share > 0.0)?;
        require("typical_p", params.typical_p, "above 0 and at most 1", |share| share > 0.0)?;

        let several = options.best_of.filter(|&count| count > 1);
        // With `best_of`, TGI's client takes even a temperature of 1 as asking for sampling.
        let samples = params.shapes_sampling() || several.is_some() && params.temperature.is_some();
        let sample = match params.temperature {
            Some(0.0) => Some(false),
            _ => samples.then_some(true).or(params.do_sample),
        };
        let score_prompt = options.decoder_input_details == Some(true);
        require("decoder_input_details", Some(score_prompt), "false in a stream", |on| !(on && streams))?;
        require("best_of", several, "1 in a stream", |_| !streams)?;
        require("best_of", several, "1 without sampling", |_| {
            sample.or(service.validator.defaults.params.do_sample) == Some(true)
        })?;
        require("best_of", several, "1 with a `seed`", |_| params.seed.is_none())?;
        let count = options.best_of.unwrap_or(1) as usize;
        require("best_of", Some(count), format_args!("from 1 to {most}"), |count| (1..=most).contains(&count))?;
        let settings = Settings {
            max_new_tokens: options.max_new_tokens.or(params.length),
            params,
            sample,
            sample_by_default,
            truncate: options.truncate,
            truncates_to_fit: options.truncation.is_some_and(TruncationStrategy::is_on),
            choices: 1,
            top: options.top_n_tokens.unwrap_or(0),
            logprobs_before_cuts: false,
            score_prompt,
            constraint: form.grammar.map(|grammar| grammar.constraint("grammar")).transpose()?.flatten(),
            rules: ApiRules { waits_for_room, ..RULES },
        };
        let request = |settings| GenerationRequest { inputs: vec![Input::Text(self.inputs.clone())], settings };
        Ok(repeat_n(settings, count).map(request).collect())
    }
}
