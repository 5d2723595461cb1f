//! Transformers' pipelines, with the body that Hugging Face's inference toolkit gives them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::fields::{Side, squash, supported, truncation};
use super::{Encoded, Item, Reading, Squash, Task, Truncation};
use crate::Service;
use crate::error::{Error, require};
use crate::http::Body;
use crate::tgi::{Refusal, gather_parameters};

/// TEI's and vLLM's fields beside `inputs` whose names, unlike `truncate` or `dimensions`, are not those of a record's own
/// columns.
const BESIDE_INPUTS: [&str; 5] =
    ["add_special_tokens", "raw_scores", "truncate_prompt_tokens", "truncation_side", "use_activation"];

#[derive(Deserialize, ToSchema)]
struct PredictBody {
    /// A text, a pair as `{"text", "text_pair"}`, or a list of them. In a list, a pair may be a list of two texts.
    inputs: Value,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize, ToSchema)]
#[schema(as = PredictParameters)]
struct Parameters {
    /// Answer with this many labels for each input, the likeliest first. Null asks for all.
    #[serde(default, deserialize_with = "present")]
    #[schema(value_type = Option<usize>)]
    top_k: Option<Option<usize>>,
    /// The older way to ask for all labels, in the model's order.
    return_all_scores: Option<bool>,
    function_to_apply: Option<Squash>,
    /// True or `longest_first` cuts an input that is too long.
    #[serde(alias = "truncate")]
    truncation: Option<Value>,
    /// Cut to this many tokens.
    max_length: Option<usize>,
    /// The end that a cut takes from, in place of the tokenizer's `truncation_side`.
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
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Label {
    pub(crate) label: String,
    pub(crate) score: f32,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Answer {
    /// For one pair, without `top_k`.
    Label(Label),
    /// The labels of one input, or without `top_k` the best one of each.
    Labels(Vec<Label>),
    /// For a list, with `top_k`.
    Rankings(Vec<Vec<Label>>),
    Embedding(Vec<f32>),
    Embeddings(Vec<Vec<f32>>),
}

/// Classify or embed, as transformers' pipeline does.
#[utoipa::path(post, path = "/predict", tag = "Encoders", request_body = PredictBody, responses(
    (status = 200, description = "Labels or embeddings", body = Answer),
    Refusal,
))]
pub(super) async fn predict(State(service): State<Arc<Service>>, body: Body) -> Result<Response, Refusal> {
    let is_keyed = body.first_on(&["inputs"]).is_none();
    let mut fields = body.into_fields();
    if !is_keyed {
        gather_parameters(&mut fields);
    }
    let (answer, encoded) = answer(&service, fields.into(), false).await?;
    Ok((encoded.headers(), Json(answer)).into_response())
}

/// Answers one `{"inputs": ..., "parameters": {...}}`. The service's input key may stand in for `inputs`.
pub(crate) async fn pipeline(service: &Service, body: Body, waits_for_room: bool) -> Result<Answer, Error> {
    Ok(answer(service, body, waits_for_room).await?.0)
}

