use serde_json::json;

use super::common::{Dense, FeedForward, Linear};
use super::llama::{Biases, add_rope, without_rope};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{Head, LayerLayout, ModelSpec, VectorSlot};

/// Phi-1 and Phi-2 are built like GPT-J, under Llama's names, and may have a LayerNorm for each query and key head.
pub(super) fn phi(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 51_200, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24,
        "hidden_act": "gelu_new",
    }));
    let mut spec = without_rope(config, Biases { attention_input: true, ..Biases::default() });
    add_rope(&mut spec, |size, positions| {
        RopeConfig::new(config, size, positions).partial("partial_rotary_factor", 0.5)
    });
    let (hidden_size, size) = (spec.hidden_size(), config.size("intermediate_size", 8192));
    let (eps, stack) = (config.or("layer_norm_eps", 1e-5), &mut spec.network.main);
    let norm = |module: &str, width: usize| VectorSlot::layer_norm(module, width, eps);
    (stack.layout, stack.final_norm) =
        (LayerLayout::ParallelResidual, Some(norm("model.final_layernorm", hidden_size)));
    for (index, layer) in stack.layers.iter_mut().enumerate() {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        [layer.mixer.norm, layer.feed_forward.norm] = [(); 2].map(|()| Some(norm(&at("input_layernorm"), hidden_size)));
        let up = Linear::new(&at("mlp.fc1"), size, hidden_size, true);
        let down = Linear::new(&at("mlp.fc2"), hidden_size, size, true);
        layer.feed_forward.body = FeedForward::Dense(Dense::new(up, down));
    }
    for (index, attention) in stack.attentions_mut() {
        let (at, heads) = (|module: &str| format!("model.layers.{index}.self_attn.{module}"), attention.heads());
        attention.output = Linear::new(&at("dense"), hidden_size, heads.num_heads * heads.head_dim, true);
        let norms = ["q_layernorm", "k_layernorm"].map(|module| norm(&at(module), heads.head_dim));
        attention.head_norms = config.or("qk_layernorm", false).then_some(norms);
    }
    spec.network.head = Head::Tokens(Linear::new("lm_head", stack.embedding.tokens.outputs(), hidden_size, true));
    spec
}
