//! A key's weight, limits, models and cache.

use std::num::{NonZeroU16, NonZeroU64};

use serde::{Deserialize, Deserializer, Serialize};

pub const MOST_WEIGHT: u16 = 1000;

/// What the file says of a key, besides its name and its hash.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct KeySettings {
    pub weight: Option<NonZeroU16>,
    pub max_concurrent_requests: Option<NonZeroU64>,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    /// The names of the models and adapters that it may use. One that ends with `*` stands for all that begin so.
    #[serde(default, deserialize_with = "not_null")]
    pub models: Option<Vec<String>>,
    /// The name of its prefix cache, if that is not its own name.
    pub cache: Option<String>,
}

/// A list that was left blank must not read as no list, which would allow every model.
fn not_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Vec::deserialize(deserializer).map(Some)
}
