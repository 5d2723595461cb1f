use penstock_ops::{Attention, Mask};

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads, tied};
use crate::config::Config;
use crate::spec::{
    Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, Part, Positions, SelfAttention, Sublayer, VectorSlot, View,
};

pub(super) const ALIASES: &[(&str, &str)] = &[
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("max_position_embeddings", "n_positions"),
];

pub(super) fn gpt2(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(ALIASES);
    let (vocab_size, hidden_size) = (config.size("vocab_size", 50_257), config.size("n_embd", 768));
    let (intermediate_size, positions) = (config.size("n_inner", 4 * hidden_size), config.size("n_positions", 1024));
    let (heads, eps) = (even_heads(config, "n_head", 12, hidden_size), config.or("layer_norm_epsilon", 1e-5));
    let scale_by_size = config.or("scale_attn_weights", true);
    let scale_by_depth = config.or("scale_attn_by_inverse_layer_idx", false);

    let layer = |index: usize| {
        let at = |module: &str| format!("transformer.h.{index}.{module}");
        let mut scores = Attention::new(heads, Mask::Causal);
        scores.scale = if scale_by_size { scores.scale } else { 1.0 };
        scores.scale /= if scale_by_depth { (index + 1) as f32 } else { 1.0 };
        let (input, output) = (
            conv1d(&at("attn.c_attn"), 3 * hidden_size, hidden_size),
            conv1d(&at("attn.c_proj"), hidden_size, hidden_size),
        );
        let (up, down) = (
            conv1d(&at("mlp.c_fc"), intermediate_size, hidden_size),
            conv1d(&at("mlp.c_proj"), hidden_size, intermediate_size),
        );
        let norm = |module: &str| VectorSlot::layer_norm(&at(module), hidden_size, eps);
        Layer {
            mixer: Sublayer::new(norm("ln_1"), Mixer::Attention(SelfAttention::new(input, scores, output))),
            cross_attention: None,
            feed_forward: Sublayer::new(norm("ln_2"), FeedForward::Dense(Dense::new(up, down))),
        }
    };
    let table = MatrixSlot::table("transformer.wpe", positions, hidden_size);
    let decoder = Stack {
        embedding: Embedding {
            positions: Some(Positions { table, offset: 0, pad: None }),
            ..Embedding::new(MatrixSlot::table("transformer.wte", vocab_size, hidden_size))
        },
        rotaries: Vec::new(),
        layout: LayerLayout::PreNorm,
        activation: activation(config, "activation_function", "gelu_new"),
        layers: (0..config.layers("n_layer", 12)).map(layer).collect(),
        final_norm: Some(VectorSlot::layer_norm("transformer.ln_f", hidden_size, eps)),
        hyper: None,
    };
    let tied = tied(config, true, &["transformer.wte"]);
    ModelSpec { positions: Some(positions), ..ModelSpec::new("transformer.", None, decoder, tied) }
}

/// GPT-2's linear layer, which stores its weights as `[inputs, outputs]`.
fn conv1d(module: &str, outputs: usize, inputs: usize) -> Linear {
    let mut linear = Linear::new(module, outputs, inputs, true);
    linear.weights.parts = vec![Part::new(format!("{module}.weight"), [inputs, outputs]).viewed(View::Transposed)];
    linear
}
