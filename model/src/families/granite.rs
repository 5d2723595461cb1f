use super::granite_moe::{experts, shared_mlp};
use super::heads::scale_logits;
use super::llama::{Biases, llama, with_rope};
use super::moe::shared_size;
use crate::config::Config;
use crate::spec::{self, ModelSpec};

/// Granite is Llama with four constant multipliers.
pub(super) fn granite(config: &Config) -> ModelSpec {
    let mut spec = llama(config);
    add_multipliers(config, &mut spec);
    spec
}

/// Granite-MoE is Granite with a mixture of experts for each feed-forward.
pub(super) fn granite_moe(config: &Config) -> ModelSpec {
    with_experts(config, None)
}

pub(super) fn granite_moe_shared(config: &Config) -> ModelSpec {
    with_experts(config, shared_size(config, "shared_intermediate_size", 0))
}

fn with_experts(config: &Config, shared_size: Option<usize>) -> ModelSpec {
    let mut spec = with_rope(config, Biases::of_attention(config));
    let (hidden_size, layers) = (spec.hidden_size(), &mut spec.network.main.layers);
    let moe = experts(config, hidden_size, layers.len());
    for (index, layer) in layers.iter_mut().enumerate() {
        let shared = shared_size.map(|size| shared_mlp(index, hidden_size, size));
        layer.feed_forward.body =
            spec::Moe { shared, ..moe.build(&format!("model.layers.{index}.block_sparse_moe")) }.into();
    }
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
