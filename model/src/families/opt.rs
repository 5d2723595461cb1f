use penstock_ops::{Attention, Mask, Norm, NormKind};

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads, tied};
use crate::config::Config;
use crate::spec::{
    Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, Positions, SelfAttention, Sublayer, VectorSlot,
};

/// OPT is like BART's decoder by itself. OPT-350m has post-norm layers, and embeddings narrower than they are.
pub(super) fn opt(config: &Config) -> ModelSpec {
    let (hidden_size, size) = (config.size("hidden_size", 768), config.size("ffn_dim", 3072));
    let (heads, bias) = (even_heads(config, "num_attention_heads", 12, hidden_size), config.or("enable_bias", true));
    let (width, positions) =
        (config.size("word_embed_proj_dim", hidden_size), config.size("max_position_embeddings", 2048));
    let norm = |module: &str| match config.or("layer_norm_elementwise_affine", true) {
        true => VectorSlot::layer_norm(module, hidden_size, 1e-5),
        false => Norm { kind: NormKind::Layer, ..VectorSlot::weightless_norm(hidden_size, 1e-5) },
    };

    let layer = |index: usize| {
        let at = |module: &str| format!("model.decoder.layers.{index}.{module}");
        let square = |module: &str| Linear::new(&at(&format!("self_attn.{module}")), hidden_size, hidden_size, bias);
        let input = square("q_proj").fused_with(square("k_proj")).fused_with(square("v_proj"));
        let attention = SelfAttention::new(input, Attention::new(heads, Mask::Causal), square("out_proj"));
        let (up, down) =
            (Linear::new(&at("fc1"), size, hidden_size, bias), Linear::new(&at("fc2"), hidden_size, size, bias));
        Layer {
            mixer: Sublayer::new(norm(&at("self_attn_layer_norm")), Mixer::Attention(attention)),
            cross_attention: None,
            feed_forward: Sublayer::new(norm(&at("final_layer_norm")), FeedForward::Dense(Dense::new(up, down))),
        }
    };
    let table = |module: &str, rows, width| MatrixSlot::table(&format!("model.decoder.{module}"), rows, width);
    let projections = [table("project_in", hidden_size, width), table("project_out", width, hidden_size)];
    let is_pre_norm = config.or("do_layer_norm_before", true);
    let has_final_norm = is_pre_norm && !config.or("_remove_final_layer_norm", false);
    let decoder = Stack {
        embedding: Embedding {
            positions: Some(Positions {
                table: table("embed_positions", positions + 2, hidden_size),
                offset: 2,
                pad: None,
            }),
            projections: (width != hidden_size).then_some(projections),
            ..Embedding::new(table("embed_tokens", config.size("vocab_size", 50_272), width))
        },
        rotaries: Vec::new(),
        layout: if is_pre_norm { LayerLayout::PreNorm } else { LayerLayout::PostNorm },
        activation: activation(config, "activation_function", "relu"),
        layers: (0..config.layers("num_hidden_layers", 12)).map(layer).collect(),
        final_norm: has_final_norm.then(|| norm("model.decoder.final_layer_norm")),
        hyper: None,
    };
    let tied = tied(config, true, &["model.decoder.embed_tokens"]);
    ModelSpec { positions: Some(positions), ..ModelSpec::new("model.", None, decoder, tied) }
}
