//! Liquid's models, which have a gated short convolution in place of most attention layers.

use penstock_ops::{Activation, Convolution, Routing, Scoring};
use serde_json::json;

use super::common::{Dense, FeedForward, Linear, layer_types, set_sliding_window};
use super::llama::{Biases, add_rope, add_rope_by_layer_type, rms_norm_eps, without_rope};
use super::moe::{Moe, Saved};
use super::qwen::add_qk_norm;
use super::recurrent::{Mixer, convolution, kernel_size, outputs_of};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{Alias, ModelSpec, OutputGate, Recurrent, VectorSlot, View};

/// LFM2 is Qwen3 with convolutions, under other names.
pub(super) fn lfm2(config: &Config) -> ModelSpec {
    let mut config = config
        .with_aliases(&[("block_ff_dim", "intermediate_size")])
        .with_defaults(json!({"hidden_size": 2560, "intermediate_size": 12_288}));
    if config.or("block_auto_adjust_ff_dim", true) {
        let factor = config.positive("block_ffn_dim_multiplier").unwrap_or(1.0);
        let scaled = (factor * (2 * config.size("intermediate_size", 1) / 3) as f64) as u32;
        config.set("intermediate_size", (scaled as usize).next_multiple_of(config.size("block_multiple_of", 256)));
    }
    let attends: Option<Vec<usize>> = config.optional("full_attn_idxs");
    second_generation(&config, |index| attends.as_ref().is_none_or(|attends| attends.contains(&index)))
}

/// LFM2-MoE has experts with a sigmoid router after its first few layers.
pub(super) fn lfm2_moe(config: &Config) -> ModelSpec {
    config.require("layer_types");
    let config = &config.with_defaults(json!({"hidden_size": 2048, "intermediate_size": 7168}));
    let mut spec = second_generation(config, |_| true);
    let experts = Moe::count(config, "num_experts", 32, spec.network.main.layers.len());
    let top_k = config.count("num_experts_per_tok", 4, experts);
    let moe = Moe {
        saved: Saved::Apart(&["w1", "w3", "w2"]),
        choice_bias: config.or("use_expert_bias", true).then_some("expert_bias"),
        routing: Routing {
            scoring: Scoring::Sigmoid,
            normalize: config.or("norm_topk_prob", true).then_some(1e-6),
            scale: config.or("routed_scaling_factor", 1.0),
            ..Routing::top(top_k)
        },
        ..Moe::new(experts, top_k, spec.hidden_size(), config.size("moe_intermediate_size", 1792))
    };
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate().skip(config.or("num_dense_layers", 2)) {
        layer.feed_forward.body = moe.build(&format!("model.layers.{index}.feed_forward")).into();
    }
    spec
}

/// LFM3 adds sliding windows with a RoPE of their own, a gate for each attention head, and a norm after each sublayer.
pub(super) fn lfm3(config: &Config) -> ModelSpec {
    let config = &with_common_defaults(&config.with_aliases(&[("rms_norm_eps", "norm_eps")]).with_defaults(json!({
        "vocab_size": 128_000, "hidden_size": 2048, "intermediate_size": 7680, "num_hidden_layers": 24,
        "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
            "sliding_attention": {"rope_theta": 1e4},
        },
    })));
    let mut spec = without_rope(config, Biases::of_attention(config));
    let usual = |index: usize| match index % 4 {
        2 => "full_attention",
        0 if index > 0 => "sliding_attention",
        _ => "conv",
    };
    let known = ["conv", "full_attention", "sliding_attention"];
    let types = layer_types(config, spec.network.main.layers.len(), &known, usual);
    let slides = Vec::from_iter(types.iter().map(|&kind| kind == "sliding_attention"));
    set_sliding_window(config, &mut spec, |index| slides[index]);
    add_rope_by_layer_type(config, &mut spec, &slides, [(Some("rope_theta"), 1e6); 2]);
    add_qk_norm(config, &mut spec);
    let (hidden_size, eps, is_gated) =
        (spec.hidden_size(), rms_norm_eps(config), config.or("use_attention_gate", true));
    for (index, attention) in spec.network.main.attentions_mut().filter(|_| is_gated) {
        let (module, heads) = (format!("model.layers.{index}.self_attn"), attention.heads().num_heads);
        let mut linear = Linear::new(&format!("{module}.g_proj"), heads, hidden_size, false);
        let part = &mut linear.weights.parts[0];
        part.alias = Some(Alias { name: format!("{module}.gate_proj.weight"), shape: part.shape.clone(), start: 0 });
        attention.gate = Some(OutputGate { linear, by_head: true, activation: Activation::Sigmoid });
    }
    if config.or("use_sandwich_norm", true) {
        for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
            let norm =
                |name: &str| Some(VectorSlot::rms_norm(&format!("model.layers.{index}.{name}"), hidden_size, eps));
            (layer.mixer.output_norm, layer.feed_forward.output_norm) =
                (norm("post_operator_norm"), norm("post_ffn_norm"));
        }
    }
    with_convolutions(config, spec, &types)
}

