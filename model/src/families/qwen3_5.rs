//! The Qwens that have a gated delta net in place of most attention layers.

use penstock_ops::Activation;
use serde_json::json;

use super::common::{Linear, activation, layer_types};
use super::gemma::add_one_to_norm_weights;
use super::llama::{Biases, add_rope, rms_norm_eps, without_rope};
use super::moe::qwen_moe;
use super::qwen::{add_qk_norm, has_experts, is_sparse};
use super::recurrent::{DeltaNet, kernel_size, outputs_of, scan_heads};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, OutputGate, View};

/// Qwen3.5 is Qwen3 with delta nets, gated attention, partial RoPE, and norms that add one to their weights.
pub(super) fn qwen3_5(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 248_320, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 32,
        "num_attention_heads": 16, "num_key_value_heads": 4,
    }));
    hybrid(config, false)
}

/// Qwen3.5-MoE has Qwen2-MoE's experts in every layer.
pub(super) fn qwen3_5_moe(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }));
    with_experts(config, qwen3_5(config), true, |_| true)
}

/// Qwen3-Next is Qwen3.5-MoE with its delta net's projections saved in another way, and any layer may be dense.
pub(super) fn qwen3_next(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
        "num_attention_heads": 16, "num_key_value_heads": 2, "num_experts": 512, "num_experts_per_tok": 10,
        "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }));
    let spec = hybrid(config, true);
    if has_experts(config) {
        with_experts(config, spec, config.or("norm_topk_prob", true), is_sparse(config))
    } else {
        spec
    }
}

pub(super) fn with_experts(
    config: &Config,
    mut spec: ModelSpec,
    normalize: bool,
    is_sparse: impl Fn(usize) -> bool,
) -> ModelSpec {
    let moe = qwen_moe(config, spec.hidden_size(), spec.network.main.layers.len(), normalize);
    let sparse = spec.network.main.layers.iter_mut().enumerate().filter(|(index, _)| is_sparse(*index));
    sparse.for_each(|(index, layer)| layer.feed_forward.body = moe(index));
    spec
}

fn hybrid(config: &Config, interleaved: bool) -> ModelSpec {
    // Transformers ignores the field in these families and other servers follow it, so only its usual value is safe.
    if activation(config, "output_gate_type", "silu") != Activation::Silu {
        config.unsupported("output_gate_type", "In this family a delta net's output gate is silu.");
    }
    let config = &config.with_defaults(json!({"head_dim": 256, "max_position_embeddings": 32_768}));
    let mut spec = without_rope(config, Biases::of_attention(config));
    add_rope(&mut spec, |size, positions| {
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", 0.25)
    });
    add_qk_norm(config, &mut spec);
    add_output_gates(config, &mut spec);
    let (net, layers) =
        (DeltaNet { interleaved, ..delta_net(config, spec.hidden_size()) }, &mut spec.network.main.layers);
    let period = config.size("full_attention_interval", 4);
    let usual = |index: usize| if (index + 1).is_multiple_of(period) { "full_attention" } else { "linear_attention" };
    let types = layer_types(config, layers.len(), &["full_attention", "linear_attention"], usual);
    for (index, layer) in layers.iter_mut().enumerate().filter(|(index, _)| types[*index] == "linear_attention") {
        layer.mixer.body = net.build(&format!("model.layers.{index}.linear_attn"));
    }
    add_one_to_norm_weights(spec)
}

pub(super) fn delta_net(config: &Config, hidden_size: usize) -> DeltaNet {
    let fields = [("linear_num_key_heads", 16), ("linear_num_value_heads", 32), ("linear_key_head_dim", 128)];
    DeltaNet {
        hidden_size,
        heads: scan_heads(config, fields, config.size("linear_value_head_dim", 128)),
        taps: kernel_size(config, "linear_conv_kernel_dim", 4),
        eps: rms_norm_eps(config),
        activation: activation(config, "hidden_act", "silu"),
        gate: Activation::Silu,
        interleaved: false,
    }
}

/// Makes `q_proj` twice as wide: each head's queries are followed by the gates of its output.
pub(super) fn add_output_gates(config: &Config, spec: &mut ModelSpec) {
    let (hidden_size, bias) = (spec.hidden_size(), Biases::of_attention(config).attention_input);
    for (index, attention) in spec.network.main.attentions_mut() {
        let (count, size) = (attention.heads().num_heads, attention.heads().head_dim);
        let saved = Linear::new(&format!("model.layers.{index}.self_attn.q_proj"), 2 * count * size, hidden_size, bias);
        let [queries, linear] =
            [0..size, size..2 * size].map(|kept| outputs_of(&saved, &[View::Periodic { period: 2 * size, kept }]));
        attention.input.weights.parts.splice(..1, queries.weights.parts);
        if let Some((all, own)) = attention.input.bias.as_mut().zip(queries.bias) {
            all.0.splice(..1, own.0);
        }
        attention.gate = Some(OutputGate { linear, by_head: false, activation: Activation::Sigmoid });
    }
}
