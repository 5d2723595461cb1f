use penstock_ops::{Attention, Mask};
use serde_json::json;

use super::common::{Dense, FeedForward, Linear, heads, set_sliding_window};
use super::gpt2::{ALIASES, gpt2};
use super::llama::{Biases, with_rope};
use crate::config::Config;
use crate::spec::{Mixer, ModelSpec, SelfAttention, VectorSlot};

/// GPTBigCode, the first StarCoder, is GPT-2 with ordinary linear layers, and usually with multi-query attention (MQA).
pub(super) fn gpt_bigcode(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(ALIASES);
    let mut spec = gpt2(config);
    let (hidden_size, all) = (spec.hidden_size(), spec.network.main.heads());
    let kv_heads = if config.or("multi_query", true) { 1 } else { all.num_heads };
    let (heads, size) = (heads(config, all.num_heads, kv_heads, all.head_dim), config.size("n_inner", 4 * hidden_size));
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let linear = |module: &str, outputs, inputs| {
            Linear::new(&format!("transformer.h.{index}.{module}"), outputs, inputs, true)
        };
        let input = linear("attn.c_attn", hidden_size + heads.kv_width(), hidden_size).deinterleaved(heads);
        let mut scores = Attention::new(heads, Mask::Causal);
        scores.scale = if config.or("scale_attn_weights", true) { scores.scale } else { 1.0 };
        let output = linear("attn.c_proj", hidden_size, hidden_size);
        layer.mixer.body = Mixer::Attention(SelfAttention::new(input, scores, output));
        let (up, down) = (linear("mlp.c_fc", size, hidden_size), linear("mlp.c_proj", hidden_size, size));
        layer.feed_forward.body = FeedForward::Dense(Dense::new(up, down));
    }
    spec
}

/// StarCoder 2 is Mistral with LayerNorm, biases and an MLP without a gate.
pub(super) fn starcoder2(config: &Config) -> ModelSpec {
    let config = &config.with_defaults(json!({
        "vocab_size": 49_152, "hidden_size": 3072, "intermediate_size": 12_288, "num_hidden_layers": 30,
        "num_attention_heads": 24, "num_key_value_heads": 2, "hidden_act": "gelu_pytorch_tanh",
        "max_position_embeddings": 4096, "tie_word_embeddings": true,
    }));
    let (bias, eps) = (config.or("use_bias", true), config.or("norm_epsilon", 1e-5));
    let mut spec = with_rope(config, Biases { attention_input: bias, attention_output: bias, feed_forward: bias });
    set_sliding_window(config, &mut spec, |_| true);
    let (hidden_size, size) = (spec.hidden_size(), config.size("intermediate_size", 12_288));
    let norm = |module: &str| Some(VectorSlot::layer_norm(module, hidden_size, eps));
    spec.network.main.final_norm = norm("model.norm");
    for (index, layer) in spec.network.main.layers.iter_mut().enumerate() {
        let at = |module: &str| format!("model.layers.{index}.{module}");
        layer.mixer.norm = norm(&at("input_layernorm"));
        layer.feed_forward.norm = norm(&at("post_attention_layernorm"));
        let up = Linear::new(&at("mlp.c_fc"), size, hidden_size, bias);
        let down = Linear::new(&at("mlp.c_proj"), hidden_size, size, bias);
        layer.feed_forward.body = FeedForward::Dense(Dense::new(up, down));
    }
    spec
}
