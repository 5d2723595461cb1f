use penstock_ops::Activation;
use serde_json::json;

use super::common::{Linear, set_sliding_window, sliding_layers};
use super::llama::{Biases, with_rope};
use super::moe::{Moe, STACKED, Saved, Stacking};
use crate::config::Config;
use crate::spec::{self, ModelSpec, Part, VectorSlot, View};

/// gpt-oss is Llama with attention sinks, a window in every other layer, and experts with biases and a clamped SwiGLU.
pub(super) fn gpt_oss(config: &Config) -> ModelSpec {
    let mut config = config.with_defaults(json!({
        "vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true,
        "sliding_window": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 15e4,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
    }));
    // Its configs carry this field along, and its code does not read it.
    config.set("hidden_act", "silu");
    let config = &config;
    let mut spec = with_rope(config, Biases::of_attention(config));
    let slides = sliding_layers(config, &spec, |index| index % 2 == 0);
    set_sliding_window(config, &mut spec, |index| slides[index]);
    let (hidden_size, stack) = (spec.hidden_size(), &mut spec.network.main);
    for (index, attention) in stack.attentions_mut() {
        let name = format!("model.layers.{index}.self_attn.sinks");
        attention.scores.sinks = Some(VectorSlot::new(name, attention.heads().num_heads));
    }

    let limit = config.positive("swiglu_limit").unwrap_or(7.0) as f32;
    stack.activation = Activation::ClampedSwiglu { alpha: config.or("swiglu_alpha", 1.702), limit };
    let (experts, inner) =
        (Moe::count(config, "num_experts", 128, stack.layers.len()), config.size("intermediate_size", 2880));
    let plain = Moe::new(experts, config.count("num_experts_per_tok", 4, experts), hidden_size, inner);
    let moe = Moe { router: "router", saved: Saved::Stacked(STACKED, Stacking::Interleaved), ..plain };
    let gate_first = View::Rows((0..2).flat_map(|first| (first..2 * inner as u32).step_by(2)).collect());
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        let module = format!("model.layers.{index}.mlp");
        let bias = |name: &str, outputs: usize| Part::new(format!("{module}.{name}_bias"), [experts, outputs]);
        let up_bias =
            Part { views: vec![View::Transposed, gate_first.clone(), View::Transposed], ..bias(STACKED[0], 2 * inner) };
        let biases = [up_bias, bias(STACKED[1], hidden_size)].map(|part| Some(VectorSlot(vec![part])));
        let router = Linear::new(&format!("{module}.router"), experts, hidden_size, true);
        layer.feed_forward.body = spec::Moe { router, biases, ..moe.build(&module) }.into();
    }
    spec
}
