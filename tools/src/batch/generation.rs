//! The sampling and generation flags, which hold for every record.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::Path;

use clap::Args;
use penstock_protocol::{FrequencyPenalty, LoadError};
use penstock_router::service::{Error, Format, SamplingParams, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::speech::SpeechFlags;

/// The fields of a request. One that a flag sets has that flag's name.
pub type Fields = Map<String, Value>;

pub const SAMPLING_FIELDS: &[&str] = &["do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"];
const TRUNCATION_FIELDS: [&str; 2] = ["truncate", "truncation"];
const CHECKED: &str = "the flags' parsers have checked their types";

#[derive(Args, Serialize)]
pub struct GenerationFlags {
    /// The most tokens to generate [default: the generation config's, or the rest of the context].
    #[arg(long, alias = "max-tokens")]
    max_new_tokens: Option<NonZeroUsize>,
    /// The fewest tokens to generate.
    #[arg(long)]
    min_new_tokens: Option<usize>,
    /// Keep generating past the model's end-of-sequence tokens.
    #[arg(long)]
    ignore_eos: bool,
    /// End the output before this text. It may be given several times.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Truncate the end of a text that is too long for the model.
    #[arg(long)]
    truncation: bool,
    /// Keep only this many of a text's last tokens.
    #[arg(long, value_name = "TOKENS", conflicts_with = "truncation")]
    truncate: Option<NonZeroUsize>,
    /// Use beam search with this many beams.
    #[arg(long)]
    num_beams: Option<NonZeroUsize>,
    /// Above 0, beams favour longer outputs.
    #[arg(long, value_parser = within(-10.0..=10.0), allow_negative_numbers = true)]
    length_penalty: Option<f64>,
    /// When a beam search ends, as in transformers.
    #[arg(long, num_args = 0..=1, default_missing_value = "true", value_parser = ["true", "false", "never"])]
    early_stopping: Option<String>,
    /// Sample each token. A temperature implies it, and so do --top-k, --top-p, --min-p and --typical-p.
    #[arg(long, num_args = 0..=1, default_missing_value = "true")]
    do_sample: Option<bool>,
    /// The sampling temperature; 0 is greedy decoding.
    #[arg(long, value_parser = within(0.0..=1e6))]
    temperature: Option<f64>,
    /// Sample from this many of the likeliest tokens.
    #[arg(long)]
    top_k: Option<u32>,
    /// Sample from the likeliest tokens whose probabilities add up to this (nucleus sampling).
    #[arg(long, value_parser = within(0.0..=1.0))]
    top_p: Option<f64>,
    /// Sample from the tokens that have at least this fraction of the likeliest one's probability.
    #[arg(long, value_parser = within(0.0..=1.0))]
    min_p: Option<f64>,
    /// Sample from the most typical tokens whose probabilities add up to this.
    #[arg(long, value_parser = within(0.0..=1.0))]
    typical_p: Option<f64>,
    /// Each record's seed is derived from this one and the record's position in the input.
    #[arg(long, default_value = "0")]
    #[serde(skip)]
    seed: u64,
    /// Above 1, a token that has occurred is less likely.
    #[arg(long, value_parser = within(1e-6..=1e6))]
    repetition_penalty: Option<f64>,
    /// Above 0, a token is less likely the more often it has occurred.
    #[arg(long, value_parser = within(-2.0..=2.0), allow_negative_numbers = true)]
    frequency_penalty: Option<f64>,
    /// Above 0, a token that the output has is less likely.
    #[arg(long, value_parser = within(-2.0..=2.0), allow_negative_numbers = true)]
    presence_penalty: Option<f64>,
    /// No n-gram of this many tokens may occur twice.
    #[arg(long)]
    no_repeat_ngram_size: Option<usize>,
    /// The adapter to generate with, among those that the flags name. A line of an OpenAI batch file has its `model`.
    #[arg(long, value_name = "NAME")]
    adapter_id: Option<String>,
    /// The language of the input, in a multilingual model's own code.
    #[arg(long)]
    src_lang: Option<String>,
    /// The language of the output.
    #[arg(long)]
    tgt_lang: Option<String>,
    /// A JSON Schema that each output must match, or a file that holds one.
    #[arg(long, value_name = "SCHEMA", group = "form")]
    #[serde(skip)]
    json_schema: Option<String>,
    /// A regular expression that each output must match.
    #[arg(long, group = "form", allow_hyphen_values = true)]
    #[serde(skip)]
    regex: Option<String>,
    /// One of the texts that an output must be. Repeat it for each choice.
    #[arg(long, value_name = "TEXT", group = "form")]
    #[serde(skip)]
    choice: Vec<String>,
    #[command(flatten)]
    #[serde(flatten)]
    speech: SpeechFlags,
}

pub struct Generation {
    /// They are named as the parameters of `/generate` are.
    pub fields: Fields,
    pub seed: u64,
}

impl GenerationFlags {
    pub fn read(&self) -> Result<Generation, LoadError> {
        let Value::Object(mut fields) = json!(self) else { unreachable!("a struct is an object") };
        let is_unset = |name: &str, it: &Value| it.is_null() || *it == json!([]) || *it == false && name != "do_sample";
        fields.retain(|name, value| !is_unset(name, value));
        if let Some(switch) = self.early_stopping.as_ref().and_then(|it| it.parse::<bool>().ok()) {
            fields["early_stopping"] = switch.into();
        }
        fields.extend(self.grammar()?.map(|grammar| ("grammar".into(), grammar)));
        let sample = text_settings(SamplingParams::deserialize(&fields).expect(CHECKED)).sample;
        if sample == Some(true) && self.num_beams.is_some_and(|beams| beams.get() > 1) {
            let remedy = "Leave out --num-beams, or --do-sample, --temperature and the other sampling flags.";
            return Err(LoadError::new("beams cannot sample", remedy));
        }
        if sample == Some(false) {
            fields.retain(|name, _| !SAMPLING_FIELDS.contains(&name.as_str()));
        }
        fields.extend(sample.map(|sample| ("do_sample".into(), sample.into())));
        Ok(Generation { fields, seed: self.seed })
    }

    fn grammar(&self) -> Result<Option<Value>, LoadError> {
        let schema = |given: &str| match given.trim_start().starts_with('{') {
            true => serde_json::from_str(given).map_err(|error| error.to_string()),
            false => penstock_files::read_json::<Value>(Path::new(given)).map_err(|error| error.cause),
        };
        let schema = self.json_schema.as_deref().map(schema).transpose().map_err(|why| {
            LoadError::new(format!("--json-schema is not valid: {why}"), "Give it a schema, or a file that holds one.")
        })?;
        let all = [
            ("json", schema),
            ("regex", self.regex.as_ref().map(|pattern| json!(pattern))),
            ("choice", (!self.choice.is_empty()).then(|| json!(self.choice))),
        ];
        Ok(all.into_iter().find_map(|(kind, value)| Some(json!({"type": kind, "value": value?}))))
    }
}

impl Generation {
    /// The field that asks for truncation, which applies only to plain texts.
    pub fn truncation_field(&self) -> Option<&'static str> {
        TRUNCATION_FIELDS.into_iter().find(|&name| self.fields.contains_key(name))
    }

    /// The settings of every plain text, without its seed.
    pub fn settings(&self) -> Result<Settings, Error> {
        let count = |name: &str| Some(self.fields.get(name)?.as_u64()? as usize);
        let params = SamplingParams::deserialize(&self.fields).expect(CHECKED);
        let grammar = self.fields.get("grammar").map(|grammar| Format::deserialize(grammar).expect(CHECKED));
        Ok(Settings {
            truncate: count("truncate"),
            truncates_to_fit: self.fields.contains_key("truncation"),
            constraint: grammar.map(|grammar| grammar.constraint("grammar")).transpose()?.flatten(),
            ..text_settings(params)
        })
    }

    /// The seed of the record with this `index`, so that identical records are still sampled differently.
    pub fn seed_for(&self, index: u64) -> u64 {
        let hash = blake3::hash([self.seed.to_le_bytes(), index.to_le_bytes()].as_flattened());
        u64::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
    }
}

/// A plain text is generated by TGI's rules for penalties and lengths, except that it ends before its stop string.
pub fn text_settings(params: SamplingParams) -> Settings {
    let mut settings = Settings { sample_by_default: false, ..Settings::new(params, "inputs", "max_new_tokens") };
    (settings.rules.frequency_penalty, settings.rules.clip_length_from) = (FrequencyPenalty::PerShare, 1024);
    settings
}

/// The flag that sets a field.
pub fn flag_of(field: &str) -> String {
    match field {
        "grammar" => "--json-schema, --regex or --choice".into(),
        _ => format!("--{}", field.replace('_', "-")),
    }
}

fn within(range: RangeInclusive<f64>) -> impl Fn(&str) -> Result<f64, String> + Clone {
    move |text| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("it must be a number from {} to {}", range.start(), range.end()))
    }
}
