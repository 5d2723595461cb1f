//! The fields that Text Embeddings Inference (TEI), vLLM and others have on these routes. Each one that would change the
//! result is honoured or refused by name.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::{Squash, Truncation};
use crate::error::Error;
use crate::http::Body;

/// Fields that nothing here implements, and what to do instead.
const UNSUPPORTED: [(&[&str], &str); 6] = [
    (
        &["input_type", "task", "instruction", "prompt"],
        "choose one of the model's prompts with `prompt_name`, or put your own before the text",
    ),
    (&["messages", "chat_template", "chat_template_kwargs"], "send each text as the template would render it"),
    (&["output_dimension", "truncate_dim"], "use `dimensions`"),
    (
        &["candidate_labels", "hypothesis_template", "multi_label"],
        "for zero-shot classification, send /predict a pair of the text and a hypothesis for each label",
    ),
    (
        &["rank_fields", "max_chunks_per_doc", "max_tokens_per_doc", "max_tokens_per_query", "late_chunking"],
        "leave it out, and send the parts that are to be read",
    ),
    (
        &[
            "aggregation_strategy",
            "is_split_into_words",
            "return_overflowing_tokens",
            "split_special_tokens",
            "text_pair",
            "tokenize_kwargs",
        ],
        "leave it out",
    ),
];

/// Fields of which only the values that ask for the usual result are taken.
const USUAL: [(&str, &[&str]); 8] = [
    ("add_special_tokens", &["true"]),
    ("embed_dtype", &["float32"]),
    ("embedding_type", &["float"]),
    ("endianness", &["native", "little"]),
    ("output_dtype", &["float"]),
    ("output_value", &["sentence_embedding"]),
    ("precision", &["float32"]),
    ("return_attention_mask", &["true"]),
];

/// The end of a text that a cut takes from.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub(super) enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

impl Side {
    pub(super) fn is_start(self) -> bool {
        self == Self::Left
    }
}

/// The `fields` of a request or of its `parameters`, unless one of them asks for what is not implemented.
pub(super) fn supported(fields: Body) -> Result<Body, Error> {
    for (names, remedy) in UNSUPPORTED {
        if let Some(name) = fields.first_on(names) {
            return Err(Error::invalid(name, format!("is not supported; {remedy}")));
        }
    }
    let fields = fields.into_fields();
    for (name, usual) in USUAL {
        let is_usual = match fields.get(name) {
            None | Some(Value::Null) => true,
            Some(Value::String(text)) => usual.contains(&text.as_str()),
            Some(Value::Bool(is_on)) => *is_on && usual == ["true"],
            Some(_) => false,
        };
        if !is_usual {
            return Err(Error::invalid(name, format!("is not supported, unless it is {}", usual.join(" or "))));
        }
    }
    Ok(fields.into())
}

/// vLLM's routes have the model read the padding, where transformers' pipeline masks it.
pub(super) fn refuse_padding(padding: Option<&Value>) -> Result<(), Error> {
    if padding.is_some_and(|it| it == "max_length") { Err(Error::unsupported("padding")) } else { Ok(()) }
}

/// From TEI's field, and vLLM's.
pub(super) fn truncation(truncate: Option<bool>, tokens: Option<i64>) -> Truncation {
    match tokens {
        None => Truncation::asked(truncate),
        Some(-1) => Truncation::ToFit,
        Some(count) => Truncation::To("truncate_prompt_tokens", count.try_into().unwrap_or(0)),
    }
}

/// What makes scores of so many `labels`' logits, by TEI's `raw_scores`, vLLM's `use_activation` and the model's `own`.
pub(super) fn squash(raw_scores: Option<bool>, use_activation: Option<bool>, own: Squash, labels: usize) -> Squash {
    match (raw_scores, use_activation, own) {
        (Some(true), ..) | (_, Some(false), _) => Squash::None,
        // TEI's scores are between 0 and 1 whatever the model was saved with.
        (Some(false), _, Squash::None) if labels == 1 => Squash::Sigmoid,
        (Some(false), _, Squash::None) => Squash::Softmax,
        _ => own,
    }
}
