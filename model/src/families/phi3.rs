use serde_json::json;

use super::common::{FeedForward, Linear, slide};
use super::llama::{Biases, rotate, unrotated};
use super::rotary::RotaryFields;
use crate::config::Config;
use crate::spec::{ModelSpec, Part, View};

/// Phi-3 is Llama saved with its projections already fused, and may have a window.
pub(super) fn phi3(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 32_064, "hidden_size": 3072, "intermediate_size": 8192, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
    }));
    let mut spec = unrotated(config, Biases::default());
    rotate(&mut spec, |size, positions| {
        RotaryFields::new(config, size, positions).partial("partial_rotary_factor", 1.0)
    });
    slide(config, &mut spec, |_| true);
    let width = spec.hidden_size();
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let input = &mut layer.attention.body.input;
        *input =
            Linear::new(&format!("model.layers.{index}.self_attn.qkv_proj"), input.weights.outputs(), width, false);
        if let FeedForward::Dense(dense) = &mut layer.feed_forward.body {
            let inner = dense.down.weights.inputs();
            let both = Part::new(format!("model.layers.{index}.mlp.gate_up_proj.weight"), [2 * inner, width]);
            dense.up.weights.parts =
                [0, inner].map(|start| both.clone().viewed(View::Range(start..start + inner))).into();
        }
    }
    spec
}