/// The vectors have moved to the answer.
async fn answer(service: &Service, body: Body, waits_for_room: bool) -> Result<(Answer, Encoded), Error> {
    if service.task().generates() {
        return Err(service.task().refusal("classify or embed it"));
    }
    body.require_objects(&["parameters"])?;
    let PredictBody { inputs, parameters } = read(body.or_text_under("inputs", service.input_key.as_deref())?)?;
    let (parameters, is_list, is_text) = (parameters.unwrap_or_default(), inputs.is_array(), inputs.is_string());
    let items = match inputs {
        Value::Array(list) => list.into_iter().map(item).collect::<Result<_, _>>()?,
        one => vec![item(one)?],
    };
    let reading = parameters.reading(waits_for_room)?;
    let Task::Classify(classifier) = service.task() else {
        let unit_length =
            parameters.normalize.or(parameters.use_activation).or(parameters.normalize_embeddings.filter(|&it| it));
        let mut encoded = service.embed(items, reading, parameters.dimensions, unit_length).await?;
        let mut vectors = std::mem::take(&mut encoded.vectors);
        return Ok((if is_list { Answer::Embeddings(vectors) } else { Answer::Embedding(vectors.remove(0)) }, encoded));
    };

    require("top_k", parameters.top_k.flatten(), "at least 1", |count| count >= 1)?;
    let own_squash = parameters.function_to_apply.unwrap_or(classifier.squash);
    let squash = squash(parameters.raw_scores, parameters.use_activation, own_squash, classifier.labels.len());
    let mut encoded = service.classify(items, reading, squash).await?;
    let is_unranked = parameters.top_k.is_none() && parameters.return_all_scores == Some(true);
    let labelled = |scores: Vec<f32>| {
        let mut order: Vec<usize> = (0..scores.len()).collect();
        if !is_unranked {
            order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
            order.truncate(parameters.top_k.map_or(1, |count| count.unwrap_or(usize::MAX)));
        }
        order.into_iter().map(|index| Label { label: classifier.labels[index].clone(), score: scores[index] }).collect()
    };
    let mut rankings: Vec<Vec<Label>> = encoded.vectors.drain(..).map(labelled).collect();
    let answer = match parameters.top_k {
        _ if is_unranked => Answer::Rankings(rankings),
        Some(_) if is_list => Answer::Rankings(rankings),
        None if !is_list && !is_text => Answer::Label(rankings.remove(0).remove(0)),
        _ => Answer::Labels(rankings.into_iter().flatten().collect()),
    };
    Ok((answer, encoded))
}

fn read(body: Body) -> Result<PredictBody, Error> {
    let mut fields = body.into_fields();
    for name in BESIDE_INPUTS {
        if let Some(value) = fields.remove(name).filter(|value| !value.is_null()) {
            fields.entry("parameters").or_insert(Value::Null)[name] = value;
        }
    }
    let body = Body::from(fields);
    body.section("parameters")?.map(supported).transpose()?;
    body.parse()
}

impl Parameters {
    fn reading(&self, waits_for_room: bool) -> Result<Reading, Error> {
        let cuts = match &self.truncation {
            None => None,
            Some(Value::Bool(cuts)) => Some(*cuts),
            Some(name) if name == "longest_first" || name == "do_not_truncate" => Some(name == "longest_first"),
            Some(_) => return Err(Error::invalid("truncation", "must be true, false or \"longest_first\"")),
        };
        let length = self.max_length.filter(|_| cuts != Some(false));
        let truncation =
            length.map_or(truncation(cuts, self.truncate_prompt_tokens), |count| Truncation::To("max_length", count));
        let cuts_start = self.truncation_direction.map(Side::is_start);
        Ok(Reading { field: "inputs", truncation, cuts_start, prompt_name: self.prompt_name.clone(), waits_for_room })
    }
}

fn item(input: Value) -> Result<Item, Error> {
    let parts = match input {
        Value::Object(mut fields) => ["text", "text_pair"].map(|name| fields.remove(name).unwrap_or_default()),
        // The pipeline's older form of a pair is in a list of its own.
        Value::Array(mut one) if one.len() == 1 && one[0].is_array() && one[0][0].is_string() => {
            return item(one.remove(0));
        }
        Value::Array(parts) => parts.try_into().unwrap_or_default(),
        text => [text, Value::Null],
    };
    match parts {
        [Value::String(text), Value::Null] => Ok(Item::Text(text)),
        // The pipeline takes an empty second text for none.
        [Value::String(text), Value::String(pair)] if pair.is_empty() => Ok(Item::Text(text)),
        [Value::String(text), Value::String(pair)] => Ok(Item::Pair(text.into(), pair)),
        _ => Err(Error::invalid("inputs", r#"must be a text, a pair as {"text", "text_pair"}, or a list of them"#)),
    }
}

/// Tells a null from a field that is left out, as the pipeline does.
fn present<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Option<usize>>, D::Error> {
    Option::deserialize(from).map(Some)
}
