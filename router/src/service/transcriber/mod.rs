//! What the router must know of a Whisper model: its special tokens, its languages and its own defaults.

mod languages;
mod room;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use penstock_audio::WindowShape;
use penstock_protocol::{LoadError, TimestampRules, Token};
use penstock_tokenizer::Tokenizer;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

pub use self::languages::Language;
pub(crate) use self::room::WindowRoom;
use crate::error::Error;
use crate::service::defaults::{Defaults, invalid, parse};

/// A vocabulary of this size or more has tokens for languages that the model was trained on.
const MULTILINGUAL_VOCABULARY: usize = 51_865;

/// The sizes that the model's `config.json` gives.
#[derive(Clone, Copy, Debug)]
pub struct SpeechModel {
    pub window: WindowShape,
    pub vocabulary: usize,
    pub decoder_layers: usize,
    pub decoder_heads: usize,
    pub median_filter_width: usize,
}

/// Transformers' rules for a window whose text is in doubt.
#[derive(Clone, Copy, Debug, Default, Deserialize, ToSchema)]
pub struct LongFormRules {
    /// A window whose tokens compress by more than this is decoded again at a higher temperature.
    pub compression_ratio_threshold: Option<f32>,
    /// So is one whose mean logprob is lower than this.
    pub logprob_threshold: Option<f32>,
    /// Such a window is taken for silence instead if the model's chance of no speech is higher than this.
    pub no_speech_threshold: Option<f32>,
    /// Whether a window's prompt is the text before it.
    #[serde(alias = "condition_on_previous_text")]
    pub condition_on_prev_tokens: Option<bool>,
}

impl LongFormRules {
    /// The values that transformers' documentation gives for long-form transcription.
    pub(crate) const USUAL: Self = Self {
        compression_ratio_threshold: Some(1.35),
        logprob_threshold: Some(-1.0),
        no_speech_threshold: Some(0.6),
        condition_on_prev_tokens: Some(false),
    };

    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            compression_ratio_threshold: self.compression_ratio_threshold.or(other.compression_ratio_threshold),
            logprob_threshold: self.logprob_threshold.or(other.logprob_threshold),
            no_speech_threshold: self.no_speech_threshold.or(other.no_speech_threshold),
            condition_on_prev_tokens: self.condition_on_prev_tokens.or(other.condition_on_prev_tokens),
        }
    }
}

/// Whisper's own fields of a generation config. Early fine-tunes lack most, and their tokenizers then say.
#[derive(Deserialize)]
struct Saved {
    is_multilingual: Option<bool>,
    lang_to_id: Option<BTreeMap<String, Token>>,
    task_to_id: Option<BTreeMap<String, Token>>,
    no_timestamps_token_id: Option<Token>,
    prev_sot_token_id: Option<Token>,
    max_initial_timestamp_index: Option<u32>,
    alignment_heads: Option<Vec<[usize; 2]>>,
    language: Option<String>,
    forced_decoder_ids: Option<Vec<(usize, Option<Token>)>>,
    return_timestamps: Option<bool>,
}

#[derive(Debug)]
pub struct Transcriber {
    pub(crate) model: SpeechModel,
    pub(crate) start: Token,
    /// The token that puts earlier text before the start.
    pub(crate) previous: Token,
    /// The tokens that ask to transcribe and to translate. An English-only model takes neither.
    pub(crate) tasks: Option<[Token; 2]>,
    pub(crate) timestamps: TimestampRules,
    pub languages: Vec<Language>,
    /// The language of a request that names none. Without it, that is detected.
    pub(crate) language: Option<Language>,
    pub(crate) always_has_timestamps: bool,
    /// It is empty if the model names none, or any that it does not have.
    pub(crate) alignment_heads: Vec<[usize; 2]>,
    pub(crate) rules: LongFormRules,
    /// There is one for each API key, so that none waits behind another's recordings.
    pub(crate) rooms: Mutex<HashMap<u64, Arc<WindowRoom>>>,
}

impl Transcriber {
    /// The fields of a generation config that it reads from [`Defaults::speech`].
    pub const FIELDS: [&str; 14] = [
        "alignment_heads",
        "compression_ratio_threshold",
        "condition_on_prev_tokens",
        "forced_decoder_ids",
        "is_multilingual",
        "lang_to_id",
        "language",
        "logprob_threshold",
        "max_initial_timestamp_index",
        "no_speech_threshold",
        "no_timestamps_token_id",
        "prev_sot_token_id",
        "return_timestamps",
        "task_to_id",
    ];

