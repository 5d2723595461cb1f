//! One text to generate from, with its settings under vLLM's names or TensorRT-LLM's.

use penstock_protocol::Token;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::signature::{EXTRAS, TEXT};
use crate::error::{Error, refuse};
use crate::finish_reason::FinishReason;
use crate::grammar::{Constraint, StructuredOutputs};
use crate::http::Body;
use crate::service::unsupported::{Off, first_on};
use crate::service::{Generation, Input, OneOrMany, SamplingParams, Service, Settings, TruncationStrategy};

/// A back end's own name for a setting, and the usual one.
const SPELLINGS: [(&str, &str); 6] = [
    ("stop_words", "stop"),
    ("beam_width", "num_beams"),
    ("random_seed", "seed"),
    ("min_length", "min_new_tokens"),
    ("max_new_tokens", "max_tokens"),
    ("lora_name", "adapter_id"),
];

/// Clients send them turned off, which is all that they may be.
const UNSUPPORTED: &[(&str, Off)] = &[
    ("bad_words", Off::Empty),
    ("stop_token_ids", Off::Empty),
    ("n", Off::Number(1.0)),
    ("best_of", Off::Number(1.0)),
    ("num_return_sequences", Off::Number(1.0)),
    ("use_beam_search", Off::Empty),
    ("guided_decoding", Off::Empty),
    ("image", Off::Empty),
    ("embedding_bias_words", Off::Empty),
    ("embedding_bias_weights", Off::Empty),
    ("decoder_text_input", Off::Empty),
    ("logprobs", Off::Empty),
    ("prompt_logprobs", Off::Empty),
    ("return_logprobs", Off::Empty),
    ("return_cumulative_logprob", Off::Empty),
    ("return_log_probs", Off::Empty),
    ("return_context_logits", Off::Empty),
    ("return_generation_logits", Off::Empty),
];

/// The settings whose strings are meant as strings.
const TEXTS: [&str; 8] = [TEXT, "adapter_id", "lora_name", "cache_salt", "stop", "stop_words", "src_lang", "tgt_lang"];

#[derive(Deserialize)]
struct Options {
    text_input: String,
    stream: Option<bool>,
    exclude_input_in_output: Option<bool>,
    truncate: Option<usize>,
    truncation: Option<TruncationStrategy>,
    end_id: Option<i64>,
    structured_outputs: Option<StructuredOutputs>,
}

pub(super) struct Prompt {
    text: String,
    settings: Settings,
    pub(super) streams: bool,
    echoes: bool,
    /// For each of the [`EXTRAS`], whether it is asked for.
    pub(super) extras: [bool; 3],
    /// Those of the [`SPELLINGS`] that it used, for its errors.
    spellings: Vec<(&'static str, &'static str)>,
}

/// An output, or what a stream adds to one.
pub(super) struct Generated {
    pub(super) text: String,
    pub(super) finish_reason: Option<&'static str>,
    pub(super) input_tokens: usize,
    pub(super) output_tokens: usize,
}

pub(super) fn is_unsupported(name: &str) -> bool {
    UNSUPPORTED.iter().any(|&(unsupported, _)| unsupported == name)
}

impl Prompt {
    pub(super) fn read(service: &Service, mut fields: Map<String, Value>) -> Result<Self, Error> {
        let sampling = Map::from_iter(fields.remove_entry("sampling_parameters"));
        let sampling = Body::from(given(sampling)).section("sampling_parameters")?.map(Body::into_fields);
        let (layers, mut fields, mut spellings) = ([fields, sampling.unwrap_or_default()], Map::new(), Vec::new());
        for mut layer in layers.map(given) {
            spellings.retain(|&(_, usual)| !layer.contains_key(usual));
            for (own, usual) in SPELLINGS {
                if let Some(value) = layer.remove(own) {
                    layer.insert(usual.into(), value);
                    spellings.retain(|&(_, other)| other != usual);
                    spellings.push((own, usual));
                }
            }
            fields.extend(layer);
        }
        let read = Self::read_usual(service, fields).map_err(|error| respell(error, &spellings));
        Ok(Self { spellings, ..read? })
    }

