//! Parameters for records that cannot carry their own.

use std::str::FromStr;

use axum::http::HeaderMap;
use serde_json::{Map, Value};

use crate::error::Error;
use crate::http::check_shared;

const HEADER: &str = "X-Amzn-SageMaker-Custom-Attributes";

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

fn parts(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';']).filter(|part| !part.trim().is_empty())
}

fn pair(part: &str) -> Option<(String, Value)> {
    let (name, value) = part.split_once('=')?;
    // Python writes `True`.
    let read = serde_json::from_str(value).or_else(|_| value.trim().to_lowercase().parse().map(Value::Bool));
    Some((name.trim().into(), read.unwrap_or_else(|_| value.trim().into())))
}

impl Parameters {
    /// Callers also keep notes of their own in the header, so what is no pair is passed over.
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
        if let Some(length) = more.get("max_length").and_then(Value::as_u64).filter(|_| has_encoder) {
            more.remove("max_length");
            more.entry("max_new_tokens").or_insert(length.saturating_sub(1).into());
        }
        if more.contains_key("truncate") {
            self.0.remove("truncation");
        }
        self.0.extend(more);
    }
}
