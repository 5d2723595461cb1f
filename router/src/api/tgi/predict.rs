//! Transformers' pipelines, with the body that Hugging Face's inference toolkit gives them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::api::pooling::{PipelineParameters, check_supported};
use crate::api::routing::{Models, Purpose};
use crate::error::Error;
use crate::http::{Body, pooling_headers};
use crate::service::{Pooled, PoolingText, Service, Task};

/// What clients of TEI and vLLM send beside `inputs`. No record has a column with one of these names.
const BESIDE_ANY_INPUT: [&str; 5] =
    ["add_special_tokens", "raw_scores", "truncate_prompt_tokens", "truncation_side", "use_activation"];
/// Next to an `--input-key` field, these could be a record's own columns.
const BESIDE_INPUTS: [&str; 5] = ["normalize", "truncate", "truncation_direction", "prompt_name", "dimensions"];

#[derive(Deserialize, ToSchema)]
struct PredictBody {
    /// A text, a pair as `{"text", "text_pair"}`, or a list of them. In a list, a pair may be a list of two texts.
    inputs: Value,
    parameters: Option<PipelineParameters>,
}

#[derive(Serialize, ToSchema)]
pub(crate) struct Label {
    pub(crate) label: String,
    pub(crate) score: f32,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(crate) enum Answer {
    /// The best label of one pair, without `top_k`.
    Label(Label),
    /// The labels of one input, or without `top_k` the best one of each.
    Labels(Vec<Label>),
    /// The labels of each input of a list, with `top_k`.
    Rankings(Vec<Vec<Label>>),
    Embedding(Vec<f32>),
    Embeddings(Vec<Vec<f32>>),
}

/// Classify or embed, as transformers' pipeline does.
#[utoipa::path(post, path = "/predict", tag = "Encoders", request_body = PredictBody, responses(
    (status = 200, description = "Labels or embeddings", body = Answer),
))]
pub(crate) async fn predict(models: Models, body: Body) -> Result<Response, Error> {
    let service = models.route_body(&body, Purpose::Classify).await?;
    let is_keyed = body.first_on(&["inputs"]).is_none();
    let mut fields = body.into_fields();
    if !is_keyed {
        gather_parameters(&mut fields);
    }
    let (answer, encoded) = pipeline(&service, fields.into()).await?;
    Ok((pooling_headers(&encoded), Json(answer)).into_response())
}

/// Answers one `{"inputs": ..., "parameters": {...}}`. The service's input key may stand in for `inputs`.
/// The vectors move from the `Pooled` to the answer.
pub(crate) async fn pipeline(service: &Service, body: Body) -> Result<(Answer, Pooled), Error> {
    if !service.task().pools() {
        return Err(service.task().mismatch("classify or embed it"));
    }
    body.require_objects(&["parameters"])?;
    let PredictBody { inputs, parameters } = read(body.or_text_under("inputs", service.input_key.as_deref())?)?;
    let (parameters, is_list, is_text) = (parameters.unwrap_or_default(), inputs.is_array(), inputs.is_string());
    let items = match inputs {
        Value::Array(list) => list.into_iter().map(item).collect::<Result<_, _>>()?,
        one => vec![item(one)?],
    };
    let mut encoded = parameters.run(service, items).await?;
    let Task::Classify(classifier) = service.task() else {
        let mut vectors = std::mem::take(&mut encoded.vectors);
        return Ok((if is_list { Answer::Embeddings(vectors) } else { Answer::Embedding(vectors.remove(0)) }, encoded));
    };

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
    move_into_parameters(&mut fields, BESIDE_ANY_INPUT);
    let body = Body::from(fields);
    body.section("parameters")?.as_ref().map(check_supported).transpose()?;
    body.parse()
}

fn item(input: Value) -> Result<PoolingText, Error> {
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
        [Value::String(text), Value::Null] => Ok(PoolingText::Text(text)),
        [Value::String(text), Value::String(pair)] => Ok(PoolingText::text_or_pair(text, pair)),
        _ => Err(Error::invalid("inputs", r#"must be a text, a pair as {"text", "text_pair"}, or a list of them"#)),
    }
}

/// `POST /`, as huggingface_hub's client sends it and reads it.
pub(super) async fn answer_root(service: &Service, body: Body) -> Result<Answer, Error> {
    let is_keyed = body.first_on(&["inputs"]).is_none();
    let mut fields = body.or_text_under("inputs", service.input_key.as_deref())?.into_fields();
    if is_keyed {
        pass_over_columns(&mut fields)
    } else {
        gather_parameters(&mut fields)
    }
    let is_text = fields.get("inputs").is_some_and(Value::is_string);
    Ok(match pipeline(service, fields.into()).await?.0 {
        // The client takes the reply's first item for the text's labels.
        Answer::Labels(labels) if is_text => Answer::Rankings(vec![labels]),
        other => other,
    })
}

/// A record's own columns stand next to its input key, and one of them may have the name of a setting.
pub(crate) fn pass_over_columns(fields: &mut Map<String, Value>) {
    fields.retain(|name, value| match name.as_str() {
        "parameters" => value.is_object(),
        "stream" => value.is_boolean(),
        _ => true,
    });
}

/// Moves the settings that stand beside `inputs` into `parameters`.
pub(crate) fn gather_parameters(fields: &mut Map<String, Value>) {
    move_into_parameters(fields, BESIDE_INPUTS.into_iter().chain(BESIDE_ANY_INPUT));
}

fn move_into_parameters(fields: &mut Map<String, Value>, names: impl IntoIterator<Item = &'static str>) {
    for name in names {
        let Some(value) = fields.remove(name).filter(|value| !value.is_null()) else { continue };
        if let parameters @ (Value::Null | Value::Object(_)) = fields.entry("parameters").or_insert(Value::Null) {
            parameters[name] = value;
        }
    }
}
