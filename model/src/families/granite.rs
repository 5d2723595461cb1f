use super::common::{FeedForward, activation, layer_types};
use super::granite_moe::{experts, shared_mlp};
use super::heads::scale_logits;
use super::llama::{Biases, add_rope, llama, rms_norm_eps, with_rope, without_rope};
use super::moe::shared_size;
use super::recurrent::{Mamba2, kernel_size, scan_heads};
use super::rotary::RopeConfig;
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

/// Granite 4 has Mamba-2 in place of most attention layers, often no RoPE, and may have experts beside each MLP.
pub(super) fn granite_hybrid(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(&[("layers_block_type", "layer_types")]);
    let mut spec = without_rope(config, Biases::of_attention(config));
    if config.text("position_embedding_type", "nope") == "rope" {
        add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    } else {
        spec.network.main.attentions_mut().for_each(|(_, attention)| attention.rotary = None);
    }
    let (width, layers) = (spec.hidden_size(), &mut spec.network.main.layers);
    let types = layer_types(config, layers.len(), &["full_attention", "linear_attention"], |_| "linear_attention");
    let mamba = types.contains(&"linear_attention").then(|| mamba(config, width));
    let moe = (config.or("num_local_experts", 8_usize) > 0).then(|| experts(config, width, layers.len()));
    let inner = config.size("shared_intermediate_size", 1024);
    for (index, layer) in layers.iter_mut().enumerate() {
        let at = |name: &str| format!("model.layers.{index}.{name}");
        if let Some(mamba) = mamba.as_ref().filter(|_| types[index] == "linear_attention") {
            layer.mixer.body = mamba.build(&at("mamba"));
        }
        let mlp = shared_mlp(index, width, inner);
        layer.feed_forward.body = match &moe {
            Some(moe) => spec::Moe { shared: Some(mlp), ..moe.build(&at("block_sparse_moe")) }.into(),
            None => FeedForward::Dense(mlp),
        };
    }
    add_multipliers(config, &mut spec);
    spec
}

fn mamba(config: &Config, hidden_size: usize) -> Mamba2 {
    let inner = config.count("mamba_expand", 2, 64) * hidden_size;
    let mut heads = scan_heads(config, [("mamba_n_groups", 1), ("mamba_n_heads", 128), ("mamba_d_state", 256)], 1);
    heads.value_dim = inner.div_ceil(heads.value_heads);
    let stated = config.peek("mamba_d_head").filter(|size| !size.is_null() && *size != "auto");
    if heads.values() != inner || stated.is_some_and(|size| *size != heads.value_dim) {
        config.invalid(
            "mamba_n_heads",
            &format!("times `mamba_d_head` it must be `mamba_expand` times the hidden size, {inner}"),
        );
    }
    Mamba2 {
        hidden_size,
        heads,
        taps: kernel_size(config, "mamba_d_conv", 4),
        eps: rms_norm_eps(config),
        activation: activation(config, "hidden_act", "silu"),
        projection_bias: config.or("mamba_proj_bias", false),
        convolution_bias: config.unless_off("mamba_conv_bias"),
        dt_limits: Mamba2::dt_limits(config),
    }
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
