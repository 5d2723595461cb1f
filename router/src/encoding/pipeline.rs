//! Transformers' pipelines, with the body that Hugging Face's inference toolkit gives them.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::service::normalize;
use super::{Encoded, Item, Reading, Squash, Task, Truncation};
use crate::Service;
use crate::error::{Error, require};
use crate::http::Body;
use crate::tgi::Refusal;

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
    truncation_direction: Option<Side>,
    /// Keep only this many of an embedding's first values.
    dimensions: Option<usize>,
    /// One of the model's prompts.
    prompt_name: Option<String>,
    /// Scale each embedding to unit length, if the model does not.
    #[serde(alias = "normalize_embeddings")]
    normalize: Option<bool>,
    add_special_tokens: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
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
    let (answer, encoded) = answer(&service, body, false).await?;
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
    let PredictBody { inputs, parameters } = body.or_text_under("inputs", service.input_key.as_deref())?.parse()?;
    let (parameters, is_list, is_text) = (parameters.unwrap_or_default(), inputs.is_array(), inputs.is_string());
    let items = match inputs {
        Value::Array(list) => list.into_iter().map(item).collect::<Result<_, _>>()?,
        one => vec![item(one)?],
    };
    let reading = parameters.reading(waits_for_room)?;
    let Task::Classify(classifier) = service.task() else {
        let mut encoded = service.embed(items, reading, parameters.dimensions).await?;
        let mut vectors = std::mem::take(&mut encoded.vectors);
        vectors.iter_mut().filter(|_| parameters.normalize == Some(true)).for_each(|vector| normalize(vector));
        return Ok((if is_list { Answer::Embeddings(vectors) } else { Answer::Embedding(vectors.remove(0)) }, encoded));
    };

    require("top_k", parameters.top_k.flatten(), "at least 1", |count| count >= 1)?;
    let mut encoded = service.classify(items, reading, parameters.function_to_apply).await?;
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

impl Parameters {
    fn reading(&self, waits_for_room: bool) -> Result<Reading, Error> {
        if self.add_special_tokens == Some(false) {
            return Err(Error::unsupported("add_special_tokens"));
        }
        let cuts = match &self.truncation {
            None => None,
            Some(Value::Bool(cuts)) => Some(*cuts),
            Some(name) if name == "longest_first" || name == "do_not_truncate" => Some(name == "longest_first"),
            Some(_) => return Err(Error::invalid("truncation", "must be true, false or \"longest_first\"")),
        };
        let length = self.max_length.filter(|_| cuts != Some(false));
        let truncation = length.map_or(Truncation::asked(cuts), |count| Truncation::To("max_length", count));
        let cuts_start = self.truncation_direction.map(|side| side == Side::Left);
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
