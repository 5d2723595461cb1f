use serde_json::json;

use super::common::{set_sliding_window, sliding_layers};
use super::llama::{Biases, add_rope, add_rope_by_layer_type, rms_norm_eps, with_rope, without_rope};
use super::moe::Moe;
use super::qwen::add_projection_norms;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, VectorSlot};

/// OLMo 2 is Llama with a norm of each sublayer's output in place of its input, and QK-norm over whole projections.
pub(super) fn olmo2(config: &Config) -> ModelSpec {
    let mut spec = olmo(config);
    add_rope(&mut spec, |size, positions| RopeConfig::new(config, size, positions));
    spec
}

/// OLMo 3 has a window in three layers of four, and scales RoPE only in the fourth.
pub(super) fn olmo3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"sliding_window": 4096}));
    let mut spec = olmo(config);
    let slides = sliding_layers(config, &spec, |index| (index + 1) % 4 != 0);
    set_sliding_window(config, &mut spec, |index| slides[index]);
    // Transformers gives an older config's `rope_theta` to the layers with full attention alone.
    add_rope_by_layer_type(config, &mut spec, &slides, [(Some("rope_theta"), 5e5), (None, 5e5)]);
    spec
}

/// OLMoE is Llama with QK-norm over whole projections, and a mixture of experts for each feed-forward.
pub(super) fn olmoe(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 50_304, "hidden_size": 2048, "num_hidden_layers": 16, "num_attention_heads": 16,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5,
    }));
    if config.has("clip_qkv") {
        config.unsupported("clip_qkv", "It serves OLMoE without that clamp, as the published models are.");
    }
    let mut spec = with_rope(config, Biases::of_attention(config));
    add_projection_norms(config, &mut spec);
    let experts = Moe::count(config, "num_experts", 64, spec.network.main.layers.len());
    let top_k = config.count("num_experts_per_tok", 8, experts);
    let mut moe = Moe::new(experts, top_k, spec.hidden_size(), config.size("intermediate_size", 2048));
    moe.routing.normalize = config.or("norm_topk_prob", false).then_some(0.0);
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        layer.feed_forward.body = moe.build(&format!("model.layers.{index}.mlp")).into();
    }
    spec
}

fn olmo(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"vocab_size": 50_304, "rms_norm_eps": 1e-5}));
    let mut spec = without_rope(config, Biases::of_attention(config));
    add_projection_norms(config, &mut spec);
    let (hidden_size, eps) = (spec.hidden_size(), rms_norm_eps(config));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let norm = |module: &str| VectorSlot::rms_norm(&format!("model.layers.{index}.{module}"), hidden_size, eps);
        (layer.mixer.norm, layer.feed_forward.norm) = (None, None);
        layer.mixer.output_norm = Some(norm("post_attention_layernorm"));
        layer.feed_forward.output_norm = Some(norm("post_feedforward_layernorm"));
    }
    spec
}
