//! Tensors for a model that classifies or embeds. Its parameters are the pipeline's.

use serde_json::{Map, Value};

use super::signature::{PAIR, TEXT};
use super::tensor::{Data, Input, Output};
use crate::api::pooling::PipelineParameters;
use crate::error::Error;
use crate::service::{PoolingText, Service, Task};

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
    let parameters = PipelineParameters::read(parameters.into())?;
    let pooled = parameters.run(service, items).await.map_err(|error| error.renaming("inputs", TEXT))?;
    let (vectors, width) = (&pooled.vectors, pooled.vectors.first().map_or(0, Vec::len));
    let table = |name| Output { name, shape: vec![count, width], data: Data::Floats(vectors.concat()) };
    let Task::Classify(classifier) = service.task() else { return Ok(vec![table("embedding")]) };
    let best =
        vectors.iter().filter_map(|scores| classifier.labels.iter().zip(scores).min_by(|a, b| b.1.total_cmp(a.1)));
    let (labels, best) = best.map(|(label, &score)| (label.clone(), score)).unzip();
    let list = |name, data| Output { name, shape: vec![count], data };
    Ok(vec![list("label", Data::Texts(labels)), list("score", Data::Floats(best)), table("scores")])
}

fn items(inputs: Vec<Input>) -> Result<Vec<PoolingText>, Error> {
    let texts = |Input { name, values, .. }| {
        let text = |value| if let Value::String(text) = value { Some(text) } else { None };
        values.into_iter().map(text).collect::<Option<Vec<_>>>().ok_or_else(|| Error::invalid(name, "must be text"))
    };
    let mut inputs = inputs.into_iter().map(texts);
    match (inputs.next().transpose()?.unwrap_or_default(), inputs.next().transpose()?) {
        (texts, None) => Ok(texts.into_iter().map(PoolingText::Text).collect()),
        (texts, Some(pairs)) if texts.len() == pairs.len() => {
            Ok(texts.into_iter().zip(pairs).map(|(text, pair)| PoolingText::text_or_pair(text, pair)).collect())
        }
        _ => Err(Error::invalid(PAIR, format!("must have as many texts as `{TEXT}`"))),
    }
}
