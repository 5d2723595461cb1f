use penstock_ops::{Attention, Mask, RopeStyle};

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads, tied};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{
    Embedding, Head, LayerLayout, MatrixSlot, Mixer, ModelSpec, Rotary, SelfAttention, Sublayer, VectorSlot,
};

/// GPT-J's attention and feed-forward run side by side from one norm.
pub(super) fn gptj(config: &Config) -> ModelSpec {
    let config = &config.with_aliases(super::gpt2::ALIASES);
    let (vocab_size, hidden_size) = (config.size("vocab_size", 50_400), config.size("n_embd", 4096));
    let (intermediate_size, positions) = (config.size("n_inner", 4 * hidden_size), config.length("n_positions", 2048));
    let (heads, eps) = (even_heads(config, "n_head", 16, hidden_size), config.or("layer_norm_epsilon", 1e-5));
    let rotary_dim = config.count("rotary_dim", 64, heads.head_dim);
    let (rotary, _) = RopeConfig { config, section: None, base: 1e4, rotary_dim, positions }.read();

    let layer = |index: usize| {
        let at = |module: &str| format!("transformer.h.{index}.{module}");
        let square = |module: &str| Linear::new(&at(module), hidden_size, hidden_size, false);
        let input = square("attn.q_proj").fused_with(square("attn.k_proj")).fused_with(square("attn.v_proj"));
        let attention = SelfAttention::new(input, Attention::new(heads, Mask::Causal), square("attn.out_proj"));
        let (up, down) = (
            Linear::new(&at("mlp.fc_in"), intermediate_size, hidden_size, true),
            Linear::new(&at("mlp.fc_out"), hidden_size, intermediate_size, true),
        );
        let norm = || VectorSlot::layer_norm(&at("ln_1"), hidden_size, eps);
        Layer {
            mixer: Sublayer::new(norm(), Mixer::Attention(SelfAttention { rotary: Some(0), ..attention })),
            cross_attention: None,
            feed_forward: Sublayer::new(norm(), FeedForward::Dense(Dense::new(up, down))),
        }
    };
    let decoder = Stack {
        embedding: Embedding::new(MatrixSlot::table("transformer.wte", vocab_size, hidden_size)),
        rotaries: vec![Rotary { style: RopeStyle::GptJ, ..rotary }],
        layout: LayerLayout::ParallelResidual,
        activation: activation(config, "activation_function", "gelu_new"),
        layers: (0..config.layers("n_layer", 28)).map(layer).collect(),
        final_norm: Some(VectorSlot::layer_norm("transformer.ln_f", hidden_size, eps)),
        hyper: None,
    };
    let mut spec = ModelSpec::new("transformer.", None, decoder, tied(config, false, &["transformer.wte"]));
    spec.network.head = Head::Tokens(Linear::new("lm_head", vocab_size, hidden_size, true));
    ModelSpec { positions: Some(positions), ..spec }
}
