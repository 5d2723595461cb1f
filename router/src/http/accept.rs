//! The `Accept` header.

use axum::http::HeaderMap;
use axum::http::header::ACCEPT;
use mime::Mime;

/// Returns the media ranges that the client takes, each with its weight. One that cannot be parsed is skipped.
pub(crate) fn accepted(headers: &HeaderMap) -> impl Iterator<Item = (Mime, f32)> {
    let ranges = headers.get_all(ACCEPT).iter().filter_map(|value| value.to_str().ok()).flat_map(|it| it.split(','));
    ranges.filter_map(|range| {
        // The crate takes no space before a parameter, which HTTP allows.
        let range: Mime = range.replace([' ', '\t'], "").parse().ok()?;
        let weight = range.get_param("q").and_then(|weight| weight.as_str().parse().ok()).unwrap_or(1.0);
        (weight > 0.0).then_some((range, weight))
    })
}
