use serde_json::json;

use super::llama::{Biases, add_rope, without_rope};
use super::moe::deepseek_moe;
use super::qwen::add_qk_norm;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::ModelSpec;

/// GLM-4.5 is Llama with RoPE on a part of each head, and with DeepSeek-V3's experts after its first layers.
pub(super) fn glm4_moe(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_552, "intermediate_size": 10_944, "num_hidden_layers": 46, "num_attention_heads": 96,
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5,
        "moe_intermediate_size": 1408, "n_routed_experts": 128, "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1,
    }));
    let mut spec =
        without_rope(config, Biases { attention_input: config.or("attention_bias", false), ..Biases::default() });
    add_rope(&mut spec, |size, positions| {
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", 0.5)
    });
    if config.or("use_qk_norm", false) {
        add_qk_norm(config, &mut spec);
    }
    let moe = deepseek_moe(config, spec.hidden_size(), spec.network.main.layers.len());
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate().skip(config.or("first_k_dense_replace", 1)) {
        layer.feed_forward.body = moe(index);
    }
    spec
}
