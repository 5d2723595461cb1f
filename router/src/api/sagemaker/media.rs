//! The types of a call's body and of its reply.

use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::{HeaderMap, HeaderName};
use encoding_rs::Encoding;

use crate::error::{Error, Rejection};
use crate::http::accepted;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Format {
    Json,
    Lines,
    Csv,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Records(Format),
    /// A text on each line.
    Plain,
    /// The whole body is one text.
    Text,
}

pub(super) struct Sent {
    pub(super) kind: Kind,
    pub(super) charset: Option<&'static Encoding>,
}

fn header(headers: &HeaderMap, name: HeaderName) -> String {
    let values: Vec<_> = headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).collect();
    values.join(",").to_ascii_lowercase()
}

fn essence(media_type: &str) -> &str {
    media_type.split(';').next().unwrap_or_default().trim()
}

fn parameter<'a>(media_type: &'a str, name: &str) -> Option<&'a str> {
    let value = media_type.split(';').skip(1).find_map(|part| part.trim().strip_prefix(name)?.strip_prefix('='));
    value.map(|value| value.trim_matches('"'))
}

impl Sent {
    pub(super) fn read(headers: &HeaderMap) -> Result<Self, Error> {
        let given = header(headers, CONTENT_TYPE);
        let refusal = |reason: String| Rejection::UnsupportedMediaType.because(reason);
        let kind = match essence(&given) {
            // What SageMaker's SDK and `curl -d` send when they are not told.
            "" | "application/octet-stream" | "application/x-www-form-urlencoded" => Kind::Records(Format::Json),
            "text/plain" => Kind::Plain,
            "application/x-text" => Kind::Text,
            other => Kind::Records(Format::named(other).ok_or_else(|| {
                refusal(format!(
                    "`Content-Type` must be application/json, application/jsonlines, text/csv, text/plain or \
                     application/x-text. Given: {other:.80}"
                ))
            })?),
        };
        let known = |label: &str| {
            let unknown = || refusal(format!("the charset {label:.40} is not known; send UTF-8"));
            Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(unknown)
        };
        Ok(Self { kind, charset: parameter(&given, "charset").map(known).transpose()? })
    }
}

impl Format {
    fn named(essence: &str) -> Option<Self> {
        let (_, subtype) = essence.split_once('/')?;
        match subtype.trim_start_matches("x-") {
            "jsonlines" | "json-lines" | "jsonl" | "ndjson" => Some(Self::Lines),
            "csv" => Some(Self::Csv),
            other => (other == "json" || other.ends_with("+json")).then_some(Self::Json),
        }
    }

    /// Picks the format that `Accept` prefers. If any will do, the reply has the format of the call.
    pub(super) fn accepted(headers: &HeaderMap, sent: &Sent) -> Result<Self, Error> {
        let own = match sent.kind {
            Kind::Records(format) => format,
            Kind::Plain => Self::Lines,
            Kind::Text => Self::Json,
        };
        let given = header(headers, ACCEPT);
        if given.trim().is_empty() {
            return Ok(own);
        }
        let offers = accepted(headers).filter_map(|(range, weight)| {
            let (format, is_named) = match range.essence_str() {
                "*/*" | "text/event-stream" => (own, false),
                "application/*" => (if own == Self::Csv { Self::Json } else { own }, false),
                "text/*" => (Self::Csv, false),
                other => (Self::named(other)?, true),
            };
            Some((weight, is_named, format))
        });
        let best = offers.min_by(|a, b| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1)));
        let rule = "`Accept` must be application/json, application/jsonlines or text/csv";
        best.map(|(.., format)| format)
            .ok_or_else(|| Rejection::NotAcceptable.because(format!("{rule}. Given: {given:.80}")))
    }
}