fn with_common_defaults(config: &Config) -> Config {
    let mut config = config.with_defaults(json!({
        "vocab_size": 65_536, "num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6,
        "tie_word_embeddings": true,
    }));
    config.set("rms_norm_eps", config.or("norm_eps", 1e-5));
    config.set("hidden_act", "silu");
    config
}

/// Without `layer_types`, the layers that `attends` picks have attention.
fn second_generation(config: &Config, attends: impl Fn(usize) -> bool) -> ModelSpec {
    let config = &with_common_defaults(&config.with_aliases(&[("tie_embedding", "tie_word_embeddings")]));
    let mut spec = without_rope(config, Biases::default());
    add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    let (hidden_size, eps) = (spec.hidden_size(), rms_norm_eps(config));
    for (index, attention) in spec.network.main.attentions_mut() {
        let (at, size) = (|name: &str| format!("model.layers.{index}.self_attn.{name}"), attention.heads().head_dim);
        attention.head_norms =
            Some(["q_layernorm", "k_layernorm"].map(|name| VectorSlot::rms_norm(&at(name), size, eps)));
        attention.output = Linear::new(&at("out_proj"), hidden_size, attention.output.weights.inputs(), false);
    }
    let usual = |index: usize| if attends(index) { "full_attention" } else { "conv" };
    let types = layer_types(config, spec.network.main.layers.len(), &["conv", "full_attention"], usual);
    with_convolutions(config, spec, &types)
}

/// Also gives the norms and the feed-forwards their names.
fn with_convolutions(config: &Config, mut spec: ModelSpec, types: &[&str]) -> ModelSpec {
    let (width, inner, eps) = (spec.hidden_size(), config.size("intermediate_size", 1), rms_norm_eps(config));
    let (taps, bias) = (kernel_size(config, "conv_L_cache", 3), config.or("conv_bias", false));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let at = |name: &str| format!("model.layers.{index}.{name}");
        layer.mixer.norm = Some(VectorSlot::rms_norm(&at("operator_norm"), width, eps));
        layer.feed_forward.norm = Some(VectorSlot::rms_norm(&at("ffn_norm"), width, eps));
        let [gate, up] = ["feed_forward.w1", "feed_forward.w3"].map(|name| Linear::new(&at(name), inner, width, false));
        let down = Linear::new(&at("feed_forward.w2"), width, inner, false);
        layer.feed_forward.body = FeedForward::Dense(Dense::new(gate.gating(up), down));
        if types[index] == "conv" {
            // It is saved as the input's gates, the output's gates and the channels.
            let (saved, all) = (Linear::new(&at("conv.in_proj"), 3 * width, width, bias), 0..width);
            layer.mixer.body = Mixer::Recurrent(Recurrent {
                input: outputs_of(&saved, &[2 * width..3 * width, 0..2 * width].map(View::Range)),
                convolution: Convolution { gated: true, ..convolution(&at("conv.conv"), &[all], taps, bias) },
                scanner: None,
                output: Linear::new(&at("conv.out_proj"), width, width, bias),
            });
        }
    }
    spec.network.main.final_norm = Some(VectorSlot::rms_norm("model.embedding_norm", width, eps));
    spec
}
