//! Tensors for a model that classifies or embeds. Its parameters are the pipeline's.

use serde_json::{Map, Value, json};

use super::signature::{PAIR, TEXT};
use super::tensor::{Data, Input, Output};
use crate::Service;
use crate::encoding::{Answer, Label, pipeline};
use crate::error::Error;

/// The first of `inputs` has the texts, and a second their pairs.
pub(super) async fn outputs(
    service: &Service,
    inputs: Vec<Input>,
    mut parameters: Map<String, Value>,
) -> Result<Vec<Output>, Error> {
    let items = items(inputs)?;
    let count = items.len();
    // `scores` has them all, in the model's order.
    parameters.remove("top_k");
    parameters.insert("return_all_scores".into(), true.into());
    let body = Map::from_iter([("inputs".into(), items.into()), ("parameters".into(), parameters.into())]);
    let table =
        |name, values: Vec<f32>| Output { name, shape: vec![count, values.len() / count], data: Data::Floats(values) };
    let list = |name, data| Output { name, shape: vec![count], data };
    match pipeline(service, body.into(), false).await.map_err(|error| error.renaming("inputs", TEXT))? {
        Answer::Embeddings(vectors) => Ok(vec![table("embedding", vectors.concat())]),
        Answer::Rankings(rankings) => {
            let best = rankings.iter().filter_map(|labels| labels.iter().min_by(|a, b| b.score.total_cmp(&a.score)));
            let (labels, best) = best.map(|Label { label, score }| (label.clone(), *score)).unzip();
            let scores = rankings.iter().flatten().map(|label| label.score).collect();
            Ok(vec![list("label", Data::Texts(labels)), list("score", Data::Floats(best)), table("scores", scores)])
        }
        _ => Err(Error::Incomplete),
    }
}

fn items(inputs: Vec<Input>) -> Result<Vec<Value>, Error> {
    if let Some(other) = inputs.iter().find(|input| !input.values.iter().all(Value::is_string)) {
        return Err(Error::invalid(&other.name, "must be text"));
    }
    let mut inputs = inputs.into_iter().map(|input| input.values);
    match (inputs.next().unwrap_or_default(), inputs.next()) {
        (texts, None) => Ok(texts),
        (texts, Some(pairs)) if texts.len() == pairs.len() => {
            Ok(texts.into_iter().zip(pairs).map(|(text, pair)| json!([text, pair])).collect())
        }
        _ => Err(Error::invalid(PAIR, format!("must have as many texts as `{TEXT}`"))),
    }
}