    pub fn read(model: SpeechModel, defaults: &Defaults, tokenizer: &Tokenizer) -> Result<Self, LoadError> {
        let (origin, fields) = (&defaults.origin, Value::Object(defaults.speech.clone()));
        let saved: Saved = parse(origin, &fields)?;
        let token = |field: &str, given: Option<Token>, text: &str| match given.or_else(|| tokenizer.id_of(text)) {
            Some(token) if (1..model.vocabulary).contains(&(token as usize)) => Ok(token),
            Some(token) => Err(invalid(origin, format_args!("`{field}` has {token}, which is not the model's {text}"))),
            None => Err(LoadError::new(
                format!("{origin} has no `{field}`, and the tokenizer has no {text}"),
                "Copy the generation config and the tokenizer's files from the Whisper model that was fine-tuned.",
            )),
        };
        let (mut tasks, mut languages) = (None, vec![Language { code: "en".into(), token: None }]);
        let has_languages = saved.lang_to_id.is_some() || model.vocabulary >= MULTILINGUAL_VOCABULARY;
        if saved.is_multilingual.unwrap_or(has_languages) {
            let task = |name: &str| {
                token(
                    "task_to_id",
                    saved.task_to_id.as_ref().and_then(|it| it.get(name).copied()),
                    &format!("<|{name}|>"),
                )
            };
            let spelled = languages::codes().map(|code| format!("<|{code}|>"));
            let in_tokenizer = || spelled.filter_map(|text| tokenizer.id_of(&text).map(|id| (text, id))).collect();
            let language = |(text, id): (String, Token)| {
                let token = Some(token("lang_to_id", Some(id), &text)?);
                Ok(Language { code: text.trim_start_matches("<|").trim_end_matches("|>").into(), token })
            };
            tasks = Some([task("transcribe")?, task("translate")?]);
            languages =
                saved.lang_to_id.unwrap_or_else(in_tokenizer).into_iter().map(language).collect::<Result<_, _>>()?;
            if languages.is_empty() {
                return Err(invalid(origin, "`lang_to_id` names no language"));
            }
        }
        let forced = saved.forced_decoder_ids.iter().flatten().find_map(|&(place, token)| token.filter(|_| place == 1));
        let language = match &saved.language {
            _ if tasks.is_none() => languages.first(),
            Some(name) => Some(languages::find(&languages, name).ok_or_else(|| {
                invalid(origin, format_args!("`language` is {name:.80?}, which is none of the model's"))
            })?),
            None => languages.iter().find(|language| language.token == forced),
        };
        let has_head = |&[layer, head]: &[usize; 2]| layer < model.decoder_layers && head < model.decoder_heads;
        Ok(Self {
            start: token("decoder_start_token_id", defaults.start_token, "<|startoftranscript|>")?,
            previous: token("prev_sot_token_id", saved.prev_sot_token_id, "<|startofprev|>")?,
            timestamps: TimestampRules {
                end: token("eos_token_id", defaults.end_tokens.first().copied(), "<|endoftext|>")?,
                first: token("no_timestamps_token_id", saved.no_timestamps_token_id, "<|notimestamps|>")? + 1,
                latest_start: saved.max_initial_timestamp_index,
            },
            language: language.cloned(),
            always_has_timestamps: saved.return_timestamps == Some(true),
            alignment_heads: saved.alignment_heads.filter(|heads| heads.iter().all(has_head)).unwrap_or_default(),
            rules: parse(origin, &fields)?,
            rooms: Mutex::default(),
            model,
            tasks,
            languages,
        })
    }

    pub(crate) fn no_timestamps(&self) -> Token {
        self.timestamps.first - 1
    }

    pub(crate) fn no_speech(&self) -> Token {
        self.timestamps.first - 2
    }

    /// The language that a request has `asked` for, or else the model's own, if it has one.
    pub(crate) fn language(&self, asked: Option<&str>) -> Result<Option<Language>, Error> {
        let Some(asked) = asked.filter(|asked| !asked.is_empty()) else { return Ok(self.language.clone()) };
        if asked == "auto" {
            return Ok(self.language.clone().filter(|_| self.tasks.is_none()));
        }
        languages::find(&self.languages, asked).cloned().map(Some).ok_or_else(|| {
            let codes = Vec::from_iter(self.languages.iter().map(|language| &*language.code)).join(", ");
            // `Error::invalid` would cut the list of codes short.
            Error::Invalid { field: "language".into(), reason: format!("is {asked:.40?}, and this model has {codes}") }
        })
    }
}
