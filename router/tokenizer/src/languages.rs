//! How a multilingual model is told which language it reads and which it writes.

use std::collections::BTreeMap;

use penstock_protocol::{LoadError, Token};

use crate::class::Class;
use crate::model::Pipeline;
use crate::{Frame, TokenizerConfig};

/// A language code that the model does not take. The `reason` goes on from the name of the `field` that gave it.
#[derive(Debug)]
pub struct LanguageError {
    pub field: String,
    pub reason: String,
}

pub struct Languages {
    source: Source,
    pub target: Target,
    /// The `src_lang` and `tgt_lang` of the tokenizer's settings.
    pub default_source: Option<String>,
    pub default_target: Option<String>,
    tokens: BTreeMap<String, Token>,
}

/// Where the source's language goes, with the token that ends a text.
#[derive(Clone, Copy)]
enum Source {
    BeforeText { end: Token },
    AfterEnd { end: Token },
    Unmarked,
}

/// Where the target's language goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    FirstOutput,
    DecoderStart,
    BeforeSource,
}

impl Languages {
    /// Returns `None` unless the class is multilingual and the vocabulary has language tokens.
    pub(crate) fn find(settings: &TokenizerConfig, vocabulary: &Pipeline) -> Result<Option<Self>, LoadError> {
        let Some(class @ (Class::MBart | Class::MBart50 | Class::Nllb | Class::M2m100 | Class::Marian)) =
            settings.class
        else {
            return Ok(None);
        };
        // Codes are known by their shape, since a fine-tune may have added languages of its own.
        let candidates = match class {
            Class::Marian => vocabulary.get_vocab(true).into_iter().collect(),
            _ => vocabulary.get_added_tokens_decoder().into_iter().map(|(id, it)| (it.content, id)).collect::<Vec<_>>(),
        };
        let codes = candidates.iter().filter_map(|(token, id)| Some((code_in(class, token)?.to_owned(), *id)));
        let tokens: BTreeMap<_, _> = codes.collect();
        if tokens.is_empty() {
            return Ok(None);
        }

        let end = vocabulary.token_to_id(settings.required_token("eos_token")?);
        let end = end.ok_or_else(|| settings.fault("eos_token", "is not in the vocabulary"))?;
        let (source, target, english) = match class {
            Class::MBart => (Source::AfterEnd { end }, Target::DecoderStart, Some("en_XX")),
            Class::MBart50 => (Source::BeforeText { end }, Target::FirstOutput, Some("en_XX")),
            Class::Nllb if settings.flag("legacy_behaviour", false)? => {
                (Source::AfterEnd { end }, Target::FirstOutput, Some("eng_Latn"))
            }
            Class::Nllb => (Source::BeforeText { end }, Target::FirstOutput, Some("eng_Latn")),
            Class::M2m100 => (Source::BeforeText { end }, Target::FirstOutput, Some("en")),
            _ => (Source::Unmarked, Target::BeforeSource, None),
        };
        let mut languages = Self { source, target, default_source: None, default_target: None, tokens };
        let configured = |field| match settings.get::<String>(field)? {
            Some(code) if !languages.tokens.contains_key(&code) => Err(settings.fault(field, languages.unknown(&code))),
            code => Ok(code),
        };
        let default_target = configured("tgt_lang")?;
        if let Some(english) = english {
            languages.default_source = configured("src_lang")?.or(Some(english.into()));
        }
        Ok(Some(Self { default_target, ..languages }))
    }

    pub fn token(&self, field: &str, code: &str) -> Result<Token, LanguageError> {
        self.tokens.get(code).copied().ok_or_else(|| LanguageError { field: field.into(), reason: self.unknown(code) })
    }

    pub fn includes(&self, token: Token) -> bool {
        self.tokens.values().any(|&language| language == token)
    }

    /// Returns the special tokens that go around a source text in the language `code`.
    pub fn source_frame(&self, code: &str) -> Result<Frame, LanguageError> {
        let language = self.token("src_lang", code);
        match self.source {
            Source::BeforeText { end } => Ok(Frame { before: vec![language?], after: vec![end] }),
            Source::AfterEnd { end } => Ok(Frame { before: Vec::new(), after: vec![end, language?] }),
            Source::Unmarked => {
                let reason = format!("is not taken by this model, which takes only `tgt_lang`: {}", self.codes());
                Err(LanguageError { field: "src_lang".into(), reason })
            }
        }
    }

    fn codes(&self) -> String {
        self.tokens.keys().map(String::as_str).collect::<Vec<_>>().join(", ")
    }

    fn unknown(&self, code: &str) -> String {
        format!("must be a language of this model. Given: \"{code:.40}\". Known: {}", self.codes())
    }
}

/// The language that `token` stands for, as a request spells it.
fn code_in(class: Class, token: &str) -> Option<&str> {
    let is_code = |(language, script): (&str, &str)| {
        language.starts_with(char::is_lowercase) && script.starts_with(char::is_uppercase)
    };
    match class {
        Class::Marian => token.strip_prefix(">>")?.strip_suffix("<<"),
        Class::M2m100 => token.strip_prefix("__")?.strip_suffix("__"),
        _ => token.split_once('_').is_some_and(is_code).then_some(token),
    }
}
