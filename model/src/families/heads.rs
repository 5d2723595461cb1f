//! Each kind of family's sequence classifier, which takes the place of its usual head.

use penstock_ops::Activation;
use penstock_protocol::Token;
use serde_json::{Map, Value};

use super::classes::{CLASSIFIER, ENCODER, is_saved_as};
use super::common::Linear;
use crate::config::Config;
use crate::spec::{DecoderStart, Head, ModelSpec, Pooler, PoolerStage, Pooling, TANH, View};

/// How many labels the config names or counts, if it does.
pub(crate) fn labels(config: &Config) -> Option<usize> {
    let named = config.optional::<Map<String, Value>>("id2label").map(|names| names.len()).filter(|&count| count > 0);
    named.or_else(|| config.has("num_labels").then(|| config.size("num_labels", 2)))
}

/// An encoder's classifier reads the first token through a `hidden` layer. Any other encoder keeps its mean pooling.
pub(super) fn with_head(config: &Config, spec: ModelSpec, layers: (&str, Activation, &str)) -> ModelSpec {
    if is_saved_as(config, CLASSIFIER) { with_two_layers(config, spec, Pooling::Cls, layers) } else { spec }
}

/// An encoder-decoder's classifier gives the text to both sides, and reads the decoder at the text's last end token.
pub(super) fn with_classification_head(config: &Config, spec: ModelSpec, start: DecoderStart) -> ModelSpec {
    if let DecoderStart::Token(token) = start
        && token as usize >= spec.network.main.embedding.tokens.outputs()
    {
        config.invalid("decoder_start_token_id", "it must be an id of the vocabulary");
    }
    let end = match config.peek("eos_token_id") {
        Some(Value::Array(_)) => config.or::<[Token; 1]>("eos_token_id", [0])[0],
        _ => config.or("eos_token_id", 0),
    };
    let layers = ("classification_head.dense", TANH, "classification_head.out_proj");
    ModelSpec { decoder_start: Some(start), ..with_two_layers(config, spec, Pooling::LastOf(end), layers) }
}

/// A decoder's classifier scores the last token that is not the pad token.
pub(super) fn with_score(config: &Config, model_type: &str, spec: ModelSpec) -> ModelSpec {
    let usual_pad = match model_type {
        _ if model_type.starts_with("gemma") => Some(0),
        "glm4" => Some(151_329),
        "ministral3" => Some(11),
        "olmo2" | "olmo3" | "opt" => Some(1),
        "smollm3" => Some(128_004),
        "phi3" => Some(32_000),
        _ => None,
    };
    let text = config.section("text_config").unwrap_or_else(|| config.clone());
    // Null means that there is none, and so does the -1 that some Llamas have.
    let pad = match text.peek("pad_token_id") {
        None => usual_pad,
        Some(_) => text.optional::<i64>("pad_token_id").and_then(|pad| pad.try_into().ok()),
    };
    let score = Linear::new("score", labels(config).unwrap_or(2), spec.hidden_size(), false);
    let poolings = vec![pad.map_or(Pooling::Last, Pooling::LastBut)];
    spec.with_head(Head::Labels(Pooler { poolings, stages: vec![PoolerStage::Dense(score, Activation::Identity)] }))
}

/// Multiplies the logits by `factor`, through the weight of a final norm that has no bias. A classifier or an embedder
/// reads that norm's output as it is.
pub(super) fn scale_logits(config: &Config, spec: &mut ModelSpec, factor: f64) {
    if let Some(norm) = &mut spec.network.main.final_norm
        && !is_saved_as(config, CLASSIFIER)
        && !is_saved_as(config, ENCODER)
    {
        norm.weight.0[0].views.push(View::Affine { times: factor, plus: 0.0 });
    }
}

fn with_two_layers(
    config: &Config,
    spec: ModelSpec,
    pooling: Pooling,
    (hidden, activation, last): (&str, Activation, &str),
) -> ModelSpec {
    let hidden_size = spec.hidden_size();
    let stages = vec![
        PoolerStage::Dense(Linear::new(hidden, hidden_size, hidden_size, true), activation),
        PoolerStage::Dense(Linear::new(last, labels(config).unwrap_or(2), hidden_size, true), Activation::Identity),
    ];
    spec.with_head(Head::Labels(Pooler { poolings: vec![pooling], stages }))
}
