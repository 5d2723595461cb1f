//! The fields that Text Embeddings Inference (TEI), vLLM and others have on the routes that classify, embed and rerank.
//! Each one that would change the result is honoured or refused by name.

use serde::{Deserialize, Deserializer};
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{Error, require};
use crate::http::Body;
use crate::service::{Pooled, PoolingOptions, PoolingText, ScoreActivation, Service, Side, Task, Truncation};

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

/// Refuses the `fields` of a request or of its `parameters` that ask for what is not implemented.
pub(super) fn check_supported(fields: &Body) -> Result<(), Error> {
    for (names, remedy) in UNSUPPORTED {
        if let Some(name) = fields.first_on(names) {
            return Err(Error::invalid(name, format!("is not supported; {remedy}")));
        }
    }
    for (name, usual) in USUAL {
        let is_usual = match fields.get(name) {
            Value::Null => true,
            Value::String(text) => usual.contains(&text.as_str()),
            Value::Bool(is_on) => *is_on && usual == ["true"],
            _ => false,
        };
        if !is_usual {
            return Err(Error::invalid(name, format!("is not supported, unless it is {}", usual.join(" or "))));
        }
    }
    Ok(())
}

/// How the texts to embed or to rerank are read.
#[derive(Deserialize, ToSchema)]
pub(super) struct InputOptions {
    /// A model or an adapter of /v1/models. A server of one model without adapters answers any name.
    pub(super) model: Option<String>,
    /// Whether an input that is too long is cut or refused. Without it, reranking cuts the longer of a query and a
    /// document, and embedding cuts only for a sentence-transformers model.
    #[serde(alias = "truncation")]
    pub(super) truncate: Option<bool>,
    /// Cut each text or pair to this many tokens, or with -1 to what fits.
    truncate_prompt_tokens: Option<i64>,
    /// The end that truncation removes, in place of the tokenizer's `truncation_side`.
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<Side>,
    /// One of the prompts in the model's config_sentence_transformers.json, to go before each text or the query.
    prompt_name: Option<String>,
}

impl InputOptions {
    /// Serde forgets which field of a flattened struct was wrong, so these are read by themselves.
    pub(super) fn read(body: &Body) -> Result<Self, Error> {
        check_supported(body)?;
        // vLLM's routes have the model read the padding, where transformers' pipeline masks it.
        if body.get("padding") == "max_length" { Err(Error::unsupported("padding")) } else { body.parse() }
    }

    /// `field` is where the request has the texts.
    pub(super) fn reading(&self, field: &'static str) -> PoolingOptions {
        let truncation = truncation(self.truncate, self.truncate_prompt_tokens);
        PoolingOptions { field, truncation, side: self.truncation_direction, prompt_name: self.prompt_name.clone() }
    }
}

/// Combines TEI's `truncate` with vLLM's `truncate_prompt_tokens`, which overrides it.
fn truncation(truncate: Option<bool>, tokens: Option<i64>) -> Truncation {
    match tokens {
        None => Truncation::asked(truncate),
        Some(-1) => Truncation::ToFit,
        Some(count) => Truncation::To("truncate_prompt_tokens", count.try_into().unwrap_or(0)),
    }
}

/// Picks the activation for the logits of so many `labels`, from TEI's `raw_scores`, vLLM's `use_activation` and the
/// model's `own`.
pub(super) fn activation(
    raw_scores: Option<bool>,
    use_activation: Option<bool>,
    own: ScoreActivation,
    labels: usize,
) -> ScoreActivation {
    match (raw_scores, use_activation, own) {
        (Some(true), ..) | (_, Some(false), _) => ScoreActivation::None,
        // TEI's scores are between 0 and 1 whatever the model was saved with.
        (Some(false), _, ScoreActivation::None) if labels == 1 => ScoreActivation::Sigmoid,
        (Some(false), _, ScoreActivation::None) => ScoreActivation::Softmax,
        _ => own,
    }
}

/// The `parameters` of transformers' pipelines that classify or embed.
#[derive(Default, Deserialize, ToSchema)]
#[schema(as = PredictParameters)]
pub(crate) struct PipelineParameters {
    /// Answer with this many labels for each input, the likeliest first. Null asks for all.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<usize>)]
    pub(super) top_k: Option<Option<usize>>,
    /// The older way to ask for all labels, in the model's order.
    pub(super) return_all_scores: Option<bool>,
    function_to_apply: Option<ScoreActivation>,
    /// True or `longest_first` cuts an input that is too long.
    #[serde(alias = "truncate")]
    truncation: Option<Value>,
    /// Cut to this many tokens.
    max_length: Option<usize>,
    /// The end that truncation removes, in place of the tokenizer's `truncation_side`.
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<Side>,
    /// Keep only this many of an embedding's first values.
    dimensions: Option<usize>,
    /// One of the model's prompts.
    prompt_name: Option<String>,
    /// Whether each embedding is scaled to unit length. Without it, the model decides.
    normalize: Option<bool>,
    /// As in sentence-transformers, where false leaves it to the model.
    normalize_embeddings: Option<bool>,
    /// True asks for logits.
    raw_scores: Option<bool>,
    /// False asks for logits, or for embeddings that are not normalized.
    #[serde(alias = "activation")]
    use_activation: Option<bool>,
    /// Cut to this many tokens, or with -1 to what fits.
    truncate_prompt_tokens: Option<i64>,
    /// The LoRA adapter to answer with, which `model` may name instead.
    #[serde(alias = "lora_name")]
    adapter_id: Option<String>,
}

impl PipelineParameters {
    pub(super) fn read(fields: Body) -> Result<Self, Error> {
        check_supported(&fields).and_then(|()| fields.parse())
    }

    /// The scores of each item's labels, or its embedding.
    pub(super) async fn run(&self, service: &Service, items: Vec<PoolingText>) -> Result<Pooled, Error> {
        let (reading, service) = (self.reading()?, service.choosing(self.adapter_id.as_deref())?);
        let Task::Classify(classifier) = service.task() else {
            let unit_length = self.normalize.or(self.use_activation).or(self.normalize_embeddings.filter(|&it| it));
            return service.embed(items, reading, self.dimensions, unit_length).await;
        };
        require("top_k", self.top_k.flatten(), 1.., "at least 1")?;
        let own = self.function_to_apply.unwrap_or(classifier.activation);
        let activation = activation(self.raw_scores, self.use_activation, own, classifier.labels.len());
        service.classify(items, reading, activation).await
    }

    fn reading(&self) -> Result<PoolingOptions, Error> {
        let cuts = match &self.truncation {
            None => None,
            Some(Value::Bool(cuts)) => Some(*cuts),
            Some(name) if name == "longest_first" || name == "do_not_truncate" => Some(name == "longest_first"),
            Some(_) => return Err(Error::invalid("truncation", "must be true, false or \"longest_first\"")),
        };
        let length = self.max_length.filter(|_| cuts != Some(false));
        let truncation =
            length.map_or(truncation(cuts, self.truncate_prompt_tokens), |count| Truncation::To("max_length", count));
        let (side, prompt_name) = (self.truncation_direction, self.prompt_name.clone());
        Ok(PoolingOptions { field: "inputs", truncation, side, prompt_name })
    }
}

/// Tells a null from a field that is left out, as the pipeline does.
fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(from).map(Some)
}
