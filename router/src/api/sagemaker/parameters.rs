//! Parameters for records that cannot carry their own.

use std::str::FromStr;

use axum::http::HeaderMap;
use serde::de::IgnoredAny;
use serde_json::{Map, Value};

use crate::error::Error;
use crate::http::check_shared;

const HEADER: &str = "X-Amzn-SageMaker-Custom-Attributes";

/// Objects in which transformers' pipelines and huggingface_hub's clients send further parameters.
const NESTED: [&str; 4] = ["generate_kwargs", "generate_parameters", "generation_parameters", "tokenize_kwargs"];

/// Names of one setting. A record's own replaces the server's, whichever each of them uses.
const SYNONYMS: [&[&str]; 2] = [
    &["max_new_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens"],
    &["stop", "stop_sequence", "stop_sequences", "stop_strings"],
];

/// The parameters of pipelines that would change an answer and that no route reads or refuses, each with the JSON of
/// the value that changes nothing, and what to do instead.
const NOT_FOLLOWED: [(&str, &str, &str); 8] = [
    ("prompt", r#""""#, "put it at the start of the text, or give `prompt_name`"),
    ("return_text", "true", "give `return_full_text`"),
    ("return_type", "null", "give `return_full_text`"),
    ("candidate_labels", "[]", "a classifier has only the labels that it was saved with"),
    ("text_pair", r#""""#, "put it beside the text"),
    ("truncate_dim", "null", "give `dimensions`"),
    ("precision", r#""float32""#, "embeddings are float32"),
    ("output_value", r#""sentence_embedding""#, "a text gets one pooled vector"),
];

/// Written as a JSON object, or as `truncation=true,max_new_tokens=20`.
#[derive(Clone, Debug, Default)]
pub struct Parameters(pub(super) Map<String, Value>);

impl FromStr for Parameters {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim_start().starts_with('{') {
            return serde_json::from_str(text).map(Self).map_err(|error| format!("it is not valid JSON: {error}"));
        }
        let pairs: Option<_> = parts(text).map(pair).collect();
        pairs.map(Self).ok_or_else(|| "it must be a JSON object, or pairs such as truncation=true,top_k=2".into())
    }
}

/// A list or a quoted text may have commas of its own, as in `stop=[".", ","]`.
fn parts(mut text: &str) -> impl Iterator<Item = &str> {
    let next = move || {
        let value = text.find(['=', ',', ';']).filter(|&at| text[at..].starts_with('=')).map_or(0, |at| at + 1);
        let mut json = serde_json::Deserializer::from_str(&text[value..]).into_iter::<IgnoredAny>();
        let passed = value + json.next().and_then(Result::ok).map_or(0, |_| json.byte_offset());
        let end = text[passed..].find([',', ';']).map_or(text.len(), |at| passed + at);
        let part = Some(&text[..end]).filter(|_| !text.is_empty());
        text = text.get(end + 1..).unwrap_or_default();
        part
    };
    std::iter::from_fn(next).filter(|part| !part.trim().is_empty())
}

fn pair(part: &str) -> Option<(String, Value)> {
    let (name, value) = part.split_once('=')?;
    // Python writes `True`.
    let read = serde_json::from_str(value).or_else(|_| value.trim().to_lowercase().parse().map(Value::Bool));
    Some((name.trim().into(), read.unwrap_or_else(|_| value.trim().into())))
}

fn has_any(fields: &Map<String, Value>, names: &[&str]) -> bool {
    names.iter().any(|&name| fields.get(name).is_some_and(|value| !value.is_null()))
}

impl Parameters {
    /// Callers also keep notes of their own in the header, so anything that is not `name=value` is ignored.
    pub(super) fn of_call(headers: &HeaderMap) -> Result<Self, Error> {
        let text = headers.get(HEADER).map(|value| String::from_utf8_lossy(value.as_bytes())).unwrap_or_default();
        check_shared(HEADER, &text)?;
        match text.starts_with('{') {
            true => text.parse().map_err(|reason| Error::invalid(HEADER, format!("cannot be read: {reason}"))),
            false => Ok(Self(parts(&text).filter_map(pair).collect())),
        }
    }

    /// Puts `more` over these. An encoder-decoder's `max_length` is the output's, with its start token.
    pub(super) fn overlay(&mut self, mut more: Map<String, Value>, has_encoder: bool) {
        for name in NESTED {
            if let Some(Value::Object(inner)) = more.remove(name) {
                more.extend(inner);
            }
        }
        if let Some(length) = more.get("max_length").and_then(Value::as_u64).filter(|_| has_encoder) {
            more.remove("max_length");
            more.entry("max_new_tokens").or_insert(length.saturating_sub(1).into());
        }
        for names in SYNONYMS.into_iter().filter(|names| has_any(&more, names)) {
            self.0.retain(|name, _| !names.contains(&name.as_str()));
        }
        if more.contains_key("truncate") {
            self.0.remove("truncation");
        }
        self.0.extend(more);
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let is_on = |(name, off, _): &&(&str, &str, &str)| {
            self.0
                .get(*name)
                .is_some_and(|value| !value.is_null() && serde_json::from_str(off).ok().as_ref() != Some(value))
        };
        let refusal =
            |(name, _, remedy): &(&str, &str, &str)| Error::invalid(*name, format!("is not supported; {remedy}"));
        NOT_FOLLOWED.iter().find(is_on).map(refusal).map_or(Ok(()), Err)
    }

    /// Gives a chat or a completion those of these that it leaves out.
    pub(super) fn fill_in_openai(self, body: &mut Map<String, Value>) -> Result<(), Error> {
        self.check()?;
        let own: Vec<_> = SYNONYMS.into_iter().filter(|names| has_any(body, names)).flatten().collect();
        for (name, value) in self.0.into_iter().filter(|(_, value)| !value.is_null()) {
            let name = match name.as_str() {
                name if own.contains(&&name) => continue,
                "grammar" => "response_format".into(),
                // The record's own temperature decides whether it is sampled.
                "do_sample" if has_any(body, &["temperature"]) => continue,
                // These shape TGI's reply, or cut a text. A chat that is too long gets an error instead.
                "details" | "return_full_text" | "truncation" | "truncate" => continue,
                _ => name,
            };
            if !has_any(body, &[&name]) {
                body.insert(name, value);
            }
        }
        Ok(())
    }
}
