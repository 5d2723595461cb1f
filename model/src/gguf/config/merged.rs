//! Puts a config together from JSON objects.

use serde_json::{Map, Value};

/// Later objects override earlier ones. A null is left out, unless it is a setting of its own in transformers.
pub(super) fn merged<const N: usize>(objects: [Value; N]) -> Value {
    const NULLABLE: [&str; 5] =
        ["sliding_window", "softcapping", "q_lora_rank", "attention_chunk_size", "pad_token_id"];
    let is_set = |(name, value): &(String, Value)| !value.is_null() || NULLABLE.iter().any(|it| name.ends_with(it));
    let fields = objects.into_iter().flat_map(|object| if let Value::Object(it) = object { it } else { Map::new() });
    Value::Object(fields.filter(is_set).collect())
}
