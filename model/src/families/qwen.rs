use serde_json::json;

use super::common::{FeedForward, set_sliding_window, sliding_layers};
use super::llama::{Biases, rms_norm_eps, with_rope};
use super::moe::{Moe, STACKED, Saved, Stacking, qwen_moe};
use crate::config::Config;
use crate::spec::{ModelSpec, NormSpan, VectorSlot};

/// Qwen2 is Llama with biases on its queries, keys and values.
pub(super) fn qwen2(config: &Config) -> ModelSpec {
    let first_window = config.or("max_window_layers", 28);
    qwen(config, Biases { attention_input: true, ..Biases::default() }, |index| index >= first_window)
}

/// Qwen2-MoE is Qwen2 with a mixture of experts, and a gated shared expert, for some or all of its feed-forwards.
pub(super) fn qwen2_moe(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16,
        "num_key_value_heads": 16,
    }));
    let (biases, windowed) = (
        Biases { attention_input: config.or("qkv_bias", true), ..Biases::default() },
        config.or("max_window_layers", 28),
    );
    let mut spec = qwen(config, biases, |index| index % 2 == 0 && index < windowed);
    if has_experts(config) {
        let moe =
            qwen_moe(config, spec.hidden_size(), spec.network.main.layers.len(), config.or("norm_topk_prob", false));
        set_sparse_layers(config, &mut spec, moe);
    }
    spec
}

/// The text model of Qwen2-VL and Qwen2.5-VL.
pub(super) fn qwen2_vl(config: &Config) -> ModelSpec {
    qwen2(&config.with_defaults(json!({
        "vocab_size": 152_064, "hidden_size": 8192, "intermediate_size": 29_568, "num_hidden_layers": 80,
        "num_attention_heads": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "max_window_layers": 80,
    })))
}

/// The text model of Qwen3-VL, which never has a window.
pub(super) fn qwen3_vl(config: &Config) -> ModelSpec {
    let mut config = config.with_defaults(json!({"rope_theta": 5e5, "max_position_embeddings": 128_000}));
    config.set("use_sliding_window", false);
    qwen3(&config)
}

/// Qwen3 is Llama with QK-norm: each query and key head is normalized before RoPE.
pub(super) fn qwen3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({"head_dim": 128}));
    let first_window = config.or("max_window_layers", 28);
    let mut spec = qwen(config, Biases::of_attention(config), |index| index >= first_window);
    add_qk_norm(config, &mut spec);
    spec
}

/// Qwen3-MoE is Qwen3 with a mixture of experts for some or all of its feed-forwards.
pub(super) fn qwen3_moe(config: &Config) -> ModelSpec {
    let defaults =
        json!({"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4});
    qwen3_with_experts(&config.with_defaults(defaults), None)
}

/// The text model of Qwen3-VL-MoE, whose stacked experts transformers 4 saved transposed.
pub(super) fn qwen3_vl_moe(config: &Config) -> ModelSpec {
    let mut config = config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "num_attention_heads": 16,
        "num_key_value_heads": 16, "max_position_embeddings": 128_000, "rope_theta": 5e5,
        "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
    }));
    config.set("use_sliding_window", false);
    config.set("norm_topk_prob", true);
    qwen3_with_experts(&config, Some(Stacking::ByShape))
}

fn qwen3_with_experts(config: &Config, stacking: Option<Stacking>) -> ModelSpec {
    let mut spec = qwen(config, Biases::of_attention(config), |_| true);
    add_qk_norm(config, &mut spec);
    let experts = Moe::count(config, "num_experts", 128, spec.network.main.layers.len());
    let top_k = config.count("num_experts_per_tok", 8, experts);
    let mut moe = Moe::new(experts, top_k, spec.hidden_size(), config.size("moe_intermediate_size", 768));
    moe.routing.normalize = config.or("norm_topk_prob", false).then_some(0.0);
    moe.saved = stacking.map_or(moe.saved, |stacking| Saved::Stacked(STACKED, stacking));
    set_sparse_layers(config, &mut spec, |index| moe.build(&format!("model.layers.{index}.mlp")).into());
    spec
}

pub(super) fn has_experts(config: &Config) -> bool {
    config.optional::<usize>("num_experts") != Some(0)
}

/// Whether the layer of an index has experts.
pub(super) fn is_sparse(config: &Config) -> impl Fn(usize) -> bool + use<> {
    let (every, dense) = (config.size("decoder_sparse_step", 1), config.or("mlp_only_layers", Vec::<usize>::new()));
    move |index| (index + 1) % every == 0 && !dense.contains(&index)
}

fn set_sparse_layers(config: &Config, spec: &mut ModelSpec, moe: impl Fn(usize) -> FeedForward) {
    let (layers, is_sparse) = (spec.network.main.layers.iter_mut().enumerate(), is_sparse(config));
    layers.filter(|(index, _)| is_sparse(*index)).for_each(|(index, layer)| layer.feed_forward.body = moe(index));
}

/// If the config turns the window on and lists no `layer_types`, the layers that `slides` picks have it.
fn qwen(config: &Config, biases: Biases, slides: impl Fn(usize) -> bool) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
        "max_position_embeddings": 32_768, "sliding_window": 4096,
    }));
    let mut spec = with_rope(config, biases);
    if config.or("use_sliding_window", false) {
        let slides = sliding_layers(config, &spec, slides);
        set_sliding_window(config, &mut spec, |index| slides[index]);
    }
    spec
}

pub(super) fn add_qk_norm(config: &Config, spec: &mut ModelSpec) {
    let (size, eps) = (spec.network.main.heads().head_dim, rms_norm_eps(config));
    for (index, attention) in spec.network.main.attentions_mut() {
        let norm = |module: &str| VectorSlot::rms_norm(&format!("model.layers.{index}.self_attn.{module}"), size, eps);
        attention.head_norms = Some([norm("q_norm"), norm("k_norm")]);
    }
}

/// Adds one norm over all the query heads, and one over all the key heads.
pub(super) fn add_projection_norms(config: &Config, spec: &mut ModelSpec) {
    let (heads, eps) = (spec.network.main.heads(), rms_norm_eps(config));
    for (index, attention) in spec.network.main.attentions_mut() {
        let norm = |module: &str, count: usize| {
            VectorSlot::rms_norm(&format!("model.layers.{index}.self_attn.{module}"), count * heads.head_dim, eps)
        };
        attention.head_norms = Some([norm("q_norm", heads.num_heads), norm("k_norm", heads.num_kv_heads)]);
        attention.norm_span = NormSpan::Projection;
    }
}