    fn read_usual(service: &Service, fields: Map<String, Value>) -> Result<Self, Error> {
        if let Some(field) = first_on(&fields.clone().into(), UNSUPPORTED) {
            return Err(Error::unsupported(field));
        }
        let body = Body::from(fields);
        let (options, mut params): (Options, _) = (body.parse()?, body.params(&["structured_outputs", "truncate"])?);
        // These are the values with which TensorRT-LLM's clients say "off" and "greedy".
        let is_greedy = params.top_k == Some(1) || params.top_k == Some(0) && params.top_p == Some(0.0);
        params.do_sample = params.do_sample.or(is_greedy.then_some(false));
        params.top_p = params.top_p.filter(|&share| share != 0.0);
        // They also send a temperature of 1 with their beams.
        if params.num_beams.is_some_and(|beams| beams > 1) && !params.shapes_sampling() {
            params.do_sample.get_or_insert(false);
        }
        options.end_id.into_iter().try_for_each(|id| end_with(service, id, &mut params))?;

        let forms = options.structured_outputs.map(|it| it.constraints(["structured_outputs"; 4])).transpose()?;
        let settings = Settings {
            sample_by_default: false,
            truncate: options.truncate,
            truncates_to_fit: options.truncation.is_some_and(TruncationStrategy::is_on),
            constraint: Constraint::only(forms.into_iter().flatten())?,
            ..Settings::new(params, TEXT, "max_tokens")
        };
        Ok(Self {
            text: options.text_input,
            settings,
            streams: options.stream == Some(true),
            echoes: options.exclude_input_in_output != Some(true) && !service.has_encoder(),
            extras: EXTRAS.map(|(name, _)| body.first_on(&[&format!("return_{name}")]).is_some()),
            spellings: Vec::new(),
        })
    }

    pub(super) fn characters(&self) -> usize {
        self.text.chars().count()
    }

    pub(super) async fn start(self, service: &Service) -> Result<Generation, Error> {
        service.generate_one(Input::Text(self.text), self.settings).await.map_err(|it| respell(it, &self.spellings))
    }

    pub(super) async fn whole(self, service: &Service) -> Result<Generated, Error> {
        refuse("stream", self.streams.then_some(true), "false, except on generate_stream")?;
        let echo = if self.echoes { self.text.clone() } else { String::new() };
        let mut generation = self.start(service).await?;
        let output = generation.output().await?;
        Ok(Generated::new(&generation, echo + &output.text(), output.finish_reason()))
    }
}

impl Generated {
    pub(super) fn new(generation: &Generation, text: String, finish_reason: Option<FinishReason>) -> Self {
        let finish_reason =
            finish_reason.map(|finish_reason| if finish_reason == FinishReason::Length { "length" } else { "stop" });
        Self { text, finish_reason, input_tokens: generation.input_tokens, output_tokens: generation.output_tokens }
    }
}

/// Whether a value is one with which clients fill the settings that they do not use.
pub(super) fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}

fn given(mut fields: Map<String, Value>) -> Map<String, Value> {
    fields.iter_mut().for_each(unquote);
    fields.retain(|name, value| name == TEXT || !is_empty(value));
    fields
}

/// A parameter can only be a scalar, and vLLM's own example writes even its numbers as strings.
fn unquote((name, value): (&String, &mut Value)) {
    match value {
        Value::String(text) if !TEXTS.contains(&name.as_str()) => {
            let read = serde_json::from_str(text).or_else(|_| text.to_lowercase().parse().map(Value::Bool));
            *value = if text.is_empty() { Value::Null } else { read.unwrap_or_else(|_| text.as_str().into()) };
        }
        Value::Array(one) if name == TEXT && one.len() == 1 => *value = one.remove(0),
        Value::Array(words) => words.retain(|word| word != ""),
        _ => {}
    }
}

fn respell(error: Error, spellings: &[(&'static str, &str)]) -> Error {
    spellings.iter().fold(error, |error, (own, usual)| error.renaming(usual, own))
}

/// TensorRT-LLM's `end_id`, where −1 is none.
fn end_with(service: &Service, id: i64, params: &mut SamplingParams) -> Result<(), Error> {
    let (tokenizer, own) = (&service.validator.tokenizer, &service.validator.defaults.end_tokens);
    match Token::try_from(id) {
        _ if id == -1 => params.ignore_eos = Some(true),
        Ok(token) if own.contains(&token) => {}
        Ok(token) if tokenizer.is_special(token) => {
            let stops = OneOrMany::list(params.stop.take()).into_iter().chain([tokenizer.text_of(token)?]);
            params.stop = Some(OneOrMany::Many(stops.collect()));
        }
        _ => return Err(Error::invalid("end_id", format!("must be a special token, such as {own:?}. Given: {id}"))),
    }
    Ok(())
}
