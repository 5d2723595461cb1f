use serde_json::json;

use super::common::{FeedForward, Linear, set_sliding_window};
use super::llama::{Biases, add_rope, without_rope};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{ModelSpec, Part, SelfAttention, View};

/// Phi-3 is Llama saved with its projections already fused, and may have a window.
pub(super) fn phi3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    }));
    let mut spec = without_rope(config, Biases::default());
    add_rope(&mut spec, |size, positions| {
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", 1.0)
    });
    set_sliding_window(config, &mut spec, |_| true);
    let hidden_size = spec.hidden_size();
    for (index, SelfAttention { input, .. }) in spec.network.main.attentions_mut() {
        *input = Linear::new(
            &format!("model.layers.{index}.self_attn.qkv_proj"),
            input.weights.outputs(),
            hidden_size,
            false,
        );
    }
    with_fused_gate_and_up(spec)
}

/// Reads each feed-forward's gate and up projections from the two halves of `gate_up_proj`.
pub(super) fn with_fused_gate_and_up(mut spec: ModelSpec) -> ModelSpec {
    let hidden_size = spec.hidden_size();
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        if let FeedForward::Dense(dense) = &mut layer.feed_forward.body {
            let intermediate_size = dense.down.weights.inputs();
            let both = Part::new(
                format!("model.layers.{index}.mlp.gate_up_proj.weight"),
                [2 * intermediate_size, hidden_size],
            );
            dense.up.weights.parts = [0, intermediate_size]
                .map(|start| both.clone().viewed(View::Range(start..start + intermediate_size)))
                .into();
        }
    }
    spec
}
