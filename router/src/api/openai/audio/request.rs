//! The form of a transcription or a translation.

use serde::Deserialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::error::Error;
use crate::http::Body;
use crate::service::{LongFormRules, SamplingParams, SpeechOptions, Timestamps};

/// These stay text, whatever else they look like.
const TEXTS: [&str; 5] = ["cache_salt", "language", "model", "prompt", "response_format"];
/// A form repeats these for each item, usually with `[]` after the name.
const LISTS: [&str; 3] = ["bad_words", "allowed_token_ids", "timestamp_granularities"];
/// What OpenAI's other models, vLLM or the routes for text take, and would change a transcript.
const UNSUPPORTED: [&str; 20] = [
    "beam_size",
    "chunking_strategy",
    "eos_token_id",
    "forced_bos_token_id",
    "hotwords",
    "ignore_eos",
    "include",
    "keywords",
    "known_speaker_names",
    "known_speaker_references",
    "languages",
    "src_lang",
    "stop",
    "stop_sequence",
    "stop_sequences",
    "stop_strings",
    "stop_token_ids",
    "tgt_lang",
    "to_language",
    "vad_filter",
];

#[derive(Deserialize, ToSchema)]
pub(super) struct AudioForm {
    /// The recording: WAV, FLAC, MP3, M4A, Ogg or WebM.
    #[expect(dead_code, reason = "it is read before the other fields, and stands here for the OpenAPI document")]
    #[schema(value_type = String, format = Binary, required = true)]
    file: Option<()>,
    pub(super) model: Option<String>,
    /// The language of the speech, as a code such as `en` or a name. Without it, the model detects it.
    language: Option<String>,
    /// Text that the speech is taken to follow. Only its last 223 tokens are read.
    prompt: Option<String>,
    #[serde(default)]
    pub(super) response_format: ResponseFormat,
    /// It needs `verbose_json`, which always has segments.
    #[serde(default)]
    timestamp_granularities: Vec<Granularity>,
    /// It needs `json` or `text`.
    #[serde(default)]
    pub(super) stream: bool,
    #[serde(flatten)]
    rules: LongFormRules,
    #[serde(flatten)]
    params: SamplingParams,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = AudioResponseFormat)]
pub(super) enum ResponseFormat {
    #[default]
    Json,
    VerboseJson,
    Text,
    Srt,
    Vtt,
}

#[derive(PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Granularity {
    Segment,
    Word,
}

impl AudioForm {
    pub(super) fn read(fields: Vec<(String, String)>) -> Result<Self, Error> {
        let mut all = Map::new();
        // An HTML form sends the fields that were left blank, and chunking is automatic anyway.
        let is_given =
            |(name, text): &(String, String)| !(text.is_empty() || name == "chunking_strategy" && text == "auto");
        for (name, text) in fields.into_iter().filter(is_given) {
            let name = name.split('[').next().unwrap_or_default();
            let value = match text.trim() {
                _ if TEXTS.contains(&name) => text.into(),
                "True" => true.into(),
                "False" => false.into(),
                trimmed => serde_json::from_str(trimmed).unwrap_or_else(|_| trimmed.into()),
            };
            match all
                .entry(name)
                .or_insert_with(|| if LISTS.contains(&name) { Value::Array(Vec::new()) } else { Value::Null })
            {
                Value::Array(items) => items.extend(if let Value::Array(more) = value { more } else { vec![value] }),
                other => *other = value,
            }
        }
        let body = Body::from(all);
        if let Some(field) = body.first_on(&UNSUPPORTED) {
            return Err(Error::unsupported(field));
        }
        // Parsed by themselves, these give errors that name their fields.
        let (params, rules) = (body.params(&["response_format"])?, body.parse()?);
        Ok(Self { params, rules, ..body.parse()? })
    }

    pub(super) fn options(self, translates: bool, most_seconds: Option<f64>) -> Result<SpeechOptions, Error> {
        let Self { language, prompt, response_format, timestamp_granularities, stream, rules, params, .. } = self;
        let timestamps = match response_format {
            ResponseFormat::VerboseJson if timestamp_granularities.contains(&Granularity::Word) => Timestamps::Words,
            _ if timestamp_granularities.contains(&Granularity::Word) => {
                return Err(Error::invalid("timestamp_granularities", "needs `response_format` to be verbose_json"));
            }
            ResponseFormat::Json | ResponseFormat::Text => Timestamps::None,
            ResponseFormat::VerboseJson | ResponseFormat::Srt | ResponseFormat::Vtt => Timestamps::Segments,
        };
        if stream && timestamps != Timestamps::None {
            return Err(Error::invalid(
                "stream",
                "needs `response_format` to be json or text, as its events have no times",
            ));
        }
        Ok(SpeechOptions { translates, language, prompt, timestamps, rules, most_seconds, params })
    }
}
