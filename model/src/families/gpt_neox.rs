use penstock_ops::{Attention, Mask};

use super::common::{Dense, FeedForward, Layer, Linear, Stack, activation, even_heads};
use super::rotary::RopeConfig;
use crate::config::Config;
use crate::spec::{Alias, Embedding, LayerLayout, MatrixSlot, Mixer, ModelSpec, SelfAttention, Sublayer, VectorSlot};

const EMBEDDING: &str = "gpt_neox.embed_in.weight";
const HEAD: &str = "embed_out.weight";

pub(super) fn gpt_neox(config: &Config) -> ModelSpec {
    let (vocab_size, hidden_size) = (config.size("vocab_size", 50_432), config.size("hidden_size", 6144));
    let (intermediate_size, heads) =
        (config.size("intermediate_size", 24_576), even_heads(config, "num_attention_heads", 64, hidden_size));
    let (eps, bias) = (config.or("layer_norm_eps", 1e-5), config.or("attention_bias", true));
    let mut fields = RopeConfig::new(config, heads.head_dim, config.length("max_position_embeddings", 2048));
    fields.base = config.positive("rotary_emb_base").unwrap_or(fields.base);
    let (rotary, positions) = fields.partial("rotary_pct", 0.25).read();

    let layer = |index: usize| {
        let at = |module: &str| format!("gpt_neox.layers.{index}.{module}");
        let input =
            Linear::new(&at("attention.query_key_value"), 3 * hidden_size, hidden_size, bias).deinterleaved(heads);
        let output = Linear::new(&at("attention.dense"), hidden_size, hidden_size, bias);
        let attention =
            SelfAttention { rotary: Some(0), ..SelfAttention::new(input, Attention::new(heads, Mask::Causal), output) };
        let up = Linear::new(&at("mlp.dense_h_to_4h"), intermediate_size, hidden_size, true);
        let down = Linear::new(&at("mlp.dense_4h_to_h"), hidden_size, intermediate_size, true);
        let norm = |module: &str| VectorSlot::layer_norm(&at(module), hidden_size, eps);
        Layer {
            mixer: Sublayer::new(norm("input_layernorm"), Mixer::Attention(attention)),
            cross_attention: None,
            feed_forward: Sublayer::new(norm("post_attention_layernorm"), FeedForward::Dense(Dense::new(up, down))),
        }
    };
    let decoder = Stack {
        embedding: Embedding::new(MatrixSlot::table("gpt_neox.embed_in", vocab_size, hidden_size)),
        rotaries: vec![rotary],
        layout: if config.or("use_parallel_residual", true) {
            LayerLayout::ParallelResidual
        } else {
            LayerLayout::PreNorm
        },
        activation: activation(config, "hidden_act", "gelu"),
        layers: (0..config.layers("num_hidden_layers", 44)).map(layer).collect(),
        final_norm: Some(VectorSlot::layer_norm("gpt_neox.final_layer_norm", hidden_size, eps)),
        hyper: None,
    };
    let tied = if config.or("tie_word_embeddings", false) { vec![EMBEDDING.into(), HEAD.into()] } else { Vec::new() };
    let mut spec = ModelSpec::new("gpt_neox.", None, decoder, tied);
    // Transformers 5 calls the head `lm_head`, and gives it its old name back when it saves.
    let head = &mut spec.network.head.tokens_mut().expect("it is a decoder").weights.parts[0];
    head.alias =
        Some(Alias { name: std::mem::replace(&mut head.name, HEAD.into()), shape: head.shape.clone(), start: 0 });
    ModelSpec { positions: Some(positions), ..spec }
}
