use penstock_ops::RopeStyle;
use serde_json::json;

use super::llama::{Biases, add_rope, rms_norm_eps, without_rope};
use super::phi3::with_fused_gate_and_up;
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, VectorSlot};

/// GLM-4 is Llama with a norm on each side of a sublayer, and GPT-J's RoPE on half of each head.
pub(super) fn glm4(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 151_552, "intermediate_size": 13_696, "num_hidden_layers": 40, "num_key_value_heads": 2,
        "head_dim": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1.5625e-7,
    }));
    let biases = Biases { attention_input: config.or("attention_bias", true), ..Biases::default() };
    let mut spec = without_rope(config, biases);
    add_rope(&mut spec, |size, positions| {
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", 0.5)
    });
    spec.network.main.rotaries[0].style = RopeStyle::GptJ;
    let (hidden_size, eps) = (spec.hidden_size(), rms_norm_eps(config));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let norm = |module: &str| VectorSlot::rms_norm(&format!("model.layers.{index}.{module}"), hidden_size, eps);
        layer.mixer.output_norm = Some(norm("post_self_attn_layernorm"));
        layer.feed_forward.output_norm = Some(norm("post_mlp_layernorm"));
    }
    with_fused_gate_and_up(spec)
}
