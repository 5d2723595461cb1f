use super::heads::scale_logits;
use super::llama::llama;
use crate::config::Config;
use crate::spec::ModelSpec;

/// Granite is Llama with four constant multipliers.
pub(super) fn granite(config: &Config) -> ModelSpec {
    let mut spec = llama(config);
    add_multipliers(config, &mut spec);
    spec
}

/// Each sublayer's output is to be multiplied by `residual_multiplier`. The residual stream is held divided by that
/// instead, which costs nothing: only RMSNorms read it, and they give the same if their epsilon is scaled to match.
pub(super) fn add_multipliers(config: &Config, spec: &mut ModelSpec) {
    let [embedding, residual, attention, logits] =
        ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"]
            .map(|field| config.positive(field).unwrap_or(1.0));
    scale_logits(config, spec, logits.recip());
    let stack = &mut spec.network.main;
    stack.embedding.scale = (embedding / residual) as f32;
    stack.attentions_mut().for_each(|(_, it)| it.scores.scale = attention as f32);
    let norms = stack.layers.iter_mut().flat_map(|layer| [&mut layer.mixer.norm, &mut layer.feed_forward.norm]);
    norms.chain([&mut stack.final_norm]).flatten().for_each(|norm| norm.eps /= residual.powi(2) as f32);
}
